"""Masks keep their stored integers through any view."""

import itertools
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from tests.support import images
from tests.support.images import encode, exif, picture, random_view, whole_view
from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.native import reference

LABELS = np.random.default_rng(0).integers(0, 2**16, (37, 50)).astype(np.uint16)


def palette(labels, **options):
    image = Image.fromarray(labels)
    image.putpalette(np.random.default_rng(1).bytes(768))
    return encode(image, options.pop("format", "PNG"), **options)


def cases():
    small = LABELS.astype(np.uint8)
    nibbles = np.pad(small[:, ::2] << 4 | small[:, 1::2] & 15, ((0, 0), (1, 0)))
    return {
        "palette": (palette(small, transparency=3), small),
        "palette of 2 bits": (palette(small & 3, bits=2), small & 3),
        "grey": (encode(Image.fromarray(small), "PNG"), small),
        "grey of 4 bits": (images.png_file(50, 37, 0, 4, zlib.compress(nibbles)), small & 15),
        "1 bit": (encode(Image.fromarray(small > 99), "PNG"), np.uint8(small > 99)),
        "16 bits": (encode(Image.fromarray(LABELS), "PNG"), LABELS.astype(np.int32)),
        "grey as RGB": (encode(Image.fromarray(small).convert("RGB"), "PNG"), small),
        "bmp": (palette(small, format="BMP"), small),
        "tiff": (encode(Image.fromarray(LABELS), "TIFF"), LABELS.astype(np.int32)),
    }


def render_mask(data, view, dtype=np.int64, **options):
    out = np.empty(view[11:9:-1], dtype)
    if failures := native.render_masks(data, [0], [len(data)], [view], out, [0], **options):
        raise DataError(failures[0])
    return out


def test_a_mask_is_its_stored_integers(either_path):
    for name, (data, labels) in cases().items():
        mask = native.open_mask(data)
        assert mask.dtype == labels.dtype and np.array_equal(mask, labels), name
        assert np.array_equal(np.atleast_3d(native.open_stored(data))[..., 0], labels), name


def test_any_view_of_a_mask(either_path):
    rng = np.random.default_rng(2)
    for name, (data, labels) in cases().items():
        for dtype, fill in [(np.int64, -100), (np.int32, 70_000), (labels.dtype, 255)] * 5:
            view, image = random_view(rng, 50, 37), Image.fromarray(labels.astype(np.int32))
            found = render_mask(data, view, dtype, filter="nearest", fill=fill)
            assert np.array_equal(found, reference.view_of(image, view, "nearest", fill)), name


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_resizing_picks_the_pixels_that_torchvision_picks(either_path, mode):
    rng = np.random.default_rng(3)
    sides = [*itertools.product([14, 26, 50, 375, 500], [7, 21, 46, 82, 224, 480, 520])]
    for (side, new), other in itertools.product(sides, [2, 130]):
        labels = rng.integers(0, 256, (2, side), np.uint8)
        data, view = encode(Image.fromarray(labels), "PNG"), whole_view(side, 2, (new, other))
        expected = F.resize(tv_tensors.Mask(labels), [other, new], InterpolationMode(mode))
        found = torch.from_numpy(render_mask(data, view, np.uint8, filter=f"tensor-{mode}"))
        assert torch.equal(found, expected), (side, new, other)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_only_the_stored_pixels_ignore_orientation(either_path, format, orientation):
    for labels in LABELS, LABELS.astype(np.uint8):
        data = encode(Image.fromarray(labels), format, exif=exif(orientation))
        image = Image.fromarray(labels.astype(np.int32))
        image.info["exif"] = exif(orientation)
        assert np.array_equal(native.open_mask(data), ImageOps.exif_transpose(image))
        assert np.array_equal(native.open_stored(data), labels)
    assert np.array_equal(native.open_image(data, upright=False).getchannel(0), labels)


def test_stored_pixels_keep_alpha_and_all_16_bits():
    samples = np.stack([LABELS, LABELS[::-1], ~LABELS, LABELS[:, ::-1]], axis=2)
    for colour, channels in (4, 2), (2, 3), (6, 4):
        rows = np.ascontiguousarray(samples[..., :channels], ">u2").view(np.uint8).reshape(37, -1)
        data = images.png_file(50, 37, colour, 16, zlib.compress(np.pad(rows, ((0, 0), (1, 0)))))
        assert np.array_equal(native.open_stored(data), samples[..., :channels])


def test_what_a_mask_cannot_hold_is_refused(either_path):
    deep, view = cases()["16 bits"][0], whole_view(50, 37)
    with pytest.raises(DataError, match="more than 8 bits"):
        render_mask(deep, view, np.uint8)
    with pytest.raises(DataError, match=r"holds colours.*decoders\.raw"):
        native.open_mask(encode(picture(9, 9), "PNG"))
    with pytest.raises(DataError, match="truncated"):
        render_mask(deep[:-99], view)
    for options in {"fill": -1, "dtype": np.uint8}, {"filter": "box"}, {"dtype": np.float32}:
        with pytest.raises(UsageError):
            render_mask(deep, view, **options)
