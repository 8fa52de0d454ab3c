"""Packs: stored neighbours whose lengths add up to at most a limit."""

import itertools
from collections.abc import Sequence

import numpy as np

from wdsload.plan.hashing import derive
from wdsload.plan.selection import digest

PENDING = 32  # samples that a pack may choose from
_SHORTEST_RUN = 16 * PENDING  # in samples
_STRETCH = 4096  # samples that are packed apart from all others
_STRETCHES_AT_ONCE = 512


class Packs:
    """Each sample is in exactly one pack. No pack reaches across one of `cuts`.

    A pack starts with the oldest pending sample, and takes the longest that fit. So its samples
    lie close together, and neighbouring packs make one long read.
    """

    def __init__(self, lengths: np.ndarray, limit: float, cuts: tuple[int, ...] = ()) -> None:
        self.lengths, self.limit, self.cuts = lengths, limit, cuts
        parts = itertools.pairwise([0, *cuts, len(lengths)])
        bounds = np.concatenate([*(np.arange(*each, _STRETCH) for each in parts), [len(lengths)]])
        self._members, is_first = np.empty(len(lengths), np.int64), np.empty(len(lengths), bool)
        for at in range(0, len(bounds) - 1, _STRETCHES_AT_ONCE):
            own = bounds[at : at + _STRETCHES_AT_ONCE + 1]
            rows = slice(own[0], own[-1])
            self._members[rows], is_first[rows] = _packed(lengths, limit, own)
        self._starts = np.append(np.flatnonzero(is_first), len(lengths))
        self.count = len(self._starts) - 1

    @property
    def mean_samples(self) -> float:
        return len(self.lengths) / self.count if self.count else 1

    def identity(self, samples: int | None = None) -> int:
        """Of all the samples' lengths, or of the first so many."""
        return derive("packs", repr(self.limit), digest(self.lengths[:samples].view(np.int64)))

    def cut_at(self, cuts: Sequence[int]) -> "Packs":
        """Data that has grown keeps its old packs, if it is cut where it ended before."""
        return self if tuple(cuts) == self.cuts else Packs(self.lengths, self.limit, tuple(cuts))

    def samples(self, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many samples each of these packs has, and those samples, joined."""
        starts = self._starts.take(packs)
        counts = self._starts.take(packs + 1) - starts
        return counts, self._members.take(ranges(starts, counts))


def default_run(samples: int, packs: Packs | None) -> tuple[int, bool]:
    """For runs of so many samples: how many entries move together, and whether they are permuted.

    The packs at a run's ends share their stretch of the shard with those beyond, so a run of packs
    must be long. One that is longer than asked for would take too much memory to permute.
    """
    if packs is None or samples == 1:
        return samples, samples > 1
    run = max(round(max(samples, _SHORTEST_RUN) / packs.mean_samples), 1)
    return run, run > 1 and samples >= _SHORTEST_RUN


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` numbers from each `starts[i]` on, joined."""
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())


def _packed(lengths: np.ndarray, limit: float, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each stretch's samples in the order that packs take them, and which of them begin a pack.

    All stretches take a sample at the same time, so that numpy does the work.
    """
    sizes, each = np.diff(bounds), np.arange(len(bounds) - 1)
    longest = int(sizes.max())
    is_real = np.arange(longest + PENDING) < sizes[:, None]
    coming = np.full(is_real.shape, np.inf)
    coming[is_real] = lengths[bounds[0] : bounds[-1]]
    pending, numbers = coming[:, :PENDING].copy(), np.tile(np.arange(PENDING), (len(each), 1))
    used = np.full(len(each), np.inf)
    taken, is_first = np.empty((len(each), longest), np.int64), np.empty((len(each), longest), bool)
    for turn in range(longest):
        fitting = np.where(used[:, None] + pending <= limit, pending, -1)
        chosen = fitting.argmax(1)
        is_full = fitting[each, chosen] < 0
        chosen[is_full], used[is_full] = numbers[is_full].argmin(1), 0
        used += pending[each, chosen]
        taken[:, turn], is_first[:, turn] = numbers[each, chosen], is_full
        pending[each, chosen], numbers[each, chosen] = coming[:, turn + PENDING], turn + PENDING
    is_real = is_real[:, :longest]
    return (taken + bounds[:-1, None])[is_real], is_first[is_real]
