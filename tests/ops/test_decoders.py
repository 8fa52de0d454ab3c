"""`decoders.raw` and `decoders.mask` give the stored integers, or refuse."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import chunk, encode, exif, picture, png
from wdsload import decoders

PNG_KINDS = [(0, depth, 1) for depth in (1, 2, 4, 8, 16)] + [(3, d, 1) for d in (1, 2, 4, 8)]
PNG_KINDS += [(c, depth, n) for c, n in [(2, 3), (4, 2), (6, 4)] for depth in (8, 16)]


def numbers(top, *shape):
    return np.random.default_rng(0).integers(0, top + 1, (5, 9, *shape))


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize(("colour", "depth", "channels"), PNG_KINDS)
def test_every_kind_of_png_gives_its_stored_integers(colour, depth, channels, interlace):
    stored = numbers(2**depth - 1, channels)
    palette = chunk(b"PLTE", bytes(3 * 2**depth)) + chunk(b"tRNS", b"\0") if colour == 3 else b""
    turned = chunk(b"eXIf", exif(6)[6:])
    data = png(stored, colour, depth, interlace=interlace, chunks=palette + turned)
    found = decoders.raw(data)
    assert found.tolist() == stored.squeeze().tolist() and found.flags.writeable
    assert found.dtype == (np.uint16 if depth == 16 else np.uint8)
    if channels > 2:
        with pytest.raises(wdsload.DataError, match=r"colours.*decoders.raw"):
            decoders.mask(data)
    else:
        mask = decoders.mask(data)
        assert (
            type(mask) is tv_tensors.Mask and mask.tolist() == np.rot90(stored[..., 0], -1).tolist()
        )
        assert mask.dtype == (torch.int32 if depth == 16 else torch.uint8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2", "int32", "float32"])
def test_a_tiff_is_neither_turned_nor_scaled(dtype, orientation):
    stored = numbers(255 if dtype == "uint8" else 60000).astype(dtype)
    found = decoders.raw(encode(Image.fromarray(stored), "TIFF", tiffinfo={274: orientation}))
    assert found.tolist() == stored.tolist()


def test_a_tiff_whose_zero_is_white_is_not_inverted():
    data = encode(Image.new("L", (3, 2), 5), "TIFF", tiffinfo={262: 0})
    assert decoders.raw(data).tobytes() == data[-6:]


@pytest.mark.parametrize("top", [1, 20, 255, 1000, 65535])
def test_netpbm_files_are_not_scaled(top):
    stored = numbers(top)
    binary = b"P5 9 5 %d\n" % top + stored.astype(">u2" if top > 255 else "u1").tobytes()
    plain = b"P2 9 5 %d\n" % top + " ".join(map(str, stored.flat)).encode()
    assert decoders.raw(binary).tolist() == decoders.raw(plain).tolist() == stored.tolist()
    assert decoders.raw(b"P1 2 1 1 0").tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"P6 1 1 65535\n" + bytes(6), "more than 8 bits"),
        (encode(picture(9, 5), "JPEG2000"), "JPEG2000"),
        (encode(picture(9, 5), "TIFF", save_all=True, append_images=[picture(9, 5)]), "2 pages"),
        (encode(picture(9, 5), "PNG")[:-20], "truncated"),
    ],
    ids=["deep", "format", "frames", "cut"],
)
def test_what_cannot_be_read_truly_is_refused(data, cause):
    with pytest.raises(wdsload.DataError, match=cause):
        decoders.raw(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_can_ignore_exif(format, orientation):
    plain = decoders.image()(encode(picture(9, 5), format))
    tagged = encode(picture(9, 5), format, exif=exif(orientation))
    assert decoders.image(upright=False)(tagged).tobytes() == plain.tobytes()
    plain.info["exif"] = exif(orientation)
    assert decoders.image()(tagged).tobytes() == ImageOps.exif_transpose(plain).tobytes()


@pytest.mark.parametrize("is_own", [False, True])
def test_a_mask_of_another_size_is_a_bad_sample_and_the_advice_mends_it(tmp_path, is_own):
    joint = (lambda *both: both) if is_own else v2.Compose([v2.CenterCrop(4)])
    jpeg, turned = encode(picture(9, 5)), encode(picture(9, 5), exif=exif(6))
    mask, small = (encode(picture(*size, "L"), "PNG") for size in [(9, 5), (8, 5)])
    samples = [
        {"__key__": "turned", "jpg": turned, "mask.png": mask},
        {"__key__": "small", "jpg": jpeg, "mask.png": small},
    ]
    data = wdsload.open(datasets.write(tmp_path, samples))

    def pairs(image):
        decoded = data.decode(image=image, mask=("mask.png", decoders.mask))
        return decoded.transform(("image", "mask"), joint)

    with pytest.raises(wdsload.DataError, match=r"'turned'.*5x9.*9x5.*EXIF.*upright=False"):
        pairs("jpg")[0]
    if is_own:  # it may want unequal sizes, as for super-resolution
        assert pairs("jpg")[1]["mask"].shape == (5, 8)
    else:
        with pytest.raises(wdsload.DataError, match=r"'small'.*9x5.*8x5.*of your own") as caught:
            pairs("jpg")[1]
        assert "EXIF" not in str(caught.value)
    mended = pairs(("jpg", decoders.image(upright=False)))[0]
    assert mended["image"].size[::-1] == mended["mask"].shape
    arrays = data.decode(image="jpg", depth=("mask.png", decoders.raw))
    with pytest.raises(wdsload.DataError, match=r"'turned'.*EXIF"):
        arrays.transform(("image", "depth"), lambda *both: both)[0]
