"""Make, join and hash Arrow arrays. An error names the value that does not fit."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.errors import DataError
from wdsload.plan.hashing import scramble

Place = Callable[[int], str]  # a row's number -> its file and row, or its shard and key
TEXT = pa.large_string()  # a whole column of captions can pass 2 GiB
LONG_WHOLE = pa.decimal128(38, 0)  # for whole numbers beyond 64 bits

NUMBER = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))"

_WORD_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_to_json = json.JSONEncoder(default=str).encode
_HASHED_AT_ONCE = 2**15  # so that the work stays in the processor's cache


class _Document(pa.ExtensionScalar):
    def as_py(self, **_: object) -> Any:
        return None if self.value is None else json.loads(self.value.as_py())


class _DocumentType(pa.ExtensionType):
    """JSON text, which reaches Python as the value that it spells."""

    def __init__(self) -> None:
        super().__init__(TEXT, "wdsload.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_: object) -> "_DocumentType":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _Document


DOCUMENTS = _DocumentType()
pa.register_extension_type(DOCUMENTS)  # for a table that is saved with a selection


def documents(values: Sequence[object]) -> pa.Array:
    texts = [None if value is None else _to_json(value) for value in values]
    return DOCUMENTS.wrap_array(pa.array(texts, TEXT))


def is_number(kind: pa.DataType) -> bool:
    return is_whole(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_whole(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale <= 0)


def is_nested(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) or kind == DOCUMENTS


def type_name(kind: pa.DataType) -> str:
    if kind in (TEXT, pa.string(), DOCUMENTS):
        return "JSON" if kind == DOCUMENTS else "text"
    return str(kind).replace("large_", "").replace("item: ", "")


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
    elif pa.types.is_decimal(kind) and kind.precision <= 38:
        kind = pa.decimal128(kind.precision, kind.scale)
    values = values.cast(kind)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def as_floats(values: pa.Array) -> pa.Array:
    """The nearest to each number. Arrow's own cast makes 0.5700000000000001 of a decimal 0.57."""
    values = values.cast(TEXT) if pa.types.is_decimal(values.type) else values
    return values.cast(pa.float64(), safe=False)


def python_values(values: pa.Array) -> list[Any]:
    """A decimal becomes an int or a float, which a tensor can hold and a literal can equal."""
    if values.type == DOCUMENTS:
        return json.loads(f"[{','.join(values.storage.fill_null('null').to_pylist())}]")
    if not pa.types.is_decimal(values.type):
        return values.to_pylist()
    convert = int if is_whole(values.type) else float
    return [None if value is None else convert(value) for value in values.to_pylist()]


def concat(name: str, parts: Sequence[pa.Array], place: Place) -> pa.Array:
    """The parts in a type that holds them all. `place` counts rows over all the parts."""
    parts = unified(name, parts, place)
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def unified(name: str, parts: Sequence[pa.Array], place: Place) -> list[pa.Array]:
    kind, starts = pa.null(), np.cumsum([0, *map(len, parts)]).tolist()
    has_documents = any(part.type == DOCUMENTS for part in parts)
    for first, part in zip(starts, parts, strict=False):
        if part.type != kind and part.null_count < len(part):
            if (wider := DOCUMENTS if has_documents else common_type(kind, part.type)) is None:
                at = pc.index(part.is_valid(), True).as_py()
                raise misfit(name, part[at].as_py(), kind, place(first + at))
            kind = wider
    kind = parts[0].type if kind == pa.null() else kind
    return [
        part if part.type == kind else _widened(name, part, kind, place, first)
        for first, part in zip(starts, parts, strict=False)
    ]


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    if DOCUMENTS in (one, other):
        return DOCUMENTS
    if one != other and pa.uint64() in (one, other) and is_whole(one) and is_whole(other):
        return LONG_WHOLE
    schemas = [pa.schema([("value", each)]) for each in (one, other)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return None


def _widened(name: str, part: pa.Array, kind: pa.DataType, place: Place, first: int) -> pa.Array:
    if kind == DOCUMENTS:
        return documents(python_values(part))
    if part.null_count == len(part):
        return pa.nulls(len(part), kind)
    if not (pa.types.is_floating(kind) and is_number(part.type)):
        return part.cast(kind, safe=False)
    floats = as_floats(part).cast(kind, safe=False)
    if is_whole(part.type):
        limit = 2.0 ** (np.finfo(kind.to_pandas_dtype()).nmant + 1)
        for at in np.flatnonzero(abs(floats.fill_null(0).to_numpy()) >= limit).tolist():
            if (value := int(part[at].as_py())) != floats[at].as_py():
                raise DataError(
                    f"{place(first + at)}: {name!r} is {value}, but elsewhere the column has "
                    "floats, which would round that. Store it as whole numbers everywhere; in "
                    'pandas, a column with gaps needs dtype="Int64".'
                )
    return floats


def misfit(name: str, value: object, usual: pa.DataType, place: str) -> DataError:
    return DataError(
        f"{place}: {name!r} is {shown(value)}, but elsewhere the column is {type_name(usual)}. "
        "Give it one type, and write null where there is no value."
    )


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
    kind = values.type
    if pa.types.is_floating(kind):
        is_nan = pc.is_nan(values)
        return pc.if_else(is_nan, None, values) if is_nan.true_count else values
    if not _holds_floats(kind):
        return values
    values = pa.concat_arrays([values])  # the parts of a slice would not begin at its first row
    if pa.types.is_struct(kind):
        parts = [values.field(at) for at in range(kind.num_fields)]
    else:
        parts = [values.values]
    own = values.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(values), own, children=[*map(without_nan, parts)])


def _holds_floats(kind: pa.DataType) -> bool:
    parts = [kind.field(at).type for at in range(kind.num_fields)]
    return any(map(_holds_floats, parts)) or kind in (pa.float32(), pa.float64())


def hashes(values: pa.Array) -> np.ndarray:
    """64 bits for each value. Splits depend on them, so they must never change."""
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return scramble(values.cast(pa.int64(), safe=False).fill_null(0).to_numpy(), 0)
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        numbers = values.cast(pa.float64()).fill_null(0).to_numpy() + 0.0
        # 3.0 is 3, since one fraction among whole numbers changes the type of them all.
        is_round = (abs(numbers) < 2**63) & (numbers == np.trunc(numbers))
        whole = np.where(is_round, numbers, 0).astype(np.int64)
        return scramble(np.where(is_round, whole, numbers.view(np.int64)), 0)
    is_bytes = pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)
    values = values.cast(pa.large_binary() if is_bytes else TEXT)
    result = np.empty(len(values), np.uint64)
    for first in range(0, len(values), _HASHED_AT_ONCE):
        result[first : first + _HASHED_AT_ONCE] = _hash_bytes(values.slice(first, _HASHED_AT_ONCE))
    return result


def equal_rows(values: pa.Array) -> np.ndarray | None:
    """Text as a view of one item for each value, if all are equally long, as ids often are."""
    if values.type not in (TEXT, pa.large_binary()) or values.null_count or not len(values):
        return None
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset)
    length = int(bounds[1] - bounds[0])
    if not length or bounds[-1] - bounds[0] != length * len(values):
        return None
    if (bounds[1:] - bounds[:-1]).max() != length:
        return None
    return np.frombuffer(data, f"S{length}", len(values), int(bounds[0]))


def words_of(rows: np.ndarray) -> list[np.ndarray]:
    """Of `equal_rows`: each eight bytes as a number, the last filled up with zeros."""
    length = rows.itemsize
    if length < 8:
        return [rows.astype("S8").view("<u8")]
    words = [
        np.ndarray(len(rows), "<u8", rows, min(start, length - 8), (length,))
        for start in range(0, length, 8)
    ]
    return [*words[:-1], words[-1] >> np.uint64(-length % 8 * 8)]


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    result = scramble(np.array([rows.itemsize]), 0)
    for word in words_of(rows):
        result = scramble(result ^ word, 0)
    return result


def _hash_bytes(values: pa.Array) -> np.ndarray:
    """Eight bytes of every value at a time."""
    if (rows_alike := equal_rows(values)) is not None:
        return _hash_rows(rows_alike)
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
