"""Render a video frame from its decoder's planes, so that only the crop is converted."""

import functools
from typing import Any, NamedTuple

from wdsload.errors import UsageError
from wdsload.native import extension
from wdsload.native.renditions import Rendition

_ONE = 1 << 13  # YUV_BITS in isa.h


class Planes(NamedTuple):
    """Y, U and V, in the order in which binding.c parses them."""

    buffers: tuple[Any, ...]
    strides: tuple[int, ...]  # in bytes
    size: tuple[int, int]  # even where chroma is halved
    shown_width: int  # that of the image to which views refer; rows are stretched to it
    depth: int  # 8; or up to 12 bits in two bytes
    halved: tuple[bool, bool]  # whether chroma is, across and down
    matrix: tuple[int, ...]  # from `yuv_matrix`


@functools.cache
def yuv_matrix(red: float, blue: float, is_full_range: bool) -> tuple[int, ...]:
    """For a standard with these shares of red and blue in its luma."""
    black, luma, chroma = (0, 1.0, 2.0) if is_full_range else (16, 255 / 219, 255 / 112)
    red_v, blue_u, green = chroma * (1 - red), chroma * (1 - blue), 1 - red - blue
    weights = luma, red_v, -blue_u * blue / green, -red_v * red / green, blue_u
    return black, *(round(weight * _ONE) for weight in weights)


def render_planes(planes: Planes, wanted: Rendition) -> None:
    """As `render_arrays`, for one frame. It needs the kernel."""
    try:
        extension.kernel.render_planes(planes, wanted)
    except ValueError as error:
        raise UsageError(f"render_planes: {error}") from None
