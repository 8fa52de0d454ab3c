"""Memory for fetched pieces."""

import bisect

from wdsload.common.memory import new_bytes


class Room:
    """One stretch of memory that pieces take turns in. The caller does the locking.

    Touching fresh pages costs more CPU than fetching into them. So the lowest free place is
    always used: pages are reused, and those that are never needed are never touched.
    """

    def __init__(self, size: int) -> None:
        self.memory = new_bytes(size).data
        self._free = [(0, size)]

    def take(self, size: int) -> int | None:
        """The offset of `size` free bytes, or None."""
        for at, (start, stop) in enumerate(self._free):
            if size <= stop - start:
                self._free[at : at + 1] = [(start + size, stop)] if start + size < stop else []
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        stop = start + size
        first = last = bisect.bisect(self._free, (start, stop))
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == stop:
            stop = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, stop)]
