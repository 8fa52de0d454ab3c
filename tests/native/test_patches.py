"""The kernel cuts an image into patches as numpy does."""

import numpy as np
import pytest

from tests.support.images import whole_view
from wdsload import native
from wdsload.errors import UsageError
from wdsload.native.patches import Patches
from wdsload.native.rendering import render_each


def test_patches_are_pieces_of_the_whole_result(either_path):
    rng = np.random.default_rng(0)
    for _ in range(150):
        patches = Patches(*rng.integers(1, [20, 20, 4, 4]).tolist())
        width, height = (rng.integers(1, 4, 2) * patches[:2] * patches.merge).tolist()
        pixels = rng.integers(0, 256, (30, 40, rng.choice([1, 3])), np.uint8)
        view, edits = native.resized_view((40, 30), (width, height)), native.Edits(1)
        edits.add(rng.choice([native.Edit.ERASE, native.Edit.NOISE]), *rng.integers(0, 40, 7))
        channels, planar = int(rng.choice([1, 3])), rng.random() < 0.5
        style = {"channels": channels, "scale": (1, 2, 3), "bias": 5, "edits": edits.table}
        whole = np.empty((height, width, channels), rng.choice(["u1", "f4", "f2", "u2"]))
        if whole.dtype == np.uint8:
            style["edits"][0, 0, 0] = native.Edit.ERASE
        native.render_pixels(pixels, view, whole, planar=False, **style)
        expected = np.moveaxis(patches.cut(whole), -1, 1) if planar else patches.cut(whole)
        found = np.empty(expected.shape, whole.dtype)
        native.render_pixels(pixels, view, found, planar=planar, patches=patches, **style)
        assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    "patches",
    [(3, 4), (4, 3), (4, 4, 3), (4, 4, 1, 3), (4, 0), (-4, 4), (4, 4, 0), (4, 4, 2**30, 1)],
    ids=str,
)
def test_patches_that_do_not_fit_are_refused(either_path, patches):
    pixels, out = np.zeros((8, 8, 3), np.uint8), np.empty(2 * 8 * 8 * 3, np.float32)
    with pytest.raises(UsageError, match="does not fit"):
        native.render_pixels(pixels, whole_view(8, 8), out, patches=Patches(*patches))


def test_images_of_several_sizes_are_one_call(either_path):
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, shape, np.uint8) for shape in [(3, 4, 6), (3, 2, 2)]]
    out, views = np.empty(84, np.uint8), [whole_view(6, 4), whole_view(2, 2)]
    render_each(images, wanted := native.rendition(views, out, [0, 72]))
    assert np.array_equal(out, np.concatenate([image.ravel() for image in images]))
    for wrong in images[::-1], [images[0], images[1] / 2], [images[0], images[1][:2]]:
        with pytest.raises(UsageError):
            render_each(wrong, wanted)
