"""Configs in sd-scripts' dialect, from the files to the batches."""

import json
import re
from collections import Counter

import pytest
import torch

from tests.support.packing import read_metadata
from tests.support.raw_sources import counts, pack, refusal, texts, write, write_image
from tests.support.recipe_checks import batches, column
from wdsload import recipes
from wdsload.pack.sources.kohya.keys import SD_SCRIPTS_DEFAULTS
from wdsload.pack.sources.kohya.rules import Settings


def config(root, *subsets, **dataset):
    lines = []
    tables = [("", {"resolution": 32} | dataset), *((".subsets", subset) for subset in subsets)]
    for ending, table in tables:
        lines += [f"[[datasets{ending}]]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
    return write(root / "c.toml", "\n".join(lines))


def images(root, name, count=1, caption=None, size=(40, 20)):
    for number in range(count):
        path = write_image(root / name / f"{number}.png", size, seed=number)
        if caption is not None:
            write(path.with_suffix(".caption"), caption)
    return {"image_dir": name}


@pytest.mark.parametrize(
    ("options", "size", "bucket"),
    [
        ({}, (640, 480), (576, 448)),
        ({}, (3000, 300), (1024, 256)),
        ({"min_bucket_reso": 384, "max_bucket_reso": 640}, (3000, 300), (640, 384)),
        ({"bucket_reso_steps": 32}, (1920, 1080), (672, 384)),
        ({"bucket_no_upscale": True}, (500, 300), (448, 256)),
        ({"bucket_no_upscale": True}, (1920, 1080), (640, 384)),
    ],
)
def test_buckets(options, size, bucket):
    fields = SD_SCRIPTS_DEFAULTS | {"resolution": (512, 512), "enable_bucket": True} | options
    assert Settings("image", subset_of=0, **fields).bucket_for(*size) == bucket


def test_subsets_share_batches_and_regularisation_images_come_as_often_as_the_rest(tmp_path):
    cats = images(tmp_path, "cats", 2, "a cat\nunused line") | {"num_repeats": 3}
    dog = images(tmp_path, "dog") | {"class_tokens": "sks dog"}
    others = images(tmp_path, "others", 3) | {"class_tokens": "animal", "is_reg": True}
    out = pack("kohya", config(tmp_path, cats, dog, cats, others, batch_size=20), tmp_path / "out")
    [batch] = batches(recipes.kohya(out))
    assert Counter(zip(batch["text"], batch["is_reg"].tolist(), strict=True)) == {
        ("a cat", False): 6,
        ("sks dog", False): 1,
        ("animal", True): 7,
    }
    assert len(column(recipes.kohya(out, train=False), "text")) == 6


@pytest.mark.parametrize(
    ("caption", "options", "plain", "drawn"),
    [
        ("b", {"caption_prefix": "a,", "caption_suffix": "c"}, "a, b c", {"a, b c"}),
        ("a,b,c", {"shuffle_caption": True, "keep_tokens": 1}, "a, b, c", {"a, b, c", "a, c, b"}),
        (
            "a ||| b;;;c, d ||| e",
            {"shuffle_caption": True, "keep_tokens_separator": "|||", "secondary_separator": ";;;"},
            "a, b,c, d, e",
            {"a, b,c, d, e", "a, d, b,c, e"},
        ),
        ("{a|b} {{x}}\nc", {"enable_wildcard": True}, "a {x}", {"a {x}", "b {x}", "c"}),
        ("a", {"caption_dropout_rate": 0.5}, "a", {"a", ""}),
        ("a, b", {"caption_tag_dropout_rate": 0.5, "keep_tokens": 1}, "a, b", {"a", "a, b"}),
    ],
)
def test_captions(tmp_path, caption, options, plain, drawn):
    subset = images(tmp_path, "in", 1, caption) | options | {"num_repeats": 40}
    out = pack("kohya", config(tmp_path, subset, batch_size=40), tmp_path / "out")
    assert set(first := column(recipes.kohya(out), "text")) == drawn
    assert column(recipes.kohya(out), "text") == first
    assert column(recipes.kohya(out, train=False), "text") == [plain]


def test_a_flip_and_a_crop_are_shared_with_the_conditioning_image(tmp_path):
    subset = images(tmp_path, "in", 1, "a", (34, 32)) | {"num_repeats": 60}
    subset["conditioning_data_dir"] = images(tmp_path, "guides", size=(34, 32))["image_dir"]
    source = config(tmp_path, subset, batch_size=60, flip_aug=True, random_crop=True)
    [batch] = batches(recipes.kohya(pack("kohya", source, tmp_path / "out")))
    assert torch.equal(batch["image"], batch["control"])
    assert len(batch["image"].unique(dim=0)) == 6  # three places, mirrored or not
    assert batch["original_size"].unique(dim=0).tolist() == [[32, 34]]
    by_left = [batch["image"][batch["crop_top_left"][:, 1] == left] for left in range(3)]
    for first, last in zip(by_left, by_left[::-1], strict=True):
        assert torch.equal(first.unique(dim=0), last.flip(-1).unique(dim=0))
    shifted = by_left[0][..., 2:].unique(dim=0), by_left[2][..., :-2].unique(dim=0)
    assert torch.equal(*shifted)


@pytest.mark.parametrize("name", ["meta.json", "meta.jsonl"])
def test_a_metadata_file_gives_captions_and_tags(tmp_path, name):
    entries = {"0": {"caption": "a cat", "tags": "grey, asleep"}, "1.png": {"tags": "dog"}}
    lines = (json.dumps({"image_path": path} | entry) for path, entry in entries.items())
    write(tmp_path / name, "\n".join(lines) if name.endswith("l") else json.dumps(entries))
    source = config(tmp_path, images(tmp_path, "in", 2) | {"metadata_file": name})
    out = pack("kohya", source, tmp_path / "out")
    assert texts(out) == {"0": "a cat,grey, asleep", "1.png": "dog"}


def test_validation_split(tmp_path):
    source = config(tmp_path, images(tmp_path, "in", 10, "a"), validation_split=0.3)
    out = pack("kohya", source, tmp_path / "out")
    assert counts(out) == {"train": 7, "val": 3}
    assert len(column(recipes.kohya(out, "val"), "text")) == 3


def test_datasets_that_share_a_folder_must_hold_out_the_same_images(tmp_path, capsys):
    subset = images(tmp_path, "in", 10, "a")
    first = config(tmp_path, subset, validation_split=0.3).read_text()
    source = config(tmp_path, subset, resolution=64)
    write(source, f"{first}\n{source.read_text()}")
    assert "3 image(s) would be in both" in refusal(capsys, "kohya", source, tmp_path / "out")
    write(source, f"{first}\n{first}")
    assert counts(pack("kohya", source, tmp_path / "out")) == {"train": 14, "val": 6}


def test_keys_are_kept_and_those_that_we_cannot_honour_are_refused(tmp_path, capsys):
    subset = images(tmp_path, "in", 1, "a") | {"alpha_mask": False, "color_aug": True}
    source = config(tmp_path, subset, network_multiplier=0.5)
    said = refusal(capsys, "kohya", source, tmp_path / "out")
    assert "line 7, datasets[0].subsets[0]: wdsload cannot honour 'color_aug'" in said
    out = pack(
        "kohya", write(source, source.read_text().replace("color_aug = true", "")), tmp_path / "out"
    )
    kept = {"network_multiplier": 0.5, "alpha_mask": False}
    assert read_metadata(out)["datasets"][0]["kept"] == kept


def test_faults_name_their_subset(tmp_path, capsys):
    first = images(tmp_path, "in", 1, "a")
    source = config(tmp_path, first, {"image_directory": "in", "batch_size": 2}, is_reg=True)
    said = refusal(capsys, "kohya", source, tmp_path / "out")
    assert "line 3, datasets[0]: 'is_reg' belongs in a subset" in said
    assert "line 7, datasets[0].subsets[1]: 'image_directory' is a key of musubi-tuner" in said
    assert "line 8, datasets[0].subsets[1]: 'batch_size' belongs in a dataset" in said


def test_the_advice_for_captions_with_another_extension_works(tmp_path, capsys):
    source = config(tmp_path, images(tmp_path, "in", 2))
    for number in range(2):
        write(tmp_path / "in" / f"{number}.txt", "a cat")
    said = refusal(capsys, "kohya", source, tmp_path / "out")
    assert "skip" not in said
    write(source, source.read_text() + "\n" + re.search(r"Set (.*) in datasets\[0\]", said)[1])
    assert set(texts(pack("kohya", source, tmp_path / "out")).values()) == {"a cat"}
