"""The kernel's own transform, interpolation and colours give libjpeg's pixels."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.support.images import encode, picture, random_box
from tests.support.rendering import crop_view, needs_kernel, render_one

pytestmark = needs_kernel


def assert_crops_are_pillows(rng, data):
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    height, width, _ = expected.shape
    for box in (0, 0, width, height), *(random_box(rng, width, height) for _ in range(4)):
        x, y, w, h = box
        cropped = render_one(data, crop_view(width, height, box))
        assert np.array_equal(cropped, expected[y : y + h, x : x + w]), (width, height, box)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_any_crop_of_any_size_and_quality_has_pillows_pixels(subsampling):
    rng = np.random.default_rng(0)
    for number in range(150):
        width, height = int(rng.integers(32, 300)), int(rng.integers(1, 70))
        noise = rng.integers(0, 256, (height, width, 3), np.uint8)
        extremes = Image.fromarray(noise // 128 * 255)
        image = [picture(width, height), Image.fromarray(noise), extremes][number % 3]
        options = {"quality": int(rng.choice([1, 20, 75, 95, 100])), "subsampling": subsampling}
        options["restart_marker_blocks"] = int(rng.choice([0, 0, 3]))
        assert_crops_are_pillows(rng, encode(image, **options))


@pytest.mark.parametrize("step", [255, 500, 1000])
def test_the_strongest_waves_have_pillows_pixels_with_coarse_steps(step):
    """Rounding up to a step can double a coefficient. Steps over 255 make tables of 16 bits."""
    waves = np.cos(np.outer(range(8), np.arange(8) + 0.5) * np.pi / 8).ravel()
    signs = np.outer(waves, waves)[..., None] * [1, -1, 1]
    image = Image.fromarray((signs > 0).astype(np.uint8) * 255)
    for each in image, image.getchannel(0).convert("RGB"):
        data = encode(each, qtables=[[step] * 64], subsampling="4:4:4")
        assert_crops_are_pillows(np.random.default_rng(0), data)


def test_real_photos_have_pillows_pixels(shared_data):
    rng = np.random.default_rng(0)
    for path in sorted((shared_data / "photos" / "c0").iterdir()):
        assert_crops_are_pillows(rng, path.read_bytes())
