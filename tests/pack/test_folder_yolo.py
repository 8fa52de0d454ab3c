"""YOLO folders, from their files to the boxes of `recipes.coco`."""

import json
import shutil

import pytest
from PIL import Image

import wdsload
from tests.support.packing import contents, make_tree, picture, read_metadata, read_samples
from tests.support.raw_sources import pack, refusal

PHOTO = picture(size=(200, 100))
BOX = "1 0.5 0.5 0.2 0.4\n"
ULTRALYTICS = "images/{split}/{name}.jpg", "labels/{split}/{name}.txt"
ROBOFLOW = "{split}/images/{name}.jpg", "{split}/labels/{name}.txt"


def yolo(root, layout=ULTRALYTICS, labels=None, more=None):
    files = {}
    for place, text in (labels or {"train/a": BOX, "val/b": BOX}).items():
        split, name = place.split("/")
        image, label = (pattern.format(split=split, name=name) for pattern in layout)
        files |= {image: PHOTO} | ({} if text is None else {label: text})
    return make_tree(root, files | (more or {}))


def entries(out, split="train"):
    found = (json.loads(sample["json"]) for sample in read_samples(out, split).values())
    return {entry["file_name"].rpartition("/")[2][:-4]: entry for entry in found}


def targets(out, split="train"):
    data = wdsload.recipes.coco(out, split, size=200, train=False)
    return {sample["__key__"][-1]: sample["target"] for sample in data}


@pytest.mark.parametrize(
    ("layout", "held_out", "settings"),
    [
        (
            ULTRALYTICS,
            "val",
            "path: /content/pets\ntrain: images/train\nval: [images/val]\ntest:\n"
            "names:\n  0: no\n  1: 007\n",
        ),
        (
            ROBOFLOW,
            "valid",
            "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
            "nc: 2\nnames: ['no', '007']\n",
        ),
        (ULTRALYTICS, "holdout", "train: train.txt\nval: images\\holdout\\\nnames: [no, 007]"),
        (ROBOFLOW, "val", "\ufeffnames: [no, 007]\r\n"),
    ],
)
def test_one_command_gives_splits_names_and_boxes(tmp_path, layout, held_out, settings):
    labels = {
        "train/a": BOX + "\r\n0 0.1 0.1 0.6 0.1 0.6 0.9\r\n",
        "train/b": "",
        "train/c": None,
        f"{held_out}/d": BOX,
    }
    more = {"data.yaml": settings, "train.txt": "".join(f"./images/train/{n}.jpg\n" for n in "abc")}
    out = pack("folder", yolo(tmp_path / "in", layout, labels, more), tmp_path / "out")
    assert read_metadata(out)["classes"] == ["no", "007"]
    found = targets(out)
    assert found["a"]["boxes"].tolist() == [[80, 30, 120, 70], [20, 10, 120, 90]]
    assert found["a"]["labels"].tolist() == [1, 0]
    assert found["a"]["masks"].sum((1, 2)).tolist() == [0, pytest.approx(4000, rel=0.03)]
    assert found["b"]["boxes"].shape == found["c"]["boxes"].shape == (0, 4)
    assert list(targets(out, "val")) == ["d"]


def test_a_zip_and_several_workers_give_the_same_shards(tmp_path):
    src = yolo(
        tmp_path / "top/pets", more={"data.yaml": "train: images/train\nval: images/val\nnc: 2"}
    )
    archive = shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "top")
    out = pack("folder", archive, tmp_path / "zipped", "--workers", 2)
    assert contents(out) == contents(pack("folder", src, tmp_path / "out"))


def test_nothing_in_the_yaml_is_run(tmp_path):
    marker = tmp_path / "ran"
    settings = (
        f"names: [a, b]\ndownload: touch {marker}\nx: !!python/object/apply:os.mkdir [{marker}]"
    )
    pack("folder", yolo(tmp_path / "in", more={"data.yaml": settings}), tmp_path / "out")
    assert not marker.exists()


def test_bad_lines_are_named(tmp_path, capsys):
    bad = {
        "0,5 0,5": "is not numbers",
        "0 .5 .5 .1 .1 .9": "is not a class and then",
        "2 .5 .5 .1 .1": "has no class from 0 to 1",
        "0 100 50 20 20": "must give shares",
        "0 .5 nan .1 .1": "must give shares",
    }
    labels = {f"train/{n}": BOX + line for n, line in enumerate(bad)} | {"train/good": BOX}
    src = yolo(tmp_path / "in", labels=labels, more={"classes.txt": "cat\ndog\n"})
    said = refusal(capsys, "folder", src, tmp_path / "out")
    assert "5 bad samples" in said and "its labels 0.txt: line 2" in said
    assert all(line in said and cause in said for line, cause in bad.items())
    assert list(entries(pack("folder", src, tmp_path / "out", "--on-error", "skip"))) == ["good"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("names: [a", "not valid YAML"),
        ("names: {cat: 0}", "`names` must be"),
        ("nc: 3\nnames: [a, b]", "`nc` is 3"),
        ("train: gone\nnames: [a, b]", "no images at gone"),
    ],
)
def test_a_faulty_yaml_is_named(tmp_path, capsys, settings, cause):
    src = yolo(tmp_path / "in", more={"data.yaml": settings})
    said = refusal(capsys, "folder", src, tmp_path / "out")
    assert "data.yaml" in said and cause in said


def test_held_out_images_are_never_trained_on(tmp_path, capsys):
    src = yolo(tmp_path / "in", labels=dict.fromkeys(["day/a", "night/b", "val/c"], BOX))
    assert "--split" in refusal(capsys, "folder", src, tmp_path / "out")
    flags = "--yolo", "--split", "train=images", "--split", "val=images/val"
    out = pack("folder", src, tmp_path / "out", *flags)
    assert (sorted(entries(out)), list(entries(out, "val"))) == (["a", "b"], ["c"])


def test_labels_beside_their_images_need_the_flag(tmp_path, capsys):
    src = yolo(tmp_path / "in", ("{split}/{name}.jpg", "{split}/{name}.txt"))
    assert "txt" in read_samples(pack("folder", src, tmp_path / "captions"))["train_a"]
    assert "--yolo" in capsys.readouterr().err
    (settings := tmp_path / "pets.yaml").write_text("names: {1: dog}")
    out = pack("folder", src, tmp_path / "out", "--yolo", settings)
    assert read_metadata(out)["classes"] == ["N/A", "dog"]
    assert targets(out)["a"]["boxes"].tolist() == [[80, 30, 120, 70]]


def test_keypoints_are_no_polygon(tmp_path):
    more = {"data.yaml": "names: [hand]\nkpt_shape: [2, 3]"}
    src = yolo(tmp_path / "in", labels={"train/a": "0 .5 .5 .2 .4 .5 .5 2 0 0 0"}, more=more)
    assert entries(pack("folder", src, tmp_path / "out"))["a"]["annotations"] == [
        {"category_id": 0, "bbox": [80, 30, 40, 40], "keypoints": [100, 50, 2, 0, 0, 0]}
    ]


@pytest.mark.parametrize(
    ("flags", "box"), [((), [40, 60, 60, 140]), (("--drawn-on", "stored"), [80, 30, 120, 70])]
)
def test_boxes_follow_a_photo_that_exif_turns(tmp_path, flags, box):
    (exif := Image.Exif())[274] = 6
    more = {"images/train/a.jpg": picture(size=(200, 100), exif=exif)}
    out = pack("folder", yolo(tmp_path / "in", more=more), tmp_path / "out", *flags)
    assert targets(out)["a"]["boxes"].tolist() == [box]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("1 .5 .5 .2 .4\n", "nc: 2"),
        ("0 .111 .222 .333 .444 .555 .777\n", "nc: 2"),
        ("0 .5 .5 .2 .4 -333.333 .123\n", "nc: 2\nkpt_shape: [1, 2]"),
    ],
)
def test_max_bytes_holds_though_labels_grow_into_json(tmp_path, line, settings):
    labels = {f"train/a{number}": line * 60 for number in range(12)}
    source = yolo(tmp_path / "in", labels=labels, more={"data.yaml": settings})
    limit = 4 * len(PHOTO) + 30_000
    shards = pack("folder", source, tmp_path / "out", "--max-bytes", limit).glob("*.tar")
    assert limit / 2 < max(shard.stat().st_size for shard in shards) <= limit


def test_a_missing_train_folder_never_stands_for_all_the_images(tmp_path, capsys):
    settings = "nc: 2\ntrain: ../train/images\nval: ../valid/images\n"
    source = yolo(tmp_path / "in", more={"data.yaml": settings})
    assert "--split train=FOLDER" in refusal(capsys, "folder", source, tmp_path / "out")
    flags = "--split", "train=images/train", "--split", "val=images/val"
    out = pack("folder", source, tmp_path / "out", *flags)
    assert ([*entries(out)], [*entries(out, "val")]) == (["a"], ["b"])


def test_the_images_alone_name_the_folder_that_has_their_boxes(tmp_path, capsys):
    source = yolo(tmp_path / "in")
    pack("folder", source / "images/train", tmp_path / "a")
    assert f"pack {source} itself" in capsys.readouterr().err
    said = refusal(capsys, "folder", source / "images", tmp_path / "b", "--yolo")
    assert f"pack {source} itself" in said
