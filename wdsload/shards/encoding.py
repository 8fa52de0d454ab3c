"""Turn a sample's values into the bytes that webdataset's decoders read back."""

import gzip
import io
import json
import numbers
import os
from pathlib import Path
from typing import Any

import numpy as np

from wdsload.errors import UsageError
from wdsload.shards.probe import IMAGE_TYPES, field_type

_INTEGER_TYPES = frozenset({"cls", "cls2", "class", "count", "index", "inx", "id"})
_IMAGE_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}


def encode_value(field: str, value: Any) -> bytes:
    """Bytes pass unchanged, text becomes UTF-8 and a Path is read. The rest goes by extension."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return Path(value).read_bytes()
    kind = field_type(field)
    if kind == "gz":
        return gzip.compress(encode_value(field.rpartition(".")[0], value), mtime=0)
    try:
        return _encode(kind, value)
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(
            f"The field {field!r} cannot store this {type(value).__name__}: {error}."
        ) from error


def _encode(kind: str, value: Any) -> bytes:
    if isinstance(value, str):
        if kind in IMAGE_TYPES:
            raise TypeError("give the image's bytes, or its file as a pathlib.Path")
        return value.encode()
    if type(value) is int and kind not in ("npy", "npz") and kind not in IMAGE_TYPES:
        return b"%d" % value
    if hasattr(value, "detach"):  # a tensor
        value = value.detach().cpu().numpy()
    if kind in ("json", "jsn"):
        return json.dumps(value, ensure_ascii=False, default=_plain).encode()
    if kind in IMAGE_TYPES:
        return _encode_image(kind, value)
    file = io.BytesIO()
    if kind == "npy":
        np.save(file, np.asarray(value), allow_pickle=False)
        return file.getvalue()
    if kind == "npz":
        arrays = {name: np.asarray(array) for name, array in dict(value).items()}
        if any(array.dtype.hasobject for array in arrays.values()):
            raise TypeError("arrays of Python objects would need pickle")
        np.savez(file, **arrays)  # type: ignore[arg-type]
        return file.getvalue()
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return b"%d" % int(value)
    if kind in _INTEGER_TYPES:
        raise TypeError("it holds one integer")
    raise TypeError("give bytes or text, or end the field's name in json, npy, npz, png or jpg")


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _encode_image(kind: str, value: Any) -> bytes:
    from PIL import Image

    if isinstance(value, np.ndarray):
        value = Image.fromarray(_pixels(value))
    if not isinstance(value, Image.Image):
        raise TypeError("give bytes, a PIL image or an array")
    image_format = Image.registered_extensions().get(f".{kind}", "")
    if image_format not in Image.SAVE:
        raise ValueError(f"Pillow does not write {kind}")
    options = dict(_IMAGE_OPTIONS.get(image_format, {}))
    if exif := value.info.get("exif"):  # without it, a photo would lose its orientation
        options["exif"] = exif
    file = io.BytesIO()
    value.save(file, image_format, **options)
    return file.getvalue()


def _pixels(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (3, 4)):
        raise ValueError(f"an image is HxW, HxWx3 or HxWx4, not {array.shape}")
    if array.dtype.kind == "f":
        if not (array.min() > -0.001 and array.max() < 1.001):
            raise ValueError("a float image has values from 0 to 1")
        return np.rint(array.clip(0, 1) * 255).astype(np.uint8)
    if array.dtype not in (np.uint8, np.uint16, np.bool_):
        raise ValueError(f"an image is uint8, uint16 or float, not {array.dtype}")
    return array
