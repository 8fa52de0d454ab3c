"""Call the kernel on one image at a time."""

import numpy as np
import pytest

from wdsload import native
from wdsload.errors import DataError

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
