"""The other side of a join: the rows of some files, of a table in memory, or of a pipeline."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays
from wdsload.columns.entries import EntryColumn
from wdsload.columns.reader import cells
from wdsload.columns.reader.cells import Forms
from wdsload.columns.reader.tables import TableReader
from wdsload.common.arguments import choices
from wdsload.errors import UsageError
from wdsload.spec.definition import Definition


class Side(ABC):
    name: str
    names: dict[str, None]  # of the columns that it adds
    count: int
    nbytes = 0

    @abstractmethod
    def column(self, name: str) -> pa.Array: ...

    @abstractmethod
    def place(self, name: str, row: int) -> str: ...

    def key(self, name: str, is_number: bool) -> pa.Array:
        """The column to join on. `is_number` tells what ours holds."""
        return self.column(name)


class TableSide(Side):
    def __init__(
        self,
        name: str,
        reader: TableReader,
        keys: Sequence[str],
        forms: Callable[[TableReader, str], Forms],
        noted: set[str],
    ) -> None:
        """`forms` gives those of a column, in all the join's files. `noted` are the columns whose
        odd cell has been named."""
        self.name, self.names, self.count = name, reader.names, reader.count
        self.nbytes = sum(file.nbytes for file in reader.files)
        self._reader, self._forms, self._noted = reader, forms, noted
        self._keys = {key: self._spelt(key) for key in keys}

    def column(self, name: str) -> pa.Array:
        values = self._reader.written(name)
        if self._reader.is_text(name) and name not in self._keys.values():
            values = cells.typed(values, self._forms(self._reader, name))
            is_new_text = values.type == arrays.TEXT and name not in self._noted
            if is_new_text and cells.note_odd_cell(name, values, self._reader.place):
                self._noted.add(name)
        return values

    def key(self, name: str, is_number: bool) -> pa.Array:
        name = self._keys[name]
        values = self._reader.written(name)
        if not self._reader.is_text(name):
            return values
        values = cells.without_blanks(values)
        if is_number and pc.all(pc.match_substring_regex(values, r"^-?\d{1,38}$")).as_py():
            with contextlib.suppress(pa.ArrowInvalid):
                return values.cast(pa.int64())
            return values.cast(arrays.LONG_WHOLE)
        return cells.typed(values, cells.forms_of(values)) if is_number else values

    def place(self, name: str, row: int) -> str:
        return self._reader.place(row)

    def _spelt(self, key: str) -> str:
        found = [key] if key in self.names else [n for n in self.names if n.lower() == key.lower()]
        if not found and self.count:
            raise UsageError(
                f"{self.name} has no column {key!r} to join on. {choices(key, self.names)} Name "
                'ours and theirs, as in on=("key", "id").'
            )
        return found[0] if found else key


class PipelineSide(Side):
    """The entries of another pipeline. It adds fields, and no columns of its own."""

    def __init__(self, definition: Definition, column: Callable[[str], EntryColumn]) -> None:
        self._column, self.names = column, {}
        self.name, self.count = definition.branches[0].dataset.name, definition.selection.count

    def column(self, name: str) -> pa.Array:
        return self._column(name).whole().combine_chunks()

    def place(self, name: str, row: int) -> str:
        return self._column(name).place(row)
