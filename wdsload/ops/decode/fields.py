"""Decode a field by its type, as webdataset names them. Pickles are decoded only on request."""

import functools
import gzip
import io
import json
import math
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsload import native
from wdsload.errors import DataError, Error, UsageError
from wdsload.format.media_headers import (
    IMAGE_TYPES,
    INTEGER_TYPES,
    JSON_TYPES,
    TEXT_TYPES,
    VIDEO_TYPES,
    field_type,
)
from wdsload.format.npy_types import BFLOAT16
from wdsload.ops.decode.handlers import PICKLE_TYPES, WholeDecoder
from wdsload.ops.decode.video import Video
from wdsload.spec.stages import Decode

if TYPE_CHECKING:
    import torch

_WEBDATASET_TYPES = frozenset({"mp", "msg", "cbor", "ten", "tb"})
MAX_UNPACKED_BYTES = 2**30
MAX_JSON_DEPTH = 256  # a deeper value could not be sent between processes
_NESTING = np.zeros(256, np.int8)
_NESTING[[*b"[{]}"]] = 1, 1, -1, -1
_NOT_BRACKETS = bytes(np.flatnonzero(_NESTING == 0).tolist())


def pickle_refusal(field: str) -> UsageError:
    return UsageError(
        f"Field {field!r} is a pickle, and decoding one runs code from the shard. If you trust "
        f"the data, pass decode(..., allow_pickle=True); to keep its bytes, name it as "
        f"({field!r}, bytes)."
    )


def decode_field(field: str, data: bytes, options: Decode) -> Any:
    """Damaged data raises DataError. What a handler raises is passed on."""
    if options.handlers and isinstance(options.handlers[0], WholeDecoder):
        return options.handlers[0](f".{field}", data)
    if field.endswith(".gz"):
        return decode_field(field.removesuffix(".gz"), _checked(_gunzip, "gzip", data), options)
    kind = field_type(field)
    if kind in PICKLE_TYPES and not options.allow_pickle:
        return data
    for handler in options.handlers:
        result = handler(f".{field}", data)
        if type(result).__name__ == "Continue":  # webdataset's way to rewrite a field
            field, data = result.key.removeprefix("."), result.data
            kind = field_type(field)
            if kind in PICKLE_TYPES and not options.allow_pickle:
                return data
        elif result is not None:
            return result
    decoder = _decoder(kind, options.allow_pickle)
    return data if decoder is None else _checked(decoder, kind, data)


def _decoder(kind: str, allow_pickle: bool) -> Callable[[bytes], Any] | None:
    if kind in IMAGE_TYPES:
        return native.open_image
    if kind in VIDEO_TYPES:
        return Video
    if kind in TEXT_TYPES:
        return bytes.decode
    if kind in INTEGER_TYPES:
        return int
    if kind in _WEBDATASET_TYPES or (kind in PICKLE_TYPES and allow_pickle):
        from webdataset.autodecode import decoders

        return decoders[kind]
    if kind in ("npy", "npz"):
        return functools.partial(_npy if kind == "npy" else _npz, allow_pickle=allow_pickle)
    return _json if kind in JSON_TYPES else None


def _checked(decoder: Callable[[bytes], Any], kind: str, data: bytes) -> Any:
    try:
        return decoder(data)
    except Error:
        raise
    except ImportError as error:
        raise UsageError(
            f"Decoding {kind!r} fields needs the package {error.name}: pip install {error.name}"
        ) from error
    except Exception as error:
        raise DataError(f"it is not valid {kind} data ({str(error)[:200]})") from error


def _json(data: bytes) -> Any:
    value = json.loads(data)
    brackets = data.translate(None, _NOT_BRACKETS)
    if len(brackets) > MAX_JSON_DEPTH < _NESTING[np.frombuffer(brackets, np.uint8)].cumsum().max():
        level = [value] if isinstance(value, dict | list) else []  # those may have been in strings
        for _ in range(MAX_JSON_DEPTH):
            parts = (each.values() if isinstance(each, dict) else each for each in level)
            level = [each for part in parts for each in part if isinstance(each, dict | list)]
        if level:
            raise DataError(f"it is nested more than {MAX_JSON_DEPTH} deep")
    return value


def _gunzip(data: bytes) -> bytes:
    unpacked = gzip.GzipFile(fileobj=io.BytesIO(data))
    pieces, size = [], 0
    while piece := unpacked.read(2**20):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_UNPACKED_BYTES:
            raise zlib.error(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")
    return b"".join(pieces)


def _npy(data: bytes, allow_pickle: bool) -> "np.ndarray | torch.Tensor":
    arrays = npy_rows(np.frombuffer(data, np.uint8)[None])
    if arrays is None:  # not np.load, which takes any file without the magic for a pickle
        return _own_type(np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle))
    return arrays[0, ...]


def _npz(data: bytes, allow_pickle: bool) -> "dict[str, np.ndarray | torch.Tensor]":
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=allow_pickle) as archive:
        assert archive.zip is not None
        if sum(member.file_size for member in archive.zip.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")
        return {name: _own_type(array) for name, array in archive.items()}


def _own_type(array: np.ndarray) -> "np.ndarray | torch.Tensor":
    """A tensor for bfloat16, which numpy lacks."""
    if not isinstance(array, np.ndarray) or array.dtype != BFLOAT16:
        return array
    import torch

    return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)


def npy_rows(files: np.ndarray) -> np.ndarray | None:
    """Decode .npy files, one a row, at once. None unless they are numeric and share a header."""
    head = files[0, :4096].tobytes()
    length = 10 + int.from_bytes(head[8:10], "little")
    layout = _npy_layout(head[:length])
    if layout is None:
        return None
    shape, is_fortran, dtype = layout
    if files.shape[1] != length + math.prod(shape) * dtype.itemsize:
        return None
    if files[:, :length].tobytes() != head[:length] * len(files):
        return None
    arrays = files[:, length:].view(dtype)
    if is_fortran:
        arrays = arrays.reshape(len(files), *shape[::-1]).transpose(0, *range(len(shape), 0, -1))
    return arrays.reshape(len(files), *shape).astype(dtype.newbyteorder("="), order="C")


_npy_layouts: dict[bytes, Any] = {}


def _npy_layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype] | None:
    if (layout := _npy_layouts.get(header)) is not None:
        return layout
    stream = io.BytesIO(header)
    try:
        if np.lib.format.read_magic(stream) != (1, 0):
            return None
        layout = np.lib.format.read_array_header_1_0(stream)
    except Exception:  # numpy's own reader then names the fault
        return None
    if layout[2].kind not in "biufc" or min(layout[0], default=1) <= 0:
        return None
    if len(_npy_layouts) < 1024:
        _npy_layouts[header] = layout
    return layout


def integer_rows(data: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """Decode many integers at once. None unless they are all plain digits."""
    longest = int(sizes.max())
    if sizes.min() < 1 or longest > 18:
        return None
    numbers = np.zeros(len(sizes), np.int64)
    for place in range(longest):
        digits = data.take(offsets + np.minimum(place, sizes - 1)) - np.uint8(ord("0"))
        if digits.max() > 9:
            return None
        numbers = np.where(place < sizes, numbers * 10 + digits, numbers)
    return numbers
