"""An epoch's order of entries, and how it is dealt into global batches.

Nothing here keeps a position, so every rank computes the same order alone, and a resume is one
lookup.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from wdsload.plan.hashing import derive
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


class ShuffledRuns:
    """Runs of neighbours, cut at a random offset and permuted. The one short run comes last."""

    def __init__(self, count: int, run: int, key: int) -> None:
        self.count = count
        self._run = max(min(run, count), 1)
        self._whole_runs = count // self._run
        self._offset = derive(key, "offset") % max(count, 1)
        self._runs = Permutation(self._whole_runs, key)

    def at(self, positions: np.ndarray) -> np.ndarray:
        runs, within = np.divmod(positions, self._run)
        is_whole = runs < self._whole_runs
        runs[is_whole] = self._runs.at(runs[is_whole])
        return (runs * self._run + within + self._offset) % max(self.count, 1)


@dataclass(frozen=True)
class Deal:
    """An order dealt into global batches of `size`.

    With `lanes`, slot j of step t is position j*T + t, for T full steps: each slot walks its own
    stretch of the order, so a rank reads long ranges while a batch draws from `size` places.
    """

    order: Order
    size: int
    lanes: bool

    @property
    def full_steps(self) -> int:
        return self.order.count // self.size

    def step_count(self, drop_last: bool) -> int:
        return self.full_steps if drop_last else -(-self.order.count // self.size)

    def full_batches(self, first: int, stop: int, rank: int, world: int) -> np.ndarray:
        """A rank's entries of these full steps, as [steps, size / world]."""
        share = self.size // world
        if first >= stop:
            return np.empty((0, share), np.int64)
        steps = np.arange(first, stop)[:, None]
        slots = np.arange(rank * share, (rank + 1) * share)
        positions = slots * self.full_steps + steps if self.lanes else steps * self.size + slots
        return self.order.at(positions.reshape(-1)).reshape(-1, share)

    def short_batch(self, rank: int, world: int) -> tuple[np.ndarray, np.ndarray]:
        """A rank's entries of the last batch, and which of them are not padding."""
        left = self.order.count % self.size
        share = -(-left // world)
        slots = np.arange(rank * share, (rank + 1) * share)
        return self.order.at(self.order.count - left + slots % left), slots < left

    def after(self, steps: int) -> Order:
        """What is left after some steps. Dealt at the same size, it continues identically."""
        return _Rest(self, steps) if steps <= self.full_steps else StoredOrder(0)


@dataclass(frozen=True)
class _Rest:
    deal: Deal
    steps: int

    @property
    def count(self) -> int:
        return self.deal.order.count - self.steps * self.deal.size

    def at(self, positions: np.ndarray) -> np.ndarray:
        deal, lane_rest = self.deal, self.deal.full_steps - self.steps
        if not deal.lanes or not lane_rest:
            return deal.order.at(positions + self.steps * deal.size)
        lanes_begun = np.minimum(positions // lane_rest + 1, deal.size)
        return deal.order.at(positions + lanes_begun * self.steps)
