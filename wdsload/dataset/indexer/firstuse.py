"""Index and unpack other programs' tars on first use, in a cache that processes share.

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
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from wdsload.common.progress import progress_bar
from wdsload.errors import ChangedError, Error, StorageError
from wdsload.format.checked_json import seal, unseal
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar import scan
from wdsload.storage import Stat, Store, locks, urls
from wdsload.storage.cache.space import make_cache_folder
from wdsload.storage.parallel import map_threads, scanning_threads

_RECORD_VERSION = 2  # a record of version 1 may take a zeroed end for padding
_POLL_SECONDS = 0.05
_WARN_SECONDS = 30.0
_STARTED = time.time()

log = logging.getLogger("wdsload")


def cached_entry(
    store: Store, url: str, stat: Stat, group: str | None, since: float = 0
) -> ShardEntry | None:
    """The shard's entry, if this very version of it has been indexed.

    A command's output has no version. It is taken from the cache only if it was made after
    `since`, or by another process while this one ran, as happens among the ranks of a job.
    """
    try:
        record = unseal(_record_path(store, url, stat, group).read_bytes())
        if record["version"] != _RECORD_VERSION:
            return None
        oldest = since if record["pid"] == os.getpid() else _STARTED
        if urls.is_pipe(url) and record["time"] < oldest:
            return None
        entry = ShardEntry(name=url, **record["entry"])
        entry.index = str(_index_path(store, entry))
        _hold(store, entry, _record_path(store, url, stat, group))
        return entry if os.path.getsize(entry.index) == entry.index_size else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_needless_loss(loss: str | None) -> bool:
    """Whether an older wdsload left out samples that are now read."""
    return "its fields lie apart" in (loss or "")


def index_shards(
    store: Store, shards: Mapping[str, Stat], on_error: str, group: str | None
) -> dict[str, ShardEntry]:
    """Index these shards into the cache, sharing the work with any process that does the same."""
    entries: dict[str, ShardEntry] = {}
    if not shards:
        return entries
    stop, began = threading.Event(), time.time()
    total = None if any(map(urls.is_pipe, shards)) else sum(s.size for s in shards.values())

    def index_one(url: str, wait: bool) -> None:
        stat = shards[url]
        with _locked(store, url, wait, stop) as scratch:
            if scratch is None:
                return
            if entry := cached_entry(store, url, stat, group, began):
                bar.update(stat.size)
            else:
                entry = _scan_into_cache(store, url, scratch, on_error, group, stop, bar.update)
                check_unchanged(store, url, stat, entry)
                _write_record(store, url, stat, entry)
            entries[url] = entry

    with progress_bar("Indexing", total, "B") as bar:
        threads = scanning_threads(shards)
        map_threads(lambda url: index_one(url, False), list(shards), threads, stop)
        others = [url for url in shards if url not in entries]
        map_threads(lambda url: index_one(url, True), others, threads, stop)
    return entries


def check_unchanged(store: Store, url: str, before: Stat, entry: ShardEntry) -> None:
    """Mirrors give the same bytes other versions, so a second reading decides."""
    if urls.is_pipe(url) or (entry.size == before.size and store.stat(url) == before):
        return
    if (
        entry.size != before.size
        or scan.scan(store, url, on_error="skip", group=entry.group)[0].digest != entry.digest
    ):
        raise ChangedError(
            f"{urls.redact(url)} changed while it was being indexed. Try again once it is written."
        )


def unpacked_copy(store: Store, url: str, entry: ShardEntry) -> str:
    """The path of the plain tar of a shard that cannot seek."""
    path = _copy_path(store, entry)
    _hold(store, entry)

    def is_there() -> bool:
        with suppress(OSError):
            return path.stat().st_size == entry.tar_size
        return False

    if not is_there():
        restore(store, url, entry, is_there)
    return str(path)


def restore(
    store: Store, url: str, entry: ShardEntry, is_done: Callable[[], bool] = lambda: False
) -> None:
    """Make the shard's files in the cache again."""
    with _locked(store, url, True, None) as scratch:
        if scratch is None or is_done():
            return
        if url == "-":
            raise StorageError("The cached copy of standard input is gone. Run the job again.")
        found = _scan_into_cache(store, url, scratch, "skip", entry.group, None, None)
    require_same(found, entry)


def require_same(found: ShardEntry, entry: ShardEntry) -> None:
    if found.digest != entry.digest:
        raise ChangedError(
            f"{found.loss or urls.redact(found.name)}: it is no longer the shard that was indexed. "
            "Restore it, or index the dataset again."
        )


def _scan_into_cache(
    store: Store,
    url: str,
    scratch: Path,
    on_error: str,
    group: str | None,
    cancel: threading.Event | None,
    progress: Callable[[int], object] | None,
) -> ShardEntry:
    with _explained(store), ExitStack() as stack:

        def open_copy() -> Callable[[bytes], object]:
            stack.callback(scratch.unlink, missing_ok=True)
            copies.append(stack.enter_context(open(scratch, "wb")))
            return copies[0].write

        copies: list[BinaryIO] = []
        entry, index = scan.scan(
            store,
            url,
            on_error=on_error,
            group=group,
            open_copy=open_copy,
            cancel=cancel,
            progress=progress,
        )
        _hold(store, entry)
        if copies:
            copies[0].close()
            make_cache_folder(store.cache_folder, "unpacked")
            scratch.replace(_copy_path(store, entry))
    entry.index = str(_index_path(store, entry))
    _write(store, entry.index, index)
    store.in_use.count(len(index) + (entry.tar_size or 0))
    return entry


def _write_record(store: Store, url: str, stat: Stat, entry: ShardEntry) -> None:
    stored = dataclasses.asdict(entry)
    del stored["name"], stored["index"]  # a URL may hold a secret
    record = {"version": _RECORD_VERSION, "pid": os.getpid(), "time": time.time(), "entry": stored}
    path, content = _record_path(store, url, stat, entry.group), seal(record)
    _hold(store, entry, path)
    _write(store, str(path), content)
    store.in_use.count(len(content))


def _write(store: Store, path: str, content: bytes) -> None:
    with _explained(store):
        make_cache_folder(store.cache_folder, "indexes")
    store.write(path, content)


def _hold(store: Store, entry: ShardEntry, *more: Path) -> None:
    store.in_use.hold(_index_path(store, entry), _copy_path(store, entry), *more)


def _key(store: Store, url: str) -> str:
    if urls.is_pipe(url):
        place = f"{os.getcwd()}\0{os.getpid() if url == '-' else url}"
        return xxhash.xxh3_128_hexdigest(os.fsencode(place))
    return store.cache_key(url)


def _record_path(store: Store, url: str, stat: Stat, group: str | None) -> Path:
    version = xxhash.xxh64_hexdigest(os.fsencode(f"{stat.size}\0{stat.version}{group or ''}"))
    return store.cache_folder / "indexes" / f"{_key(store, url)}-{version}.json"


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
