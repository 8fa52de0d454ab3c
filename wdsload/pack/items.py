"""What a source hands to the packer, and the rules for naming it."""

import os
import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.ops.decode.video import zip_frames
from wdsload.pack.zips import read_member

Media = tuple[int, int, int]  # upright width, upright height, frames

# With a suffix and a field name, a key still fits the 100 bytes of a plain tar header.
_KEY_LENGTH = 64
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
SCRATCH_ADVICE = "Give --scratch a folder with room for the images, which all workers can reach."
_JPEG_SPELLINGS = ("jpeg", "jpe", "jfif")


@dataclass(slots=True)
class Item:
    """One sample to be packed.

    A field is bytes, str, int, dict or ndarray, or else a `Path` or `SourceFile`, which is read
    only when its shard is written. `origin` names the sample in messages ("file, line 7").
    """

    key: str
    fields: dict[str, Any]
    origin: str
    media: dict[str, Media] = field(default_factory=dict)


class SourceFile(NamedTuple):
    """A file as it was when first seen, and the function that turns its bytes into a field.

    In an `archive`, the path is a member's name, and its checksum stands in for the time.
    """

    path: str
    size: int
    mtime_ns: int
    convert: Callable[[bytes], bytes] | None = None
    archive: str | None = None

    def read(self) -> bytes:
        try:
            zipped = self.archive
            data, mtime_ns = read_member(zipped, self.path) if zipped else read_file(self.path)
            if (len(data), mtime_ns) != (self.size, self.mtime_ns):
                raise DataError("it changed while packing. Run the command again")
            return self.convert(data) if self.convert else data
        except DataError as error:
            raise DataError(f"{self.path}: {error}") from error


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


def read_file(path: str | os.PathLike[str]) -> tuple[bytes, int]:
    """Return a regular file's bytes and modification time. The error gives the cause alone."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise DataError("it is not a regular file")
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size:
                if not (more := os.read(descriptor, status.st_size - len(data))):
                    break
                data += more
            return data, status.st_mtime_ns
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DataError(f"cannot read it: {error.strerror}") from error


def safe_keys(names: Sequence[str]) -> list[str]:
    """Give each name a short, dot-free ASCII key that is unique even when case is ignored.

    A name's key does not depend on the order of `names`. Equal names are numbered in turn.
    """
    keys = [_plain_key(name) for name in names]
    uses = Counter(key.lower() for key in keys)
    clashing = [row for row, key in enumerate(keys) if uses[key.lower()] > 1]
    numbers: dict[str, int] = {}
    for row in sorted(clashing, key=names.__getitem__):
        stem = keys[row].lower()
        number = numbers[stem] = numbers.get(stem, 0) + 1
        while f"{stem}-{number}" in uses:
            number = numbers[stem] = number + 1
        keys[row] += f"-{number}"
    return keys


def _plain_key(name: str) -> str:
    letters = name
    if not name.isascii():
        name = unicodedata.normalize("NFC", name)  # macOS stores accents apart
        letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    # A leading "-" reads as an option, and webdataset skips names such as "__x__".
    key = _UNSAFE.sub("_", letters).lstrip("_-")
    if key and len(key) <= _KEY_LENGTH and name.isascii():
        return key
    digest = xxhash.xxh32_hexdigest(name.encode("utf-8", "surrogatepass"))
    return f"{key[-_KEY_LENGTH:].lstrip('_-')}-{digest}".lstrip("-")


def media_field(path: str | os.PathLike[str]) -> str:
    """The field that a file is stored under: its lower-cased extension, `jpg` for any JPEG."""
    _, dot, extension = os.fspath(path).rpartition(".")  # os.path.splitext is far slower
    extension = extension.lower() if dot and "/" not in extension else ""
    return "jpg" if extension in _JPEG_SPELLINGS else extension


def visible_files(folder: str | os.PathLike[str], *, recursive: bool) -> list[Path]:
    """The files in a folder, sorted, without hidden ones and without `__MACOSX`."""
    found = []
    for listing in walk(folder):
        found += [Path(folder, listing.prefix + name) for name in listing.files]
        if not recursive:
            break
    return sorted(found)


class Listing(NamedTuple):
    """The visible names in one folder. `prefix` is its relative path: "" or "a/b/"."""

    prefix: str
    files: list[str]
    folders: list[str]
    loops: list[str]  # links to a folder that holds this one


def walk(root: str | os.PathLike[str]) -> Iterator[Listing]:
    """List `root` and all below it in sorted order, following links but never in a circle.

    Names that the caller removes from a listing's `folders` are not entered.
    """
    if not os.path.exists(root):
        raise NotFoundError(f"{root}: there is no such folder. The source must be a local folder.")
    if not os.path.isdir(root):
        raise UsageError(f"{root} is a file, but this source is a folder of files.")
    pending: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
    while pending:
        prefix, above = pending.pop()
        listing = Listing(prefix, [], [], [])
        real_paths = {}
        for entry in _visible_entries(os.path.join(root, prefix)):
            if not _is_folder(entry):
                listing.files.append(entry.name)
                continue
            real = real_paths[entry.name] = os.path.realpath(entry)
            is_loop = any(os.path.commonpath((real, folder)) == real for folder in above)
            (listing.loops if is_loop else listing.folders).append(entry.name)
        yield listing
        for name in reversed(listing.folders):
            pending.append((f"{prefix}{name}/", (*above, real_paths[name])))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _visible_entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not is_hidden(e.name)]
    except OSError as error:
        raise DataError(f"{folder}: cannot list this folder: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself: reported like any file that cannot be read
        return False
