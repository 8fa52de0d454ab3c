"""Whole objects from a server that ignores Range, kept so that each is downloaded once.

They go into one nameless temporary file, which the system frees however the process ends.
"""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from typing import NamedTuple

from wdsload.errors import StorageError
from wdsload.storage.backend import Fetched, Pin, RangeRequest
from wdsload.storage.http.download import Download
from wdsload.storage.urls import redact

_CHUNK = 4 << 20
_MOST_DOWNLOADS = 3  # of one object, however many of its samples fail their checksums

log = logging.getLogger("wdsload")


class _SpoolFile:
    def __init__(self) -> None:
        self.descriptor, path = tempfile.mkstemp(prefix="wdsload-")
        os.unlink(path)
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # threads may read on
        self.limit = shutil.disk_usage(os.path.dirname(path)).free // 2
        self.end = 0
        self.used = 0


class _Copy(NamedTuple):
    file: _SpoolFile
    offset: int
    size: int

    def read(self, request: RangeRequest) -> Fetched:
        count = max(0, min(request.stop, self.size) - request.start)
        data = os.pread(self.file.descriptor, count, self.offset + request.start)
        return Fetched(data, self.size)


class Spool:
    """Holds up to half of the free temporary space, then starts over."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: _SpoolFile | None = None
        self._copies: dict[Pin, _Copy] = {}
        self._downloads: Counter[Pin] = Counter()

    def read(self, request: RangeRequest) -> Fetched | None:
        copy = self._copies.get(request.pin)
        if copy is None or (request.refresh and self._downloads[request.pin] < _MOST_DOWNLOADS):
            return None
        return copy.read(request)

    def add(self, request: RangeRequest, download: Download) -> Fetched:
        """Keep all that `download` brings, and return the part that was asked for."""
        download.widen()
        buffer = memoryview(bytearray(_CHUNK))
        try:
            file, offset = self._reserve(request.url, download.object_size)
            while count := download.readinto(buffer):
                position, written = download.position - count, 0
                while written < count:
                    place = offset + position + written
                    written += os.pwrite(file.descriptor, buffer[written:count], place)
                if download.object_size >= 0:
                    request.keep(position, Fetched(buffer[:count], download.object_size))
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"{redact(request.url)}: the server ignores Range, and a whole copy cannot be kept "
                f"in {tempfile.gettempdir()}: {error.strerror}. Point TMPDIR at a larger disk."
            ) from error
        with self._lock:
            self._downloads[request.pin] += 1
            file.used += download.position
            self._copies[request.pin] = copy = _Copy(file, offset, download.position)
        return copy.read(request)

    def _reserve(self, url: str, size: int) -> tuple[_SpoolFile, int]:
        with self._lock:
            if self._file is None:
                log.warning(
                    "The server of %s ignores Range, so files are downloaded whole into %s. "
                    "Use a server with ranges, or open with index=False to stream.",
                    redact(url),
                    tempfile.gettempdir(),
                )
            full = self._file is None or self._file.used + size > self._file.limit
            if full:
                self._copies.clear()
                self._downloads.clear()
            if self._file is None or full:
                self._file = _SpoolFile()
            file = self._file
            if size < 0:  # not stated, so no room can be set aside
                return _SpoolFile(), 0
            file.end += size
            return file, file.end - size
