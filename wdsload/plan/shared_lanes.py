"""Buckets whose members lie among each other walk the same lanes, so that one read serves all."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wdsload.common.lazy import lazy
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.lanes import permuted_grain
from wdsload.plan.order import Deal, ListedOrder, Order, ShuffledRuns
from wdsload.plan.runs import cost_of_gaps

_CHEAP_GAPS = 1 / 4  # of the bytes of the samples between them
_ERA_RUNS = 8  # a lane's part of an era
_AT_ONCE = 2**16  # entries that are worked on at once, since they fit in the processor's cache
_MOST_LANES = 2**23
_LOW_BITS = 31  # of a sort key, which say what is sorted


def sharing_buckets(members: Sequence[np.ndarray], run: int) -> list[int]:
    """The buckets that share lanes: none, if reading each by itself costs little.

    One that is stored apart stays out, or its batches would draw from the few lanes that have it.
    """
    costs, count = [cost_of_gaps(each, run) for each in members], sum(map(len, members))
    gaps = sum(cost * len(each) for cost, each in zip(costs, members, strict=True))
    if len(members) < 2 or gaps <= _CHEAP_GAPS * count:
        return []
    return [
        at for at, cost in enumerate(costs) if cost > _CHEAP_GAPS or 2 * len(members[at]) >= count
    ]


class Remainder(NamedTuple):
    """What a bucket has yet to give."""

    entries: Callable[[np.ndarray], np.ndarray]  # at some positions among its members
    order: Order  # of such positions
    size: int  # of its global batch


class _Dealt(NamedTuple):
    positions: np.ndarray  # batch after batch
    due: np.ndarray  # for each batch, in [0, 1)


class SharedLanes:
    """Gives each entry a lane and a time, as if there were no buckets, and deals by those.

    A slot cannot keep to one lane, since lanes hold unequal numbers of a bucket's members. So a
    bucket is cut by time into eras, and each era by lane into equal parts, one for each slot.
    """

    def __init__(self, buckets: Mapping[int, Remainder], runs: ShuffledRuns, key: int) -> None:
        self._buckets, self._runs, self._key = buckets, runs, key
        self._counts = {number: each.order.count for number, each in buckets.items()}
        self._count = sum(self._counts.values())
        self._lanes = min(max(each.size for each in buckets.values()), _MOST_LANES)
        self._length = max(self._count // self._lanes, 1)
        sweep = permuted_grain(runs.run, runs.run, self._lanes).sweep
        self._sweeps = max(self._length // sweep, 1)
        self._eras = max(self._length // (_ERA_RUNS * runs.run), 1)

    @property
    def spread(self) -> int:
        """How many turns apart a lane may take neighbours: a sweep, and the buckets' drift."""
        drift = math.sqrt(self._length / self._eras * len(self._counts))
        return min(self._length // self._sweeps + round(2 * drift), self._length)

    def deal(self, bucket: int) -> Deal:
        order = ListedOrder(self._counts[bucket], lambda: self.dealt[bucket].positions)
        return _ListedDeal(order, self._buckets[bucket].size, lanes=False)

    @lazy
    def dealt(self) -> dict[int, _Dealt]:
        """It takes time for each entry, so a schedule asks only once it needs a step."""
        buckets = self._buckets
        positions = {number: _listed(each.order) for number, each in buckets.items()}
        places = {n: self._places(buckets[n], own) for n, own in positions.items()}
        if self._count < self._runs.count:
            is_left = np.zeros(self._runs.count, bool)
            for own in places.values():
                is_left[own] = True
            closed_up = is_left.cumsum(dtype=np.int32) - 1
            places = {number: closed_up.take(own) for number, own in places.items()}
        return {n: self._deal(positions.pop(n), places.pop(n), buckets[n].size) for n in buckets}

    def _places(self, bucket: Remainder, positions: np.ndarray) -> np.ndarray:
        places = np.empty(len(positions), np.int32)
        for at in range(0, len(places), _AT_ONCE):
            places[at : at + _AT_ONCE] = self._runs.place(
                bucket.entries(positions[at : at + _AT_ONCE])
            )
        return places

    def _deal(self, positions: np.ndarray, places: np.ndarray, size: int) -> _Dealt:
        count, shift = len(places), 32 - self._sweeps.bit_length()
        by_time, sides = np.empty(count, np.int64), np.empty(count, np.uint32)
        for at in range(0, count, _AT_ONCE):
            own = places[at : at + _AT_ONCE].astype(np.int64)
            cells = own * (self._lanes * self._sweeps) // self._count
            lanes, chance = cells // self._sweeps, scramble(own, self._key).view(np.int64)
            times = (cells - lanes * self._sweeps) << shift | chance & (1 << shift) - 1
            by_time[at : at + _AT_ONCE] = times << _LOW_BITS | np.arange(at, at + len(own))
            # A lane that two slots divide gives each of them members of all times.
            sides[at : at + _AT_ONCE] = lanes << 8 | chance >> 32 & 255
        by_time.sort()
        firsts = np.arange(0, count, size)
        chance = scramble(firsts, derive(self._key, count)) >> np.uint64(32)
        timed = firsts + chance.view(np.int64) % np.minimum(count - firsts, size)
        due = (by_time.take(timed) >> _LOW_BITS) / (self._sweeps << shift)
        by_time &= (1 << _LOW_BITS) - 1
        steps, left = divmod(count, size)
        era = max(steps // self._eras, 1) * size
        last = max(steps * size // era - 1, 0) * era  # it also takes what is left of an era
        for first, stop, length, slots in (
            (0, last, era, size),
            (last, count - left, count - left - last, size),
            (count - left, count, left, left),
        ):
            if first < stop:
                eras = by_time[first:stop].reshape(-1, length)
                for some in np.array_split(eras, min(len(eras), eras.size // _AT_ONCE + 1)):
                    some[:] = np.take_along_axis(some, _by_slot(sides.take(some), slots), 1)
        return _Dealt(positions.take(by_time), due)


def _by_slot(sides: np.ndarray, slots: int) -> np.ndarray:
    """For eras in order of time: the order that cuts each into slots, step after step."""
    keys = sides.astype(np.int64) << _LOW_BITS | np.arange(sides.shape[1])
    keys.sort()
    turns = (keys & (1 << _LOW_BITS) - 1).astype(np.int32).reshape(len(sides), slots, -1)
    turns.sort()
    return turns.transpose(0, 2, 1).reshape(sides.shape)


def _listed(order: Order) -> np.ndarray:
    return order.at(np.arange(order.count, dtype=np.int32))


class _ListedDeal(Deal):
    def after(self, steps: int) -> Order:
        """A list of its own, or a long history would keep every earlier one."""
        rest = _listed(super().after(steps))
        return ListedOrder(len(rest), lambda: rest)
