"""What each kind of storage must offer to the `Store`."""

import threading
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

Buffer = bytes | bytearray | memoryview
Cancel = threading.Event | None


class Stat(NamedTuple):
    size: int
    version: str  # an ETag or a modification time; empty where the storage gives neither


class Fetched(NamedTuple):
    data: Buffer
    object_size: int


class Reader(Protocol):
    def read(self, size: int = -1, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: Buffer, /) -> int: ...


class Backend(Protocol):
    def stat(self, url: str) -> Stat: ...

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]: ...

    def read_range(self, url: str, start: int, stop: int, cancel: Cancel) -> Fetched: ...

    def open_stream(self, url: str, cancel: Cancel) -> AbstractContextManager[Reader]: ...

    def create(self, url: str) -> AbstractContextManager[Writer]: ...

    def remove(self, url: str) -> None: ...
