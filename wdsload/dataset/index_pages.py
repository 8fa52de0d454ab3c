"""Keep unpacked index pages in memory, and look rows up without Python per row or page.

Pages are numbered through the whole dataset. A row's position is its page's number times
PAGE_ROWS plus its place in the page. The limits are the process's, however many datasets it opens.
"""

import os
import threading
import weakref

import numpy as np

from wdsload.common.memory import mapped
from wdsload.format.index import CELL, PAGE_ROWS

TABLE_BYTES = 256 * 2**20  # for the indexes that are kept whole
CACHE_BYTES = 64 * 2**20  # for the pages of all the others


class _Budget:
    """Shares the two limits among the datasets that are open. Callers hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.everyone: weakref.WeakSet[HeldPages] = weakref.WeakSet()
        self._counted = self._whole_bytes = 0
        self._cached_bytes = 0  # at least as many as there are

    def add(self, held: "HeldPages") -> None:
        self.everyone.add(held)
        self._counted = 0
        most = self.most_kept_whole()
        for other in self.everyone:
            if other.whole_bytes > most and not isinstance(other.table, _PageCache):
                other.table = None

    def most_kept_whole(self) -> int:
        """All indexes are kept whole if they fit together, else those within an even share."""
        if self._counted != len(self.everyone):
            sizes = [held.whole_bytes for held in self.everyone]
            self._counted, self._whole_bytes = len(sizes), sum(sizes)
        return TABLE_BYTES if self._whole_bytes <= TABLE_BYTES else TABLE_BYTES // self._counted

    def count_cached(self, more: int) -> None:
        """Past the limit, the largest caches start again. One that is alone limits itself."""
        self._cached_bytes += more
        if self._cached_bytes > CACHE_BYTES:
            sizes = {
                held: held.table.used * held.page_bytes
                for held in self.everyone
                if isinstance(held.table, _PageCache) and held.table.used
            }
            while len(sizes) > 1 and sum(sizes.values()) > CACHE_BYTES:
                largest = max(sizes, key=sizes.__getitem__)
                largest.table = None
                del sizes[largest]
            self._cached_bytes = sum(sizes.values())

    def start_afresh(self) -> None:
        """A fork may have copied the lock, and a table, while another thread was changing it."""
        self.lock = threading.RLock()
        for held in self.everyone:
            held.table = None


_budget = _Budget()
os.register_at_fork(after_in_child=_budget.start_afresh)


class HeldPages:
    """One dataset's pages. Any of them may be dropped at any time, to make room for another's."""

    def __init__(self, page_count: int, key_width: int, field_count: int) -> None:
        self._shape = page_count, key_width, field_count
        self.page_bytes = PAGE_ROWS * (key_width + CELL.itemsize * field_count)
        self.whole_bytes = page_count * self.page_bytes
        self._most_cached = max(CACHE_BYTES // self.page_bytes, 1)
        self.table: _PageTable | None = None
        with _budget.lock:
            _budget.add(self)

    def is_kept_whole(self) -> bool:
        with _budget.lock:
            return self.whole_bytes <= _budget.most_kept_whole()

    def take(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' keys, their cells as bytes, and whether each row was there."""
        with _budget.lock:
            table = self.table = self.table or _PageCache(self._most_cached, *self._shape[1:])
            places, found = table.find(positions)
            return table.keys.take(places), table.cells.take(places, axis=0), found

    def put(self, pages: np.ndarray, keys: np.ndarray, cells: np.ndarray) -> None:
        """Keep `pages` (ascending), given their keys and their cells as bytes, page by page."""
        with _budget.lock:
            kind = _PageTable if self.is_kept_whole() else _PageCache
            if self.table is None or type(self.table) is not kind:
                capacity = self._shape[0] if kind is _PageTable else self._most_cached
                self.table = kind(capacity, *self._shape[1:])
            self.table.put(pages, keys, cells)
            if kind is _PageCache:
                _budget.count_cached(len(pages) * self.page_bytes)


class _PageTable:
    """Has a place for every page, so nothing is ever dropped."""

    def __init__(self, capacity: int, key_width: int, field_count: int) -> None:
        self._key_width, self._cell_bytes = key_width, field_count * CELL.itemsize
        self._allocate(capacity)

    def find(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place in memory, and whether it is there."""
        return positions, self._filled.take(positions // PAGE_ROWS)

    def put(self, pages: np.ndarray, keys: np.ndarray, cells: np.ndarray) -> None:
        self.keys.reshape(len(self._filled), PAGE_ROWS)[pages] = keys
        self.cells.reshape(len(self._filled), *cells.shape[1:])[pages] = cells
        self._filled[pages] = True

    def _allocate(self, capacity: int) -> None:
        rows = capacity * PAGE_ROWS
        self.keys = mapped(rows * self._key_width, is_sparse=True).view(f"S{self._key_width}")
        self.cells = mapped(rows * self._cell_bytes, is_sparse=True).reshape(rows, self._cell_bytes)
        self._filled = np.zeros(capacity, bool)


class _PageCache(_PageTable):
    """Grows up to `capacity` pages, and then holds those used last."""

    def __init__(self, capacity: int, key_width: int, field_count: int) -> None:
        super().__init__(1, key_width, field_count)
        self._capacity, self.used = capacity, 0
        # Ascending, with a last entry above every page so that a search always lands.
        self._pages = np.array([np.iinfo(np.int64).max])
        self._slots = np.array([0])
        self._last_used = np.zeros(1, np.int64)
        self._clock = 0

    def find(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pages = positions // PAGE_ROWS
        at = self._pages.searchsorted(pages)
        found, slots = self._pages.take(at) == pages, self._slots.take(at)
        self._clock += 1
        self._last_used[slots[found]] = self._clock
        return positions + (slots - pages) * PAGE_ROWS, found

    def put(self, pages: np.ndarray, keys: np.ndarray, cells: np.ndarray) -> None:
        absent = self._pages[self._pages.searchsorted(pages)] != pages
        new = np.flatnonzero(absent)[: self._capacity]
        if not len(new):
            return
        self._grow(min(self.used + len(new), self._capacity))
        slots = np.argpartition(self._last_used[: self.used], len(new) - 1)[: len(new)]
        self._filled[slots] = False
        kept = self._filled[self._slots]
        kept[-1] = True
        old_pages, old_slots = self._pages[kept], self._slots[kept]
        at = old_pages.searchsorted(pages[new])
        self._pages = np.insert(old_pages, at, pages[new])
        self._slots = np.insert(old_slots, at, slots)
        self._clock += 1
        self._last_used[slots] = self._clock
        super().put(slots, keys[new], cells[new])

    def _grow(self, used: int) -> None:
        filled, self.used = self.used, used
        if used > len(self._filled):
            before = self.keys, self.cells, self._filled, self._last_used
            self._allocate(min(8 * used, self._capacity))
            self._last_used = np.zeros(len(self._filled), np.int64)
            after = self.keys, self.cells, self._filled, self._last_used
            for old, new in zip(before, after, strict=True):
                count = len(old) // len(before[2]) * filled
                new[:count] = old[:count]
