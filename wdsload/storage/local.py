"""Local files, with the same errors and the same atomic writes as remote ones."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TypeVar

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

_CANNOT_RENAME = errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EEXIST, errno.EXDEV
_STALE_TRIES = 8
T = TypeVar("T")


class LocalFiles(Backend):
    """Paths on this machine. A written file appears by rename, whole or not at all."""

    def stat(self, url: str) -> Stat:
        status = _afresh(url, os.stat)
        if stat.S_ISDIR(status.st_mode):
            raise NotFoundError(f"{url} is a folder, not a file.")
        return _describe(status)

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        found: dict[str, Stat] = {}
        with _explained(folder):
            for entry in _afresh(folder, lambda path: [*os.scandir(path)]):
                url = urls.join(folder, entry.name)
                if entry.is_file():
                    with contextlib.suppress(FileNotFoundError):  # renamed while we list
                        try:
                            found[url] = _describe(entry.stat())
                        except OSError:  # as from a stale handle
                            found[url] = self.stat(url)
                elif recursive and entry.is_dir() and not _loops_back(entry):
                    found |= self.list(url, recursive)
        return found

    def read(self, url: str, most: int | None) -> bytes:
        return _afresh(url, lambda _: Backend.read(self, url, most))

    def read_range(self, request: RangeRequest) -> Fetched:
        def once(path: str) -> Fetched:
            with open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(min(request.start, size))
                return Fetched(file.read(max(0, min(request.stop, size) - request.start)), size)

        return _afresh(request.url, once)

    def open_stream(self, url: str, cancel: Cancel) -> BinaryIO:
        return _afresh(url, lambda path: open(path, "rb"))

    def create(self, url: str) -> contextlib.AbstractContextManager[Writer]:
        return _staged(url, _rename)

    def write_new(self, url: str, data: bytes) -> bool:
        """A hard link takes only a free name, also on NFS, and the file is whole when it shows."""

        def link(partial: str, path: str) -> None:
            with contextlib.suppress(FileExistsError):
                os.link(partial, path)
                linked.append(path)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)

        linked: list[str] = []
        with _staged(url, link) as file:
            file.write(data)
        return bool(linked)

    def remove(self, url: str) -> None:
        with _explained(url, writing=True), contextlib.suppress(FileNotFoundError):
            os.unlink(_path(url))

    def remove_all(self, files: Sequence[str]) -> None:
        for url in files:
            self.remove(url)


@contextlib.contextmanager
def _staged(url: str, publish: Callable[[str, str], None]) -> Iterator[Writer]:
    path = os.path.abspath(_path(url))
    folder = os.path.dirname(path)
    partial = os.path.join(folder, partial_name(path))
    with _explained(url, writing=True):
        os.makedirs(folder, exist_ok=True)
        file = open(partial, "wb")  # noqa: SIM115
    try:
        yield _FileWriter(url, file)
        with _explained(url, writing=True):
            try:
                file.close()
                publish(partial, path)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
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


def _rename(partial: str, path: str) -> None:
    try:
        os.replace(partial, path)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        raise StorageError(
            f"Cannot write in {os.path.dirname(path)}: renaming a file fails there "
            f"({error.strerror}), so none can appear whole. If it is a mounted bucket, give the "
            "bucket's URL, as in s3://bucket/folder. Otherwise write to another disk."
        ) from error


def _afresh(url: str, look: Callable[[str], T]) -> T:
    """On NFS, a handle goes stale when another machine replaces its file. The name finds it."""
    with _explained(url):
        for _ in range(_STALE_TRIES):
            try:
                return look(_path(url))
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return look(_path(url))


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
