import tarfile

import pytest

from tests.support.packing import make_tree, picture, run
from wdsload.ops.decode.video import zip_frames
from wdsload.pack.items import Item
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.write.writer import ShardWriter


def members(shard):
    with tarfile.open(shard) as tar:
        return tar.getmembers()


def key_of(member):
    return member.name.partition(".")[0]


def flip(shard, offset):
    data = bytearray(shard.read_bytes())
    data[offset] ^= 1
    shard.write_bytes(data)


def places(found):
    return {(p["shard"].rpartition("/")[2], p["key"]) for p in found["problems"]}


def test_a_sound_dataset_passes(packed, capsys):
    assert run("verify", packed, "--decode") == 0
    assert capsys.readouterr().out.startswith("OK: 12 samples in 3 shards, 0 problems.\n")


@pytest.mark.parametrize("remote", [False, True])
def test_every_damaged_shard_and_sample_is_listed(packed, report, request, remote):
    flipped, cut, missing = sorted(packed.glob("*.tar"))
    hit, lost = [members(flipped)[n] for n in (1, 11)], members(cut)[6:]
    for member in hit:
        flip(flipped, member.offset_data + 5)
    cut.write_bytes(cut.read_bytes()[: lost[0].offset])
    missing.unlink()
    where = [packed]
    if remote:
        where = [request.getfixturevalue("s3").upload(packed), *request.getfixturevalue("s3_flags")]
    assert places(report("verify", *where, "--workers", 2, code=1)) == {
        *((flipped.name, key_of(member)) for member in hit),
        *((cut.name, key_of(member)) for member in lost),
        (cut.name, None),
        (missing.name, None),
    }


def test_a_damaged_header_is_reported_and_the_samples_behind_it_are_checked(packed, report):
    shard = packed / "train-000000.tar"
    header, last = members(shard)[3], members(shard)[-1]
    flip(shard, header.offset + 2)
    flip(shard, last.offset_data)
    expected = {(shard.name, None), (shard.name, key_of(last))}
    assert places(report("verify", packed, code=1)) == expected


def test_shards_that_changed_places_are_found(packed, report):
    first, second, _ = sorted(packed.glob("*.tar"))
    first.write_bytes(second.read_bytes())
    assert {shard for shard, _ in places(report("verify", packed, code=1))} == {first.name}


@pytest.mark.parametrize("damage", ["missing", "flipped"])
def test_a_bad_index_is_reported(packed, report, damage):
    index = packed / "train-000001.tar.wdsidx"
    index.unlink() if damage == "missing" else flip(index, 200)
    (problem,) = report("verify", packed, code=1)["problems"]
    assert "wdsload index" in problem["cause"]


def test_checksums_are_used_when_our_shards_are_named_one_by_one(packed, report):
    shard = packed / "train-000000.tar"
    member = members(shard)[1]
    flip(shard, member.offset_data)
    assert places(report("verify", packed / "*.tar", code=1)) == {(shard.name, key_of(member))}


def test_decode_finds_what_was_bad_from_the_start(write_tar, report):
    fields = {"a.jpg": picture()[:-99], "b.cls": b"cat", "c.txt": b"\xff", "d.json": b"{"}
    fields |= {"e.npy": b"?", "f.txt.gz": b"?", "g.mp4": b"?"}
    tar = write_tar("a.tar", fields | {"h.jpg": picture(), "h.pkl": b"never opened"})
    assert report("verify", tar)["shards_without_checksums"] == 1
    found = report("verify", tar, "--decode", code=1)
    assert [problem["key"] for problem in found["problems"]] == list("abcdefg")


def test_damaged_foreign_shards_do_not_hide_each_other(write_tar, report):
    samples = {f"{n}.jpg": picture(n) for n in range(4)}
    cut, zipped = write_tar("0.tar", samples), write_tar("1.tar.gz", samples)
    cut.write_bytes(cut.read_bytes()[: members(cut)[2].offset])
    zipped.write_bytes(zipped.read_bytes()[:-4])
    write_tar("2.tar", {"a.jpg": picture(), "a.JPG": picture(), "b.cls": b"cat"})
    write_tar("3.tar", samples)
    found = places(report("verify", cut.parent, "--decode", code=1))
    assert found == {("0.tar", None), ("1.tar.gz", None), ("2.tar", None), ("2.tar", "b")}


def test_a_tar_that_the_manifest_lacks_is_reported(write_tar, report):
    folder = write_tar("0.tar", {"a.cls": b"1"}).parent
    report("index", folder)
    write_tar("1.tar", {"b.cls": b"1"})
    assert "1.tar is new" in report("verify", folder, code=1)["problems"][0]["cause"]


def test_keys_shared_between_splits_fail_but_repeats_within_one_do_not(tmp_path, report, capsys):
    for split, keys in ("train", ["a", "b", "a", "\x1bc"]), ("val", ["\x1bc", "d"]):
        with ShardWriter(tmp_path, split=split) as writer:
            for key in keys:
                writer.write({"__key__": key, "cls": 0})
    shared = report("verify", tmp_path, code=1)["shared_keys"]
    assert shared == [{"splits": ["train", "val"], "keys": ["\x1bc"]}]
    assert run("verify", tmp_path) == 1
    assert r"'\x1bc' is in both train and val" in capsys.readouterr().out
    assert report("verify", tmp_path, "--split", "train")["ok"]


def test_a_jpeg_that_was_packed_corrupt_needs_decode_and_the_report_says_so(tmp_path, capsys):
    whole = picture(size=(200, 200))
    photos = make_tree(tmp_path / "photos", {"a.jpg": whole[:4000] + whole[-4000:]})
    assert run("pack", "folder", photos, tmp_path / "out") == 0
    assert run("verify", tmp_path / "out") == 0
    assert "--decode" in capsys.readouterr().out
    assert run("verify", tmp_path / "out", "--decode") == 1


def test_decode_opens_a_zip_of_frames_and_no_other_zip(tmp_path, report):
    frames = zip_frames(make_tree(tmp_path / "frames", {"0.png": b"junk"}))
    item = Item("a", {"zip": frames, "other.zip": b"junk"}, "a", {"zip": (4, 4, 1)})
    pack({"train": [item]}, tmp_path / "out", PackOptions(workers=0), metadata={})
    [problem] = report("verify", tmp_path / "out", "--decode", code=1)["problems"]
    assert "frame 0.png" in problem["cause"]
