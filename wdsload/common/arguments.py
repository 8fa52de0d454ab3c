"""Checks of arguments, made at the call that takes them."""

import contextlib
import difflib
import operator
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from wdsload.errors import UsageError


def whole(what: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """The one check for an integer: anything with `__index__`, but no bool."""
    with contextlib.suppress(TypeError):
        number = operator.index(value)
        is_within = (least is None or number >= least) and (most is None or number <= most)
        if is_within and not isinstance(value, bool):
            return number
    bound = "" if least is None else f", {least} or more"
    bound = bound if most is None else f" from {least} to {most:,}"
    raise UsageError(f"{what} must be a whole number{bound}, not {value!r}.")


def share(what: str, value: Any) -> Fraction:
    """The number as it was written, so that 0.29 of 100 is 29."""
    try:
        exact = Fraction(str(value.item() if hasattr(value, "item") else value))
    except (ValueError, RuntimeError):
        exact = None
    if exact is None or exact < 0 or isinstance(value, str):
        raise UsageError(f"{what} must be a number, 0 or more, not {value!r}.")
    return exact


def function(what: str, value: Any) -> None:
    if not callable(value):
        hint = " Wrap a list in v2.Compose." if isinstance(value, list | tuple) else ""
        raise UsageError(f"{what} must be callable, not {type(value).__name__}.{hint}")


def choices(wanted: str, present: Iterable[str]) -> str:
    """The names that exist, and the nearest to a misspelt one."""
    names = list(present)
    listed = ", ".join(map(repr, names[:40])) + (", ..." if len(names) > 40 else "")
    nearest = difflib.get_close_matches(wanted, names, 1, 0.5)
    return f"Present: {listed or 'nothing'}." + (
        f" Did you mean {nearest[0]!r}?" if nearest else ""
    )
