"""Read the members of a zip in any order, without unpacking it."""

import functools
import os
import zipfile
import zlib

from wdsload.errors import DataError

_MOST_MEMBER_BYTES = 1 << 30


def zip_members(path: str) -> dict[str, zipfile.ZipInfo]:
    return _opened(path)[1]


def read_member(path: str, name: str) -> tuple[bytes, int]:
    """The bytes and their checksum. The error gives the cause alone."""
    archive, members = _opened(path)
    if (member := members.get(name)) is None:
        raise DataError("it is no longer in the zip. Run the command again")
    if member.file_size > _MOST_MEMBER_BYTES:
        raise DataError("it is over 1 GiB, the most for a file in a zip")
    if member.flag_bits & 1:
        raise DataError("it has a password. Unzip the archive, and pack that folder")
    try:
        with archive.open(member) as file:
            return file.read(member.file_size + 1), member.CRC
    except NotImplementedError as error:
        raise DataError(f"{error}. Unzip the archive, and pack that folder") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise DataError(f"the zip is damaged here: {error}") from error


def _opened(path: str) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    try:
        status = os.stat(path)
        # A forked worker must not share its parent's position in the file.
        return _open(path, (os.getpid(), status.st_size, status.st_mtime_ns))
    except UnicodeDecodeError as error:
        cause = "its names are not UTF-8. Unzip it, and pack that folder"
        raise DataError(f"{path}: {cause}.") from error
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        raise DataError(f"{path}: cannot read this zip: {error}. Download it again.") from error


@functools.lru_cache(maxsize=2)  # images and masks
def _open(path: str, version: object) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    members = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/").removeprefix("./").lstrip("/")
        if name in members and not member.is_dir():
            raise DataError(f"{path} holds {name} twice. Unzip it, and pack that folder.")
        members[name] = member
    return archive, members
