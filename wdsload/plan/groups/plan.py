"""The plan of an epoch that is made of groups."""

import functools
from collections.abc import Iterator

import numpy as np

from wdsload.errors import StateError, UsageError
from wdsload.plan import runs
from wdsload.plan.epochs import EpochPlan
from wdsload.plan.groups.apart import ApartDeal, value_by_value
from wdsload.plan.groups.members import AnyGroups, Groups, Members, SharingGroups, ValueGroups
from wdsload.plan.hashing import derive
from wdsload.plan.order import Order, StoredOrder
from wdsload.plan.plan import TRIES_IN_A_BUCKET, Batches, Entries
from wdsload.plan.position import WAY_OUT, Position
from wdsload.plan.schedule import Bucket, Dealer, Schedule, Steps, Stretch


class GroupPlan(EpochPlan):
    """A `Schedule` deals whole groups, and each then gives its rows.

    An epoch's groups do not depend on the batch size, so the rest can be dealt again at another.
    A row's bucket is its value, within which a substitute is looked for first.
    """

    def __init__(
        self, entries: Entries, groups: Groups, seed: int | None, batches: Batches
    ) -> None:
        self._groups = groups
        # Where a value has several groups, they are kept apart. That leaves no runs.
        self._first_groups: np.ndarray | None = None
        if isinstance(groups, ValueGroups) and groups.count > groups.values:
            self._first_groups = groups.first_groups
        self._steps_a_group = 1 if batches.is_batched else groups.rows
        self._drawn = functools.lru_cache(1)(groups.drawn)
        super().__init__(entries, seed, batches)

    def _fingerprint(self) -> str:
        return f"{derive(self._entries.selection.identity, self._groups.identity()):016x}"

    def _first_position(self, seed: int | None, is_sticky: bool) -> Position:
        entries, groups, fingerprint = self._entries, self._groups, self._fingerprint()
        if self._first_groups is not None and (entries.run or 1) > 1:
            raise UsageError(
                f"shuffle(run={entries.run}) keeps stored neighbours together, but together(by=) "
                "draws a value's samples from wherever they are stored. Leave run out."
            )
        if seed is None or entries.run is not None or self._first_groups is not None:
            return Position(fingerprint, seed, 1 if seed is None else entries.run or 1)
        run = runs.run_of_samples(entries.selection, entries.stored.nbytes)
        lanes = self._size(self._batches.sizes[0])
        if isinstance(groups, AnyGroups):
            lanes *= groups.size
        elif run > 1:  # it counts groups
            run = max(min(run, run * groups.count // entries.selection.distinct), 1)
        run = self._varied_run(run, entries, lanes=lanes)
        return Position(fingerprint, seed, run, is_permuted=run > 1)

    def resumed(self, saved: Position) -> Position:
        saved.check_belongs_to(self.start, self._batches.sizes)
        if any(sizes[0] % self._groups.rows for sizes, _ in saved.history):
            raise StateError(f"This state's history does not fit the groups. {WAY_OUT}")
        return super().resumed(saved)

    def _size(self, rows: int) -> int:
        """The groups of a global batch."""
        return max(rows // self._groups.rows, 1)

    def _new_schedule(self, position: Position) -> Schedule:
        groups, run = self._groups, position.run
        orders: list[Order] = []
        dealer: Dealer | None = None
        if isinstance(groups, AnyGroups):  # they are shuffled already, and hold a run at each place
            orders, run = [StoredOrder(groups.count)], max(run // groups.size, 1)
        elif self._first_groups is not None and position.seed is not None:
            key = derive("values", position.seed, position.epoch)
            orders = [value_by_value(self._first_groups, key)]
            dealer = functools.partial(ApartDeal, self._first_groups)
        return Schedule(
            [Bucket(groups.count)],
            [self._size(self._batches.sizes[0])],
            seed=position.seed,
            run=run,
            is_permuted=position.is_permuted,
            orders=orders,
            dealer=dealer,
            epoch=position.epoch,
            drop_last=self._batches.drop_last,
            history=[Stretch((self._size(own[0]),), steps) for own, steps in position.history],
        )

    def steps_left(self, position: Position) -> int:
        return super().steps_left(position) * self._steps_a_group

    def windows(self, position: Position, rows: int, steps: int | None) -> Iterator[Steps]:
        return super().windows(position, -(-rows // self._groups.size), steps)

    def step_at(self, position: Position, step: int) -> Steps:
        group, row = divmod(step, self._steps_a_group)
        steps = super().step_at(position, group)
        if self._steps_a_group == 1:
            return steps
        return Steps(steps.entries[[row]], steps.valid[[row]], [1], [0])

    def _rows(self, position: Position, steps: Steps) -> Steps:
        size = self._groups.size
        entries, is_filler = self._members(position)(steps.entries)
        sizes = [count * size for count in steps.sizes]
        if self._steps_a_group > 1:
            sizes = [1] * entries.size
        valid = steps.valid[:, None] & ~is_filler
        continues = (np.arange(entries.size) % size > 0) & self._groups.is_merged
        return Steps(
            entries.ravel(), valid.ravel(), sizes, [0] * len(sizes), steps.epochs, continues
        )

    def _members(self, position: Position) -> Members:
        key = None if position.seed is None else derive("groups", position.seed, position.epoch)
        return self._drawn(key, position.run)

    def buckets_of(self, steps: Steps) -> np.ndarray:
        if isinstance(self._groups, SharingGroups):
            return self._groups.value_of(steps.entries)
        return super().buckets_of(steps)

    def substitute(self, position: Position, bad: np.ndarray, attempt: int) -> tuple[int, int]:
        if not isinstance(groups := self._groups, SharingGroups):
            return super().substitute(position, bad, attempt)
        key = derive("substitute", position.seed, position.epoch + int(bad["epoch"][0]))
        entry, value, peers = int(bad["entry"][0]), int(bad["bucket"][0]), self.peers(bad)
        if attempt <= min(len(peers) - 1, TRIES_IN_A_BUCKET):
            ahead = 1 + (derive(key, entry) + attempt) % (len(peers) - 1)
            return int(peers[(peers.searchsorted(entry) + ahead) % len(peers)]), value
        # All that have this value are bad. Their rows take one sample, so they still agree.
        entry = derive(key, value, attempt) % groups.entries
        return entry, int(groups.value_of(np.array(entry)))

    def peers(self, bad: np.ndarray) -> np.ndarray:
        assert isinstance(self._groups, SharingGroups)
        return self._groups.having(int(bad["bucket"][0]))

    def lanes(self, position: Position) -> int:
        return super().lanes(position) * self._groups.size

    def explain(self, position: Position) -> list[tuple[str, str]]:
        groups = self._groups
        text = f"{groups.count:,} of {groups.size}"
        text += f", over {groups.values:,} values" if isinstance(groups, SharingGroups) else ""
        return [*super().explain(position), ("groups", text)]
