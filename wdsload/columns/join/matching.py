"""Which row of a joined table, or which sample of a joined pipeline, belongs to each sample."""

import contextlib
import functools
import operator
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays, json_values
from wdsload.columns.column import TableColumn, by_shard, in_given_order, sample_place
from wdsload.columns.fields import spread_shards
from wdsload.columns.join.hash_table import NONE, SEVERAL, Lookup
from wdsload.columns.join.right_side import Side, TableSide
from wdsload.columns.reader.cells import NO_FORMS, Forms
from wdsload.columns.reader.files import HeldTable, open_file
from wdsload.columns.reader.tables import TableReader, open_table
from wdsload.common.arguments import choices
from wdsload.common.recent import Recent
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format.upgrade_verbs import upgraded_forms
from wdsload.spec.definition import Definition, Join
from wdsload.storage import urls
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

SHARD = "{shard}"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|column_1|Unnamed: 0")


class Matches(NamedTuple):
    """For each sample of one shard, its row of `side`, or NONE or SEVERAL."""

    side: Side
    rows: np.ndarray
    nbytes: int


_recent: Recent[Any] = Recent(128 * 2**20)


class Matcher:
    """A join at work. It matches a shard when that is first needed, and may forget it again.

    A table for all shards is read once, and stays in memory with the columns that were used.
    """

    def __init__(self, join: Join, ours: Sequence[TableColumn], partner: Side | None) -> None:
        """`ours` are the columns to match on, and `partner` is a joined pipeline."""
        self.dataset, self._other, self.on = join.base.indexed(), join.other, join.on
        self.identity, self._saved_names = object(), join.saved_names
        self.is_used = False  # whether one of its columns was asked for
        self.idle_refusal: str | None = None  # due if none ever is
        self.ours, self._theirs = ours, [theirs for _, theirs in join.on]
        first = self._other[0] if isinstance(self._other, tuple) else ""
        self._template = first if SHARD in first else None
        self.is_local = self.dataset.is_local and (
            first.startswith(SHARD) or urls.local_path(first) is not None
        )
        self._names: dict[str, None] | None = None
        self._noted: set[str] = set()
        self._cell_rules = join.cell_rules
        self._shard_forms: dict[str, Forms] | None = None  # of each column, in all shards' files
        self._shard_types: dict[tuple[str, ...], pa.DataType] = {}  # in those that were read
        self._columns: dict[tuple[str, ...], pa.Array] = {}  # of a table for all shards
        self._side = partner
        self._lookups: dict[tuple[str, ...], Lookup] = {}
        self._reading = threading.Lock()  # so that threads do not each read one large table

    @property
    def is_per_shard(self) -> bool:
        return self._template is not None

    @property
    def shares_tables(self) -> bool:
        """Whether tars of one name in two folders get one table."""
        return self._template is not None and not self._template.startswith(SHARD)

    @property
    def is_list(self) -> bool:
        """Whether the table has nothing but the ids, and perhaps pandas' unnamed index."""
        names = {name.lower() for name in self.names if not _PANDAS_INDEX.fullmatch(name)}
        return names == {*map(str.lower, self._theirs)}

    @property
    def name(self) -> str:
        return urls.redact(self._template) if self._template else self.side(0).name

    @property
    def names(self) -> list[str]:
        """Of the columns that it adds."""
        return list(self._known_names())

    def _known_names(self) -> dict[str, None]:
        if isinstance(self._other, Definition):
            return {}
        if self._names is None:
            try:
                self.side(next(iter(spread_shards(self.dataset, 1)), 0))
            except NotFoundError:  # the other columns do not need it
                if self._saved_names is None:
                    raise
                self._names = dict.fromkeys(self._saved_names)
        return self._names or {}

    def path(self, name: str) -> list[str] | None:
        """A column's name, then the names of the parts inside it; None if there is none such."""
        steps, names = name.split("."), self._known_names()
        for length in range(len(steps), 0, -1):
            if (head := ".".join(steps[:length])) in names:
                return [head, *steps[length:]]
        return None

    def table_url(self, shard: int) -> str:
        """`{shard}` is the tar's URL without its extension; after a folder, just its name."""
        assert self._template is not None
        url = self.dataset.shard_url(shard)
        stem = re.sub(r"(?i)\.(tar(\.\w+)?|tgz|tbz2?|txz)$", "", urls.basename(url))
        named = self._template.replace(SHARD, stem)
        return urls.join(urls.parent(url), named) if self._template.startswith(SHARD) else named

    def side(self, shard: int) -> Side:
        if self._template is None:
            with self._reading:
                if self._side is None:
                    self._side = self._whole_side()
                    self._names = self._side.names
            return self._side
        try:
            reader = self._shard_reader(shard)
        except NotFoundError as error:
            raise NotFoundError(
                f"{self.dataset.shard_name(shard)} has no table to join: {error} Each shard "
                f"needs one. To join those that exist, pass a glob in place of {SHARD}."
            ) from error
        self._names = (self._names or {}) | reader.names
        return self._table_side(reader.files[0].name, reader)

    def column(self, side: Side, path: Sequence[str]) -> pa.Array:
        """A column of the side, or a part of its structs or objects."""
        if (path := tuple(path)) in self._columns:
            return self._columns[path]
        if len(path) == 1:
            values = side.column(path[0])
        else:
            values = self._part(side, self.column(side, path[:-1]), path)
        if not self.is_per_shard:
            return self._columns.setdefault(path, values)
        if values.null_count < len(values):
            known = self._shard_types.setdefault(path, values.type)
            if known != values.type and arrays.common_type(known, values.type) is None:
                row = pc.index(values.is_valid(), True).as_py()
                place = side.place(path[0], row)
                raise arrays.misfit(".".join(path), values[row].as_py(), known, place)
        return values

    def _part(self, side: Side, whole: pa.Array, path: Sequence[str]) -> pa.Array:
        name, step, names = ".".join(path), path[-1], list[str]()
        if whole.type == pa.null():
            return whole
        if whole.type == arrays.DOCUMENTS:
            objects = [v if isinstance(v, dict) else {} for v in arrays.python_values(whole)]
            if step in (names := [*dict.fromkeys(key for each in objects for key in each)]):
                parts = [each.get(step) for each in objects]
                return json_values.from_values(name, parts, lambda row: side.place(name, row))
        elif pa.types.is_struct(whole.type) and step in (names := [f.name for f in whole.type]):
            return arrays.plain(pc.struct_field(whole, [step]))
        raise UsageError(f"{self.name} has no {name!r}. {choices(step, names)}")

    def matches(self, shard: int) -> Matches:
        if self.is_per_shard:
            return _recent.get((self.identity, shard), lambda: self._match(shard))
        # The cache must not keep a table for all shards, which is freed with its join.
        rows = _recent.get((self.identity, shard), lambda: self._match(shard).rows)
        return Matches(self._side or self.side(0), rows, rows.nbytes)

    def rows_in(self, shard: int, rows: np.ndarray) -> np.ndarray:
        """The other side's row for these samples of a shard, or NONE."""
        found = self.matches(shard).rows.take(rows)
        if (found == SEVERAL).any():
            raise self._ambiguous(shard, int(rows[found.argmin()]))
        return found

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        if not len(numbers):
            return np.zeros(0, np.int64)
        return in_given_order(*by_shard(self.dataset, numbers, self.rows_in, self.is_local))

    def partner_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """In the joined pipeline's dataset, or NONE."""
        assert isinstance(self._other, Definition)
        theirs = self.rows(numbers).astype(np.int64)
        matched = np.flatnonzero(theirs != NONE)
        theirs[matched] = self._other.selection.resolve(theirs[matched], 0).number
        return theirs

    def no_match(self, number: int) -> DataError:
        """The error for a join in which no sample has a row."""
        shard = int(self.dataset.starts.searchsorted(number, "right")) - 1
        side, (ours, theirs) = self.side(shard), self.on[-1]
        value = self.ours[-1].take(np.array([number]))[0].as_py()
        found = f"{side.name} is empty"
        if side.count:
            first = side.key(theirs, is_number=False)[0].as_py()
            found = f"{side.place(theirs, 0)} has {theirs} {arrays.shown(first)}"
        return DataError(
            f"No sample of {self.dataset.name} has a row in {self.name}. The first has {ours} "
            f"{arrays.shown(value)}, but {found}. Check on=, and that ids have kept their leading "
            "zeros and have no extension."
        )

    def _whole_side(self) -> Side:
        if not isinstance(self._other, tuple):
            file = HeldTable("the given table", self._other)
            return self._table_side(file.name, TableReader([file]))
        first, *others = self._other
        name = urls.redact(first) + (f" and {len(others):,} more" if others else "")
        return self._table_side(name, open_table(self.dataset.store, self._other, self._theirs))

    def _table_side(self, name: str, reader: TableReader) -> Side:
        return TableSide(name, reader, self._theirs, self._forms, self._noted)

    def _shard_reader(self, shard: int) -> TableReader:
        return TableReader([open_file(self.dataset.store, self.table_url(shard), self._theirs)])

    def _forms(self, reader: TableReader, name: str) -> Forms:
        forms = self._forms_in_shards().get(name, NO_FORMS) if self.is_per_shard else NO_FORMS
        found = upgraded_forms([str(f.name) for f in forms | reader.forms(name)], self._cell_rules)
        return functools.reduce(operator.or_, (Forms[each] for each in found), NO_FORMS)

    def _forms_in_shards(self) -> dict[str, Forms]:
        """With a CSV file for each shard, all of them are read once to settle the types."""
        with self._reading:
            if self._shard_forms is None:
                found: dict[str, Forms] = {}
                threads = 1 if self.is_local else MAX_REQUESTS
                for own in map_threads(self._forms_in, range(self.dataset.shard_count), threads):
                    found |= {each: found.get(each, NO_FORMS) | own[each] for each in own}
                self._shard_forms = found
        return self._shard_forms

    def _forms_in(self, shard: int) -> dict[str, Forms]:
        with contextlib.suppress(NotFoundError, DataError):  # raised if that shard is ever used
            reader = self._shard_reader(shard)
            return {name: reader.forms(name) for name in reader.names if name not in self._theirs}
        return {}

    def _match(self, shard: int) -> Matches:
        side, ours = self.side(shard), self._our_keys(shard)
        rows = np.full(len(ours[0]), NONE, np.int32)
        if side.count and all(values.null_count < len(values) for values in ours):
            rows = self._lookup(side, ours).find(ours)
        return Matches(side, rows, rows.nbytes + side.nbytes * self.is_per_shard)

    def _our_keys(self, shard: int) -> list[pa.Array]:
        return [_as_key(column.of_shard(shard)) for column in self.ours]

    def _lookup(self, side: Side, ours: list[pa.Array]) -> Lookup:
        if self.is_per_shard:
            return Lookup(self._keys(side, ours))
        kinds = tuple(_kind(values.type) for values in ours)
        with self._reading:
            if kinds not in self._lookups:
                self._lookups[kinds] = Lookup(self._keys(side, ours))
        return self._lookups[kinds]

    def _keys(self, side: Side, ours: list[pa.Array]) -> list[pa.Array]:
        keys = []
        for (our_name, name), own in zip(self.on, ours, strict=True):
            keys.append(theirs := _as_key(side.key(name, arrays.is_number(own.type))))
            is_alike = _kind(theirs.type) == _kind(own.type) and not arrays.is_nested(own.type)
            if not is_alike and theirs.null_count < len(theirs):
                row, example = arrays.first_non_number(theirs), own.drop_null()[0].as_py()
                raise DataError(
                    f"{side.place(name, row)}: {name!r} is {arrays.shown(theirs[row].as_py())}, of "
                    f"type {arrays.type_name(theirs.type)}, but our {our_name!r} is "
                    f"{arrays.type_name(own.type)}, such as {arrays.shown(example)}. Both must be "
                    "text, or both numbers. Keep ids as text, with their leading zeros."
                )
            if arrays.is_whole(own.type) and pa.types.is_floating(theirs.type):
                _refuse_rounded_ids(side, name, theirs)
                keys[-1] = theirs.cast(pa.float64())
        return keys

    def _ambiguous(self, shard: int, row: int) -> DataError:
        side, ours = self.matches(shard).side, self._our_keys(shard)
        first, second = self._lookup(side, ours).rows_with([own[row] for own in ours])[:2].tolist()
        name, place = self._theirs[-1], sample_place(self.dataset, self.dataset.starts[shard] + row)
        return DataError(
            f"{side.place(name, first)} and {side.place(name, second)} both have {name} "
            f"{arrays.shown(ours[-1][row].as_py())}, so both match {place}. Remove one. Where keys "
            'repeat across shards, join on="index", or on=("shard", "key").'
        )


def _as_key(values: pa.Array) -> pa.Array:
    """In a type that Arrow compares with any other number without rounding or overflow."""
    if values.type == pa.uint64():
        return values.cast(arrays.LONG_WHOLE if (pc.max(values).as_py() or 0) >> 63 else pa.int64())
    is_fraction = pa.types.is_decimal(values.type) and not arrays.is_whole(values.type)
    return arrays.as_floats(values) if is_fraction else values


def _refuse_rounded_ids(side: Side, name: str, ids: pa.Array) -> None:
    numbers = ids.fill_null(0).to_numpy()
    for row in np.flatnonzero(abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1))[:1]:
        raise DataError(
            f"{side.place(name, int(row))}: {name!r} is {ids[row].as_py()!r}, a float too large "
            "to hold all of an id's digits. Store ids as whole numbers; in pandas, a column with "
            'gaps needs dtype="Int64".'
        )


def _kind(kind: pa.DataType) -> str:
    return "number" if arrays.is_number(kind) else str(kind)
