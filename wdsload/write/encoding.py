"""Turn a sample's values into bytes that read back as those values, or refuse them."""

import gzip
import io
import json
import numbers
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsload.errors import UsageError
from wdsload.format.media_headers import IMAGE_TYPES, VISUAL_TYPES, field_type
from wdsload.format.npy_types import BFLOAT16

if TYPE_CHECKING:
    from PIL import Image

_INTEGER_TYPES = frozenset({"cls", "cls2", "class", "count", "index", "inx", "id"})
_BINARY_TYPES = VISUAL_TYPES | {"npy", "npz"}
_IMAGE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100},
    "WEBP": {"lossless": True, "exact": True},
}
# Any other pair of format and mode is read back and compared.
_KNOWN_TO_HOLD = {"PNG": ("1", "L", "P", "RGB", "RGBA", "I;16"), "JPEG": ("L", "RGB", "CMYK")}
_LOSSY_FORMATS = ("JPEG", "AVIF")
_ORIENTATION = 0x0112
_CONVERTED_KEY = re.compile(r'"(-?[\d.e+-]+|true|false|null)": ')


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
        if kind in _BINARY_TYPES:
            raise TypeError("give the file's bytes, or its path as a pathlib.Path")
        return value.encode()
    if type(value) is int and kind not in _BINARY_TYPES:
        return b"%d" % value
    if kind in ("json", "jsn"):
        text = json.dumps(value, ensure_ascii=False, default=_plain)
        if _CONVERTED_KEY.search(text):
            json.loads(text, object_pairs_hook=_refuse_equal_keys)
        return text.encode()
    file = io.BytesIO()
    if kind == "npy":
        np.save(file, _array(value), allow_pickle=False)
        return file.getvalue()
    if kind == "npz":
        arrays = {name: _array(array) for name, array in dict(value).items()}
        if any(array.dtype.hasobject for array in arrays.values()):
            raise TypeError("arrays of Python objects would need pickle")
        if taken := arrays.keys() & {"file", "allow_pickle"}:
            raise ValueError(f"NumPy stores no array under the name {min(taken)!r}")
        np.savez(file, **arrays)  # type: ignore[arg-type]
        return file.getvalue()
    if hasattr(value, "detach"):  # a tensor
        value = value.detach().cpu()
        value = (
            value.float() if value.is_floating_point() and value.itemsize < 4 else value
        ).numpy()
    if kind in IMAGE_TYPES:
        return _encode_image(kind, value)
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = _array(value).item()
    if isinstance(value, numbers.Integral) and kind not in _BINARY_TYPES:
        return b"%d" % int(value)
    if kind in _INTEGER_TYPES:
        raise TypeError("it holds one integer")
    raise TypeError("give bytes or text, or end the field's name in json, npy, npz, png or jpg")


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        import torch

        tensor = value.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(BFLOAT16)
        return tensor.numpy(force=True)
    if np.ma.is_masked(value):
        raise ValueError("its mask would be lost. Store the data and the mask apart")
    array = np.asarray(value)
    if isinstance(value, list | tuple) and array.dtype.kind in "SUf":
        items = np.asarray(value, object).ravel().tolist()
        if any(a != b and a == a for a, b in zip(items, array.ravel().tolist(), strict=True)):
            raise ValueError(f"its items would change as one array of {array.dtype}. Use json")
    return array


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")


def _refuse_equal_keys(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("JSON's keys are text, and two of these keys would be the same text")


def _encode_image(kind: str, value: Any) -> bytes:
    from PIL import Image

    from wdsload.native.raw_pixels import with_whole_palette

    image_format = Image.registered_extensions().get(f".{kind}", "")
    if isinstance(value, np.ndarray):
        value = Image.fromarray(_pixels(_array(value), image_format in _LOSSY_FORMATS))
    if not isinstance(value, Image.Image):
        raise TypeError("give bytes, a PIL image or an array")
    if image_format not in Image.SAVE:
        raise ValueError(f"Pillow does not write {kind}")
    if getattr(value, "n_frames", 1) > 1 and value.format != "MPO":  # a photo with its preview
        raise ValueError("only one frame would be kept. Give the file's bytes, or image.copy()")
    options = dict(_IMAGE_OPTIONS.get(image_format, {}))
    if image_format == "GIF" and value.mode in ("L", "P"):
        options["optimize"] = False  # which would renumber a mask's ids
    if exif := value.info.get("exif"):  # without it, a photo would lose its orientation
        options["exif"] = exif
    file = io.BytesIO()
    with_whole_palette(value).save(file, image_format, **options)
    if "transparency" in value.info or value.mode not in _KNOWN_TO_HOLD.get(image_format, ()):
        with Image.open(file) as stored:
            if loss := _loss(value, stored):
                raise ValueError(f"{kind} does not hold {loss}")
    return file.getvalue()


def _loss(given: "Image.Image", stored: "Image.Image") -> str | None:
    """What the stored image lacks, and a way to keep it."""
    if given.info.get("exif") and given.getexif().get(_ORIENTATION, 1) != 1:
        if stored.getexif().get(_ORIENTATION, 1) == 1:
            return "its EXIF orientation. Use png, or turn it with ImageOps.exif_transpose"
        if stored.format == "TIFF":  # which Pillow reads turned, and which holds any pixels
            return None
    if given.mode == "P" and not np.array_equal(np.asarray(given), np.asarray(stored)):
        return 'the indices of a palette. Use png for a mask, or image.convert("RGB") for a picture'
    is_lossy = stored.format in _LOSSY_FORMATS
    if given.mode.startswith(("I", "F")):
        pixels = np.asarray(given)
        read = np.asarray(stored.convert("L") if stored.mode in ("P", "RGB") else stored)
        if is_lossy or not np.array_equal(pixels, read, equal_nan=True):
            return f"these {pixels.dtype} values. Use npy, or png for uint16"
        return None
    before, after = np.asarray(given.convert("RGBA")), np.asarray(stored.convert("RGBA"))
    if before[..., 3].min() < 255 and not (
        stored.has_transparency_data if is_lossy else np.array_equal(before[..., 3], after[..., 3])
    ):
        return "its transparency. Use png or webp"
    return None if is_lossy or np.array_equal(before, after) else "all its colours. Use png or webp"


def _pixels(array: np.ndarray, is_lossy: bool) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and not (array.ndim == 3 and array.shape[2] in (3, 4)):
        raise ValueError(f"an image is HxW, HxWx3 or HxWx4, not {array.shape}")
    if array.dtype.kind == "f":
        if not (array.min() > -0.001 and array.max() < 1.001):
            raise ValueError("a float image has values from 0 to 1. Use npy for others")
        levels = array.clip(0, 1) * np.float32(255)
        rounded = np.rint(levels)
        # Colours are a picture, which has 8 bits. One channel may be depth or a probability.
        if array.ndim == 2 and not is_lossy and _is_rounded(array, levels - rounded):
            raise ValueError(
                "its values would be rounded to 256 levels. Use npy to keep them, or for a grey "
                'picture give (array * 255).round().astype("uint8")'
            )
        return rounded.astype(np.uint8)
    if array.dtype != np.uint8 and (array.ndim == 3 or array.dtype not in (np.uint16, np.bool_)):
        raise ValueError(
            f"an image is uint8 or float, or one channel of uint16 or bool, not {array.dtype}. "
            "Use npy"
        )
    return array


def _is_rounded(array: np.ndarray, errors: np.ndarray) -> bool:
    """Whether the values are more than levels that their type cannot hold exactly."""
    return bool(abs(errors).max() > max(255 * float(np.finfo(array.dtype).eps), 0.001))
