"""`split`: divide the entries into parts, at random, by a column's hash, or stratified."""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.format.origins import SEGMENT_SECONDS
from wdsload.plan.bitmap import BitmapBuilder, Kept
from wdsload.plan.hashing import derive, scramble, uniform
from wdsload.plan.selection import Picked, Selection, apportion
from wdsload.select.counts import check_listable
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition

_TESTED_DRAWS = 2**16
_TOLERATED_MISS = 0.1  # of a part's fraction


def split(
    definition: Definition,
    seed: int,
    by: str | None,
    stratify: str | None,
    fractions: Mapping[str, float],
) -> dict[str, Definition]:
    check_order("split", definition)
    seed, parent = arguments.whole("seed", seed), definition.selection
    shares = [arguments.share(f"The fraction {name}", each) for name, each in fractions.items()]
    if abs(sum(shares, Fraction()) - 1) > Fraction(1, 10**6):
        raise UsageError(
            f"The fractions of split add up to {float(sum(shares)):g}, not 1, so samples would be "
            "lost or shared. Name every part, as in split(train=0.9, val=0.1)."
        )
    if by is not None and stratify is not None:
        raise UsageError("split takes either by or stratify, not both.")
    if by is not None:
        parts = _by_hash(definition, by, seed, shares)
    else:
        check_listable("split", parent)
        chosen = _at_random(definition, seed, stratify, shares)
        parts = [Picked(parent, np.sort(own)) for own in chosen]
        _check_disjoint(definition, parts)
    given = {"seed": seed, **fractions, "by": by, "stratify": stratify}
    shown = ", ".join(f"{name}={each}" for name, each in given.items() if each is not None)
    return {
        name: definition.after(f"split({shown})[{name!r}]", selection=part)
        for name, part in zip(fractions, parts, strict=True)
    }


def _at_random(
    definition: Definition, seed: int, stratify: str | None, shares: Sequence[Fraction]
) -> list[np.ndarray]:
    """Each part's entries. A file that was cut into segments is dealt as one."""
    classes = None
    if stratify is not None:
        from wdsload.columns.catalog import entry_column

        classes, _ = entry_column(definition, stratify).classes(needed_by="split")
    if not any(SEGMENT_SECONDS in branch.indexed().metadata for branch in definition.branches):
        return _dealt(definition.selection.count, seed, classes, shares)
    from wdsload.columns.segments import file_numbers

    files = file_numbers(definition)
    firsts = np.unique(files, return_index=True)[1]
    dealt = _dealt(len(firsts), seed, None if classes is None else classes[firsts], shares)
    if len(firsts) < len(files) and any(
        s and not len(d) for s, d in zip(shares, dealt, strict=True)
    ):
        raise UsageError(
            f"split keeps a file's segments together, and {len(firsts):,} file(s) are too few to "
            'give each part one. Choose other fractions, or pass by="key" to part the segments.'
        )
    return [np.flatnonzero(np.isin(files, own)) for own in dealt]


def _dealt(
    count: int, seed: int, classes: np.ndarray | None, shares: Sequence[Fraction]
) -> list[np.ndarray]:
    order = scramble(np.arange(count), derive("split", seed)).argsort()
    if classes is None:
        return np.split(order, np.cumsum(apportion(count, shares))[:-1])
    order = order[classes[order].argsort(kind="stable")]
    counts = _each_class_apportioned(np.bincount(classes).tolist(), shares)
    owners = np.resize(np.arange(len(shares)), len(counts)).repeat(np.array(counts, np.int64))
    return [order[owners == part] for part in range(len(shares))]


def _by_hash(
    definition: Definition, name: str, seed: int, shares: Sequence[Fraction]
) -> list[Selection]:
    from wdsload.columns.arrays import hashes
    from wdsload.columns.catalog import entry_column
    from wdsload.columns.entries import in_stretches

    column, parent = entry_column(definition, name), definition.selection
    bounds = np.array([float(end / sum(shares)) for end in itertools.accumulate(shares)])
    builders = [BitmapBuilder(parent.count) for _ in shares]
    seen = np.zeros(0)
    for entries in in_stretches(parent.count):
        values = column.take(entries)
        column.check_groupable("split", values, int(entries[0]))
        draws = uniform(hashes(values), "split by", seed)
        if len(seen) < _TESTED_DRAWS:
            seen = np.union1d(seen, draws)
        owners = bounds.searchsorted(draws, "right")
        for part, builder in enumerate(builders):
            builder.add(entries[owners == part])
    if _misses_fractions(seen, bounds):
        raise UsageError(
            f"split(by={name!r}) would miss its fractions, because these samples are a part of an "
            "earlier split with the same column and seed. Give this one another seed, such as "
            f"seed={seed + 1}."
        )
    return [Kept(parent, builder.finish()) for builder in builders]


def _misses_fractions(draws: np.ndarray, bounds: np.ndarray) -> bool:
    """Whether ascending draws avoid a stretch of [0, 1), as chance would once in a million times,
    and the parts that end at `bounds` suffer from it.

    Unlike a note of the earlier split, that also shows in a part that was saved or written anew.
    """
    gaps = np.diff(draws, prepend=0, append=1)
    if not len(draws) or (len(draws) + 1) * (1 - gaps.max()) ** len(draws) >= 1e-6:
        return False
    wanted = np.diff(bounds, prepend=0)
    found = np.diff(draws.searchsorted(bounds), prepend=0) / len(draws)
    return bool((abs(found - wanted) > _TOLERATED_MISS * wanted).any())


def _each_class_apportioned(sizes: Sequence[int], shares: Sequence[Fraction]) -> list[int]:
    """Each class's count in each part, to within one.

    An odd sample goes to the part that is furthest behind, or small parts would get no rare class.
    """
    scale = math.lcm(*(share.denominator for share in shares))
    weights = [int(share * scale) for share in shares]
    total, behind, counts = sum(weights), [0] * len(shares), []
    for size in sizes:
        exact = [divmod(size * weight, total) for weight in weights]
        own = [count for count, _ in exact]
        behind = [debt + rest for debt, (_, rest) in zip(behind, exact, strict=True)]
        short = sorted((-behind[part], part) for part, (_, rest) in enumerate(exact) if rest)
        for _, part in short[: size - sum(own)]:
            own[part] += 1
            behind[part] -= total
        counts += own
    return counts


def _check_disjoint(definition: Definition, parts: Sequence[Selection]) -> None:
    if definition.selection.is_ascending:
        return
    # A mix may hold one dataset twice.
    datasets = {b.indexed().fingerprint: b.indexed().count for b in definition.branches}
    starts = dict(zip(datasets, itertools.accumulate(datasets.values(), initial=0), strict=False))
    firsts = np.array([starts[branch.indexed().fingerprint] for branch in definition.branches])
    found = [part.resolve(np.arange(part.count), 0) for part in parts]
    held = np.concatenate([np.unique(firsts[own.branch] + own.number) for own in found])
    if shared := np.count_nonzero(np.unique(held, return_counts=True)[1] > 1):
        raise UsageError(
            f"split would put {shared:,} samples in more than one part, because an earlier call "
            'made several entries of each. Split before that call, or pass by="key" to keep them '
            "together."
        )
