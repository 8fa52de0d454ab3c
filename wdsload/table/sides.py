"""The other side of a join: the rows of some files, of a table in memory, or of a pipeline."""

import contextlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.common.arguments import choices
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.shards.finding import request_threads
from wdsload.shards.parallel import map_threads
from wdsload.spec.definition import Definition
from wdsload.storage import Store, urls
from wdsload.table import arrays, cells
from wdsload.table.files import TableFile, open_file


class Side(ABC):
    name: str
    names: list[str]  # of the columns that it adds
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
    """The rows of its files, one after another."""

    def __init__(
        self, name: str, files: Sequence[TableFile], keys: Sequence[str], keeps: bool
    ) -> None:
        """With `keeps`, each column is read only once."""
        self.name, self._files = name, files
        self._kept: dict[str, pa.Array] | None = {} if keeps else None
        self._starts = np.cumsum([0, *(file.count for file in files)])
        self.count, self.nbytes = int(self._starts[-1]), sum(file.nbytes for file in files)
        self.names = [*dict.fromkeys(name for file in files for name in file.names)]
        self._is_typed = any(file.separator is None for file in files)
        self.warned_of: set[str] = set()  # columns
        self._keys = {key: self._spelt(key) for key in keys}

    def column(self, name: str) -> pa.Array:
        if self._kept is not None and name in self._kept:
            return self._kept[name]
        values = self._read(name)
        if not self._is_typed and name not in self._keys.values():
            values, odd = cells.typed(values, any(file.separator == ";" for file in self._files))
            if odd is not None and name not in self.warned_of:
                self.warned_of.add(name)
                logging.getLogger("wdsload").warning(
                    "%s: %r is %s, so that column is text. For numbers, write each without a unit "
                    "or a separator of thousands, and leave a cell empty where there is none.",
                    *(self.place(name, odd), name, arrays.shown(values[odd].as_py())),
                )
        return values if self._kept is None else self._kept.setdefault(name, values)

    def key(self, name: str, is_number: bool) -> pa.Array:
        values = self._read(self._keys[name])
        if self._is_typed:
            return values
        values = cells.without_blanks(values)
        if is_number and pc.all(pc.match_substring_regex(values, r"^-?\d+$")).as_py():
            with contextlib.suppress(pa.ArrowInvalid):  # beyond 64 bits
                return values.cast(pa.int64())
        return cells.typed(values)[0] if is_number else values

    def place(self, name: str, row: int) -> str:
        at = int(self._starts.searchsorted(row, "right")) - 1
        return self._files[at].place(row - int(self._starts[at]))

    def _read(self, name: str) -> pa.Array:
        threads = request_threads(file.name for file in self._files)
        parts = map_threads(lambda file: file.column(name), self._files, threads)
        return arrays.concat(name, parts, lambda row: self.place(name, row))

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

    def __init__(self, definition: Definition) -> None:
        self._definition, self.names = definition, []
        self.name, self.count = definition.branches[0].dataset.name, definition.selection.count

    def column(self, name: str) -> pa.Array:
        from wdsload.table.entries import EntryColumn

        return EntryColumn(self._definition, name).whole().combine_chunks()

    def place(self, name: str, row: int) -> str:
        from wdsload.table.entries import EntryColumn

        return EntryColumn(self._definition, name).place(row)


def files_side(store: Store, given: Sequence[str], keys: Sequence[str]) -> TableSide:
    found = list(table_files(store, given))
    files = map_threads(lambda url: open_file(store, url, keys), found, request_threads(found))
    if len({file.separator is None for file in files}) > 1:
        raise DataError(
            f"{urls.redact(given[0])} names CSV files and others. Join each kind alone."
        )
    more = f" and {len(given) - 1:,} more" if len(given) > 1 else ""
    return TableSide(urls.redact(given[0]) + more, files, keys, keeps=True)


def table_files(store: Store, given: Sequence[str]) -> list[str]:
    """With globs spelt out. A local folder stands for the Parquet files in it."""
    found = []
    for url in given:
        path = urls.local_path(url)
        if path and os.path.isdir(path):
            own = [file for file in store.list(url, recursive=True) if file.endswith(".parquet")]
        else:
            own = list(store.glob(url)) if urls.is_glob(url) else [url]
        if not own:
            raise NotFoundError(f"No table matches {urls.redact(url)}. Check the pattern.")
        found += own
    return found
