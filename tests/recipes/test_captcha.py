import numpy as np
import pytest
import torch
from PIL import Image

import wdsload
from tests.support.raw_sources import pack, write_captchas, write_formulas, write_image
from tests.support.recipe_checks import batches, column
from wdsload import recipes


def test_the_batch(tmp_path):
    write_image(tmp_path / "in" / "Ko4x.png", color=(0, 0, 0, 0))
    write_image(tmp_path / "in" / "A D.jpg", color=(0, 0, 0))
    [batch] = batches(recipes.captcha(pack("captcha", tmp_path / "in", tmp_path / "out")).batch(2))
    assert batch.keys() == {"__key__", "__valid__", "image", "text", "tokens", "lengths"}
    assert (batch["image"].dtype, batch["image"].shape) == (torch.float32, (2, 3, 80, 300))
    assert batch["tokens"].dtype == batch["lengths"].dtype == torch.int64
    white, black = batch["text"].index("K04X"), batch["text"].index("A D")
    assert batch["tokens"][[white, black]].tolist() == [[1, 12, 3, 5, 21, 2], [1, 7, 0, 8, 2, 0]]
    assert batch["lengths"][[white, black]].tolist() == [6, 5]
    assert batch["image"][white, :, 9, 9].tolist() == pytest.approx([2.249, 2.429, 2.64], abs=1e-3)
    assert batch["image"][black].min().item() == pytest.approx(-2.118, abs=1e-3)


def test_the_image_is_stretched(tmp_path):
    path = write_image(tmp_path / "in" / "A.png", (90, 20))
    out = pack("captcha", tmp_path / "in", tmp_path / "out")
    [image] = column(recipes.captcha(out, width=32, height=48).batch(1), "image")
    levels = (image.permute(1, 2, 0).numpy() * (0.229, 0.224, 0.225) + (0.485, 0.456, 0.406)) * 255
    assert np.abs(levels - Image.open(path).resize((32, 48), Image.BILINEAR)).mean() < 1


def test_an_alphabet_that_spells_a_special_symbol(tmp_path):
    write_image(tmp_path / "in" / "<s>é.png")
    out = pack("captcha", tmp_path / "in", tmp_path / "out", "--alphabet", "és<>")
    assert column(recipes.captcha(out).batch(1), "tokens")[0].tolist() == [1, 5, 4, 6, 3, 2]


def test_only_training_is_shuffled(tmp_path):
    source = write_captchas(tmp_path / "in", 30)
    out = pack("captcha", source, tmp_path / "out", "--val-fraction", 0.5)

    def order(split, **options):
        return column(recipes.captcha(out, split, **options).batch(4), "__key__")

    stored = {s: [row["__key__"] for row in wdsload.open(out, split=s)] for s in ("train", "val")}
    assert order("val", seed=3) == stored["val"]
    assert order("train", train=False) == stored["train"]
    assert order("train") == order("train", seed=0) != order("train", seed=1)
    assert order("train") != stored["train"]
    subset = recipes.captcha(out, train=False).select(range(3)).batch(2)
    assert column(subset, "__key__") == stored["train"][:3]


def test_mistakes_are_named_at_the_call(tmp_path):
    out = pack("captcha", write_captchas(tmp_path / "in", 2), tmp_path / "out")
    with pytest.raises(wdsload.Error, match="train"):
        recipes.captcha(out, "val")
    with pytest.raises(wdsload.Error, match="Did you mean 'height'"):
        recipes.captcha(out, hight=3)
    with pytest.raises(wdsload.Error, match="width must be"):
        recipes.captcha(out, width=0)
    other = pack("formulas", write_formulas(tmp_path / "pairs", 1), tmp_path / "other")
    with pytest.raises(wdsload.Error, match="packed as formulas"):
        recipes.captcha(other)


def test_tars_take_their_vocabulary_from_the_manifest_beside_them(tmp_path):
    out = pack("captcha", write_captchas(tmp_path / "in", 9), tmp_path / "out", "--max-count", 3)
    some = recipes.captcha(f"{out}/train-{{000000..000001}}.tar", train=False)
    same = recipes.captcha(out, train=False).select(range(6))
    assert torch.equal(batches(some.batch(9))[0]["tokens"], batches(same.batch(9))[0]["tokens"])
    (out / "shardindex.json").unlink()
    with pytest.raises(wdsload.Error, match="needs 'vocabulary'"):
        recipes.captcha(out / "train-000000.tar")


def test_on_error_reaches_open(tmp_path):
    source = write_captchas(tmp_path / "in", 8)
    out = pack("captcha", source, tmp_path / "out")
    shard, image = out / "train-000000.tar", (source / "day0" / "A.png").read_bytes()
    shard.write_bytes(shard.read_bytes().replace(image, bytes(len(image))))
    with pytest.raises(wdsload.Error, match="day0_A"):
        batches(recipes.captcha(out).batch(8))
    assert sum(column(recipes.captcha(out, on_error="skip").batch(8), "__valid__")) == 7
