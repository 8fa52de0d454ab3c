"""Choices that cannot be right are refused, and the ways out work."""

import random
import re

import numpy as np
import pytest

import wdsload
from tests.support import datasets


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    samples = (
        {"__key__": key, "cls": int(number >= 50), "json": {"weight": 1 + number // 50 * 4}}
        for number, key in enumerate(datasets.keys(60))
    )
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("data"), samples, max_count=25))


def keys(pipeline):
    return pipeline.table("key")["key"].to_pylist()


def advised_size(refusal):
    return int(re.search(r"size=(\d+)", str(refusal.value))[1])


@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d.filter(lambda m: m.width > 9),
        lambda d: d.where("cls > 9"),
        lambda d: d.shuffle().select(range(0)),
        lambda d: d.expand(lambda m: []),
        lambda d: d.repeat(0),
        lambda d: d.balance("cls", size=0),
        lambda d: wdsload.mix([d, d], size=0),
        lambda d: d.split(train=0.999, val=0.001)["val"],
        lambda d: d.split(by="cls", a=0.999, b=0.001)["b"],
    ],
)
def test_an_empty_choice_is_legal_but_has_no_loader(data, warned, choose):
    empty = choose(data)
    assert list(empty) == list(empty.batch(4)) == [] and not warned()
    assert len(wdsload.mix([empty, data]).batch(4).load()) == 15
    for batches in empty.batch(4), empty.bucket("cls", 4):
        with pytest.raises(wdsload.UsageError, match="has no samples"):
            batches.load()


def test_drop_last_must_leave_a_batch(data):
    for batches, world in [
        (data.batch(61, drop_last=True), 1),
        (data.batch(40, drop_last=True), 2),
        (data.bucket("cls", 51, drop_last=True), 1),
    ]:
        with pytest.raises(wdsload.UsageError, match=r"leaves no batch.*drop_last=False"):
            batches.load(rank=0, world_size=world)
    assert len(data.bucket("cls", 50, drop_last=True).load()) == 1
    assert len(data.batch(40).load(rank=0, world_size=2)) == 1


def test_a_part_of_a_mix_with_a_weight_must_get_an_entry(data):
    parts = [data.select(range(50)), data.select([59])]
    with pytest.raises(wdsload.UsageError, match="Pipeline 1 of the mix gets none") as refusal:
        wdsload.mix(parts, [999, 1])
    assert "s0059" in keys(wdsload.mix(parts, [999, 1], size=advised_size(refusal)))
    assert "s0059" not in keys(wdsload.mix(parts, [1, 0]))


@pytest.mark.parametrize(
    "numbers", [range(9), range(9, 60), slice(9), slice(-9, None), np.arange(9), [*range(9)]]
)
def test_a_stretch_after_shuffle_is_no_random_subset(data, numbers):
    with pytest.raises(wdsload.UsageError, match=r"not a random subset.*select before shuffle"):
        data.shuffle().decode().select(numbers)
    assert sorted(keys(data.select(numbers).shuffle())) == keys(data.select(numbers))


def test_other_numbers_and_masks_after_shuffle_count_in_stored_order(data, warned):
    mask = data.table("cls")["cls"].to_numpy() == 1
    drawn = random.Random(0).sample(range(60), 9)
    for numbers in mask, ~mask, np.flatnonzero(mask), drawn, [0], range(60), range(1, 60, 2):
        assert keys(data.shuffle().select(numbers)) == keys(data.select(numbers))
    assert not warned()


def test_tuples_of_own_code_must_show_the_padding_too(data):
    def first(batches, **options):
        return next(iter(batches.load(rank=6, world_size=7, workers=0, **options)))

    def pair(batch):
        return batch["__key__"], batch["cls"]

    collated = data.batch(2, collate=lambda some: ([each["__key__"] for each in some], 0))
    for batches in collated, data.batch(2).map(pair):
        with pytest.raises(wdsload.UsageError, match="tuples could not tell which"):
            first(batches)
        assert len(first(batches, valid_only=True)) == 2
    assert first(data.batch(2).map(lambda batch: (*pair(batch), batch["__valid__"])))[2].all()
    flagged = data.batch(2, collate=lambda some: ([each["__valid__"] for each in some], 0))
    assert all(first(flagged)[0])


def test_any_number_is_a_seed(data, warned):
    assert list(data.shuffle(1000)) == list(data.shuffle(seed=1000)) and not warned()


@pytest.mark.parametrize(
    "multiply",
    [
        lambda d: d.repeat(3),
        lambda d: d.expand(lambda m: ["a", "b", "c"]),
        lambda d: wdsload.mix([d], size=180),
        lambda d: wdsload.mix([d, d]),
        lambda d: d.balance("cls", size=200),
        lambda d: d.weighted("json.weight", size=200),
        lambda d: d.select([*range(len(d))] * 2),
    ],
)
def test_a_split_never_shares_a_sample(data, multiply):
    for options in {}, {"stratify": "cls"}:
        with pytest.raises(wdsload.UsageError, match=r'more than one part.*by="key"'):
            multiply(data).split(train=0.7, val=0.3, **options)
    earlier = {name: multiply(part) for name, part in data.split(train=0.7, val=0.3).items()}
    for parts in earlier, multiply(data).split(by="key", train=0.7, val=0.3):
        assert not set(keys(parts["train"])) & set(keys(parts["val"]))


def test_a_split_of_distinct_samples_may_have_any_order(data):
    joined = wdsload.mix([data.select(range(9)), data.select(range(9, 60))])
    for distinct in joined, data.select(range(59, -1, -1)), data.expand(lambda m: ["a"]):
        a, b = distinct.split(a=0.5, b=0.5).values()
        assert sorted(keys(a) + keys(b)) == keys(data)


def test_a_second_split_with_the_same_seed_is_refused_only_if_it_misses_its_fractions(tmp_path):
    data = wdsload.open(datasets.write_numbers(tmp_path, 1000, 1000))
    train = data.split(by="key", train=0.96, test=0.04)["train"]
    with pytest.raises(wdsload.UsageError, match=r"earlier split.*seed=1"):
        train.split(by="key", train=0.9, val=0.1)
    assert 70 < len(train.split(by="key", seed=1, train=0.9, val=0.1)["val"]) < 130
    assert 430 < len(train.split(by="key", a=0.5, b=0.5)["b"]) < 530


THINNINGS = [
    lambda d, size: wdsload.mix([d.select(range(50)), d.select(range(50, 60))], [1, 2], size=size),
    lambda d, size: d.balance("cls", size=size).repeat(2),
    lambda d, size: d.weighted("json.weight", size=size),
]


@pytest.mark.parametrize("thin", THINNINGS)
@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d.bucket("cls", 4),
        lambda d: d.where("cls >= 0").batch(4),
        lambda d: d.filter(bool).batch(4),
        lambda d: d.select(range(len(d))).batch(4),
        lambda d: d.expand(lambda m: [0]).batch(4),
        lambda d: d.split(by="key", all=1)["all"].batch(4),
    ],
)
def test_a_choice_cannot_freeze_a_thinned_epoch(data, thin, choose):
    with pytest.raises(wdsload.UsageError, match="would never come") as refusal:
        choose(thin(data, None))
    batches = choose(thin(data, advised_size(refusal)))
    assert len({key for batch in batches for key in batch["__key__"]}) == 60


def test_a_thinned_part_without_weight_freezes_nothing(data):
    assert len(wdsload.mix([data.balance("cls"), data], [0, 1]).where("cls >= 0")) == 120


def test_select_points_a_function_to_filter_and_a_text_to_where(data):
    with pytest.raises(wdsload.UsageError, match=r"range\(100\), not function.*use filter"):
        data.select(lambda m: True)
    with pytest.raises(wdsload.UsageError, match="use where"):
        data.select("cls = 1")
    with pytest.raises(wdsload.UsageError, match=r"range\(7\)"):
        data.select(7)


def test_a_mix_too_large_to_number_is_refused(data):
    with pytest.raises(wdsload.UsageError, match="size must be a whole number from 0 to"):
        wdsload.mix([data], size=10**30)
    with pytest.raises(wdsload.UsageError, match="smaller size"):
        wdsload.mix([data.repeat(2**56)] * 3)
