"""`select`: keep samples by their numbers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from wdsload.errors import UsageError
from wdsload.plan.selection import Picked
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition


def selected(definition: Definition, indices: Any) -> Definition:
    check_order("select", definition)
    parent = definition.selection
    chosen = _numbers(indices, parent.count)
    if definition.shuffle and 0 < len(chosen) < parent.count and _is_stretch(indices, chosen):
        raise UsageError(
            f"select counts in stored order, also after shuffle, so these {len(chosen):,} samples "
            "would be stored neighbours, not a random subset. For a random one, write select("
            f"random.Random(0).sample(range({parent.count}), {len(chosen)})), or use split. For "
            "the neighbours, call select before shuffle, or give it one bool for each sample."
        )
    return definition.after(f"select({len(chosen):,} samples)", selection=Picked(parent, chosen))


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
