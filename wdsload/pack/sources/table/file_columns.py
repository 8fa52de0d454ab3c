"""Which columns of a table give its rows' files, and whether a row may have none."""

import itertools
import re
import shlex
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from wdsload.common.arguments import choices
from wdsload.errors import DataError, UsageError
from wdsload.pack.reports import some
from wdsload.pack.sources.table.cells import TableCells
from wdsload.pack.sources.table.file_types import names_recording
from wdsload.pack.sources.table.globs import matching_files
from wdsload.pack.sources.table.lists import written_list
from wdsload.pack.sources.table.path_patterns import (
    FILE_COLUMN,
    fill_pattern,
    fitting_patterns,
    pattern_columns,
    star_pieces,
)

IMAGE_COLUMNS = ("file_name", "image", "img", "filename", "image_path", "filepath", "path")
_FURTHER_COLUMN = re.compile(r"(.*)_file_names?")
_OTHER_MAIN_COLUMN = re.compile(
    r"(.*_)?file_names?|images|(video|audio)(s|_?(file)?_?path)?", re.IGNORECASE
)
_MARKER = re.compile("<(?:image|video|audio)>")  # where a conversation shows a file
_EXAMPLE_ROWS = 200
_NAME_COLUMNS = "Name its columns, as in --columns path,label"


class FileColumn(NamedTuple):
    pattern: str
    cells: Sequence[Any]  # each a path, an embedded file, a list of those, or None
    is_numbered: bool = False  # its fields are 0.jpg, 1.jpg and so on


def file_columns(table: TableCells, given: str | None, text: str | None) -> dict[str, FileColumn]:
    """Each column of files, by the start of its fields' names. That of the main files is "".

    `given` is --image, and `text` the column of text. A table of text alone has none.
    """
    if (pattern := _main_pattern(table, given, text)) is None:
        return {}
    _refuse_headless(table, pattern)
    columns = {"": FileColumn(pattern, _cells(table, pattern))}
    used = set(map(table.column_named, pattern_columns(pattern)))
    for name, cells in table.columns.items():
        further = _FURTHER_COLUMN.fullmatch(name)
        is_files = name in table.embedded or (further and any(map(names_recording, cells)))
        if is_files and name not in used:
            prefix = re.sub(r"[^a-z0-9_-]", "_", (further[1] if further else name).lower())
            while f"{prefix}." in columns or not prefix.strip("_"):
                prefix += "1"
            columns[f"{prefix.lstrip('_')}."] = FileColumn(name, _cells(table, name))
    return columns


def numbered_alike(
    tables: Sequence[TableCells], columns: Sequence[dict[str, FileColumn]], is_optional: bool
) -> None:
    """Number a column's files in all the tables, if a row of any may have several or none."""
    numbered = {""} if is_optional else set()
    for table, own in zip(tables, columns, strict=True):
        numbered |= {prefix for prefix, column in own.items() if list in map(type, column.cells)}
        if "" in own and "" not in numbered:
            bare = (row for row, cell in enumerate(own[""].cells) if cell is None)
            numbered |= {""} if any(_converses(table, row) for row in bare) else set()
    for own in columns:
        own |= {prefix: own[prefix]._replace(is_numbered=True) for prefix in numbered & own.keys()}


def lacked_file(table: TableCells, main: FileColumn, row: int) -> str | None:
    """Why a row that has no file seems to need one. A conversation or an empty list does not."""
    empty = f"its cell for {main.pattern!r} is empty"
    if not main.is_numbered or not (main.cells[row] == [] or _converses(table, row)):
        return empty
    return f"{empty}, but {sign}" if (sign := _sign_of_file(table, row)) else None


def _converses(table: TableCells, row: int) -> bool:
    """Whether a cell is a list of turns, such as {"from": "human", "value": "Hello"}."""
    turns = (cells[row] for cells in table.columns.values())
    first = (cell[0] for cell in turns if type(cell) is list and cell and type(cell[0]) is dict)
    return any(turn.keys() & {"from", "role", "user"} for turn in first)


def _sign_of_file(table: TableCells, row: int) -> str | None:
    for name, cells in table.columns.items():
        if name not in table.embedded:
            if names_recording(cell := cells[row]):
                return f"its {name!r} names a file"
            if marker := _MARKER.search(str(cell)):
                return f"its {name!r} has {marker[0]}"
    return None


def _main_pattern(table: TableCells, given: str | None, text: str | None) -> str | None:
    """What --image is, or what it is taken to be."""
    if given:
        for name in pattern_columns(given):
            if not table.column_named(name):
                cause = f"--image: {table.path} has no column {name!r}"
                raise UsageError(f"{cause}. {choices(name, table.columns)}")
        return given
    usual = [name for name in map(table.column_named, IMAGE_COLUMNS) if name]
    others = [*filter(_OTHER_MAIN_COLUMN.fullmatch, table.columns)]
    if ranked := [n for n in usual if n in table.embedded] or table.embedded or usual or others:
        return ranked[0]
    if _is_text_alone(table, text):
        return None
    if any(names_recording(word) for name in table.columns for word in name.split()):
        raise DataError(f"{table.path} has no header: it starts with a file. {_NAME_COLUMNS}.")
    raise UsageError(
        f"{table.path}: which of the columns {list(table.columns)} names the file? If its rows "
        f"are text alone, add --no-files. {advice(table)}."
    )


def _is_text_alone(table: TableCells, text: str | None) -> bool:
    """Only if nothing hints at files. Beside text, an id may name files that lie elsewhere."""
    if any(map(FILE_COLUMN.fullmatch, table.columns)):
        return False
    is_prose = text and text.lower() != "caption" and not any(map(_is_id, table.columns))
    if not is_prose and not _converses(table, 0):
        return False
    rows = range(0, table.rows, table.rows // _EXAMPLE_ROWS + 1)
    return not any(_sign_of_file(table, row) for row in rows) and not _fitting(table)


def _is_id(column: str) -> bool:
    return bool(re.search(r"(?i:(^|[ _])(u?u?id|key|name|url))$|Id$", column))


def _cells(table: TableCells, pattern: str) -> Sequence[Any]:
    own = {
        name: table.columns[table.column_named(name) or name] for name in pattern_columns(pattern)
    }
    name, cells = next(iter(own.items()))
    if table.column_named(name) in table.embedded:
        return cells
    if len(pieces := star_pieces(pattern)) > 1:
        return _globbed(table, pieces, own)
    if dict in map(type, cells):
        raise UsageError(
            f"{table.path}: its column {name!r} holds objects, and no files or paths. Save them "
            "as files and name those, or add --no-files to store the objects in json."
        )
    own = {name: [*map(_paths_in, cells)] for name, cells in own.items()}
    if not (listed := [name for name, cells in own.items() if list in map(type, cells)]):
        return fill_pattern(pattern, own)
    if len(listed) > 1:
        raise UsageError(f"--image: {some(listed)} all hold lists. A pattern takes one of those.")
    lists = [cell if type(cell) is list else [cell] for cell in own[listed[0]]]
    spread = {n: [c for c, files in zip(own[n], lists, strict=True) for _ in files] for n in own}
    paths = iter(fill_pattern(pattern, spread | {listed[0]: [*itertools.chain(*lists)]}))
    return [
        [next(paths) for _ in cell] if type(cell) is list else next(paths)
        for cell in own[listed[0]]
    ]


def _paths_in(cell: Any) -> Any:
    """A CSV holds a list as Python prints it."""
    is_list = type(cell) is str and cell.startswith(("['", '["', "[]"))
    return cell if not is_list or (paths := written_list(cell)) is None else paths


def _globbed(table: TableCells, pieces: list[str], own: dict[str, Sequence[Any]]) -> list[Any]:
    """One file is no list. A row that none fits keeps its pattern, and so is reported."""
    if "" in pieces[1:-1]:
        raise UsageError("--image takes no **. Write */ for each level of folders.")
    filled = [fill_pattern(p, own) if "{" in p else [p] * table.rows for p in pieces]
    rows: list[Any] = [None if None in row else row for row in zip(*filled, strict=True)]
    start = "".join(pieces[0].partition("{")[0].rpartition("/")[:2])
    found = matching_files(table.tree, start, [*filter(None, rows)])
    files = (row and (found[row] or ["*".join(row)]) for row in rows)
    return [paths[0] if paths and len(paths) == 1 else paths for paths in files]


def advice(table: TableCells) -> str:
    patterns = _fitting(table)
    for pattern in patterns:
        _refuse_headless(table, pattern)
    flags = [shlex.join(["--image", pattern]) for pattern in patterns]
    if len(flags) == 1:
        return f"Add {flags[0]}"
    if flags:
        return f"Several patterns find files. Choose that of each row's own file: {some(flags)}"
    folder = table.tree.shown if table.tree.archive or table.tree.remote else table.tree.root
    return (
        "Give --image a column, or a pattern such as 'images/{id}.jpg', that makes a path from "
        + folder
    )


def _fitting(table: TableCells) -> list[str]:
    return fitting_patterns(table.path, table.columns, table.split, table.tree)


def check_header(table: TableCells, is_confirmed: bool) -> None:
    """Of a CSV of text alone with no known column. Any row of it could pass for a header."""
    from wdsload.columns.reader.files import table_format

    if table_format(table.path.name) != "csv":
        return
    names = [textwrap.shorten(name, 40) for name in table.columns]
    if names[1:] and all(re.fullmatch(r"column_\d+", name) for name in names[1:]):
        raise DataError(
            f"{table.path}: its first line ({names[0]}) looks like a title. Remove the lines "
            "above the header or, if there is no header, name the columns with --columns."
        )
    if not is_confirmed:
        example = ",".join(f"name{at}" for at in range(1, len(names) + 1))
        raise DataError(
            f"{table.path}: its first line ({some(names)}) may be a header or a row. If it is the "
            f"header, add --header. If it is a row, add --columns {example} with names of your "
            "own; text becomes txt, and label cls."
        )


def _refuse_headless(table: TableCells, pattern: str) -> None:
    """If the names of the columns lead to a file as a row does, they are a row."""
    [path] = fill_pattern(pattern, {name: [name] for name in pattern_columns(pattern)})
    if not path or not names_recording(path):
        return
    try:
        table.tree.read(path)
    except (DataError, ValueError):
        return
    raise DataError(f"{table.path} has no header: its first row names {path}. {_NAME_COLUMNS}.")
