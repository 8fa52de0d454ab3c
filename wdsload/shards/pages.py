"""Keep unpacked index pages in memory, and look rows up without Python per row or page.

Pages are numbered through the whole dataset. A row's position is its page's number times
PAGE_ROWS plus its place in the page. Callers hold `lock`.
"""

import threading

import numpy as np

from wdsload.shards.index import CELL, PAGE_ROWS


class PageTable:
    """Has a place for every page, so nothing is ever dropped."""

    def __init__(self, capacity: int, key_width: int, field_count: int) -> None:
        self.lock = threading.Lock()
        self.capacity = capacity
        # Zeroed memory costs nothing until it is written.
        self._keys = np.zeros(capacity * PAGE_ROWS, f"S{key_width}")
        self._cells = np.zeros((capacity * PAGE_ROWS, field_count * CELL.itemsize), np.uint8)
        self._filled = np.zeros(capacity, bool)

    def find(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place in memory, and whether it is there."""
        return positions, self._filled.take(positions // PAGE_ROWS)

    def take(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The keys, and the cells as bytes."""
        return self._keys.take(places), self._cells.take(places, axis=0)

    def put(self, pages: np.ndarray, keys: np.ndarray, cells: np.ndarray) -> None:
        """Keep `pages` (ascending), given their keys and their cells as bytes, page by page."""
        self._keys.reshape(self.capacity, PAGE_ROWS)[pages] = keys
        self._cells.reshape(self.capacity, *cells.shape[1:])[pages] = cells
        self._filled[pages] = True


class PageCache(PageTable):
    """Holds the most recently used pages."""

    def __init__(self, capacity: int, key_width: int, field_count: int) -> None:
        super().__init__(capacity, key_width, field_count)
        # Ascending, with a last entry above every page so that a search always lands.
        self._pages = np.array([np.iinfo(np.int64).max])
        self._slots = np.array([0])
        self._last_used = np.zeros(capacity, np.int64)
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
        new = np.flatnonzero(absent)[: self.capacity]
        if not len(new):
            return
        slots = np.argpartition(self._last_used, len(new) - 1)[: len(new)]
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
