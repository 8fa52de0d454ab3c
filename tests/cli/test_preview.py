import base64
import io
import json
import re
import runpy
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wdsload
from tests.support.packing import make_tree, picture, run
from wdsload.cli import preview

COLOUR = (200, 120, 90)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pictures, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            self.pictures.append(Image.open(io.BytesIO(base64.b64decode(data))))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def plain(write_tar):
    file = io.BytesIO()
    Image.new("RGB", (40, 20), COLOUR).save(file, "PNG")
    return write_tar("plain.tar", {"a.cls": b"3", "a.png": file.getvalue(), "a.txt": b"plain"})


@pytest.fixture
def page(tmp_path):
    def draw(*argv, code=0):
        assert run("preview", *argv, "-o", tmp_path / "page.html") == code
        return Page(tmp_path / "page.html")

    return draw


def test_the_page_has_pictures_labels_and_captions(packed, page):
    shown = page(packed)
    assert len(shown.pictures) == 12
    at = shown.texts.index("dog_001")
    assert shown.texts[at + 1 : at + 3] == ["1: dog", "a photo of dog/001"]
    assert len(page(packed, "--count", 5).pictures) == 5


def test_the_sheet_holds_the_picture_at_its_aspect_ratio(plain, tmp_path):
    assert run("preview", plain, "-o", tmp_path / "sheet.png", "--tile", 100) == 0
    pixels = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert (pixels == COLOUR).all(axis=2).sum() == 100 * 50


def test_words_from_a_tar_stay_text(write_tar, page, tmp_path):
    markup = '"><script>alert(1)</script>&amp;'
    members = {"<b>.jpg": picture(), "<b>.txt": markup.encode(), "<b>.cls": b"<i>"}
    members |= {"\udcff.txt": b"\x1b\0\xff" + b"x" * 100_000}
    tar = write_tar("<u>.tar", members)
    shown = page(tar)
    assert {markup, "<b>", "<i>"} <= set(shown.texts)
    assert not shown.tags & {"script", "b", "i", "u"}
    assert run("preview", tar, "-o", tmp_path / "sheet.png") == 0


def test_a_bad_image_is_named_and_the_rest_are_shown(write_tar, page, capsys):
    tar = write_tar("a.tar", {"bad.jpg": picture()[:-99], "good.jpg": picture()})
    assert len(page(tar, code=1).pictures) == 1
    assert "'bad'" in capsys.readouterr().err


def test_remote_shards_give_the_same_pictures(packed, page, s3, s3_flags):
    remote = page(s3.upload(packed), *s3_flags).pictures
    assert [p.tobytes() for p in remote] == [p.tobytes() for p in page(packed).pictures]


@pytest.mark.parametrize(
    ("mean", "deviation"), [(0, 1), (0.5, 0.5), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)
def test_the_usual_normalisations_are_undone(mean, deviation):
    levels = np.random.default_rng(0).integers(130, 170, (8, 8, 3), np.uint8)
    tensor = ((levels / 255 - mean) / deviation).astype(np.float32).transpose(2, 0, 1)
    assert np.array_equal(preview._picture(tensor), levels)


def test_a_recipe_shows_the_crop_in_its_true_colours(plain, page):
    shown = page(plain, "--recipe", "--option", "size=32")
    assert shown.pictures[0].size == (192, 192)
    assert shown.pictures[0].getpixel((5, 5)) == COLOUR
    assert {"class 3", "plain"} <= set(shown.texts)


def test_the_recipe_is_the_one_that_the_data_was_packed_for(tmp_path, page):
    src = make_tree(tmp_path / "src", ["ko4x.png"])
    assert run("pack", "captcha", src, tmp_path / "out") == 0
    shown = page(tmp_path / "out", "--recipe")
    assert "K04X" in shown.texts
    assert shown.pictures[0].width / shown.pictures[0].height == pytest.approx(300 / 80, 0.01)


def test_the_users_own_code_is_run(plain, page, tmp_path, capsys):
    code = """
import wdsload
from PIL import ImageOps

def invert(image):
    return ImageOps.invert(image)

def make(url, size):
    return wdsload.open(url).decode(image="png").transform("image", invert).batch(size)

def broken(image):
    raise KeyError("oops")
"""
    script = make_tree(tmp_path, {"mine.py": code}) / "mine.py"
    for flags in (
        ["--transform", f"{script}:invert"],
        [f"--pipeline={script}:make", "--option=size=2"],
    ):
        assert page(plain, *flags).pictures[0].getpixel((5, 5)) == (55, 135, 165)
    assert run("preview", plain, "--transform", f"{script}:absent") == 2
    assert run("preview", plain, "--transform", f"{script}:broken") == 1
    assert "oops" in capsys.readouterr().err


@pytest.mark.parametrize("code", [0, 2])
def test_a_script_that_exits_as_it_is_imported_is_told_why(packed, tmp_path, capsys, code):
    (script := tmp_path / "train.py").write_text(f"raise SystemExit({code})")
    assert run("preview", packed, "-o", tmp_path / "a.png", "--transform", f"{script}:f") == 1
    assert "__main__" in capsys.readouterr().err


def test_a_step_is_shown_with_its_shards_and_keys(packed, page, tmp_path, capsys):
    data = wdsload.open(packed).shuffle()
    with data.batch(5).load() as first, data.batch(4).load() as second:
        list(first.steps(2))
        second.load_state_dict(first.state_dict())
        *_, batch = second.steps(31)
    (tmp_path / "state.json").write_text(json.dumps(second.state_dict()))
    flags = "--step", 30, "--count", 2, "--world-size", 2, "--state", tmp_path / "state.json"
    shown = page(packed, "--recipe", *flags)
    assert [text for text in shown.texts if text in batch["__key__"]] == batch["__key__"]
    lines = capsys.readouterr().out.splitlines()[:4]
    for line, key in zip(lines, batch["__key__"], strict=True):
        shard = line.partition(": ")[2].removesuffix(f", sample {key!r}")
        assert shard in shown.texts
        assert f"{key}.cls".encode() in Path(shard).read_bytes()
    assert len(page(packed, *flags, "--rank", 1).pictures) == 2


@pytest.mark.parametrize("data", ["data.shuffle()", "wdsload.blend({'a': data}, {'a': 1})"])
def test_a_state_of_another_size_needs_the_world_size(packed, page, tmp_path, capsys, data):
    script, state = tmp_path / "run.py", tmp_path / "state.json"
    script.write_text(
        f"import wdsload\ndef make(url):\n    data = wdsload.open(url)\n    return {data}.batch(2)"
    )
    batches = runpy.run_path(str(script))["make"](packed)
    ranks = [batches.load(workers=0, rank=rank, world_size=2) for rank in (0, 1)]
    list(ranks[0].steps(4))
    state.write_text(json.dumps(ranks[0].state_dict()))
    for step in 2, 5:
        flags = "--pipeline", f"{script}:make", "--step", step, "--state", state
        assert run("preview", packed, "-o", tmp_path / "page.html", *flags) == 2
        assert "size of 4, but this one is 2. Give --world-size" in capsys.readouterr().err
        page(packed, *flags, "--world-size", 2)
        out, err = capsys.readouterr()
        expected = [key for rank in ranks for key in rank.batch_at(step)["__key__"]]
        assert re.findall(r"sample '(.*)'\n", out) == expected and "batch size" not in err
    page(packed, *flags, "--world-size", 1)
    assert "as if resumed" in capsys.readouterr().err

    list((alone := batches.load(workers=0)).steps(4))
    state.write_text(json.dumps(alone.state_dict()))
    assert set(alone.batch_at(5)["__key__"]) <= set(page(packed, *flags).texts)


def test_a_step_names_and_draws_the_substitute(packed, page, tmp_path, capsys):
    batches = wdsload.open(packed).shuffle().batch(4)
    gone = batches[0]["__key__"][1]
    (tmp_path / "gone.json").write_text(json.dumps([gone]))
    got = batches.load(workers=0, exclude=[gone]).batch_at(0)["__key__"]
    shown = page(packed, "--step", 0, "--count", 4, "--exclude", tmp_path / "gone.json")
    assert f"(excluded)\nrank 0: sample {got[1]!r} (the substitute)" in capsys.readouterr().out
    assert [text for text in shown.texts if text in got] == got and len(shown.pictures) == 4


def test_a_step_of_packs_names_every_sample(packed, page, tmp_path, capsys):
    script = tmp_path / "packs.py"
    script.write_text(
        "import wdsload\n"
        "def make(url):\n"
        "    packs = wdsload.open(url).pack_sequences('frames', 3)\n"
        "    return wdsload.blend({'a': packs}, {'a': 1}).batch(2)\n"
    )
    flags = "--pipeline", f"{script}:make", "--step", 7
    shown = page(packed, *flags)
    packs = runpy.run_path(str(script))["make"](packed)[7]["__keys__"]
    expected = [(str(number), key) for number, pack in enumerate(packs) for key in pack]
    assert re.findall(r"pack (\d): .*, sample '(.*)'\n", capsys.readouterr().out) == expected
    assert len(expected) > 2 and {", ".join(pack) for pack in packs} <= set(shown.texts)

    gone, *rest = max(packs, key=len)
    (tmp_path / "gone.json").write_text(json.dumps([gone]))
    assert ", ".join(rest) in page(packed, *flags, "--exclude", tmp_path / "gone.json").texts
    assert f"sample {gone!r} (excluded)" in capsys.readouterr().out
