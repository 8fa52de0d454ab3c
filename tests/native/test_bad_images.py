import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.support import images
from tests.support.images import all_cases, encode, jpeg_cases, picture
from tests.support.rendering import crop_view, needs_kernel, render_one
from wdsload import native
from wdsload.errors import DataError

END = b"\xff\xd9"
KINDS = ["jpeg-420", "jpeg-grey", "jpeg-420-progressive", "jpeg-restart-rows", "png-photo"]


def assert_refused(data, size, match=None):
    """By every function that decodes, even for a crop of the first pixel alone."""
    with pytest.raises(DataError, match=match):
        render_one(data, crop_view(*size, [0, 0, 1, 1]))
    for decode in native.open_image, native.open_trimmed:
        with pytest.raises(DataError, match=match):
            decode(data)
    with pytest.raises(DataError, match=match):
        native.check_image(data, decode=True)


@pytest.mark.parametrize("name", [*KINDS, "webp"])
def test_a_file_cut_anywhere_in_its_pixels_is_refused(either_path, name):
    data = all_cases()[name]
    size = native.check_image(data)
    spare = 16 if "png" in name else 0 if name.endswith(("webp", "progressive")) else 2
    for length in [*range(0, len(data) - spare, len(data) // 25), len(data) - spare - 1]:
        assert_refused(data[:length], size)
        with pytest.raises(DataError):
            native.check_image(data[:length])


def assert_read_as(data, original):
    expected = native.open_image(original)
    assert native.open_image(data) == expected
    assert native.open_trimmed(data) == native.open_trimmed(original)
    assert native.check_image(data) == native.check_image(data, decode=True) == expected.size
    corner = render_one(data, crop_view(*expected.size, [0, 0, 1, 1]))
    assert tuple(corner[0, 0]) == expected.getpixel((0, 0))


def test_a_png_that_lacks_only_what_follows_its_pixels_is_read(either_path):
    for name, data in all_cases().items():
        if name.startswith("png"):
            for lost in 1, 5, 12, 14, 16:
                assert_read_as(data[:-lost], data)
    data = all_cases()["png-photo"]
    for end in images.chunk(b"tEXt", b"Title\0a photo")[:-9], bytes(12), b"\r\n", b"x" * 50:
        assert_read_as(data[:-12] + end, data)


def test_a_png_whose_pixels_pass_their_own_checksum_needs_no_other(either_path):
    data = all_cases()["png-photo"]
    assert_read_as(data[:-16] + bytes(4) + data[-12:], data)


def test_a_png_without_its_end_is_refused_unless_it_is_provably_whole(either_path):
    unchecked = images.png_file(10, 10, images.GREY, 8, zlib.compress(bytes(110))[:-4])
    short = images.png_file(10, 10, images.GREY, 8, zlib.compress(bytes(99)))
    sound = images.png_file(10, 10, images.GREY, 8, zlib.compress(bytes(110)))
    lost_orientation = sound[:-12] + images.chunk(b"eXIf", images.exif(6)[6:])[:-9]
    for data in unchecked[:-12], short[:-12], lost_orientation:
        assert_refused(data, (10, 10), "the PNG is truncated")


def test_a_jpeg_of_one_scan_that_lacks_only_its_end_marker_is_read(either_path):
    for name, data in jpeg_cases().items():
        if "progressive" not in name:
            for end in b"", b"\xff", b"\xff\xfe\0\x20a cut comment":
                assert_read_as(data[:-2] + end, data)


@pytest.mark.parametrize("name", ["jpeg-420", "jpeg-grey", "jpeg-restart-rows"])
def test_a_jpeg_whose_tail_was_overwritten_is_refused(either_path, name):
    data = all_cases()[name]
    for tail in bytes(400), b"<html>Gateway timeout</html>" * 20:
        assert_refused(data[:-40] + tail, native.check_image(data), "truncated")


def test_real_photos_are_read_without_their_end_marker_but_not_with_less(either_path, shared_data):
    for path in sorted((shared_data / "photos").rglob("*.*"))[::16]:
        data = path.read_bytes()
        assert native.open_image(data[:-2]) == native.open_image(data)
        with pytest.raises(DataError, match="truncated"):
            native.check_image(data[:-5])


@pytest.mark.parametrize("name", KINDS)
def test_a_cut_file_is_refused_even_where_pillow_was_told_not_to(either_path, name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_refused(all_cases()[name][:-100], native.check_image(all_cases()[name]), "truncated")


@needs_kernel
@pytest.mark.parametrize("name", KINDS[:-1])
def test_a_cut_jpeg_is_refused_even_with_its_end_marker_restored(name):
    data = all_cases()[name]
    patched = data[:-60] + END
    assert_refused(patched, native.check_image(data), "JPEG is")
    with pytest.raises(DataError):
        native.tile_jpeg(patched)


@needs_kernel
def test_a_jpeg_with_a_hole_below_the_crop_is_refused():
    for data in jpeg_cases()["jpeg-444"], native.tile_jpeg(jpeg_cases()["jpeg-444"]):
        assert_refused(data[:-1500] + data[-500:], (93, 75), "corrupt")


@pytest.mark.parametrize("name", KINDS[:-1])
def test_harmless_oddities_in_a_jpeg_are_accepted(either_path, name):
    data = all_cases()[name]
    expected = native.open_image(data)
    for odd in (
        data[:-2] + b"stray bytes" + END,
        data[:-2] + b"\xff\xff" + END,
        data[:-2] + b"\xff\xd7" + END,
        data + b"a trailer \xff\xd8",
        data.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
        data.replace(b"JFIF\0\1", b"JFIF\0\3", 1),
    ):
        assert native.open_image(odd) == expected


def test_a_changed_byte_in_a_png_is_refused(either_path):
    data = bytearray(all_cases()["png-photo"])
    data[-30] ^= 1
    assert_refused(bytes(data), (93, 75), "checksum")


@needs_kernel
@pytest.mark.parametrize(
    "raw", [bytes(109), bytes(99) + b"\5" + bytes(10)], ids=["short", "filter"]
)
def test_a_png_with_sound_chunks_and_bad_rows_is_refused(raw):
    assert_refused(images.png_file(10, 10, images.GREY, 8, zlib.compress(raw)), (10, 10), "corrupt")


def test_a_png_whose_pixels_fail_their_own_checksum_is_refused(either_path):
    stream = bytearray(zlib.compress(bytes(110), level=0))
    stream[-5] ^= 1
    assert_refused(images.png_file(10, 10, images.GREY, 8, bytes(stream)), (10, 10), "corrupt")


def test_a_png_with_surplus_rows_or_no_last_checksum_is_accepted(either_path):
    for stream in zlib.compress(bytes(220)), zlib.compress(bytes(110))[:-4]:
        data = images.png_file(10, 10, images.GREY, 8, stream)
        assert native.open_image(data) == Image.new("RGB", (10, 10))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(12_000, 12_000), (65_000, 65_000), (2_000_000, 1)])
def test_an_image_over_the_limit_is_refused(either_path, size):
    files = [images.png_file(*size, images.RGB, 8, zlib.compress(bytes(100)))]
    if max(size) < 65_536:
        files.append(images.with_frame(jpeg_cases()["jpeg-420"], *size))
    for data in files:
        assert_refused(data, size, f"limit of {native.MAX_PIXELS:,} pixels")


def test_a_jpeg_with_endless_scans_is_refused(either_path):
    data = jpeg_cases()["jpeg-420-progressive"]
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    assert_refused(data[:-2] + last_scan * 100 + END, (93, 75), "more than 100 scans")


def test_postscript_is_never_run(either_path):
    assert_refused(encode(Image.new("RGB", (4, 4)), "EPS"), (4, 4), "not an image")


def test_a_good_image_after_a_bad_one_is_unharmed(either_path):
    good = encode(picture(40, 30))
    expected = np.asarray(native.open_image(good))
    without_tables = good.replace(b"\xff\xdb", b"\xff\xfe")
    assert_refused(without_tables, (40, 30), "corrupt")
    assert np.array_equal(native.open_image(good), expected)
