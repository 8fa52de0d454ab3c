"""Columns for a pipeline's entries, in stored order."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays
from wdsload.columns.column import TableColumn
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError, UsageError
from wdsload.plan.selection import Selection

ENTRIES_AT_ONCE = 2**18


class EntryColumn:
    """One column over all the branches of a definition. The entries are those of epoch 0."""

    def __init__(self, name: str, selection: Selection, columns: Sequence[TableColumn]) -> None:
        self.name, self._selection, self.columns = name, selection, columns

    def take(self, entries: np.ndarray) -> pa.Array:
        found = self._selection.resolve(entries, 0)
        if len(self.columns) == 1 or not len(entries):
            return self.columns[0].take(found.number)
        order = found.branch.argsort(kind="stable")
        branches = np.unique(found.branch).tolist()
        parts = [self.columns[at].take(found.number[found.branch == at]) for at in branches]
        values = arrays.concat(self.name, parts, lambda row: self.place(entries[order[row]]))
        return values.take(order.argsort())

    def place(self, entry: int) -> str:
        """The file and row, or the shard and key, that an entry's value comes from."""
        found = self._selection.resolve(np.array([entry]), 0)
        return self.columns[found.branch[0]].place(int(found.number[0]))

    def sample(self, entry: int) -> tuple[str, str]:
        """An entry's shard and key."""
        found = self._selection.resolve(np.array([entry]), 0)
        dataset = self.columns[found.branch[0]].dataset
        rows = DatasetReader(dataset).rows(found.number)
        return dataset.shard_name(int(rows.shard[0])), rows.key_list()[0]

    def whole(self) -> pa.ChunkedArray:
        parts = in_stretches(self._selection.count) if self._selection.count else [np.arange(0)]
        return pa.chunked_array(arrays.unified(self.name, [*map(self.take, parts)], self.place))

    def check_groupable(self, method: str, values: pa.Array, first: int = 0) -> None:
        """Refuse nulls and nested values. `first` is the entry of the first of them."""
        self._check_flat(values.type)
        if (at := pc.index(values.is_null(nan_is_null=True), True).as_py()) >= 0:
            shard, key = self.sample(first + at)
            raise DataError(
                f"{self.place(first + at)}: {self.name!r} is null, but {method} needs a value for "
                "each sample. Leave such samples out first, with "
                f"where({f'{quoted(self.name)} IS NOT NULL'!r}).",
                shard=shard,
                key=key,
            )

    def classes(self, needed_by: str | None = None) -> tuple[np.ndarray, pa.Array]:
        """Which of the distinct values each entry has, and those in order of first appearance."""
        # Each stretch is numbered by itself first, so that the whole column is never in memory.
        count = self._selection.count
        owners, parts, known = np.empty(count, np.int32), [], 0
        for entries in in_stretches(count) if count else [np.arange(0)]:
            values = self.take(entries)
            self._check_flat(values.type)
            if needed_by is not None and count:
                self.check_groupable(needed_by, values, int(entries[0]))
            encoded = arrays.without_nan(values).dictionary_encode(null_encoding="encode")
            owners[entries] = encoded.indices.fill_null(0).to_numpy() + known
            parts.append(encoded.dictionary)
            known += len(encoded.dictionary)
        values = arrays.concat(
            self.name, parts, lambda at: self.place(int((owners == at).argmax()))
        )
        encoded = values.dictionary_encode(null_encoding="encode")
        numbers = encoded.indices.fill_null(0).to_numpy()
        for entries in in_stretches(count):
            owners[entries] = numbers.take(owners[entries])
        distinct = encoded.dictionary
        if pa.types.is_decimal(distinct.type):  # they name buckets, and states know those as floats
            distinct = distinct.cast(pa.float64())
        return owners, distinct

    def _check_flat(self, kind: pa.DataType) -> None:
        if arrays.is_nested(kind):
            raise UsageError(
                f"{self.name!r} holds values of type {arrays.type_name(kind)}, which cannot name "
                "groups. Use a column of numbers or text."
            )

    def numbers(self, what: str) -> np.ndarray:
        """As float64. Anything but a finite number, 0 or more, is refused as no `what`."""
        values = self.whole()
        if arrays.is_number(values.type) or values.type in (pa.bool_(), pa.null()):
            numbers = values.cast(pa.float64(), safe=False).to_numpy()
            wrong = np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))
            if not len(wrong):
                return numbers
            entry, name = int(wrong[0]), quoted(self.name)
            condition = f"{name} IS NOT NULL" if values.type == pa.bool_() else f"{name} >= 0"
            condition += f" AND isfinite({name})" if np.isinf(numbers).any() else ""
            advice = f"Leave such samples out first, with where({condition!r})."
        elif len(values):
            entry, advice = arrays.first_non_number(values), "Correct it, or name another column."
        else:
            return np.zeros(0)
        value, (shard, key) = values[entry].as_py(), self.sample(entry)
        raise DataError(
            f"{self.place(entry)}: {self.name!r} is "
            f"{'null' if value is None else arrays.shown(value)}, but {what} must be a finite "
            f"number, 0 or more. {advice}",
            shard=shard,
            key=key,
        )


def in_stretches(count: int) -> Iterator[np.ndarray]:
    for first in range(0, count, ENTRIES_AT_ONCE):
        yield np.arange(first, min(first + ENTRIES_AT_ONCE, count))


def quoted(name: str) -> str:
    """A column's name as a condition must spell it."""
    is_plain = all(part.isidentifier() for part in name.split("."))
    return name if is_plain else '"' + name.replace('"', '""') + '"'
