"""What each kind of storage must offer to the `Store`."""

import functools
import re
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from wdsload.errors import ChangedError, StorageError
from wdsload.storage.parallel import map_threads
from wdsload.storage.urls import basename, redact

Buffer = bytes | bytearray | memoryview
Cancel = threading.Event | None

UNKNOWN_SIZE = -1
REQUEST_BYTES = 64 * 2**10  # what a request costs: a shorter gap is fetched along

_PARTIAL = re.compile(r"\.wdsload-[0-9a-f]{32}(?:-(.*))?\.partial", re.S)
_MOST_NAME_BYTES = 200


class Stat(NamedTuple):
    size: int
    version: str  # an ETag or a modification time; empty where the storage gives neither


class Fetched(NamedTuple):
    data: Buffer
    object_size: int


class PartialFile(NamedTuple):
    """A file that is being written, or was when its writer died."""

    name: str  # the one that it is to get; empty if that is unknown
    is_ours: bool  # an upload in a bucket may be any program's
    discard: Callable[[], None]


def partial_name(url: str) -> str:
    """A name for the file while it is written, which tells what it is to become."""
    name = basename(url)
    fits = len(name.encode(errors="replace")) <= _MOST_NAME_BYTES
    return f".wdsload-{uuid.uuid4().hex}{f'-{name}' * fits}.partial"


def trial_name() -> str:
    """A name for a file that is written only to learn what the storage does."""
    return f".wdsload-{uuid.uuid4().hex}.trial"


class Pin:
    """The first version seen of an object. Every later answer must be of the same one.

    Where the caller `has_checksums`, the same size is enough, as mirrors differ in their versions.
    """

    def __init__(self, has_checksums: bool = False) -> None:
        self._has_checksums = has_checksums
        self.stat: Stat | None = None

    def check(self, url: str, found: Stat) -> None:
        first = self.stat = self.stat or found
        if self._has_checksums and first.size == found.size != UNKNOWN_SIZE:
            return
        if first.version and found.version:
            if first.version == found.version:
                return
        elif first.size == found.size or UNKNOWN_SIZE in (first.size, found.size):
            return
        raise ChangedError(
            f"{redact(url)} was replaced while it was being read: it had {first.size:,} bytes "
            f"(version {first.version or 'unknown'}) and now has {found.size:,} "
            f"(version {found.version or 'unknown'}). Restore it, or open the dataset again."
        )


@dataclass(frozen=True)
class RangeRequest:
    url: str
    start: int
    stop: int
    pin: Pin
    refresh: bool
    cancel: Cancel
    into: memoryview | None  # room for the range, which a backend may use
    is_checked: bool  # the caller has checksums, and asks with `refresh` if they fail
    keep: Callable[[int, Fetched], None] = lambda offset, fetched: None  # for all that arrives


class ByteStream(Protocol):
    def read(self, size: int = -1, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: Buffer, /) -> int: ...


def start_of(stream: ByteStream, most: int | None) -> bytes:
    chunks, left = [], sys.maxsize if most is None else most
    while left and (chunk := stream.read(min(left, 1 << 20))):
        chunks.append(chunk)
        left -= len(chunk)
    return b"".join(chunks)


class Backend(Protocol):
    """One kind of storage, in one process. It retries by itself, and raises only our errors."""

    def endpoint(self) -> str:
        """What tells equal URLs on two servers apart."""
        return ""

    def close(self) -> None:
        """Drop idle connections."""
        return

    def stat(self, url: str) -> Stat: ...

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]: ...

    def read_range(self, request: RangeRequest) -> Fetched: ...

    def open_stream(self, url: str, cancel: Cancel) -> AbstractContextManager[ByteStream]: ...

    def read(self, url: str, most: int | None) -> bytes:
        """A whole object, or its first `most` bytes."""
        with self.open_stream(url, None) as stream:
            return start_of(stream, most)

    def create(self, url: str) -> AbstractContextManager[Writer]: ...

    def write_new(self, url: str, data: bytes) -> bool:
        """Ask the storage to write only if there is no such file. False if it says there is."""
        raise StorageError(f"{redact(url)}: this storage has no conditional writes.")

    def remove(self, url: str) -> None: ...

    def remove_all(self, files: Sequence[str]) -> None:
        map_threads(self.remove, files)

    def partial_files(self, folder: str) -> Iterable[PartialFile]:
        for url in self.list(folder, False):
            if match := _PARTIAL.fullmatch(basename(url)):
                yield PartialFile(match[1] or "", True, functools.partial(self.remove, url))
