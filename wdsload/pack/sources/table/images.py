"""Find and check the images that a table's rows name or hold."""

import functools
import logging
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from wdsload.common.arguments import choices
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.pack.checking import check_each, image_type, measure
from wdsload.pack.files import find_path, media_field, read_file
from wdsload.pack.items import FileSlice, Media, SourceFile
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.reports import some
from wdsload.pack.sources.table.cells import TableCells
from wdsload.pack.sources.table.embedded import EmbeddedFile
from wdsload.pack.sources.table.path_patterns import fill_pattern, fitting_patterns, pattern_columns

log = logging.getLogger("wdsload")

IMAGE_COLUMNS = ("file_name", "image", "img", "filename", "image_path", "filepath", "path")
_NO_SUCH_FILE = "there is no such file"

# A field's name, where its bytes are, and its size if it is an image.
StoredFile = tuple[str, SourceFile | FileSlice, Media | None]
_Cell = EmbeddedFile | str | None


def image_pattern(table: TableCells, given: str | None) -> str:
    """What --image is, or what it is taken to be."""
    if given:
        for name in pattern_columns(given):
            if not table.column_named(name):
                cause = f"--image: {table.path} has no column {name!r}"
                raise UsageError(f"{cause}. {choices(name, table.columns)}")
        return given
    usual = [name for name in map(table.column_named, IMAGE_COLUMNS) if name]
    if ranked := [name for name in usual if name in table.embedded] or table.embedded or usual:
        return ranked[0]
    raise UsageError(
        f"{table.path}: which of the columns {list(table.columns)} names the image? "
        f"{_advice(table)}."
    )


def _advice(table: TableCells) -> str:
    patterns = fitting_patterns(table.path, table.columns, table.split)
    for pattern in patterns:
        _refuse_headless(table, pattern)
    flags = [shlex.join(["--image", pattern]) for pattern in patterns]
    if len(flags) == 1:
        return f"Add {flags[0]}"
    if flags:
        return f"Several patterns find files. Choose that of each row's own image: {some(flags)}"
    return (
        "Give --image a column, or a pattern such as 'images/{id}.jpg', that makes a path from "
        f"{table.path.parent.absolute()}"
    )


def _refuse_headless(table: TableCells, pattern: str) -> None:
    """If the names of the columns lead to an image as a row does, they are a row."""
    names = pattern_columns(pattern)
    [path] = fill_pattern(pattern, {name: [name] for name in names})
    if media_field(path or "") in IMAGE_TYPES and os.path.isfile(f"{table.path.parent}/{path}"):
        raise DataError(
            f"{table.path} has no header: its first row names the image {path}. Put a line with "
            "the names of the columns above it, such as image,label."
        )


def checked_files(
    table: TableCells, pattern: str, decode: bool, problems: Problems, options: PackOptions
) -> Iterator[tuple[int, str, list[StoredFile]]]:
    """The number, name and files of each row whose files are all good."""
    _refuse_headless(table, pattern)
    columns = _file_columns(table, pattern)
    folder = os.path.join(table.path.parent.absolute(), "")
    paths = list(dict.fromkeys(c for cells in columns.values() for c in cells if type(c) is str))
    examine = functools.partial(_examine, folder, decode)
    checked = dict(zip(paths, check_each(examine, paths, len(paths), options), strict=True))
    if paths and all(result == _NO_SUCH_FILE for result in checked.values()):
        advice = "Download them first, as img2dataset does" if "://" in paths[0] else _advice(table)
        raise DataError(f"{table.path}: none of its images exists, such as {paths[0]}. {advice}.")
    named = [cell for cell in columns[""] if type(cell) is str]
    if again := len(named) - len(set(named)):
        log.warning(
            "%s: %d row(s) repeat an image. Each is a sample with a copy", table.path, again
        )

    for row, main in enumerate(columns[""]):
        written = main.name if isinstance(main, EmbeddedFile) else main
        files: list[StoredFile] = []
        for prefix, cells in columns.items():
            cell, fault = cells[row], ""
            if cell is None:
                fault = "" if prefix else f"its cell for {pattern!r} is empty"
            elif isinstance(cell, EmbeddedFile):
                fault = cell.fault or ("" if prefix or cell.media else "it is no image")
                files.append((prefix + cell.extension, cell.content, cell.media))
            elif isinstance(result := checked[cell], str):
                fault = result
            else:
                path, field, size, mtime_ns, media = result
                files.append(
                    (prefix + field, SourceFile(path or folder + cell, size, mtime_ns), media)
                )
            if fault:
                origin = ", ".join(filter(None, (table.origin(row), prefix[:-1] or written)))
                problems.add(origin, fault)
                break
        else:
            stem = written.rpartition(".")[0] or written if written else f"{table.path.stem}_{row}"
            yield row, stem, files


def _file_columns(table: TableCells, pattern: str) -> dict[str, list[_Cell]]:
    """Each column of files, by the start of its field's name. That of the main image is ""."""
    names = {name: table.column_named(name) or name for name in pattern_columns(pattern)}
    used = list(names.values())
    columns: dict[str, list[_Cell]] = {}
    if used[0] in table.embedded:
        columns[""] = table.columns[used[0]]
    else:
        columns[""] = [*fill_pattern(pattern, {a: table.columns[b] for a, b in names.items()})]
    for name, cells in table.columns.items():
        if name not in used and (name in table.embedded or name.endswith("_file_name")):
            prefix = re.sub(r"[^a-z0-9_-]", "_", name.removesuffix("_file_name").lower())
            while f"{prefix}." in columns or not prefix.strip("_"):
                prefix += "1"
            if name in table.embedded:
                columns[f"{prefix.lstrip('_')}."] = cells
            elif any(media_field(str(cell)) in IMAGE_TYPES for cell in cells):
                columns[f"{prefix.lstrip('_')}."] = [*fill_pattern("file", {"file": cells})]
    return columns


def _examine(folder: str, decode: bool, written: str) -> tuple[str | None, str, int, int, Media]:
    """The file's path if it is not simply `folder + written`, its field, size, time and media."""
    path = written if written.startswith("/") else None
    try:
        data, mtime_ns = read_file(path or folder + written)
    except (DataError, ValueError):
        if (found := find_path(written, [Path(folder)])) is None:
            raise DataError(_NO_SUCH_FILE) from None
        data, mtime_ns = read_file(path := str(found))
    media = measure("", data, decode=decode)
    field = media_field(written)
    return path, field if field in IMAGE_TYPES else image_type(data), len(data), mtime_ns, media
