"""Columns of several labels: find them, make lists of them, and store those as multi-hot."""

import ast
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from wdsload.errors import UsageError
from wdsload.pack.sources.table.labels import (
    FRACTION,
    LIST,
    SEVERAL,
    ClassIds,
    as_names,
    class_ids,
    combining_separator,
    label_text,
)
from wdsload.write.encoding import encode_value

_MOST_CLASSES = 1 << 16
_MOST_UNASKED_CLASSES = 1 << 12  # each takes four bytes in every sample
_WHOLE = re.compile(r"0|[1-9][0-9]{0,17}")

Labels = tuple[str, ...]


def written_list(text: str) -> list[Any] | None:
    """A list, tuple or set as Python or JSON prints it."""
    try:  # numpy prints no commas, and Python would join such texts into one
        value = ast.literal_eval(re.sub(r"(?<=[^\s,\[]')\s+(?=')", ", ", text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    if isinstance(value, set):
        return sorted(value, key=str)
    return list(value) if isinstance(value, list | tuple) else None


def list_maker(
    cells: Callable[[], Any], separator: str | None, is_named: bool
) -> Callable[[Any], list[Any] | None] | None:
    """What turns a cell into its list of labels, or None if the column has one label a row.

    `cells` gives those of all the tables. A column that no flag `is_named` for must hold sets:
    a list that repeats a label is one for each box or token.
    """
    kinds = Counter(map(label_text, cells()))
    pattern = re.escape(separator) if separator else None if None in kinds else _separator(kinds)
    if pattern is None and None not in kinds:
        return None

    def listed(cell: Any) -> list[Any] | None:
        if cell is None or isinstance(cell, list):
            return cell
        return [cell] if isinstance(cell, dict) else [*_cut(label_text(cell) or "", pattern)]

    lengths, is_binary, repeats = set(), True, False
    for own in (own for own in map(listed, cells()) if own is not None):
        if not all(type(x) in (str, bool) or (_is_whole(x) and x >= 0) for x in own):
            return None
        lengths.add(len(own))
        is_binary = is_binary and set(own) <= {0, 1}
        repeats = repeats or len(set(own)) < len(own)
    if is_binary and len(lengths) == 1 and max(lengths) > 1:
        return lambda cell: MultiHot(own) if (own := listed(cell)) else own
    return None if repeats and not is_named else listed


class MultiHot(list[Any]):
    """A cell that has a 0 or a 1 for every class."""


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _separator(labels: Counter[str | None]) -> str | None:
    """What stands between the labels of a cell, if cells hold several."""
    present = set(filter(None, labels))
    if present and all(map(SEVERAL.fullmatch, present)):
        several = [label for label in present if not label.isdigit()]
        if all(map(FRACTION.fullmatch, several)):  # "1,5" may be one and a half
            return None
        return r"[\s,;|\[\]]" if len(several) > 1 or len(present) < 4 else None
    if present and all(map(LIST.fullmatch, present)):
        return ","
    return None if any(map(FRACTION.fullmatch, present)) else combining_separator(present)


@functools.lru_cache(1 << 16)
def _cut(text: str, pattern: str | None) -> tuple[Any, ...]:
    if LIST.fullmatch(text) and (written := written_list(text)) is not None:
        return tuple(written)
    parts = [*filter(None, map(str.strip, re.split(pattern, text) if pattern else [text]))]
    return tuple(map(int, parts) if all(map(_WHOLE.fullmatch, parts)) else parts)


def labels_of(cell: list[Any]) -> Labels:
    own = [at for at, is_set in enumerate(cell) if is_set] if type(cell) is MultiHot else cell
    return tuple(label_text(int(x) if _is_whole(x) else x) or "" for x in own)


def list_classes(
    rows: Collection[Labels],
    names: Sequence[str] | None,
    as_written: bool,
    least: int,
    is_asked: bool,
) -> tuple[ClassIds, int]:
    """The ids of the labels, and the length of a multi-hot row, which is at `least` so long."""
    labels = Counter[str | None](label for row in rows for label in row if label)
    found = as_names(labels) if as_written and not names else class_ids(labels, names, single=True)
    if not found or labels.keys() - found.ids.keys():
        raise UsageError(
            "The lists of labels mix numbers with other values. If all are names, add --classes."
        )
    count = max(len(found.names), max(found.ids.values(), default=0) + 1, least)
    if count > _MOST_CLASSES:
        raise UsageError(
            f"The lists of labels need {count:,} classes, and a multi-hot row holds at most "
            f"{_MOST_CLASSES:,}. If they are ids with gaps, --classes numbers them afresh."
        )
    if count > _MOST_UNASKED_CLASSES and not is_asked:
        raise UsageError(f"To store all {count:,} classes, name their column with --label.")
    return found, count


def multi_hot(count: int, ids: Sequence[int]) -> bytes:
    """An npy file of float32, which the losses for several labels take as it is."""
    row = np.zeros(count, "<f4")
    row[list(ids)] = 1
    return _npy_header(count) + row.tobytes()


@functools.cache
def _npy_header(count: int) -> bytes:
    return encode_value("npy", np.zeros(count, "<f4"))[: -4 * count]
