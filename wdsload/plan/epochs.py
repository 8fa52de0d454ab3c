"""The plan that gives every entry once an epoch."""

import functools
import itertools
import logging
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from wdsload.plan import runs
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.order import FULL_SHUFFLE_BYTES
from wdsload.plan.packs import default_run
from wdsload.plan.permutation import Permutation
from wdsload.plan.plan import TRIES_IN_A_BUCKET, Batches, Entries, Holding, Plan
from wdsload.plan.position import Position
from wdsload.plan.schedule import Bucket, Schedule, Steps, earlier_and_present, rows_by_epoch
from wdsload.plan.selection import digest
from wdsload.plan.shared_lanes import sharing_buckets
from wdsload.plan.shares import check_can_stick, fixed_orders, sticky_run
from wdsload.plan.windows import SAMPLES_A_RUN, Windows, windows_a_sample


class EpochPlan(Plan):
    """Each epoch has a `Schedule` of its own. A `seed` of None keeps stored order."""

    def __init__(
        self, entries: Entries, seed: int | None, batches: Batches, is_sticky: bool = False
    ) -> None:
        super().__init__(batches)
        self._entries, self.samples_an_entry = entries, entries.mean_samples
        buckets = batches.buckets
        self._sample_buckets = (Bucket(entries.selection.count),) if buckets is None else buckets
        self._buckets = (Bucket(entries.count),) if entries.packs else self._sample_buckets
        self._newest: tuple[Hashable, Schedule] | None = None
        self._lengths: dict[Hashable, int] = {}
        self._fixed = functools.lru_cache(1)(
            functools.partial(fixed_orders, entries, self._buckets)
        )
        if is_sticky:
            check_can_stick(entries, buckets is not None)
        self.start = self._first_position(seed, is_sticky)

    def _fingerprint(self) -> str:
        identity, batches = self._entries.selection.identity, self._batches
        if batches.buckets is not None:
            members = (digest(each.entries(np.arange(each.count))) for each in batches.buckets)
            identity = derive(identity, batches.drop_last, *members)
        if self._entries.packs is not None:
            identity = derive(identity, self._entries.packs.identity())
        return f"{identity:016x}"

    def _first_position(self, seed: int | None, is_sticky: bool) -> Position:
        entries, fingerprint = self._entries, self._fingerprint()
        if seed is None:
            return Position(fingerprint, None, 1)
        if entries.run is not None:
            return Position(fingerprint, seed, entries.run, is_sticky=is_sticky)
        samples = runs.run_of_samples(entries.selection, entries.stored.nbytes)
        run, is_permuted = default_run(samples, entries.packs)
        if not is_sticky and (windows := self._mixable_windows(run)):
            # A shorter run has no more than two samples, whose windows would pass for a class.
            run = self._varied_run(run, entries) if run > 2 * windows else run
            return Position(fingerprint, seed, run).in_order("windows")
        run = self._varied_run(run, entries)
        if is_sticky:
            run = sticky_run(entries, run, max(self._batches.sizes, default=1))
        start = Position(fingerprint, seed, run, is_permuted=is_permuted, is_sticky=is_sticky)
        return replace(start, is_shared=is_permuted and not is_sticky and bool(self._sharing(run)))

    def _mixable_windows(self, run: int) -> float:
        """About how many each sample has, or 0 if the usual order serves them."""
        entries = self._entries
        if entries.packs or entries.stored.nbytes <= FULL_SHUFFLE_BYTES:
            return 0
        windows = windows_a_sample(entries.selection)
        return 0 if windows and run >= SAMPLES_A_RUN * windows and self._sharing(run) else windows

    @functools.cached_property
    def _windows(self) -> Windows:
        return Windows(self._entries.selection, self._buckets)

    def _sharing(self, run: int) -> list[int]:
        members = [bucket.members for bucket in self._buckets]
        return sharing_buckets([each for each in members if each is not None], run)

    def resumed(self, saved: Position) -> Position:
        """The saved order is adopted."""
        saved.check_belongs_to(self.start, self._batches.sizes)
        if not saved.finished and not self.schedule(saved).is_possible:
            raise saved.past_the_end()
        if saved.step or saved.run != self.start.run:  # else it may be this loader's own
            self.refusals.clear()
        if self.start.is_sticky and not saved.is_sticky:
            logging.getLogger("wdsload").warning(
                "This state was saved without sticky=True, and its order holds in later epochs "
                "too, so a node's cache still needs room for all the data. To make the run "
                "sticky, stop at the end of an epoch, then leave the state out and call "
                "set_epoch with the next one. loader.step then counts from 0."
            )
        return saved

    def _dealing(self, position: Position) -> tuple[Hashable, int]:
        """What decides the position's schedule, and how many of its steps are taken."""
        earlier, steps = earlier_and_present(position.history, self._batches.sizes)
        return (position.seed, position.run, position.order, position.epoch, earlier), steps

    def schedule(self, position: Position) -> Schedule:
        dealing, steps = self._dealing(position)
        if (newest := self._newest) is None or newest[0] != dealing:
            newest = self._newest = dealing, self._new_schedule(position)
        return newest[1].starting_at(steps)

    def _new_schedule(self, position: Position) -> Schedule:
        key, is_by_sample = derive("windows", position.seed, position.epoch), position.is_by_sample
        return Schedule(
            self._buckets,
            self._batches.sizes,
            seed=position.seed,
            run=position.run,
            is_permuted=position.is_permuted,
            sharing=self._sharing(position.run) if position.is_shared else (),
            fixed=self._fixed(position.seed or 0, position.run) if position.is_sticky else (),
            orders=self._windows.orders(position.run, key) if is_by_sample else (),
            dealer=self._windows.deal if is_by_sample else None,
            epoch=position.epoch,
            drop_last=self._batches.drop_last,
            history=position.history,
        )

    def steps_left(self, position: Position) -> int:
        """Remembered, or each `batch_at` in a later epoch would drop that epoch's schedule."""
        dealing, steps = self._dealing(position)
        if dealing not in self._lengths:
            self._lengths[dealing] = len(self.schedule(position).starting_at(0))
        return max(self._lengths[dealing] - steps, 0)

    def padding_steps(self) -> int:
        return self.schedule(self.start).padding_steps(self._batches.rank, self._batches.world)

    def windows(self, position: Position, rows: int, steps: int | None) -> Iterator[Steps]:
        for later in itertools.count():
            schedule = self.schedule(position)
            for window in schedule.windows(self._batches.rank, self._batches.world, rows, steps):
                yield self._rows(position, window._replace(epochs=later))
            if steps is None or (steps := steps - len(schedule)) <= 0:
                return
            position = position.at_start(position.epoch + 1)

    def step_at(self, position: Position, step: int) -> Steps:
        rank, world = self._batches.rank, self._batches.world
        return self._rows(position, self.schedule(position).steps(step, step + 1, rank, world))

    def _rows(self, position: Position, steps: Steps) -> Steps:
        """With a row for each sample that is read."""
        packs = self._entries.packs
        return steps if packs is None else steps.unpacked(*packs.parts(steps.entries))

    def seeds(
        self, position: Position, entries: np.ndarray, epochs: np.ndarray | int, salt: int
    ) -> np.ndarray:
        seeds = np.empty(len(entries), np.uint64)
        for later, rows in rows_by_epoch(epochs):
            key = derive("samples", position.seed or 0, position.epoch + later)
            seeds[rows] = scramble(entries[rows], key ^ salt)
        return seeds

    def substitute(self, position: Position, bad: np.ndarray, attempt: int) -> tuple[int, int]:
        buckets, number = self._sample_buckets, int(bad["bucket"][0])
        # A sticky row keeps its substitutes too, so that they stay in its node's cache.
        epoch = 0 if position.is_sticky else position.epoch + int(bad["epoch"][0])
        key = derive(derive("samples", position.seed or 0, epoch), "substitute", attempt)
        draw = int(scramble(bad["entry"], key)[0])
        if attempt > TRIES_IN_A_BUCKET and len(buckets) > 1:
            # The whole bucket is bad. Its rows all take one sample, so their sizes agree.
            draw = int(scramble(bad["bucket"], key)[0])
            number = (draw >> 32) % len(buckets)
        return buckets[number].drawn(draw), number

    def spot_check(self, places: range) -> tuple[np.ndarray, np.ndarray]:
        buckets, count = self._sample_buckets, self._entries.selection.count
        drawn = Permutation(count, derive("spot check")).at(np.array(places))
        starts = np.cumsum([0, *(bucket.count for bucket in buckets)])
        owners = starts.searchsorted(drawn, "right") - 1
        pairs = zip(owners, (drawn - starts[owners])[:, None], strict=True)
        return np.concatenate([buckets[at].entries(own) for at, own in pairs]), owners

    def lanes(self, position: Position) -> int:
        return 1 if position.seed is None else self.schedule(position).lanes // self._batches.world

    def shared_spread(self, position: Position) -> int:
        shared = self.schedule(position).shared
        return shared.spread if shared else 0

    def holding(self, position: Position) -> Holding | None:
        if not position.is_by_sample:
            return None
        windows, lanes = self._windows, self.schedule(position).lanes
        return Holding(windows.mixed(lanes), max(position.run / windows.mean, 1))

    def entry_bytes(self, position: Position) -> float:
        return self._entries.mean_bytes

    def explain(self, position: Position) -> list[tuple[str, str]]:
        if position.seed is None:
            return [("order", "stored order")]
        if position.is_by_sample:
            mixed = self._windows.mixed(self.schedule(position).lanes)
            order = f"each row mixes the variants of {mixed} sample(s) at a time"
            return [("order", f"{order}, seed {position.seed}")]
        order = runs.describe(position.run, position.is_permuted)
        order += " and shared by the buckets" if position.is_shared else ""
        order += ", within each row's own share" if position.is_sticky else ""
        return [("order", f"{order}, seed {position.seed}")]
