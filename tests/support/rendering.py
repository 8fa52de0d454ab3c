"""Call the kernel on one image at a time."""

import numpy as np
import pytest

from wdsload import native
from wdsload.errors import DataError
from wdsload.native import Edit, reference

needs_kernel = pytest.mark.skipif(not native.available(), reason="the C kernel is not built")


def render_one(data, view, dtype=np.uint8, **options):
    """The view as height, width, channels, whatever the layout. DataError if its row failed."""
    channels, planar = options.get("channels", 3), options.get("planar", True)
    width, height = view[10:12]
    out = np.empty((channels, height, width) if planar else (height, width, channels), dtype)
    if failures := native.render(data, [0], [len(data)], [view], out, [0], **options):
        raise DataError(failures[0])
    return out.transpose(1, 2, 0) if planar else out


def crop_view(width, height, box):
    return [width, height, *box, *box[2:], 0, 0, *box[2:], 0, 0]


def difference(first, second):
    first, second = np.asarray(first, float), np.asarray(second, float)
    assert first.shape == second.shape
    return np.abs(first - second)


def view_levels(image, view, filter, channels, fill):
    """Pillow's pixels for a view: height, width, channels."""
    shown = reference.view_of(image, view, filter, (fill,) * 3)
    return np.atleast_3d(shown.convert("L") if channels == 1 else shown)


def edited(pixels, *edits, dtype=np.uint8, size=None, **style):
    """Whole pixels after edits, each a kind and its values, as height, width, channels."""
    table = native.Edits(1)
    for edit in edits:
        table.add(*edit)
    pixels = np.asarray(pixels)
    own = pixels.shape[1::-1]
    out = np.empty((*(size or own)[::-1], style.get("channels", 3)), dtype)
    view = native.resized_view(own, own)
    native.render_pixels(pixels, view, out, edits=table.table, planar=False, **style)
    return out


def random_edit(rng):
    """Any edit, with values up to the absurd."""

    def number(low, high):
        return rng.choice([low, high, 0, 1, rng.uniform(low, high), rng.uniform(low, high)])

    kind, size, fill = (
        Edit(rng.integers(len(Edit))),
        rng.integers(1, 70, 2),
        rng.integers(0, 256, 3),
    )
    box, fill = [*rng.integers(-90, 90, 2), *size], fill if rng.random() < 0.5 else [7] * 3
    match kind:
        case Edit.GAUSSIAN_BLUR:
            return kind, *rng.integers(0, 40, 2) * 2 + 1, *10 ** rng.uniform(-3, 2, 2)
        case Edit.PILLOW_BLUR:
            return kind, number(0, 3) * rng.choice([1, 1, 30])
        case Edit.POSTERIZE:
            return kind, rng.integers(10)
        case Edit.AFFINE | Edit.TENSOR_AFFINE:
            matrix = [number(-2, 2) * scale for scale in (1, 1, 30, 1, 1, 30)]
            matrix[rng.integers(6)] *= rng.choice([1, 1, 1, 1e-9, 1e9, 1e200])
            filter = rng.choice([0, 2, 3 if kind == Edit.AFFINE else 2])
            return kind, *matrix, filter, *fill, *size * rng.integers(2)
        case Edit.WINDOW:
            return kind, *box, rng.integers(4), *fill
        case Edit.FLIP:
            return kind, *rng.integers(0, 2, 2)
        case Edit.RESIZE:
            return kind, *size, rng.integers(len(native.FILTERS))
        case Edit.ERASE | Edit.NOISE:
            return kind, *box, rng.integers(2**32 if kind == Edit.NOISE else 999), -3.5, 0.25
    return kind, number(-3, 3) * rng.choice([1, 1, 100, 1e6]), number(0, 256)


def random_edits(rng, most=4):
    """A table for one image. No result is over 70 pixels a side, unless its view is."""
    edits = native.Edits(1)
    for _ in range(rng.integers(most + 1)):
        edits.add(*random_edit(rng))
    return edits.table
