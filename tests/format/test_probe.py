import io
import random

import pytest
from PIL import Image

from tests.support.shards import mutate
from wdsload import native
from wdsload.format.media_headers import probe


def encoded(image_format, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    Image.new("RGB", (12, 7)).save(file, image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [None, 3, 6, 9])
def test_the_size_is_upright_whatever_the_extension(image_format, orientation):
    size = (7, 12) if orientation == 6 else (12, 7)
    assert probe("left.jpg", encoded(image_format, orientation)) == (*size, 1)


def test_a_png_that_lacks_only_its_end_has_a_size():
    assert probe("png", encoded("PNG")[:-12]) == (12, 7, 1)


def test_xmp_does_not_turn_an_image():
    assert probe("jpg", encoded("JPEG", xmp=b'<x tiff:Orientation="6"/>')) == (12, 7, 1)


def test_sizes_agree_with_the_decoder_on_real_images(shared_data):
    paths = [path for path in (shared_data / "images").rglob("*.*")]
    for path in paths + sorted((shared_data / "photos/c0").iterdir()):
        data = path.read_bytes()
        assert probe(path.suffix[1:].lower(), data) == (*native.open_image(data).size, 1), path


def test_videos_give_their_size_and_frames(shared_data):
    pytest.importorskip("av")
    data = (shared_data / "kohya/videos/realshort.mp4").read_bytes()
    assert probe("mp4", data) == (320, 240, 36)
    assert probe("mp4", b"not a video") == probe("txt", data) == (0, 0, 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "GIF"])
def test_damage_never_raises(image_format):
    rng, data = random.Random(0), encoded(image_format)
    for _ in range(300):
        assert all(0 <= value < 2**31 for value in probe("png", mutate(data, rng)))
