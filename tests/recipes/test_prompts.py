import csv
import string

import numpy as np
import pytest
import torch
from PIL import Image

import wdsload
from tests.support.raw_sources import pack, pair_real_prompts, write, write_image, write_prompts
from tests.support.recipe_checks import batches, column
from wdsload import recipes
from wdsload.transforms import character_tokenizer

LETTERS = ["?", "<s>", "</s>", "<p>", *string.ascii_lowercase, " ", "*"]


def pack_twice(folder, image, prompt="a", nprompt=""):
    """Train and val then hold the same row."""
    with write(folder / "data.csv", "").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("image", "prompt", "nprompt"), *[(image, prompt, nprompt)] * 2]
        )
    return pack("prompts", folder / "data.csv", folder / "out")


def levels(image):
    return (image.permute(1, 2, 0).numpy() + 1) * 127.5


def test_train_is_repeated_and_val_is_not(tmp_path):
    out = pack("prompts", write_prompts(tmp_path / "in", 12), tmp_path / "out")
    assert len(recipes.prompts(out)) == 1000
    assert len(recipes.prompts(out, repeats=3)) == 30
    assert len(recipes.prompts(out, train=False)) == 10
    [batch] = batches(recipes.prompts(out, "val").batch(8))
    assert batch.keys() == {"__key__", "__valid__", "image", "text", "negative_text"}
    assert (batch["image"].dtype, batch["image"].shape) == (torch.float32, (2, 3, 512, 512))
    number = batch["__key__"][0]
    assert (batch["text"][0], batch["negative_text"][0]) == (
        f"photo {number} of *",
        f"blur {number}",
    )


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("a photo of {}", "a photo of <cat>\\1"),
        ("{0}{} {{}} {{{}}} {1} {x} } {", "<cat>\\1<cat>\\1 {} {<cat>\\1} {1} {x} } {"),
        ("", ""),
    ],
)
def test_the_placeholder(tmp_path, template, filled):
    out = pack_twice(tmp_path, write_image(tmp_path / "a.png"), template, "no {} {{")
    [batch] = batches(recipes.prompts(out, "val", size=8, placeholder_token="<cat>\\1").batch(1))
    assert (batch["text"], batch["negative_text"]) == ([filled], ["no {} {{"])


@pytest.mark.parametrize(
    ("options", "resampling"),
    [
        ({}, Image.BICUBIC),
        ({"interpolation": "nearest"}, Image.NEAREST),
        ({"interpolation": "linear"}, Image.BILINEAR),
        ({"interpolation": "bilinear"}, Image.BILINEAR),
        ({"interpolation": "lanczos"}, Image.LANCZOS),
    ],
)
def test_the_worked_resize_and_centre_crop(tmp_path, options, resampling):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8))
    noise.save(tmp_path / "a.bmp")
    [image] = column(
        recipes.prompts(pack_twice(tmp_path, "a.bmp"), "val", **options).batch(1), "image"
    )
    expected = noise.resize((682, 512), resampling).crop((85, 0, 597, 512))
    assert np.abs(levels(image) - expected).mean() < 1


@pytest.mark.parametrize(("width", "centre"), [(13, 2), (15, 4)])
def test_crops_and_mirrors(tmp_path, width, centre):
    Image.fromarray(np.tile(np.arange(width, dtype=np.uint8), (8, 1))).save(tmp_path / "a.png")
    out = pack_twice(tmp_path, "a.png")

    def ends(split, **options):
        images = column(
            recipes.prompts(out, split, size=8, repeats=300, **options).batch(50), "image"
        )
        return {tuple(levels(image)[0, [0, -1], 0].round().tolist()) for image in images}

    assert ends("val") == ends("train", train=False) == {(centre, centre + 7)}
    assert ends("train", center_crop=True) == {(centre, centre + 7), (centre + 7, centre)}
    forward = {(left, left + 7) for left in range(width - 7)}
    assert ends("train") == forward | {pair[::-1] for pair in forward}


@pytest.mark.parametrize(
    "options", [{"interpolation": "box"}, {"size": 0}, {"repeats": 0}, {"placeholder_token": None}]
)
def test_faulty_options(options):
    with pytest.raises(wdsload.Error, match=next(iter(options))):
        recipes.prompts("unused", **options)


@pytest.mark.parametrize(("pad", "pad_id"), [("<p>", 3), (None, 0)])
def test_tokens_are_always_padded_and_keep_their_end(tmp_path, pad, pad_id):
    out = pack_twice(tmp_path, write_image(tmp_path / "a.png"), "ab {}")
    tokenizer = character_tokenizer(LETTERS, start="<s>", end="</s>", pad=pad)

    def tokens(**options):
        [batch] = batches(
            recipes.prompts(out, "val", size=8, tokenizer=tokenizer, **options).batch(1)
        )
        return batch["tokens"][0].tolist(), batch["lengths"].item()

    assert tokens() == ([1, 4, 5, 30, 31, 2] + [pad_id] * 71, 6)
    assert tokens(max_length=4) == ([1, 4, 5, 2], 4)
    tokenizer.enable_truncation(9)
    assert len(tokens()[0]) == 9


@pytest.mark.parametrize("form", ["name", "tokenizers", "transformers"])
def test_a_real_hugging_face_tokenizer(shared_data, tmp_path, form):
    from tokenizers import Tokenizer

    name = "google-bert/bert-base-uncased"
    try:
        given = reference = Tokenizer.from_pretrained(name)
        if form == "transformers":
            given = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error}")
    out = pack("prompts", pair_real_prompts(shared_data, tmp_path / "a.csv", 10), tmp_path / "out")
    data = recipes.prompts(out, tokenizer=name if form == "name" else given, size=16, train=False)
    [batch] = batches(data.batch(8))
    assert batch["tokens"].shape[1] == {"transformers": 512, "tokenizers": 77}.get(
        form, batch["tokens"].shape[1]
    )
    for text, tokens, length in zip(batch["text"], batch["tokens"], batch["lengths"], strict=True):
        assert tokens[:length].tolist() == reference.encode(text).ids
        assert not tokens[length:].any()


def test_shards_of_other_programs_have_an_empty_negative_prompt(shared_data):
    data = recipes.prompts(shared_data / "tars" / "img2dataset", size=8, train=False)
    assert set(column(data.batch(4), "negative_text")) == {""}
