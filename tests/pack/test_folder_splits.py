"""A folder's splits and classes are known, or it is refused with a command that works."""

import json
import re
import shlex
import shutil

import pytest

import wdsload
from tests.support.packing import make_tree, picture, read_metadata, read_samples, run
from tests.support.raw_sources import pack, refusal

SPLITS = "train", "val", "test", "pred"
CAT_AND_DOG = ["cat", "dog"]


def tree(root, folders):
    return make_tree(root, [f"{folder}/{n}.jpg" for n, folder in enumerate(folders.split())])


def classes_by_split(out):
    names = read_metadata(out).get("classes")
    return {
        split: sorted(names[int(s["cls"])] if "cls" in s else "" for s in samples.values())
        for split in SPLITS
        if (samples := read_samples(out, split))
    }


def follow(said):
    assert run(*shlex.split(re.search(r"run: wdsload (.*)", said)[1]), "--workers", 1) == 0


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("seg_train", "seg_test"),
        ("TrainSet", "TestSet"),
        ("trainset", "testset"),
        ("train2017", "test2017"),
        ("training_set/training_set", "test_set/test_set"),
    ],
)
def test_folders_that_differ_only_in_their_split_are_splits(tmp_path, train, test):
    source = tree(tmp_path / "in", f"{train}/cat {train}/dog {test}/dog")
    out = pack("folder", source, tmp_path / "out")
    assert classes_by_split(out) == {"train": CAT_AND_DOG, "test": ["dog"]}
    assert read_metadata(out) == {"classes": CAT_AND_DOG}


@pytest.mark.parametrize(
    "folders",
    [
        "bullet_train test_tube",
        "train bus/red",
        "inner_tube test_tube train",
        "valid/a valid/b invalid/a invalid/b",
        "mask no_mask",
        "train test a b c image mask f g",
        "cat/day cat/night dog/day dog/night",
        "cat/images dog/images",
        "part1 part2",
    ],
)
def test_real_classes_pass_unremarked(tmp_path, capsys, folders):
    out = pack("folder", tree(tmp_path / "in", folders), tmp_path / "out")
    assert classes_by_split(out) == {"train": sorted(f.split("/")[0] for f in folders.split())}
    assert not capsys.readouterr().err


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train/cat train/dog val/cat samples", {"train": CAT_AND_DOG, "val": ["cat"]}),
        ("train/cat train/dog extra", {"train": CAT_AND_DOG}),
        ("train/cat training/dog", {"train": CAT_AND_DOG}),
        ("cat/train dog/train cat/test", {"train": CAT_AND_DOG, "test": ["cat"]}),
        ("train/cat/images train/dog/images val/images", {"train": CAT_AND_DOG, "val": [""]}),
        ("train/cat train/dog test/unknown", {"train": CAT_AND_DOG, "test": [""]}),
        ("train/x/cat train/x/dog val/x/dog", {"train": CAT_AND_DOG, "val": ["dog"]}),
        ("train test1", {"train": [""], "test": [""]}),
        ("train_images/cat train_images/dog test/cat", {"train": CAT_AND_DOG, "test": ["cat"]}),
        (
            "pets/cat pets/dog pets-test-set/cat pets-test-set/dog",
            {"train": CAT_AND_DOG, "test": CAT_AND_DOG},
        ),
        ("data_256/cat data_256/dog val_256", {"train": CAT_AND_DOG, "val": [""]}),
        (
            "Final_Training/Images/cat Final_Training/Images/dog Final_Test/Images",
            {"train": CAT_AND_DOG, "test": [""]},
        ),
        ("val/cat val/dog", {"train": CAT_AND_DOG}),
        ("part1/cat part1/dog part2/cat part2/dog", {"train": sorted(CAT_AND_DOG * 2)}),
    ],
)
def test_an_unknown_layout_is_refused_with_a_command_that_works(
    tmp_path, capsys, folders, expected, zipped
):
    source = tree(tmp_path / "my data", folders)
    if zipped:
        source = shutil.make_archive(source, "zip", tmp_path, "my data")
    follow(refusal(capsys, "folder", source, tmp_path / "out"))
    assert classes_by_split(tmp_path / "out") == expected


@pytest.mark.parametrize("flags", [(), ("--no-classes",)])
def test_splits_inside_a_wrapper_are_never_merged(tmp_path, capsys, flags):
    source = tree(tmp_path / "in", "data/train data/val")
    follow(refusal(capsys, "folder", source, tmp_path / "out", *flags))
    assert classes_by_split(tmp_path / "out") == {"train": [""], "val": [""]}
    out = pack("folder", source, tmp_path / "all", *flags, "--split", "train=data", "--no-classes")
    assert classes_by_split(out) == {"train": ["", ""]}


@pytest.mark.parametrize("folders", ["images masks", "testing training", "bus test train"])
def test_one_flag_says_that_the_folders_are_classes(tmp_path, folders):
    out = pack("folder", tree(tmp_path / "in", folders), tmp_path / "out", "--classes")
    assert classes_by_split(out) == {"train": folders.split()}


@pytest.mark.parametrize("folders", ["trainval test", "training validation evaluation"])
def test_rarer_words_are_splits_too(tmp_path, folders):
    source = tree(tmp_path / "in", " ".join(f"{name}/cat" for name in folders.split()))
    out = pack("folder", source, tmp_path / "out")
    assert read_metadata(out) == {"classes": ["cat"]}
    assert len(read_samples(out, folders.split()[-1])) == 1


def test_splits_may_be_named_and_may_nest(tmp_path, capsys):
    source = tree(tmp_path / "in", "cat dog held/dog")
    out = pack("folder", source, tmp_path / "out", "--split", "train=.", "--split", "val=./held/")
    assert classes_by_split(out) == {"train": CAT_AND_DOG, "val": ["dog"]}
    assert read_metadata(out) == {"classes": CAT_AND_DOG}
    for splits, cause in [
        (["val=gone"], "It has: cat, dog, held"),
        (["held"], "NAME=FOLDER"),
        (["../up=held"], "NAME=FOLDER"),
        (["val=held", "test=held"], "two splits"),
    ]:
        flags = [f"--split={split}" for split in splits]
        assert cause in refusal(capsys, "folder", source, tmp_path / "other", *flags)


def test_a_class_that_a_split_spells_otherwise_is_refused(tmp_path, capsys):
    source = tree(tmp_path / "in", "train/sea_lion train/dog val/Sea-Lion val/dog")
    assert "Sea-Lion in val and sea_lion" in refusal(capsys, "folder", source, tmp_path / "out")


def test_splits_may_have_classes_of_their_own(tmp_path):
    out = pack("folder", tree(tmp_path / "in", "train/a train/b val/c val/d"), tmp_path / "out")
    assert classes_by_split(out) == {"train": ["a", "b"], "val": ["c", "d"]}


def test_many_images_outside_the_class_folders_are_not_dropped_unasked(tmp_path, capsys):
    source = tree(tmp_path / "in", "cat " * 12 + ". " * 11)
    assert "11 are not" in refusal(capsys, "folder", source, tmp_path / "out")
    assert len(wdsload.open(pack("folder", source, tmp_path / "out", "--classes"))) == 12


COCO = {
    "images": [{"id": 1, "file_name": "a.jpg"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 2, 2]}],
    "categories": [{"id": 1, "name": "cat"}],
}
MASK = picture(kind="PNG")
SEGMENTED = {"images/a.jpg": None, "masks/a.png": MASK}


@pytest.mark.parametrize(
    ("files", "fields"),
    [
        ({"images/a.jpg": None, "train.csv": "id,breed\na,pug\n"}, {"jpg", "cls", "json"}),
        (SEGMENTED, {"jpg", "mask.png"}),
        ({f"train/{name}": data for name, data in SEGMENTED.items()}, {"jpg", "mask.png"}),
        ({"train/a.jpg": None, "train_masks/a_mask.png": MASK}, {"jpg", "mask.png"}),
        (
            {"train2017/a.jpg": None, "annotations/instances_train.json": json.dumps(COCO)},
            {"jpg", "json"},
        ),
        ({"images/a.jpg": None}, {"jpg"}),
    ],
)
def test_folders_of_images_or_masks_are_no_classes(tmp_path, capsys, files, fields):
    follow(refusal(capsys, "folder", make_tree(tmp_path / "my data", files), tmp_path / "out"))
    assert [sample.keys() for sample in read_samples(tmp_path / "out").values()] == [fields]


def test_masks_go_with_the_split_that_has_their_folders(tmp_path, capsys):
    source = tree(tmp_path / "in", "test/crack test/hole train/good")
    make_tree(source, {"gt/crack/0_mask.png": MASK, "gt/hole/1_mask.png": MASK})
    follow(refusal(capsys, "folder", source, tmp_path / "out"))
    assert [s["mask.png"] for s in read_samples(tmp_path / "out").values()] == [MASK] * 2


def test_masks_among_their_images_are_no_samples(tmp_path, capsys):
    source = make_tree(tmp_path / "in", {"a.jpg": None, "a_mask.png": MASK})
    said = refusal(capsys, "folder", source, tmp_path / "out")
    (source / "masks").mkdir()
    (source / "a_mask.png").rename(source / "masks" / "a_mask.png")
    follow(said)
    assert read_samples(tmp_path / "out")["a"]["mask.png"] == MASK


def test_labels_beside_unlabelled_images_are_pointed_out(tmp_path, capsys):
    files = {"a.jpg": None, "metadata.jsonl": b'{"file_name": "a.jpg", "text": "a"}'}
    source = shutil.make_archive(
        tmp_path / "a", "zip", tmp_path, make_tree(tmp_path / "in", files).name
    )
    out = pack("folder", source, tmp_path / "out")
    said = capsys.readouterr().err
    shutil.unpack_archive(source, *shlex.split(re.search("unzip it into (.*) and run", said)[1]))
    follow(said)
    assert read_samples(out)["a"]["txt"] == b"a"
