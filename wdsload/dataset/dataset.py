"""An opened split: turn sample numbers into places in shards.

Indexes are read when first needed. Neither the time nor the memory of a lookup grows with the
number of shards.
"""

import bisect
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from wdsload.dataset.index_pages import HeldPages
from wdsload.dataset.indexer.in_cache import InCache, unpacked_copy
from wdsload.dataset.indexer.in_index_dir import INDEXES, InIndexDir
from wdsload.dataset.indexer.make import NO_STAT, remake_index
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format import index
from wdsload.format.index import CELL, PAGE_ROWS
from wdsload.format.manifest import Split
from wdsload.format.shard_list import ShardEntry, locate
from wdsload.storage import Store, urls
from wdsload.storage.backend import REQUEST_BYTES
from wdsload.storage.parallel import MAX_REQUESTS, map_threads
from wdsload.write import published

LOAD_BYTES = 8 * 2**20  # unpacked at a time
TINY_INDEX_BYTES = 8 * 2**10
CHEAP_INDEX_SHARE = 0.02


@dataclass(frozen=True)
class Rows:
    """Index rows: each sample's shard and key, and one cell per field."""

    shard: np.ndarray
    keys: np.ndarray
    cells: np.ndarray
    fields: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.shard)

    def __getitem__(self, which: slice | np.ndarray | Sequence[int]) -> "Rows":
        if isinstance(which, slice):
            return Rows(self.shard[which], self.keys[which], self.cells[which], self.fields)
        chosen = np.asarray(which)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        return Rows(self.shard[chosen], self.keys[chosen], self.cells.take(chosen, 0), self.fields)

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return Rows(
            np.concatenate([part.shard for part in parts]),
            np.concatenate([part.keys for part in parts]),
            np.concatenate([_as_bytes(part.cells) for part in parts]).view(CELL),
            parts[0].fields,
        )

    def key_list(self) -> list[str]:
        return index.decode_keys(self.keys)


class Shard(NamedTuple):
    """A plain tar that is ready to be read by ranges."""

    name: str  # for messages
    url: str  # where to read ranges
    size: int
    count: int  # type: ignore[assignment]
    digest: str


class DatasetPart(NamedTuple):
    """Shards that were found together: one manifest's, or tars without one."""

    folder: str  # holds the files that are stored with the dataset
    split: Split
    has_manifest: bool = True  # if not, the shards' names are the caller's own URLs
    home: str | None = None  # where the dataset itself lies, if `folder` is an index_dir


class _PageRun(NamedTuple):
    """Neighbouring pages of one index, numbered within it."""

    shard: int
    first: int
    stop: int
    entry: ShardEntry
    url: str


class Dataset:
    """The samples of one split, numbered in stored order. Picklable and thread-safe."""

    may_mix_classes = True

    def __init__(
        self,
        name: str,
        parts: Sequence[DatasetPart],
        store: Store,
        *,
        split: str,
        splits: Sequence[str],
        metadata: dict[str, Any],
    ) -> None:
        self.name, self.store, self.metadata = name, store, metadata
        self.split, self.splits = split, list(splits)
        self._parts = list(parts)
        tables = [part.split.table for part in parts]
        self._first_shards = [0, *itertools.accumulate(map(len, tables))]
        self.shard_count = self._first_shards[-1]
        self.nbytes = sum(table.tar_bytes() for table in tables)
        self.is_local = all(_is_local(part) for part in parts)
        self.is_scattered = any(table.has("scattered") for table in tables)

        counted: Counter[str] = Counter()
        for part in parts:
            counted.update(part.split.fields)
        self.fields = self.known_fields = tuple(sorted(counted))
        self.field_counts = {field: counted[field] for field in self.fields}
        self._key_width = max(part.split.key_width for part in parts)

        self.fingerprint = self.fingerprint_of(self.shard_count)

        counts = np.concatenate([table.counts for table in tables])
        self._starts = _running_total(counts)
        self._first_pages = _running_total((counts + (PAGE_ROWS - 1)) // PAGE_ROWS)
        self.count = int(self._starts[-1])
        self._held = HeldPages(int(self._first_pages[-1]), self._key_width, len(self.fields))
        self._page_bytes = self._held.page_bytes
        self._spent: Counter[int] = Counter()  # on requests for parts of each index
        self._renewed: set[int] = set()  # the shards whose unpacked copy was made again

    def fingerprint_of(self, shards: int) -> str:
        """Of the contents of the first so many shards."""
        fingerprint = xxhash.xxh3_128()
        for part, first in zip(self._parts, self._first_shards, strict=False):
            fingerprint.update(part.split.table.digests[: max(shards - first, 0)].reshape(-1).data)
        return fingerprint.hexdigest()

    def shard(self, number: int) -> Shard:
        """A shard that cannot seek is unpacked now, unless the cache has it."""
        entry, url, _ = self._entry(int(number))
        name = urls.redact(url)
        if entry.tar_size is None:
            return Shard(name, url, entry.size, entry.count, entry.digest)
        path = unpacked_copy(self.store, url, entry)
        return Shard(name, path, entry.tar_size, entry.count, entry.digest)

    def renew_copy(self, number: int) -> bool:
        """After a wrong checksum: unpack the shard afresh, once. False if it is read in place."""
        entry, url, _ = self._entry(int(number))
        if entry.tar_size is None:
            return False
        if number not in self._renewed:
            place = InCache(self.store, url, NO_STAT, entry.group, "skip")
            remake_index(place, entry, lambda: number in self._renewed)
            self._renewed.add(number)
        return True

    @property
    def starts(self) -> np.ndarray:
        """The number of each shard's first sample, and then the count."""
        return self._starts

    def shard_name(self, number: int) -> str:
        return urls.redact(self.shard_url(number))

    def shard_url(self, number: int) -> str:
        """Where the shard is stored, compressed or not."""
        return self._entry(number)[1]

    def shard_digest(self, number: int) -> str:
        return self._entry(number)[0].digest

    def shard_index(self, number: int) -> index.Pages:
        """A shard's whole index, still packed. Nothing is kept."""
        return self._fetch(self._whole_run(number), None)

    def cells_of(self, number: int, pages: index.Pages) -> np.ndarray:
        """CELL [samples, fields] of a shard's whole index."""
        cells = self._unpack([(self._whole_run(number), pages)])[1]
        return cells.reshape(-1, len(self.fields))[: pages.header.rows]

    def _whole_run(self, number: int) -> _PageRun:
        entry, url, part = self._entry(number)
        index_url = index.url_of(part.folder, entry, url)
        return _PageRun(number, 0, index.page_count(entry.count), entry, index_url)

    def read_file(self, name: str) -> bytes:
        """A file stored with the dataset, such as its tokenizer."""
        if not name or name.startswith("/") or ".." in name.split("/"):
            raise UsageError(f"{name!r} is not the name of a file inside {self.name}.")
        if not (folder := self._parts[0].home or self._parts[0].folder):
            raise NotFoundError(f"{self.name} is a command's output, so it has no file {name!r}.")
        return published.read_file(self.store, folder, name)

    def rows(
        self, numbers: np.ndarray, *, readers: int = 1, cancel: threading.Event | None = None
    ) -> Rows:
        """The rows of these samples. `readers` is how many ranks share the dataset."""
        numbers = np.asarray(numbers, np.int64)
        if len(numbers) and numbers.view(np.uint64).max() >= self.count:
            raise IndexError(f"{self.name} has {self.count:,} samples; another was asked for.")
        shards = self._starts.searchsorted(numbers, "right") - 1
        positions = numbers - self._starts.take(shards) + self._first_pages.take(shards) * PAGE_ROWS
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
        if not self.fields:
            return Rows(shards, keys, np.zeros((len(numbers), 0), CELL), self.fields)
        return Rows(shards, keys, cells.view(CELL), self.fields)

    def _entry(self, shard: int) -> tuple[ShardEntry, str, DatasetPart]:
        if not 0 <= shard < self.shard_count:
            raise IndexError(f"{self.name} has no shard {shard}.")
        number = bisect.bisect_right(self._first_shards, shard) - 1
        part = self._parts[number]
        entry = part.split.table[shard - self._first_shards[number]]
        return entry, locate(part.folder, entry.name) if part.has_manifest else entry.name, part

    def _load(
        self, pages: np.ndarray, readers: int, cancel: threading.Event | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield these pages, and any that are cheap to bring along, in ascending portions."""
        runs: list[_PageRun] = []
        size = 0
        for run in self._runs(pages, readers):
            runs.append(run)
            size += (run.stop - run.first) * self._page_bytes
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
        longest = max(LOAD_BYTES // self._page_bytes, 1)
        for shard, own in itertools.groupby(needed, key=lambda each: each[0]):
            entry, shard_url, part = self._entry(shard)
            url = index.url_of(part.folder, entry, shard_url)
            page_count = index.page_count(entry.count)
            gap = 0 if urls.local_path(url) else REQUEST_BYTES * page_count // entry.index_size
            wanted = _joined(((first, stop) for _, first, stop in own), gap)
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
            cells.append(_as_bytes(new_cells))
        pages = [np.arange(run.first, run.stop) + self._first_pages[run.shard] for run in runs]
        return np.concatenate(pages), np.concatenate(keys), np.concatenate(cells)

    def _unpack(self, alike: list[tuple[_PageRun, index.Pages]]) -> tuple[np.ndarray, np.ndarray]:
        try:
            return index.unpack([pages for _, pages in alike], self.fields)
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
            entry, url, part = self._entry(run.shard)
            shard = self.store, url, NO_STAT, entry.group, "skip"
            if not part.has_manifest and entry.index:
                remake_index(InCache(*shard), entry)
            elif part.home and (entry.index or "").startswith(INDEXES):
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
        data, size = self.store.read_range(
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
        if found != expected or header.key_width > self._key_width:
            raise DataError("it is stale: it and the manifest describe different shards")
        return pages

    def _unusable(self, run: _PageRun, cause: str) -> DataError:
        _, url, part = self._entry(run.shard)
        return DataError(
            f"{urls.redact(url)}: its index {urls.redact(run.url)} cannot be used, as {cause}. "
            f"Rebuild it with `wdsload index {urls.redact(part.home or part.folder or url)}`.",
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


def _is_local(part: DatasetPart) -> bool:
    if part.has_manifest:
        return part.split.table.is_local(part.folder)
    entries = part.split.table.entries()
    return all(entry.tar_size is not None or urls.local_path(entry.name) for entry in entries)


def _running_total(values: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(values) + 1, np.int64)
    totals[1:] = values
    return np.cumsum(totals, out=totals)


def _as_bytes(cells: np.ndarray) -> np.ndarray:
    """numpy copies plain bytes several times faster than records."""
    return np.ascontiguousarray(cells).view(np.uint8)
