"""Decide when too many samples are bad to go on, in the same way at any world size."""

import math
from collections.abc import Callable

from wdsload.errors import DataError
from wdsload.errors.no_decoder import INTACT
from wdsload.read.feed import Supply
from wdsload.read.samples import SampleFault, Samples

ALWAYS_TOLERATED = 8  # bad samples; a share means little in a tiny set
_FEWEST_TESTED, _MOST_TESTED = 400, 6400
_TESTED_AT_ONCE = 50


class Tolerance:
    """Counts one pass's skipped samples.

    A rank's own count only raises the question: on many ranks, one lost shard can be all that a
    rank reads. The answer comes from testing the same seeded entries as any other rank would.
    It is "too many" only beyond doubt, since a lone rank within its share would never have asked.
    """

    def __init__(self, supply: Supply, count_bad: Callable[[Samples], int]) -> None:
        self._supply, self._count_bad = supply, count_bad
        self._skipped = self.rows_reached = 0
        self._passed: set[float] = set()  # the shares that the data was found to be within

    def count(self, share: float, last: SampleFault) -> None:
        self._skipped += 1
        supply, entries = self._supply, self._supply.entries
        # With no epoch to compare with, the rows so far are all that grows alike on any rank.
        rows = supply.rows if supply.has_epochs else self.rows_reached
        if self._skipped <= share * rows or share in self._passed:
            return
        if share and entries:
            finding = self._test(share, entries)
        elif share and self._skipped <= ALWAYS_TOLERATED:
            return
        else:
            finding = f"{self._skipped:,} of this rank's {rows:,} samples"
        if finding:
            mend = "Mend the data (`wdsload verify --decode` lists all faults), or raise"
            raise DataError(
                f"{finding} are bad, more than max_bad_share={share:g} allows. The last: {last} "
                f"{'To skip them all, raise' if INTACT in str(last) else mend} max_bad_share.",
                shard=last.shard,
                key=last.key,
            )
        self._passed.add(share)

    def _test(self, share: float, entries: int) -> str | None:
        """Goes on for as long as chance could explain the difference from the limit."""
        limit, bad, tested = max(share, ALWAYS_TOLERATED / entries), 0, 0
        everything = entries if self._supply.has_epochs else math.inf
        while tested < (most := int(min(everything, _MOST_TESTED))):
            places = range(tested, min(tested + _TESTED_AT_ONCE, most))
            bad, tested = bad + self._count_bad(self._supply.spot_check(places)), places.stop
            if tested >= _FEWEST_TESTED and abs(bad - limit * tested) > _chance(limit, tested):
                break
        is_over = bad - limit * tested > (1e-9 if tested == everything else _chance(limit, tested))
        how = "tested across the data" if everything == entries else "drawn by the blend's weights"
        return f"{bad:,} of {tested:,} samples {how}" if is_over else None


def _chance(share: float, tested: int) -> float:
    """By how many the bad ones among those tested may differ from their share by luck."""
    return 3.5 * math.sqrt(tested * share * max(1 - share, 0)) + 1
