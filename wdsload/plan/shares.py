"""The shares of a sticky shuffle: one order of the entries for all epochs.

Each lane is a part of that order, so a rank's share is the same at any batch size.
"""

import functools
from collections.abc import Sequence

import numpy as np

from wdsload.errors import UsageError
from wdsload.plan.hashing import derive
from wdsload.plan.order import FULL_SHUFFLE_BYTES, RUN_BYTES, ListedOrder, Order, ShuffledRuns
from wdsload.plan.packs import PENDING
from wdsload.plan.plan import Entries
from wdsload.plan.schedule import Bucket
from wdsload.plan.selection import Mixed, Selection

# These decide the order.
_FEWEST_PLOTS, _ENOUGH_PLOTS = 64, 2**14
_PLOTS_A_LANE = 4  # with so many, neighbouring rows seldom draw from the one that they share
_GAP_BYTES = 64 * 2**10  # a shorter gap between a rank's samples is fetched with them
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


def sticky_run(entries: Entries, run: int, lanes: int) -> int:
    """`run`, or a shorter one if neighbouring rows would share a run of one class for good."""
    longest = max(entries.count // (_PLOTS_A_LANE * max(lanes, 1)), 1)
    return longest if longest < run and _has_classes_of(entries, run) else run


def fixed_orders(entries: Entries, buckets: Sequence[Bucket], seed: int, run: int) -> list[Order]:
    """Each bucket's order for all epochs: *plots* of stored neighbours, permuted.

    A sample's copies and its neighbours in other buckets lie in its plot, so they are one rank's.
    """

    def plots(count: int) -> ShuffledRuns:
        doublings = max((_longest_plot(entries, count) // run).bit_length() - 1, 0)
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


def _longest_plot(entries: Entries, count: int) -> int:
    """A plot has more than half of this, or one run. No batch size has a say, or shares would move.

    Short plots keep neighbouring rows apart, and long ones keep others' samples out of a cache.
    """
    longest = min(int(RUN_BYTES / entries.mean_bytes), count // _FEWEST_PLOTS)
    if entries.packs:  # those at a plot's ends lie among another plot's
        return max(longest, int(_PACKED_PLOT / entries.mean_samples))
    varied, past_gaps = count // _ENOUGH_PLOTS, int(2 * _GAP_BYTES / entries.mean_bytes)
    is_small = count * entries.mean_bytes <= FULL_SHUFFLE_BYTES  # any cache has room for it all
    if is_small and _has_classes_of(entries, 2):
        return min(longest, varied)
    return min(longest, max(varied, past_gaps))


def _has_classes_of(entries: Entries, length: int) -> bool:
    """Whether the data is stored by class, with about so many samples in each or more."""
    return entries.packs is None and entries.stored.class_limit(length, 1) is not None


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
