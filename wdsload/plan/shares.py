"""The shares of a sticky shuffle: one order of the entries for all epochs.

Each lane is a part of that order, so a rank's share is the same at any batch size.
"""

import functools
from collections.abc import Sequence

import numpy as np

from wdsload.errors import UsageError
from wdsload.plan.hashing import derive
from wdsload.plan.order import RUN_BYTES, ListedOrder, Order, ShuffledRuns
from wdsload.plan.packs import PENDING
from wdsload.plan.plan import Entries
from wdsload.plan.schedule import Bucket
from wdsload.plan.selection import Mixed, Selection

# These two decide the order.
_FEWEST_PLOTS = 64
_PACKED_PLOT = 128 * PENDING  # in samples

_MOST_LISTED = 10**8


def check_can_stick(entries: Entries, has_buckets: bool) -> None:
    if has_buckets:  # they hold to the samples of epoch 0, and list them already
        return
    if entries.selection.moves:
        raise UsageError(
            "shuffle(sticky=True) keeps each row's samples, but weighted, balance and a mix that "
            "takes part of a pipeline draw other samples in each epoch. Leave sticky out, or weigh "
            "by whole copies, as in wdsload.mix([rare.repeat(3), common])."
        )
    if not _is_as_stored(entries.selection) and entries.count > _MOST_LISTED:
        raise UsageError(
            f"shuffle(sticky=True) lists entries that are repeated or out of their stored order, "
            f"and takes {_MOST_LISTED:,} at most, not {entries.count:,}. Leave sticky out, or run "
            "more epochs in place of repeat, and select in stored order."
        )


def fixed_orders(entries: Entries, buckets: Sequence[Bucket], seed: int, run: int) -> list[Order]:
    """Each bucket's order for all epochs: *plots* of stored neighbours, permuted.

    A sample's copies and its neighbours in other buckets lie in its plot, so they are one rank's.
    """

    def plots(count: int) -> ShuffledRuns:
        # Long even if runs are short: a gap between a rank's samples may be fetched with them.
        wanted = min(int(RUN_BYTES / entries.mean_bytes), count // _FEWEST_PLOTS)
        if entries.packs:  # those at a plot's ends lie among another plot's
            wanted = max(wanted, int(_PACKED_PLOT / entries.mean_samples))
        doublings = max((wanted // run).bit_length() - 1, 0)
        return ShuffledRuns(count, run << doublings, derive("shares", seed))

    if _is_as_stored(entries.selection) and len(buckets) == 1:
        return [plots(entries.count)]

    @functools.cache
    def tables() -> list[np.ndarray]:
        places = _stored_places(entries)
        order = plots(int(places.max()) + 1)
        turns = order.place(places) // order.run
        members = (bucket.entries(np.arange(bucket.count)) for bucket in buckets)
        return [turns.take(own).argsort(kind="stable") for own in members]

    def table(number: int) -> np.ndarray:
        return tables()[number]

    return [ListedOrder(b.count, functools.partial(table, n)) for n, b in enumerate(buckets)]


def _is_as_stored(selection: Selection) -> bool:
    """Whether neighbouring entries are stored in that order, each sample once."""
    if isinstance(selection, Mixed):
        parts = zip(selection.parts, selection.counts, strict=True)
        return all(count <= part.count and _is_as_stored(part) for part, count in parts)
    return selection.is_ascending


def _stored_places(entries: Entries) -> np.ndarray:
    """Each entry's place among the samples in use, as they are stored. A pack's is its first's."""
    numbers = np.arange(entries.count)
    if _is_as_stored(entries.selection):
        return numbers
    if entries.packs:
        counts, samples = entries.packs.samples(numbers)
        numbers = samples[counts.cumsum() - counts]
    found = entries.selection.resolve(numbers, 0)
    stored = found.branch * (int(found.number.max()) + 1) + found.number
    return np.unique(stored, return_inverse=True)[1]
