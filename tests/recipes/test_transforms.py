import io

import numpy as np
import pytest
from PIL import Image

from tests.support.raw_sources import write_image
from tests.support.recipe_checks import area_average
from wdsload.errors import DataError, UsageError
from wdsload.transforms import character_tokenizer, cover_and_crop, covering_size, fit_and_center


def test_fit_and_center_pads_with_the_fill():
    fitted = np.asarray(fit_and_center(Image.new("RGB", (4, 2), (9, 8, 7)), (8, 7), fill=200))
    assert fitted[:, 0].tolist() == [[200] * 3] + [[9, 8, 7]] * 4 + [[200] * 3] * 2


def test_a_covering_side_that_lands_on_a_half_rounds_up():
    assert covering_size(640, 480, (288, 224)) == (299, 224)
    assert covering_size(98, 147, (3, 3)) == (3, 5)


@pytest.mark.parametrize("kind", ["png", "jpg", "webp"])
def test_cover_and_crop_takes_bytes_images_and_arrays_alike(tmp_path, kind):
    data = write_image(tmp_path / f"a.{kind}", (50, 30)).read_bytes()
    image = Image.open(io.BytesIO(data))
    expected = area_average(image, (33, 20))[:, 6:26].transpose(2, 0, 1) / 255
    for form in data, image, np.asarray(image):
        assert np.abs(cover_and_crop(form, (20, 20)) - expected).mean() < 1 / 255
    for damaged in data[: len(data) // 2], b"junk":
        with pytest.raises(DataError):
            cover_and_crop(damaged, (20, 20))


@pytest.mark.parametrize("side", [60, 55, 41, 30, 17, 1])
def test_shrinking_is_area_averaging_at_any_factor(side):
    noise = np.random.default_rng(0).integers(0, 256, (61, 61, 3), np.uint8)
    shrunk = cover_and_crop(noise, (side, side), scale=1).transpose(1, 2, 0)
    assert np.abs(shrunk - area_average(noise, (side, side))).max() <= 1.01


@pytest.mark.parametrize(
    ("image", "level"),
    [(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), 255), (Image.new("I;16", (8, 8), 257 * 100), 100)],
)
def test_alpha_and_16_bits_are_treated_as_in_a_file(image, level):
    assert (cover_and_crop(image, (4, 4), scale=1) == level).all()
    assert (np.asarray(fit_and_center(image, (4, 4))) == level).all()


def test_the_character_tokenizer():
    vocabulary = ["a", " ", "\n", "é", "?", "<a b:c>"]
    tokenizer = character_tokenizer(vocabulary, end="<a b:c>", unknown="?")
    assert tokenizer.encode("a  é\nz").ids == [0, 1, 1, 3, 2, 4, 5]
    assert tokenizer.decode([0, 1, 3]) == "a é"
    with pytest.raises(UsageError, match="<s>"):
        character_tokenizer(vocabulary, start="<s>")
