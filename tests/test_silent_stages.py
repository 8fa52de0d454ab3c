"""Stages give the values that were asked for, or say why not."""

import functools
import json
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import encode, picture
from tests.support.promises import run_job


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    mask = Image.fromarray(np.array([[0, 1, 15, 255]], np.uint8), "P")
    mask.putpalette(list(range(256)) * 3)
    fields = {
        "png": encode(picture(64, 64), "PNG"),
        "mask.png": encode(mask, "PNG"),
        "a.png": encode(mask, "PNG"),
        "b.png": encode(Image.fromarray(np.array([[0, 1, 2, 100]], np.uint16)), "PNG"),
        "txt": "a b c d e café",
        "cls": 3,
    }
    samples = ({"__key__": key, **fields} for key in datasets.keys(48))
    return datasets.write(tmp_path_factory.mktemp("same"), samples)


@pytest.fixture
def data(folder):
    return wdsload.open(folder)


def words():
    names = ["[UNK]", "a", "b", "c", "d", "e", "café"]
    tokenizer = Tokenizer(models.WordLevel({name: at for at, name in enumerate(names)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def tokens(data, tokenizer, **options):
    return data.decode(text="txt").tokenize("text", tokenizer, **options)[0]["tokens"].tolist()


def test_a_tokenizer_keeps_its_truncation_side(data, tmp_path, warned):
    from transformers import PreTrainedTokenizerFast

    left = words()
    left.enable_truncation(3, direction="left")
    assert tokens(data, left) == left.encode("a b c d e café").ids == [4, 5, 6]
    assert tokens(data, left, max_length=2) == [5, 6]
    wrapped = PreTrainedTokenizerFast(tokenizer_object=words(), truncation_side="left")
    wrapped.save_pretrained(tmp_path)
    for given in wrapped, tmp_path:
        assert tokens(data, given, max_length=3) == [4, 5, 6]
    assert not warned()


@pytest.mark.parametrize(
    ("padding", "told", "way_out"),
    [
        ({"direction": "left"}, "pads on the left", None),
        ({"length": 9}, "pads to 9 tokens", {"max_length": 9, "pad_to_max": True}),
        ({"pad_to_multiple_of": 8}, "multiple of 8", {"max_length": 8, "pad_to_max": True}),
    ],
)
def test_an_overridden_setting_warns(data, warned, padding, told, way_out):
    tokenizer = words()
    tokenizer.enable_padding(**padding)
    assert tokens(data, tokenizer) == [1, 2, 3, 4, 5, 6]
    (message,) = warned()
    assert told in message
    if way_out:
        assert tokens(data, tokenizer, **way_out) == tokenizer.encode("a b c d e café").ids
        assert not warned()


def test_a_configured_end_token_that_the_file_lacks_warns(data, tmp_path, warned):
    words().save(str(tmp_path / "tokenizer.json"))
    config = {"add_eos_token": True, "eos_token": "[UNK]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokens(data, tmp_path)
    assert "add_eos_token=True" in warned()[0]


def test_a_tokenizer_file_is_utf8_or_refused(data, tmp_path):
    path, text = tmp_path / "tokenizer.json", words().to_str()
    path.write_text(text, "utf-8-sig")
    assert tokens(data, path)[-1] == 6
    path.write_text(text, "latin-1")
    with pytest.raises(wdsload.UsageError, match=r"tokenizer\.json.* is not UTF-8"):
        tokens(data, path)


def test_webdatasets_spellings_warn_and_the_ways_out_work(data, warned):
    assert data.decode(only="cls")[0]["only"] == 3
    assert "wds.Decoder(handlers, only=...)" in warned()[0]
    sample = data.decode(wds.Decoder([], only="cls"))[0]
    assert sample["cls"] == 3 and isinstance(sample["txt"], bytes)
    for size in 100, 1000, 4096:
        data.shuffle(size)
        assert f"shuffle(seed={size})" in warned()[0]
    data.shuffle(seed=1000), data.shuffle(0), data.shuffle(42), data.shuffle(1234)
    assert not warned()


@functools.cache
def random_crop():
    import albumentations as A

    return A.Compose([A.RandomCrop(8, 8), A.OneOf([A.HorizontalFlip(), A.GaussNoise()], p=1)])


def crop_with(augment, sample):
    return {"crop": augment(image=np.array(sample["image"]))["image"]}


class Holder:
    def __init__(self):
        self.parts = {"train": [random_crop()]}

    def __call__(self, sample):
        return crop_with(self.parts["train"][0], sample)


@pytest.mark.parametrize(
    "make",
    [
        Holder,
        lambda: functools.partial(crop_with, random_crop()),
        lambda: lambda sample: crop_with(random_crop(), sample),
        lambda: lambda sample: crop_with(random_crop.__wrapped__(), sample),
    ],
)
def test_albumentations_is_seeded_for_each_sample(data, warned, make):
    random_crop()
    batched = data.decode(image="png").map(make()).batch(8)
    loader = batched.load(workers=2)
    epochs = [run_job([loader])[0] for _ in range(2)]
    assert epochs[0] == run_job([batched.load(workers=0)])[0]
    assert len({row["crop"] for steps in epochs for step in steps for row in step}) > 90
    assert not warned()


def test_albumentations_keeps_a_seed_that_the_function_sets_and_its_own_outside(data):
    augment, image = random_crop.__wrapped__(), np.array(picture(64, 64))

    def seeded(sample):
        augment.set_random_seed(5)
        return crop_with(augment, sample)

    expected = seeded({"image": image})["crop"]
    following = augment(image=image)["image"]
    assert all((each["crop"] == expected).all() for each in data.decode(image="png").map(seeded))
    assert (augment(image=image)["image"] == following).all()


def test_albumentations_is_seeded_where_the_function_itself_imports_it(folder):
    script = f"""
import numpy as np, wdsload
def crop(image):
    import albumentations as A
    return A.RandomCrop(8, 8)(image=np.array(image))["image"]
data = wdsload.open({str(folder)!r}).decode(image="png").transform("image", crop)
assert (data[0]["image"] == data[0]["image"]).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random, torch.Generator])
def test_a_generator_of_the_users_own_warns(data, warned, make):
    own = make()
    data.map(lambda sample: sample | {"generator": own})
    assert "wdsload does not seed" in warned()[0]
    drawn = data.map(lambda _: {"x": np.random.default_rng(random.getrandbits(64)).random()})
    assert len({each["x"] for each in drawn}) == 48 and drawn[5] == drawn[5] and not warned()


@pytest.mark.parametrize(
    ("names", "stored"),
    [
        ({"x": "mask.png"}, [0, 1, 15, 255]),
        ({"depth": "b.png"}, [0, 1, 2, 100]),
        ({"x": "a.png"}, [0, 1, 15, 255]),
        ({"x": "b.png"}, [0, 1, 2, 100]),
    ],
)
def test_a_mask_decoded_as_a_picture_warns_once_and_the_ways_out_work(data, warned, names, stored):
    loader = data.decode(**names).batch(8).load(workers=2)
    list(loader), list(loader)
    (message,) = warned()
    assert "decoders.mask" in message
    ((name, field),) = names.items()
    for decoder in wdsload.decoders.mask, wdsload.decoders.raw:
        assert data.decode(**{name: (field, decoder)})[0][name].tolist() == [stored]
    assert data.decode(**{name: (field, wdsload.decoders.image())})[0][name].mode == "RGB"
    list(data.decode(image="png", label="cls"))
    assert not warned()


def test_one_random_transform_in_two_calls_warns_and_the_way_out_gives_one_draw(tmp_path, warned):
    file = encode(picture(64, 64), "PNG")
    samples = ({"__key__": key, "a.png": file, "b.png": file} for key in datasets.keys(8))
    data = wdsload.open(datasets.write(tmp_path, samples))
    pair, crop = data.decode(x="a.png", y="b.png"), v2.RandomCrop(8)
    for first, second in (crop, crop), (v2.Compose([crop]), lambda image: crop(image)):
        pair.transform("x", first).transform("y", second)
        (message,) = warned()
        assert "RandomCrop" in message and "transform(('x', 'y'), fn)" in message
    assert all(
        each["x"].tobytes() == each["y"].tobytes() for each in pair.transform(("x", "y"), crop)
    )
    resize = v2.Resize(8)
    pair.transform("x", resize).transform("y", resize)
    data.decode(x="a.png", y="a.png").transform("x", crop).transform("y", crop)
    assert not warned()


def test_looking_for_traps_runs_none_of_the_users_code(data, warned):
    def refuse(*_):
        raise RuntimeError("not set up yet")

    class Table(dict):
        values = __iter__ = refuse

    class Rows(list):
        __iter__ = __getitem__ = refuse

    lazy = [
        type("Lazy", (), {name: member})()
        for name, member in [("__class__", property(refuse)), ("__getattribute__", refuse)]
    ]
    held = [*lazy, weakref.proxy(Table()), Table(rows=Rows([random.Random(0)]))]
    mapped = data.map(lambda sample: {"count": len(held)})
    assert "Random of its own" in warned()[0]
    assert mapped[0]["count"] == 4


def test_a_jpeg_is_never_taken_for_a_mask(tmp_path, warned):
    folder = datasets.write(tmp_path, [{"__key__": "a", "jpg": encode(picture(8, 8))}])
    assert wdsload.open(folder).decode(instance_images="jpg")[0]["instance_images"].mode == "RGB"
    assert not warned()
