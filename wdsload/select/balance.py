"""`balance`: even out the values of a column."""

import math
from numbers import Real

import numpy as np

from wdsload.columns.catalog import entry_column
from wdsload.errors import UsageError
from wdsload.plan.hashing import derive
from wdsload.plan.selection import Weighted, digest
from wdsload.select.counts import weighed_size
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition


def balanced(definition: Definition, column: str, power: float, size: int | None) -> Definition:
    check_order("balance", definition)
    count = weighed_size(definition, "balance", size)
    if not isinstance(power, Real) or isinstance(power, bool) or not math.isfinite(power):
        raise UsageError(f"The power of balance must be a number, such as 0 or 0.5, not {power!r}.")
    classes, _ = entry_column(definition, column).classes(needed_by="balance")
    sizes, exponent = np.bincount(classes), float(power) - 1
    weights = (sizes / (sizes.max() if exponent > 0 else sizes.min())) ** exponent
    identity = "balance", derive(digest(classes), repr(float(power)))
    order = classes.argsort(kind="stable")
    chosen = Weighted(definition.selection, weights[classes], count, identity, order)
    return definition.after(f"balance({column!r}, {power}, size={count})", selection=chosen)
