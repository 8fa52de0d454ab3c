"""Make, join and hash Arrow arrays. An error names the value that does not fit."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.errors import DataError
from wdsload.plan.hashing import scramble

Place = Callable[[int], str]  # a row's number -> its file and row, or its shard and key
TEXT = pa.large_string()  # a whole column of captions can pass 2 GiB

NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))"

_WORD_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_HASHED_AT_ONCE = 2**15  # so that the work stays in the processor's cache


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def type_name(kind: pa.DataType) -> str:
    return "text" if kind == TEXT else str(kind).replace("large_", "").replace("item: ", "")


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def plain(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, with one type for each kind of value, however its file encoded it."""
    kind = values.type
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if kind in (pa.string(), pa.string_view()):
        kind = TEXT
    elif kind in (pa.binary(), pa.binary_view()):
        kind = pa.large_binary()
    elif kind == pa.float16():
        kind = pa.float32()
    elif pa.types.is_decimal(kind):
        kind = pa.float64()
    values = values.cast(kind)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def from_values(name: str, values: Sequence[object], place: Place) -> pa.Array:
    """Parsed JSON values as one column."""

    def convert(stop: int) -> pa.Array | None:
        try:
            array = pa.array(values[:stop])
        except (pa.ArrowException, OverflowError, UnicodeError):
            return None
        # Arrow would read true as 1.0 among fractions.
        has_bools = is_number(array.type) and bool in map(type, values[:stop])
        return None if has_bools else array

    if (array := convert(len(values))) is not None:
        return plain(array)
    fitting, failing = 0, len(values)
    while failing - fitting > 1:
        middle = (fitting + failing) // 2
        fitting, failing = (fitting, middle) if convert(middle) is None else (middle, failing)
    kind = pa.array(values[:fitting]).type
    cause = "no column can hold" if kind == pa.null() else f"is not {type_name(kind)}, as before it"
    raise DataError(
        f"{place(fitting)}: {name!r} is {shown(values[fitting])}, which {cause}. Give a column one "
        "type, and write null where there is no value."
    )


def concat(name: str, parts: Sequence[pa.Array], place: Place) -> pa.Array:
    """The parts in a type that holds them all. `place` counts rows over all the parts."""
    parts = unified(name, parts, place)
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def unified(name: str, parts: Sequence[pa.Array], place: Place) -> list[pa.Array]:
    kind, row = pa.null(), 0
    for part in parts:
        if part.type != kind and part.null_count < len(part):
            schemas = [pa.schema([("value", each)]) for each in (kind, part.type)]
            try:
                kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
            except pa.ArrowException:
                at = pc.index(part.is_valid(), True).as_py()
                raise DataError(
                    f"{place(row + at)}: {name!r} is {shown(part[at].as_py())}, of type "
                    f"{type_name(part.type)}, but before it the column is {type_name(kind)}. Give "
                    "it one type everywhere."
                ) from None
        row += len(part)
    kind = parts[0].type if kind == pa.null() else kind
    return [
        pa.nulls(len(part), kind) if part.null_count == len(part) else part.cast(kind, safe=False)
        for part in parts
    ]


def take(values: pa.Array, rows: np.ndarray) -> pa.Array:
    """These rows; null for a negative one."""
    is_absent = rows < 0
    return values.take(pa.array(rows, mask=is_absent if is_absent.any() else None))


def is_true(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def looks_numeric(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    return pc.match_substring_regex(texts, rf"^\s*{NUMBER}\s*$")


def first_non_number(values: pa.Array | pa.ChunkedArray) -> int:
    """The row that most likely keeps a column from being one of numbers."""
    at = pc.index(looks_numeric(values), False).as_py() if values.type == TEXT else -1
    return at if at >= 0 else max(pc.index(values.is_valid(), True).as_py(), 0)


def without_nan(values: pa.Array) -> pa.Array:
    """With null for NaN, which is how pandas writes it, and which SQL ranks above all numbers."""
    if pa.types.is_floating(values.type) and pc.any(is_nan := pc.is_nan(values)).as_py():
        return pc.if_else(is_nan, None, values)
    return values


def hashes(values: pa.Array) -> np.ndarray:
    """64 bits for each value. Splits depend on them, so they must never change."""
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return scramble(values.cast(pa.int64(), safe=False).fill_null(0).to_numpy(), 0)
    if pa.types.is_floating(kind):
        numbers = values.cast(pa.float64()).fill_null(0).to_numpy() + 0.0
        # 3.0 is 3, since one fraction among whole numbers changes the type of them all.
        is_whole = (abs(numbers) < 2**63) & (numbers == np.trunc(numbers))
        whole = np.where(is_whole, numbers, 0).astype(np.int64)
        return scramble(np.where(is_whole, whole, numbers.view(np.int64)), 0)
    is_bytes = pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)
    values = values.cast(pa.large_binary() if is_bytes else TEXT)
    result = np.empty(len(values), np.uint64)
    for first in range(0, len(values), _HASHED_AT_ONCE):
        result[first : first + _HASHED_AT_ONCE] = _hash_bytes(values.slice(first, _HASHED_AT_ONCE))
    return result


def _hash_bytes(values: pa.Array) -> np.ndarray:
    """Eight bytes of every value at a time."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset)
    padded = (data[int(bounds[0]) : int(bounds[-1])].to_pybytes() if data else b"") + bytes(8)
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts, left = bounds[:-1] - bounds[0], np.diff(bounds)
    result = scramble(left, 0)
    rows: slice | np.ndarray = slice(None)
    while len(starts):
        word = words[starts] & _WORD_MASKS.take(left, mode="clip")
        result[rows] = scramble(result[rows] ^ word, 0)
        starts, left = starts + 8, left - 8
        if not (goes_on := left > 0).all():
            rows = np.flatnonzero(goes_on) if isinstance(rows, slice) else rows[goes_on]
            starts, left = starts[goes_on], left[goes_on]
    return result
