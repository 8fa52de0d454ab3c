"""What every plan offers: one rank's steps from a position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsload.errors import UsageError
from wdsload.plan import runs
from wdsload.plan.packs import Packs
from wdsload.plan.position import Position
from wdsload.plan.schedule import Bucket, Steps
from wdsload.plan.selection import Selection

TRIES_IN_A_BUCKET = 16  # for a substitute


class Stored(NamedTuple):
    """All that a plan is told of the datasets under a selection."""

    nbytes: int
    shards: tuple[int, ...]  # how many each dataset has
    fingerprints: Callable[[tuple[int, ...]], list[str]]  # of each one's first so many shards
    class_limit: Callable[[int, int], runs.RunLimit | None]  # for a run and so many lanes


@dataclass(frozen=True)
class Entries:
    """What is put in order: a whole pipeline, or one source of a blend."""

    selection: Selection
    packs: Packs | None
    run: int | None  # None: from the size of the data
    stored: Stored

    @property
    def count(self) -> int:
        return (self.packs or self.selection).count

    @property
    def mean_samples(self) -> float:
        return self.packs.mean_samples if self.packs else 1

    @property
    def sample_bytes(self) -> float:
        return max(self.selection.nbytes / max(self.selection.distinct, 1), 1)

    @property
    def mean_bytes(self) -> float:
        return self.sample_bytes * self.mean_samples


class Batches(NamedTuple):
    """What the entries are dealt into, and whose part of that is wanted."""

    sizes: tuple[int, ...]  # the global batch size of each bucket
    rank: int
    world: int
    buckets: tuple[Bucket, ...] | None
    drop_last: bool
    is_batched: bool  # if not, each rank takes one sample a step


class Holding(NamedTuple):
    """How many samples wait in memory for their later entries."""

    samples: float  # for each lane
    run: float  # of those, how many are stored together


class Plan(ABC):
    """Which entries each step has. Every rank computes that alone, from a position."""

    start: Position
    samples_an_entry: float  # on average
    no_length = ""  # why `steps_left` is None, if it is

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        # Why a default run will not do, by source of a blend. A state may yet bring its own run,
        # so these wait for the first pass.
        self.refusals: dict[str, str] = {}

    @abstractmethod
    def resumed(self, saved: Position) -> Position:
        """Where this plan goes on from a saved position. StateError if it cannot."""

    @abstractmethod
    def steps_left(self, position: Position) -> int | None:
        """Of the position's epoch."""

    def padding_steps(self) -> int:
        """The steps of an epoch in which this rank has only padding."""
        return 0

    @abstractmethod
    def windows(self, position: Position, rows: int, steps: int | None) -> Iterator[Steps]:
        """So many steps, or the rest of the epoch, about `rows` rows at a time."""

    @abstractmethod
    def step_at(self, position: Position, step: int) -> Steps:
        """One step, counted from the position."""

    def buckets_of(self, steps: Steps) -> np.ndarray:
        """Of each row."""
        return np.repeat(steps.buckets, steps.sizes)

    @abstractmethod
    def seeds(
        self, position: Position, entries: np.ndarray, epochs: np.ndarray | int, salt: int
    ) -> np.ndarray:
        """Each entry's random numbers follow from these."""

    @abstractmethod
    def substitute(self, position: Position, bad: np.ndarray, attempt: int) -> tuple[int, int]:
        """An entry to stand in for the one row `bad`, and its bucket."""

    def peers(self, bad: np.ndarray) -> np.ndarray:
        """With buckets: the entries that could share a batch with the one row `bad`."""
        assert self._batches.buckets is not None
        bucket = self._batches.buckets[bad["bucket"][0]]
        return bucket.entries(np.arange(bucket.count))

    @abstractmethod
    def spot_check(self, places: range) -> tuple[np.ndarray, np.ndarray]:
        """Entries from all over the data, and their buckets. They follow from `places` alone."""

    @abstractmethod
    def lanes(self, position: Position) -> int:
        """From how many places this rank reads at a time."""

    def shared_spread(self, position: Position) -> int:
        """How many turns apart a lane that buckets share may take neighbours. 0 without any."""
        return 0

    def holding(self, position: Position) -> Holding | None:
        """None unless the order counts on samples being held."""
        return None

    @abstractmethod
    def entry_bytes(self, position: Position) -> float:
        """About what is stored for an entry of the longest runs."""

    @abstractmethod
    def explain(self, position: Position) -> list[tuple[str, str]]: ...

    def check_runs(self) -> None:
        for source, refusal in self.refusals.items():
            raise UsageError(f"In source {source!r} of the blend: {refusal}" if source else refusal)

    def _varied_run(self, run: int, entries: Entries, source: str = "", lanes: int = 0) -> int:
        """`run`, or a shorter one if many batches would keep their classes or lack a part."""
        lanes = lanes or max(sum(self._batches.sizes), 1)
        steps = entries.count // lanes
        held = min(run, steps)  # no run is longer than a lane
        # A blend's source or a bucket has only some of the rows, so it lasts more steps.
        all_come_soon = steps <= runs.MANY_STEPS and not source and len(self._batches.sizes) == 1
        if not self._batches.is_batched or held <= runs.FEW_STEPS or all_come_soon:
            return run
        limits = [runs.part_limit(entries.selection, lanes)]
        if entries.packs is None:
            limits.append(entries.stored.class_limit(held, lanes))
        limit = min(filter(None, limits), default=None)
        if limit is None or limit.run >= held:
            return run
        if refusal := runs.refusal(limit, held, entries.selection):
            self.refusals[source] = refusal
        return limit.run
