"""Decode, crop, resize, edit and normalise images straight into a batch."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from wdsload.errors import DataError, UsageError
from wdsload.native import extension, reference, reference_rendering
from wdsload.native.images import check_image, mask_dtype
from wdsload.native.renditions import Rendition, Style, rendition
from wdsload.native.view import View, misfit, resized_view

Bytes = bytes | bytearray | memoryview | np.ndarray


def render(
    data: Bytes,
    offsets: ArrayLike,
    sizes: ArrayLike,
    views: ArrayLike,
    out: np.ndarray,
    out_offsets: ArrayLike,
    **style: Unpack[Style],
) -> dict[int, str]:
    """`render_many` with one `rendition`."""
    return render_many(data, offsets, sizes, [rendition(views, out, out_offsets, **style)])


def render_many(
    data: Bytes, offsets: ArrayLike, sizes: ArrayLike, renditions: Sequence[Rendition]
) -> dict[int, str]:
    """Decode each image at `data[offsets[i]:][:sizes[i]]` once, and write row i of each rendition.

    Returns the cause for each row that failed; its part of the outputs may hold anything.
    """
    starts, lengths = np.ascontiguousarray(offsets, np.int64), np.ascontiguousarray(sizes, np.int64)
    run = extension.kernel.render if extension.available() else reference_rendering.leave_all
    failures = {}
    try:
        for row, cause in run(data, starts, lengths, tuple(renditions)).items():
            if cause is None:
                encoded = np.frombuffer(data, np.uint8)[starts[row] :][: max(lengths[row], 0)]
                cause = _render_foreign(bytes(encoded), [each.of_row(row) for each in renditions])
            if cause is not None:
                failures[row] = cause
    except ValueError as error:
        raise UsageError(f"render: {error}") from None
    return failures


def render_masks(
    data: Bytes,
    offsets: ArrayLike,
    sizes: ArrayLike,
    views: ArrayLike,
    out: np.ndarray,
    out_offsets: ArrayLike,
    *,
    filter: str = "tensor-nearest",
    fill: int = 0,
) -> dict[int, str]:
    """As `render`, for the integers that `open_mask` gives. `out` is uint8, int32 or int64."""
    if "nearest" not in filter:
        raise UsageError(f"A mask's filter must pick the nearest pixel, which {filter!r} does not.")
    if out.dtype not in (np.uint8, np.int32, np.int64):
        raise UsageError(f"Masks are written as uint8, int32 or int64, not {out.dtype}.")
    limits = np.iinfo(np.uint8 if out.dtype == np.uint8 else np.int32)
    if not limits.min <= fill <= limits.max:
        raise UsageError(f"A fill of {fill} does not fit a mask of {limits.dtype}.")
    wanted = rendition(views, out, out_offsets, filter=filter, channels=1)
    options = wanted.options._replace(is_mask=True, fill=fill)
    return render_many(data, offsets, sizes, [wanted._replace(options=options)])


def render_arrays(pixels: np.ndarray, wanted: Rendition) -> None:
    """As `render`, for decoded images: uint8 [images, height, width, 1 or 3], with any strides."""
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        shape = pixels.shape[1:]
        raise UsageError(f"Expected uint8 grey or RGB pixels, not {pixels.dtype} {shape}.")
    run = extension.kernel.render_arrays if extension.available() else reference_rendering.arrays
    try:
        run(pixels, wanted)
    except ValueError as error:
        raise UsageError(f"render_pixels: {error}") from None


def render_each(images: Sequence[np.ndarray], wanted: Rendition) -> None:
    """`render_arrays` for images of any sizes, each [1 or 3, height, width]."""
    if extension.available():
        try:
            return extension.kernel.render_each(tuple(images), wanted)
        except ValueError as error:
            raise UsageError(f"render_each: {error}") from None
    for row, image in enumerate(images):
        render_arrays(image.transpose(1, 2, 0)[None], wanted.of_row(row))


def render_pixels(
    pixels: np.ndarray, view: ArrayLike, out: np.ndarray, **style: Unpack[Style]
) -> None:
    """`render_arrays` for one image, HW or HWC, into the start of `out`."""
    one = pixels[None, ..., None] if pixels.ndim == 2 else pixels[None]
    render_arrays(one, rendition(view, out, [0], **style))


def open_pixels(data: Bytes, size: tuple[int, int] | None = None) -> np.ndarray:
    """`open_image`'s levels as [height, width, 3], laid out so that views of them are cheapest.

    `size`, the upright width and height, saves reading the file's structure for it.
    """
    size = size or check_image(data)
    planes = np.empty((3, size[1], size[0]), np.uint8)
    _raise(render(data, [0], [len(data)], resized_view(size, size), planes, [0]))
    return planes.transpose(1, 2, 0)


def open_mask(data: Bytes) -> np.ndarray:
    """The stored integers, upright, as [height, width] of `mask_dtype`. Or a DataError."""
    size = check_image(data)
    mask = np.empty(size[::-1], mask_dtype(data))
    _raise(render_masks(data, [0], [len(data)], resized_view(size, size), mask, [0]))
    return mask


def _raise(failures: dict[int, str]) -> None:
    if failures:
        raise DataError(failures[0])


def _render_foreign(data: bytes, renditions: list[Rendition]) -> str | None:
    """Render an image that Pillow has to decode. Returns the cause if that fails."""
    is_mask = renditions[0].options.is_mask
    try:
        pixels = reference.open_mask(data) if is_mask else np.asarray(reference.open_image(data))
    except DataError as error:
        return str(error)
    for wanted in renditions:
        if cause := misfit(pixels.shape[1], pixels.shape[0], View(*wanted.views[0].tolist())):
            return cause
        if is_mask:
            return reference_rendering.mask(pixels, wanted)
        render_arrays(pixels[None], wanted)
    return None
