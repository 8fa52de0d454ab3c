"""List, find and read the local files of a source."""

import contextlib
import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format.media_headers import RECORDED_TYPES

_JPEG_SPELLINGS = ("jpeg", "jpe", "jfif")
_USUAL_FIELDS = {  # by extension, since a large folder asks millions of times
    spelt: "jpg" if each in _JPEG_SPELLINGS else each
    for each in RECORDED_TYPES | {"txt", "npy"}
    for spelt in (f".{each}", f".{each.upper()}")
}
_EXTENSION = re.compile(r"\.((?:[a-z]{1,8}\.(?=gz$))?(?!\d+$|cls$)[a-z0-9]{1,12})$")


def read_file(path: str | os.PathLike[str]) -> tuple[bytes, int]:
    """Return a regular file's bytes and modification time. The error gives the cause alone."""
    try:
        descriptor, status = _open_regular(path)
        try:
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


@contextlib.contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, int, int]]:
    """As `read_file`, for what may not fit in memory: the open file, its size and its time."""
    try:
        descriptor, status = _open_regular(path)
        with open(descriptor, "rb") as file:
            yield file, status.st_size, status.st_mtime_ns
    except OSError as error:
        raise DataError(f"cannot read it: {error.strerror}") from error


def _open_regular(path: str | os.PathLike[str]) -> tuple[int, os.stat_result]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise DataError("it is not a regular file")
    return descriptor, status


def stored_field(path: str) -> str:
    """As `media_field`, for a file of any kind: also `nii.gz`, and `bin` if it has no extension."""
    if field := _USUAL_FIELDS.get(path[path.rfind(".") :]):
        return field
    found = _EXTENSION.search(path.lower())
    return _USUAL_FIELDS.get(found[0], found[1]) if found else "bin"


def without_extension(path: str) -> str:
    if path[(dot := path.rfind(".")) :] in _USUAL_FIELDS:
        return path[:dot]
    return path[: -len(found[0])] if (found := _EXTENSION.search(path.lower())) else path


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
        raise NotFoundError(f"{root}: there is no such folder.")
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


def find_path(written: str, folders: Sequence[Path]) -> Path | None:
    """Find a path that a person wrote, trying a relative one against each folder in turn."""
    typed = os.path.expanduser(written.strip())
    slashed = typed.replace("\\", "/")
    accents = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    for spelling in dict.fromkeys((written, typed, slashed, *accents)):
        for folder in folders:
            if spelling and os.path.exists(folder / spelling):
                return folder / spelling
    return None


def extension(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(path)[1][1:].lower()
