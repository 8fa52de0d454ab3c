"""Which entries each group has in an epoch. A `key` of None keeps stored order."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from wdsload.plan.hashing import derive, scramble
from wdsload.plan.order import ShuffledRuns
from wdsload.plan.selection import digest

# Of some groups: their entries as [groups, size], and which of those only fill a group up.
Members = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_AT_ONCE = 2**18


class Groups(ABC):
    """`count` groups of `size`, which hold each of `entries` once."""

    count: int

    def __init__(self, entries: int, size: int, is_merged: bool) -> None:
        self.entries, self.size, self.is_merged = entries, size, is_merged
        self.rows = 1 if is_merged else size  # of a batch, for each group

    def identity(self) -> int:
        return derive(type(self).__name__, self.size, self.is_merged)

    def padding(self, world: int) -> int:
        """The rows of an epoch that are not valid."""
        fillers = 0 if self.is_merged else self.count * self.size - self.entries
        return fillers + -self.count % world * self.rows

    @abstractmethod
    def drawn(self, key: int | None, run: int) -> Members: ...


class AnyGroups(Groups):
    """A shuffle is cut into `size` strands, and group g has entry g of each.

    So neighbouring groups read neighbouring samples, at `size` places.
    """

    def __init__(self, entries: int, size: int, is_merged: bool) -> None:
        super().__init__(entries, size, is_merged)
        self.count = -(-entries // size)

    def drawn(self, key: int | None, run: int) -> Members:
        order = None if key is None else ShuffledRuns(self.entries, run, key)
        full, strands = self.entries // self.size, np.arange(self.size)

        def members(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            places = groups[:, None] * self.size + strands
            if order is None:
                return places % self.entries, places >= self.entries
            places[groups < full] = groups[groups < full, None] + strands * full
            return order.at(places % self.entries), places >= self.entries

        return members


class SharingGroups(Groups):
    """Each group's entries have one of `values`, which are numbered as they first appear."""

    values: int

    @abstractmethod
    def value_of(self, entries: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def having(self, value: int) -> np.ndarray:
        """The entries with this value, ascending."""


class CopyGroups(SharingGroups):
    """The copies that `repeat(size)` made of each sample. They need no table."""

    def __init__(self, entries: int, size: int, is_merged: bool) -> None:
        super().__init__(entries, size, is_merged)
        self.count = self.values = entries // size

    def value_of(self, entries: np.ndarray) -> np.ndarray:
        return entries % self.count

    def having(self, value: int) -> np.ndarray:
        return np.arange(value, self.entries, self.count)

    def drawn(self, key: int | None, run: int) -> Members:
        copies = np.arange(self.size) * self.count
        return lambda groups: (groups[:, None] + copies, np.zeros((len(groups), self.size), bool))


class ValueGroups(SharingGroups):
    """A value's entries are shuffled and cut into groups. Its first ones fill its last group up."""

    def __init__(self, owners: np.ndarray, size: int, is_merged: bool) -> None:
        super().__init__(len(owners), size, is_merged)
        self._owners, counts = owners, np.bincount(owners)
        self._firsts = np.append(0, counts.cumsum())  # of each value, among the members
        self.first_groups = np.append(0, (-(-counts // size)).cumsum())
        self.count, self.values = int(self.first_groups[-1]), len(counts)
        keys = owners.astype(np.int64)
        keys <<= 32
        keys |= np.arange(len(owners), dtype=np.int32)
        keys.sort()
        self._members = keys.astype(np.int32)

    def identity(self) -> int:
        firsts = range(0, self.entries, _AT_ONCE)
        return derive(
            super().identity(), *(digest(self._owners[at : at + _AT_ONCE]) for at in firsts)
        )

    def value_of(self, entries: np.ndarray) -> np.ndarray:
        return self._owners.take(entries)

    def having(self, value: int) -> np.ndarray:
        return self._members[self._firsts[value] : self._firsts[value + 1]].astype(np.int64)

    def drawn(self, key: int | None, run: int) -> Members:
        shuffled = functools.cache(self._shuffled)

        def members(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            table = self._members if key is None or self.count == self.values else shuffled(key)
            values = self.first_groups.searchsorted(groups, "right")[:, None] - 1
            places = (groups[:, None] - self.first_groups[values]) * self.size + np.arange(
                self.size
            )
            counts = self._firsts[values + 1] - self._firsts[values]
            return table[self._firsts[values] + places % counts].astype(np.int64), places >= counts

        return members

    def _shuffled(self, key: int) -> np.ndarray:
        """The members, sorted by value and then by chance. Some whole values are done at a time."""
        table = np.empty_like(self._members)
        cuts = self._firsts.take(self._firsts.searchsorted(np.arange(0, self.entries, _AT_ONCE)))
        for first, stop in zip(cuts.tolist(), [*cuts[1:].tolist(), self.entries], strict=True):
            if first < stop:
                own = self._members[first:stop]
                values = self._owners.take(own).astype(np.int64) - self._owners[own[0]]
                low, high = len(own).bit_length(), 63 - int(values[-1]).bit_length()
                chance = (scramble(own, key) >> np.uint64(64 - high + low)).view(np.int64)
                keys = values << high | chance << low | np.arange(len(own))
                keys.sort()
                table[first:stop] = own.take(keys & (1 << low) - 1)
        return table
