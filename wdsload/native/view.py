"""What to show of an image."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

Number = TypeVar("Number", int, np.ndarray)

# In the order of the kernel's Filter. The last four pick pixels and round weights as torch does.
FILTERS = (
    *("nearest", "box", "bilinear", "bicubic", "lanczos", "area"),
    *("tensor-nearest", "tensor-nearest-exact", "tensor-bilinear", "tensor-bicubic"),
)

# The bits of `flip_x` and `flip_y`. FLIPPED flips the result. MIRRORED resizes the crop's mirror
# image and mirrors that back, as a flip before a resize needs: nearest and box are not symmetric.
FLIPPED, MIRRORED = 1, 2


class View(NamedTuple, Generic[Number]):
    """A crop, a resize, a window and flips, in the order in which the kernel does them.

    A field holds one image's number, or an array with a number for each of many images. The
    kernel takes them as rows of int32, in this order.
    """

    image_w: Number  # the upright size that the image must have
    image_h: Number
    crop_x: Number  # a box inside it
    crop_y: Number
    crop_w: Number
    crop_h: Number
    resized_w: Number  # the size that the box is resized to
    resized_h: Number
    window_x: Number  # the part of that to keep; what sticks out is filled
    window_y: Number
    out_w: Number
    out_h: Number
    flip_x: Number  # FLIPPED, MIRRORED, both or 0
    flip_y: Number


def resized_view(
    size: tuple[int, int],
    resized: tuple[int, int],
    window: tuple[int, int] = (0, 0),
    out: tuple[int, int] | None = None,
) -> View[int]:
    """A whole image, resized, of which `out` pixels from `window` on are kept."""
    return View(*size, 0, 0, *size, *resized, *window, *(out or resized), 0, 0)


def misfit(width: int, height: int, view: View[int]) -> str | None:
    """Why this is no view of an image of that size."""
    image_w, image_h, x, y, crop_w, crop_h, resized_w, resized_h, *_ = view
    if (width, height) != (image_w, image_h):
        return f"the image is {width}x{height}, but {image_w}x{image_h} was expected"
    inside = 0 <= x < x + crop_w <= width and 0 <= y < y + crop_h <= height
    if not inside or min(resized_w, resized_h) < 1:
        return "the crop is empty or lies outside the image"
    return None
