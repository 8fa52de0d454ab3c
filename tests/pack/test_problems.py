"""Bad samples are grouped by cause, and the closing advice works when it is followed."""

import re

import pytest

from tests.support.raw_sources import (
    counts,
    pack,
    refusal,
    write,
    write_captchas,
    write_config,
    write_formulas,
    write_image,
    write_prompts,
)


def test_real_captchas_get_one_cause_and_the_advice_keeps_them_all(shared_data, tmp_path, capsys):
    source = shared_data / "captcha" / "five_char"
    said = refusal(capsys, "captcha", source, tmp_path / "out")
    assert said.count("outside the vocabulary") == 1
    assert "177 samples" in said and len(said.splitlines()) < 12
    assert "skip" not in said and "remove" not in said
    flags = re.search(r"--alphabet \w+", said.splitlines()[-1])[0].split()
    assert sum(counts(pack("captcha", source, tmp_path / "out", *flags)).values()) == 200


def folder(root):
    for number in range(12):
        write_image(root / f"{number}.png")
    for number in range(3):
        write(root / f"{number}.txt", b"\n" * number + b"caf\xe9")
    return root, "is not UTF-8"


def captcha(root):
    write_captchas(root, 9)
    for name in "024":
        write(root / f"{name}.png", "")
    return root, "the file is empty"


def formulas(root):
    write_formulas(root, 12)
    for number in range(3):
        (root / f"f{number}.tex").unlink()
    return root, "there is no .tex"


def kohya(root):
    for number in range(12):
        write_image(root / "stills" / f"{number}.png")
        if number > 2:
            write(root / "stills" / f"{number}.txt", "a cat")
    return write_config(root / "c.toml", {"image_directory": "stills"}), "is missing"


def prompts(root):
    table = write_prompts(root, 12)
    for number in range(3):
        (root / f"{number}.png").unlink()
    return table, "there is no such file"


@pytest.mark.parametrize("make", [folder, captcha, formulas, kohya, prompts])
def test_a_cause_is_said_once_above_all_its_samples(tmp_path, capsys, make):
    source, cause = make(tmp_path / "in")
    said = refusal(capsys, make.__name__, source, tmp_path / "out")
    assert said.count(cause) == 1
    assert len(re.findall(r"(?m)^    .*\d\.png", said)) == 3
    flags = re.search(r"--on-error \w+", said.splitlines()[-1])[0].split()
    assert sum(counts(pack(make.__name__, source, tmp_path / "out", *flags)).values()) == 9
    assert capsys.readouterr().err.count(cause) == 1


def test_what_differs_stays_beside_each_sample(tmp_path, capsys):
    said = refusal(capsys, "folder", folder(tmp_path / "in")[0], tmp_path / "out")
    assert "3 samples: its caption …: line … is not UTF-8 (byte 0xe9)" in said
    assert "2.png (2.txt, 3)" in said


@pytest.mark.parametrize(("good", "ending"), [(0, "Mend them."), (1, "only 1 of the 4 samples.")])
def test_leaving_out_most_samples_is_not_advised(tmp_path, capsys, good, ending):
    write_formulas(tmp_path / "in", 3 + good)
    for number in range(3):
        write(tmp_path / "in" / f"f{number}.png", "")
    assert refusal(capsys, "formulas", tmp_path / "in", tmp_path / "out").strip().endswith(ending)
