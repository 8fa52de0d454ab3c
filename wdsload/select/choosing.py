"""Make selections and buckets from the arguments of a pipeline's methods."""

import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from wdsload.columns.metadata import Metadata, apply_to_metadata
from wdsload.common import arguments
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.streams import Streams
from wdsload.errors import UsageError
from wdsload.plan.bitmap import BLOCK, BitmapBuilder, Kept
from wdsload.plan.hashing import derive
from wdsload.plan.schedule import Group
from wdsload.plan.selection import (
    Everything,
    Expanded,
    Mixed,
    Picked,
    Selection,
    Weighted,
    apportion,
    digest,
)
from wdsload.spec.definition import Definition
from wdsload.storage.urls import basename

log = logging.getLogger("wdsload")

MAX_LISTED_ENTRIES = 2**28
MAX_ENTRIES = 2**62
_MAX_FILTERED = 2**36  # about a day of calls


def everything(dataset: Dataset | Streams) -> Selection:
    if isinstance(dataset, Dataset):
        return Everything(dataset.count, dataset.nbytes, dataset.fingerprint)
    # The contents are unknown, and a moved copy is the same data, so only names can tell.
    fingerprint = derive(*map(basename, dataset.urls), *(dataset.counts or ()))
    return Everything(dataset.total or 0, 0, f"streams {fingerprint}")


def selected(definition: Definition, indices: Any) -> Selection:
    parent = definition.selection
    chosen = _numbers(indices, parent.count)
    if definition.shuffle and 0 < len(chosen) < parent.count and _is_stretch(indices, chosen):
        raise UsageError(
            f"select counts in stored order, also after shuffle, so these {len(chosen):,} samples "
            "would be stored neighbours, not a random subset. For a random one, write select("
            f"random.Random(0).sample(range({parent.count}), {len(chosen)})), or use split. For "
            "the neighbours, call select before shuffle, or give it one bool for each sample."
        )
    return Picked(parent, chosen)


def _is_stretch(given: Any, chosen: np.ndarray | range) -> bool:
    """Whether the numbers only say how many. Others come from `table`, which is in stored order."""
    if isinstance(chosen, range):
        return abs(chosen.step) == 1
    is_first = len(chosen) > 1 and np.array_equal(chosen, np.arange(len(chosen)))
    return is_first and np.asarray(given).dtype != bool


def _numbers(indices: Any, count: int) -> np.ndarray | range:
    if isinstance(indices, slice) and indices.step != 0:
        return range(count)[indices]
    if isinstance(indices, range) and (not indices or min(indices[0], indices[-1]) >= 0):
        if indices and (largest := max(indices[0], indices[-1])) >= count:
            raise _outside(largest, count)
        return indices
    if not isinstance(indices, Iterable):
        example = f"range({indices})" if isinstance(indices, int) else "range(100)"
        advice = " To choose by a function, use filter." if callable(indices) else ""
        raise UsageError(
            f"select takes sample numbers, such as {example}, not {type(indices).__name__}.{advice}"
        )
    if isinstance(indices, str):
        raise UsageError("select takes sample numbers. To choose by a condition, use where.")
    chosen = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if chosen.dtype == bool and chosen.shape == (count,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
        raise UsageError(f"select takes whole numbers, or one bool for each of {count:,} samples.")
    if len(wrong := chosen[(chosen < -count) | (chosen >= count)]):
        raise _outside(int(wrong[0]), count)
    return chosen.astype(np.int64) % max(count, 1)


def _outside(number: int, count: int) -> UsageError:
    return UsageError(f"select was given {number:,}, but there are {count:,} samples.")


def check_listable(method: str, selection: Selection) -> None:
    if selection.count > MAX_LISTED_ENTRIES:
        raise UsageError(
            f"{method} keeps a number for each entry, and {selection.count:,} are more than "
            f"its limit of {MAX_LISTED_ENTRIES:,}. Keep fewer first, with where or "
            "select(range(...)); those have no limit, and neither has split(by=...)."
        )


def _each(method: str, definition: Definition, fn: Callable[[Metadata], Any]) -> Iterable[Any]:
    arguments.function(f"The argument of {method}", fn)
    check_listable(method, definition.selection)
    return apply_to_metadata(definition, fn)


def filtered(definition: Definition, fn: Callable[[Metadata], Any]) -> Selection:
    arguments.function("The argument of filter", fn)
    if (parent := definition.selection).count > _MAX_FILTERED:
        raise UsageError(
            f"filter calls its function for each entry, and {parent.count:,} are more than its "
            f"limit of {_MAX_FILTERED:,}. Call it before repeat or mix."
        )
    verdicts, kept = map(bool, apply_to_metadata(definition, fn)), BitmapBuilder(parent.count)
    for first in itertools.count(0, BLOCK):
        flags = np.fromiter(itertools.islice(verdicts, BLOCK), bool)
        kept.add(first + np.flatnonzero(flags))
        if len(flags) < BLOCK:  # so the verdicts have ended, and given their warnings
            break
    return Kept(parent, kept.finish())


def expanded(definition: Definition, fn: Callable[[Metadata], Iterable[Hashable]]) -> Selection:
    variants: list[Hashable] = []
    counts = []
    for own in _each("expand", definition, fn):
        if isinstance(own, str | bytes) or not isinstance(own, Iterable):
            raise UsageError(f"The function of expand must return a list of variants, not {own!r}.")
        before = len(variants)
        variants.extend(_checked_name("A variant", each) for each in own)
        counts.append(len(variants) - before)
    sources = np.arange(len(counts)).repeat(np.array(counts, np.int64))
    return Expanded(definition.selection, sources, variants)


def _checked_name(what: str, name: Any) -> Hashable:
    try:
        hash(name)
        is_usable = isinstance(equal := name == name, bool | np.bool_) and bool(equal)
    except TypeError:
        is_usable = False
    if not is_usable:
        raise UsageError(
            f"{what} must be hashable and equal to itself, like a number, str or tuple; {name!r} "
            "is not."
        )
    return name


def warn_if_empty(call: str, chosen: Selection, parent: Selection) -> None:
    """For commands, in which no loader follows that would refuse."""
    if parent.count and not chosen.count:
        log.warning("%s keeps none of the %s samples.", call, f"{parent.count:,}")


def check_not_thinned(method: str, selection: Selection) -> None:
    if thinning := selection.thinning:
        other = f"Call {method} before {thinning.method}"
        if method in ("bucket", "pack_sequences"):
            other = "Weigh whole sources with wdsload.blend"
        raise UsageError(
            f"{method} would fix the samples of epoch 0, but {thinning.method} takes only some of "
            f"them each epoch, so the rest would never come. {other}, or pass "
            f"size={thinning.size} to {thinning.method}, which then takes them all."
        )


def refuse_idle_lists(definition: Definition) -> None:
    """A list of ids drops no sample until a condition uses it."""
    for join in (join for branch in definition.branches for join in branch.joins):
        if (joined := vars(join).get("joined")) and joined.idle_refusal and not joined.is_used:
            raise UsageError(joined.idle_refusal)


def check_has_batch(definition: Definition, world: int) -> None:
    if definition.count == 0:
        raise UsageError(
            "This pipeline has no samples, so its loader would give no batch. Print the pipeline, "
            "and correct the choice that keeps none. If it may be empty, write `if len(pipeline):` "
            "before load."
        )
    sizes = definition.global_sizes(world)
    pairs = zip(definition.groups, sizes, strict=True)
    if definition.drop_last and definition.count and all(own.count < size for own, size in pairs):
        raise UsageError(
            f"drop_last leaves no batch: the {definition.count:,} samples fill no global batch of "
            f"{min(sizes):,}. Use a smaller size, or drop_last=False."
        )


def buckets(definition: Definition, key: str | Callable[[Metadata], Hashable]) -> tuple[Group, ...]:
    """In order of first appearance, which unlike a hash is the same in every process."""
    numbers: dict[Hashable, int] = {}

    def number(name: Hashable) -> int:
        return numbers.setdefault(_checked_name("A bucket's name", name), len(numbers))

    if isinstance(key, list | tuple):
        values_shown = ", ".join(f"sample[{name!r}]" for name in key)
        raise UsageError(
            f"bucket takes one column. For several, pass lambda sample: ({values_shown})."
        )
    if isinstance(key, str):
        from wdsload.columns.entries import EntryColumn

        check_listable("bucket", definition.selection)
        owners, values = EntryColumn(definition, key).classes()
        names = values.to_pylist()
    else:
        owners = np.fromiter(map(number, _each("bucket", definition, key)), np.int64)
        names = list(numbers)
    members = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
    return tuple(Group(len(own), name, own) for name, own in zip(names, members, strict=False))


def _size(definition: Definition, method: str, size: int | None) -> int:
    check_listable(method, definition.selection)
    if not definition.selection.count:
        raise UsageError(f"{method} needs samples, but this pipeline is empty.")
    # Beyond this, float64 could no longer tell which entry is whose.
    return definition.selection.count if size is None else arguments.whole("size", size, 0, 2**40)


def balanced(definition: Definition, column: str, power: float, size: int | None) -> Selection:
    from wdsload.columns.entries import EntryColumn

    count = _size(definition, "balance", size)
    if not isinstance(power, Real) or isinstance(power, bool) or not math.isfinite(power):
        raise UsageError(f"The power of balance must be a number, such as 0 or 0.5, not {power!r}.")
    classes, _ = EntryColumn(definition, column).classes(needed_by="balance")
    sizes, exponent = np.bincount(classes), float(power) - 1
    weights = (sizes / (sizes.max() if exponent > 0 else sizes.min())) ** exponent
    identity = "balance", derive(digest(classes), repr(float(power)))
    order = classes.argsort(kind="stable")
    return Weighted(definition.selection, weights[classes], count, identity, order)


def weighted(definition: Definition, column: str, size: int | None) -> Selection:
    from wdsload.columns.entries import EntryColumn

    count = _size(definition, "weighted", size)
    weights = EntryColumn(definition, column).numbers("a weight")
    if not weights.any():
        raise UsageError(f"weighted({column!r}): every weight is 0, so no sample could come.")
    weights = weights / weights.max()
    identity = "weighted", derive(digest(weights.view(np.int64)))
    return Weighted(definition.selection, weights, count, identity)


def mixed(parts: Sequence[Selection], weights: Iterable[Any] | None, size: int | None) -> Selection:
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable | None):
        raise UsageError(f"The weights of mix must be a list of numbers, not {weights!r}.")
    lengths = [part.count for part in parts]
    total = sum(lengths) if size is None else arguments.whole("size", size, 0, MAX_ENTRIES)
    if total > MAX_ENTRIES:
        raise UsageError("This mix would have more than 2**62 samples. Give it a smaller size.")
    if weights is None and size is None:
        return Mixed(parts, lengths)
    shares = [
        arguments.share("A weight", each) for each in (lengths if weights is None else weights)
    ]
    if len(shares) != len(parts) or not (whole := sum(shares)):
        raise UsageError(
            f"mix was given {len(parts)} pipelines and {len(shares)} weights. It needs one weight "
            "for each, not all of them 0."
        )
    for number, (length, weight) in enumerate(zip(lengths, shares, strict=True)):
        if weight and not length:
            raise UsageError(f"Pipeline {number} of the mix is empty, so its weight cannot be met.")
    counts = apportion(total, shares)
    pairs = zip(lengths, shares, strict=True)
    full_size = max(math.ceil(length * whole / share) for length, share in pairs if share)
    for number, (count, weight) in enumerate(zip(counts, shares, strict=True)):
        if weight and total and not count:
            raise UsageError(
                f"Pipeline {number} of the mix gets none of its {total:,} entries, so it would "
                "never come. Give it more weight, or pass "
                f"size={math.ceil(whole / weight)} or more."
            )
    return Mixed(parts, counts, full_size)
