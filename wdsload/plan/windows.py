"""The shuffle of entries that share their samples, as the windows of an episode do.

A sample is fetched once, and waits in memory until its last window has come. So a lane takes a few
whole samples at a time, and mixes their windows.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from wdsload.plan.hashing import derive, scramble
from wdsload.plan.lanes import Lanes
from wdsload.plan.order import Deal, EvenDeal, Order, ShuffledRuns, even_lengths
from wdsload.plan.schedule import Bucket
from wdsload.plan.selection import Selection

# These decide the order, which must not follow the number of ranks or their `lookahead`.
_RANK_ROWS = 256  # a rank is taken to have so many at most
_FEW, _FEW_BYTES = 4, 512 * 2**20  # samples that a lane takes at a time, if a rank holds no more
_MANY, _MANY_BYTES = 32, 192 * 2**20
_PROBES = 4096
_FEWEST_WINDOWS = 1.5  # of a sample; with fewer, fetching it for each costs little
SAMPLES_A_RUN = 4  # with so many, a run that ignores where they end seldom cuts one in two

_AT_ONCE = 2**16


def windows_a_sample(selection: Selection) -> float:
    """About how many entries in a row stand for one sample. 0 if too few to matter."""
    if not selection.is_expanded or selection.count < 2:
        return 0
    chance = scramble(np.arange(_PROBES), derive("windows"))
    entries = (chance % np.uint64(selection.count - 1)).astype(np.int64)
    first, second = selection.resolve(entries, 0), selection.resolve(entries + 1, 0)
    differ = (first.number != second.number) | (first.branch != second.branch)
    windows = _PROBES / max(int(differ.sum()), 1)
    return windows if windows >= _FEWEST_WINDOWS else 0


def samples_to_mix(sample_bytes: float, lanes: int) -> int:
    """How many samples a lane takes at a time."""
    each = sample_bytes * min(lanes, _RANK_ROWS)
    return max(min(round(_FEW_BYTES / each), _FEW), min(int(_MANY_BYTES / each), _MANY), 1)


class Windows:
    """Where each sample's entries begin among the members of each bucket."""

    def __init__(self, selection: Selection, buckets: Sequence[Bucket]) -> None:
        self._starts = [_sample_starts(selection, bucket) for bucket in buckets]
        self._sample_bytes = max(selection.nbytes / max(selection.distinct, 1), 1)
        self.mean = selection.count / sum(len(starts) - 1 for starts in self._starts)

    def orders(self, run: int, key: int) -> list[Order]:
        """Of each bucket. A run has about `run` entries, and whole samples."""
        samples = max(round(run / self.mean), 1)
        return [_WholeSamples(own, samples, derive(key, n)) for n, own in enumerate(self._starts)]

    def mixed(self, lanes: int) -> int:
        return samples_to_mix(self._sample_bytes, lanes)

    def deal(self, order: Order, size: int, lanes: int, key: int) -> Deal:
        lengths = even_lengths(order.count, size)
        if not isinstance(order, _WholeSamples):  # the rest of an epoch, which is mixed already
            return EvenDeal(order, size, Lanes(lengths, 1, key))
        cuts = functools.cache(functools.partial(order.cuts, self.mixed(lanes)))
        return EvenDeal(order, size, _SampleLanes(lengths, cuts, key))


class _WholeSamples:
    """Runs of samples in a random order, each sample with all its entries."""

    def __init__(self, starts: np.ndarray, run: int, key: int) -> None:
        self.count, self._starts = int(starts[-1]), starts
        self._samples = ShuffledRuns(len(starts) - 1, run, key)

    @functools.cached_property
    def _places(self) -> np.ndarray:
        """Where each sample begins in this order, and where the last ends."""
        places = np.zeros(len(self._starts), np.int64)
        for first in range(0, self._samples.count, _AT_ONCE):
            own = self._samples.at(np.arange(first, min(first + _AT_ONCE, self._samples.count)))
            places[first + 1 :][: len(own)] = self._starts.take(own + 1) - self._starts.take(own)
        return places.cumsum(out=places)

    def at(self, positions: np.ndarray) -> np.ndarray:
        turns = self._places.searchsorted(positions, "right") - 1
        return self._starts.take(self._samples.at(turns)) + positions - self._places.take(turns)

    def cuts(self, samples: int) -> np.ndarray:
        """Between samples, about as far apart as so many average ones. Long ones are large."""
        parts = max(self._samples.count // samples, 1)
        evenly = np.linspace(0, self.count, parts + 1).astype(np.int64)
        return self._places.take(self._places.searchsorted(evenly))


class _SampleLanes(Lanes):
    """A sweep is whole samples.

    Every other lane goes backwards, so that two lanes take the sample that they share at one time.
    """

    def __init__(self, lengths: np.ndarray, cuts: Callable[[], np.ndarray], key: int) -> None:
        super().__init__(lengths, 0, key)
        self._cuts = cuts

    def at(self, lanes: np.ndarray, turns: np.ndarray) -> np.ndarray:
        return super().at(lanes, np.where(lanes % 2, self.lengths.take(lanes) - 1 - turns, turns))

    def _jumps(self, turns: np.ndarray, sizes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Any stride through 4 or 6 places leads to a neighbour, so those stride through 5 or 7."""
        is_poor = (sizes == 4) | (sizes == 6)
        return super()._jumps(turns + is_poor, sizes + is_poor, offsets * ~is_poor) - is_poor

    def _sweeps(self, lanes: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        after = self._cuts().searchsorted(positions, "right")
        first = np.maximum(self._cuts().take(after - 1), self._starts.take(lanes))
        return first, np.minimum(self._cuts().take(after), self._stops.take(lanes)) - first


def _sample_starts(selection: Selection, bucket: Bucket) -> np.ndarray:
    """The members at which another sample begins, and their count."""
    starts = [np.array([0])]
    for first in range(0, bucket.count - 1, _AT_ONCE):
        members = np.arange(first, min(first + _AT_ONCE + 1, bucket.count))
        found = selection.resolve(bucket.entries(members), 0)
        starts.append(members[1:][(np.diff(found.number) != 0) | (np.diff(found.branch) != 0)])
    return np.concatenate([*starts, [bucket.count]])
