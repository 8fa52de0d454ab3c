"""Turn stored bytes into pixels, through the C kernel where it is built and Pillow elsewhere.

Every function but `tile_jpeg` works either way, so callers never ask which is in use.
"""

from wdsload.native.extension import available, describe, warn_if_missing
from wdsload.native.gathering import gather
from wdsload.native.images import check_image, open_image, open_trimmed, tile_jpeg
from wdsload.native.rendering import render, render_pixels
from wdsload.native.structure import MAX_PIXELS
from wdsload.native.view import FLIPPED, MIRRORED, View, resized_view

__all__ = [
    "FLIPPED",
    "MAX_PIXELS",
    "MIRRORED",
    "View",
    "available",
    "check_image",
    "describe",
    "gather",
    "open_image",
    "open_trimmed",
    "render",
    "render_pixels",
    "resized_view",
    "tile_jpeg",
    "warn_if_missing",
]
