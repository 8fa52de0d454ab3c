"""Make selections and buckets from the arguments of a pipeline's methods."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.schedule import Group
from wdsload.plan.selection import Everything, Expanded, Mixed, Picked, Selection, apportion
from wdsload.shards.dataset import Dataset
from wdsload.shards.unindexed import Streams
from wdsload.spec.definition import Definition
from wdsload.storage.urls import basename
from wdsload.table.metadata import Metadata, apply_to_metadata

MAX_LISTED_ENTRIES = 2**28


def everything(dataset: Dataset | Streams) -> Selection:
    if isinstance(dataset, Dataset):
        return Everything(dataset.count, dataset.nbytes, dataset.fingerprint)
    # The contents are unknown, and a moved copy is the same data, so only names can tell.
    fingerprint = derive(*map(basename, dataset.urls), *(dataset.counts or ()))
    return Everything(dataset.total or 0, 0, f"streams {fingerprint}")


def selected(parent: Selection, indices: Any) -> Selection:
    count = parent.count
    if isinstance(indices, slice) and indices.step != 0:
        return Picked(parent, range(count)[indices])
    if isinstance(indices, range) and (not indices or min(indices[0], indices[-1]) >= 0):
        if indices and (largest := max(indices[0], indices[-1])) >= count:
            raise _outside(largest, count)
        return Picked(parent, indices)
    if not isinstance(indices, Iterable):
        raise UsageError(
            f"select takes sample numbers, such as range({indices!r}), not "
            f"{type(indices).__name__}. To choose by a function, use filter."
        )
    chosen = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if chosen.dtype == bool and chosen.shape == (count,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
        raise UsageError(f"select takes whole numbers, or one bool for each of {count:,} samples.")
    if len(wrong := chosen[(chosen < -count) | (chosen >= count)]):
        raise _outside(int(wrong[0]), count)
    return Picked(parent, chosen.astype(np.int64) % max(count, 1))


def _outside(number: int, count: int) -> UsageError:
    return UsageError(f"select was given {number:,}, but there are {count:,} samples.")


def _check_listable(method: str, selection: Selection) -> None:
    if selection.count > MAX_LISTED_ENTRIES:
        raise UsageError(
            f"{method} keeps a number for each entry, and {selection.count:,} are more than "
            f"its limit of {MAX_LISTED_ENTRIES:,}. Use select(range(...)), or choose when packing."
        )


def _each(method: str, definition: Definition, fn: Callable[[Metadata], Any]) -> Iterable[Any]:
    arguments.function(f"The argument of {method}", fn)
    _check_listable(method, definition.selection)
    return apply_to_metadata(definition, fn)


def filtered(definition: Definition, fn: Callable[[Metadata], Any]) -> Selection:
    kept = np.fromiter(map(bool, _each("filter", definition, fn)), bool)
    return Picked(definition.selection, np.flatnonzero(kept))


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


def warn_if_frozen(method: str, selection: Selection) -> None:
    if selection.is_thinned:
        logging.getLogger("wdsload").warning(
            "%s fixes the samples of a mix that takes only some of a part each epoch, so the rest "
            "of that part will never come. Give mix a larger size, or mix afterwards.",
            method,
        )


def buckets(definition: Definition, key: Callable[[Metadata], Hashable]) -> tuple[Group, ...]:
    """In order of first appearance, which unlike a hash is the same in every process."""
    numbers: dict[Hashable, int] = {}

    def number(name: Hashable) -> int:
        return numbers.setdefault(_checked_name("A bucket's name", name), len(numbers))

    owners = np.fromiter(map(number, _each("bucket", definition, key)), np.int64)
    members = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
    return tuple(Group(len(own), name, own) for name, own in zip(numbers, members, strict=False))


def split(parent: Selection, seed: int, fractions: Mapping[str, Any]) -> dict[str, Selection]:
    shares = [arguments.share(f"The fraction {name}", each) for name, each in fractions.items()]
    if abs(sum(shares, Fraction()) - 1) > Fraction(1, 10**6):
        raise UsageError(
            f"The fractions of split add up to {float(sum(shares)):g}, not 1, so samples would be "
            "lost or shared. Name every part, as in split(train=0.9, val=0.1)."
        )
    _check_listable("split", parent)
    order = scramble(np.arange(parent.count), derive("split", seed)).argsort()
    parts = np.split(order, np.cumsum(apportion(parent.count, shares))[:-1])
    return {name: Picked(parent, np.sort(own)) for name, own in zip(fractions, parts, strict=True)}


def mixed(parts: Sequence[Selection], weights: Iterable[Any] | None, size: int | None) -> Selection:
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable | None):
        raise UsageError(f"The weights of mix must be a list of numbers, not {weights!r}.")
    lengths = [part.count for part in parts]
    total = sum(lengths) if size is None else arguments.whole("size", size, 0)
    if weights is None and size is None:
        return Mixed(parts, lengths)
    shares = [
        arguments.share("A weight", each) for each in (lengths if weights is None else weights)
    ]
    if len(shares) != len(parts) or not sum(shares):
        raise UsageError(
            f"mix was given {len(parts)} pipelines and {len(shares)} weights. It needs one weight "
            "for each, not all of them 0."
        )
    for number, (length, weight) in enumerate(zip(lengths, shares, strict=True)):
        if weight and not length:
            raise UsageError(f"Pipeline {number} of the mix is empty, so its weight cannot be met.")
    return Mixed(parts, apportion(total, shares))
