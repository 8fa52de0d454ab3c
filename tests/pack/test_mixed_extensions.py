"""Naming one extension takes the files that stand in its place, and no others."""

import json
import re
import shutil

import pytest

import wdsload
from tests.pack.test_table_files import sound
from tests.support.films import film
from tests.support.packing import make_tree, picture
from tests.support.raw_sources import pack, write, write_image


def widths(images):
    return [image.width for image in images]


def written(folder, *samples):
    """Each field is an image as wide as its number."""
    with wdsload.ShardWriter(folder / "shards") as writer:
        for key, fields in enumerate(samples):
            files = {
                f: write_image(folder / f"a.{f}", (n, 8)).read_bytes() for f, n in fields.items()
            }
            writer.write({"__key__": str(key), **files})
    return wdsload.open(folder / "shards")


@pytest.mark.parametrize("index", [True, False])
def test_one_extension_takes_every_photo_and_its_paired_file(tmp_path, index):
    for width, name in enumerate(["in/a.jpg", "in/b.png", "lr/a.png", "lr/b.webp"], 8):
        write_image(tmp_path / name, (width, 8))
    out = pack("folder", tmp_path / "in", tmp_path / "out", "--with", f"lr={tmp_path / 'lr'}")
    data = wdsload.open(out, index=index).decode(image="jpg", small="lr.png?")
    assert sorted(widths([s["image"], s["small"]]) for s in data) == [[8, 10], [9, 11]]


def test_one_extension_takes_every_video_and_sound(tmp_path):
    film(tmp_path / "films/a.mp4")
    film(tmp_path / "films/b.mkv")
    data = wdsload.open(pack("folder", tmp_path / "films", tmp_path / "a"))
    clips = data.decode(clip=("mp4", wdsload.decoders.clip(2)))
    assert [len(sample["clip"]) for sample in clips] == [2, 2]
    sounds = make_tree(tmp_path / "sounds", {"a.wav": sound(), "b.aif": sound()})
    data = wdsload.open(pack("folder", sounds, tmp_path / "b"))
    waves = data.decode(wave=("wav", wdsload.decoders.audio(8000)))
    assert [sample["wave"].shape[-1] for sample in waves] == [800, 800]


def test_a_pattern_takes_a_whole_list_of_mixed_files_and_no_other_column(tmp_path):
    for width, name in enumerate(["a.jpg", "b.png", "c.jpg", "m.png"], 8):
        write_image(tmp_path / name, (width, 8))
    rows = [{"image": ["a.jpg", "b.png", "c.jpg"], "mask_file_names": ["m.png"]}]
    out = pack("table", write(tmp_path / "a.json", json.dumps(rows)), tmp_path / "out")
    [sample] = wdsload.open(out).decode(images="*.jpg", second="1.png")
    assert widths(sample["images"]) == [8, 10]  # the PNG was asked for by itself
    [sample] = wdsload.open(out).decode(images="*.jpg")
    assert widths(sample["images"]) == [8, 9, 10]


def test_a_mask_beside_its_photo_never_stands_in_for_it(tmp_path):
    data = written(tmp_path, {"jpg": 8, "png": 9}, {"jpg": 8, "png": 9}, {"png": 9})
    assert data.decode(image="jpg?")[2]["image"] is None
    with pytest.raises(wdsload.DataError, match="'jpg;png'") as caught:
        data.decode(image="jpg")[2]
    assert "Mend" not in str(caught.value)


def test_a_function_gets_only_the_format_that_it_named(tmp_path):
    source = make_tree(tmp_path / "in", {"a.jpg": picture(0)})
    write_image(source / "b.png")
    data = wdsload.open(pack("folder", source, tmp_path / "out"))
    assert {sample["raw"] for sample in data.decode(raw=("jpg?", bytes))} == {picture(0), None}


def foreign(folder, way, *samples):
    """As `written`, but with no manifest, and opened in that way."""
    written(folder, *samples)
    tar = shutil.copy(next(folder.glob("shards/*.tar")), folder / "theirs.tar")
    data = wdsload.open(tar, index=way != "streamed")
    return data.map(dict, threads=True) if way == "late" else data


@pytest.mark.parametrize("way", ["indexed", "streamed", "late"])
@pytest.mark.parametrize(
    "samples",
    [
        [{"0.jpg": 8, "1.png": 9, "2.webp": 10}],
        [{"0.jpg": 8, "1.png": 9}, {"0.jpg": 8, "1.jpg": 9}, {"0.jpg": 8}],
        [{"0.png": 8, "1.jpg": 9}, {"0.jpg": 8}],
        [{"frame_0.jpg": 8, "frame_1.png": 9}],
        [{"0.jpg": 8, "0.mask.png": 1, "1.png": 9, "1.mask.png": 1}],
    ],
)
def test_a_pattern_may_not_thin_other_programs_lists_unless_it_says_so(tmp_path, samples, way):
    data, first = foreign(tmp_path, way, *samples), samples[0]
    with pytest.raises(wdsload.Error, match=r"such as \w+\.png") as caught:
        list(data.decode(images="*.jpg"))
    whole, lenient = re.findall("write '(.*?)'", str(caught.value))[:2]
    taken, left = (widths(next(iter(data.decode(x=each)))["x"]) for each in (whole, lenient))
    assert taken == [width for field, width in first.items() if "mask" not in field]
    assert left == [width for field, width in first.items() if field.endswith("jpg")]


@pytest.mark.parametrize("way", ["indexed", "streamed", "late"])
@pytest.mark.parametrize("mask", ["{}.png", "{}.mask.png", "mask_{}.png"])
def test_a_pattern_leaves_the_masks_beside_its_frames(tmp_path, mask, way):
    first = {"0.jpg": 8, mask.format(0): 9}
    data = foreign(tmp_path, way, first | {"1.jpg": 10, mask.format(1): 11}, first, first)
    assert [widths(each["x"]) for each in data.decode(x="*.jpg")] == [[8, 10], [8], [8]]


@pytest.mark.parametrize("way", ["indexed", "streamed", "late"])
def test_masks_may_be_listed_alone_and_may_be_missing(tmp_path, way):
    named = foreign(tmp_path / "a", way, {"0.jpg": 8, "1.jpg": 8, "mask.0.png": 9})
    assert [widths(each["x"]) for each in named.decode(x="*.png")] == [[9]]
    sparse = foreign(tmp_path / "b", way, {"0.jpg": 8, "0.png": 9}, {"0.jpg": 8})
    assert [widths(each["x"]) for each in sparse.decode(x="*.jpg")] == [[8], [8]]
