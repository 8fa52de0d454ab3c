"""Lanes: stretches of an order, each walked by one slot of the global batch."""

import functools
import math
from typing import NamedTuple

import numpy as np

from wdsload.plan.hashing import scramble

# Permuted samples wait in memory for their turn. Over all lanes, this many runs' worth may.
HELD_RUNS = 128
_HELD_ENTRIES = 2**17  # or the reader could not see a sweep to its end
_GOLDEN = (math.sqrt(5) - 1) / 2


class Grain(NamedTuple):
    """How finely an order is shuffled."""

    run: int  # neighbours that move together
    sweep: int  # of those, how many are permuted among themselves


def permuted_grain(run: int, lane_length: int, lanes: int) -> Grain:
    """A run is no longer than a lane, or it would come in one batch; and it is whole sweeps."""
    most = max(min(HELD_RUNS * run, _HELD_ENTRIES) // max(lanes, 1), 1)
    run = max(min(run, lane_length), 1)
    parts = -(-run // most)
    return Grain(run - run % parts, run // parts)


class Lanes:
    """Positions cut into consecutive lanes, which are walked `sweep` neighbours at a time.

    No sweep reaches into another lane, so two ranks never fetch the same bytes. What is left
    of a sweep at a lane's end joins the sweep before it, or an epoch would end on few classes.
    """

    def __init__(self, lengths: np.ndarray, sweep: int, key: int) -> None:
        self.lengths, self._sweep, self._key = lengths, sweep, key
        self._stops = lengths.cumsum()
        self._starts = self._stops - lengths

    def at(self, lanes: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """The position that each lane takes at that turn."""
        positions = self._starts.take(lanes) + turns
        if self._sweep == 1 or not len(positions):
            return positions
        first, sizes = self._sweeps(lanes, positions)
        offsets = (scramble(first, self._key) >> np.uint64(32)).view(np.int64)
        return first + self._jumps(positions - first, sizes, offsets)

    def _jumps(self, turns: np.ndarray, sizes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The place in its sweep that each turn takes."""
        distinct, which = np.unique(sizes, return_inverse=True)
        strides = np.array([*map(_stride, distinct.tolist())]).take(which)
        return (turns * strides + offsets) % sizes

    def _sweeps(self, lanes: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each position's sweep begins, and its length."""
        stops = self._stops.take(lanes)
        last = (stops // self._sweep - 1) * self._sweep
        aligned = np.minimum(positions - positions % self._sweep, last)
        first = np.maximum(aligned, self._starts.take(lanes))
        return first, np.where(aligned == last, stops, aligned + self._sweep) - first


class Tails:
    """What is left of lanes after each has taken some turns, joined and numbered from 0."""

    def __init__(self, lanes: Lanes, taken: np.ndarray) -> None:
        self._lanes, self._stops = lanes, (lanes.lengths - taken).cumsum()
        self.count = int(self._stops[-1])

    def place(self, positions: np.ndarray) -> np.ndarray:
        """Where these stood before."""
        lanes = self._stops.searchsorted(positions, "right")
        return self._lanes.at(lanes, positions - (self._stops - self._lanes.lengths).take(lanes))


@functools.lru_cache(4096)
def _stride(size: int) -> int:
    """Steps of the golden ratio visit every place once, and any few of them lie far apart."""
    stride = max(round(size * _GOLDEN), 1)
    while math.gcd(stride, size) != 1:
        stride += 1
    return stride
