import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support import images
from tests.support.images import all_cases, encode, exif, jpeg_cases, picture, png_cases
from tests.support.rendering import crop_view, needs_kernel, render_one
from wdsload import native
from wdsload.errors import UsageError
from wdsload.native import extension


def in_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def test_every_kind_of_jpeg_decodes_as_in_pillow(either_path):
    for name, data in jpeg_cases().items():
        assert np.array_equal(native.open_image(data), in_pillow(data)), name


def test_every_kind_of_png_is_scaled_to_8_bits_and_put_on_white(either_path):
    for name, (data, levels) in png_cases().items():
        assert np.array_equal(native.open_image(data), levels), name


def test_check_image_gives_the_upright_size(either_path):
    for name, data in all_cases().items():
        image = native.open_image(memoryview(data))
        assert image.mode == "RGB"
        assert native.check_image(data) == native.check_image(data, decode=True) == image.size, name


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_once(either_path, format, orientation):
    data = encode(picture(30, 20), format, exif=exif(orientation))
    image = native.open_image(data)
    assert image.size == ((20, 30) if orientation > 4 else (30, 20))
    assert np.array_equal(ImageOps.exif_transpose(image), in_pillow(data))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("block", [exif(0), exif(9), exif(6)[:20], b"Exif\0\0junk and more junk"])
def test_an_invalid_orientation_means_none(either_path, block):
    plain = native.open_image(encode(picture(30, 20)))
    assert native.open_image(encode(picture(30, 20), exif=block)) == plain


def test_png_orientation_may_follow_the_pixels(either_path):
    data = encode(picture(30, 20), "PNG")
    late = data[:-12] + images.chunk(b"eXIf", exif(6)[6:]) + data[-12:]
    assert native.check_image(late) == native.open_image(late).size == (20, 30)


@pytest.mark.parametrize("mode", ["P", "L", "RGB", "RGBA"])
@pytest.mark.parametrize("box", [(5, 7, 31, 12), (0, 0, 1, 1), (59, 39, 60, 40), (0, 0, 60, 40)])
def test_trimming_keeps_exactly_the_ink(either_path, mode, box):
    page = Image.new("RGB", (60, 40), "white")
    page.putpixel(box[:2], (255, 255, 0) if mode != "L" else (254, 254, 254))
    page.putpixel((box[2] - 1, box[3] - 1), (0, 0, 0))
    trimmed = native.open_trimmed(encode(page.convert(mode), "PNG"))
    assert np.array_equal(trimmed, page.crop(box))


def test_trimming_handles_blank_turned_and_other_images(either_path):
    page = Image.new("RGBA", (60, 40), (0, 0, 0, 0))
    assert native.open_trimmed(encode(page, "PNG")).size == (60, 40)
    page.paste((9, 9, 9, 255), (3, 4, 13, 9))
    assert native.open_trimmed(encode(page, "PNG", exif=exif(6))).size == (5, 10)
    assert native.open_trimmed(encode(page, "WEBP", lossless=True)).size == (10, 5)


@needs_kernel
def test_real_formula_pages_are_trimmed_as_in_pillow(shared_data):
    for path in sorted((shared_data / "formulas").rglob("*.png"))[::50]:
        expected = native.reference.trim(native.reference.open_image(path.read_bytes()))
        assert native.open_trimmed(path.read_bytes()) == expected


@needs_kernel
def test_a_tiled_jpeg_is_baseline_and_has_the_same_pixels_in_any_crop():
    rng = np.random.default_rng(0)
    for name, data in jpeg_cases().items():
        tiled, expected = native.tile_jpeg(data), in_pillow(data)
        assert b"\xff\xdd\x00\x04" in tiled, name
        assert "progressive" not in Image.open(io.BytesIO(tiled)).info
        assert np.array_equal(in_pillow(tiled), expected), name
        height, width, _ = expected.shape
        for _ in range(20):
            x, y, w, h = box = images.random_box(rng, width, height)
            cropped = render_one(tiled, crop_view(width, height, box))
            assert np.array_equal(cropped, expected[y : y + h, x : x + w]), (name, box)


@needs_kernel
def test_tiling_keeps_metadata_and_is_stable():
    data = encode(picture(64, 48), exif=exif(3), comment="hello", icc_profile=b"icc" * 40_000)
    tiled = native.tile_jpeg(data)
    assert Image.open(io.BytesIO(tiled)).info == Image.open(io.BytesIO(data)).info
    assert native.tile_jpeg(tiled) == tiled


@needs_kernel
def test_tiling_leaves_alone_what_it_cannot_keep_identical():
    progressive = jpeg_cases()["jpeg-420-progressive"]
    lacks_a_scan = progressive[: progressive.rindex(b"\xff\xda")] + b"\xff\xd9"
    for data in lacks_a_scan, all_cases()["png-photo"], all_cases()["webp"], b"text", b"":
        assert native.tile_jpeg(data) == data


def test_tiling_without_the_kernel_says_why_not(monkeypatch):
    monkeypatch.setattr(extension, "why_missing", "it was not built")
    with pytest.raises(UsageError, match="needs wdsload's C kernel, but it was not built"):
        native.tile_jpeg(jpeg_cases()["jpeg-420"])
