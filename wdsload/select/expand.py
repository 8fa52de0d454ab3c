"""`expand`: an entry for each variant of a sample."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from wdsload.columns.metadata import Metadata, apply_to_metadata
from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.selection import Expanded
from wdsload.plan.variants import BLOCK, Variants
from wdsload.select.counts import check_listable
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.stages import describe


def expanded(definition: Definition, fn: Callable[[Metadata], Iterable[Hashable]]) -> Definition:
    check_order("expand", definition)
    arguments.function("The argument of expand", fn)
    check_listable("expand", definition.selection)
    stops = np.empty(definition.selection.count, np.int64)
    variants = Variants(_blocks(apply_to_metadata(definition, fn), stops))
    chosen = Expanded(definition.selection, stops, variants)
    return definition.after(f"expand({describe(fn)})", selection=chosen)


def _blocks(lists: Iterable[Any], stops: np.ndarray) -> Iterator[list[Hashable]]:
    """The variants of all the lists, `BLOCK` at a time. `stops` is told where each list ends."""
    block: list[Hashable] = []
    given = 0
    for at, own in enumerate(lists):
        if isinstance(own, str | bytes) or not isinstance(own, Iterable):
            raise UsageError(f"The function of expand must return a list of variants, not {own!r}.")
        variants = iter(own)
        block += itertools.islice(variants, BLOCK - len(block))
        while len(block) == BLOCK:
            yield _checked(block)
            block, given = list(itertools.islice(variants, BLOCK)), given + BLOCK
        stops[at] = given + len(block)
    if block:
        yield _checked(block)


def _checked(variants: list[Hashable]) -> list[Hashable]:
    if not set(map(type, variants)) <= {int, str}:
        for each in variants:
            checked_name("A variant", each)
    return variants


def checked_name(what: str, name: Any) -> Hashable:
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
