"""Find the tables of a source and their splits, and read each as rows of named cells."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from wdsload.common.text import json_records
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.pack.items import read_file, walk
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.sources.table import parquet_rows
from wdsload.pack.splitting import SPLIT_NAMES
from wdsload.pack.text import extension, report_left_out, some

if TYPE_CHECKING:  # pyarrow is imported only when a table is read
    import pyarrow

    from wdsload.columns.reader.cells import Forms

CSV_TYPES, JSONL_TYPES, PARQUET_TYPES = ("csv", "tsv"), ("jsonl", "ndjson"), ("parquet", "pq")
TABLE_TYPES = CSV_TYPES + JSONL_TYPES + PARQUET_TYPES

_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}\b")
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")  # a folder such as lang=en/


def find_tables(source: Path) -> list[tuple[Path, str | None]]:
    """Each table, with the split that its name or its folder's gives."""
    from wdsload.columns.reader.files import table_format

    if not source.exists():
        raise NotFoundError(f"{source}: there is no such file or folder.")
    kinds = ", ".join(f".{name}" for name in TABLE_TYPES)
    if not source.is_dir():
        if not table_format(str(source)):
            raise UsageError(f"{source} is no table: its name must end in {kinds} or .json.")
        return [(source, None)]
    names = []
    for listing in walk(source):
        names += [Path(listing.prefix + n) for n in listing.files if extension(n) in TABLE_TYPES]
        if _PARTITION.sub("", listing.prefix).count("/") >= 2:
            listing.folders.clear()
    if not names:
        raise DataError(f"{source} holds no table ({kinds}). For images alone, use pack folder.")
    by_split, plain = defaultdict(list), _unpartitioned(names)
    for name in names:
        by_split[_split_of(plain[name])].append(name)
    if len(by_split) > 1:
        report_left_out(source, "table(s) whose name gives no split", by_split.pop(None, []))
    for tables in by_split.values():
        sets = {(plain[name].parent, extension(name)) for name in tables}
        if len(tables) > 1 and sets != {(plain[tables[0]].parent, "parquet")}:
            raise UsageError(
                f"{source} holds several tables that may not belong together: {some(tables)}. "
                "Give one of them, or a folder with one table or one set of Parquet files a split."
            )
    return [(source / name, split) for split, tables in by_split.items() for name in tables]


def _unpartitioned(names: Sequence[Path]) -> dict[Path, Path]:
    """Each without the folders that only hold a column's cells, unless those name splits."""
    splits: dict[str, set[str]] = defaultdict(set)
    for column, cell in (pair for name in names for pair in _PARTITION.findall(name.as_posix())):
        splits[column] |= {cell.lower()} & SPLIT_NAMES.keys()

    def kept(folder: re.Match[str]) -> str:
        return folder[0] if len(splits[folder[1]]) > 1 and folder[1].lower() != "split" else ""

    return {name: Path(_PARTITION.sub(kept, name.as_posix())) for name in names}


def _split_of(name: Path) -> str | None:
    if shard := _HUB_SHARD.match(name.name):
        return shard[1].lower()
    words = re.findall("[a-z]+", f"{name.stem} {name.parent.name}".lower())
    return next((word for word in words if word in SPLIT_NAMES), None)


class TableCells(NamedTuple):
    """One table, column by column. Every column has a cell for each of `numbers`."""

    path: Path
    numbers: Sequence[int]  # of lines, or in Parquet of rows
    columns: dict[str, list[Any]]
    embedded: Sequence[str] = ()
    class_names: Mapping[str, list[str]] = MappingProxyType({})
    split: str | None = None  # if it is one of a folder's tables
    # Of each column that is written as text: the forms of its cells, in all the source's tables.
    forms: Mapping[str, "Forms"] = MappingProxyType({})

    def origin(self, row: int) -> str:
        unit = "row" if extension(self.path) in PARQUET_TYPES else "line"
        return f"{self.path}, {unit} {self.numbers[row]}"

    def column_named(self, wanted: str) -> str | None:
        """The column of that name, in any letter case."""
        alike = (name for name in self.columns if name.lower() == wanted.strip().lower())
        return wanted if wanted in self.columns else next(alike, None)

    def values(self, name: str) -> list[Any]:
        """A column as JSON stores it. An embedded file leaves its name."""
        from wdsload.columns import arrays
        from wdsload.columns.reader import cells

        if name in self.embedded:
            return [getattr(cell, "name", cell) for cell in self.columns[name]]
        if name not in self.forms:
            return self.columns[name]
        typed = cells.typed(_as_text(self.columns[name]), self.forms[name])
        if typed.type != arrays.TEXT:
            return typed.to_pylist()
        cells.note_odd_cell(name, typed, self.origin)
        return self.columns[name]


def read_tables(
    source: Path,
    wanted: Callable[[str | None], Sequence[str]],
    usual: Sequence[str],
    spool: Callable[[int], Path],
    decode: bool,
    problems: Problems,
    options: PackOptions,
) -> Iterator[TableCells]:
    """Each table of a source. A column of CSV cells, or of partitions, has one type in them all.

    A CSV's header is its first line with the columns that are `wanted` for its split, or else
    with a `usual` one.
    """
    from wdsload.columns.reader.cells import NO_FORMS, forms_of
    from wdsload.columns.reader.files import table_format
    from wdsload.columns.reader.tables import partitions

    found = dict(find_tables(source))
    folders = {path: partitions(path.relative_to(source).as_posix()) for path in found}
    csvs = {
        path: read_csv_cells(path, wanted(split), usual, problems)
        for path, split in found.items()
        if table_format(str(path)) == "csv"
    }
    forms: dict[str, Forms] = defaultdict(lambda: NO_FORMS)
    for name, own in (pair for table in csvs.values() for pair in table.forms.items()):
        forms[name] |= own
    for name, cell in (pair for cells in folders.values() for pair in cells.items()):
        forms[name] |= forms_of(_as_text([cell]))

    for number, (path, split) in enumerate(found.items()):
        if path in csvs:
            table = csvs.pop(path)
        elif table_format(str(path)) == "json":
            table = _read_json(path, problems)
        else:
            table = _read_parquet(path, functools.partial(spool, number), decode, options)
        added = {
            name: [cell] * len(table.numbers)
            for name, cell in folders[path].items()
            if name not in table.columns
        }
        own_forms = {name: forms[name] for name in (*table.forms, *added)}
        yield table._replace(columns=table.columns | added, split=split, forms=own_forms)


def read_csv_cells(
    path: Path, wanted: Sequence[str], usual: Sequence[str], problems: Problems
) -> TableCells:
    from wdsload.columns.reader.cells import forms_of
    from wdsload.columns.reader.files import read_csv

    file = read_csv(str(path), _text_of(path), wanted, problems.add, usual)
    assert file.lines is not None
    columns, forms = {}, {}
    for name in file.names:
        cells = file.column(name)
        columns[name], forms[name] = cells.to_pylist(), forms_of(cells, file.separator)
    return TableCells(path, file.lines.tolist(), columns, forms=forms)


def _read_json(path: Path, problems: Problems) -> TableCells:
    records = list(json_records(path, _text_of(path), problems.add))
    names = dict.fromkeys(name for _, record in records for name in record)
    columns = {name: [record.get(name) for _, record in records] for name in names}
    return TableCells(path, [line for line, _ in records], columns)


def _read_parquet(
    path: Path, spool: Callable[[], Path], decode: bool, options: PackOptions
) -> TableCells:
    known = parquet_rows.read_columns(path)
    columns: dict[str, list[Any]] = {name: [] for name in known.names}
    for part in parquet_rows.read_parts(
        path, known, spool if known.embedded else None, decode, options
    ):
        for name, cells in part.items():
            columns[name] += cells
    embedded = sorted(known.embedded, key=lambda name: name not in known.images)
    count = max(map(len, columns.values()), default=0)
    return TableCells(path, range(count), columns, embedded, known.class_names)


def _text_of(path: Path) -> str:
    from wdsload.columns.reader.files import unpacked_text

    try:
        return unpacked_text(path.name, read_file(path)[0])
    except DataError as error:
        raise DataError(f"{path}: {error}.") from error


def _as_text(cells: Sequence[str | None]) -> "pyarrow.Array":
    import pyarrow

    return pyarrow.array(cells, pyarrow.large_string())
