"""The feed for indexed shards: which entries each step has, and how they are best read."""

import itertools
import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from wdsload.dataset.dataset import Dataset
from wdsload.errors import UsageError
from wdsload.plan import runs
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.order import FULL_SHUFFLE_BYTES
from wdsload.plan.packs import Packs, default_run
from wdsload.plan.permutation import Permutation
from wdsload.plan.schedule import Schedule, Steps, earlier_and_present
from wdsload.plan.selection import Selection, digest
from wdsload.plan.shared_lanes import sharing_buckets
from wdsload.plan.state import Position
from wdsload.read.class_order import limit_of_classes
from wdsload.read.feed import Explanation, Feed, RankShare, Supply
from wdsload.read.joined_fields import Attacher, source_branches
from wdsload.read.local import KeptFiles
from wdsload.read.lookup import IndexedSupply, rows_by_value
from wdsload.read.remote import CONNECTIONS, KeptPieces
from wdsload.spec.definition import Definition
from wdsload.spec.stages import slots_of


class IndexedFeed(Feed):
    """The plan says which entries each step has, and the indexes say where their bytes lie."""

    tries_in_a_bucket = 16  # for a substitute

    def __init__(self, definition: Definition, share: RankShare) -> None:
        super().__init__(definition, share)
        self.datasets = [branch.indexed() for branch in definition.branches]
        self.fields = tuple(branch.fields for branch in definition.branches)
        self.slots = [slots_of(b.stages, b.fields) for b in definition.branches]
        self.sources = source_branches(definition.branches)
        self.is_joined = len(self.sources) > len(definition.branches)
        self.is_local = all(source.indexed().is_local for source in self.sources)
        self.attacher = Attacher(definition.branches)
        self.start = self._first_position()
        self._newest: tuple[Hashable, Schedule] | None = None
        self._lengths: dict[Hashable, int] = {}
        self._has_warned = False
        self.clear()

    def _first_position(self) -> Position:
        definition, shuffle = self.definition, self.definition.shuffle
        identity = definition.selection.identity
        if definition.buckets is not None:
            members = (digest(each.entries(np.arange(each.count))) for each in definition.buckets)
            identity = derive(identity, definition.drop_last, *members)
        if definition.packs is not None:
            identity = derive(identity, definition.packs.identity())
        if shuffle is None:
            return Position(f"{identity:016x}", None, 1)
        stored_bytes = sum(each.nbytes for each in self.datasets)
        samples = runs.run_of_samples(definition.selection, stored_bytes)
        run, is_permuted = default_run(samples, definition.packs)
        if shuffle.run is not None:
            run, is_permuted = shuffle.run, False
        else:
            run = self._varied_run(run, definition.selection, definition.packs, self.datasets)
        start = Position(f"{identity:016x}", shuffle.seed, run, is_permuted=is_permuted)
        return replace(start, is_shared=is_permuted and bool(self._sharing(run)))

    def _varied_run(
        self,
        run: int,
        selection: Selection,
        packs: Packs | None,
        datasets: Sequence[Dataset],
        source: str = "",
    ) -> int:
        """`run`, or a shorter one if many batches would keep their classes or lack a part."""
        lanes = max(sum(self.share.sizes), 1)
        held = min(run, (packs or selection).count // lanes)  # no run is longer than a lane
        if self.definition.batching is None or not runs.may_be_too_long(held):
            return run
        limits = [runs.part_limit(selection, lanes)]
        if packs is None:
            limits.append(limit_of_classes(selection, datasets, held, lanes))
        limit = min(filter(None, limits), default=None)
        if limit is None or limit.run >= held:
            return run
        if refusal := runs.refusal(limit, held, selection):
            self.refusals[source] = refusal
        return limit.run

    def restored(self, position: Position, state: object) -> Position:
        saved = super().restored(position, state)
        if saved.step or saved.run != self.start.run:  # else it may be this loader's own
            self.refusals.clear()
        return saved

    def _check_runs(self) -> None:
        for source, refusal in self.refusals.items():
            raise UsageError(f"In source {source!r} of the blend: {refusal}" if source else refusal)

    def _sharing(self, run: int) -> list[int]:
        members = [group.members for group in self.definition.groups]
        return sharing_buckets([each for each in members if each is not None], run)

    @property
    def samples_an_entry(self) -> float:
        return self.definition.packs.mean_samples if self.definition.packs else 1

    def entry_bytes(self, position: Position) -> float:
        selection = self.definition.selection
        return max(selection.nbytes / max(selection.distinct, 1), 1) * self.samples_an_entry

    def clear(self) -> None:
        self.kept_files: KeptFiles = {}
        self.kept_pieces: KeptPieces = {}

    def _dealing(self, position: Position) -> tuple[Hashable, int]:
        """What decides the position's schedule, and how many of its steps are taken."""
        earlier, steps = earlier_and_present(position.history, self.share.sizes)
        return (position.seed, position.run, position.order, position.epoch, earlier), steps

    def schedule(self, position: Position) -> Schedule:
        dealing, steps = self._dealing(position)
        if (newest := self._newest) is None or newest[0] != dealing:
            schedule = Schedule(
                self.definition.groups,
                self.share.sizes,
                seed=position.seed,
                run=position.run,
                is_permuted=position.is_permuted,
                sharing=self._sharing(position.run) if position.is_shared else (),
                epoch=position.epoch,
                drop_last=self.definition.drop_last,
                history=position.history,
            )
            newest = self._newest = dealing, schedule
        return newest[1].starting_at(steps)

    def steps_left(self, position: Position) -> int | None:
        """Remembered, or each `batch_at` in a later epoch would drop that epoch's schedule."""
        dealing, steps = self._dealing(position)
        if dealing not in self._lengths:
            self._lengths[dealing] = len(self.schedule(position).starting_at(0))
        return max(self._lengths[dealing] - steps, 0)

    def padding_steps(self) -> int:
        return self.schedule(self.start).padding_steps(self.share.rank, self.share.world)

    def _is_possible(self, position: Position, length: int | None) -> bool:
        return self.schedule(position).is_possible

    def supply(self, position: Position) -> Supply:
        self._check_runs()
        return IndexedSupply(self, position)

    def onward(self, position: Position, steps: int) -> Supply:
        self._check_runs()
        return IndexedSupply(self, position, steps)

    def pick(self, position: Position, steps: Sequence[int], salt: int = 0) -> Supply:
        return IndexedSupply(self, position, picked=steps, salt=salt)

    def planned(self, position: Position, rows: int, steps: int | None) -> Iterator[Steps]:
        """So many steps, or the rest of the epoch, about `rows` rows at a time."""
        for later in itertools.count():
            schedule = self.schedule(position)
            for window in schedule.windows(self.share.rank, self.share.world, rows, steps):
                yield self._unpacked(window._replace(epochs=later))
            if steps is None or (steps := steps - len(schedule)) <= 0:
                return
            position = position.at_start(position.epoch + 1)

    def planned_at(self, position: Position, step: int) -> Steps:
        _, rank, world = self.share[:3]
        return self._unpacked(self.schedule(position).steps(step, step + 1, rank, world))

    def _unpacked(self, steps: Steps) -> Steps:
        packs = self.definition.packs
        return steps if packs is None else steps.unpacked(*packs.samples(steps.entries))

    def seeds(
        self, position: Position, entries: np.ndarray, epochs: np.ndarray | int, salt: int
    ) -> np.ndarray:
        seeds = np.empty(len(entries), np.uint64)
        for later, rows in rows_by_value(epochs):
            key = derive("samples", position.seed or 0, position.epoch + later)
            seeds[rows] = scramble(entries[rows], key ^ salt)
        return seeds

    def substitute(self, position: Position, bad: np.ndarray, attempt: int) -> tuple[int, int]:
        """An entry of the same group as the row `bad`, and that group."""
        groups, group = self.definition.sample_groups, int(bad["group"][0])
        key = derive("samples", position.seed or 0, position.epoch + int(bad["epoch"][0]))
        key = derive(key, "substitute", attempt)
        draw = int(scramble(bad["entry"], key)[0])
        if attempt > self.tries_in_a_bucket and len(groups) > 1:
            # The whole bucket is bad. Its rows all take one sample, so their sizes agree.
            draw = int(scramble(bad["group"], key)[0])
            group = (draw >> 32) % len(groups)
        return int(groups[group].entries(np.array([draw % groups[group].count]))[0]), group

    def drawn(self, places: range) -> tuple[np.ndarray, np.ndarray]:
        """Entries for a spot check, and their groups. They follow from `places` alone."""
        groups, count = self.definition.sample_groups, self.definition.selection.count
        drawn = Permutation(count, derive("spot check")).at(np.array(places))
        starts = np.cumsum([0, *(group.count for group in groups)])
        owners = starts.searchsorted(drawn, "right") - 1
        pairs = zip(owners, (drawn - starts[owners])[:, None], strict=True)
        return np.concatenate([groups[at].entries(own) for at, own in pairs]), owners

    def lanes(self, position: Position) -> int:
        """From how many places this rank reads at a time."""
        return 1 if position.seed is None else self.schedule(position).lanes // self.share.world

    def keeps_all(self, position: Position) -> bool:
        """A full shuffle of small data would otherwise cost a request or a system call a sample."""
        nbytes = sum(dataset.nbytes for dataset in self.datasets)
        is_full_shuffle = position.seed is not None and position.run == 1
        fits = nbytes <= min(FULL_SHUFFLE_BYTES, self.share.lookahead)
        is_held = bool(self.kept_files or self.kept_pieces)
        fits = fits and not self.is_joined
        return is_full_shuffle and fits and (not position.history or is_held)

    def warn_of_lookahead(self, needed: float, run: int | None = None) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("wdsload").warning(
                "This shuffle keeps fetched samples until their turn comes, for which lookahead is "
                "too small, so it takes many more requests. Pass load(lookahead='%dMiB')%s.",
                needed // 2**20 + 1,
                f", or shuffle(run={run}), which takes neighbours in their stored order"
                if run
                else "",
            )

    def _order(self, position: Position) -> Explanation:
        if position.seed is None:
            return [("order", "stored order")]
        order = describe_runs(position.run, position.is_permuted)
        order += " and shared by the buckets" if position.is_shared else ""
        return [("order", f"{order}, seed {position.seed}")]

    def explain(self, position: Position) -> Explanation:
        ahead = self.share.lookahead / 2**20
        reading = f"long ranges on {CONNECTIONS} connections or more, up to {ahead:,.0f} MiB ahead"
        if self.is_local:
            reading = "local files"
        elif self.keeps_all(position):
            reading = "fetched whole and kept in memory, since the data is small"
        return [*self._order(position), ("read", f"{reading}; every field's checksum is verified")]


def describe_runs(run: int, is_permuted: bool) -> str:
    order = "a full shuffle" if run == 1 else f"runs of {run:,} neighbours"
    return f"{order}, each permuted" if is_permuted else order
