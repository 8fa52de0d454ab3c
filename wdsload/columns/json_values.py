"""Parsed JSON as Arrow columns. Objects are kept as their text, so each keeps its own keys."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays
from wdsload.columns.arrays import DOCUMENTS
from wdsload.errors import DataError

_FEW_KEYS = 64


def from_values(name: str, values: Sequence[object], place: arrays.Place) -> pa.Array:
    if (array := _plain(values)) is not None:
        return array
    if not {list, dict}.isdisjoint(map(type, values)):
        return arrays.documents(values)
    kinds = [float if type(value) is int else type(value) for value in values]
    [(usual, _)] = Counter(kind for kind in kinds if kind is not type(None)).most_common(1)
    for row in (row for row, kind in enumerate(kinds) if kind not in (usual, type(None))):
        raise arrays.misfit(name, values[row], pa.array([usual()]).type, place(row))
    fitting, failing = 0, len(values)
    while failing - fitting > 1:
        middle = (fitting + failing) // 2
        fits = _plain(values[:middle]) is not None
        fitting, failing = (middle, failing) if fits else (fitting, middle)
    raise DataError(
        f"{place(fitting)}: {name!r} is {arrays.shown(values[fitting])}, but no type holds both "
        "that and the other values exactly. Write ids as text, and all text as valid Unicode."
    )


def from_texts(name: str, texts: pa.Array, place: arrays.Place) -> pa.Array:
    """A column from the JSON text of each value."""
    documents = DOCUMENTS.wrap_array(pc.if_else(pc.equal(texts, "null"), None, texts))
    if pc.starts_with(texts, "{").true_count or pc.starts_with(texts, "[{").true_count:
        return documents  # with no need to parse them
    return from_values(name, arrays.python_values(documents), place)


def as_structs(values: pa.Array, is_exact: bool) -> pa.Array:
    """Objects as structs, where that is cheap. Unless `is_exact`, a key that one lacks is null."""
    if values.type != DOCUMENTS:
        return values
    parsed = arrays.python_values(values)
    objects = list(_objects(parsed))
    keys = {key for each in objects for key in each}
    if len(keys) > _FEW_KEYS and len(keys) * len(parsed) > 4 * sum(map(len, objects)):
        return values
    try:
        structs = pa.array(parsed)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return values
    return values if not keys or (is_exact and structs.to_pylist() != parsed) else structs


def _plain(values: Sequence[object]) -> pa.Array | None:
    """None if they hold objects, or if one type would change some of them."""
    leaves, kinds = values, set(map(type, values)) - {type(None)}
    while kinds == {list}:
        leaves = list(itertools.chain.from_iterable(filter(None, leaves)))  # type: ignore[arg-type]
        kinds = set(map(type, leaves)) - {type(None)}
    if dict in kinds or (len(kinds) > 1 and kinds != {int, float}):
        return None
    for kind in (None, arrays.LONG_WHOLE) if kinds == {int} and leaves is values else (None,):
        try:
            return arrays.plain(pa.array(values, kind))
        except (pa.ArrowException, OverflowError, UnicodeError):
            continue
    return None


def _objects(values: list[Any]) -> Iterator[dict[str, Any]]:
    waiting = values.copy()
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
