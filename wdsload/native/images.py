"""Open, check and rewrite one encoded image. The format is told by content, never by name."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from wdsload.errors import DataError, UsageError
from wdsload.native import extension, reference
from wdsload.native.structure import PNG_START

# MCUs (squares of 8 or 16 pixels) between the restart markers that tile_jpeg writes.
RESTART_INTERVAL = 8

_UPRIGHT, _TRIMMED, _AS_STORED = range(3)  # As in binding.c.

Result = TypeVar("Result")


def open_image(data: Any, *, upright: bool = True) -> Image.Image:
    """Decode to RGB: upright unless told not to, with alpha on white and 16 bits scaled to 8.

    Raises DataError if the image is truncated, corrupt or over MAX_PIXELS.
    """
    decoded = _decode_in_kernel(data, _UPRIGHT if upright else _AS_STORED)
    return decoded or reference.open_image(bytes(data), upright)


def open_stored(data: Any) -> np.ndarray:
    """The stored numbers as [height, width] or with channels: not turned, composited or scaled."""
    return reference.open_stored(bytes(data))


def mask_dtype(data: Any) -> type[np.integer]:
    """uint8 for a mask of up to 8 bits, else int32, since torch can do little with uint16."""
    header = bytes(data[: reference.PNG_DEPTH_AT + 1])
    if header.startswith(PNG_START):
        return np.int32 if header[-1] == 16 else np.uint8
    return reference.mask_dtype(bytes(data))


def open_trimmed(data: Any) -> Image.Image:
    """As `open_image`, cropped to the pixels that are not pure white. A blank image stays whole."""
    is_png = bytes(data[: len(PNG_START)]) == PNG_START
    trimmed = _decode_in_kernel(data, _TRIMMED) if is_png else None
    return trimmed or reference.trim(open_image(data))


def check_image(data: Any, *, decode: bool = False) -> tuple[int, int]:
    """The upright width and height, or a DataError that says what is wrong.

    Without `decode`, only the structure is read where that is possible: a JPEG's markers, a PNG's
    chunks and checksums, a WebP's header.
    """
    size = _call(extension.kernel.check, data, decode) if extension.available() else None
    return size or reference.check_image(bytes(data), decode)


def tile_jpeg(data: Any) -> bytes:
    """Rewrite a JPEG as baseline with restart markers, so that a crop decodes only its own part.

    Pixels and metadata stay the same. Anything else comes back unchanged.
    """
    if not extension.available():
        raise UsageError(f"Tiling JPEGs needs wdsload's C kernel, but {extension.why_missing}.")
    return _call(extension.kernel.tile_jpeg, data, RESTART_INTERVAL) or bytes(data)


def _decode_in_kernel(data: Any, manner: int) -> Image.Image | None:
    decoded = _call(extension.kernel.decode, data, manner) if extension.available() else None
    if decoded is None:
        return None
    width, height, pixels = decoded
    if len(pixels) == width * height:
        return Image.frombuffer("L", (width, height), pixels, "raw", "L", 0, 1).convert("RGB")
    return Image.frombytes("RGB", (width, height), pixels, "raw", "RGBX")


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return function(*arguments)
    except extension.kernel.BadImage as error:
        raise DataError(str(error)) from None
