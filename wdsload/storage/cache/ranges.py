"""A bounded disk cache of the exact byte ranges that were fetched, shared by processes.

An extent is a file, `KEY-REGION/START-STOP-OBJECTSIZE`, that appears by rename and never changes,
so readers take no lock. A region is 16 MiB of one object, which keeps each folder short to list.
Any failure of the disk is a miss, never an error.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wdsload.errors import UsageError
from wdsload.storage.backend import Backend, Cancel, Fetched, RangeRequest
from wdsload.storage.cache.space import PAGE, RANGES, on_disk, space_of, unlink

DEFAULT_SIZE = 50 * 10**9

_REGION = 16 << 20
_EXTENT_NAME = re.compile(r"[0-9a-f]{12}-[0-9a-f]{12}-[0-9a-f]{12}")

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
    """Keeps fetched ranges. None takes the folder past `limit`, however many processes write."""

    def __init__(self, folder: str, limit: int) -> None:
        self._root = os.path.join(folder, RANGES)
        self._space = space_of(os.fspath(folder), limit)

    def read_through(
        self, key: str, backend: Backend, request: RangeRequest, needed: np.ndarray | None
    ) -> Fetched:
        """Fetch and keep what is `needed` of the range and is not here yet."""
        start, stop, cancel = request.start, request.stop, request.cancel
        request = replace(request, keep=lambda offset, got: self.add(key, offset, got, cancel))
        if not request.refresh:
            cached = self.read(key, start, stop, needed, request.into)
            if cached is None:
                return backend.read_range(request)
            if cached.missing is None:
                return Fetched(cached.data, cached.object_size)
            first, last = cached.missing
            data, size = backend.read_range(replace(request, start=first, stop=last, into=None))
            if size == cached.object_size:
                cached.data[first - start : last - start] = data
                return Fetched(cached.data, size)
        self.drop(key, start, stop)
        return backend.read_range(request)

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
            with self._space.turn(cancel) as ledger:
                for region, first, last in _regions(start, start + len(data)):
                    for a, b in _gaps(self._extents(key, first, last), first, last):
                        name = f"{a:012x}-{b:012x}-{fetched.object_size:012x}"
                        self._write(ledger, f"{key}-{region}", name, data[a - start : b - start])
        except (TimeoutError, FileNotFoundError):
            pass  # a stopped process holds the lock, or the folder was deleted just now
        except OSError as error:
            self._space.warn_once(
                "Cannot write to the cache in %s (%s). Reading goes on without it.",
                *(self._root, error.strerror),
            )

    def drop(self, key: str, start: int, stop: int) -> None:
        for extent in self._extents(key, start, stop):
            unlink(extent.path)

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

    def _write(self, ledger: int, folder: str, name: str, data: memoryview) -> None:
        folder = f"{self._root}/{folder}"
        if not self._space.reserve(ledger, on_disk(len(data)) + PAGE * (not os.path.isdir(folder))):
            return
        # Not one fixed name: after the cache is deleted, two writers may briefly hold a lock each.
        partial = f"{self._root}/{os.urandom(8).hex()}.partial"
        try:
            with open(partial, "wb") as file:
                file.write(data)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
            os.rename(partial, f"{folder}/{name}")
        except BaseException:
            unlink(partial)
            raise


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
    unlink(extent.path)  # cut short, as by a power failure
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
