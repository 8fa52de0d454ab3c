"""One rank's steps of an epoch, over one bucket of entries or several."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from wdsload.plan.hashing import derive, scramble, uniform
from wdsload.plan.lanes import permuted_grain
from wdsload.plan.order import Deal, Order, PermutedDeal, ShuffledRuns, StoredOrder
from wdsload.plan.shared_lanes import Remainder, SharedLanes
from wdsload.plan.sticky_lanes import StickyDeal

Dealer = Callable[[Order, int, int, int], Deal]  # of an order, a size, all the lanes and a key


@dataclass(frozen=True)
class Bucket:
    """Entries that may share a batch. `members` is None when they are all the entries."""

    count: int
    name: Hashable = None
    members: np.ndarray | None = None

    def entries(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.members is None else self.members.take(positions)

    def drawn(self, draw: int) -> int:
        """The entry that a random number picks."""
        return int(self.entries(np.array([draw % self.count]))[0])


class Stretch(NamedTuple):
    """Steps that were taken at one global batch size per bucket."""

    sizes: tuple[int, ...]
    steps: int


def earlier_and_present(
    history: Sequence[Stretch], sizes: Sequence[int]
) -> tuple[Sequence[Stretch], int]:
    """The stretches before the last change of sizes, and the steps since.

    Those are stepped over, not dealt anew, so that buckets take their turns as they would have
    without the interruption.
    """
    if history and history[-1].sizes == tuple(sizes):
        return history[:-1], history[-1].steps
    return history, 0


class Steps(NamedTuple):
    """Consecutive steps of one rank, their rows joined."""

    entries: np.ndarray
    valid: np.ndarray
    sizes: list[int]  # rows, per step
    buckets: list[int]  # per step
    epochs: np.ndarray | int = 0  # of each row, counted from the first that a pass has
    continues: np.ndarray | bool = False  # of each row: whether it is in the pack of the row before
    parts: np.ndarray | None = None  # of each row in a pack: its `Packs.parts`

    def unpacked(
        self, counts: np.ndarray, samples: np.ndarray, parts: np.ndarray | None = None
    ) -> "Steps":
        """With a row for each sample of each pack. `counts` says how many the packs have."""
        continues = np.ones(len(samples), bool)
        continues[counts.cumsum() - counts] = False
        sizes = np.add.reduceat(counts, np.cumsum([0, *self.sizes[:-1]])).tolist()
        epochs = self.epochs if isinstance(self.epochs, int) else self.epochs.repeat(counts)
        valid = self.valid.repeat(counts)
        return Steps(samples, valid, sizes, self.buckets, epochs, continues, parts)

    @staticmethod
    def joined(parts: Sequence["Steps"]) -> "Steps":
        is_packed = any(part.parts is not None for part in parts)
        packed = (np.zeros((len(p.entries), 3), int) if p.parts is None else p.parts for p in parts)
        return Steps(
            np.concatenate([part.entries for part in parts]),
            np.concatenate([part.valid for part in parts]),
            [size for part in parts for size in part.sizes],
            [bucket for part in parts for bucket in part.buckets],
            np.concatenate([np.broadcast_to(part.epochs, len(part.entries)) for part in parts]),
            np.concatenate([np.broadcast_to(part.continues, len(part.entries)) for part in parts]),
            np.concatenate([*packed]) if is_packed else None,
        )


class Schedule:
    """The steps of an epoch that are left after `history`. A `seed` of None keeps stored order.

    In a permuted order, the buckets whose numbers are in `sharing` walk the same lanes.
    A sticky one has `fixed`: each bucket's order in all epochs. Windows and groups bring their
    own `orders` for this epoch, and may bring a `dealer`.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        sizes: Sequence[int],
        *,
        seed: int | None = None,
        run: int = 1,
        is_permuted: bool = False,
        sharing: Sequence[int] = (),
        fixed: Sequence[Order] = (),
        orders: Sequence[Order] = (),
        dealer: Dealer | None = None,
        epoch: int = 0,
        drop_last: bool = False,
        history: Sequence[Stretch] = (),
    ) -> None:
        self._buckets, self._drop_last, self._fixed = buckets, drop_last, fixed
        self._key = None if seed is None else derive("order", seed, epoch)
        self._run, self._is_permuted = run, is_permuted and seed is not None
        self._runs, self._dealer = [run] * len(buckets), dealer
        self._sharing = set(sharing if self._is_permuted else ())
        begun = history[0].sizes if history else sizes
        if self._is_permuted:
            lengths = (bucket.count // size for bucket, size in zip(buckets, begun, strict=True))
            lanes = self._lanes(begun)
            self._runs = [permuted_grain(run, length, lanes).run for length in lengths]
        if self._sharing:
            width = max(begun[number] for number in self._sharing)
            length = sum(buckets[number].count for number in self._sharing) // width
            self._shared_runs = ShuffledRuns(
                sum(bucket.count for bucket in buckets),
                permuted_grain(run, length, width).run,
                derive(self._key, "shared"),
            )
        orders = (
            fixed
            or orders
            or [
                StoredOrder(bucket.count)
                if self._key is None or number in self._sharing
                else ShuffledRuns(bucket.count, self._runs[number], derive(self._key, number))
                for number, bucket in enumerate(buckets)
            ]
        )
        history, self._first = earlier_and_present(history, sizes)
        self._is_past_possible = True
        for stretch in history:
            self._deal(orders, stretch.sizes)
            self._is_past_possible &= self._has_steps(stretch.steps)
            taken = self._taken(stretch.steps)
            orders = [deal.after(steps) for deal, steps in zip(self._deals, taken, strict=True)]
        self._deal(orders, sizes)

    def starting_at(self, steps: int) -> Self:
        """The same, after so many steps at the present sizes."""
        moved = copy.copy(self)
        moved._first = steps
        return moved

    @property
    def is_possible(self) -> bool:
        """Whether the epoch has as many steps as the history says."""
        return self._is_past_possible and self._has_steps(self._first)

    def _has_steps(self, steps: int) -> bool:
        return steps <= sum(deal.step_count(False) for deal in self._deals)

    def __len__(self) -> int:
        return max(sum(self._step_counts) - self._first, 0)

    def padding_steps(self, rank: int, world: int) -> int:
        """The short batches in which a rank has no valid row."""
        short = (deal for deal in self._deals if deal.step_count(self._drop_last) > deal.full_steps)
        return sum(not deal.short_slots(rank, world)[1].any() for deal in short)

    def windows(self, rank: int, world: int, rows: int, most: int | None = None) -> Iterator[Steps]:
        """All the steps, or the first `most`, about `rows` rows at a time."""
        largest = max((deal.size // world for deal in self._deals), default=1)
        count = len(self) if most is None else min(len(self), most)
        for first, stop in window_bounds(count, max(rows // largest, 1)):
            yield self.steps(first, stop, rank, world)

    def steps(self, first: int, stop: int, rank: int, world: int) -> Steps:
        first, stop = first + self._first, stop + self._first
        if len(self._deals) == 1:
            return self._bucket_steps(0, first, stop, rank, world)
        turns = self._turns().buckets[first:stop].tolist()
        bounds = zip(self._taken(first), self._taken(stop), strict=True)
        pending = {
            bucket: _each_step(self._bucket_steps(bucket, begun, ended, rank, world))
            for bucket, (begun, ended) in enumerate(bounds)
            if begun < ended
        }
        entries, valid = zip(*(next(pending[bucket]) for bucket in turns), strict=True)
        return Steps(np.concatenate(entries), np.concatenate(valid), [*map(len, entries)], turns)

    def _lanes(self, sizes: Sequence[int]) -> int:
        shared = [sizes[number] for number in self._sharing]
        return sum(sizes) - sum(shared) + max(shared, default=0)

    def _deal(self, orders: Sequence[Order], sizes: Sequence[int]) -> None:
        self.lanes = self._lanes(sizes)  # from how many places all ranks read at a time
        self.shared = None
        if self._sharing:
            buckets = {
                n: Remainder(self._buckets[n].entries, orders[n], sizes[n]) for n in self._sharing
            }
            self.shared = SharedLanes(buckets, self._shared_runs, derive(self._key, "times"))
        self._deals: list[Deal] = []
        for number, (order, size, run) in enumerate(zip(orders, sizes, self._runs, strict=True)):
            sweep = permuted_grain(self._run, run, self.lanes).sweep if self._is_permuted else 1
            if self.shared and number in self._sharing:
                self._deals.append(self.shared.deal(number))
            elif self._dealer:
                self._deals.append(self._dealer(order, size, self.lanes, derive(self._key, number)))
            elif self._fixed:
                moving = self._run if orders is self._fixed else None
                self._deals.append(
                    StickyDeal(order, size, sweep, derive(self._key, number), moving)
                )
            elif self._is_permuted:
                self._deals.append(PermutedDeal(order, size, sweep, derive(self._key, "blocks")))
            else:
                self._deals.append(Deal(order, size, lanes=self._key is not None))
        self._step_counts = [deal.step_count(self._drop_last) for deal in self._deals]
        # Not before a step is asked for, since shared lanes take time for each entry.
        turns = functools.partial(_Turns, self._step_counts, self._key, self.shared)
        self._turns = functools.cache(turns)

    def _taken(self, steps: int) -> list[int]:
        """How many of the first `steps` steps belong to each bucket."""
        return [steps] if len(self._deals) == 1 else self._turns().taken(steps)

    def _bucket_steps(self, bucket: int, first: int, stop: int, rank: int, world: int) -> Steps:
        deal = self._deals[bucket]
        full = deal.full_batches(first, min(stop, deal.full_steps), rank, world)
        positions, sizes = full.reshape(-1), [full.shape[1]] * len(full)
        valid = np.ones(len(positions), bool)
        if stop > deal.full_steps:
            last, last_valid = deal.short_batch(rank, world)
            positions, valid = np.append(positions, last), np.append(valid, last_valid)
            sizes.append(len(last))
        return Steps(self._buckets[bucket].entries(positions), valid, sizes, [bucket] * len(sizes))


class _Turns:
    """Whose turn each step is."""

    def __init__(self, counts: list[int], key: int | None, shared: SharedLanes | None) -> None:
        buckets = np.repeat(np.arange(len(counts)), np.array(counts, np.int64))
        if key is not None:
            due = scramble(np.arange(len(buckets)), derive(key, "turns"))
            if shared is not None:  # its buckets must keep pace with each other
                due, starts = uniform(due), np.cumsum([0, *counts])
                for number, dealt in shared.dealt.items():
                    due[starts[number] : starts[number + 1]] = dealt.due[: counts[number]]
            buckets = buckets[due.argsort(kind="stable")]
        self.buckets, self._bases = buckets, np.arange(len(counts)) * (len(buckets) + 1)
        # Ascending, so that one search counts a bucket's turns before any step.
        by_bucket = buckets.argsort(kind="stable")
        self._ranks = self._bases[buckets[by_bucket]] + by_bucket

    def taken(self, steps: int) -> list[int]:
        stops = self._ranks.searchsorted(self._bases + min(steps, len(self.buckets)))
        return (stops - self._ranks.searchsorted(self._bases)).tolist()


def window_bounds(count: int, steps: int) -> Iterator[tuple[int, int]]:
    """Cut `count` steps into windows of `steps`. The first step comes alone, for a quick start."""
    for first in range(1 - steps, count, steps) if count else ():
        yield max(first, 0), min(first + steps, count)


def rows_by_epoch(epochs: np.ndarray | int) -> Iterator[tuple[int, np.ndarray | slice]]:
    if isinstance(epochs, int):
        return iter([(epochs, slice(None))])
    return ((epoch, np.flatnonzero(epochs == epoch)) for epoch in np.unique(epochs).tolist())


def _each_step(steps: Steps) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    cuts = np.cumsum(steps.sizes)[:-1]
    return zip(np.split(steps.entries, cuts), np.split(steps.valid, cuts), strict=True)
