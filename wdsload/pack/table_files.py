"""Find the tables of a source and their splits, and read each as rows of named cells."""

import csv
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.pack import parquet_rows
from wdsload.pack.csv_rows import read_csv
from wdsload.pack.items import walk
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.splitting import SPLIT_NAMES
from wdsload.pack.text import extension, json_lines, report_left_out, some

log = logging.getLogger("wdsload")

CSV_TYPES, JSONL_TYPES, PARQUET_TYPES = ("csv", "tsv"), ("jsonl", "ndjson"), ("parquet", "pq")
TABLE_TYPES = CSV_TYPES + JSONL_TYPES + PARQUET_TYPES

# How spreadsheets, pandas and R write a missing number.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})

_MOST_CELL_CHARACTERS = 1 << 24  # a run-length mask passes the csv module's own limit
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}\b")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_DECIMAL = re.compile(r"-?((0|[1-9][0-9]*)\.[0-9]+([eE][-+]?[0-9]+)?|[0-9][eE][-+][0-9]+)")


def find_tables(source: Path) -> list[tuple[Path, str | None]]:
    """Each table, with the split that its name or its folder's gives."""
    if not source.exists():
        raise NotFoundError(f"{source}: there is no such file or folder.")
    kinds = ", ".join(f".{name}" for name in TABLE_TYPES)
    if not source.is_dir():
        if extension(source) not in TABLE_TYPES:
            raise UsageError(f"{source} is no table: its name must end in one of {kinds}.")
        return [(source, None)]
    names = []
    for listing in walk(source):
        names += [Path(listing.prefix + n) for n in listing.files if extension(n) in TABLE_TYPES]
        if listing.prefix.count("/") >= 2:
            listing.folders.clear()
    if not names:
        raise DataError(f"{source} holds no table ({kinds}). For images alone, use pack folder.")
    by_split = defaultdict(list)
    for name in names:
        by_split[_split_of(name)].append(name)
    if len(by_split) > 1:
        report_left_out(source, "table(s) whose name gives no split", by_split.pop(None, []))
    for tables in by_split.values():
        if len(tables) > 1 and {(n.parent, extension(n)) for n in tables} != {
            (tables[0].parent, "parquet")
        }:
            raise UsageError(
                f"{source} holds several tables that may not belong together: {some(tables)}. "
                "Give one of them, or a folder with one table or one set of Parquet files a split."
            )
    return [(source / name, split) for split, tables in by_split.items() for name in tables]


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
    separator: str | None = None

    def origin(self, row: int) -> str:
        unit = "row" if extension(self.path) in PARQUET_TYPES else "line"
        return f"{self.path}, {unit} {self.numbers[row]}"

    def column_named(self, wanted: str) -> str | None:
        """The column of that name, in any letter case."""
        alike = (name for name in self.columns if name.lower() == wanted.strip().lower())
        return wanted if wanted in self.columns else next(alike, None)

    def values(self, name: str) -> list[Any]:
        """A column as JSON stores it. An embedded file leaves its name."""
        cells = self.columns[name]
        if name in self.embedded:
            return [getattr(cell, "name", cell) for cell in cells]
        if extension(self.path) not in CSV_TYPES:
            return cells
        if (typed := _typed(cells)) is cells and (row := _odd_number(cells)) is not None:
            log.warning(
                "%s: %r is no plain number like 1234.5, so the column %r is stored as text",
                *(self.origin(row), cells[row][:40], name),
            )
        elif self.separator == ";" and typed is not cells and (rows := _maybe_thousands(cells)):
            log.warning(
                "%s: %r is stored as %r. If the column %r has separators of thousands, remove them",
                *(self.origin(rows[0]), cells[rows[0]], typed[rows[0]], name),
            )
        return typed


def read_cells(
    path: Path,
    wanted: Sequence[str],
    usual: Sequence[str],
    spool: Callable[[], Path],
    decode: bool,
    problems: Problems,
    options: PackOptions,
) -> TableCells:
    """A CSV's header is its first line with the `wanted` columns, or else with a `usual` one."""
    if extension(path) in CSV_TYPES:
        return read_csv_cells(path, wanted, usual, problems)
    if extension(path) in JSONL_TYPES:
        rows = dict(json_lines(path, problems))
        names = dict.fromkeys(name for row in rows.values() for name in row)
        return TableCells(
            path, list(rows), {n: [row.get(n) for row in rows.values()] for n in names}
        )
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


def read_csv_cells(
    path: Path, wanted: Sequence[str], usual: Sequence[str], problems: Problems
) -> TableCells:
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    header, rows = read_csv(path, [name.lower() for name in wanted], problems, usual)
    columns = {}
    for at, name in enumerate(header.written):
        cells = [row[at] if at < len(row) else "" for _, row in rows]
        if name in columns:
            raise DataError(f"{path}, line {header.line}: two columns are named {name!r}.")
        if name or any(cells):
            columns[name or f"column_{at + 1}"] = cells
    return TableCells(path, [line for line, _ in rows], columns, separator=header.separator)


def _typed(cells: list[str]) -> list[Any]:
    """A CSV column is numbers or truth values only if all its cells are such. `007` is text."""
    kinds: tuple[tuple[Callable[[str], object], Callable[[str], object]], ...] = (
        (_INTEGER.fullmatch, int),
        (_is_decimal, float),
        (("true", "false").__contains__, "true".__eq__),
    )
    for fits, read in kinds:
        if all(fits(value) for cell in cells if (value := cell.strip().lower()) not in MISSING):
            return [None if (v := cell.strip().lower()) in MISSING else read(v) for cell in cells]
    return cells


def _odd_number(cells: list[str]) -> int | None:
    """The first cell that keeps a column of mostly numbers from being one."""
    start = [cell.strip() for cell in cells[:100] if cell.strip()]
    if 2 * sum(_is_decimal(cell.replace(",", ".")) for cell in start) < len(start):
        return None
    plain = (
        (c.isascii() and c.isdigit()) or _is_decimal(c) or c in MISSING
        for c in (cell.strip().lower() for cell in cells)
    )
    return next((row for row, is_plain in enumerate(plain) if not is_plain), None)


def _maybe_thousands(cells: list[str]) -> list[int]:
    """The rows with a point, if all are like 1.200, which is 1200 where files have semicolons."""
    rows = [row for row, cell in enumerate(cells) if "." in cell]
    return rows if all(_THOUSANDS.fullmatch(cells[row].strip()) for row in rows) else []


def _is_decimal(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text) or _DECIMAL.fullmatch(text)) and math.isfinite(float(text))
