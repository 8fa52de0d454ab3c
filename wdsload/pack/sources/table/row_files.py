"""Check the files that a table's rows name or hold, and give each its field."""

import functools
import logging
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.errors import DataError, NotFoundError
from wdsload.format.media_headers import RECORDED_TYPES
from wdsload.pack.checking import check_data, check_each, check_file
from wdsload.pack.files import find_path, stored_field
from wdsload.pack.items import FileSlice, Media, SourceFile
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.sources.table.cells import TableCells
from wdsload.pack.sources.table.embedded import EmbeddedFile
from wdsload.pack.sources.table.file_columns import FileColumn, advice, lacked_file
from wdsload.pack.sources.table.file_types import UNKNOWN_TYPE, content_type
from wdsload.pack.stored.shard_fields import ShardField
from wdsload.pack.trees import FileTree
from wdsload.pack.zips import zip_members

log = logging.getLogger("wdsload")

_NO_SUCH_FILE = "there is no such file"
_OWN_FIELDS = ("txt", "json")  # which the row's cells fill

# A field's name, where its bytes are, and its size if it is an image.
StoredFile = tuple[str, SourceFile | FileSlice | ShardField, Media | None]
# A file's whole path if it is not the tree's root and the cell, its type, size, stamp and media.
_Checked = tuple[str | None, str, int, int, Media | None]


class RowFiles(NamedTuple):
    row: int
    name: str  # from which its key is made
    path: str  # of its first file, from the source
    files: list[StoredFile]


def checked_files(
    table: TableCells,
    columns: Mapping[str, FileColumn],
    is_optional: bool,
    decode: bool,
    problems: Problems,
    options: PackOptions,
) -> Iterator[RowFiles]:
    """Each row whose files are all good. The column called "" holds the main ones."""
    checked = _checked_paths(table, columns, decode, options)
    main = columns.get("")
    has_known = main is not None and any(
        _type_of(cell, checked) not in (None, UNKNOWN_TYPE) for cell in _flat(main.cells)
    )
    whole = table.tree._replace(root="")
    for row in range(table.rows):
        first = main.cells[row] if main else None
        first = (first[0] if first else None) if type(first) is list else first
        written = first.name if isinstance(first, EmbeddedFile) else first
        if main and first is None and not is_optional and (cause := lacked_file(table, main, row)):
            cure = "If such rows are meant to have no file, add --optional-files"
            problems.add(table.origin(row), cause, cure=cure)
            continue
        files: list[StoredFile] = []
        for prefix, cell in _numbered(columns, row):
            content: SourceFile | FileSlice | ShardField
            if isinstance(cell, EmbeddedFile):
                name, kind, content, media, fault = cell
            elif isinstance(result := checked.get(cell, "its list of files has a gap"), str):
                name, fault = cell, result
            else:
                name, fault, (path, kind, size, stamp, media) = cell, "", result
                content = whole.source(path or table.tree.root + cell, size, stamp, None)
            if not fault and kind == UNKNOWN_TYPE and has_known and not prefix[:1].isalpha():
                fault = "it is of no known kind, unlike the files of the other rows"
            if fault:
                shown = prefix[:-1] if prefix[:1].isalpha() and not name else name
                problems.add(", ".join(filter(None, (table.origin(row), shown))), fault)
                break
            files.append(((prefix or "file." * (kind in _OWN_FIELDS)) + kind, content, media))
        else:
            stem = written.rpartition(".")[0] or written if written else f"{table.path.stem}_{row}"
            source = _from_source(table, first) if type(first) is str else written or ""
            yield RowFiles(row, stem, source, files)


def _numbered(columns: Mapping[str, FileColumn], row: int) -> Iterator[tuple[str, Any]]:
    """A row's files, each with the start of its field's name."""
    for prefix, column in columns.items():
        if (cell := column.cells[row]) is None:
            continue
        for at, file in enumerate(cell if type(cell) is list else [cell]):
            yield f"{prefix}{at}." if column.is_numbered else prefix, file


def _flat(cells: Sequence[Any]) -> Iterator[Any]:
    return (file for cell in cells for file in (cell if type(cell) is list else [cell]))


def _type_of(cell: Any, checked: Mapping[str, _Checked | str]) -> str | None:
    if isinstance(cell, EmbeddedFile):
        return cell.extension
    return found[1] if isinstance(found := checked.get(cell), tuple) else None


def _from_source(table: TableCells, written: str) -> str:
    name = written.replace("\\", "/")
    if name.startswith("/"):
        name = name.removeprefix(table.tree.root)
    return posixpath.normpath(name if name.startswith("/") else table.folder + name)


def _checked_paths(
    table: TableCells, columns: Mapping[str, FileColumn], decode: bool, options: PackOptions
) -> dict[str, _Checked | str]:
    """What the check of each path gave: its facts, or its fault."""
    cells = (file for column in columns.values() for file in _flat(column.cells))
    paths = list(dict.fromkeys(file for file in cells if type(file) is str))
    if not paths:
        return {}
    examine = functools.partial(_examine, table.tree, decode)
    checked = dict(zip(paths, check_each(examine, paths, len(paths), options), strict=True))
    if all(result == _NO_SUCH_FILE for result in checked.values()):
        way = "Download them first, as img2dataset does" if "://" in paths[0] else advice(table)
        raise DataError(f"{table.path}: none of its files exists, such as {paths[0]}. {way}.")
    named = [cell for cell in columns[""].cells if type(cell) is str]
    if again := len(named) - len(set(named)):
        log.warning("%s: %d row(s) repeat a file. Each is a sample with a copy", table.path, again)
    return checked


def _examine(tree: FileTree, decode: bool, written: str) -> _Checked:
    whole = tree._replace(root="")
    try:
        if written.startswith("/"):
            return written, *_facts(whole, written, decode)
        return None, *_facts(tree, written, decode)
    except (DataError, ValueError):
        if (path := _respelt(tree, written)) is None:
            raise DataError(_NO_SUCH_FILE) from None
    return path, *_facts(whole, path, decode)


def _facts(tree: FileTree, name: str, decode: bool) -> tuple[str, int, int, Media | None]:
    if (kind := stored_field(name)) in RECORDED_TYPES:
        return kind, *check_file(tree, name, decode=decode)[:3]
    data, stamp = tree.read(name)
    kind = content_type(data, kind)
    return kind, len(data), stamp, check_data(kind, data, decode=decode)


def _respelt(tree: FileTree, written: str) -> str | None:
    """The whole path of the file that a person meant."""
    if tree.archive is None and tree.remote is None:
        return str(found) if (found := find_path(written, [Path(tree.root)])) else None
    name = posixpath.normpath(tree.root + written.replace("\\", "/"))
    if tree.archive:
        return name if name in zip_members(tree.archive, tree.remote) else None
    assert tree.remote is not None
    try:
        tree.remote.store.stat(tree._replace(root="").address(name))
    except NotFoundError:
        return None
    return name
