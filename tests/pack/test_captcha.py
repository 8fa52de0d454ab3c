import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support.packing import read_metadata, read_samples
from tests.support.raw_sources import (
    counts,
    pack,
    refusal,
    texts,
    write,
    write_captchas,
    write_image,
)


def test_a_record_keeps_the_bytes_and_cleans_the_answer(tmp_path):
    image = write_image(tmp_path / "in" / "day1" / "Ko4x.JPEG")
    out = pack("captcha", tmp_path / "in", tmp_path / "out")
    [record] = read_samples(out).values()
    assert record.keys() == {"jpeg", "txt", "json"}
    assert (record["jpeg"], record["txt"]) == (image.read_bytes(), b"K04X")
    assert json.loads(record["json"]) == {"source": "day1/Ko4x.JPEG"}
    assert read_metadata(out)["vocabulary"] == [" ", "<s>", "</s>", *"0248ADGHJKMNPRSTVWXY"]
    assert Tokenizer.from_file(str(out / "tokenizer.json")).encode("K04X").ids == [
        1,
        12,
        3,
        5,
        21,
        2,
    ]


@pytest.mark.parametrize(
    ("count", "flags", "expected"),
    [
        (25, [], {"train": 23, "val": 2}),
        (9, [], {"train": 9}),
        (100, ["--val-fraction", "0.29"], {"train": 71, "val": 29}),
        (12, ["--val-fraction", "0"], {"train": 12}),
    ],
)
def test_split_counts(tmp_path, capsys, count, flags, expected):
    out = pack("captcha", write_captchas(tmp_path / "in", count), tmp_path / "out", *flags)
    assert counts(out) == expected
    assert len(texts(out) | texts(out, "val")) == count
    assert f"train: {expected['train']}" in capsys.readouterr().out


def test_the_split_follows_the_seed_and_not_the_listing_order(tmp_path, monkeypatch):
    source = write_captchas(tmp_path / "in", 50)
    first = pack("captcha", source, tmp_path / "a")
    other = pack("captcha", source, tmp_path / "b", "--seed", 1)
    scandir = os.scandir

    class Reversed(list):
        __enter__ = list.__reversed__

        def __exit__(self, *error):
            pass

    monkeypatch.setattr(os, "scandir", lambda path: Reversed(scandir(path)))
    again = pack("captcha", source, tmp_path / "c")
    monkeypatch.undo()
    assert list(read_samples(again, "val")) == list(read_samples(first, "val"))
    assert list(read_samples(again)) == list(read_samples(first))
    assert texts(other, "val") != texts(first, "val")


@pytest.mark.parametrize("where", ["in/held", "elsewhere"])
def test_a_val_folder_is_all_of_val_and_none_of_train(tmp_path, where):
    write_captchas(tmp_path / "in", 20)
    write_captchas(tmp_path / where, 3)
    out = pack("captcha", tmp_path / "in", tmp_path / "out", "--val-dir", tmp_path / where)
    assert counts(out) == {"train": 20, "val": 3}
    assert "day0/A.png" in texts(out, "val")
    assert not read_samples(out).keys() & read_samples(out, "val").keys()


def test_a_val_folder_cannot_be_the_source(tmp_path, capsys):
    source = write_captchas(tmp_path / "in", 2)
    assert "no train" in refusal(capsys, "captcha", source, tmp_path / "out", "--val-dir", source)


@pytest.mark.parametrize(("alphabet", "expected"), [("ob.aé", "ob.aé"), ("auto", ".aboé")])
def test_with_an_alphabet_answers_stay_as_written(tmp_path, alphabet, expected):
    for name in "bo a.png", "a.é.jpg", "a.é.png":
        write_image(tmp_path / "in" / name)
    out = pack("captcha", tmp_path / "in", tmp_path / "out", "--alphabet", alphabet)
    assert sorted(texts(out).values()) == ["a.é", "a.é", "bo a"]
    assert read_metadata(out)["vocabulary"][3:] == list(expected)


@pytest.mark.parametrize(
    "flags", [("--alphabet", "aba"), ("--alphabet", "a b"), ("--val-fraction", "10")]
)
def test_faulty_options(tmp_path, capsys, flags):
    source = write_captchas(tmp_path / "in", 1)
    assert flags[0] in refusal(capsys, "captcha", source, tmp_path / "out", *flags)


def test_bad_samples_are_reported_together_or_left_out_before_the_split(tmp_path, capsys):
    source = write_captchas(tmp_path / "in", 19)
    write_image(source / "AZ.png")
    write(source / "XX.png", write_image(source / "XX.png").read_bytes()[:-40])
    for junk in ".DS_Store", "._A.png", "__MACOSX/A.png", ".cache/A.png", "notes.txt":
        write(source / junk, "junk")
    said = refusal(capsys, "captcha", source, tmp_path / "out")
    for part in "2 bad samples", "AZ.png", "'Z'", "--alphabet", "XX.png", "1 .txt":
        assert part in said
    out = pack("captcha", source, tmp_path / "out", "--on-error", "skip")
    assert counts(out) == {"train": 18, "val": 1}
    assert "left out 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("held_out", "expected"),
    [("test", {"train": 18, "val": 2, "test": 5}), ("Validation", {"train": 20, "val": 5})],
)
def test_folders_of_splits_are_kept_apart(tmp_path, held_out, expected):
    write_captchas(tmp_path / "in" / "train", 20)
    write_captchas(tmp_path / "in" / held_out, 5)
    out = pack("captcha", tmp_path / "in", tmp_path / "out")
    assert counts(out) == expected
    assert all(source.startswith("train/") for source in texts(out))


def test_an_empty_val_dir_is_refused(tmp_path, capsys):
    source = write_captchas(tmp_path / "in", 2)
    (source / "none").mkdir()
    said = refusal(capsys, "captcha", source, tmp_path / "out", "--val-dir", source / "none")
    assert "--val-fraction 0" in said


def test_no_samples_is_an_error(tmp_path, capsys):
    assert "no samples" in refusal(capsys, "captcha", tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    "source", ["captcha", "coco", "emnist", "formulas", "kohya", "prompts", "table"]
)
def test_each_script_is_its_command_and_needs_no_torch(source):
    root = Path(__file__).parents[2]
    script = root / "scripts" / f"pack_{source}.py"
    environment = os.environ | {"PYTHONPATH": str(root)}
    command = [sys.executable, "-X", "importtime", script, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    assert f"wdsload pack {source}" in result.stdout
    assert " torch\n" not in result.stderr and " pyarrow\n" not in result.stderr


@pytest.mark.parametrize("alphabet", ["auto", "\u00e9", "e\u0301"])
def test_an_accent_that_is_stored_apart_is_part_of_its_letter(tmp_path, alphabet):
    write_image(tmp_path / "in" / "e\u0301.png")
    out = pack("captcha", tmp_path / "in", tmp_path / "out", "--alphabet", alphabet)
    assert list(texts(out).values()) == read_metadata(out)["vocabulary"][3:] == ["\u00e9"]
