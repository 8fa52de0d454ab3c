"""Decode, crop, resize, flip and normalise images straight into a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from wdsload.errors import DataError, UsageError
from wdsload.native import extension, reference
from wdsload.native.view import View

# In the order of the kernel's Filter. The last two pick the pixels that torch's modes do.
FILTERS = (
    *("nearest", "box", "bilinear", "bicubic", "lanczos", "area"),
    *("tensor-nearest", "tensor-nearest-exact"),
)

PerChannel = float | Sequence[float] | np.ndarray | None
Options = tuple[Any, ...]


def render(
    data: Any,
    offsets: np.ndarray,
    sizes: np.ndarray,
    views: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
    *,
    filter: str = "bilinear",
    channels: int = 3,
    planar: bool = True,
    scale: PerChannel = None,
    bias: PerChannel = None,
    fill: int = 0,
    fast_scale: bool = False,
) -> dict[int, str]:
    """Write `View` i of the image at `data[offsets[i]:][:sizes[i]]` to `out.flat[out_offsets[i]:]`.

    `out` is contiguous: uint8 for levels, or float32 for `level * scale + bias`. An image is laid
    out as CHW if `planar`, else HWC. `fast_scale` lets a JPEG that shrinks a lot be decoded at a
    reduced size. Returns the cause for each row that failed; its part of `out` may hold anything.
    """
    options = _options(filter, channels, planar, fill, fast_scale, scale, bias)
    offsets = np.ascontiguousarray(offsets, np.int64)
    sizes = np.ascontiguousarray(sizes, np.int64)
    views = np.ascontiguousarray(views, np.int32)
    out_offsets = np.ascontiguousarray(out_offsets, np.int64)
    run = extension.kernel.render if extension.available() else _leave_all_to_pillow
    try:
        unfinished = run(data, offsets, sizes, views, out, out_offsets, options)
    except ValueError as error:
        raise UsageError(f"render: {error}") from None

    failures = {}
    for row, cause in unfinished.items():
        if cause is None:
            encoded = memoryview(data).cast("B")[offsets[row] :][: max(sizes[row], 0)]
            target = out.reshape(-1)[out_offsets[row] :]
            cause = _render_foreign(bytes(encoded), views[row], target, options)
        if cause is not None:
            failures[row] = cause
    return failures


def render_pixels(
    pixels: np.ndarray,
    view: Sequence[int] | np.ndarray,
    out: np.ndarray,
    *,
    filter: str = "bilinear",
    channels: int = 3,
    planar: bool = True,
    scale: PerChannel = None,
    bias: PerChannel = None,
    fill: int = 0,
    fast_scale: bool = False,
) -> None:
    """As `render`, for one decoded image: uint8, grey or RGB, HWC, with any strides."""
    options = _options(filter, channels, planar, fill, fast_scale, scale, bias)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise UsageError(f"Expected uint8 grey or RGB pixels, not {pixels.dtype} {pixels.shape}.")
    numbers = np.ascontiguousarray(view, np.int32)
    try:
        if cause := _misfit(pixels.shape[1], pixels.shape[0], numbers):
            raise ValueError(cause)
        if extension.available():
            extension.kernel.render_pixels(pixels, numbers, out, options)
        else:
            _check_output(out, 0, numbers, channels)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            _render_in_pillow(image, numbers, out.reshape(-1), options)
    except ValueError as error:
        raise UsageError(f"render_pixels: {error}") from None


def _options(
    filter: str,
    channels: int,
    planar: bool,
    fill: int,
    fast_scale: bool,
    scale: PerChannel,
    bias: PerChannel,
) -> Options:
    if filter not in FILTERS:
        raise UsageError(f"The filter must be one of {', '.join(FILTERS)}, not {filter!r}.")
    if channels not in (1, 3) or not 0 <= fill <= 255:
        raise UsageError(f"Expected 1 or 3 channels and a fill of 0-255, not {channels}, {fill}.")
    scales, biases = _three(scale, 1.0), _three(bias, 0.0)
    return (FILTERS.index(filter), channels, planar, fill, fast_scale, *scales, *biases)


def _three(values: Any, default: float) -> Sequence[float]:
    if values is None:
        return (default,) * 3
    if type(values) is tuple and len(values) == 3:
        return values
    if isinstance(values, np.ndarray | np.generic):
        values = values.tolist()
    if isinstance(values, int | float):
        return (values,) * 3
    if len(values) not in (1, 3):
        raise UsageError(f"scale and bias take one number or three, not {len(values)}.")
    return values if len(values) == 3 else (values[0],) * 3


def _leave_all_to_pillow(
    data: Any,
    offsets: np.ndarray,
    sizes: np.ndarray,
    views: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
    options: Options,
    /,
) -> dict[int, str | None]:
    """Stand in for the kernel: the same checks of the arguments, and no image rendered."""
    length = memoryview(data).nbytes
    for offset, size, view, start in zip(offsets, sizes, views, out_offsets, strict=True):
        if size > 0 and not 0 <= offset <= length - size:
            raise ValueError("an image lies outside the data")
        _check_output(out, start, view, options[1])
    return dict.fromkeys(range(len(offsets)))


def _check_output(out: np.ndarray, start: int, view: np.ndarray, channels: int) -> None:
    if out.dtype not in (np.uint8, np.float32) or not out.flags.c_contiguous:
        raise ValueError("out must be contiguous, and uint8 or float32")
    named = View(*view.tolist())
    width, height = named.out_w, named.out_h
    if min(start, width, height) < 0 or int(start) + width * height * channels > out.size:
        raise ValueError("a view does not fit the output")


def _misfit(width: int, height: int, view: np.ndarray) -> str | None:
    image_w, image_h, x, y, crop_w, crop_h, resized_w, resized_h, *_ = View(*view.tolist())
    if (width, height) != (image_w, image_h):
        return f"the image is {width}x{height}, but {image_w}x{image_h} was expected"
    inside = 0 <= x < x + crop_w <= width and 0 <= y < y + crop_h <= height
    if not inside or min(resized_w, resized_h) < 1:
        return "the crop is empty or lies outside the image"
    return None


def _render_foreign(data: bytes, view: np.ndarray, out: np.ndarray, options: Options) -> str | None:
    """Render an image that Pillow has to decode. Returns the cause if that fails."""
    try:
        image = reference.open_image(data)
    except DataError as error:
        return str(error)
    if cause := _misfit(image.width, image.height, view):
        return cause
    if extension.available():
        extension.kernel.render_pixels(np.asarray(image), view, out, options)
    else:
        _render_in_pillow(image, view, out, options)
    return None


def _render_in_pillow(
    image: Image.Image, view: np.ndarray, out: np.ndarray, options: Options
) -> None:
    number, channels, planar, fill, _, *factors = options
    values = reference.view_levels(image, view.tolist(), FILTERS[number], channels, fill)
    values = values.transpose(2, 0, 1)
    if planar:
        target = out[: values.size].reshape(values.shape)
    else:
        target = out[: values.size].reshape(*values.shape[1:], channels).transpose(2, 0, 1)
    target[:] = values
    if out.dtype == np.float32:
        scale, bias = np.array(factors, np.float32).reshape(2, 3, 1, 1)[:, :channels]
        target *= scale
        target += bias
