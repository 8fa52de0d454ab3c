"""What stands in for a bad sample, and how a program learns which ones were bad."""

import json
import pickle

import numpy as np
import pytest

import wdsload
from tests.support import datasets
from tests.support.datasets import flip_a_bit, keys
from tests.support.promises import loaders
from wdsload.engine import substitutes


def refuse_seven(sample):
    if sample["__key__"] == "s0007":
        raise wdsload.DataError("it is unlucky")
    return sample


@pytest.fixture
def damaged(tmp_path):
    folder = datasets.write_numbers(tmp_path, 30, 10)
    flip_a_bit(folder, "s0013", "cls")
    return folder


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_has_its_shard_and_key_also_when_pickled(damaged, workers):
    data = wdsload.open(damaged).decode(label="cls")
    none_allowed = wdsload.open(damaged, on_error="skip", max_bad_share=0).decode(label="cls")
    cases = (data, 1, "s0013"), (data.map(refuse_seven), 0, "s0007"), (none_allowed, 1, "s0013")
    for pipeline, shard, key in cases:
        with pytest.raises(wdsload.DataError) as caught:
            list(pipeline.batch(4).load(workers=workers))
        for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
            assert (error.shard, error.key) == (f"{damaged}/train-00000{shard}.tar", key)
            assert str(error) == str(caught.value)
    assert (wdsload.DataError("any").shard, wdsload.DataError("any").key) == (None, None)


def test_errors_outside_a_loader_have_them_too(damaged, monkeypatch):
    monkeypatch.setenv("WDSLOAD_CACHE", str(damaged / "cache"))  # which has no sound copy of cls
    with pytest.raises(wdsload.DataError) as caught:
        wdsload.open(damaged).where("cls > 3")
    assert (caught.value.shard, caught.value.key) == (f"{damaged}/train-000001.tar", "s0013")
    (cut := damaged / "cut.tar").write_bytes((damaged / "train-000000.tar").read_bytes()[:3600])
    for index in True, False:
        with pytest.raises(wdsload.DataError) as caught:
            list(wdsload.open(cut, index=index))
        assert (caught.value.shard, caught.value.key) == (str(cut), "s0001")


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_list_the_skipped_samples_by_the_step_that_batch_at_takes(damaged, workers):
    data = wdsload.open(damaged, on_error="skip").shuffle().decode(label="cls").map(refuse_seven)
    first, loader = data.batch(4).load(workers=0), data.batch(4).load(workers=workers)
    list(first.steps(8))
    loader.load_state_dict(first.state_dict())
    list(loader.steps(24))
    skipped = json.loads(json.dumps(loader.stats()["skipped"]))
    assert sorted(each["key"] for each in skipped) == ["s0007", "s0007", "s0013", "s0013"]
    clean = wdsload.open(damaged).shuffle().decode(text="txt").batch(4).load(workers=0)
    for each in skipped:
        assert each["step"] >= 8 and each["key"] in clean.batch_at(each["step"])["__key__"]
        shard, reason = (0, "unlucky") if each["key"] == "s0007" else (1, "checksum")
        assert each["shard"] == f"{damaged}/train-00000{shard}.tar" and reason in each["reason"]
    mended = data.batch(4).load(workers=0, exclude=skipped)
    list(mended)
    assert (mended.stats()["skipped"], mended.stats()["sources"]) == ([], {})


def test_stats_keep_only_the_latest(damaged, monkeypatch):
    monkeypatch.setattr("wdsload.engine.passes.SKIPPED_KEPT", 2)
    loader = wdsload.open(damaged, on_error="skip").batch(30).load(workers=0)
    list(loader.steps(5))
    assert [each["step"] for each in loader.stats()["skipped"]] == [3, 4]
    assert loader.stats()["bad_samples"] == 5


def test_stats_tell_how_far_each_source_is(tmp_path):
    data = wdsload.open(datasets.write_numbers(tmp_path, 30))
    sources = {"a": wdsload.mix([data, data]), "b": data.select(range(4)), "c": data}
    blend = wdsload.blend(sources, {"a": 3, "b": 1, "c": 0}).batch(global_size=8)
    alone, half = blend.load(workers=0), blend.load(workers=0, rank=1, world_size=2)
    list(alone.steps(5))
    found = json.loads(json.dumps(alone.stats()["sources"]))
    assert {name: (each["samples"], each["round"]) for name, each in found.items()} == {
        "a": (30, 0),
        "b": (10, 2),
        "c": (0, 0),
    }
    half.load_state_dict(alone.state_dict())
    given = [name for batch in half.steps(11) for name in batch["__source__"]]
    assert half.stats()["sources"]["a"] == {"samples": given.count("a"), "round": 1}


def write_buckets(folder, bad, sound):
    """Bucket 1 has these many samples, and bucket 2 has 24 sound ones of another size."""
    values = [(1, b"x")] * bad + [(1, np.zeros(1))] * sound + [(2, np.zeros(2))] * 24
    samples = zip(keys(len(values)), values, strict=True)
    return datasets.write(folder, ({"__key__": k, "cls": c, "npy": v} for k, (c, v) in samples))


def opened(folder):
    return wdsload.open(folder, on_error="skip", max_bad_share=1).decode(x="npy").attach("cls")


@pytest.mark.parametrize("is_blend", [False, True])
@pytest.mark.parametrize("exclude", [[], keys(47)])
@pytest.mark.parametrize("sound", [0, 1])
def test_rows_leave_their_bucket_only_if_it_has_no_sound_sample(tmp_path, is_blend, exclude, sound):
    data = opened(write_buckets(tmp_path, 47, sound)).shuffle()
    data = wdsload.blend({"a": data}, {"a": 1}) if is_blend else data
    data, valid = data.bucket("cls", global_size=24), 0
    ranks = [data.load(workers=0, rank=rank, world_size=2, exclude=exclude) for rank in range(2)]
    for step in zip(*(loader.steps(3) for loader in ranks), strict=True):
        named = {batch["__bucket__"] for batch in step}
        assert len(named) == 1 and named == {n for batch in step for n in batch["cls"].tolist()}
        valid += sum(batch["__valid__"].sum() for batch in step)
    assert valid == sound + 24


def test_worker_processes_search_a_bucket_as_threads_do(tmp_path):
    data = opened(write_buckets(tmp_path, 23, 1)).map(dict).bucket("cls", 12, collate=list)
    alone, forked = ([*loaders(data, 1, workers)[0]] for workers in (0, 2))
    assert [{row["cls"] for row in batch} for batch in forked] == [{1}, {1}, {2}, {2}]
    assert str(alone) == str(forked)


def test_a_search_that_gives_up_never_leaves_a_batch_of_two_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr(substitutes, "MOST_SEARCHED", 1)
    data = opened(write_buckets(tmp_path, 47, 1)).bucket("cls", 48)
    with pytest.raises(wdsload.DataError, match=r"batch cannot be filled.*exclude="):
        list(data.load(workers=0))
    assert sum(batch["__valid__"].sum() for batch in data.load(workers=0, exclude=keys(47))) == 25
