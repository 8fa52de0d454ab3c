import random
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy import ndimage
from torchvision.transforms import v2

import wdsload
from tests.support.raw_sources import pack, write, write_formulas, write_image
from tests.support.recipe_checks import batches, column
from wdsload import recipes
from wdsload.recipes._augment_ink import augment_ink


def ink_box(image):
    """left, top, width, height"""
    left, top, right, bottom = Image.fromarray((image[0] > 0).numpy()).getbbox()
    return left, top, right - left, bottom - top


@pytest.mark.parametrize(
    ("size", "box"),
    [
        ((300, 60), (192, 0, 640, 128)),
        ((900, 50), (0, 36, 1024, 56)),
        ((30, 90), (491, 0, 42, 128)),
        ((1, 300), (511, 0, 1, 128)),
        ((3000, 1), (0, 63, 1024, 1)),
    ],
)
def test_the_image_fits_whole_in_the_centre(tmp_path, size, box):
    write_formulas(tmp_path / "in", 1)
    write_image(tmp_path / "in" / "f0.png", size, (0, 0, 0))
    out = pack("formulas", tmp_path / "in", tmp_path / "out")
    [image] = column(recipes.formulas(out, random_magnitude=0).batch(1), "image")
    assert (image.dtype, image.shape, image.max()) == (torch.float32, (1, 128, 1024), 1)
    assert ink_box(image) == box


def test_a_damaged_tokenizer_is_named(tmp_path):
    out = pack("formulas", write_formulas(tmp_path / "in", 1), tmp_path / "out")
    (tmp_path / "out" / "tokenizer.json").write_text("{")
    with pytest.raises(wdsload.DataError, match=r"tokenizer\.json is damaged"):
        recipes.formulas(out)


def test_colours_become_inverted_grey(tmp_path):
    out = pack("formulas", write_formulas(tmp_path / "in", 1), tmp_path / "out")
    [image] = column(recipes.formulas(out, width=60, height=24, train=False).batch(1), "image")
    resized = Image.open(tmp_path / "in" / "f0.png").resize((60, 24), Image.BILINEAR)
    assert np.abs(image[0].numpy() * 255 - ImageOps.invert(resized.convert("L"))).mean() < 1


@pytest.mark.parametrize("flags", [(), ("--tokenizer", "whitespace")])
def test_tokens_are_padded_with_3_and_masked(tmp_path, flags):
    out = pack("formulas", write_formulas(tmp_path / "in", 2), tmp_path / "out", *flags)
    [batch] = batches(recipes.formulas(out).batch(2))
    assert batch.keys() == {
        *("__key__", "__valid__", "image", "text", "tokens", "lengths", "attention_mask")
    }
    short, long = batch["text"].index("x^0"), batch["text"].index("x^1 + y")
    assert batch["lengths"][[short, long]].tolist() == [5, 7]
    assert batch["tokens"][short, [0, 4, 5, 6]].tolist() == [1, 2, 3, 3]
    assert batch["attention_mask"][short].tolist() == [1] * 5 + [0] * 2
    assert {batch[name].dtype for name in ("tokens", "lengths", "attention_mask")} == {torch.int64}


def test_trim_is_on_by_default_for_the_list_layouts_only(tmp_path):
    page = Image.new("RGBA", (200, 100))
    page.paste((0, 0, 0, 255), (20, 10, 60, 20))
    write_formulas(tmp_path / "pairs", 1)
    page.save(tmp_path / "pairs" / "f0.png")
    write(tmp_path / "lists" / "math.txt", "x\n")
    page.save(write(tmp_path / "lists" / "images" / "0.png", ""))

    def box(layout, **options):
        out = pack("formulas", tmp_path / layout, tmp_path / f"{layout}-out")
        data = recipes.formulas(out, width=200, height=100, train=False, **options)
        return ink_box(column(data.batch(1), "image")[0])

    assert box("pairs") == box("lists", trim=False) == (20, 10, 40, 10)
    assert box("lists") == box("pairs", trim=True) == (0, 25, 200, 50)


def test_only_training_is_augmented(tmp_path):
    out = pack("formulas", write_formulas(tmp_path / "in", 20), tmp_path / "out")

    def images(split="train", **options):
        [batch] = batches(recipes.formulas(out, split, width=64, height=16, **options).batch(20))
        return batch["image"][np.argsort(batch["__key__"])]

    plain = images(train=False)
    assert torch.equal(images(random_magnitude=0, seed=1), plain)
    assert torch.equal(images("val", seed=1), images("val", random_magnitude=0))
    assert torch.equal(images(), images(random_magnitude=5, seed=0))
    for other in plain, images(seed=1), images(random_magnitude=30):
        assert (images() != other).flatten(1).any(1).all()
        assert 0 <= other.min() <= other.max() <= 1
    for magnitude in -1, 31, 2.5:
        with pytest.raises(wdsload.Error, match="from 0 to 30"):
            recipes.formulas(out, random_magnitude=magnitude)


@pytest.mark.parametrize("magnitude", [5, 12])
def test_augmentation_pushes_no_symbol_off_the_canvas(magnitude):
    page = Image.new("L", (512, 64))
    for left, top in (0, 0), (504, 0), (0, 56), (504, 56):
        page.paste(128, (left, top, left + 8, top + 8))

    def symbols_left(augment):
        random.seed(0)
        torch.manual_seed(0)
        images = [np.asarray(augment(page)) for _ in range(150)]
        assert len({image.tobytes() for image in images}) > 20
        return {ndimage.label(i > np.median(i), np.ones((3, 3)))[1] for i in images}

    assert symbols_left(partial(augment_ink, magnitude=magnitude)) == {4}
    assert min(symbols_left(v2.RandAugment(magnitude=magnitude))) < 4
