"""`weighted`: take each sample in proportion to a column."""

import numpy as np

from wdsload.columns.catalog import entry_column
from wdsload.errors import UsageError
from wdsload.plan.hashing import derive
from wdsload.plan.selection import Weighted, digest
from wdsload.select.counts import weighed_size
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition


def weighted(definition: Definition, column: str, size: int | None) -> Definition:
    check_order("weighted", definition)
    count = weighed_size(definition, "weighted", size)
    weights = entry_column(definition, column).numbers("a weight")
    if not weights.any():
        raise UsageError(f"weighted({column!r}): every weight is 0, so no sample could come.")
    weights = weights / weights.max()
    identity = "weighted", derive(digest(weights.view(np.int64)))
    chosen = Weighted(definition.selection, weights, count, identity)
    return definition.after(f"weighted({column!r}, size={count})", selection=chosen)
