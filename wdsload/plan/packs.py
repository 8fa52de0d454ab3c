"""Packs: stored neighbours whose lengths add up to at most a limit, or are cut to it."""

import itertools
from collections.abc import Sequence

import numpy as np

from wdsload.plan.hashing import derive
from wdsload.plan.selection import digest

PENDING = 32  # samples that a pack may choose from
_SHORTEST_RUN = 16 * PENDING  # in samples
_STRETCH = 4096  # samples that are packed apart from all others
_STRETCHES_AT_ONCE = 512
MAX_LENGTH = 2**31 - 1  # that a row of a step can carry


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

    def parts(self, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`samples`, and for each of those the start and stop of its part, and its length.

        A length that could be no count of tokens is -1.
        """
        counts, samples = self.samples(packs)
        lengths = self.lengths.take(samples)
        lengths = np.where((lengths % 1 == 0) & (lengths <= MAX_LENGTH), lengths, -1).astype(int)
        return counts, samples, np.stack([np.zeros_like(lengths), lengths, lengths], 1)


class CutPacks(Packs):
    """Samples lie end to end on a line, and each `limit` of it is a pack, worked out on demand.

    Those that must stay `whole` would leave gaps there, so they have plain packs of their own.
    These stand between the line's packs, where their first sample is stored.
    """

    def __init__(
        self, lengths: np.ndarray, limit: int, whole: np.ndarray, cuts: tuple[int, ...] = ()
    ) -> None:
        self.lengths, self.limit, self.cuts, self._whole = lengths, limit, cuts, whole
        self._lined = np.delete(np.arange(len(lengths)), whole) if len(whole) else None
        sizes = (lengths if self._lined is None else lengths[self._lined]).astype(np.int64)
        self._begins, end = np.empty_like(sizes), 0
        whole_cuts = whole.searchsorted(cuts)
        for first, stop in itertools.pairwise([0, *(cuts - whole_cuts).astype(int), len(sizes)]):
            if len(begins := self._begins[first:stop]):
                begins[0] = 0
                np.cumsum(sizes[first : stop - 1], out=begins[1:])
                room = max(-(-int(begins[-1] + sizes[stop - 1]) // limit), 1) * limit
                np.minimum(begins, room - 1, out=begins)  # an empty sample needs a pack too
                begins += end
                end += room
        self._plain = Packs(lengths[whole], limit, tuple(whole_cuts.tolist()))
        firsts = self._plain._members[self._plain._starts[:-1]]
        lined_before = whole[firsts] - firsts
        ends = np.full(len(firsts), end)
        is_inside = lined_before < len(sizes)
        ends[is_inside] = self._begins[lined_before[is_inside]]
        self._places = -(-ends // limit) + np.arange(len(firsts))  # of the plain packs among all
        self.count = end // limit + self._plain.count

    @property
    def mean_samples(self) -> float:
        return super().mean_samples + 1 - self._plain.count / self.count if self.count else 1

    def identity(self, samples: int | None = None) -> int:
        whole = self._whole if samples is None else self._whole[self._whole < samples]
        return derive("cut", super().identity(samples), digest(whole))

    def cut_at(self, cuts: Sequence[int]) -> "Packs":
        if tuple(cuts) == self.cuts:
            return self
        return CutPacks(self.lengths, int(self.limit), self._whole, tuple(cuts))

    def samples(self, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.parts(packs)[:2]

    def parts(self, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        before = self._places.searchsorted(packs)
        is_plain = self._places.searchsorted(packs, "right") > before
        if not is_plain.any():
            return self._of_the_line(packs - before)
        plain = self._plain.parts(before[is_plain])
        lined = self._of_the_line((packs - before)[~is_plain])
        counts = np.empty(len(packs), np.int64)
        counts[is_plain], counts[~is_plain] = plain[0], lined[0]
        rows = is_plain.repeat(counts)
        samples, parts = np.empty(len(rows), np.int64), np.empty((len(rows), 3), np.int64)
        samples[rows], parts[rows] = self._whole[plain[1]], plain[2]
        samples[~rows], parts[~rows] = lined[1:]
        return counts, samples, parts

    def _of_the_line(self, packs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        def located(places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            samples = places if self._lined is None else self._lined[places]
            return samples, self._begins[places], self.lengths[samples].astype(np.int64)

        limit = int(self.limit)
        firsts = self._begins.searchsorted(lows := packs * limit)
        _, begins, lengths = located(np.maximum(firsts - 1, 0))
        firsts -= (firsts > 0) & (begins + lengths > lows)
        counts = self._begins.searchsorted(lows + limit) - firsts
        samples, begins, lengths = located(ranges(firsts, counts))
        starts = lows.repeat(counts) - begins
        parts = np.maximum(starts, 0), np.minimum(starts + limit, lengths), lengths
        return counts, samples, np.stack(parts, 1)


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
