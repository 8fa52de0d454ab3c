"""A flip gives torchvision's pixels on either side of any resize."""

import itertools

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

import wdsload
from tests.support import datasets
from tests.support.images import encode
from tests.support.rendering import difference

# Whole and half factors put outputs exactly between two pixels, where the side matters.
SIZES = [(48, 36), (36, 27), (16, 12), (97, 61), (120, 45)]
FLIPS = [[], [v2.RandomHorizontalFlip(1)], [v2.RandomVerticalFlip(1)]]
FLIPS.append([*FLIPS[1], *FLIPS[2]])
PIL_MODES = [(mode, False) for mode in InterpolationMode if mode.value != "hamming"]
TENSOR_MODES = [(InterpolationMode(name), True) for name in ("nearest-exact", "bilinear")]


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(0, 256, (h, w, 3), np.uint8)) for w, h in SIZES]
    samples = [{"__key__": str(n), "png": encode(each, "PNG")} for n, each in enumerate(pictures)]
    data = wdsload.open(datasets.write(tmp_path_factory.mktemp("noise"), samples))
    return data.decode(x="png"), pictures


@pytest.mark.parametrize("mode, on_tensors", PIL_MODES + TENSOR_MODES)
def test_flips_before_and_after_a_resize(either_path, noise, mode, on_tensors):
    data, pictures = noise
    whole_crop = v2.RandomResizedCrop((18, 24), (4, 4), (0.1, 10), mode)
    resizes = [[v2.Resize((18, 24), mode)], [v2.Resize(18, mode), v2.CenterCrop(15)], [whole_crop]]
    for resize, before, after in itertools.product(resizes, FLIPS, FLIPS[::3]):
        chain = v2.Compose([v2.ToImage()] * on_tensors + [*before, *resize, *after])
        for picture, sample in zip(pictures, data.transform("x", chain), strict=True):
            error = difference(sample["x"], chain(picture))
            assert error.max() <= (0 if "nearest" in mode.value else 2), (chain, picture.size)
