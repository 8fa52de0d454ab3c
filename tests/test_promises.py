"""The six promises, on local shards."""

import json
import logging
import random
import shutil
import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsload
from tests.support import datasets
from tests.support.datasets import flip_a_bit, keys, open_pictures, train_chain
from tests.support.promises import check_promises, keys_of, loaders, run_job
from wdsload.engine import bundles
from wdsload.plan.hashing import derive
from wdsload.plan.permutation import Permutation
from wdsload.transforms import character_tokenizer

LAYOUTS = [(0, 5), (1, 5), (3, 1), (5, 100), (24, 100), (61, 7)]  # samples, per shard


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return {
        count: wdsload.open(datasets.write_numbers(tmp_path_factory.mktemp("n"), count, per_shard))
        for count, per_shard in LAYOUTS
    }


@pytest.fixture
def pictures(tmp_path):
    return datasets.write_pictures(tmp_path / "pictures")


@pytest.fixture(params=["whole steps", "split steps"])
def chunking(request, monkeypatch):
    if request.param == "split steps":
        monkeypatch.setattr(bundles, "_CHUNK_COST", 5000)


def noisy(sample):
    return sample | {"noise": [random.random(), np.random.rand(), torch.rand(1).item()]}


@settings(derandomize=True, max_examples=120, deadline=None)
@given(
    count=st.sampled_from([count for count, _ in LAYOUTS if count]),
    run=st.sampled_from([None, 1, 3, 100]),
    share=st.integers(1, 3),
    world=st.sampled_from([1, 2, 3, 8]),
    workers=st.integers(0, 3),
    stops=st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4), st.integers(1, 3)), max_size=2),
)
def test_once_in_equal_steps_the_same_anywhere_and_resumable(
    numbers, count, run, share, world, workers, stops
):
    data = numbers[count].shuffle(7, run=run) if run else numbers[count]
    data = data.decode()
    expected, _ = run_job(loaders(data.batch(share * world), 1))
    assert sorted(keys_of(expected)) == keys(count)
    ranks = loaders(data.batch(share), world, workers)
    assert {len(loader) for loader in ranks} == {len(expected)}
    assert run_job(ranks)[0] == expected

    seen, state = run_job(loaders(data.batch(share), world, workers), len(expected) // 2)
    assert seen + run_job(loaders(data.batch(share * world), 1, 0, state))[0] == expected
    for steps, size, other_world in [*stops, (None, 2, 2)]:
        ranks = loaders(data.batch(size), other_world, workers, state)
        for loader in ranks:
            loader.set_epoch(0)
        more, state = run_job(ranks, steps)
        seen += more
    assert sorted(keys_of(seen)) == keys(count)


def test_pixels_and_tokens_keep_the_promises(pictures, chunking):
    tokenizer = character_tokenizer(["?", "a", "b", " "])
    data = open_pictures(pictures).shuffle(1).transform("image", train_chain())
    data = data.tokenize("text", tokenizer, mask="attention_mask")
    check_promises(lambda size: data.batch(global_size=size), keys(23))


def test_user_code_keeps_the_promises(pictures, chunking):
    chain = train_chain()
    data = open_pictures(pictures).shuffle(1).transform("image", lambda image: chain(image))
    steps = check_promises(lambda size: data.map(noisy).batch(global_size=size), keys(23))
    draws = [draw for step in steps for row in step for draw in row["noise"]]
    assert len(set(draws)) == 3 * 23


def test_buckets_keep_the_promises(pictures):
    data = open_pictures(pictures).shuffle(2).repeat(2).transform("image", datasets.TO_FLOAT[0])

    def bucketed(size):
        return data.bucket(lambda sample: (sample.width, sample["height"]), global_size=size)

    steps = check_promises(bucketed, keys(23) * 2)
    turns = [step[0]["__bucket__"] for step in steps]
    assert turns != sorted(turns, key=turns.index)
    assert all(row["image"][0] == (3, *row["__bucket__"][::-1]) for s in steps for row in s)


def test_a_mix_keeps_the_promises(pictures, tmp_path, chunking):
    first = open_pictures(pictures).transform("image", train_chain())
    others = datasets.write_numbers(tmp_path / "numbers", 4, prefix="n")
    second = wdsload.open(others).decode(label="cls", text="txt")
    second = second.map(lambda sample: sample | {"image": torch.rand(3, 16, 16)})
    mixed = wdsload.mix([first, second], [3, 1], size=40).shuffle(3)
    steps = check_promises(lambda size: mixed.batch(global_size=size))
    assert [key[0] for key in keys_of(steps)].count("n") == 10


def test_each_epoch_and_each_repeat_differs(pictures):
    data = open_pictures(pictures).shuffle().repeat(2).transform("image", train_chain()).batch(46)
    loader = data.load(workers=1)
    first, second = ([*run_job([loader])[0][0]] for _ in range(2))
    assert keys_of([first]) != keys_of([second])
    assert len({row["image"] for row in first + second}) > 85
    loader.set_epoch(0)
    assert run_job([loader])[0] == [first]


def test_a_moved_copy_resumes_and_other_data_does_not(pictures, tmp_path):
    def batched(data):
        return data.decode(label="cls").shuffle().batch(4)

    expected, _ = run_job(loaders(batched(wdsload.open(pictures)), 1))
    _, state = run_job(loaders(batched(wdsload.open(pictures)), 1), 2)
    assert len(json.dumps(state)) < 200
    moved = wdsload.open(shutil.copytree(pictures, tmp_path / "moved"))
    assert run_job(loaders(batched(moved), 1, 0, state))[0] == expected[2:]
    other = wdsload.open(datasets.write_numbers(tmp_path / "other", 23, 7))
    for wrong in other, moved.select(range(22)), moved.select(range(22, -1, -1)), moved.repeat(2):
        with pytest.raises(wdsload.StateError, match="other data or another selection"):
            batched(wrong).load().load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_flipped_bit_raises_with_shard_and_key(pictures, workers, chunking):
    shard = flip_a_bit(pictures, "s0009", "jpg")
    with pytest.raises(wdsload.DataError, match=f"{shard}, sample 's0009'.*checksum.*skip"):
        list(open_pictures(pictures).batch(4).load(workers=workers))


@pytest.mark.parametrize("damage", ["in data", "at a header", "end blocks", "gone", "replaced"])
def test_a_damaged_shard_raises(pictures, damage):
    loader = open_pictures(pictures).batch(4).load(workers=1)
    list(loader)
    shard = pictures / "train-000001.tar"
    with tarfile.open(shard) as tar:
        member = tar.getmembers()[9]
    data = shard.read_bytes()
    cuts = {"in data": member.offset_data + 1, "at a header": member.offset, "end blocks": -512}
    shard.unlink()
    if damage == "replaced":
        shutil.copy(pictures / "train-000000.tar", shard)
    elif damage != "gone":
        shard.write_bytes(data[: cuts[damage]])
    with pytest.raises(wdsload.DataError, match=r"train-000001.tar, sample 's00\d\d'"):
        list(loader)


@pytest.mark.parametrize("user_code", [False, True])
def test_skipping_keeps_the_promises_for_the_rest(pictures, chunking, user_code, caplog):
    def make(on_error):
        data = open_pictures(pictures, on_error=on_error).shuffle(4)
        data = data.transform("image", train_chain())
        return data.map(noisy) if user_code else data

    clean, _ = run_job(loaders(make("raise").batch(6), 1))
    flip_a_bit(pictures, "s0009", "jpg")
    flip_a_bit(pictures, "s0020", "cls")
    steps = check_promises(lambda size: make("skip").batch(global_size=size))
    assert steps == [[r for r in s if r["__key__"] not in ("s0009", "s0020")] for s in clean]

    caplog.clear()
    with caplog.at_level(logging.WARNING, "wdsload"):
        alone = make("skip").batch(6).load(workers=2)
        all_rows = [key for batch in alone for key in batch["__key__"]]
    assert alone.stats()["bad_samples"] == len(caplog.records) == 2
    assert "s0009" in caplog.text and "s0009" not in all_rows
    halves = zip(*loaders(make("skip").batch(3), 2), strict=True)
    assert [key for step in halves for half in step for key in half["__key__"]][:23] == all_rows


def test_undecodable_and_incomplete_samples_are_bad_samples(tmp_path):
    good = datasets.encode(datasets.picture(40, 40))
    faulty = {1: {"jpg": good[:-300], "cls": 1}, 2: {"jpg": b"text", "cls": 1}, 3: {"cls": 1}}
    faulty[4] = {"jpg": good, "cls": b"cat"}
    samples = [
        {"__key__": key, **faulty.get(at, {"jpg": good, "cls": 1})}
        for at, key in enumerate(keys(9))
    ]
    folder = datasets.write(tmp_path, samples)
    for chain in train_chain(), datasets.TO_FLOAT[0], np.array:

        def make(on_error, chain=chain):
            data = wdsload.open(folder, on_error=on_error).decode(image="jpg", label="cls")
            return data.transform("image", chain)

        for number in faulty:
            with pytest.raises(wdsload.DataError, match=f"000000.tar, sample 's000{number}'"):
                make("raise")[number]
        (batch,) = make("skip").batch(9).load(workers=1)
        assert batch["__valid__"].tolist() == [at not in faulty for at in range(9)]


def test_skipping_stops_past_the_stated_share(tmp_path):
    folder = datasets.write_numbers(tmp_path, 100, 10)
    for number in range(3):
        (folder / f"train-00000{number}.tar").write_bytes(b"")

    def load(**options):
        return wdsload.open(folder, on_error="skip", **options).shuffle().batch(10).load()

    with pytest.raises(
        wdsload.DataError, match=r"30 of 100 samples tested across the data are bad"
    ):
        list(load())
    assert sum(batch["__valid__"].sum() for batch in load(max_bad_share=0.3)) == 70
    for shard in folder.glob("*.tar"):
        shard.write_bytes(b"")
    with pytest.raises(wdsload.DataError, match="substitutes in a row"):
        list(load(max_bad_share=1))


@pytest.mark.parametrize(
    ("lost", "share", "survives"), [(1, 0.25, True), (30, 0.25, False), (1, 0, False)]
)
def test_whether_a_job_survives_does_not_depend_on_its_world_size(tmp_path, lost, share, survives):
    samples = ({"__key__": key, "cls": 1} for key in datasets.keys(10_240))
    for shard in sorted(datasets.write(tmp_path, samples, max_count=103).glob("*.tar"))[:lost]:
        shard.write_bytes(bytes(shard.stat().st_size))
    data = wdsload.open(tmp_path, on_error="skip", max_bad_share=share).decode(label="cls")

    def finishes(rank, world):
        try:
            return bool(
                list(
                    data.shuffle(run=40)
                    .batch(global_size=256)
                    .load(workers=0, rank=rank, world_size=world)
                )
            )
        except wdsload.DataError:
            return False

    for world in 1, 8, 256:
        assert all(finishes(rank, world) for rank in range(world)) == survives


def test_data_within_its_share_survives_an_unlucky_test(tmp_path):
    count = 8000
    unlucky = set(Permutation(count, derive("spot check")).at(np.arange(0, 6400, 90)).tolist())
    samples = (
        {"__key__": key, "cls": b"x" if number in unlucky else 1}
        for number, key in enumerate(datasets.keys(count))
    )
    data = wdsload.open(datasets.write(tmp_path, samples), on_error="skip", max_bad_share=0.01)
    batches, good = data.decode(label="cls").batch(global_size=200), count - len(unlucky)
    assert 0.01 * 6400 < len(unlucky) < 0.01 * count
    for world in 1, 8:
        loaders = (batches.load(workers=0, rank=rank, world_size=world) for rank in range(world))
        assert sum(batch["__valid__"].sum() for each in loaders for batch in each) == good


def test_webdataset_reads_our_shards(pictures):
    import webdataset

    theirs = webdataset.WebDataset(sorted(map(str, pictures.glob("*.tar"))), shardshuffle=False)
    hidden = "__url__", "__local_path__"
    assert [{k: v for k, v in each.items() if k not in hidden} for each in theirs] == list(
        wdsload.open(pictures)
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batches_before_a_fault_are_handed_over(tmp_path, workers):
    folder = datasets.write_numbers(tmp_path, 2000)
    flip_a_bit(folder, "s0150", "txt")
    loader, seen = wdsload.open(folder).batch(4).load(workers=workers), []
    with pytest.raises(wdsload.DataError, match="s0150"):
        seen.extend(key for batch in loader for key in batch["__key__"])
    assert seen == keys(148) and loader.state_dict()["history"] == [[[4], 37]]


def test_buckets_of_a_weighted_mix_hold_in_every_epoch(numbers):
    mixed = wdsload.mix([numbers[61], numbers[5]], [1, 1], size=125).shuffle().decode(label="cls")
    loader = mixed.bucket(lambda sample: int(sample.key[1:]) % 2, 4).load()
    for _ in range(3):
        assert all((batch["label"] % 2 == batch["__bucket__"]).all() for batch in loader)


def test_a_bucket_of_nothing_but_bad_samples_is_skipped(tmp_path):
    files = [datasets.encode(datasets.picture(20 + n % 2, 20)) for n in range(9)] + [b"<html>"] * 2
    samples = [{"__key__": key, "jpg": file} for key, file in zip(keys(11), files, strict=True)]
    data = wdsload.open(datasets.write(tmp_path, samples), on_error="skip").decode(image="jpg")
    data = data.transform("image", datasets.TO_FLOAT[0]).bucket(lambda sample: sample.width, 2)
    assert sorted(keys_of(run_job(loaders(data, 2))[0])) == keys(9)
