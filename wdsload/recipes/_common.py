"""The checks that every recipe starts with."""

import difflib
import numbers
import os
from collections.abc import Sequence
from typing import Any

import wdsload
from wdsload.errors import UsageError
from wdsload.pipeline import Pipeline

Url = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_OPEN_OPTIONS = ("storage_options", "cache_dir", "cache_size", "on_error")


def open_source(
    recipe: Any, url: Url, split: str, options: dict[str, Any], *, needs: str | None = None
) -> Pipeline:
    """`wdsload.open`, refusing another source's data or data without the metadata it `needs`."""
    source = recipe.__name__
    for name in options.keys() - _OPEN_OPTIONS:
        known = [*recipe.__kwdefaults__, *_OPEN_OPTIONS]
        nearest = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {', '.join(known)}."
        raise UsageError(f"recipes.{source} has no option {name!r}. {advice}")
    data = wdsload.open(url, split=split, **options)
    packed_as = data.metadata.get("source", source)
    if packed_as != source:
        raise UsageError(
            f"recipes.{source} loads what `wdsload pack {source}` wrote, "
            f"but this dataset was packed as {packed_as}."
        )
    if needs and needs not in data.metadata:
        raise UsageError(
            f"recipes.{source} needs {needs!r} from the dataset's manifest. "
            f"Give it the folder that `wdsload pack {source}` wrote."
        )
    return data


def check_whole(least: int, most: int | None = None, /, **values: Any) -> None:
    for name, value in values.items():
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not is_whole or value < least or (most is not None and value > most):
            span = f"of {least} or more" if most is None else f"from {least} to {most}"
            raise UsageError(f"{name} must be a whole number {span}, not {value!r}.")
