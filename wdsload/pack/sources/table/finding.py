"""Find the tables of a source, and the split that each one's name gives."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.format.split_names import split_called
from wdsload.pack.files import extension, media_field, walk
from wdsload.pack.reports import some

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


def find_tables(source: Path) -> tuple[dict[Path, str | None], list[Path]]:
    """Each table with its split, and those that are left out since they name none."""
    if not source.exists():
        raise NotFoundError(f"{source}: there is no such file or folder.")
    if not source.is_dir():
        if not _is_readable(str(source)):
            raise UsageError(f"{source} is no table: its name must end in {_KINDS}.")
        return {source: None}, []
    names = _tables_in(source)
    by_split, plain = defaultdict(list), _unpartitioned(names)
    for name in names:
        by_split[_split_of(plain[name])].append(name)
    left_out = by_split.pop(None, []) if len(by_split) > 1 else []
    for tables in by_split.values():
        sets = {(plain[name].parent, extension(name)) for name in tables}
        if len(tables) > 1 and sets != {(plain[tables[0]].parent, "parquet")}:
            raise UsageError(
                f"{source} holds several tables that may not belong together: {some(tables)}. "
                "Give one of them, or a folder with one table or one set of Parquet files a split."
            )
    found = {source / name: split for split, tables in by_split.items() for name in tables}
    return found, [source / name for name in left_out]


def _tables_in(folder: Path) -> list[Path]:
    files: list[str] = []
    for listing in walk(folder):
        files += [listing.prefix + n for n in listing.files if media_field(n) not in IMAGE_TYPES]
        if _PARTITION.sub("", listing.prefix).count("/") >= 2:
            listing.folders.clear()
    names = [*filter(is_table, files)] or [n for n in files if n.endswith((".json", ".json.gz"))]
    if not names:
        raise DataError(f"{folder} holds no table ({_KINDS}). For images alone, use pack folder.")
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
