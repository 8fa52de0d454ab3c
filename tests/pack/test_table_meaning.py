"""Which image, class and split a table's row gets."""

import gzip
import json
import re
import shlex

import pytest

from tests.support.packing import make_tree, picture, read_metadata, read_samples
from tests.support.raw_sources import counts, pack, refusal, write


def table(root, name="all.jsonl", **columns):
    count = len(next(iter(columns.values())))
    columns.setdefault("image", [f"{n}.jpg" for n in range(count)])
    make_tree(root, list(dict.fromkeys(columns["image"])))
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return write(root / name, "\n".join(map(json.dumps, rows)))


def ids(out):
    samples = read_samples(out)
    return [int(s["cls"]) if "cls" in (s := samples[k]) else None for k in sorted(samples, key=int)]


def test_an_odd_cell_is_a_bad_row_and_renumbers_nothing(tmp_path, capsys):
    source = table(tmp_path, label=["2", "10", "?", "NA"])
    assert "line 3: its label '?'" in refusal(capsys, "table", source, tmp_path / "out")
    assert ids(pack("table", source, tmp_path / "out", "--on-error", "skip")) == [2, 10, None]
    out = pack("table", source, tmp_path / "names", "--classes")
    assert read_metadata(out) == {"classes": ["10", "2", "?", "NA"]}


def test_scores_are_no_class_unless_asked(tmp_path, capsys):
    labels = ["0.5", "1.5", "?"]
    source = table(tmp_path, labels=labels)
    assert ids(pack("table", source, tmp_path / "out")) == [None] * len(labels)
    assert "--classes" in refusal(capsys, "table", source, tmp_path / "b", "--label", "labels")
    out = pack("table", source, tmp_path / "b", "--classes")
    assert read_metadata(out) == {"classes": sorted(labels)}


@pytest.mark.parametrize(
    "labels",
    [
        ["dog", "hot dog"],
        ["very negative", "negative", "neutral", "positive", "very positive"],
        ["mild", "very mild", "severe", "very severe"],
        [f"{rank} of {suit}" for rank in ("ace", "two", "six") for suit in ("clubs", "hearts")],
        ["Paris, France", "Lyon, France", "tench, Tinca tinca"],
        ["0", "1", "A", "a", "?"],
    ],
)
def test_names_that_share_words_are_classes(tmp_path, labels):
    out = pack("table", table(tmp_path, label=labels), tmp_path / "out")
    assert ids(out) == [sorted(labels).index(label) for label in labels]


def test_na_among_names_needs_a_decision(tmp_path, capsys):
    source = table(tmp_path, label=["EU", "NA", "SA"])
    assert "'NA' may be the name of a class" in refusal(capsys, "table", source, tmp_path / "out")
    assert ids(pack("table", source, tmp_path / "out", "--classes")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "cells", "held_out"),
    [
        ("fold", ["train", "train", "test"], "test"),
        ("Usage", ["Training", "Training", "PublicTest"], "publictest"),
        ("is_valid", [False, False, True], "val"),
        ("is_training_image", [1, 1, 0], "test"),
        ("partition", [0, 1, 2], "2"),
    ],
)
def test_a_column_that_may_hold_splits_needs_a_decision(tmp_path, capsys, name, cells, held_out):
    source = table(tmp_path, **{name: cells})
    assert f"add --split {name}" in refusal(capsys, "table", source, tmp_path / "out")
    out = pack("table", source, tmp_path / "out", "--split", name)
    assert list(read_samples(out, held_out)) == ["2"]
    assert counts(pack("table", source, tmp_path / "all", "--no-split")) == {"train": 3}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("seg_train seg_test", {"train": 1, "test": 1}),
        ("data/train/a data/val/a", {"train": 1, "val": 1}),
        ("coco/train2014 coco/val2014", {"train": 2}),
        ("bullet_train test_tube", {"train": 2}),
    ],
)
def test_the_folders_of_the_images_give_splits(tmp_path, folders, expected):
    source = table(tmp_path, image=[f"{folder}/a.jpg" for folder in folders.split()])
    assert counts(pack("table", source, tmp_path / "out")) == expected


def test_no_table_with_rows_of_its_own_is_left_out(tmp_path, capsys):
    source = table(tmp_path / "in", "train.jsonl", image=["a.jpg"]).parent
    table(source, "all.jsonl", image=["a.jpg"])
    other = table(source, "holdout.jsonl", image=["b.jpg"])
    assert "holdout.jsonl has the columns" in refusal(capsys, "table", source, tmp_path / "out")
    write(source / "dev.jsonl.gz", gzip.compress(other.read_bytes()))
    other.unlink()
    out = pack("table", source, tmp_path / "out")
    assert (list(read_samples(out)), list(read_samples(out, "dev"))) == (["a"], ["b"])


def test_a_json_column_has_one_type_in_all_splits(tmp_path, capsys):
    source = table(tmp_path / "in", "train.jsonl", image=["a.jpg"], v=[1]).parent
    table(source, "test.jsonl", image=["b.jpg"], v=["1"])
    assert "'v'" in refusal(capsys, "table", source, tmp_path / "out")


@pytest.mark.parametrize(("ending", "flags"), [(".jpg", ()), ("", ("--image", "{a}.jpg"))])
def test_a_first_row_is_not_taken_for_the_header(tmp_path, capsys, ending, flags):
    make_tree(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    source = write(tmp_path / "a.csv", "".join(f"{name}{ending},0\n" for name in "abc"))
    assert "has no header" in refusal(capsys, "table", source, tmp_path / "out", *flags)


def test_one_class_in_two_spellings_is_refused(tmp_path, capsys):
    source = table(tmp_path, label=["caf\u00e9", "cafe\u0301", "Caf\u00e9."])
    assert "--classes" in refusal(capsys, "table", source, tmp_path / "out")
    assert ids(pack("table", source, tmp_path / "out", "--classes")) == [1, 1, 0]


@pytest.mark.parametrize("name", ["Split", "data set"])
def test_a_column_makes_splits(tmp_path, name):
    source = table(tmp_path, **{name: ["train", "TEST", " Training", "val"]})
    out = pack("table", source, tmp_path / "out")
    found = [sorted(read_samples(out, split)) for split in ("train", "val", "test")]
    assert found == [["0", "2"], ["3"], ["1"]]
    assert counts(pack("table", source, tmp_path / "all", "--no-split")) == {"train": 4}


def test_a_split_column_of_other_values_needs_a_decision(tmp_path, capsys):
    source = table(tmp_path, split=["train", "restval", None, "../up"], set=list("abcd"))
    assert "add --split split" in refusal(capsys, "table", source, tmp_path / "out")
    assert "2 bad" in refusal(capsys, "table", source, tmp_path / "out", "--split", "split")
    out = pack("table", source, tmp_path / "out", "--split", "split", "--on-error", "skip")
    assert (list(read_samples(out)), list(read_samples(out, "restval"))) == (["0"], ["1"])


def test_a_column_divides_train_but_never_takes_from_a_held_out_table(tmp_path, capsys):
    source = table(tmp_path / "in", "training.jsonl", split=["train", "val"]).parent
    table(source, "testing.jsonl", image=["9.jpg"])
    assert counts(pack("table", source, tmp_path / "out")) == {"train": 1, "val": 1, "test": 1}
    table(source, "testing.jsonl", image=["9.jpg"], split=["train"])
    assert "named for test" in refusal(capsys, "table", source, tmp_path / "other")


def test_paths_in_splits_beside_a_stray_folder_are_refused(tmp_path, capsys):
    source = table(tmp_path, image=["train/a.jpg", "test/a.jpg", "extra/a.jpg"])
    assert "also in extra" in refusal(capsys, "table", source, tmp_path / "out")
    assert counts(pack("table", source, tmp_path / "out", "--no-split")) == {"train": 3}


def test_an_image_in_two_splits_is_a_bad_row_unless_rows_were_split(tmp_path, capsys):
    source = table(tmp_path, image=["a.jpg", "./a.jpg", "b.jpg"], split=["test", "train", "test"])
    assert "line 1: it is in test, but train" in refusal(capsys, "table", source, tmp_path / "out")
    out = pack("table", source, tmp_path / "out", "--on-error", "skip")
    assert list(read_samples(out, "test")) == ["b"]
    questions = table(tmp_path, image=["a.jpg"] * 3, split=["train", "train", "test"])
    assert counts(pack("table", questions, tmp_path / "other")) == {"train": 2, "test": 1}


@pytest.mark.parametrize(
    ("header", "row", "path"),
    [
        ("id,image", "{n},coco/{own}.jpg", "images/coco/{own}.jpg"),
        ("id,image_id", "{n},{own}", "images/{own}.jpg"),
        ("number,animal", "{half},{animal}", "photos/{animal}/{half}.jpg"),
        ("label,id", "{half},{own}", "{own}.jpg"),
    ],
)
def test_advice_gives_each_row_its_own_image(tmp_path, capsys, header, row, path):
    rows = [{"n": n, "own": 5 - n, "half": n // 2, "animal": "ab"[n % 2]} for n in range(6)]
    make_tree(tmp_path, {path.format(**cells): picture(cells["n"]) for cells in rows})
    lines = [f"{header},text", *(f"{row.format(**cells)},row {cells['n']}" for cells in rows)]
    source = write(tmp_path / "train.csv", "\n".join(lines))
    flags = shlex.split(
        re.search(r"Add (.*)\.$", refusal(capsys, "table", source, tmp_path / "o"))[1]
    )
    samples = read_samples(pack("table", source, tmp_path / "o", *flags)).values()
    assert {s["txt"]: s["jpg"] for s in samples} == {b"row %d" % n: picture(n) for n in range(6)}


def test_advice_does_not_choose_between_columns_that_both_find_files(tmp_path, capsys):
    make_tree(tmp_path, ["0.jpg", "1.jpg"])
    source = write(tmp_path / "a.csv", "row,scene\n0,1\n1,0\n")
    said = refusal(capsys, "table", source, tmp_path / "out")
    assert "Several patterns" in said and "{row}.jpg" in said and "{scene}.jpg" in said
