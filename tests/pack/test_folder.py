import codecs
import io
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.packing import (
    contents,
    make_photos,
    make_tree,
    picture,
    read_metadata,
    read_samples,
    run,
)
from wdsload import native
from wdsload.dataset.open import open_dataset
from wdsload.format.tar.ustar import check_key
from wdsload.pack.keys import safe_keys
from wdsload.pack.sources.folder.companions import clean_caption
from wdsload.storage import Store


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def labels(out, split="train"):
    return {key: int(sample["cls"]) for key, sample in read_samples(out, split).items()}


def test_real_photos_keep_their_bytes_labels_and_upright_sizes(shared_data, out, capsys):
    assert run("pack", "folder", shared_data / "photos", out) == 0
    assert capsys.readouterr().out == "train: 256 samples\n"
    expected = {p.read_bytes(): int(p.parent.name[1]) for p in shared_data.glob("photos/*/*")}
    samples = read_samples(out)
    assert {s["jpg"]: int(s["cls"]) for s in samples.values()} == expected
    dataset = open_dataset(str(out), store=Store())
    assert dataset.shard_count > 4
    rows = dataset.rows(np.arange(256))
    (turned,) = [n for n, key in enumerate(rows.key_list()) if "can_opener" in key]
    cell = rows.cells[turned, rows.fields.index("jpg")]
    stored = Image.open(io.BytesIO(samples[rows.key_list()[turned]]["jpg"]))
    assert (cell["height"], cell["width"]) == stored.size


def test_classes_are_numbered_as_imagefolder_numbers_them(src, out, capsys):
    make_tree(src, ["b/1.jpg", "B2/deep/er/2.jpg", "10/3.jpg", "9/4.jpg"])
    (src / "a").mkdir()
    assert run("pack", "folder", src, out) == 0
    assert read_metadata(out)["classes"] == ["10", "9", "B2", "a", "b"]
    assert labels(out) == {"10_3": 0, "9_4": 1, "B2_deep_er_2": 2, "b_1": 4}
    assert "hold no images but keep their ids: a" in capsys.readouterr().err


def test_a_flat_folder_has_no_classes(src, out):
    make_tree(src, {"a.JPEG": None, "b.Png": None, "b.TXT": "bee", "notes/todo.md": "x"})
    assert run("pack", "folder", src, out) == 0
    assert {key: set(s) for key, s in read_samples(out).items()} == {
        "a": {"jpg"},
        "b": {"png", "txt"},
    }
    assert read_metadata(out) == {}


def test_split_folders_become_splits_that_share_class_ids(src, out):
    make_tree(src, ["train/cat/1.jpg", "train/dog/2.jpg", "Val/dog/3.jpg"])
    assert run("pack", "folder", src, out) == 0
    assert labels(out) == {"train_cat_1": 0, "train_dog_2": 1}
    assert labels(out, "val") == {"Val_dog_3": 1}


def test_whatever_is_left_out_is_counted_but_hidden_files_are_ignored(src, out, capsys):
    hidden = [".a.jpg", "cat/._1.jpg", ".git/x.jpg", "__MACOSX/cat/1.jpg"]
    others = {"cat/x.pdf": "", "cat/y.mp4": "", "cat/lone.txt": "", "cat/1.txt": "\n"}
    make_tree(src, dict.fromkeys(["cat/1.jpg", "cat/2.jpg", "cover.jpg", *hidden]) | others)
    assert run("pack", "folder", src, out) == 0
    assert labels(out) == {"cat_1": 0, "cat_2": 0}
    assert capsys.readouterr().err.replace("wdsload: warning: ", "").splitlines() == [
        "left out 2 files (not an image): cat/x.pdf, cat/y.mp4",
        "left out 1 file (text with no image of its name): cat/lone.txt",
        "left out 1 file (not in a class folder): cover.jpg",
        "no caption for 1 of the images: cat/2.jpg",
        "an empty caption for 1 of the images: cat/1.jpg",
    ]


def test_one_subfolder_does_not_make_a_flat_folder_lose_its_images(src, out, capsys):
    make_tree(src, ["1.jpg", "2.jpg", "thumbs/1.jpg"])
    assert run("pack", "folder", src, out) == 1
    assert "--no-classes" in capsys.readouterr().err
    assert run("pack", "folder", src, out, "--no-classes") == 0
    assert [set(sample) for sample in read_samples(out).values()] == [{"jpg"}] * 3


def test_awkward_names_each_keep_their_own_image_and_caption(src, out):
    stems = ["a.b", "a b", "a_b", "猫", "犬", "é", "x" * 200, "-rf", "__x__", "\x1b[2J", "\udcff"]
    files = {f"{stem}.jpg": picture(n) for n, stem in enumerate(stems)}
    make_tree(src, files | {f"{stem}.txt": str(n) for n, stem in enumerate(stems)})
    assert run("pack", "folder", src, out) == 0
    found = {int(sample["txt"]): sample["jpg"] for sample in read_samples(out).values()}
    assert found == {n: picture(n) for n in range(len(stems))}


def test_images_of_one_stem_share_a_caption_unless_they_have_their_own(src, out):
    make_tree(src, {"a.jpg": None, "a.jpeg": None, "a.png": None, "a.txt": "1", "a.png.txt": "2"})
    assert run("pack", "folder", src, out) == 0
    found = sorted((s["txt"], min(s)) for s in read_samples(out).values())
    assert found == [(b"1", "jpg"), (b"1", "jpg"), (b"2", "png")]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("aA._-1/é猫 \n", max_size=4) | st.text(min_size=60, max_size=90)))
def test_keys_are_safe_unique_and_independent_of_order(names):
    keys = safe_keys(names)
    assert len({key.lower() for key in keys}) == len(names)
    for key in keys:
        check_key(key, None)
        assert key.isascii() and len(key) <= 80
    backwards = zip(names[::-1], safe_keys(names[::-1]), strict=True)
    assert set(backwards) == set(zip(names, keys, strict=True))


@pytest.mark.parametrize(
    "saved",
    [
        "café\nau lait".encode(),
        "café\r\nau lait\r\n".encode("utf-8-sig"),
        "café\rau lait\r".encode(),
        "café\r\nau lait".encode("utf-16"),
        codecs.BOM_UTF16_BE + "café\nau lait".encode("utf-16-be"),
        "\n café\nau lait \n\n".encode("utf-32"),
    ],
)
def test_captions_read_the_same_however_they_were_saved(saved):
    assert clean_caption(saved) == "café\nau lait".encode()


def test_all_problems_are_reported_together_before_anything_is_written(src, out, capsys):
    files = {
        "good.jpg": None,
        "cut.jpg": picture()[:-40],
        "cut2.png": picture(kind="PNG")[:-40],
        "empty.jpg": b"",
        "page.jpg": "<html>",
        "latin.jpg": None,
        "latin.txt": "one\ncafé".encode("cp1252"),
        "wide.jpg": None,
        "wide.txt": "cat".encode("utf-16-le"),
    }
    make_tree(src, files)
    (src / "dangling.jpg").symlink_to("nowhere")
    (src / "self.jpg").symlink_to("self.jpg")
    os.mkfifo(src / "fifo.jpg")
    named = ["cut.jpg", "cut2.png", "empty.jpg", "page.jpg", "latin.txt: line 2", "wide.txt"]
    named += ["dangling.jpg", "self.jpg", "fifo.jpg", "9 bad samples"]

    assert run("pack", "folder", src, out) == 1
    message = capsys.readouterr().err
    assert [name for name in named if name not in message] == []
    assert not out.exists()

    assert run("pack", "folder", src, out, "--on-error", "skip") == 0
    message = capsys.readouterr().err
    assert [name for name in named if name not in message] == []
    assert list(read_samples(out)) == ["good"]


@pytest.mark.skipif(not native.available(), reason="Pillow pads a scan that ends early")
def test_decode_finds_damage_that_the_structure_hides(src, out, capsys):
    whole = picture(size=(128, 128))
    make_tree(src, {"hollow.jpg": whole[: len(whole) // 2] + b"\xff\xd9"})
    assert run("pack", "folder", src, out, "--decode") == 1
    assert "hollow.jpg" in capsys.readouterr().err


def test_links_are_followed_but_never_in_a_circle(src, out, tmp_path, capsys):
    make_tree(src, ["cat/1.jpg"])
    make_tree(tmp_path / "elsewhere", ["2.jpg"])
    (src / "dog").symlink_to(tmp_path / "elsewhere")
    (src / "cat" / "up").symlink_to(src)
    (src / "dog" / "above").symlink_to(tmp_path)
    assert run("pack", "folder", src, out) == 0
    assert labels(out) == {"cat_1": 0, "dog_2": 1}
    assert "a link back to a folder above it): cat/up, dog/above" in capsys.readouterr().err


@pytest.mark.parametrize("inside", ["a-shards", "build/v1/shards", "cat/shards", "."])
def test_out_may_lie_inside_src(src, out, inside, capsys):
    make_photos(src)
    assert run("pack", "folder", src, out) == 0
    for _ in range(2):
        assert run("pack", "folder", src, src / inside) == 0
        assert contents(src / inside) == contents(out)
    assert run("pack", "folder", src, out) == 0
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [("missing", 1, "no such folder"), ("README.pdf", 2, "is a file"), (".", 1, "holds no images")],
)
def test_a_wrong_source_is_named(src, out, capsys, name, code, cause):
    make_tree(src, {"README.pdf": ""})
    assert run("pack", "folder", src / name, out) == code
    assert cause in capsys.readouterr().err


@pytest.mark.skipif(not native.available(), reason="needs the C kernel")
def test_tile_jpeg_rewrites_jpegs_with_the_same_pixels(src, out):
    files = {"a.jpg": picture(1, size=(320, 64), progressive=True), "b.png": picture(2, "PNG")}
    make_tree(src, files)
    assert run("pack", "folder", src, out, "--tile-jpeg") == 0
    samples = read_samples(out)
    tiled = Image.open(io.BytesIO(samples["a"]["jpg"]))
    assert "progressive" not in tiled.info and b"\xff\xdd\x00\x04" in samples["a"]["jpg"]
    assert tiled.tobytes() == Image.open(src / "a.jpg").tobytes()
    assert samples["b"]["png"] == files["b.png"]
    assert run("pack", "folder", src, out) == 2


def test_tile_jpeg_without_the_kernel_says_so_at_once(src, out, monkeypatch, capsys):
    monkeypatch.setattr(native, "available", lambda: False)
    assert run("pack", "folder", src, out, "--tile-jpeg") == 2
    assert "kernel" in capsys.readouterr().err


def test_a_split_without_class_folders_is_packed_without_labels(src, out, capsys):
    make_tree(src, ["train/a/1.jpg", "train/b/1.jpg", "test/1.jpg", "test/2.jpg", "test/3.jpg"])
    assert run("pack", "folder", src, out) == 0
    assert "no cls: test" in capsys.readouterr().err
    assert labels(out) == {"train_a_1": 0, "train_b_1": 1}
    assert [list(sample) for sample in read_samples(out, "test").values()] == [["jpg"]] * 3
