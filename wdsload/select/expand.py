"""`expand`: an entry for each variant of a sample."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from wdsload.columns.metadata import Metadata, apply_to_metadata
from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.selection import Expanded
from wdsload.select.counts import check_listable
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.stages import describe


def expanded(definition: Definition, fn: Callable[[Metadata], Iterable[Hashable]]) -> Definition:
    check_order("expand", definition)
    arguments.function("The argument of expand", fn)
    check_listable("expand", definition.selection)
    variants: list[Hashable] = []
    counts = []
    for own in apply_to_metadata(definition, fn):
        if isinstance(own, str | bytes) or not isinstance(own, Iterable):
            raise UsageError(f"The function of expand must return a list of variants, not {own!r}.")
        before = len(variants)
        variants.extend(checked_name("A variant", each) for each in own)
        counts.append(len(variants) - before)
    parents = np.arange(len(counts)).repeat(np.array(counts, np.int64))
    chosen = Expanded(definition.selection, parents, variants)
    return definition.after(f"expand({describe(fn)})", selection=chosen)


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
