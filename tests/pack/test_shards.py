"""`pack shards` keeps every sample and all that is known of it, in a new order."""

import io
import tarfile

import numpy as np
import pyarrow
import pytest

import wdsload
from tests.pack.test_url_sources import flags
from tests.support.films import film
from tests.support.packing import contents, make_photos, read_metadata, read_samples, run
from wdsload.pack import pack
from wdsload.pack.items import Item
from wdsload.pack.options import PackOptions
from wdsload.storage import Store


@pytest.fixture
def source(tmp_path):
    for split in "train", "val":
        make_photos(tmp_path / "photos" / split)
    assert run("pack", "folder", tmp_path / "photos", tmp_path / "in", "--workers", 0) == 0
    return tmp_path / "in"


def reshard(source, out, *more):
    return run("pack", "shards", source, out, "--workers", 0, "--max-count", 5, *more)


def known(folder, *columns, split="train"):
    data = wdsload.open(str(folder), split=split).attach(*columns)
    return {sample["__key__"]: [sample[name] for name in columns] for sample in data}


def test_samples_splits_metadata_and_paths_carry_over(source, tmp_path):
    out = tmp_path / "out"
    assert reshard(source, out) == reshard(source, out) == 0
    for split in "train", "val":
        old, new = read_samples(source, split), read_samples(out, split)
        assert old == new and list(old) != list(new)
        assert known(out, "path", split=split) == known(source, "path", split=split)
    assert read_metadata(out) == read_metadata(source)
    assert reshard(source, tmp_path / "val", "--split", "val") == 0
    assert not read_samples(tmp_path / "val") and len(read_samples(tmp_path / "val", "val")) == 12


def test_stored_files_carry_over_also_in_place(tmp_path):
    items, files = {"train": [Item("a", {"txt": "a"}, "a")]}, {"words.json": b"[]"}
    pack.pack(items, tmp_path / "in", PackOptions(), metadata={}, files=files)
    assert reshard(tmp_path / "in", tmp_path / "out") == 0
    assert reshard(tmp_path / "out", tmp_path / "out") == 0
    assert (tmp_path / "out" / "words.json").read_bytes() == b"[]"
    assert read_metadata(tmp_path / "out") == {"files": ["words.json"]}


def test_in_place_an_interruption_loses_nothing(source, monkeypatch, caplog):
    before, run_task = read_samples(source), pack._run_task

    def fail_late(task):
        if task.name.startswith("val"):
            raise KeyboardInterrupt
        return run_task(task)

    with monkeypatch.context() as patch:
        patch.setattr(pack, "_run_task", fail_late)
        assert reshard(source, source) == 130
    assert [sample["__key__"] for sample in wdsload.open(str(source))] == list(before)
    kept = (source / "train-000001.tar").stat().st_ino
    assert reshard(source, source) == 0
    assert (source / "train-000001.tar").stat().st_ino == kept
    assert read_samples(source) == before and not (source / "train-000000.tar").exists()


@pytest.mark.parametrize("more", [("--split", "val"), ("--short-side", 8)])
def test_in_place_refuses_to_lose_data(source, more):
    before = contents(source)
    assert reshard(source, source, *more) == 2
    assert contents(source) == before


def test_in_place_spares_what_is_appended_meanwhile(source, monkeypatch):
    cut = pack.cut_shards

    def append_and_cut(*arguments):
        with wdsload.ShardWriter(source, split=f"more{arguments[0]}") as writer:
            writer.write({"__key__": "a", "txt": "a"})
        return cut(*arguments)

    monkeypatch.setattr(pack, "cut_shards", append_and_cut)
    assert reshard(source, source) == 1
    assert len(read_samples(source, "moreval")) == 1


def test_damage_is_listed_or_skipped(source, tmp_path, capsys):
    shard = source / "train-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"photo of cat", b"photo of rat"))
    assert reshard(source, tmp_path / "out") == 1
    assert "4 bad samples" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert reshard(source, tmp_path / "out", "--on-error", "skip") == 0
    assert read_samples(tmp_path / "out") == {
        key: fields for key, fields in read_samples(source).items() if "cat" not in key
    }


def test_equal_keys_of_other_programs_tars_stay_apart(tmp_path):
    (tmp_path / "in").mkdir()
    for number, ending in enumerate(["", ".gz", ""]):
        with tarfile.open(tmp_path / "in" / f"{number}.tar{ending}", f"w:{ending[1:]}") as tar:
            for key in "a", "b":
                member = tarfile.TarInfo(f"{key}.txt")
                member.size = 2
                tar.addfile(member, io.BytesIO(f"{key}{number}".encode()))
    assert reshard(tmp_path / "in", tmp_path / "in") == 0
    texts = {sample["__key__"]: sample["txt"] for sample in wdsload.open(str(tmp_path / "in"))}
    assert texts == {
        f"{key}{mark}": f"{key}{number}".encode()
        for key in "ab"
        for number, mark in enumerate(["", "~2", "~3"])
    }


def test_a_selection_keeps_its_joined_fields_and_columns(source, tmp_path):
    keys = list(read_samples(source))
    with wdsload.ShardWriter(tmp_path / "more") as writer:
        for key in keys:
            writer.write({"__key__": key, "note": key.encode()})
    data = wdsload.open(str(source)).join(wdsload.open(str(tmp_path / "more")))
    data = data.join(pyarrow.table({"key": keys, "score": range(12)})).define(twice="score * 2")
    data.where("score < 7").save(tmp_path / "chosen")
    assert reshard(tmp_path / "chosen", tmp_path / "out") == 0
    found = known(tmp_path / "out", "columns.json.score", "columns.json.twice")
    assert found == {key: [at, 2 * at] for at, key in enumerate(keys[:7])}
    assert all(own["note"] == key.encode() for key, own in read_samples(tmp_path / "out").items())


def test_segments_are_cut_from_shards_and_keep_their_starts(tmp_path):
    film(tmp_path / "films" / "a.mp4")
    whole, direct, cut, again = (tmp_path / name for name in ("whole", "direct", "cut", "again"))
    assert run("pack", "folder", tmp_path / "films", whole) == 0
    assert run("pack", "folder", tmp_path / "films", direct, "--segment", 1) == 0
    assert reshard(whole, cut, "--segment", 1) == reshard(cut, again) == 0
    assert read_samples(again) == read_samples(direct)
    assert known(again, "path", "start") == known(direct, "path", "start")
    assert read_metadata(again) == read_metadata(direct)


def test_small_samples_in_a_bucket_are_fully_shuffled_in_few_requests(tmp_path, s3, proxy):
    with wdsload.ShardWriter(tmp_path / "in", max_count=500) as writer:
        for number in range(2000):
            writer.write({"__key__": f"{number}", "bin": b"%04d" % number * 500})
    url, more = s3.upload(tmp_path / "in"), ("--max-count", 250)
    assert run("pack", "shards", tmp_path / "in", tmp_path / "local", *more) == 0
    assert run("pack", "shards", url, f"{url}2", *more, *flags(proxy.options)) == 0
    store = Store(s3.options)
    stored = store.list(f"{url}2", recursive=True)
    assert {u[len(url) + 2 :]: store.read(u) for u in stored} == contents(tmp_path / "local")
    assert len(proxy.reads("")) < 150 and proxy.totals()["bytes"] < 2.5 * 2000 * 2560
    order = np.array([*map(int, read_samples(tmp_path / "local"))])
    shard_of = order.argsort() // 250
    assert (shard_of[1:] == shard_of[:-1]).mean() < 0.16  # an eighth, by chance


def test_in_place_removes_the_tars_that_it_read_and_no_others(tmp_path, monkeypatch):
    def tar(name):
        with tarfile.open(tmp_path / f"{name}.tar", "w") as file:
            file.addfile(tarfile.TarInfo(f"{name}.txt"))

    def arrive(task, run_task=pack._run_task):
        tar("late-01")
        return run_task(task)

    tar("cats")
    tar("part-00")
    monkeypatch.setattr(pack, "_run_task", arrive)
    assert reshard(tmp_path, tmp_path) == 0
    assert sorted(p.name for p in tmp_path.glob("*.tar")) == ["late-01.tar", "train-000000.tar"]
    assert sorted(s["__key__"] for s in wdsload.open(tmp_path)) == ["cats", "part-00"]


def test_a_selection_never_replaces_its_source_unawares(source, tmp_path, capsys):
    before = contents(source)
    wdsload.open(source).where("index < 3").save(tmp_path / "chosen")
    assert reshard(tmp_path / "chosen", source, "--overwrite") == 2
    assert "val would be lost" in capsys.readouterr().err and contents(source) == before
    alone = tmp_path / "alone"
    assert reshard(source, alone, "--split", "train") == 0
    wdsload.open(alone).where("index < 3").save(tmp_path / "few")
    assert reshard(tmp_path / "few", alone) == 2
    assert "takes its samples from" in capsys.readouterr().err
    assert reshard(tmp_path / "few", alone, "--overwrite") == 0 and len(wdsload.open(alone)) == 3
