"""`pack folder --with`."""

import shlex

import pytest

import wdsload
from tests.pack.test_folder_splits import follow
from tests.support.packing import make_tree, picture, read_metadata, read_samples, run
from tests.support.raw_sources import pack, refusal


@pytest.mark.parametrize(
    ("main", "paired"),
    [
        ("000{}.png", "000{}.png"),
        ("000{}.png", "000{}x4.png"),
        ("000{}x4.png", "000{}.png"),
        ("img_{}_HR.png", "img_{}_LR.png"),
        ("tile_3x{}.png", "tile_3x{}.png"),
        ("{}_rgb.png", "{}_small.png"),
    ],
)
def test_files_are_paired_by_name_whatever_their_size(tmp_path, main, paired):
    large = {main.format(n): picture(n, "PNG") for n in range(3)}
    small = {paired.format(n): picture(n, "PNG", (6, 4)) for n in range(3)}
    src, folder = make_tree(tmp_path / "a", large), make_tree(tmp_path / "b", small)
    out = pack("folder", src, tmp_path / "out", "--with", f"small={folder}")
    found = {sample["png"]: sample["small.png"] for sample in read_samples(out).values()}
    assert found == dict(zip(large.values(), small.values(), strict=True))
    assert wdsload.open(out).decode(small="small.png")[0]["small"].size == (6, 4)


def test_several_folders_inside_src_are_paired_within_each_split(tmp_path):
    files = {}
    for split in "train", "val":
        files |= dict.fromkeys([f"{split}/rgb/a.jpg", f"{split}/masks/a.png"])
        files |= {f"{split}/depth/a.exr": split, f"{split}/notes/a.txt": f"\ufeff{split}\r\n"}
    flags = "--with", "depth=depth", "--with", "note=notes", "--masks", "masks"
    out = pack("folder", make_tree(tmp_path / "in", files), tmp_path / "out", *flags)
    [sample] = read_samples(out, "val").values()
    assert sorted(sample) == ["depth.exr", "jpg", "mask.png", "note.txt"]
    assert (sample["depth.exr"], sample["note.txt"]) == (b"val", b"val\n")
    assert read_metadata(out) == {"masks": ["mask.png"]}


def test_faulty_pairs_are_named_together(tmp_path, capsys):
    src = make_tree(tmp_path / "in", ["a.jpg", "b.jpg", "c.jpg", "d.jpg", "t_3x4.jpg"])
    files = dict.fromkeys(["a.png", "c.png", "c.jpg", "t_3x5.png"]) | {"d.png": "junk"}
    flags = "--with", f"lr={make_tree(tmp_path / 'lr', files)}"
    said = refusal(capsys, "folder", src, tmp_path / "out", *flags)
    for part in "4 bad", "no lr file of its name", "several lr files", "its lr d.png", "t_3x5.png":
        assert part in said
    assert "one NAME" in refusal(capsys, "folder", src, tmp_path / "out", *flags, *flags)
    out = pack("folder", src, tmp_path / "out", *flags, "--on-error", "skip")
    assert list(read_samples(out)) == ["a"]


def test_the_advice_for_a_folder_of_labels_keeps_them(tmp_path, capsys):
    src = make_tree(tmp_path / "in", {"images/a.jpg": None, "labels/a.txt": "STOP"})
    said = refusal(capsys, "folder", src, tmp_path / "out")
    assert run(*shlex.split(said.rpartition("run: wdsload")[2])) == 0
    assert read_samples(tmp_path / "out")["a"]["label.txt"] == b"STOP"


def test_a_folder_of_files_with_the_samples_names_gets_its_flag(tmp_path, capsys):
    files = {"top/0.jpg": None, "wrist/1.jpg": None, "act/0.json": "[0]", "act/1.json": "[1]"}
    source = make_tree(tmp_path / "in", files)
    pack("folder", source, tmp_path / "out")
    flags = capsys.readouterr().err.partition("too, add: ")[2].partition("\n")[0].split()
    out = pack("folder", source, tmp_path / "out", *flags)
    assert {s["label.json"] for s in read_samples(out).values()} == {b"[0]", b"[1]"}


@pytest.mark.parametrize(
    ("files", "fields", "splits"),
    [
        ("HR/{} LR/{}x4", "jpg pair.jpg", "train"),
        ("train/noisy/{} train/target/{}", "jpg pair.jpg", "train"),
        ("norain/{} rain/{}", "jpg pair.jpg", "train"),
        ("HR/{} LR/{} bicubic/{}", "jpg pair.jpg pair1.jpg", "train"),
        ("HR/{} LR/X2/{}x2 LR/X4/{}x4", "jpg pair.jpg pair1.jpg", "train"),
        ("HQ/cat/{} LQ/cat/{} HQ/dog/{} LQ/dog/{}", "cls jpg pair.jpg", "train"),
        ("HR/train/{} LR/train/{} HR/val/{} LR/val/{}", "jpg pair.jpg", "train val"),
        (
            "train/HR/cat/{} train/LR/cat/{} train/HR/dog/{} train/LR/dog/{}",
            "cls jpg pair.jpg",
            "train",
        ),
        ("train/HR/{} train/LR/{} test/LR/a{} test/LR/b7{}", "jpg pair.jpg", "train"),
        (
            "D_train_HR/{} D_train_LR/X4/{}x4 D_val_HR/8{} D_val_LR/X4/8{}x4",
            "jpg pair.jpg",
            "train val",
        ),
        (
            "train/a/sharp/{} train/a/blur/{} train/b/sharp/{} train/b/blur/{} "
            "test/a/sharp/{} test/a/blur/{}",
            "cls jpg pair.jpg",
            "train test",
        ),
    ],
)
def test_pairs_are_refused_as_classes_and_pack_by_the_advice(
    tmp_path, capsys, files, fields, splits
):
    names = [f"{name}.jpg".format(n) for name in files.split() for n in (1, 2)]
    source, out = make_tree(tmp_path / "in", names), tmp_path / "out"
    said = refusal(capsys, "folder", source, out)
    if "partners" not in said:  # the splits are settled first
        said = refusal(capsys, *shlex.split(said.partition("run: wdsload pack ")[2]))
    follow(said)
    samples = [each for split in splits.split() for each in read_samples(out, split).values()]
    assert {frozenset(sample) for sample in samples} == {frozenset(fields.split())}
    stored = [data for sample in samples for field, data in sample.items() if field != "cls"]
    wanted = [name for name in names if not name.startswith("test/LR")]
    assert sorted(stored) == sorted((source / name).read_bytes() for name in wanted)


def test_the_advice_keeps_a_split_that_has_no_partners(tmp_path, capsys):
    source = make_tree(tmp_path / "in", ["train/HR/1.jpg", "train/LR/1.jpg", "test/HR/2.jpg"])
    follow(refusal(capsys, "folder", source, tmp_path / "out"))
    assert [each.keys() for each in read_samples(tmp_path / "out", "test").values()] == [{"jpg"}]


def test_a_further_partner_gets_a_name_of_its_own(tmp_path, capsys):
    source = make_tree(tmp_path / "in", ["input/1.jpg", "target/1.jpg", "depth/1.jpg"])
    follow(refusal(capsys, "folder", source, tmp_path / "out", "--with", "pair=input"))
    [sample] = read_samples(tmp_path / "out").values()
    assert sample.keys() == {"jpg", "pair.jpg", "pair1.jpg"}


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ("high/a high/b high/c low/c low/d low/e", []),
        ("high/1 low/1 medium/1", []),
        ("Costco/1 Target/1", []),
        ("high/1 low/1", ["--classes"]),
    ],
)
def test_classes_that_resemble_pairs_stay_classes(tmp_path, files, flags):
    source = make_tree(tmp_path / "in", [f"{name}.jpg" for name in files.split()])
    out = pack("folder", source, tmp_path / "out", *flags)
    assert read_metadata(out)["classes"] == sorted(each.name for each in source.iterdir())


def test_naming_the_splits_does_not_excuse_images_outside_the_classes(tmp_path, capsys):
    source = make_tree(tmp_path / "in", ["a/cat/1.jpg", "b/1.jpg", "b/2.jpg"])
    flags = "--split", "train=a", "--split", "train=b"
    assert "2 are not" in refusal(capsys, "folder", source, tmp_path / "out", *flags)


def test_the_way_out_of_false_classes_holds_beside_another_flag(tmp_path, capsys):
    source = make_tree(tmp_path / "in", ["HR/1.jpg", "LR/1.jpg"])
    assert "add --classes" in refusal(capsys, "folder", source, tmp_path / "out", "--kind", "image")
