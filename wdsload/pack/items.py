"""What a source hands to the packer."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from wdsload.errors import DataError
from wdsload.ops.decode.video import zip_frames
from wdsload.pack.files import read_file, visible_files
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.pack.stored.shard_fields import ShardField
from wdsload.pack.zips import read_member
from wdsload.storage.urls import redact
from wdsload.write.encoding import encode_value

Media = tuple[int, int, int]  # upright width, upright height, frames
COLUMNS_FIELD = "columns.json"  # holds the columns of a selection that was packed
PORTION_BYTES = 64 * 2**20
_MOST_PER_PORTION = 2**15
SCRATCH_ADVICE = "Give --scratch a folder with room for the images, which all workers can reach."


@dataclass(slots=True)
class Item:
    """One sample to be packed.

    A field is bytes, str, int, dict or ndarray, or else a `Path` or `SourceFile`, which is read
    only when its shard is written. `origin` names the sample in messages ("file, line 7").
    `path` is its main file, relative to the source and with forward slashes. `start` is the
    second of that file at which a segment begins.
    """

    key: str
    fields: dict[str, Any]
    origin: str
    media: dict[str, Media] = field(default_factory=dict)
    path: str = ""
    start: float | None = None


class LazyItems(Sequence[Item]):
    """Makes each item from its cell of every column, so only names and numbers stay in memory.

    A shard's part of them travels to the worker as it is. So the items are made there, on all
    cores, and `make` must give the same anywhere: a `SourceFile`, and never a `Path`.
    """

    weights: np.ndarray | None = None  # for `cut_shards`, if the source has worked them out

    def __init__(self, make: Callable[..., Item], *columns: Any) -> None:
        self._make, self._columns = make, columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: Any) -> Any:
        return self._make(*(column[row] for column in self._columns))

    def __iter__(self) -> Iterator[Item]:
        return map(self._make, *self._columns)

    def loaded(self) -> Iterator[Item]:
        """The items for a shard's writer. A source may read their fields together here."""
        return iter(self)

    def take(self, rows: list[int]) -> "LazyItems":
        parts = (
            column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]
            for column in self._columns
        )
        return LazyItems(self._make, *parts)


def portable(items: Sequence[Item], rows: list[int]) -> LazyItems:
    """Those items, with paths that mean the same in any worker."""
    if isinstance(items, LazyItems):
        return items.take(rows)
    chosen = (portable_item(items[row]) for row in rows)
    cells = [(item.key, item.fields, item.origin, item.media, item.path) for item in chosen]
    return LazyItems(Item, *zip(*cells, strict=True))


def portable_item(item: Item) -> Item:
    fields = {
        name: source_at(value) if hasattr(value, "__fspath__") else value
        for name, value in item.fields.items()
    }
    return Item(item.key, fields, item.origin, item.media, item.path)


def portions(items: Iterable[Item], most_bytes: int = PORTION_BYTES) -> Iterator[list[Item]]:
    """As many items at a time as may be read into memory together."""
    portion, size = [], 0
    for item in items:
        portion.append(item)
        for value in item.fields.values():
            size += getattr(value.plan if isinstance(value, FilePart) else value, "size", 0)
        if size >= most_bytes or len(portion) == _MOST_PER_PORTION:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion


def stored_bytes(field: str, value: Any) -> bytes:
    return value.read() if isinstance(value, _UNREAD) else encode_value(field, value)


class SourceFile(NamedTuple):
    """A file as it was when first seen, and the function that turns its bytes into a field.

    In an `archive`, the path is a member's name, and its checksum stands in for the time.
    With `remote`, the path or the archive is a URL, and a number for its version stands in.
    """

    path: str
    size: int
    mtime_ns: int
    convert: Callable[[bytes], bytes] | None = None
    archive: str | None = None
    remote: RemoteFiles | None = None
    growth: int = 0  # the most bytes that `convert` adds

    def read(self) -> bytes:
        try:
            if self.archive:
                data, mtime_ns = read_member(self.archive, self.path, self.remote)
            else:
                data, mtime_ns = (self.remote.read if self.remote else read_file)(self.path)
            if (len(data), mtime_ns) != (self.size, self.mtime_ns):
                raise DataError("it changed while packing. Run the command again")
            return self.convert(data) if self.convert else data
        except DataError as error:
            raise DataError(f"{redact(self.path)}: {error}") from error


class FrameFolder(NamedTuple):
    """A folder of a video's frames, stored as one zip. Size and time are sums over its files."""

    path: str
    size: int
    mtime_ns: int

    def read(self) -> bytes:
        try:
            return zip_frames(self.path)
        except DataError as error:
            raise DataError(f"{self.path}: {error}") from error


class FileSlice(NamedTuple):
    """Bytes that wait in a scratch file. `digest` stands for them, wherever that file is."""

    path: str
    start: int
    size: int
    digest: int

    def read(self) -> bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), self.size, self.start)
        except OSError as error:
            raise DataError(f"{self.path}: {error.strerror}. {SCRATCH_ADVICE}") from error
        if xxhash.xxh3_64_intdigest(data) != self.digest:
            raise DataError(f"{self.path} changed while packing. Run the command again.")
        return data


class FilePart(NamedTuple):
    """A segment of a video or a sound of this `kind`. Its plan has a `start` and a `size`."""

    source: bytes | SourceFile | FileSlice | ShardField
    kind: str
    plan: Any


_UNREAD = (SourceFile, FrameFolder, FileSlice, ShardField)


def source_at(path: os.PathLike[str]) -> SourceFile | FrameFolder:
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            return SourceFile(os.path.abspath(path), status.st_size, status.st_mtime_ns)
        frames = [file.stat() for file in visible_files(path, recursive=False) if file.is_file()]
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}.") from error
    mtime_ns = status.st_mtime_ns + sum(frame.st_mtime_ns for frame in frames)
    return FrameFolder(os.path.abspath(path), sum(frame.st_size for frame in frames), mtime_ns)
