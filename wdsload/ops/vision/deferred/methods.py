"""The calls of Pillow's methods that the kernel can do later.

Each function has its method's arguments, and gives the result's look, or None to leave the call and
its errors to Pillow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from wdsload import native
from wdsload.native import Edit
from wdsload.ops.vision.deferred.looks import Look

_FILTERS = {int(Image.Resampling[name.upper()]): at for at, name in enumerate(native.FILTERS[:5])}
_WARPING = Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_FLIPS: dict[int, tuple[int, int]] = {
    Image.Transpose.FLIP_LEFT_RIGHT: (1, 0),
    Image.Transpose.FLIP_TOP_BOTTOM: (0, 1),
    Image.Transpose.ROTATE_180: (1, 1),
}
_MOST_PIXELS = 2**26  # past this, Pillow has warnings of its own to give
_LARGEST_VALUE = 2**21  # within what the kernel's edits take
_LARGEST_BLUR = 50  # wider, the kernel's 15-bit weights are too coarse
_WHOLE, _REAL, _LISTS = (int, np.integer), (int, float, np.integer), (tuple, list)
_LEVELS = bytes(range(256))
# The tables of ImageOps.solarize, invert and posterize.
_TABLES = {_LEVELS[:at] + _LEVELS[::-1][at:]: (Edit.SOLARIZE, at) for at in range(257)} | {
    bytes(level & 0xFF00 >> bits for level in _LEVELS): (Edit.POSTERIZE, bits) for bits in range(8)
}


def is_modest(number: Any) -> bool:
    return isinstance(number, _REAL) and abs(float(number)) < _LARGEST_VALUE


def _are_modest(numbers: Any, count: int) -> bool:
    return isinstance(numbers, _LISTS) and len(numbers) == count and all(map(is_modest, numbers))


def as_size(given: Any) -> tuple[int, int] | None:
    if not (isinstance(given, _LISTS) and len(given) == 2):
        return None
    if not (isinstance(given[0], _WHOLE) and isinstance(given[1], _WHOLE)):
        return None
    width, height = int(given[0]), int(given[1])
    fits = 0 < width < 2**16 and 0 < height < 2**16 and width * height <= _MOST_PIXELS
    return (width, height) if fits else None


def _copy(look: Look) -> Look:
    return look


def _convert(look: Look, mode: object = None, *others: Any, **options: Any) -> Look | None:
    return look if mode == "RGB" and not (others or options) else None


def _crop(look: Look, box: Any = None) -> Look | None:
    if not _are_modest(box, 4) or any(edge % 1 == 0.5 for edge in box):
        return None  # Pillow's versions round a half differently
    left, top, right, bottom = map(round, box)
    size = as_size((right - left, bottom - top))
    return size and look.cropped(left, top, *size)


def _resize(
    look: Look, size: Any, resample: Any = None, *others: Any, **options: Any
) -> Look | None:
    chosen = Image.Resampling.BICUBIC if resample is None else resample
    is_plain = not (others or options) or all(v is None for v in (*others, *options.values()))
    if is_plain and isinstance(chosen, int) and chosen in _FILTERS and (size := as_size(size)):
        return look.resized(size, _FILTERS[chosen])
    return None


def _transpose(look: Look, method: Any) -> Look | None:
    return look.flipped(*_FLIPS[method]) if isinstance(method, int) and method in _FLIPS else None


def _filter(look: Look, filter: Any) -> Look | None:
    radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
    if isinstance(radius, int | float) and 0 < radius < _LARGEST_BLUR:
        return look.edited(Edit.PILLOW_BLUR, radius)
    return None


def _point(look: Look, lut: Any, mode: object = None) -> Look | None:
    if mode is not None or type(lut) is not list:
        return None
    try:
        tables = bytes(lut)
    except (TypeError, ValueError):  # Pillow rounds and clips them
        return None
    edit = _TABLES.get(tables[:256]) if tables == tables[:256] * 3 else None
    return edit and look.edited(*edit)


def _transform(
    look: Look,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = Image.Resampling.NEAREST,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Look | None:
    """`Image.rotate` comes here too."""
    colour = (0, 0, 0) if fillcolor is None else fillcolor
    is_colour = type(colour) is tuple and len(colour) == 3
    is_colour = is_colour and all(type(level) is int and 0 <= level < 256 for level in colour)
    is_known = method == Image.Transform.AFFINE and resample in _WARPING and fill == 1
    if is_known and is_colour and _are_modest(data, 6) and (size := as_size(size)):
        return look.edited(Edit.AFFINE, *data, _FILTERS[resample], *colour, *size, size=size)
    return None


NOTED_METHODS: dict[str, Callable[..., Look | None]] = {
    "convert": _convert,
    "copy": _copy,
    "crop": _crop,
    "filter": _filter,
    "point": _point,
    "resize": _resize,
    "transform": _transform,
    "transpose": _transpose,
}
