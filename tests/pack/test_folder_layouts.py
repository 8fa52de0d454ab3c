"""Zips and masks."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.support.packing import (
    contents,
    make_photos,
    make_tree,
    read_metadata,
    read_samples,
)
from tests.support.raw_sources import pack, refusal


def zipped(folder, path, top="", separator="/", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(folder.rglob("*.*"), reverse=True):
            name = top + file.relative_to(folder).as_posix()
            archive.writestr(name.replace("/", separator), file.read_bytes())
        archive.writestr("__MACOSX/cat/._0.jpg", "junk")
    return path


def mask(level, kind="PNG", size=(24, 16), mode="L"):
    Image.new(mode, size, level).save(file := io.BytesIO(), kind)
    return file.getvalue()


def levels(out, split="train"):
    return {
        key: np.asarray(Image.open(io.BytesIO(fields["mask.png"]))).max()
        for key, fields in read_samples(out, split).items()
    }


@pytest.mark.parametrize(("top", "separator"), [("", "/"), ("my/photos/", "/"), ("photos/", "\\")])
def test_a_zip_gives_the_bytes_of_its_folder(tmp_path, top, separator):
    photos = make_photos(tmp_path / "photos")
    source = zipped(photos, tmp_path / "a.ZIP", top, separator)
    out = pack("folder", source, tmp_path / "out", "--workers", 2, "--max-count", 4)
    assert contents(out) == contents(pack("folder", photos, tmp_path / "plain", "--max-count", 4))


def test_a_damaged_zip_names_its_member(tmp_path, capsys):
    source = zipped(make_photos(tmp_path / "in", 3), tmp_path / "a.zip", method=zipfile.ZIP_STORED)
    whole = source.read_bytes()
    source.write_bytes(whole.replace(b"a photo of cat", b"a photo of bat"))
    said = refusal(capsys, "folder", source, tmp_path / "out")
    assert "a.zip/cat/000.jpg: its caption 000.txt: the zip is damaged" in said
    source.write_bytes(whole[:-30])
    assert "cannot read this zip" in refusal(capsys, "folder", source, tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "image", "masks", "name"),
    [
        ("images", "images/{}/a.jpg", "masks", "masks/{}/a.png"),
        (".", "images/{}/a.jpg", "masks", "masks/{}/a_mask.png"),
        (".", "{}/images/a.jpg", None, "{}/masks/a.jpg.png"),
    ],
)
def test_masks_are_paired_within_their_split(tmp_path, source, image, masks, name):
    files = {image.format(split): None for split in ("train", "val", "test")}
    root = make_tree(
        tmp_path / "in", files | {name.format("train"): mask(1), name.format("val"): mask(2)}
    )
    out = pack(
        "folder", root / source, tmp_path / "out", "--masks", root / masks if masks else "masks"
    )
    [train], [val], [test] = (read_samples(out, s).values() for s in ("train", "val", "test"))
    assert (train["mask.png"], val["mask.png"], test.keys()) == (mask(1), mask(2), {"jpg"})
    assert (train.keys(), read_metadata(out)) == ({"jpg", "mask.png"}, {"masks": ["mask.png"]})


def test_masks_of_other_formats_keep_their_values_and_may_be_zipped(tmp_path):
    images = make_tree(tmp_path / "images", ["a.jpg", "b.jpg"])
    masks = make_tree(
        tmp_path / "m", {"a.bmp": mask(7, "BMP"), "b.tif": mask(999, "TIFF", mode="I;16")}
    )
    out = pack(
        "folder", images, tmp_path / "out", "--masks", zipped(masks, tmp_path / "m.zip", "m/")
    )
    assert levels(out) == {"a": 7, "b": 999}


def test_faulty_masks_are_named_together(tmp_path, capsys):
    images = make_tree(
        tmp_path / "images", [f"{name}.jpg" for name in ("a", "b", "c", "d", "e", "f")]
    )
    files = {
        "a.png": mask(1),
        "c.png": mask(1, size=(16, 24)),
        "d.png": mask(1),
        "d.bmp": mask(1, "BMP"),
        "e.tif": mask(0.5, "TIFF", mode="F"),
        "f.png": "junk",
        "stray.png": mask(1),
    }
    flags = "--masks", make_tree(tmp_path / "masks", files)
    said = refusal(capsys, "folder", images, tmp_path / "out", *flags)
    for part in "5 bad", "no mask of its", "EXIF", "several masks", "cannot hold", "stray.png":
        assert part in said
    assert levels(pack("folder", images, tmp_path / "out", *flags, "--on-error", "skip")) == {
        "a": 1
    }
    assert "no folder" in refusal(capsys, "folder", images, tmp_path / "other", "--masks", "gone")


@pytest.mark.parametrize(
    ("image", "name", "splits"),
    [
        ("{}/a.jpg", "{}/a.png", {"training": "train"}),
        ("{}/a.jpg", "{}/a.png", {"training": "train", "validation": "validation"}),
        ("{}/ulm/a_leftImg8bit.png", "{}/ulm/a_gtFine_labelIds.png", {"train": "train"}),
    ],
)
def test_the_layouts_of_ade20k_and_cityscapes(tmp_path, image, name, splits):
    images = make_tree(tmp_path / "images", [image.format(folder) for folder in splits])
    masks = make_tree(tmp_path / "gt", {name.format(f): mask(n) for n, f in enumerate(splits)})
    out = pack("folder", images, tmp_path / "out", "--masks", masks)
    assert [[*levels(out, split).values()] for split in splits.values()] == [
        [n] for n in range(len(splits))
    ]
    assert "classes" not in read_metadata(out)
