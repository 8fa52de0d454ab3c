"""Read a stored shard as plain tar bytes. Compression is told by content, never by name."""

import bz2
import gzip
import io
import lzma
import threading
import zlib
from collections.abc import Callable
from typing import Any

from wdsload.errors import DataError, Error, StorageError
from wdsload.format.index import HEAD_BYTES
from wdsload.format.tar.members import BLOCK, Corrupt, TarDamage, is_header
from wdsload.storage.backend import ByteStream

MAX_UNPACKED_BYTES = 64 * 2**30

_READ_BYTES = 2**20
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Open it as 'pipe:zstd -dc FILE'",
    b"PK\x03\x04": "is a zip file. Unpack it, and run `wdsload pack`",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the shard with `git lfs pull`",
}


def looks_like_shard(start: bytes) -> bool:
    return is_header(start[:BLOCK]) or start.startswith(tuple(_OPENERS))


class _PulledFile(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class PlainTar:
    """`file` gives the tar's bytes. Set `copy` before reading it, to be handed them as well."""

    def __init__(
        self,
        stream: ByteStream,
        name: str,
        cancel: threading.Event | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> None:
        self.stored_size = self.size = 0
        self.head = b""
        self.copy: Callable[[bytes], object] | None = None
        self._stream, self._name, self._cancel, self._progress = stream, name, cancel, progress
        self._start = b""
        while len(self._start) < BLOCK and (more := self._fetch(BLOCK - len(self._start))):
            self._start += more
        self._unpacker = None
        if not is_header(self._start):
            for magic, cause in _UNSUPPORTED.items():
                if self._start.startswith(magic):
                    raise DataError(f"{name} is not a tar: it {cause}.")
            for magic, opener in _OPENERS.items():
                if self._start.startswith(magic):
                    self._unpacker = opener(_PulledFile(self._read_stored))
        self.is_compressed = self._unpacker is not None
        self.file = io.BufferedReader(_PulledFile(self._read_plain), _READ_BYTES)

    def drain(self) -> None:
        """Count the stored bytes that follow the part that could be read."""
        while self._read_stored(_READ_BYTES):
            pass

    def close(self) -> None:
        """Free the buffers now. They lead back here, so only the cycle collector would."""
        self.file.close()
        if self._unpacker:
            self._unpacker.close()
        del self.file, self._unpacker

    def _fetch(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.stored_size += len(data)
        if self._progress:
            self._progress(len(data))
        return data

    def _read_stored(self, size: int) -> bytes:
        if self._start:
            data, self._start = self._start[:size], self._start[size:]
            return data
        return self._fetch(size)

    def _read_plain(self, size: int) -> bytes:
        if self._cancel and self._cancel.is_set():
            raise StorageError(f"Reading {self._name} was cancelled.")
        data = self._unpack(size) if self._unpacker else self._read_stored(size)
        self.size += len(data)
        if len(self.head) < HEAD_BYTES:
            self.head += data[: HEAD_BYTES - len(self.head)]
        if self.copy:
            self.copy(data)
        return data

    def _unpack(self, size: int) -> bytes:
        if self.size > MAX_UNPACKED_BYTES:
            raise DataError(
                f"{self._name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. "
                "Store it uncompressed, or as smaller shards."
            )
        assert self._unpacker is not None
        try:
            return self._unpacker.read1(size)
        except Error:
            raise
        except EOFError as error:
            raise TarDamage(
                f"its compressed data is cut short at byte {self.stored_size:,}"
            ) from error
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise Corrupt(f"its compressed data is corrupt ({error})") from error
