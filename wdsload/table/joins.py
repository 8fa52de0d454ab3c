"""Which row of a joined table, or which sample of a joined pipeline, belongs to each sample."""

import re
import threading
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wdsload.common.recent import Recent
from wdsload.errors import DataError, NotFoundError
from wdsload.spec.definition import Definition, Join
from wdsload.storage import urls
from wdsload.table import arrays
from wdsload.table.catalog import Catalog
from wdsload.table.column import by_shard, in_given_order, sample_place
from wdsload.table.files import HeldTable, open_file
from wdsload.table.lookup import NONE, SEVERAL, Lookup
from wdsload.table.sides import PipelineSide, Side, TableSide, files_side
from wdsload.table.stored import spread_shards

SHARD = "{shard}"


class Matches(NamedTuple):
    """For each sample of one shard, its row of `side`, or NONE or SEVERAL."""

    side: Side
    rows: np.ndarray
    nbytes: int


_recent: Recent[Matches] = Recent(128 * 2**20)


class Joined:
    """A join at work. It matches a shard when that is first needed, and may forget it again.

    A table for all shards is read once, and stays in memory with the columns that were used.
    """

    def __init__(self, join: Join) -> None:
        self.dataset, self._source, self.on = join.base.indexed(), join.source, join.on
        self.identity, self._saved_names = object(), join.saved_names
        self.is_used = False  # whether one of its columns was asked for
        self.idle_warning: str | None = None  # due if none ever is
        catalog = Catalog(join.base)
        self.ours = [catalog[ours] for ours, _ in join.on]
        self._theirs = [theirs for _, theirs in join.on]
        first = self._source[0] if isinstance(self._source, tuple) else ""
        self._template = first if SHARD in first else None
        self.is_local = self.dataset.is_local and (
            first.startswith(SHARD) or urls.local_path(first) is not None
        )
        self._names: dict[str, None] | None = None
        self._warned_of: set[str] = set()
        self._side: Side | None = None
        self._lookups: dict[tuple[str, ...], Lookup] = {}
        self._reading = threading.Lock()  # so that threads do not each read one large table

    @property
    def is_per_shard(self) -> bool:
        return self._template is not None

    @property
    def goes_by_shard_name(self) -> bool:
        """Whether nothing but a tar's name, without its folder, tells equal keys apart."""
        ours = {column.name for column in self.ours}
        if self._template is None:
            return ours == {"shard", "key"}
        return ours <= {"shard", "key"} and not self._template.startswith(SHARD)

    @property
    def is_list(self) -> bool:
        """Whether the table has nothing but the ids, and perhaps pandas' unnamed index."""
        names = {name.lower() for name in self.names if not name.startswith("__index_level_")}
        return names == {*map(str.lower, self._theirs)}

    @property
    def name(self) -> str:
        return urls.redact(self._template) if self._template else self.side(0).name

    @property
    def names(self) -> list[str]:
        """Of the columns that it adds."""
        if isinstance(self._source, Definition):
            return []
        if self._names is None:
            try:
                self.side(next(iter(spread_shards(self.dataset, 1)), 0))
            except NotFoundError:  # the other columns do not need it
                if self._saved_names is None:
                    raise
                self._names = dict.fromkeys(self._saved_names)
        return list(self._names or ())

    def path(self, name: str) -> list[str] | None:
        """A column's name, then the names of the parts inside it; None if there is none such."""
        steps, names = name.split("."), self.names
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
                side = self._side = self._side or self._whole_side()
        else:
            try:
                file = open_file(self.dataset.store, self.table_url(shard), self._theirs)
            except NotFoundError as error:
                raise NotFoundError(
                    f"{self.dataset.shard_name(shard)} has no table to join: {error} Each shard "
                    f"needs one. To join those that exist, pass a glob in place of {SHARD}."
                ) from error
            side = TableSide(file.name, [file], self._theirs, keeps=False)
            side.warned_of = self._warned_of
        self._names = (self._names or {}) | dict.fromkeys(side.names)
        return side

    def matches(self, shard: int) -> Matches:
        return _recent.get((self.identity, shard), lambda: self._match(shard))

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
        assert isinstance(self._source, Definition)
        theirs = self.rows(numbers).astype(np.int64)
        matched = np.flatnonzero(theirs != NONE)
        theirs[matched] = self._source.selection.resolve(theirs[matched], 0).number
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
        if isinstance(self._source, Definition):
            return PipelineSide(self._source)
        if isinstance(self._source, tuple):
            return files_side(self.dataset.store, self._source, self._theirs)
        file = HeldTable("the given table", self._source)
        return TableSide(file.name, [file], self._theirs, keeps=True)

    def _match(self, shard: int) -> Matches:
        side, ours = self.side(shard), [column.of_shard(shard) for column in self.ours]
        rows = np.full(len(ours[0]), NONE, np.int32)
        if side.count and all(values.null_count < len(values) for values in ours):
            rows = self._lookup(side, ours).find(ours)
        return Matches(side, rows, rows.nbytes + side.nbytes * self.is_per_shard)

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
            keys.append(theirs := side.key(name, arrays.is_number(own.type)))
            is_alike = _kind(theirs.type) == _kind(own.type) and not pa.types.is_nested(own.type)
            if not is_alike and theirs.null_count < len(theirs):
                row, example = arrays.first_non_number(theirs), own.drop_null()[0].as_py()
                raise DataError(
                    f"{side.place(name, row)}: {name!r} is {arrays.shown(theirs[row].as_py())}, of "
                    f"type {arrays.type_name(theirs.type)}, but our {our_name!r} is "
                    f"{arrays.type_name(own.type)}, such as {arrays.shown(example)}. Both must be "
                    "text, or both numbers. Keep ids as text, with their leading zeros."
                )
            if pa.types.is_integer(own.type) and pa.types.is_floating(theirs.type):
                _refuse_rounded_ids(side, name, theirs)
                keys[-1] = theirs.cast(pa.float64())
        return keys

    def _ambiguous(self, shard: int, row: int) -> DataError:
        side, ours = self.matches(shard).side, [column.of_shard(shard) for column in self.ours]
        first, second = self._lookup(side, ours).rows_with([own[row] for own in ours])[:2].tolist()
        name, place = self._theirs[-1], sample_place(self.dataset, self.dataset.starts[shard] + row)
        return DataError(
            f"{side.place(name, first)} and {side.place(name, second)} both have {name} "
            f"{arrays.shown(ours[-1][row].as_py())}, so both match {place}. Remove one. Where keys "
            'repeat across shards, join on="index", or on=("shard", "key").'
        )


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
