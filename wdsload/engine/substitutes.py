"""Choose the samples that stand in for bad and excluded ones, alike at any world size."""

import threading
from collections.abc import Callable

import numpy as np

from wdsload.errors import DataError, UsageError
from wdsload.plan.groups.members import SharingGroups
from wdsload.plan.plan import TRIES_IN_A_BUCKET
from wdsload.read.feed import Supply
from wdsload.read.samples import Samples, scatter

MOST_BAD = 32  # substitutes in a row, for one place
MOST_DRAWS = 2048  # excluded ones too, which cost no read
MOST_SEARCHED = 4096  # samples of a bucket, before it is taken to be all bad
_SEARCHED_AT_ONCE = 32

FindBad = Callable[[Samples], list[int]]  # the rows that turn out bad when they are tried


class BucketSearch:
    """One pass's search of the buckets in which draws found nothing sound.

    A row may leave its bucket only if all rows do, or batches would hold several buckets. So
    every row, on any rank, goes by the same search.
    """

    def __init__(self, supply: Supply) -> None:
        self._supply, self._lock = supply, threading.Lock()
        self._found: dict[tuple[int, int], tuple[int, Samples | None]] = {}  # with their epoch

    def sound_peer(self, bad: Samples, find_bad: FindBad) -> Samples | None:
        branch, bucket, epoch = bad.info[["branch", "bucket", "epoch"]].item()
        with self._lock:
            if self._found.get((branch, bucket), (None,))[0] != epoch:
                self._found[branch, bucket] = epoch, self._search(bad, find_bad)
            return self._found[branch, bucket][1]

    def _search(self, bad: Samples, find_bad: FindBad) -> Samples | None:
        searched = 0
        for peers in self._supply.peers(bad):
            for first in range(0, len(peers), _SEARCHED_AT_ONCE):
                some = peers[first : first + _SEARCHED_AT_ONCE][: MOST_SEARCHED - searched]
                if len(sound := np.delete(np.arange(len(some)), find_bad(some))):
                    return some[sound[:1]]
                searched += len(some)
                if searched == MOST_SEARCHED or self._supply.cancel.is_set():
                    return None
        return None


class Substitution:
    """One chunk's rows, while those that are bad or excluded are replaced."""

    def __init__(
        self, planned: Samples, supply: Supply, search: BucketSearch, find_bad: FindBad
    ) -> None:
        self._planned, self._supply, self._search = planned, supply, search
        self._find_bad, definition = find_bad, supply.definition
        self._has_peers = len(definition.buckets or ()) > 1 or isinstance(
            definition.groups, SharingGroups
        )
        self.samples = planned
        self._draws, self._failures = np.zeros((2, len(planned)), np.int64)

    def is_original(self, row: int) -> bool:
        return not self._draws[row]

    def strays(self) -> np.ndarray:
        """The rows whose substitute is of another bucket."""
        return np.flatnonzero(self.samples.info["bucket"] != self._planned.info["bucket"])

    def replace_bad(self, causes: dict[int, str]) -> None:
        rows = np.array(sorted(causes))
        self._failures[rows] += 1
        for row in rows[self._failures[rows] > MOST_BAD].tolist():
            fault = self._supply.fault(self.samples, row, causes[row])
            raise DataError(
                f"{fault} So were {MOST_BAD} substitutes in a row: the share of bad samples is "
                "too large to skip. `wdsload verify --decode` lists them.",
                shard=fault.shard,
                key=fault.key,
            )
        self._draw(rows)
        self.replace_excluded()

    def replace_excluded(self) -> None:
        while len(rows := np.flatnonzero(self.samples.info["excluded"])):
            draws = self._draws[rows[0]]
            if draws >= MOST_DRAWS:
                raise UsageError(
                    f"{self._supply.where(self._planned, rows[0])} is excluded, and so are the "
                    f"substitutes that {MOST_DRAWS:,} draws found. Exclude fewer: leave a source "
                    "out of its blend, or choose the samples with where."
                )
            self._draw(rows if draws < MOST_BAD else rows[:1])  # to give up soon, if at all

    def _draw(self, rows: np.ndarray) -> None:
        self._draws[rows] += 1
        parts = [(np.arange(len(self.samples)), self.samples)]
        for attempt in np.unique(self._draws[rows]).tolist():
            own = rows[self._draws[rows] == attempt]
            parts.append((own, self._supply.substitutes(self._planned[own], attempt)))
            if attempt == TRIES_IN_A_BUCKET + 1 and self._has_peers:
                for row in own[:, None]:
                    if peer := self._search.sound_peer(self._planned[row], self._find_bad):
                        parts.append((row, peer))
        self.samples = scatter(parts, len(self.samples))
