"""Local files, with the same errors and the same atomic writes as remote ones."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from wdsload.errors import NotFoundError, StorageError
from wdsload.storage import urls
from wdsload.storage.backend import (
    Backend,
    Buffer,
    Cancel,
    Fetched,
    RangeRequest,
    Stat,
    Writer,
    partial_name,
)


class LocalFiles(Backend):
    """Paths on this machine. A written file appears by rename, whole or not at all."""

    def stat(self, url: str) -> Stat:
        with _explained(url):
            status = os.stat(_path(url))
        if stat.S_ISDIR(status.st_mode):
            raise NotFoundError(f"{url} is a folder, not a file.")
        return _describe(status)

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        found: dict[str, Stat] = {}
        with _explained(folder), os.scandir(_path(folder)) as entries:
            for entry in entries:
                url = urls.join(folder, entry.name)
                if entry.is_file():
                    with contextlib.suppress(FileNotFoundError):  # renamed while we list
                        found[url] = _describe(entry.stat())
                elif recursive and entry.is_dir() and not _loops_back(entry):
                    found |= self.list(url, recursive)
        return found

    def read_range(self, request: RangeRequest) -> Fetched:
        url, start, stop = request.url, request.start, request.stop
        with _explained(url), open(_path(url), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(min(start, size))
            return Fetched(file.read(max(0, min(stop, size) - start)), size)

    def open_stream(self, url: str, cancel: Cancel) -> BinaryIO:
        with _explained(url):
            return open(_path(url), "rb")

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Writer]:
        path = os.path.abspath(_path(url))
        folder = os.path.dirname(path)
        partial = os.path.join(folder, partial_name(path))
        with _explained(url, writing=True):
            os.makedirs(folder, exist_ok=True)
            file = open(partial, "wb")  # noqa: SIM115
        try:
            yield _FileWriter(url, file)
            with _explained(url, writing=True):
                file.close()
                try:
                    os.replace(partial, path)
                except FileNotFoundError:
                    raise NotFoundError(
                        f"Cannot write {url}: it was removed before it was whole. Let one writer "
                        "at a time write there."
                    ) from None
        except BaseException:
            with contextlib.suppress(OSError):
                file.close()
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise

    def remove(self, url: str) -> None:
        with _explained(url, writing=True), contextlib.suppress(FileNotFoundError):
            os.unlink(_path(url))


class _FileWriter:
    def __init__(self, url: str, file: BinaryIO) -> None:
        self._url = url
        self._file = file

    def write(self, data: Buffer, /) -> int:
        try:
            return self._file.write(data)
        except OSError as error:
            raise _write_error(self._url, error) from error


def flush_to_disk(path: str) -> None:
    with _explained(path, writing=True):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # a mount without it
                raise
        finally:
            os.close(descriptor)


def _path(url: str) -> str:
    return urls.local_path(url) or "."


def _describe(status: os.stat_result) -> Stat:
    return Stat(status.st_size, str(status.st_mtime_ns))


def _loops_back(entry: os.DirEntry[str]) -> bool:
    """Whether a link leads to a folder that the walk is already inside."""
    if not entry.is_symlink():
        return False
    target, folder = os.path.realpath(entry.path), os.path.abspath(entry.path)
    while folder != (folder := os.path.dirname(folder)):
        if os.path.realpath(folder) == target:
            return True
    return False


def _write_error(url: str, error: OSError) -> StorageError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = "Free some space" if full else "Check the path and its permissions"
    return StorageError(f"Cannot write {url}: {error.strerror}. {advice}, or write elsewhere.")


@contextlib.contextmanager
def _explained(url: str, *, writing: bool = False) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        if writing:
            raise _write_error(url, error) from error
        if isinstance(error, FileNotFoundError):
            raise NotFoundError(f"{url} does not exist. Check the path.") from None
        if isinstance(error, IsADirectoryError | NotADirectoryError):
            raise NotFoundError(f"{url}: {error.strerror}. Check the path.") from None
        raise StorageError(f"Cannot read {url}: {error.strerror}.") from error
