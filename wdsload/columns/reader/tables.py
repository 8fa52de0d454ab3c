"""The rows of one or more table files, with one type for a column over all of them."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from wdsload.columns import arrays
from wdsload.columns.reader import cells
from wdsload.columns.reader.cells import NO_FORMS, Forms
from wdsload.columns.reader.files import TableFile, open_file
from wdsload.dataset.listing import request_threads
from wdsload.errors import DataError, NotFoundError
from wdsload.storage import Store, urls
from wdsload.storage.parallel import map_threads

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class TableReader:
    def __init__(self, files: Sequence[TableFile], paths: Sequence[str] = ()) -> None:
        """Each file's path below the table's folder may give it cells, as `lang=en/` does."""
        self.files = files
        self._partitions = [*map(partitions, paths)] or [{} for _ in files]
        self._starts = np.cumsum([0, *(file.count for file in files)])
        self.count = int(self._starts[-1])
        self._stored = dict.fromkeys(name for file in files for name in file.names)
        self.names = self._stored | {name: None for own in self._partitions for name in own}

    def is_text(self, name: str) -> bool:
        """Whether the column is written as cells, which state no type."""
        return name not in self._stored or all(file.separator for file in self.files)

    def written(self, name: str) -> pa.Array:
        """A column as the files have it, so with cells as text."""
        if name in self._stored:
            threads = request_threads(file.name for file in self.files)
            parts = map_threads(lambda file: file.column(name), self.files, threads)
        else:
            pairs = zip(self._partitions, self.files, strict=True)
            parts = [pa.repeat(pa.scalar(own.get(name), arrays.TEXT), f.count) for own, f in pairs]
        return arrays.concat(name, parts, self.place)

    def forms(self, name: str) -> Forms:
        if name not in self._stored:
            return cells.forms_of(
                pa.array([own.get(name) for own in self._partitions], arrays.TEXT)
            )
        forms = NO_FORMS
        for file in self.files:
            forms |= cells.forms_of(file.column(name), file.separator)
        return forms

    def place(self, row: int) -> str:
        at = int(self._starts.searchsorted(row, "right")) - 1
        return self.files[at].place(row - int(self._starts[at]))


def partitions(path: str) -> dict[str, str | None]:
    """The cells that the folders of a path hold, as Hive, Spark and pandas write them."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {
        unquote(name): None if cell == _NULL_PARTITION else unquote(cell) for name, cell in pairs
    }


def open_table(store: Store, given: Sequence[str], keys: Sequence[str]) -> TableReader:
    found = _paths_below(store, given)
    files = map_threads(lambda url: open_file(store, url, keys), [*found], request_threads(found))
    if len({file.separator is None for file in files}) > 1:
        raise DataError(
            f"{urls.redact(given[0])} names CSV files and others. Join each kind alone."
        )
    return TableReader(files, [*found.values()])


def table_files(store: Store, given: Sequence[str]) -> list[str]:
    """With globs spelt out. A local folder stands for the Parquet files in it."""
    found = []
    for url in given:
        if _is_folder(url):
            own = [file for file in store.list(url, recursive=True) if file.endswith(".parquet")]
        else:
            own = list(store.glob(url)) if urls.is_glob(url) else [url]
        if not own:
            raise NotFoundError(f"No table matches {urls.redact(url)}. Check the pattern.")
        found += own
    return found


def _paths_below(store: Store, given: Sequence[str]) -> Mapping[str, str]:
    """Each file, with its path below the last folder that all the given ones name."""
    starts = [f"{url}/" if _is_folder(url) else re.split(r"[*?[]", url)[0] for url in given]
    levels = zip(*(start.split("/")[:-1] for start in starts), strict=False)
    top = "/".join(own[0] for own in itertools.takewhile(lambda own: len({*own}) == 1, levels))
    return {url: url.removeprefix(top).partition("?")[0] for url in table_files(store, given)}


def _is_folder(url: str) -> bool:
    return os.path.isdir(urls.local_path(url) or "")
