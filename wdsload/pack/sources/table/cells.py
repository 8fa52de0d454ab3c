"""The tables of a source, as the table reader gives them, in Python's lists."""

import contextlib
import functools
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wdsload.errors import DataError, Error, UsageError
from wdsload.format.media_headers import RECORDED_TYPES
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_left_out
from wdsload.pack.sources.table.bulky_cells import BulkyCells, LoggedLines
from wdsload.pack.sources.table.embedded import (
    ParquetColumns,
    ParquetPlace,
    read_columns,
    read_embedded,
)
from wdsload.pack.sources.table.finding import FoundTable, find_tables, table_at
from wdsload.pack.stored.byte_log import ByteLog
from wdsload.pack.trees import FileTree
from wdsload.storage import Store
from wdsload.storage.urls import redact

if TYPE_CHECKING:  # pyarrow is imported only when a table is read
    import pyarrow

    from wdsload.columns.reader.cells import Forms
    from wdsload.columns.reader.files import Keep, TableFile

# A file's part of a column and, if that is written as text, the forms that it has in all files.
_Part = tuple["pyarrow.Array", "Forms | None"]

# Tables that datasets ship beside their splits: Kaggle's, and Common Voice's.
_NO_SPLITS = re.compile(r".*submission.*|(in)?validated|other", re.IGNORECASE)
_PATH_THEN_SPACE = re.compile(rf"[^\t]*?\.(?:{'|'.join(RECORDED_TYPES)})(?= )", re.IGNORECASE)


class TableHints(NamedTuple):
    """What tells a CSV's header: its first line with the columns that are `wanted` for its
    split, or else with a `usual` one. `names` stand for a header that it lacks."""

    wanted: Callable[[str | None], Sequence[str]] = lambda split: ()
    usual: Sequence[str] = ()
    names: Sequence[str] = ()


class TableCells(NamedTuple):
    """One table, column by column."""

    path: Path
    tree: FileTree  # its folder, where its paths start
    folder: str  # that, from the source
    rows: int
    lines: Sequence[int] | None  # of the rows, in a file of text
    columns: dict[str, Sequence[Any]]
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

    def values(self, name: str) -> Sequence[Any]:
        """A column as JSON stores it. An embedded file leaves its name."""
        import pyarrow

        from wdsload.columns import arrays
        from wdsload.columns.reader import cells

        if name in self.embedded:
            return [*map(_file_name, self.columns[name])]
        if name not in self.forms:
            return self.columns[name]
        typed = cells.typed(pyarrow.array(self.columns[name], arrays.TEXT), self.forms[name])
        if typed.type != arrays.TEXT:
            return typed.to_pylist()
        cells.note_odd_cell(name, typed, self.origin)
        return self.columns[name]


def _file_name(cell: Any) -> Any:
    return [*map(_file_name, cell)] if type(cell) is list else getattr(cell, "name", cell)


def read_tables(
    src: str,
    hints: TableHints,
    spool: Callable[[object], Path],
    bucket: str | None,
    log: ByteLog,
    decode: bool,
    problems: Problems,
    options: PackOptions,
) -> Iterator[TableCells]:
    """Each table of a source. A column has one type in them all."""
    found, left_out = find_tables(src, options.storage_options)
    places = {table: functools.partial(spool, number) for number, table in enumerate(found)}
    bulky = {table: BulkyCells(log) for table in found}
    opened = {t: _open(t, hints, problems, places[t], bulky[t].keep) for t in found}
    parts = _unified(opened)

    def cells_of(table: FoundTable) -> dict[str, Sequence[Any]]:
        return {name: bulky[table].column(name, own) for name, (own, _) in parts[table].items()}

    _report_left_out(redact(src), left_out, hints.usual, lambda: [*map(cells_of, found)])
    for table in found:
        columns, (file, known), own = cells_of(table), opened.pop(table), parts.pop(table)
        count, lines = file.count, getattr(file, "lines", None)
        del file
        if known.embedded:
            path = _parquet_path(table, places[table])
            columns |= read_embedded(path, known, places[table], bucket, decode, options)
        yield TableCells(
            table.path,
            table.tree,
            table.folder,
            count,
            None if lines is None else lines.tolist(),
            {name: columns[name] for name in (*known.names, *own)},
            sorted(known.embedded, key=lambda name: known.marks.get(name) != "Image"),
            known.class_names,
            table.split,
            {  # a column with long cells is text
                name: forms
                for name, (_, forms) in own.items()
                if forms is not None and not any(name in each for each in bulky.values())
            },
        )


def read_alone(path: Path, usual: Sequence[str]) -> dict[str, list[Any]]:
    """The columns of a table that is only looked at, without its bad rows and embedded files."""
    table = table_at(path)
    [own] = _unified({table: _open(table, TableHints(usual=usual), Problems())}).values()
    return {name: cells.to_pylist() for name, (cells, _) in own.items()}


def _open(
    table: FoundTable,
    hints: TableHints,
    problems: Problems,
    spool: Callable[[], Path] | None = None,
    keep: "Keep | None" = None,
) -> tuple["TableFile", ParquetColumns]:
    from wdsload.columns.reader import files

    name, kind = str(table.path), files.table_format(table.name)
    if hints.names and kind != "csv":
        raise UsageError(f"--columns is for a list with no header, but {name} names its own.")
    if kind == "parquet":
        known = read_columns(path := _parquet_path(table, spool))
        store = path.remote.store if path.remote else Store(None)
        return files.ParquetTable(store, path.address, keep), known
    file: TableFile
    with contextlib.ExitStack() as stack:
        try:
            if table.source.archive:
                data: Any = io.BytesIO(table.source.read(table.name)[0])
            else:
                data = stack.enter_context(table.source.open(table.name))[0]
        except DataError as error:
            raise DataError(f"{name}: {error}.") from error
        if kind == "json":  # LLaVA's ids are numbers in some rows, and text in others
            file = files.read_json(name, files.text_pieces(name, data), problems.add, ["id"], keep)
        else:
            pieces = _with_tabs(files.text_pieces(name, data, b"\n"), len(hints.names))
            text = LoggedLines(stack.enter_context(contextlib.closing(ByteLog())), pieces)
            wanted = hints.wanted(table.split)
            file = files.read_csv(name, text, wanted, problems.add, hints.usual, hints.names, keep)
    return file, ParquetColumns(list(file.names), [], {}, {})


def _parquet_path(table: FoundTable, spool: Callable[[], Path] | None) -> ParquetPlace:
    """One in a zip is copied out, since it is read in any order."""
    if not table.source.archive:
        return ParquetPlace(str(table.path), table.source.address(table.name), table.source.remote)
    if not spool:
        return ParquetPlace(str(table.path), str(table.path))
    if not (path := Path(f"{spool()}-{table.path.name}")).exists():
        try:
            path.write_bytes(table.source.read(table.name)[0])
        except (DataError, OSError) as error:
            raise DataError(f"{table.path}: {error}. Unzip it, and pack that folder.") from error
    return ParquetPlace(str(table.path), str(path), is_copy=True)


def _with_tabs(pieces: Iterator[str], count: int) -> Iterable[str]:
    """A list of `count` columns, with tabs for the spaces between them. Spaces may also stand
    in a path at the start of a line, and in the last cell."""
    start = next(pieces, "")
    first, pieces = start.lstrip().partition("\n")[0], itertools.chain([start], pieces)
    if count < 2 or (re.search("[,;\t|]", first) and not _PATH_THEN_SPACE.match(first)):
        return pieces

    def cells(line: str) -> list[str]:
        if path := _PATH_THEN_SPACE.match(line):
            return [path[0], *line[path.end() :].split(None, count - 2)]
        return line.split(None, count - 1)

    return (
        "\n".join("\t".join(cells(line.strip())) for line in text.split("\n")) for text in pieces
    )


def _unified(
    opened: Mapping[FoundTable, tuple["TableFile", ParquetColumns]],
) -> dict[FoundTable, dict[str, _Part]]:
    """Each column is read from the files that have it, since a test set may lack the labels."""
    from wdsload.columns.reader.tables import TableReader, partitions

    holders: dict[tuple[str, str], list[FoundTable]] = defaultdict(list)
    for table, (file, known) in opened.items():
        for name in (name for name in known.names if name not in known.embedded):
            holders[name, "text" if file.separator else "typed"].append(table)
        for name in (name for name in partitions(table.name) if name not in file.names):
            holders[name, "folder"].append(table)
    parts: dict[FoundTable, dict[str, _Part]] = {table: {} for table in opened}
    for (name, _), tables in holders.items():
        reader = TableReader(
            [opened[table][0] for table in tables], [table.name for table in tables]
        )
        cells, forms = reader.written(name), reader.forms(name) if reader.is_text(name) else None
        for table, file in zip(tables, reader.files, strict=True):
            parts[table][name], cells = (cells[: file.count], forms), cells[file.count :]
    return parts


def _report_left_out(
    source: str,
    left_out: list[FoundTable],
    usual: Sequence[str],
    read_packed: Callable[[], list[dict[str, Sequence[Any]]]],
) -> None:
    """One that is like the others, but has rows of its own, is a split of an unknown name."""
    for path in (each.path for each in left_out if not _NO_SPLITS.fullmatch(each.path.stem)):
        columns = {}
        with contextlib.suppress(Error):
            columns = read_alone(path, usual)
        packed = read_packed() if columns else []
        if any(own.keys() == columns.keys() for own in packed):
            first = next(iter(columns))
            known = {str(cell) for own in packed if first in own for cell in own[first]}
            if not known.issuperset(map(str, columns[first])):
                raise UsageError(
                    f"{path} has the columns of the other tables, but its name gives no split. "
                    f"Name it for one, such as val or dev, or move it out of {source}."
                )
    names = [table.name for table in left_out]
    report_left_out(source, "table(s) whose name gives no split", names)
