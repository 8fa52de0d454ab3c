"""Turn stored bytes into pixels, through the C kernel where it is built and Pillow elsewhere.

Every function but `tile_jpeg` and `render_planes` works either way.
"""

from wdsload.native.edits import EDIT_LENGTH, PADDINGS, Edit, Edits
from wdsload.native.extension import available, describe, warn_if_missing
from wdsload.native.gathering import gather
from wdsload.native.images import (
    check_image,
    mask_dtype,
    open_image,
    open_stored,
    open_trimmed,
    tile_jpeg,
)
from wdsload.native.planes import Planes, render_planes, yuv_matrix
from wdsload.native.rendering import (
    open_mask,
    open_pixels,
    render,
    render_arrays,
    render_many,
    render_masks,
    render_pixels,
)
from wdsload.native.renditions import Rendition, rendition
from wdsload.native.structure import MAX_PIXELS, MAX_SIDE
from wdsload.native.view import FILTERS, FLIPPED, MIRRORED, View, resized_view

__all__ = [
    "EDIT_LENGTH",
    "FILTERS",
    "FLIPPED",
    "MAX_PIXELS",
    "MAX_SIDE",
    "MIRRORED",
    "PADDINGS",
    "Edit",
    "Edits",
    "Planes",
    "Rendition",
    "View",
    "available",
    "check_image",
    "describe",
    "gather",
    "mask_dtype",
    "open_image",
    "open_mask",
    "open_pixels",
    "open_stored",
    "open_trimmed",
    "render",
    "render_arrays",
    "render_many",
    "render_masks",
    "render_pixels",
    "render_planes",
    "rendition",
    "resized_view",
    "tile_jpeg",
    "warn_if_missing",
    "yuv_matrix",
]
