"""Keep indexes, and unpacked copies of shards, in the cache that a machine's processes share.

Files appear in the cache by rename, so readers never see part of one. A lock per shard keeps
ranks from doing the same work, and the system frees it if its holder is killed. Anything here
may be deleted at any time: it is made again. What a store has asked for is not evicted.
"""

import dataclasses
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from wdsload.dataset.indexer.make import NO_STAT, Place, remake_index
from wdsload.errors import Error, StorageError
from wdsload.format.checked_json import seal, unseal
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.shard_list import ShardEntry
from wdsload.storage import Store, locks, urls
from wdsload.storage.cache.space import make_cache_folder

_RECORD_VERSION = 2  # a record of version 1 may take a zeroed end for padding
_POLL_SECONDS = 0.05
_WARN_SECONDS = 30.0
_STARTED = time.time()

log = logging.getLogger("wdsload")


@dataclasses.dataclass
class InCache(Place):
    """The index is named by its digest, and a record leads to it from the shard's version."""

    _began: float = dataclasses.field(default_factory=time.time, init=False)
    _scratch: Path | None = dataclasses.field(default=None, init=False)
    _copy: BinaryIO | None = dataclasses.field(default=None, init=False)

    def find(self) -> ShardEntry | None:
        """A command's output has no version.

        It is taken only if it was made during this open, or by another process while this one ran,
        as happens among the ranks of a job.
        """
        try:
            record = unseal((path := self._record_path()).read_bytes())
            if record["version"] != _RECORD_VERSION:
                return None
            oldest = self._began if record["pid"] == os.getpid() else _STARTED
            if urls.is_pipe(self.url) and record["time"] < oldest:
                return None
            entry = ShardEntry(name=self.url, **record["entry"])
            entry.index = str(_index_path(self.store, entry))
            _hold(self.store, entry, path)
            return entry if os.path.getsize(entry.index) == entry.index_size else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @contextmanager
    def turn(self, wait: bool, cancel: threading.Event | None) -> Iterator[bool]:
        with _locked(self.store, self.url, wait, cancel) as self._scratch, _explained(self.store):
            try:
                yield self._scratch is not None
            finally:
                if self._copy and self._scratch:
                    self._scratch.unlink(missing_ok=True)
                    self._copy.close()

    def open_copy(self) -> Callable[[bytes], object]:
        assert self._scratch is not None
        self._copy = self._scratch.open("wb")
        return self._copy.write

    def write(self, entry: ShardEntry, index: bytes) -> None:
        _hold(self.store, entry)
        if self._copy and self._scratch:
            self._copy.close()
            make_cache_folder(self.store.cache_folder, "unpacked")
            self._scratch.replace(_copy_path(self.store, entry))
        entry.index = str(_index_path(self.store, entry))
        self._write_file(entry.index, index)
        self.store.in_use.count(len(index) + (entry.tar_size or 0))

    def keep(self, entry: ShardEntry, index: bytes) -> ShardEntry:
        self.write(entry, index)
        stored = dataclasses.asdict(entry)
        del stored["name"], stored["index"]  # a URL may hold a secret
        record = {"version": _RECORD_VERSION, "pid": os.getpid(), "time": time.time()}
        path, content = self._record_path(), seal(record | {"entry": stored})
        _hold(self.store, entry, path)
        self._write_file(str(path), content)
        self.store.in_use.count(len(content))
        return entry

    def _write_file(self, path: str, content: bytes) -> None:
        make_cache_folder(self.store.cache_folder, "indexes")
        self.store.write(path, content)

    def _record_path(self) -> Path:
        version = f"{self.stat.size}\0{self.stat.version}{self.group or ''}"
        name = f"{_key(self.store, self.url)}-{xxhash.xxh64_hexdigest(os.fsencode(version))}.json"
        return self.store.cache_folder / "indexes" / name


def unpacked_copy(store: Store, url: str, entry: ShardEntry) -> str:
    """The path of the plain tar of a shard that cannot seek."""
    path = _copy_path(store, entry)
    _hold(store, entry)

    def is_there() -> bool:
        with suppress(OSError):
            return path.stat().st_size == entry.tar_size
        return False

    if not is_there():
        remake_index(InCache(store, url, NO_STAT, entry.group, "skip"), entry, is_there)
    return str(path)


def _hold(store: Store, entry: ShardEntry, *more: Path) -> None:
    store.in_use.hold(_index_path(store, entry), _copy_path(store, entry), *more)


def _key(store: Store, url: str) -> str:
    if urls.is_pipe(url):
        place = f"{os.getcwd()}\0{os.getpid() if url == '-' else url}"
        return xxhash.xxh3_128_hexdigest(os.fsencode(place))
    return store.cache_key(url)


def _index_path(store: Store, entry: ShardEntry) -> Path:
    return store.cache_folder / "indexes" / f"{entry.digest}{INDEX_SUFFIX}"


def _copy_path(store: Store, entry: ShardEntry) -> Path:
    return store.cache_folder / "unpacked" / f"{entry.digest}.tar"


@contextmanager
def _locked(
    store: Store, url: str, wait: bool, cancel: threading.Event | None
) -> Iterator[Path | None]:
    """Take the shard's lock, and give the path of a scratch file; None if it is not to be had."""
    name = f"{_key(store, url)}.lock"
    with _explained(store):
        path = make_cache_folder(store.cache_folder, "indexes") / name
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    # One name per shard, so that the next holder replaces what a killed one left.
    scratch: Path | None = path.with_suffix(".partial")
    began, patience = time.monotonic(), _WARN_SECONDS
    try:
        try:
            while not locks.try_lock(descriptor):
                if not wait or (cancel or threading.Event()).wait(_POLL_SECONDS):
                    scratch = None
                    break
                if (waited := time.monotonic() - began) > patience:
                    patience *= 4
                    log.warning(
                        "Waited %.0f s for %s to index or unpack %s (the lock is %s). If that "
                        "process is stopped, continue it or end it.",
                        *(waited, locks.holder(descriptor), urls.redact(url), path),
                    )
        except OSError:  # a file system without locks: each process does its own work
            scratch = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        yield scratch
    finally:
        if scratch is not None:
            with suppress(OSError):  # the file stays, and must take no space
                os.ftruncate(descriptor, 0)
        locks.release(descriptor)


@contextmanager
def _explained(store: Store) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write to the index cache {store.cache_folder}: {error.strerror}. Choose "
            "another place with cache_dir or WDSLOAD_CACHE, or open with index=False."
        ) from error
