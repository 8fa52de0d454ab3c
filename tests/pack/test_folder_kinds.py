"""Folders of videos, sounds, arrays, texts and other files."""

import gzip
import io
import os
import struct
import tempfile
import tracemalloc
import wave

import av
import numpy as np
import pytest
from torchvision.transforms import v2

import wdsload
from tests.support.packing import contents, make_tree, read_metadata, read_samples, run
from tests.support.raw_sources import pack, refusal
from wdsload.pack.checking import check_file
from wdsload.pack.trees import FileTree


def video(kind="mp4", frames=6, **options):
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with av.open(file.name, "w", format=kind, options=options) as container:
        stream = container.add_stream("mpeg4", rate=10)
        stream.codec_context.width, stream.codec_context.height = 48, 32
        for pixels in np.random.default_rng(0).integers(0, 255, (frames, 32, 48, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    with file:
        return file.read()


def sound(samples=800):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 8000, 0, "NONE", ""))
        out.writeframes(bytes(2 * samples))
    return file.getvalue()


def array(value=1):
    np.save(file := io.BytesIO(), np.full((4, 8), value))
    return file.getvalue()


def fields(out, split="train"):
    return {key: sorted(sample) for key, sample in read_samples(out, split).items()}


def test_videos_get_classes_splits_and_their_sizes(tmp_path):
    names = ["train/run/a.mp4", "train/swim/b.MP4", "val/swim/c.mp4"]
    src = make_tree(tmp_path / "in", dict.fromkeys(names, video()) | {"README.md": "Kinetics"})
    out = pack("folder", src, tmp_path / "out")
    assert read_metadata(out) == {"classes": ["run", "swim"]}
    assert read_samples(out, "val") == {"val_swim_c": {"mp4": video(), "cls": b"1"}}
    assert len(wdsload.open(out).where("frames = 6 AND width = 48")) == 2
    assert contents(pack("folder", src, tmp_path / "decoded", "--decode")) == contents(out)


def test_sounds_keep_their_transcripts(tmp_path):
    files = {"19/a.wav": sound(), "19/a.txt": "Hello\r\n", "26/b.wav": sound(), "26/b.txt": "you"}
    out = pack("folder", make_tree(tmp_path / "in", files), tmp_path / "out", "--no-classes")
    assert read_samples(out)["19_a"] == {"wav": sound(), "txt": b"Hello"}


def test_an_audiofolder_is_sent_to_pack_table(tmp_path, capsys):
    files = {"data/a.wav": sound(), "metadata.csv": "file_name,text\ndata/a.wav,hi\n"}
    said = refusal(capsys, "folder", make_tree(tmp_path / "in", files), tmp_path / "out")
    assert "wdsload pack table" in said


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("mp4", video(movflags="faststart")),
        ("mov", video("mov")),
        ("mkv", video("matroska")),
        ("avi", video("avi")),
        ("wav", sound()),
        ("npy", array()),
        ("json", b"[%s1]" % (b"1," * 50)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cut_file_is_a_bad_sample(tmp_path, capsys, name, whole):
    files = {f"good.{name}": whole, f"cut.{name}": whole[:-90], f"junk.{name}": "<html>" * 9}
    src = make_tree(tmp_path / "in", files | {f"empty.{name}": b""})
    assert "3 bad samples" in refusal(capsys, "folder", src, tmp_path / "out")
    assert fields(pack("folder", src, tmp_path / "out", "--on-error", "skip")) == {"good": [name]}


@pytest.mark.parametrize(
    ("name", "whole"),
    [("mp4", video()), ("nii.gz", gzip.compress(array()))],
    ids=["mp4", "gzip"],
)
def test_decode_finds_damage_that_no_header_shows(tmp_path, capsys, name, whole):
    start, stop = len(whole) // 4, len(whole) // 2
    damaged = whole[:start] + bytes(stop - start) + whole[stop:]
    src = make_tree(tmp_path / "in", {f"a.{name}": whole, f"b.{name}": damaged})
    said = refusal(capsys, "folder", src, tmp_path / "out", "--decode")
    assert "1 bad sample" in said and f"b.{name}" in said


def many(pattern, data, count=4):
    return {pattern.format(number): data for number in range(count)}


@pytest.mark.parametrize(
    ("files", "stored"),
    [
        (many("{}.npy", array()) | many("{}.txt", "hi") | many("{}.json", "1"), ["npy", "txt"]),
        (many("pos/{}.txt", "fine") | {"README.txt": "x", "LICENSE": "x"}, ["cls", "txt"]),
        (many("{}.nii.gz", gzip.compress(b"scan")), ["nii.gz"]),
        (many("1.2.840.{}", b"scan"), ["bin"]),
        (many("{}.wav", sound()) | {"cover.jpg": None}, ["wav"]),
        (many("{}.wav", sound()) | many("{}.phn", "h") | many("{}.lab", "h"), ["wav"]),
        (many("{}.jpg", None) | many("{}.npy", array(), 50), ["jpg"]),
        (many("{}.jpg", None) | many("film{}.mp4", b"x", 3), ["jpg"]),
    ],
)
def test_the_main_kind_makes_the_samples(tmp_path, capsys, files, stored):
    out = pack("folder", make_tree(tmp_path / "in", files), tmp_path / "out")
    assert [*fields(out).values()] == [stored] * 4
    assert ("left out" in capsys.readouterr().err) == (len(files) > 4)


def test_videos_with_thumbnails_need_kind(tmp_path, capsys):
    src = make_tree(tmp_path / "in", many("{}.mp4", video()) | many("{}.jpg", None))
    assert "--kind image or --kind video" in refusal(capsys, "folder", src, tmp_path / "out")
    for kind, field in ("video", "mp4"), ("images", "jpg"), (".JPEG", "jpg"):
        out = pack("folder", src, tmp_path / f"out{kind}", "--kind", kind)
        assert [*fields(out).values()] == [[field]] * 4
        assert "left out 4 files" in capsys.readouterr().err
    assert "holds no sounds" in refusal(capsys, "folder", src, tmp_path / "out", "--kind", "audio")


def test_tables_are_no_samples_unless_kind_says_so(tmp_path, capsys):
    src = make_tree(tmp_path / "in", {"train.csv": "a\n1\n", "test.csv": "a\n2\n"})
    assert "pack table" in refusal(capsys, "folder", src, tmp_path / "out")
    assert len(fields(pack("folder", src, tmp_path / "out", "--kind", "csv"))) == 2


def test_a_few_images_among_many_sounds_need_kind(tmp_path, capsys):
    src = make_tree(tmp_path / "in", many("s{}.wav", sound(), 20) | many("{}.jpg", None, 2))
    assert "--kind sound" in refusal(capsys, "folder", src, tmp_path / "out")


def test_texts_load_the_same_however_they_were_saved(tmp_path):
    text = " café\nau lait\n"
    files = {"a.txt": text, "b.txt": text.replace("\n", "\r\n").encode("utf-16")}
    out = pack("folder", make_tree(tmp_path / "in", files), tmp_path / "out")
    assert [sample["txt"] for sample in wdsload.open(out).decode()] == [text, text]


def tiff(bands, order="<"):
    """8 by 4 pixels of 16 bits, after their header."""
    pixels = bytes(64 * bands)
    tags = {256: 8, 257: 4, 258: 16, 259: 1, 262: 1, 273: 122, 277: bands, 278: 4, 279: len(pixels)}
    entries = (struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    start = b"II*\0" if order == "<" else b"MM\0*"
    return start + struct.pack(f"{order}IH", 8, len(tags)) + b"".join(entries) + bytes(4) + pixels


@pytest.mark.parametrize("whole", [tiff(13), tiff(2, ">")], ids=["many", "few"])
def test_a_tiff_that_pillow_cannot_decode_is_intact_everywhere(tmp_path, capsys, caplog, whole):
    src = make_tree(tmp_path / "in", {"forest/a.tif": whole, "lake/cut.tif": whole[:-1]})
    said = refusal(capsys, "folder", src, tmp_path / "out")
    assert "1 bad sample" in said and "cut.tif: the TIFF is truncated" in said
    out = pack("folder", src, tmp_path / "out", "--decode", "--on-error", "skip")
    capsys.readouterr()
    assert run("verify", out, "--decode") == run("inspect", out) == 0
    assert run("preview", out, "-o", tmp_path / "sheet.png") == 0
    printed = capsys.readouterr()
    assert "8x4" in printed.out and not printed.err
    assert not [record for record in caplog.records if record.name.startswith("PIL")]

    data = wdsload.open(out)
    assert data.decode(image=("tif", len))[0]["image"] == len(whole)
    images = data.decode(image="tif")
    for pipeline in images, images.transform("image", v2.Resize((4, 4))):
        with pytest.raises(wdsload.DataError, match="Give decode a function"):
            list(pipeline)


def test_a_video_of_a_codec_that_pyav_lacks_is_intact(tmp_path):
    whole = video("avi").replace(b"FMP4", b"ABCD")
    out = pack("folder", make_tree(tmp_path / "in", {"a.avi": whole}), tmp_path / "out", "--decode")
    assert read_samples(out) == {"a": {"avi": whole}}
    assert run("verify", out, "--decode") == 0


def test_a_long_video_is_checked_without_reading_it_whole(tmp_path):
    (tmp_path / "a.mp4").write_bytes(video() + struct.pack(">I4s", 2**25 + 8, b"free"))
    os.truncate(tmp_path / "a.mp4", len(video()) + 8 + 2**25)
    tracemalloc.start()
    try:
        assert check_file(FileTree.at(str(tmp_path)), "a.mp4", decode=True).size > 2**25
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
