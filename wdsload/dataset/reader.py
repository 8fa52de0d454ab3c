"""Turn a dataset's sample numbers into places in shards.

Indexes are read when first needed. Neither the time nor the memory of a lookup grows with the
number of shards.
"""

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from wdsload.dataset.dataset import Dataset, Rows, Shard, as_bytes, running_total
from wdsload.dataset.index_pages import HeldPages
from wdsload.dataset.indexer.in_cache import InCache, unpacked_copy
from wdsload.dataset.indexer.in_index_dir import INDEXES, InIndexDir
from wdsload.dataset.indexer.make import NO_STAT, remake_index
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format import index
from wdsload.format.index import CELL, PAGE_ROWS
from wdsload.format.shard_list import ShardEntry
from wdsload.storage import urls
from wdsload.storage.backend import REQUEST_BYTES
from wdsload.storage.parallel import MAX_REQUESTS, map_threads
from wdsload.write import published

LOAD_BYTES = 8 * 2**20  # unpacked at a time
TINY_INDEX_BYTES = 8 * 2**10
CHEAP_INDEX_SHARE = 0.02


class _PageRun(NamedTuple):
    """Neighbouring pages of one index, numbered within it."""

    shard: int
    first: int
    stop: int
    entry: ShardEntry
    url: str


class _Remembered(NamedTuple):
    """What this process knows of a dataset, for as long as anyone holds that."""

    first_pages: np.ndarray  # of each shard's index, and then their count
    held: HeldPages
    spent: Counter[int]  # on requests for parts of each index
    renewed: set[int]  # the shards whose unpacked copy was made again


_remembered: WeakKeyDictionary[Dataset, _Remembered] = WeakKeyDictionary()


class DatasetReader:
    """Thread-safe, and cheap to make: all readers of a dataset share what they have read."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._store = dataset, dataset.store
        if (known := _remembered.get(dataset)) is None:
            first_pages = running_total((np.diff(dataset.starts) + PAGE_ROWS - 1) // PAGE_ROWS)
            held = HeldPages(int(first_pages[-1]), dataset.key_width, len(dataset.fields))
            known = _remembered.setdefault(
                dataset, _Remembered(first_pages, held, Counter(), set())
            )
        self._first_pages, self._held, self._spent, self._renewed = known

    def shard(self, number: int) -> Shard:
        """A shard that cannot seek is unpacked now, unless the cache has it."""
        entry, url, _ = self._dataset.entry(int(number))
        name = urls.redact(url)
        if entry.tar_size is None:
            return Shard(name, url, entry.size, entry.count, entry.digest)
        path = unpacked_copy(self._store, url, entry)
        return Shard(name, path, entry.tar_size, entry.count, entry.digest)

    def renew_copy(self, number: int) -> bool:
        """After a wrong checksum: unpack the shard afresh, once. False if it is read in place."""
        entry, url, _ = self._dataset.entry(int(number))
        if entry.tar_size is None:
            return False
        if number not in self._renewed:
            place = InCache(self._store, url, NO_STAT, entry.group, "skip")
            remake_index(place, entry, lambda: number in self._renewed)
            self._renewed.add(number)
        return True

    def shard_index(self, number: int) -> index.Pages:
        """A shard's whole index, still packed. Nothing is kept."""
        return self._fetch(self._whole_run(number), None)

    def cells_of(self, number: int, pages: index.Pages) -> np.ndarray:
        """CELL [samples, fields] of a shard's whole index."""
        cells = self._unpack([(self._whole_run(number), pages)])[1]
        return cells.reshape(-1, len(self._dataset.fields))[: pages.header.rows]

    def _whole_run(self, number: int) -> _PageRun:
        entry, url, own = self._dataset.entry(number)
        index_url = index.url_of(own.folder, entry, url)
        return _PageRun(number, 0, index.page_count(entry.count), entry, index_url)

    def read_file(self, name: str) -> bytes:
        """A file stored with the dataset, such as its tokenizer."""
        dataset, first = self._dataset.name, self._dataset.shard_sets[0]
        if not name or name.startswith("/") or ".." in name.split("/"):
            raise UsageError(f"{name!r} is not the name of a file inside {dataset}.")
        if not (folder := first.home or first.folder):
            raise NotFoundError(f"{dataset} is a command's output, so it has no file {name!r}.")
        return published.read_file(self._store, folder, name)

    def rows(
        self, numbers: np.ndarray, *, readers: int = 1, cancel: threading.Event | None = None
    ) -> Rows:
        """The rows of these samples. `readers` is how many ranks share the dataset."""
        dataset, numbers = self._dataset, np.asarray(numbers, np.int64)
        if len(numbers) and numbers.view(np.uint64).max() >= dataset.count:
            raise IndexError(f"{dataset.name} has {dataset.count:,} samples, and no such one.")
        shards = dataset.starts.searchsorted(numbers, "right") - 1
        positions = numbers - dataset.starts.take(shards)
        positions += self._first_pages.take(shards) * PAGE_ROWS
        keys, cells, found = self._held.take(positions)
        if not found.all():
            missing = np.flatnonzero(~found)
            missing = missing[positions[missing].argsort()]
            needed, within = np.divmod(positions[missing], PAGE_ROWS)
            for pages, new_keys, new_cells in self._load(np.unique(needed), readers, cancel):
                filled = slice(*needed.searchsorted([pages[0], pages[-1] + 1]))
                at = pages.searchsorted(needed[filled]), within[filled]
                keys[missing[filled]], cells[missing[filled]] = new_keys[at], new_cells[at]
                self._held.put(pages, new_keys, new_cells)
        if not self._dataset.fields:
            return Rows(shards, keys, np.zeros((len(numbers), 0), CELL), self._dataset.fields)
        return Rows(shards, keys, cells.view(CELL), self._dataset.fields)

    def _load(
        self, pages: np.ndarray, readers: int, cancel: threading.Event | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield these pages, and any that are cheap to bring along, in ascending portions."""
        runs: list[_PageRun] = []
        size = 0
        for run in self._runs(pages, readers):
            runs.append(run)
            size += (run.stop - run.first) * self._held.page_bytes
            if size >= LOAD_BYTES:
                yield self._load_runs(runs, cancel)
                runs, size = [], 0
        if runs:
            yield self._load_runs(runs, cancel)

    def _runs(self, pages: np.ndarray, readers: int) -> Iterator[_PageRun]:
        shards = self._first_pages.searchsorted(pages, "right") - 1
        within = pages - self._first_pages[shards]
        breaks = np.flatnonzero((np.diff(shards) != 0) | (np.diff(within) != 1)) + 1
        firsts, lasts = np.append(0, breaks), np.append(breaks, len(pages)) - 1
        needed = zip(*(a.tolist() for a in (shards[firsts], within[firsts], within[lasts] + 1)))  # noqa: B905
        is_kept_whole = self._held.is_kept_whole()
        longest = max(LOAD_BYTES // self._held.page_bytes, 1)
        for shard, stretches in itertools.groupby(needed, key=lambda each: each[0]):
            entry, shard_url, own = self._dataset.entry(shard)
            url = index.url_of(own.folder, entry, shard_url)
            page_count = index.page_count(entry.count)
            gap = 0 if urls.local_path(url) else REQUEST_BYTES * page_count // entry.index_size
            wanted = _joined(((first, stop) for _, first, stop in stretches), gap)
            whole = entry.index_size <= TINY_INDEX_BYTES
            if is_kept_whole:  # or its pages would be dropped before their turn came
                # Taking it all once its parts have cost as much is never twice too dear.
                whole |= self._spent[shard] >= entry.index_size
                self._spent[shard] += len(wanted) * REQUEST_BYTES
                whole |= _is_cheap_whole(entry, url, readers)
            for first, stop in [(0, page_count)] if whole else wanted:
                for start in range(first, stop, longest):
                    yield _PageRun(shard, start, min(start + longest, stop), entry, url)

    def _load_runs(
        self, runs: list[_PageRun], cancel: threading.Event | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        is_remote = any(urls.local_path(run.url) is None for run in runs)
        fetch = functools.partial(self._fetch, cancel=cancel)
        fetched = map_threads(fetch, runs, MAX_REQUESTS if is_remote else 1)
        keys, cells = [], []
        pairs = zip(runs, fetched, strict=True)
        for _, alike in itertools.groupby(pairs, key=lambda pair: pair[1].layout):
            new_keys, new_cells = self._unpack(list(alike))
            keys.append(new_keys)
            cells.append(as_bytes(new_cells))
        pages = [np.arange(run.first, run.stop) + self._first_pages[run.shard] for run in runs]
        return np.concatenate(pages), np.concatenate(keys), np.concatenate(cells)

    def _unpack(self, alike: list[tuple[_PageRun, index.Pages]]) -> tuple[np.ndarray, np.ndarray]:
        try:
            return index.unpack([pages for _, pages in alike], self._dataset.fields)
        except DataError as error:
            if len(alike) > 1:
                for pair in alike:  # to name the one at fault
                    self._unpack([pair])
            raise self._unusable(alike[0][0], str(error)) from error

    def _fetch(self, run: _PageRun, cancel: threading.Event | None) -> index.Pages:
        try:
            return self._read_run(run, cancel, refresh=False)
        except (DataError, NotFoundError):
            # The fault may lie in a cache, which can be filled again.
            entry, url, own = self._dataset.entry(run.shard)
            shard = self._store, url, NO_STAT, entry.group, "skip"
            if not own.has_manifest and entry.index:
                remake_index(InCache(*shard), entry)
            elif own.home and (entry.index or "").startswith(INDEXES):
                remake_index(InIndexDir(*shard, run.url), entry)
        try:
            return self._read_run(run, cancel, refresh=True)
        except NotFoundError as error:
            raise self._unusable(run, "it is missing") from error
        except DataError as error:
            raise self._unusable(run, str(error).rstrip(".")) from error

    def _read_run(
        self, run: _PageRun, cancel: threading.Event | None, refresh: bool
    ) -> index.Pages:
        entry = run.entry
        page_size = entry.index_size // index.page_count(entry.count)
        start, stop = run.first * page_size, run.stop * page_size
        identity = f"{entry.digest}-{entry.index_size}"
        data, size = self._store.read_range(
            run.url, start, stop, identity=identity, refresh=refresh, cancel=cancel
        )
        if size != entry.index_size or len(data) != stop - start:
            raise DataError(
                f"it has {size:,} bytes, not the {entry.index_size:,} in the manifest, so it is "
                "cut short or stale"
            )
        pages = index.read_pages(data, run.first)
        header = pages.header
        found = header.digest.hex(), header.rows, header.shard_size, header.page_size
        expected = entry.digest, entry.count, entry.tar_size or entry.size, page_size
        if found != expected or header.key_width > self._dataset.key_width:
            raise DataError("it is stale: it and the manifest describe different shards")
        return pages

    def _unusable(self, run: _PageRun, cause: str) -> DataError:
        _, url, own = self._dataset.entry(run.shard)
        return DataError(
            f"{urls.redact(url)}: its index {urls.redact(run.url)} cannot be used, as {cause}. "
            f"Rebuild it with `wdsload index {urls.redact(own.home or own.folder or url)}`.",
            shard=urls.redact(url),
        )


def _joined(runs: Iterable[tuple[int, int]], gap: int) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, stop in runs:
        is_near = joined and first - joined[-1][1] <= gap
        joined.append((joined.pop()[0] if is_near else first, stop))
    return joined


def _is_cheap_whole(entry: ShardEntry, url: str, readers: int) -> bool:
    is_small = entry.index_size * readers <= CHEAP_INDEX_SHARE * entry.size
    return readers == 1 or is_small or urls.local_path(url) is not None
