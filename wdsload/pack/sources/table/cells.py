"""The tables of a source, as the table reader gives them, in Python's lists."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wdsload.errors import DataError, Error, UsageError
from wdsload.pack.files import read_file
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_left_out
from wdsload.pack.sources.table.embedded import ParquetColumns, read_columns, read_embedded
from wdsload.pack.sources.table.finding import find_tables
from wdsload.storage import Store

if TYPE_CHECKING:  # pyarrow is imported only when a table is read
    import pyarrow

    from wdsload.columns.reader.cells import Forms
    from wdsload.columns.reader.files import TableFile

# A file's part of a column and, if that is written as text, the forms that it has in all files.
_Part = tuple["pyarrow.Array", "Forms | None"]


class TableCells(NamedTuple):
    """One table, column by column."""

    path: Path
    lines: Sequence[int] | None  # of the rows, in a file of text
    columns: dict[str, list[Any]]
    embedded: Sequence[str]
    class_names: Mapping[str, list[str]]
    split: str | None  # if it is one of a folder's tables
    forms: Mapping[str, "Forms"]  # of the columns that are written as text

    def origin(self, row: int) -> str:
        return f"{self.path}, " + (
            f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        )

    def column_named(self, wanted: str) -> str | None:
        """The column of that name, in any letter case."""
        alike = (name for name in self.columns if name.lower() == wanted.strip().lower())
        return wanted if wanted in self.columns else next(alike, None)

    def values(self, name: str) -> list[Any]:
        """A column as JSON stores it. An embedded file leaves its name."""
        import pyarrow

        from wdsload.columns import arrays
        from wdsload.columns.reader import cells

        if name in self.embedded:
            return [getattr(cell, "name", cell) for cell in self.columns[name]]
        if name not in self.forms:
            return self.columns[name]
        typed = cells.typed(pyarrow.array(self.columns[name], arrays.TEXT), self.forms[name])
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
    """Each table of a source. A column has one type in them all.

    A CSV's header is its first line with the columns that are `wanted` for its split, or else
    with a `usual` one.
    """
    found, left_out = find_tables(source)
    opened = {path: _open(path, wanted(split), usual, problems) for path, split in found.items()}
    parts = _unified(source, opened)
    _report_left_out(source, left_out, usual, list(parts.values()))
    for number, (path, split) in enumerate(found.items()):
        (file, known), own = opened.pop(path), parts.pop(path)
        columns = {name: cells.to_pylist() for name, (cells, _) in own.items()}
        if known.embedded:
            place = functools.partial(spool, number)
            columns |= read_embedded(path, known, place, decode, options)
        lines = getattr(file, "lines", None)
        yield TableCells(
            path,
            None if lines is None else lines.tolist(),
            {name: columns[name] for name in (*known.names, *own)},
            sorted(known.embedded, key=lambda name: name not in known.images),
            known.class_names,
            split,
            {name: forms for name, (_, forms) in own.items() if forms is not None},
        )


def read_alone(path: Path, usual: Sequence[str]) -> dict[str, list[Any]]:
    """The columns of a table that is only looked at, without its bad rows and embedded files."""
    [own] = _unified(path, {path: _open(path, (), usual, Problems())}).values()
    return {name: cells.to_pylist() for name, (cells, _) in own.items()}


def _open(
    path: Path, wanted: Sequence[str], usual: Sequence[str], problems: Problems
) -> tuple["TableFile", ParquetColumns]:
    from wdsload.columns.reader import files

    if (kind := files.table_format(str(path))) == "parquet":
        known = read_columns(path)
        return files.ParquetTable(Store(None), str(path)), known
    try:
        text = files.unpacked_text(path.name, read_file(path)[0])
    except DataError as error:
        raise DataError(f"{path}: {error}.") from error
    file: TableFile
    if kind == "csv":
        file = files.read_csv(str(path), text, wanted, problems.add, usual)
    else:
        file = files.read_json(str(path), text, problems.add)
    return file, ParquetColumns(list(file.names), [], [], {})


def _unified(
    source: Path, opened: Mapping[Path, tuple["TableFile", ParquetColumns]]
) -> dict[Path, dict[str, _Part]]:
    """Each column is read from the files that have it, since a test set may lack the labels."""
    from wdsload.columns.reader.tables import TableReader, partitions

    below = {path: path.relative_to(source).as_posix() for path in opened}
    holders: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for path, (file, known) in opened.items():
        for name in (name for name in known.names if name not in known.embedded):
            holders[name, "text" if file.separator else "typed"].append(path)
        for name in (name for name in partitions(below[path]) if name not in file.names):
            holders[name, "folder"].append(path)
    parts: dict[Path, dict[str, _Part]] = {path: {} for path in opened}
    for (name, _), paths in holders.items():
        reader = TableReader([opened[path][0] for path in paths], [below[path] for path in paths])
        cells, forms = reader.written(name), reader.forms(name) if reader.is_text(name) else None
        for path, file in zip(paths, reader.files, strict=True):
            parts[path][name], cells = (cells[: file.count], forms), cells[file.count :]
    return parts


def _report_left_out(
    source: Path, left_out: list[Path], usual: Sequence[str], packed: list[dict[str, _Part]]
) -> None:
    """One that is like the others, but has rows of its own, is a split of an unknown name."""
    for path in (path for path in left_out if "submission" not in path.name.lower()):
        columns = {}
        with contextlib.suppress(Error):
            columns = read_alone(path, usual)
        if columns and any(own.keys() == columns.keys() for own in packed):
            first = next(iter(columns))
            known = {str(cell) for own in packed if first in own for cell in own[first][0].tolist()}
            if not known.issuperset(map(str, columns[first])):
                raise UsageError(
                    f"{path} has the columns of the other tables, but its name gives no split. "
                    f"Name it for one, such as val or dev, or move it out of {source}."
                )
    names = [path.relative_to(source) for path in left_out]
    report_left_out(source, "table(s) whose name gives no split", names)
