"""Lanes that hold the same positions in every epoch. Only the way through each one changes."""

import functools

import numpy as np

from wdsload.plan.hashing import derive, scramble
from wdsload.plan.lanes import Lanes
from wdsload.plan.order import EvenDeal, Order, even_lengths
from wdsload.plan.permutation import Permutation


class StickyLanes(Lanes):
    """Each lane permutes its runs, and begins at any of its sweeps.

    A broken run at either end of a lane joins the run beside it, so that no sweep is short.
    The last two sweeps alternate, unless one is long, or an epoch would end on few classes.
    """

    def __init__(self, lengths: np.ndarray, sweep: int, key: int, run: int) -> None:
        super().__init__(lengths, sweep, key)
        starts, stops = self._starts, self._stops
        self._run = run = min(run, int(lengths.sum()) + 1)
        # The runs between these two places are whole.
        self._lows = np.minimum(np.where(starts % run, (starts // run + 2) * run, starts), stops)
        self._highs = np.where(stops % run, (stops // run - 1) * run, stops)
        has_none = self._lows > self._highs
        self._lows[has_none] = self._highs[has_none] = stops[has_none]
        self._permutation = functools.cache(lambda runs: Permutation(runs, derive(key, "runs")))
        lanes = np.arange(len(lengths))
        chance = (scramble(lanes, derive(key, "outsets")) >> np.uint64(1)).view(np.int64)
        self._first_turns = self._sweeps(lanes, starts + chance % lengths)[0] - starts
        last_two = (starts + (self._first_turns - back) % lengths for back in (1, sweep + 1))
        is_plain = np.all([self._sweeps(lanes, each)[1] == sweep for each in last_two], axis=0)
        # From these turns on, the sweeps alternate.
        self._last_turns = lengths - 2 * sweep * (is_plain & (lengths >= 2 * sweep))

    def at(self, lanes: np.ndarray, turns: np.ndarray) -> np.ndarray:
        late = np.maximum(turns - self._last_turns.take(lanes), 0)
        turns = turns - late + late % 2 * self._sweep + late // 2
        starts, lows = self._starts.take(lanes), self._lows.take(lanes)
        positions = starts + (turns + self._first_turns.take(lanes)) % self.lengths.take(lanes)
        runs = (positions - lows) // self._run
        counts = (self._highs.take(lanes) - lows) // self._run
        is_whole = (runs >= 0) & (runs < counts)
        for count in np.unique(counts[is_whole]).tolist():
            own = is_whole & (counts == count)
            positions[own] += (self._permutation(count).at(runs[own]) - runs[own]) * self._run
        return super().at(lanes, positions - starts)

    def _sweeps(self, lanes: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each run is cut into as many sweeps as fit, and the last takes what is left."""
        lows, highs = self._lows.take(lanes), self._highs.take(lanes)
        aligned, ends = positions - positions % self._run, [positions < lows, positions >= highs]
        start = np.select(ends, [self._starts.take(lanes), highs], aligned)
        stop = np.select(ends, [lows, self._stops.take(lanes)], aligned + self._run)
        last = start + np.maximum((stop - start) // self._sweep - 1, 0) * self._sweep
        first = np.minimum(positions - (positions - start) % self._sweep, last)
        return first, np.where(first == last, stop - first, self._sweep)


class StickyDeal(EvenDeal):
    """`run` is None for the rest of an epoch, whose runs are permuted already."""

    def __init__(self, order: Order, size: int, sweep: int, key: int, run: int | None) -> None:
        lengths = even_lengths(order.count, size)
        lanes = Lanes(lengths, sweep, key) if run is None else StickyLanes(lengths, sweep, key, run)
        super().__init__(order, size, lanes)
