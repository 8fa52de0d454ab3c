"""One file of a table, as Arrow arrays: Parquet, CSV, TSV, JSON or JSONL."""

import contextlib
import functools
import gzip
import io
import itertools
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import BinaryIO, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from wdsload.columns import arrays, json_values
from wdsload.common.csv_text import csv_records, split_lines
from wdsload.common.piecewise_file import PiecewiseFile
from wdsload.common.text import PIECE_BYTES, Report, decode_text, json_records
from wdsload.errors import ChangedError, DataError, Error, UsageError
from wdsload.storage import Stat, Store, urls

LIST_HINT = "For a list of ids, give join({'key': list(ids)})."
_ROWS_AT_ONCE = 2**14
_OBJECTS_AT_ONCE = 2**10
_GLANCED_CHARACTERS = 2**14
_FORMATS = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "txt"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
}

# Takes a column's name, a first row and the cells from there, and gives what to hold of those.
Keep = Callable[[str, int, pa.Array], pa.Array]


class TableFile(ABC):
    name: str
    names: dict[str, None]  # of the columns
    count: int
    nbytes: int  # held in memory
    separator: str | None = None  # of a CSV file, whose cells are all text

    @abstractmethod
    def column(self, name: str) -> pa.Array: ...

    def place(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"

    def _lacks(self, name: str) -> DataError:
        return DataError(f"{self.name} lacks the column {name!r}, which the other files have.")


class HeldTable(TableFile):
    """A table in memory: the user's, or a parsed text file with the line of each row."""

    def __init__(
        self,
        name: str,
        table: pa.Table,
        lines: np.ndarray | None = None,
        separator: str | None = None,
    ) -> None:
        self.name, self.names, self.count = name, _distinct(name, table.column_names), len(table)
        self._table, self.lines, self.separator = table, lines, separator
        self.nbytes = table.nbytes + 8 * self.count

    def column(self, name: str) -> pa.Array:
        if name in self.names:
            return arrays.plain(self._table[name])
        if self.separator is None:  # in JSON, leaving a key out is a way to write null
            return pa.nulls(self.count)
        raise self._lacks(name)

    def place(self, row: int) -> str:
        return super().place(row) + ("" if self.lines is None else f" (line {self.lines[row]})")


class ParquetTable(TableFile):
    """Reads only the columns that are asked for, and only from the version that it first saw."""

    nbytes = 2**14  # about that of its footer

    def __init__(self, store: Store, url: str, keep: Keep | None = None) -> None:
        self.name, self._store, self._url, self._keep = urls.redact(url), store, url, keep
        self._stat, self._footer = store.stat(url), None
        with self._opened() as file:
            self._footer, names = file.metadata, file.schema_arrow.names
            self.count = file.metadata.num_rows
        self.names = _distinct(self.name, names)

    def column(self, name: str) -> pa.Array:
        if name not in self.names:
            raise self._lacks(name)
        with self._opened() as file:
            size = _OBJECTS_AT_ONCE if self._keep else 16 * _ROWS_AT_ONCE
            if self.count <= (0 if self._keep else size):
                return arrays.plain(file.read([name], use_threads=False)[name])
            parts, first = [], 0
            for batch in file.iter_batches(size, columns=[name], use_threads=False):
                part = arrays.plain(batch[name])
                parts.append(self._keep(name, first, part) if self._keep else part)
                first += len(part)
            return arrays.concat(name, parts, self.place)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        path = urls.local_path(self._url)
        if path is not None and self._store.stat(self._url) != self._stat:
            raise ChangedError(f"{self.name} has changed since it was joined. Join it again.")
        try:
            with (
                pa.OSFile(path)
                if path
                else _RemoteFile(self._store, self._url, self._stat) as source
            ):
                yield pq.ParquetFile(
                    source,
                    metadata=self._footer,
                    buffer_size=2**22 if self._keep else 0,  # or a row group is read whole
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
        except Error:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DataError(
                f"{self.name} is no Parquet file, or is damaged: {str(error).strip().rstrip('.')}. "
                "Copy it again."
            ) from error


class _RemoteFile(PiecewiseFile):
    """A remote object as a file."""

    def __init__(self, store: Store, url: str, stat: Stat) -> None:
        super().__init__(stat.size)
        self._store, self._url = store, url
        self._identity = f"{stat.version}-{stat.size}" if stat.version else None

    def piece(self, start: int, stop: int) -> bytes:
        return bytes(self._store.read_range(self._url, start, stop, identity=self._identity).data)


def table_format(url: str) -> str | None:
    """By the file's name: parquet, csv or json."""
    return _FORMATS.get(urls.basename(url).lower().removesuffix(".gz").rpartition(".")[2])


def open_file(store: Store, url: str, keys: Sequence[str]) -> TableFile:
    """`keys` are the columns to join on. They show which line of a CSV file is its header."""
    name, kind = urls.redact(url), table_format(url)
    if kind == "parquet":
        return ParquetTable(store, url)
    if kind is None:
        raise UsageError(
            f"{name}: join reads files named .parquet, .csv, .tsv, .json and .jsonl. Save a "
            "workbook as CSV. To add the fields of other shards, pass wdsload.open(...) of them. "
            + LIST_HINT
        )
    store.stat(url)  # which refuses a command
    data = io.BytesIO(store.read(url))
    if kind == "json":
        return read_json(name, text_pieces(name, data), _refuse)
    text = whole_text(name, data)
    del data
    if not _is_bare_list(text, keys):
        return read_csv(name, text, keys, _refuse)
    ids = dict.fromkeys(split_lines(text + "\n"))  # one that is listed twice is listed all the same
    return read_csv(name, [*ids], keys, _refuse, names=keys)


def _is_bare_list(text: str, keys: Sequence[str]) -> bool:
    """One column whose first line is not the key's name. Every line is then an id: if one is a
    title or a header after all, no sample matches it. Only above numbers is text surely no id."""
    lines = [line.strip(' ",;\t|').lower() for line in text[:_GLANCED_CHARACTERS].split("\n")]
    lines = [line for line in lines if line]
    if len(keys) != 1 or not lines or keys[0].lower() == lines[0]:
        return False
    if keys[0].lower() in lines:
        are_numbers = [bool(re.fullmatch(arrays.NUMBER, line)) for line in lines]
        below = lines.index(keys[0].lower()) + 1
        if lines[below:] and all(are_numbers[below:]) and not any(are_numbers[:below]):
            return False
    return not any(re.search("[,;\t|]", line) for line in lines)


def whole_text(name: str, file: BinaryIO) -> str:
    try:
        return decode_text(_unpacked(name, file).read())
    except (DataError, OSError, EOFError, zlib.error) as error:
        raise DataError(f"{name}: {error}.") from error


def text_pieces(name: str, file: BinaryIO, mark: bytes = b"{") -> Iterator[str]:
    """A file's text, cut before a `{` or after an LF. In UTF-8, neither is part of a letter."""
    given, source, held = 0, _unpacked(name, file), list[bytes]()
    with contextlib.suppress(DataError, OSError, EOFError, zlib.error):
        while (data := source.read(PIECE_BYTES)) and b"\0" not in data:
            cut = (found := data.rfind(mark)) + (mark == b"\n")
            if found >= 0 and (piece := decode_text(b"".join([*held, data[:cut]]))):
                given += len(piece)
                yield piece
            held = [data[cut:]] if found >= 0 else [*held, data]
        if not data:
            yield decode_text(b"".join(held))
            return
    file.seek(0)  # it is UTF-16, or has a fault whose line the whole text tells
    yield whole_text(name, file)[given:]


def _unpacked(name: str, file: BinaryIO) -> BinaryIO | gzip.GzipFile:
    is_zipped = urls.basename(name).lower().endswith(".gz")
    return gzip.GzipFile(fileobj=file, mode="rb") if is_zipped else file


def read_csv(
    name: str,
    text: str | Sequence[str],
    required: Sequence[str],
    report: Report,
    usual: Sequence[str] = (),
    names: Sequence[str] = (),
    keep: Keep | None = None,
) -> HeldTable:
    """Every cell is text. A column with cells but no name is named by its position.

    `names` are those of the columns of a file that has no header.
    """
    required = [each.lower() for each in required]
    header, records = csv_records(name, text, required, report, usual, names)
    columns: list[list[pa.Array]] = [[] for _ in header.written]
    lines: list[int] = []
    while some := list(itertools.islice(records, _OBJECTS_AT_ONCE if keep else _ROWS_AT_ONCE)):
        numbers, rows = zip(*some, strict=True)
        cells = itertools.zip_longest(*rows, fillvalue="")
        for written, parts in zip(header.written, columns, strict=True):
            part = pa.array(next(cells, [""] * len(rows)), arrays.TEXT)
            parts.append(keep(written, len(lines), part) if keep and written else part)
        lines += numbers
    values, found = [], []
    for number, (written, parts) in enumerate(zip(header.written, columns, strict=True), 1):
        if written or any(pc.not_equal(part, "").true_count for part in parts):
            values.append(pa.chunked_array(parts, arrays.TEXT))
            found.append(written or f"column_{number}")
    return HeldTable(name, pa.table(values, found), np.array(lines), header.separator)


def read_json(
    name: str,
    pieces: Iterable[str],
    report: Report,
    mixed: Collection[str] = (),
    keep: Keep | None = None,
) -> TableFile:
    """The columns that may be `mixed` keep each value as it is written."""
    records, lines = json_records(name, pieces, report), list[int]()
    columns: dict[str, list[pa.Array]] = {}

    def place(row: int, first: int = 0) -> str:
        return f"{name}, row {first + row + 1} (line {lines[first + row]})"

    while some := list(itertools.islice(records, _OBJECTS_AT_ONCE)):
        first = len(lines)
        lines += [line for line, _ in some]
        for key in dict.fromkeys(itertools.chain(columns, *(record for _, record in some))):
            values = [record.get(key) for _, record in some]
            if key in mixed:
                own = arrays.documents(values)
            else:
                own = json_values.from_values(key, values, functools.partial(place, first=first))
            columns.setdefault(key, [pa.nulls(first)]).append(
                keep(key, first, own) if keep else own
            )
    table = pa.table({key: arrays.concat(key, columns.pop(key), place) for key in [*columns]})
    return HeldTable(name, table, np.array(lines))


def _refuse(place: str, cause: str) -> NoReturn:
    raise DataError(f"{place}: {cause}.")


def _distinct(name: str, names: Sequence[str]) -> dict[str, None]:
    for twice, count in Counter(names).most_common(1):
        if count > 1:
            raise DataError(f"{name}: two columns are named {twice!r}. Rename one.")
    return dict.fromkeys(names)
