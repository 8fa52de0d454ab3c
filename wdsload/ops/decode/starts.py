"""The `start` of a clip or of a piece of a sound."""

from numbers import Real
from typing import Any, Literal

import numpy as np

from wdsload.errors import DataError, UsageError

Start = Literal["random", "center", "variant"] | float

_LATE = 0.5  # seconds by which a header, and so the column duration, may overstate a file


def is_time(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < 2**40


def check_start(start: Start) -> None:
    if not (is_time(start) or start in ("random", "center", "variant")):
        raise UsageError(
            f'start must be "random", "center", "variant" or seconds from 0, not {start!r}.'
        )


def start_of_row(start: Start, variants: np.ndarray | None, row: int) -> Start:
    """With the entry's own seconds in place of "variant"."""
    if start != "variant":
        return start
    variant: Any = variants[row][0] if variants is not None and variants[row] else None
    if not is_time(variant):
        raise UsageError(
            'start="variant" needs each entry\'s variant to be seconds from 0, but one has '
            f"{'none' if variant is None else repr(variant)}. Give them before decode, as in "
            "expand(lambda m: np.arange(0, m.duration, 2).tolist())."
        )
    return float(variant)


def refuse_late_start(seconds: float, duration: float) -> None:
    if seconds > duration + _LATE:
        raise DataError(
            f"the start, {seconds:g}, lies past its end at {duration:g} seconds. Give starts in "
            "seconds, not frames, that stay within the column duration"
        )
