"""Find the tables of a source, and the split that each one's name gives."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format.media_headers import RECORDED_TYPES
from wdsload.format.split_names import split_called
from wdsload.pack.files import extension, media_field
from wdsload.pack.reports import some
from wdsload.pack.trees import FileTree
from wdsload.pack.zips import zip_members
from wdsload.storage import urls

_KINDS = ".csv, .tsv, .jsonl, .json or .parquet"
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}\b")
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")  # a folder such as lang=en/
_REPEATING = ("pred", "trainval")  # tables of these names repeat the rows of others


def is_table(name: str) -> bool:
    """Among other files. There, most .txt files are captions, and most .json files no tables."""
    return extension(name.lower().removesuffix(".gz")) not in ("txt", "json") and _is_readable(name)


def _is_readable(name: str) -> bool:
    from wdsload.columns.reader.files import table_format  # which imports pyarrow

    return table_format(name) is not None


class _UrlPath(PosixPath):
    """For messages. A plain Path would drop a slash of the `://`."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)


class FoundTable(NamedTuple):
    source: FileTree  # the folder or zip that was given, or that of the table that was
    name: str  # from there
    split: str | None = None

    @property
    def path(self) -> Path:
        return (_UrlPath if self.source.remote else Path)(self.source.place(self.name))

    @property
    def folder(self) -> str:
        """From the source: "" or "a/b/"."""
        return "".join(self.name.rpartition("/")[:2])

    @property
    def tree(self) -> FileTree:
        return self.source.below(self.folder[:-1]) if self.folder else self.source


def table_at(path: Path) -> FoundTable:
    return FoundTable(_tree_at(path.parent), path.name)


def _tree_at(path: Path) -> FileTree:
    """A path may go on inside a zip, as data.zip/train does."""
    for above in path.parents:
        if (tree := FileTree.at(str(above))).archive:
            return tree.below(path.relative_to(above).as_posix())
    return FileTree.at(str(path))


def _remote_tree(url: str, storage_options: dict[str, Any] | None) -> FileTree:
    above, inside = url, ""
    while name := urls.basename(above):
        if name.lower().endswith(".zip"):
            tree = FileTree.at(above.rstrip("/"), storage_options)
            return tree.below(inside[:-1]) if inside else tree
        above, inside = urls.parent(above), f"{name}/{inside}"
    return FileTree.at(url, storage_options)


def find_tables(
    src: str, storage_options: dict[str, Any] | None
) -> tuple[list[FoundTable], list[FoundTable]]:
    """The tables to pack, and those that are left out since they name no split."""
    if (path := urls.local_path(src)) is None:
        source: Path = _UrlPath(urls.redact(src))
        if _is_readable(src) and not src.endswith("/"):
            return [
                FoundTable(_remote_tree(urls.parent(src), storage_options), urls.basename(src))
            ], []
        tree = _remote_tree(src, storage_options)
    else:
        tree = _tree_at(source := Path(path))
        if not tree.archive and not os.path.exists(source):
            raise NotFoundError(
                f"{src}: there is no such file or folder."
                + " For several tables, give their folder." * ("*" in src)
            )
        if tree.root[:-1] in zip_members(tree.archive) if tree.archive else not source.is_dir():
            if not _is_readable(path):
                raise UsageError(
                    f"{source} is no table: its name must end in {_KINDS}, or .zip. "
                    "Save a workbook as CSV."
                )
            return [table_at(source)], []
    names = _tables_in(tree)
    by_split, plain = defaultdict(list), _unpartitioned(names)
    for name in names:
        by_split[_split_of(plain[name])].append(name)
    left_out = by_split.pop(None, []) if len(by_split) > 1 else []
    for tables in by_split.values():
        sets = {(plain[name].parent, extension(name)) for name in tables}
        if len(tables) > 1 and sets != {(plain[tables[0]].parent, "parquet")}:
            raise UsageError(
                f"{source} holds several tables that may not belong together: {some(tables)}. "
                f"Give one of them, as in {source / tables[0]}, or a folder with one table or one "
                "set of Parquet files a split."
            )
    found = [FoundTable(tree, n.as_posix(), split) for split, own in by_split.items() for n in own]
    return found, [FoundTable(tree, name.as_posix()) for name in left_out]


def _tables_in(tree: FileTree) -> list[Path]:
    files: list[str] = []
    deepest = 3 if tree.archive else 2  # a zip often holds one folder, with all else in that
    for listing in tree.walk():
        if (depth := _PARTITION.sub("", listing.prefix).count("/")) <= deepest:
            others = (name for name in listing.files if media_field(name) not in RECORDED_TYPES)
            files += [listing.prefix + name for name in others]
        if depth >= deepest:
            listing.folders.clear()
    names = [*filter(is_table, files)] or [n for n in files if n.endswith((".json", ".json.gz"))]
    if not names:
        raise DataError(
            f"{tree.shown} holds no table ({_KINDS}). For files alone, use pack folder."
        )
    packed_twins = {f"{name}.gz" for name in names}
    return [Path(name) for name in names if name not in packed_twins]


def _unpartitioned(names: Sequence[Path]) -> dict[Path, Path]:
    """Each without the folders that only hold a column's cells, unless those name splits."""
    splits: dict[str, set[str]] = defaultdict(set)
    for column, cell in (pair for name in names for pair in _PARTITION.findall(name.as_posix())):
        splits[column] |= set(filter(split_called, [cell.lower()]))

    def kept(folder: re.Match[str]) -> str:
        return folder[0] if len(splits[folder[1]]) > 1 and folder[1].lower() != "split" else ""

    return {name: Path(_PARTITION.sub(kept, name.as_posix())) for name in names}


def _split_of(name: Path) -> str | None:
    if shard := _HUB_SHARD.match(name.name):
        return shard[1].lower()
    words = re.findall("[a-z]+", f"{name.stem} {name.parent.name}".lower())
    return next((word for word in words if split_called(word) and word not in _REPEATING), None)
