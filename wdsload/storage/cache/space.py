"""One limit for all that a cache folder holds: ranges, indexes and unpacked shards.

Writers take turns through a lock on the file that holds the running total. The total is raised
before a range is written, so a kill can only leave it too high, and each eviction counts afresh.
In `in-use/`, each process holds a lock on a file, and lists beside it what must not be evicted.
"""

import contextlib
import logging
import os
import re
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from wdsload.storage import locks
from wdsload.storage.backend import Cancel
from wdsload.storage.process_resources import shared

RANGES = "ranges-v1"
PAGE = 4096

_OVERHEAD = 8 * PAGE  # the top folders, the total, and a list of files in use
_EVICT_TO = 0.9  # of the limit, so that one scan pays for many writes
_LOCK_WAIT = 5.0
_TOTAL = re.compile(rb"\d{20}\n")  # without the line break, it counts ranges only
_OWN_FILE = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16}\.json|\.wdsidx|\.tar|\.partial)")

log = logging.getLogger("wdsload")


def space_of(folder: str, limit: int) -> "CacheSpace":
    return shared(("cache", folder, limit), lambda: CacheSpace(folder, limit))


def make_cache_folder(cache: Path, name: str) -> Path:
    """A folder of the cache. Call this before each write, as the cache may be deleted at any time.

    A cache that is made here is its user's alone. One that exists keeps the rights it was given.
    """
    folder = cache / name
    if not folder.is_dir():
        cache.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
    return folder


def on_disk(size: int) -> int:
    return -(-size // PAGE) * PAGE + 128  # and its entry in the folder


class CacheSpace:
    """Keeps a folder within `limit`, unless the files in use alone take more."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = Path(folder), limit
        self._writing = threading.Lock()
        self._marking = threading.Lock()
        self._mark: Path | None = None
        self._is_held_up = False
        self._next_scan = 0.0
        self._warnings: set[str] = set()

    @contextlib.contextmanager
    def turn(self, cancel: Cancel = None) -> Iterator[int]:
        """Hold the writers' lock, and give the total's descriptor. Or raise `TimeoutError`."""
        with self._writing:
            path = make_cache_folder(self._folder, RANGES) / "total"
            ledger = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                give_up = time.monotonic() + (0 if self._is_held_up else _LOCK_WAIT)
                while not locks.try_lock(ledger):
                    if time.monotonic() >= give_up:
                        self._is_held_up = True
                        self.warn_once(
                            "The cache's lock %s is held by %s, which may be stopped. Reading "
                            "goes on, but nothing is cached until that one continues or ends.",
                            *(path, locks.holder(ledger)),
                        )
                        raise TimeoutError
                    if cancel is not None and cancel.is_set():
                        raise TimeoutError
                    time.sleep(0.002)
                self._is_held_up = False
                yield ledger
            finally:
                locks.release(ledger)

    def reserve(self, ledger: int, cost: int) -> bool:
        """Make room for a range that is about to be written, if that can be done."""
        if cost + _OVERHEAD > self._limit:
            return False
        total = _read_total(ledger)
        if total is None or (total + cost > self._limit and time.monotonic() >= self._next_scan):
            total = self._evict(cost)
        fits = total + cost <= self._limit
        os.pwrite(ledger, b"%020d\n" % (total + cost * fits), 0)
        return fits

    def count(self, cost: int) -> None:
        """Count files that were just written and are in use, and evict others for them."""
        with contextlib.suppress(OSError), self.turn() as ledger:
            total = _read_total(ledger)
            if total is None or (
                total + cost > self._limit and time.monotonic() >= self._next_scan
            ):
                total, cost = self._evict(0), 0
            os.pwrite(ledger, b"%020d\n" % (total + cost), 0)

    def mark(self) -> Path:
        """A file that this process keeps locked, to show that its lists still hold."""
        with self._marking:
            if self._mark is None or not self._mark.exists():
                path = make_cache_folder(self._folder, "in-use") / os.urandom(16).hex()
                descriptor = os.open(f"{path}-new", os.O_RDWR | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, descriptor)
                weakref.finalize(self, _remove_own, path, os.getpid())
                with contextlib.suppress(OSError):  # without locks, nothing is ever evicted
                    locks.try_lock(descriptor)
                os.rename(f"{path}-new", path)
                self._mark = path
            return self._mark

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message, *values)

    def _evict(self, room: int) -> int:
        """Count what is there, drop the least recently used to make `room`, return the total."""
        began = time.monotonic()
        regions = [entry.path for entry in _entries(self._folder / RANGES) if entry.is_dir()]
        found = [entry for region in regions for entry in _entries(region)]
        left_in = Counter(os.path.dirname(entry.path) for entry in found)
        found += self._whole_files()
        files = []
        for entry in found:
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                files.append((status.st_mtime_ns, on_disk(status.st_size), entry.path, entry.name))
        total = _OVERHEAD + PAGE * len(regions) + sum(file[1] for file in files)
        in_use, target = self._names_in_use(), self._limit * _EVICT_TO - room
        for _, cost, path, name in sorted(files) if total + room > self._limit else ():
            if total <= target:
                break
            if name not in in_use:
                with contextlib.suppress(OSError):  # gone already, or another user's
                    os.unlink(path)
                    total -= cost
                    left_in[os.path.dirname(path)] -= 1
        for region in regions:
            if not left_in[region]:
                with contextlib.suppress(OSError):
                    os.rmdir(region)
                    total -= PAGE
        spent = time.monotonic() - began
        if total > target and spent > 0.05:  # the next write would scan again, and as uselessly
            self._next_scan = began + 10 * spent
        if total > self._limit and in_use:
            self.warn_once(
                "The indexes and unpacked shards that open datasets need in %s take more than its "
                "limit of %s bytes. They are kept. Raise cache_size, or open with index=False.",
                *(self._folder, f"{self._limit:,}"),
            )
        return total

    def _whole_files(self) -> Iterator[os.DirEntry[str]]:
        """Indexes and unpacked shards. What a killed writer left is removed on the way."""
        for entry in _entries(self._folder / RANGES):
            if entry.name.endswith(".partial"):
                unlink(entry.path)
        for entry in _entries(self._folder / "indexes") + _entries(self._folder / "unpacked"):
            if not _OWN_FILE.fullmatch(entry.name):
                continue
            if entry.name.endswith(".partial"):
                _remove_if_free(Path(entry.path).with_suffix(".lock"), entry.path)
            else:
                yield entry

    def _names_in_use(self) -> set[str]:
        folder, names = self._folder / "in-use", set()
        for entry in _entries(folder):
            if re.fullmatch(r"[0-9a-f]{32}", entry.name):
                _remove_if_free(entry.path, entry.path)
        for entry in _entries(folder):
            if match := re.fullmatch(r"([0-9a-f]{32})\.[0-9a-f]+", entry.name):
                if not (folder / match[1]).exists():
                    unlink(entry.path)
                with contextlib.suppress(OSError):
                    names.update(os.fsdecode(Path(entry.path).read_bytes()).split())
        return names


class FilesInUse:
    """The indexes and unpacked shards that one store needs. Nobody evicts them while it lives."""

    def __init__(self, space: CacheSpace) -> None:
        self._space = space
        self._suffix = f".{os.urandom(8).hex()}"
        self._names: set[str] = set()
        self._lock = threading.Lock()

    def hold(self, *paths: Path) -> None:
        """Call this before looking for the files, or writing them."""
        with self._lock, contextlib.suppress(OSError):  # as in a cache that is read-only
            new = [path for path in paths if path.name not in self._names]
            self._names.update(path.name for path in new)
            listing = self._space.mark().with_suffix(self._suffix)
            unlisted = {path.name for path in new}
            if not listing.exists():
                unlisted = self._names
                weakref.finalize(self, _remove_own, listing, os.getpid())
            if unlisted:
                with open(listing, "ab") as file:
                    file.write(os.fsencode("\n".join(unlisted) + "\n"))
            for path in new:
                with contextlib.suppress(OSError):
                    os.utime(path)

    def count(self, size: int) -> None:
        """Call this after writing one."""
        self._space.count(on_disk(size))


def unlink(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _remove_own(path: Path, process: int) -> None:
    if process == os.getpid():  # and not a forked child
        unlink(path)


def _remove_if_free(lock: str | Path, path: str) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(lock, os.O_RDWR)
        try:
            if locks.try_lock(descriptor):
                os.unlink(path)
        finally:
            locks.release(descriptor)


def _read_total(ledger: int) -> int | None:
    recorded = os.pread(ledger, 21, 0)
    return int(recorded) if _TOTAL.fullmatch(recorded) else None


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [entry for entry in os.scandir(folder) if not entry.is_symlink()]
    return []
