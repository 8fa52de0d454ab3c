"""Selections: which sample each entry of a pipeline stands for.

They nest, and all but `Picked`, `Expanded` and `Weighted` take constant memory.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import xxhash

from wdsload.plan.hashing import derive, derive_long
from wdsload.plan.order import ShuffledRuns, run_length
from wdsload.plan.variants import BLOCK, Variants

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fraction, times 2**64


class Resolved(NamedTuple):
    branch: np.ndarray  # which part of a mix
    number: np.ndarray  # the sample, in that part's dataset
    variant: np.ndarray | None = None  # of entries that `expand` made: (variant,)


def scattered(parts: Iterable[tuple[np.ndarray | slice, Resolved]], count: int) -> Resolved:
    """Put each part at its rows."""
    branch, number, variant = np.empty(count, np.int64), np.empty(count, np.int64), None
    for rows, found in parts:
        branch[rows], number[rows] = found.branch, found.number
        if found.variant is not None:
            variant = np.empty(count, object) if variant is None else variant
            variant[rows] = found.variant
    return Resolved(branch, number, variant)


class Thinning(NamedTuple):
    """A call that leaves some samples out of each epoch, and the size at which it would not."""

    method: str
    size: int


class Selection(ABC):
    """Maps `count` entries to samples, as a pure function of the entry and the epoch."""

    count: int
    identity: int  # equal only for selections that were made the same way
    distinct: int  # an estimate of the samples that the entries stand for
    nbytes: float  # and of their stored size
    branches = 1
    thinning: Thinning | None = None  # if it takes several epochs to reach every sample
    moves = False  # whether an entry may stand for another sample in another epoch
    is_ascending = False  # whether it has one branch, and no sample twice or out of order
    is_expanded = False  # whether `expand` made any of its entries

    @abstractmethod
    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved: ...

    def unthinned(self) -> "Selection":
        """One whose epoch 0 has every sample that any epoch of this has."""
        return self

    @property
    def is_thinned(self) -> bool:
        return self.thinning is not None

    @property
    def run(self) -> int:
        return run_length(self.distinct, self.nbytes)

    def _inherit(self, parent: "Selection", count: int, *identity: int | str) -> None:
        self._parent, self.count, self.branches = parent, count, parent.branches
        self.identity, self.is_expanded = derive(parent.identity, *identity), parent.is_expanded
        self.distinct = min(parent.distinct, count)
        self.nbytes = parent.nbytes * self.distinct / max(parent.distinct, 1)


class Everything(Selection):
    is_ascending = True

    def __init__(self, count: int, nbytes: int, fingerprint: str) -> None:
        self.count = self.distinct = count
        self.nbytes, self.identity = nbytes, derive(fingerprint, count)

    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved:
        return Resolved(np.zeros(len(entries), np.int64), entries)


class Picked(Selection):
    """Some entries of the parent. They are taken from epoch 0, so a split never changes."""

    def __init__(self, parent: Selection, chosen: np.ndarray | range) -> None:
        self._chosen = chosen
        if isinstance(chosen, range):
            self._inherit(parent, len(chosen), "range", chosen.start, chosen.step, len(chosen))
            self.is_ascending = parent.is_ascending and chosen.step > 0
        else:
            self._inherit(parent, len(chosen), "picked", digest(chosen))
            self.is_ascending = parent.is_ascending and bool((chosen[1:] > chosen[:-1]).all())

    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved:
        if isinstance(self._chosen, range):
            return self._parent.resolve(self._chosen.start + entries * self._chosen.step, 0)
        return self._parent.resolve(self._chosen.take(entries), 0)


class Repeated(Selection):
    def __init__(self, parent: Selection, times: int) -> None:
        self._inherit(parent, parent.count * times, "repeat", times)
        self.copies = times if parent.is_ascending else None  # of each sample, if that is sure
        self.thinning, self.moves = parent.thinning, parent.moves
        self.is_ascending = parent.is_ascending and times <= 1

    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved:
        return self._parent.resolve(entries % max(self._parent.count, 1), epoch)

    def unthinned(self) -> Selection:
        return self._parent.unthinned() if self.count else self


class Expanded(Selection):
    """One entry for each variant of each of the parent's entries, which end at `stops`."""

    def __init__(self, parent: Selection, stops: np.ndarray, variants: Variants) -> None:
        self._stops, self._variants = stops, variants
        count, owners = int(stops[-1]) if len(stops) else 0, xxhash.xxh64()
        for first in range(0, count, BLOCK):
            entries = np.arange(first, min(first + BLOCK, count))
            owners.update(stops.searchsorted(entries, "right").astype("<i8").data)
        self._inherit(parent, count)
        self.identity = derive_long(
            parent.identity, "expand", owners.hexdigest(), last=variants.text()
        )
        self.is_expanded = True

    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved:
        found = self._parent.resolve(self._stops.searchsorted(entries, "right"), 0)
        return found._replace(variant=self._variants.take(entries))


class Mixed(Selection):
    """`counts[i]` entries of each part, one part after another.

    A part gives all its entries as often as they fit. The remainder is a stretch of a fixed
    shuffle that moves on each epoch, so that every sample gets its turn.
    """

    def __init__(
        self, parts: Sequence[Selection], counts: Sequence[int], full_size: int = 0
    ) -> None:
        """`full_size` is a total at which the same weights would thin no part."""
        self.parts, self.counts = parts, counts
        self._starts = np.cumsum([0, *counts])
        self._first_branches = np.cumsum([0, *(part.branches for part in parts)]).tolist()
        self._remainders = [ShuffledRuns(part.count, part.run, derive("mix")) for part in parts]
        self.count, self.branches = sum(counts), self._first_branches[-1]
        self.identity = derive("mix", *(part.identity for part in parts), *counts)
        used = [part for part, count in zip(parts, counts, strict=True) if count]
        pairs = list(zip(parts, counts, strict=True))
        self.thinning = next((part.thinning for part in used if part.thinning), None)
        if not self.thinning and any(0 < count < part.count for part, count in pairs):
            self.thinning = Thinning("mix", full_size)
        self.moves = any(count and (part.moves or count % part.count) for part, count in pairs)
        self.is_expanded = any(part.is_expanded for part in used)
        self.distinct = sum(part.distinct for part in used)
        self.nbytes = sum(part.nbytes for part in used)

    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved:
        owners = self._starts.searchsorted(entries, "right") - 1
        parts = []
        for owner in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == owner)
            own = self._own_entries(owner, entries[rows] - self._starts[owner], epoch)
            found = self.parts[owner].resolve(own, epoch)
            parts.append((rows, found._replace(branch=found.branch + self._first_branches[owner])))
        return scattered(parts, len(entries))

    def unthinned(self) -> Selection:
        parts = [part.unthinned() for part in self.parts]
        pairs = zip(parts, self.counts, strict=True)
        return Mixed(parts, [part.count if count else 0 for part, count in pairs])

    def _own_entries(self, owner: int, positions: np.ndarray, epoch: int) -> np.ndarray:
        size = self.parts[owner].count
        remainder = self.counts[owner] % size
        own = positions % size
        extra = positions >= self.counts[owner] - remainder
        own[extra] = self._remainders[owner].at((own[extra] + epoch * remainder % size) % size)
        return own


class Weighted(Selection):
    """`count` entries, shared among the parent's in proportion to `weights`, in stored order.

    The weights are laid end to end, in `order`, under a comb of `count` evenly spaced teeth. So any
    stretch of that order gets its share to within one entry. The comb shifts each epoch.
    """

    moves = True

    def __init__(
        self,
        parent: Selection,
        weights: np.ndarray,
        count: int,
        identity: tuple[str, int],
        order: np.ndarray | None = None,
    ) -> None:
        """`identity` is the name of the method, and a hash of what the weights came from."""
        self._inherit(parent, count, *identity, count)
        self._order = order
        self._ends = (weights if order is None else weights[order]).cumsum()
        total = float(weights.sum())
        self._ends /= self._ends[-1]
        self._ends *= count
        self._stops: dict[int, np.ndarray] = {}  # by epoch
        # Rounding must not make a share of exactly one entry look like less.
        full_size = total / max(float(weights[weights > 0].min()), 2.0**-64) * (1 - 1e-12)
        if 0 < count < full_size:
            self.thinning = Thinning(identity[0], math.ceil(full_size))
        reached = round(float(np.minimum(weights * (count / total), 1).sum()))
        self.distinct = min(parent.distinct, reached)
        self.nbytes = parent.nbytes * self.distinct / max(parent.distinct, 1)

    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved:
        if (stops := self._stops.get(epoch)) is None:
            shift = (epoch + 1) * _GOLDEN_RATIO % 2**64 / 2**64
            stops = np.minimum((self._ends + shift).astype(np.int64), self.count)
            if self._order is not None:
                stops[self._order] = np.diff(stops, prepend=0)
                stops = stops.cumsum()
            self._stops = dict([*self._stops.items()][-1:]) | {epoch: stops}
        return self._parent.resolve(stops.searchsorted(entries, "right"), 0)

    def unthinned(self) -> Selection:
        drawn = np.flatnonzero(np.diff(self._ends, prepend=0))
        return Picked(self._parent, drawn if self._order is None else np.sort(self._order[drawn]))


def apportion(total: int, shares: Sequence[Fraction]) -> list[int]:
    """Whole numbers in proportion to `shares` that add up to `total`, by largest remainder."""
    unit = total / sum(shares, Fraction())
    exact = [share * unit for share in shares]
    counts = [int(amount) for amount in exact]
    by_remainder = sorted(range(len(shares)), key=lambda at: counts[at] - exact[at])
    for at in by_remainder[: total - sum(counts)]:
        counts[at] += 1
    return counts


def digest(numbers: np.ndarray) -> str:
    return xxhash.xxh64_hexdigest(np.ascontiguousarray(numbers, "<i8").data)
