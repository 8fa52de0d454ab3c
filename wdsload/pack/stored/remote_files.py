"""Read a source's files by URL, in any worker, as `files.py` reads them from a disk."""

import contextlib
import os
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, cast

import xxhash

from wdsload.common.piecewise_file import PiecewiseFile
from wdsload.errors import DataError, Error, NotFoundError, UsageError
from wdsload.format.media_headers import AUDIO_TYPES, VIDEO_TYPES
from wdsload.storage import Store, urls

_FIRST_READ, _LONGEST_READ = 256 << 10, 8 << 20
_KEPT_READS = 4  # a container's header, its index, and each of its streams


def is_url(place: str) -> bool:
    return urls.local_path(place) is None


def require_local(place: str, what: str) -> str:
    """The path of a local file, which may be written as file://."""
    if (path := urls.local_path(place)) is None:
        raise UsageError(
            f"{urls.redact(place)}: {what} must be on a disk, not at a URL. Download it, and give "
            "its path."
        )
    return path


class RemoteFiles:
    """One pack's way to its URLs. A worker has one copy for all its tasks, and so its sockets."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self.store, self._id = Store(options), uuid.uuid4().hex
        weakref.finalize(self, self.store.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self._id, self.store)

    def names(self, folder: str) -> list[str]:
        """Of all the files below a folder, relative to it."""
        if urls.is_http(folder):
            raise UsageError(
                f"{urls.redact(folder)}: HTTP cannot list a folder. Give the URL of a zip or of a "
                "table, or that of the bucket, as in s3://bucket/folder."
            )
        head, _, tail = urls.join(folder, "\0").partition("\0")
        found = self.store.list(folder, recursive=True)
        return [url.removeprefix(head).removesuffix(tail) for url in found]

    def read(self, url: str) -> tuple[bytes, int]:
        """The bytes, and a number that changes when they do. The error gives the cause alone."""
        with _as_cause():
            if is_read_in_parts(url):
                data = bytes(self.store.read_range(url, 0, 2**62).data)
                return data, self._version(url)
            data = self.store.read(url)
            return data, _stamp(data)  # on some storage, the version would cost a request

    @contextlib.contextmanager
    def open(self, url: str) -> Iterator[tuple[BinaryIO, int, int]]:
        """The file, which is fetched as it is read, its size, and the number of its version."""
        with _as_cause():
            start, size = self.store.read_range(url, 0, _FIRST_READ)
        with self.open_part(url, 0, size, bytes(start)) as file:
            yield file, size, self._version(url)

    @contextlib.contextmanager
    def open_part(self, url: str, start: int, size: int, known: bytes = b"") -> Iterator[BinaryIO]:
        """So many bytes of an object as a file. Its first bytes may be `known`."""

        def fetch(first: int, stop: int) -> bytes:
            return bytes(self.store.read_range(url, start + first, start + stop).data)

        file = _RangeFile(fetch, size, known)
        try:
            yield cast(BinaryIO, file)
        finally:
            if file.failure:  # whatever its reader made of that, the file is not damaged
                raise file.failure

    def _version(self, url: str) -> int:
        return _stamp(repr(self.store.pinned(url)).encode())


def is_read_in_parts(url: str) -> bool:
    """Videos and sounds may be, so they are known by their version and not by their bytes."""
    kind = os.path.splitext(urls.basename(url))[1][1:].lower()
    return kind in VIDEO_TYPES or kind in AUDIO_TYPES


_latest: dict[str, RemoteFiles] = {}


def _arrived(own_id: str, store: Store) -> RemoteFiles:
    if own_id not in _latest:
        files = RemoteFiles.__new__(RemoteFiles)
        files.store, files._id = store, own_id
        while len(_latest) >= 4:  # a source, its masks, and so on
            _latest.pop(next(iter(_latest))).store.close()
        _latest[own_id] = files
    return _latest[own_id]


def _stamp(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1  # it is kept as an int64


@contextlib.contextmanager
def _as_cause() -> Iterator[None]:
    """A missing object is a bad sample. An outage or a refusal is not, and stops the pack."""
    try:
        yield
    except NotFoundError as error:
        raise DataError("cannot read it: No such file or directory") from error


class _RangeFile(PiecewiseFile):
    """Fetches more at a time, the longer it is read from start to end."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, known: bytes) -> None:
        super().__init__(size)
        self._fetch, self._kept = fetch, [(0, known)]
        self.failure: Error | None = None

    def piece(self, at: int, stop: int) -> bytes:
        ahead = _FIRST_READ
        for start, data in self._kept:
            if start <= at < start + len(data):
                return data[at - start : stop - start]
            if at == start + len(data):
                ahead = max(ahead, min(2 * len(data), _LONGEST_READ))
        try:
            data = b"" if self.failure else self._fetch(at, min(max(stop, at + ahead), self._size))
        except Error as error:  # C libraries would print it, or take it for damage
            data, self.failure = b"", error
        self._kept = [(at, data), *self._kept][:_KEPT_READS]
        return data[: stop - at]
