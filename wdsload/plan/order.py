"""An epoch's order of entries, and how it is dealt into global batches.

Nothing here keeps a position, so every rank computes the same order alone, and a resume is one
lookup.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from wdsload.common.lazy import lazy
from wdsload.plan.hashing import derive
from wdsload.plan.lanes import Lanes, Tails
from wdsload.plan.permutation import Permutation

FULL_SHUFFLE_BYTES = 256 * 2**20
RUN_BYTES = 2 * 2**20


def run_length(count: int, nbytes: float) -> int:
    """How many neighbours move together, for `count` samples that take `nbytes` in all."""
    return 1 if nbytes <= FULL_SHUFFLE_BYTES else max(round(RUN_BYTES * count / nbytes), 1)


class Order(Protocol):
    @property
    def count(self) -> int: ...

    def at(self, positions: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class StoredOrder:
    count: int

    def at(self, positions: np.ndarray) -> np.ndarray:
        return positions


@dataclass(frozen=True)
class ListedOrder:
    """Its table is not made before an entry is asked for."""

    count: int
    table: Callable[[], np.ndarray]

    def at(self, positions: np.ndarray) -> np.ndarray:
        return self.table().take(positions)


class ShuffledRuns:
    """Runs of neighbours, cut at a random offset and permuted. The one short run comes last."""

    def __init__(self, count: int, run: int, key: int) -> None:
        self.count = count
        self.run = max(min(run, count), 1)
        self._whole_runs = count // self.run
        self._offset = derive(key, "offset") % max(count, 1)
        self._runs = Permutation(self._whole_runs, key)

    def at(self, positions: np.ndarray) -> np.ndarray:
        runs, within = np.divmod(positions, self.run)
        is_whole = runs < self._whole_runs
        runs[is_whole] = self._runs.at(runs[is_whole])
        return (runs * self.run + within + self._offset) % max(self.count, 1)

    def place(self, entries: np.ndarray) -> np.ndarray:
        """Where these entries stand: the inverse of `at`."""
        moved = entries + np.where(entries < self._offset, self.count, 0) - self._offset
        runs = moved // self.run
        return moved + (self._run_places.take(runs) - runs) * self.run

    @lazy
    def _run_places(self) -> np.ndarray:
        whole = np.arange(self._whole_runs)
        places = np.full(self._whole_runs + 1, self._whole_runs)
        places[self._runs.at(whole)] = whole
        return places


class Deal:
    """An order dealt into global batches of `size`.

    With `lanes`, slot j of step t is position j*T + t, for T full steps: each slot walks its own
    stretch of the order, so a rank reads long ranges while a batch draws from `size` places.
    """

    def __init__(self, order: Order, size: int, lanes: bool) -> None:
        self.order, self.size, self._has_lanes = order, size, lanes
        self.full_steps, self._left = divmod(order.count, size)

    def step_count(self, drop_last: bool) -> int:
        return self.full_steps + bool(self._left and not drop_last)

    def full_batches(self, first: int, stop: int, rank: int, world: int) -> np.ndarray:
        """A rank's entries of these full steps, as [steps, size / world]."""
        share = self.size // world
        if first >= stop:
            return np.empty((0, share), np.int64)
        slots = np.tile(np.arange(rank * share, (rank + 1) * share), stop - first)
        steps = np.arange(first, stop).repeat(share)
        return self.order.at(self._positions(slots, steps)).reshape(-1, share)

    def short_batch(self, rank: int, world: int) -> tuple[np.ndarray, np.ndarray]:
        """A rank's entries of the last batch, and which of them are not padding."""
        slots, valid = self.short_slots(rank, world)
        return self.order.at(self._last_positions(slots)), valid

    def short_slots(self, rank: int, world: int) -> tuple[np.ndarray, np.ndarray]:
        share = -(-self._left // world)
        slots = np.arange(rank * share, (rank + 1) * share)
        return slots % self._left, slots < self._left

    def after(self, steps: int) -> Order:
        """What is left after some steps."""
        if steps > self.full_steps or steps * self.size == self.order.count:
            return StoredOrder(0)
        return _Rest(self.order, self.order.count - steps * self.size, self._places_after(steps))

    def _positions(self, slots: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return slots * self.full_steps + steps if self._has_lanes else steps * self.size + slots

    def _last_positions(self, slots: np.ndarray) -> np.ndarray:
        return self.order.count - self._left + slots

    def _places_after(self, steps: int) -> Callable[[np.ndarray], np.ndarray]:
        size, lane_rest = self.size, self.full_steps - steps
        if not self._has_lanes or not lane_rest:
            return lambda positions: positions + steps * size
        return lambda positions: positions + np.minimum(positions // lane_rest + 1, size) * steps


class LaneDeal(Deal):
    """Each slot walks one of `lanes`. The short batch takes the last turn of the longer ones."""

    def __init__(self, order: Order, size: int, lanes: Lanes) -> None:
        super().__init__(order, size, lanes=True)
        self._lanes = lanes

    def _positions(self, slots: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self._lanes.at(slots, steps)

    def _last_positions(self, slots: np.ndarray) -> np.ndarray:
        longer = np.flatnonzero(self._lanes.lengths > self.full_steps)
        return self._lanes.at(longer.take(slots), np.full(len(slots), self.full_steps))

    def _places_after(self, steps: int) -> Callable[[np.ndarray], np.ndarray]:
        return Tails(self._lanes, np.array(steps)).place


class PermutedDeal(LaneDeal):
    """Each lane takes `sweep` neighbours in a permuted order.

    The short batch takes one more from each of the first lanes, so it is as varied as the others.
    """

    def __init__(self, order: Order, size: int, sweep: int, key: int) -> None:
        steps, left = divmod(order.count, size)
        lengths = steps + (np.arange(min(size, order.count)) < left)
        super().__init__(order, size, Lanes(lengths, sweep, key))


class EvenDeal(LaneDeal):
    """For lanes of `even_lengths`, so that each rank gives its own part of the short batch."""

    def short_slots(self, rank: int, world: int) -> tuple[np.ndarray, np.ndarray]:
        first, stop = rank * self._left // world, (rank + 1) * self._left // world
        slots = first + np.arange(-(-self._left // world))
        return np.where(slots < stop, slots, first), slots < stop


def even_lengths(count: int, size: int) -> np.ndarray:
    """The entries of each slot. The slots that have one more lie evenly among the others."""
    slots, (steps, left) = min(size, count), divmod(count, size)
    return steps + np.diff(np.arange(slots + 1) * left // max(slots, 1))


@dataclass(frozen=True, eq=False, repr=False)
class _Rest:
    earlier: Order
    count: int
    place: Callable[[np.ndarray], np.ndarray]  # where positions stood in the earlier order

    def at(self, positions: np.ndarray) -> np.ndarray:
        order: Order = self
        while isinstance(order, _Rest):  # a loop, since a history may be thousands long
            positions, order = order.place(positions), order.earlier
        return order.at(positions)
