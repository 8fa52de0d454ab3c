"""Read the members of a zip in any order, without unpacking it."""

import bisect
import functools
import io
import os
import struct
import threading
import zipfile
import zlib
from typing import IO, cast

from wdsload.errors import DataError, Error
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.storage.urls import redact

_MOST_MEMBER_BYTES = 1 << 30
_HEADER = struct.Struct("<4s22xHH")  # of a member, up to the lengths of its name and its extras
_LONGEST_HEADER = _HEADER.size + 2 * 2**16

# With the places at which a remote zip's members start, and its size.
_Directory = tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo], list[int]]

_fetching = threading.Lock()  # so that one thread fetches a directory for all


def zip_members(path: str, remote: RemoteFiles | None = None) -> dict[str, zipfile.ZipInfo]:
    return _opened(path, remote)[1]


def read_member(path: str, name: str, remote: RemoteFiles | None = None) -> tuple[bytes, int]:
    """The bytes and their checksum. The error gives the cause alone."""
    archive, members, starts = _opened(path, remote)
    if (member := members.get(name)) is None:
        raise DataError("it is no longer in the zip. Run the command again")
    if member.file_size > _MOST_MEMBER_BYTES:
        raise DataError("it is over 1 GiB, the most for a file in a zip")
    if member.flag_bits & 1:
        raise DataError("it has a password. Unzip the archive, and pack that folder")
    try:
        with _fetched(remote, path, member, starts) if remote else archive.open(member) as file:
            return file.read(member.file_size + 1), member.CRC
    except Error:
        raise
    except NotImplementedError as error:
        raise DataError(f"{error}. Unzip the archive, and pack that folder") from error
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError) as error:
        raise DataError(f"the zip is damaged here: {error}") from error


def _fetched(
    remote: RemoteFiles, url: str, member: zipfile.ZipInfo, starts: list[int]
) -> IO[bytes]:
    """One request, for all up to the next member, as only its own header tells its length."""
    start = member.header_offset
    stop = min(
        starts[bisect.bisect_right(starts, start, hi=len(starts) - 1)],
        start + member.compress_size + _LONGEST_HEADER,
    )
    file = io.BytesIO(remote.store.read_range(url, start, stop).data)
    magic, *lengths = _HEADER.unpack(file.read(_HEADER.size))
    if magic != b"PK\3\4":
        raise zipfile.BadZipFile("Bad magic number for file header")
    file.seek(sum(lengths), os.SEEK_CUR)
    return cast(IO[bytes], zipfile.ZipExtFile(file, "r", member))


def _opened(path: str, remote: RemoteFiles | None) -> _Directory:
    try:
        if remote:
            with _fetching:
                return _open(path, remote, None)
        status = os.stat(path)
        # A forked worker must not share its parent's position in the file.
        return _open(path, None, (os.getpid(), status.st_size, status.st_mtime_ns))
    except Error:
        raise
    except UnicodeDecodeError as error:
        cause = "its names are not UTF-8. Unzip it, and pack that folder"
        raise DataError(f"{redact(path)}: {cause}.") from error
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        cause = f"cannot read this zip: {error}. Download it again"
        raise DataError(f"{redact(path)}: {cause}.") from error


@functools.lru_cache(maxsize=2)  # images and masks
def _open(path: str, remote: RemoteFiles | None, version: object) -> _Directory:
    if remote:
        size = remote.store.read_range(path, 0, 1).object_size
        with remote.open_part(path, 0, size) as file:
            archive = zipfile.ZipFile(file, metadata_encoding="utf-8")
        starts = [*sorted(member.header_offset for member in archive.infolist()), size]
    else:
        archive, starts = zipfile.ZipFile(path, metadata_encoding="utf-8"), []
    members = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/").removeprefix("./").lstrip("/")
        if name in members and not member.is_dir():
            raise DataError(f"{redact(path)} holds {name} twice. Unzip it, and pack that folder.")
        members[name] = member
    return archive, members, starts
