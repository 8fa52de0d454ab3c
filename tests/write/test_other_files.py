"""A write loses, hides, doubles and relabels nothing that is already in its folder."""

import gc
import os

import pytest

import wdsload
from tests.support.packing import run
from tests.support.shards import members_of, numbered, read_all, tar_bytes, write_packed, write_tars
from wdsload import ShardWriter
from wdsload.errors import DataError, StorageError, UsageError


def put(path, samples):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(tar_bytes(members_of(samples)))
    return samples


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.tar")}


def drop_an_append(folder, count):
    writer = ShardWriter(folder, append=True, max_count=1)
    for key, fields in numbered(count, 90):
        writer.write({"__key__": key, **fields})
    del writer
    gc.collect()


@pytest.mark.parametrize("written", [0, 3])
@pytest.mark.parametrize("number", [1, 2, 7])
def test_a_tar_copied_in_after_a_writer_died_is_listed_and_kept(tmp_path, written, number):
    samples = write_tars(tmp_path, [2], "train-{:06d}.tar")
    assert run("index", tmp_path) == 0
    drop_an_append(tmp_path, written)
    samples += put(tmp_path / f"train-{number:06d}.tar", numbered(2, 2))
    assert read_all(tmp_path / "*.tar") == samples
    samples += write_packed(tmp_path, numbered(1, 4), append=True)
    assert read_all(tmp_path / "*.tar") == samples
    assert run("index", tmp_path) == 0
    assert sorted(read_all(tmp_path)) == samples


def test_a_tar_of_the_same_size_is_told_from_a_dead_writers(tmp_path):
    write_packed(tmp_path / "other", [("x00090", numbered(1, 90)[0][1])])
    write_packed(folder := tmp_path / "data", numbered(1))
    drop_an_append(folder, 2)
    ours, theirs = folder / "train-000001.tar", (tmp_path / "other/train-000000.tar").read_bytes()
    assert len(theirs) == ours.stat().st_size
    ours.write_bytes(theirs)
    write_packed(folder, numbered(1, 1), append=True)
    assert ours.read_bytes() == theirs


@pytest.mark.parametrize("ranks", [{}, {"rank": 0, "world_size": 2}])
def test_a_write_neither_replaces_nor_removes_a_tar_that_came_meanwhile(tmp_path, ranks):
    samples = write_packed(tmp_path, numbered(1))
    with (
        pytest.raises(StorageError, match="Another program has put"),
        ShardWriter(tmp_path, append=True, max_count=1, **ranks) as writer,
    ):
        for number in 2, 7:
            put(tmp_path / f"train-{'rank00000-' * bool(ranks)}{number:06d}.tar", numbered(1, 9))
        before = files(tmp_path)
        for key in "ab":
            writer.write({"__key__": key, "cls": 1})
    assert (files(tmp_path), read_all(tmp_path)) == (before, samples)


def test_a_tar_that_took_the_name_of_a_replaced_one_stays(tmp_path, monkeypatch):
    write_packed(tmp_path, numbered(1))
    with monkeypatch.context() as patch:
        patch.setattr("wdsload.write.leftovers.finish_swap", lambda *_: os.close(-1))
        new = write_packed(tmp_path, numbered(1, 5), overwrite=True)
    (tmp_path / "train-000000.tar.wdsidx").unlink()
    theirs = put(tmp_path / "train-000000.tar", numbered(2, 1))
    assert read_all(tmp_path / "*.tar") == theirs + new
    new += write_packed(tmp_path, numbered(1, 6), append=True)
    assert read_all(tmp_path / "*.tar") == theirs + new


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["train-0000.tar", "val-0000.tar"], {"overwrite": True}),
        (["train-000000.tar", "val-000000.tar"], {"overwrite": True}),
        (["train/0.tar", "val/0.tar"], {"overwrite": True}),
        (["train.tar", "val.tar"], {"overwrite": True}),
        (["train-000000.tar", "val-000000.tar"], {"split": "test"}),
    ],
)
def test_a_first_manifest_hides_no_tars(tmp_path, names, options):
    train, val = (put(tmp_path / name, numbered(2, 2 * n)) for n, name in enumerate(names))
    with pytest.raises(UsageError, match=r"hide them.*wdsload index"):
        ShardWriter(tmp_path, **options)
    assert (read_all(tmp_path), read_all(tmp_path, split="val")) == (train, val)
    if names[0] == "train-000000.tar":
        assert run("index", tmp_path) == 0
        write_packed(tmp_path, train, **options)
        assert (read_all(tmp_path), read_all(tmp_path, split="val")) == (train, val)


def test_archives_that_are_no_shards_do_not_stop_a_write(tmp_path):
    for name in "backup.tar", "raw/0.tar":
        put(tmp_path / name, numbered(1))
    assert write_packed(tmp_path, numbered(2), overwrite=True) == read_all(tmp_path)


def test_another_programs_tars_are_not_rewritten_in_place(tmp_path):
    samples = write_tars(tmp_path, [2, 2], "{:05d}.tar")
    assert run("index", tmp_path) == 0
    with pytest.raises(UsageError, match=r"00000\.tar.*another folder"):
        ShardWriter(tmp_path, overwrite=True)
    assert read_all(tmp_path) == read_all(tmp_path / "*.tar") == samples


def test_an_overwrite_with_no_samples_keeps_the_split(tmp_path):
    samples = write_packed(tmp_path, numbered(2))
    with pytest.raises(UsageError, match="No sample was written"):
        write_packed(tmp_path, [], overwrite=True)
    assert (read_all(tmp_path), len(os.listdir(tmp_path))) == (samples, 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_task_that_is_tried_again_after_its_job_was_published_adds_nothing(tmp_path, ranks):
    def write(job, rank):
        options = {"rank": rank, "world_size": ranks, "job": str(job), "append": True}
        write_packed(tmp_path, numbered(1, job * ranks + rank), **options)

    for job in range(2):
        for rank in range(ranks):
            write(job, rank)
    assert run("index", tmp_path, "--workers", 0) == 0
    before = sorted(os.listdir(tmp_path))
    for job in range(2):
        with pytest.raises(UsageError, match=r"already published.*new job="):
            write(job, 0)
    assert (read_all(tmp_path), sorted(os.listdir(tmp_path))) == (numbered(2 * ranks), before)


@pytest.mark.parametrize("options", [{"split": "val"}, {"append": True}])
def test_classes_may_be_added_but_not_renumbered(tmp_path, options):
    write_packed(tmp_path, numbered(2), metadata={"classes": ["cat", "dog"]})
    with pytest.raises(UsageError, match="labels would change"):
        ShardWriter(tmp_path, metadata={"classes": ["dog"]}, **options)
    write_packed(tmp_path, numbered(1, 2), metadata={"classes": ["cat", "dog", "eel"]}, **options)
    assert wdsload.open(tmp_path).metadata == {"classes": ["cat", "dog", "eel"]}


def test_a_split_that_stays_keeps_the_classes_that_it_is_numbered_by(tmp_path):
    old, new = {"classes": ["cat", "dog"]}, {"classes": ["bird", "cat", "dog"]}
    for split in "train", "val":
        write_packed(tmp_path, numbered(2), split=split, metadata=old)
    write_packed(tmp_path, numbered(3), metadata=new, overwrite=True)
    assert run("index", tmp_path, "--workers", 0) == 0
    assert [wdsload.open(tmp_path, split=s).metadata for s in ("train", "val")] == [new, old]
    write_packed(tmp_path, numbered(3), split="val", metadata=new, overwrite=True)
    assert wdsload.open(tmp_path, split="val").metadata == new


def test_a_writer_that_has_failed_says_so(tmp_path):
    (tmp_path / "train-000000.tar").mkdir()
    writer = ShardWriter(tmp_path, max_count=1)
    writer.write({"__key__": "a", "cls": 1})
    with pytest.raises(StorageError):
        writer.write({"__key__": "b", "cls": 1})
    with pytest.raises(UsageError, match="failed; nothing is published"):
        writer.write({"__key__": "c", "cls": 1})
    with pytest.raises(DataError, match="unfinished"):
        read_all(tmp_path)
