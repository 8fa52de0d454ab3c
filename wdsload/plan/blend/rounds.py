"""A round gives each of a pool's members once, whatever changes while it lasts.

A pool is a source of a blend, or that source's part of one bucket. What has happened to its round
is a list of legs, and from those follows the order of what is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdsload.plan.blend.draws import Draws, Ticks
from wdsload.plan.hashing import derive
from wdsload.plan.lanes import Grain, Lanes, Tails
from wdsload.plan.order import ShuffledRuns


class Added(NamedTuple):
    """Further members joined the round, in runs of `run`. The first leg is one of these."""

    members: int
    run: int


class Drawn(NamedTuple):
    """What was left was dealt to these ticks, from their draw `first` on, and some were taken."""

    ticks: Ticks
    sweep: int
    first: int
    taken: int


Leg = Added | Drawn


class PoolRecord(NamedTuple):
    members: int
    size: int  # of its global batches
    legs: tuple[Leg, ...] = ()  # none: the round has not begun
    owed: int = 0  # with buckets: how far it is behind its share, in millionths of an entry

    @property
    def left(self) -> int:
        return self.members - sum(leg.taken for leg in self.legs if isinstance(leg, Drawn))


class Round:
    """What is left after some legs, dealt to the lanes of `draws` from its draw `first` on."""

    def __init__(self, key: int, legs: Sequence[Leg], draws: Draws, sweep: int, first: int) -> None:
        self._key, self._left, members = key, 0, 0
        self._links: list[Tails | tuple[int, int, ShuffledRuns]] = []
        for leg in legs:
            if isinstance(leg, Added):
                order = ShuffledRuns(leg.members, leg.run, derive(key, members))
                self._links.append((self._left, members, order))
                self._left, members = self._left + leg.members, members + leg.members
            else:
                earlier = Draws(leg.ticks)
                lanes, begun = self._dealt(earlier, leg.sweep, leg.first)
                self._links.append(Tails(lanes, earlier.turns(leg.first + leg.taken) - begun))
                self._left -= leg.taken
        self._lanes, self._begun = self._dealt(draws, sweep, first)

    def _dealt(self, draws: Draws, sweep: int, first: int) -> tuple[Lanes, np.ndarray]:
        begun = draws.turns(first)
        lengths = draws.turns(first + self._left) - begun
        return Lanes(lengths, sweep, derive(self._key, "blocks", len(self._links))), begun

    def members(self, lanes: np.ndarray, turns: np.ndarray) -> np.ndarray:
        positions = self._lanes.at(lanes, turns - self._begun.take(lanes))
        members, rows = np.empty_like(positions), np.arange(len(positions))
        for link in reversed(self._links):
            if isinstance(link, Tails):
                positions = link.place(positions)
                continue
            left, older, order = link
            is_new = positions >= left
            members[rows[is_new]] = older + order.at(positions[is_new] - left)
            rows, positions = rows[~is_new], positions[~is_new]
        return members


class Rounds:
    """A pool's rounds under one setting: number 0 is the one in its record."""

    def __init__(
        self, record: PoolRecord, name: str, number: int, draws: Draws, grain: Grain
    ) -> None:
        """`name` seeds every round, and `number` is how many came before the record's."""
        self.record, self.draws, self.left = record, draws, record.left
        self._name, self._number, self._grain = name, number, grain
        self._newest: tuple[int, Round] | None = None

    def round(self, later: int, first: int) -> Round:
        if (newest := self._newest) is None or newest[0] != later:
            key = derive(self._name, self._number + later)
            newest = later, Round(key, self._legs(later), self.draws, self._grain.sweep, first)
            self._newest = newest
        return newest[1]

    def after(self, later: int, first: int, taken: int) -> PoolRecord:
        """The record once that round, which begins at draw `first`, has given `taken` members."""
        if not taken:
            return self.record._replace(legs=()) if later else self.record
        drawn = Drawn(self.draws.ticks, self._grain.sweep, first, taken)
        return self.record._replace(legs=(*self._legs(later), drawn))

    def _legs(self, later: int) -> tuple[Leg, ...]:
        fresh = (Added(self.record.members, self._grain.run),)
        return fresh if later else self.record.legs or fresh
