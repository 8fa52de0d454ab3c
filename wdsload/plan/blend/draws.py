"""Which rows of which steps take a blend's source.

The weights lie end to end along the slots of the global batch, `TICKS` to a slot. At each step,
every slot takes the source that lies at one tick of it, and that tick moves on by the golden ratio.
So a source has the same slots at every step, apart from the two that it shares with its neighbours.
"""

import bisect
import functools
from typing import NamedTuple

import numpy as np

TICKS, _TURN = 1_836_311_903, 1_134_903_170  # Fibonacci numbers
_MOST_ASTRAY = 128  # by how many draws any count of steps can differ from its share


class Ticks(NamedTuple):
    """A source's ticks, among those of `size` slots."""

    size: int
    start: int
    stop: int


class Draws:
    """The draws of some ticks, numbered from step 0 on, and in row order within a step.

    Each row that ever takes the source is a lane, and its draws are that lane's turns.
    """

    def __init__(self, ticks: Ticks) -> None:
        self.ticks = ticks
        size, start, stop = ticks
        slots = np.arange(start // TICKS, -(-stop // TICKS) * (start < stop))
        rows = _rows_of_slots(size)[slots]
        self.rows, slots = np.sort(rows), slots[rows.argsort()]
        self._lows = (start - slots * TICKS).clip(0, TICKS)
        self._highs = (stop - slots * TICKS).clip(0, TICKS)
        self._shared = np.flatnonzero(self._highs - self._lows < TICKS).tolist()

    def before(self, step: int) -> int:
        """The draws of all earlier steps."""
        return _ticks_below(step, self.ticks.stop) - _ticks_below(step, self.ticks.start)

    def of_rows(self, first: int, stop: int, rows: range) -> tuple[np.ndarray, ...]:
        """For each draw of these rows: its step, counted from `first`, lane, turn and number."""
        lanes = np.arange(*self.rows.searchsorted([rows.start, rows.stop]))
        steps = np.arange(stop - first)
        is_taken = self._is_taken(first + steps, lanes)
        turns = self._turns_at_step(first)[lanes] + is_taken.cumsum(0) - 1
        is_idle = ~self._is_taken(first + steps, np.array(self._shared, np.int64))
        counts = len(self.rows) - is_idle.sum(1)
        numbers = (self.before(first) + counts.cumsum() - counts)[:, None] + lanes
        for place, shared in enumerate(self._shared):
            numbers -= is_idle[:, place, None] & (lanes > shared)
        at, own = is_taken.nonzero()
        return at, lanes[own], turns[at, own], numbers[at, own]

    def turns(self, draws: int) -> np.ndarray:
        """How many of the first `draws` draws are each lane's."""
        if not self._shared:
            steps, rest = divmod(draws, len(self.rows))
            return steps + (np.arange(len(self.rows)) < rest)
        width = self.ticks.stop - self.ticks.start
        low = max((draws - _MOST_ASTRAY) * TICKS // width, 0)
        later = range(low, (draws + _MOST_ASTRAY) * TICKS // width + 1)
        step = low + bisect.bisect_right(later, draws, key=self.before) - 1
        (is_taken,) = self._is_taken(np.array([step % TICKS]), np.arange(len(self.rows)))
        is_earlier = is_taken & (is_taken.cumsum() <= draws - self.before(step))
        return self._turns_at_step(step) + is_earlier

    def _is_taken(self, steps: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        ticks = (steps % TICKS * _TURN % TICKS)[:, None]
        return (self._lows[lanes] <= ticks) & (ticks < self._highs[lanes])

    def _turns_at_step(self, step: int) -> np.ndarray:
        turns = np.full(len(self.rows), min(step, 2**62))  # a tiny share can end a round later
        for lane in self._shared:
            low, high = int(self._lows[lane]), int(self._highs[lane])
            turns[lane] = _ticks_below(step, high) - _ticks_below(step, low)
        return turns


@functools.lru_cache(64)
def _rows_of_slots(size: int) -> np.ndarray:
    """Neighbouring rows have slots far apart, so that each rank has its share of every source."""
    return (np.arange(size) * _TURN % TICKS).argsort()


@functools.lru_cache(2**12)
def _ticks_below(steps: int, bound: int) -> int:
    """How many of the ticks that all slots take in the first `steps` steps lie below `bound`."""
    slots, rest = divmod(bound, TICKS)
    above = _floor_sum(steps, TICKS - rest) - _floor_sum(steps, 0) if rest else steps
    return steps * (slots + 1) - above


@functools.lru_cache(2**12)
def _floor_sum(count: int, offset: int) -> int:
    """The sum of (t * _TURN + offset) // TICKS for t below `count`, by Euclid's algorithm."""
    total, slope, divisor = 0, _TURN, TICKS
    while count:
        total += count * (count - 1) // 2 * (slope // divisor) + count * (offset // divisor)
        slope %= divisor
        count, offset = divmod(slope * count + offset % divisor, divisor)
        slope, divisor = divisor, slope
    return total
