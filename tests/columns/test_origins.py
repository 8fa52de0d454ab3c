"""The column `path`."""

import os

import pytest

import wdsload
from tests.support.packing import make_tree, run
from tests.support.raw_sources import pack

NAMES = ["a/IMG 01.v2.jpg", "a/IMG_01_v2.jpg", "b/it's é\n.JPEG", *(f"b/{n}.jpg" for n in range(9))]


@pytest.fixture
def out(tmp_path):
    return pack("folder", make_tree(tmp_path / "in", NAMES), tmp_path / "out", "--max-count", 5)


def paths(data):
    return data.table("path")["path"].to_pylist()


def test_each_sample_names_its_file_and_gains_no_field(out, s3):
    for data in (
        wdsload.open(s3.upload(out), storage_options=s3.options),
        wdsload.open(out / "*.tar"),
    ):
        assert sorted(paths(data)) == sorted(NAMES)
        assert data.fields == ("cls", "jpg")
        for sample in data.attach("path"):
            assert sample["jpg"] == (out.parent / "in" / sample["path"]).read_bytes()


def test_it_chooses_splits_joins_and_outlasts_saving(out, tmp_path):
    assert run("select", out, tmp_path / "chosen", "--where", "path LIKE 'a/%'") == 0
    assert sorted(paths(wdsload.open(tmp_path / "chosen"))) == NAMES[:2]
    parts = wdsload.open(out).split(train=0.5, val=0.5, by="path")
    assert sorted(paths(parts["train"]) + paths(parts["val"])) == sorted(NAMES)
    (scores := tmp_path / "scores.csv").write_text("path,score\nb/3.jpg,7\n")
    assert paths(wdsload.open(out).join(scores, on="path").where("score = 7")) == ["b/3.jpg"]


def test_a_joined_column_wins(out, tmp_path):
    (table := tmp_path / "table.csv").write_text("key,path\nb_3,theirs\n")
    assert paths(wdsload.open(out).join(table).where("key = 'b_3'")) == ["theirs"]


def test_an_appended_sample_has_none(out):
    with wdsload.ShardWriter(out, append=True) as writer:
        writer.write({"__key__": "late", "cls": 0})
    assert [path is None for path in paths(wdsload.open(out))] == [False] * 12 + [True]


def test_data_without_it_says_so_and_is_still_the_same_pack(out, capsys):
    (out / "wdsload.origins").unlink()
    with pytest.raises(wdsload.UsageError, match=r"no column 'path'.*--overwrite"):
        wdsload.open(out).where("path = 'x'")
    pack("folder", out.parent / "in", out, "--max-count", 5)
    assert "already holds this dataset" in capsys.readouterr().err
    pack("folder", out.parent / "in", out, "--overwrite")
    assert len(paths(wdsload.open(out))) == 12


def test_a_renamed_file_makes_another_dataset_though_its_key_stays(out, capsys):
    (out.parent / "in/b/3.jpg").rename(out.parent / "in/b/3.JPG")
    assert run("pack", "folder", out.parent / "in", out, "--max-count", 5) == 2
    assert "files of other names" in capsys.readouterr().err


def test_a_name_need_not_be_utf8(tmp_path):
    src = make_tree(tmp_path / "in", [os.fsdecode(b"caf\xe9.jpg")])
    assert paths(wdsload.open(pack("folder", src, tmp_path / "out"))) == ["caf\\xe9.jpg"]


@pytest.mark.parametrize("at", [0, 6, 9, 20, -8])
def test_damage_is_named(out, at):
    data = bytearray((out / "wdsload.origins").read_bytes())
    data[at] ^= 0x55
    (out / "wdsload.origins").write_bytes(data)
    with pytest.raises(wdsload.DataError, match=r"wdsload\.origins: it (is damaged|has format)"):
        paths(wdsload.open(out))
