"""A bounded disk cache of the exact byte ranges that were fetched, shared by processes.

An extent is a file, `KEY-REGION/START-STOP-OBJECTSIZE`, that appears by rename and never changes,
so readers take no lock. A region is 16 MiB of one object, which keeps each folder short to list.
Writers take turns through a lock on the file that holds the running total. The total is raised
before a write, so a kill can only leave it too high, and the next eviction counts afresh.
Any failure of the disk is a miss, never an error.
"""

import contextlib
import fcntl
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wdsload.errors import UsageError
from wdsload.storage.backend import Cancel, Fetched

DEFAULT_SIZE = 50 * 10**9

_LAYOUT = "ranges-v1"
_REGION = 16 << 20
_BLOCK = 4096
_OVERHEAD = 3 * _BLOCK  # the top folders and the total's file
_EVICT_TO = 0.9  # of the limit, so that one scan pays for many writes
_LOCK_WAIT = 5.0
_EXTENT_NAME = re.compile(r"[0-9a-f]{12}-[0-9a-f]{12}-[0-9a-f]{12}")

log = logging.getLogger("wdsload")
Span = tuple[int, int]


class _Extent(NamedTuple):
    start: int
    stop: int
    object_size: int
    path: str


class Cached(NamedTuple):
    data: memoryview  # anything, where nothing is cached
    object_size: int
    missing: Span | None  # the shortest span that covers the needed bytes not found


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "10GB" or "512 MiB"."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 1 <= size < 2**63:
        return int(size)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match and float(match[1]) > 0:
        power = " kmgt".index(match[2] or " ")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    raise UsageError(f'A size must be a positive number of bytes or like "10GB", not {size!r}.')


class DiskCache:
    """Keeps fetched ranges. The folder never grows past `limit`, however many processes write."""

    def __init__(self, folder: str, limit: int) -> None:
        self._root = os.path.join(folder, _LAYOUT)
        self._limit = limit
        self._writing = threading.Lock()
        self._warned = False

    def read(
        self,
        key: str,
        start: int,
        stop: int,
        needed: np.ndarray | None,
        into: memoryview | None = None,
    ) -> Cached | None:
        extents = self._extents(key, start, stop)
        if not extents:
            return None
        size = extents[0].object_size
        if any(extent.object_size != size for extent in extents):
            self.drop(key, start, stop)
            return None
        stop = max(start, min(stop, size))
        data = (into or np.zeros(stop - start, np.uint8).data)[: stop - start]
        loaded = [extent for extent in extents if _load(extent, data, start)]
        gaps = _gaps(loaded, start, stop)
        if needed is not None:
            gaps = _needed_parts(gaps, np.asarray(needed).reshape(-1, 2))
        return Cached(data, size, (gaps[0][0], gaps[-1][1]) if gaps else None)

    def add(self, key: str, start: int, fetched: Fetched, cancel: Cancel = None) -> None:
        data = memoryview(fetched.data)
        try:
            with self._turn(cancel) as ledger:
                for region, first, last in _regions(start, start + len(data)):
                    for a, b in _gaps(self._extents(key, first, last), first, last):
                        name = f"{a:012x}-{b:012x}-{fetched.object_size:012x}"
                        self._write(ledger, f"{key}-{region}", name, data[a - start : b - start])
        except (TimeoutError, FileNotFoundError):
            pass  # a stopped process holds the lock, or the folder was deleted just now
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    "Cannot write to the cache in %s (%s). Reading goes on without it.",
                    self._root,
                    error.strerror,
                )

    def drop(self, key: str, start: int, stop: int) -> None:
        for extent in self._extents(key, start, stop):
            _unlink(extent.path)

    def _extents(self, key: str, start: int, stop: int) -> list[_Extent]:
        """The extents that overlap a span, in order."""
        found = []
        low, high = f"{start:012x}", f"{min(stop, 16**12 - 1):012x}"
        for region, _, _ in _regions(start, stop):
            folder = f"{self._root}/{key}-{region}"
            try:
                names = os.listdir(folder)
            except OSError:
                if stop - start > 1024 * _REGION:  # a span that stands for "to the end"
                    break
                continue
            for name in names:
                if name[:12] < high and name[13:25] > low and _EXTENT_NAME.fullmatch(name):
                    first, last, size = (int(part, 16) for part in name.split("-"))
                    found.append(_Extent(first, last, size, f"{folder}/{name}"))
        return sorted(found)

    @contextlib.contextmanager
    def _turn(self, cancel: Cancel) -> Iterator[int]:
        """Hold the writers' lock, and give the descriptor of the total's file."""
        give_up = time.monotonic() + _LOCK_WAIT
        with self._writing:
            os.makedirs(self._root, exist_ok=True)
            ledger = os.open(f"{self._root}/total", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                while not _try_lock(ledger):
                    if time.monotonic() > give_up or (cancel is not None and cancel.is_set()):
                        raise TimeoutError
                    time.sleep(0.002)
                try:
                    yield ledger
                finally:  # closing is not enough if a forked child holds a copy
                    fcntl.flock(ledger, fcntl.LOCK_UN)
            finally:
                os.close(ledger)

    def _write(self, ledger: int, folder: str, name: str, data: memoryview) -> None:
        folder = f"{self._root}/{folder}"
        cost = _on_disk(len(data)) + _BLOCK  # with room for a new folder
        if cost + _OVERHEAD > self._limit:
            return
        recorded = os.pread(ledger, 20, 0)
        total = int(recorded) if len(recorded) == 20 and recorded.isdigit() else None
        if total is None or total + cost > self._limit:
            total = self._evict(cost)
        total += cost - (_BLOCK if os.path.isdir(folder) else 0)
        os.pwrite(ledger, b"%020d" % total, 0)
        # Not one fixed name: after the cache is deleted, two writers may briefly hold a lock each.
        partial = f"{self._root}/{os.urandom(8).hex()}.partial"
        try:
            with open(partial, "wb") as file:
                file.write(data)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
            os.rename(partial, f"{folder}/{name}")
        except BaseException:
            _unlink(partial)
            raise

    def _evict(self, room: int) -> int:
        """Count what is there, drop the least recently used to make `room`, return the total."""
        total, files, left_in = _OVERHEAD, [], {}
        for entry in list(os.scandir(self._root)):
            if entry.name.endswith(".partial"):
                _unlink(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                total += _BLOCK
                left_in[entry.path] = 0
                for file in list(os.scandir(entry.path)):
                    with contextlib.suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        cost = _on_disk(status.st_size)
                        files.append((status.st_mtime_ns, cost, entry.path, file.name))
                        left_in[entry.path] += 1
                        total += cost
        if total + room > self._limit:
            for _, cost, folder, name in sorted(files):
                if total + room <= self._limit * _EVICT_TO:
                    break
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{name}")
                total -= cost
                left_in[folder] -= 1
        for folder, count in left_in.items():
            if not count:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
                    total -= _BLOCK
        return total


def _load(extent: _Extent, data: memoryview, offset: int) -> bool:
    """Copy an extent's share into `data`, which starts at `offset` of the object."""
    start, stop = max(extent.start, offset), min(extent.stop, offset + len(data))
    try:
        with open(extent.path, "rb", buffering=0) as file:
            file.seek(start - extent.start)
            if file.readinto(data[start - offset : stop - offset]) == stop - start:
                with contextlib.suppress(OSError):  # another user's file
                    os.utime(file.fileno())
                return True
    except OSError:
        return False
    _unlink(extent.path)  # cut short, as by a power failure
    return False


def _gaps(extents: list[_Extent], start: int, stop: int) -> list[Span]:
    gaps = []
    for extent in extents:
        if extent.start > start:
            gaps.append((start, extent.start))
        start = max(start, extent.stop)
    return [*gaps, (start, stop)] if start < stop else gaps


def _needed_parts(gaps: list[Span], needed: np.ndarray) -> list[Span]:
    parts = []
    for start, stop in gaps:
        starts, stops = np.maximum(needed[:, 0], start), np.minimum(needed[:, 1], stop)
        inside = starts < stops
        if inside.any():
            parts.append((int(starts[inside].min()), int(stops[inside].max())))
    return parts


def _regions(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    for region in range(start // _REGION, -(-stop // _REGION)):
        yield region, max(start, region * _REGION), min(stop, (region + 1) * _REGION)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK + 128  # and its entry in the folder


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
