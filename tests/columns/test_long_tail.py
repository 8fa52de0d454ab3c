"""Balanced and weighted sampling, and splits by content, on classes of very unequal sizes."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import wdsload
from tests.support.datasets import keys, write
from tests.support.promises import check_promises
from wdsload.columns.arrays import TEXT, hashes

SIZES = [256, 144, 64, 25, 16, 4, 1]
LABELS = np.random.default_rng(0).permutation(np.repeat(range(len(SIZES)), SIZES)).tolist()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    samples = (
        {"__key__": key, "cls": label, "json": {"weight": number % 4, "odd": number % 2 or None}}
        for number, (key, label) in enumerate(zip(keys(len(LABELS)), LABELS, strict=True))
    )
    return wdsload.open(write(tmp_path_factory.mktemp("tail"), samples, max_count=200))


def numbers(pipeline):
    return pipeline.table("index")["index"].to_pylist()


def epochs(pipeline, count):
    with pipeline.batch(4096).load(workers=0) as loader:
        return [[int(k[1:]) for batch in loader for k in batch["__key__"]] for _ in range(count)]


@pytest.mark.parametrize("power", [0, 0.5, 1, -1])
@pytest.mark.parametrize("size", [None, 70, 3001])
def test_balance_gives_each_class_and_each_sample_its_share_to_within_one(data, power, size):
    shares = np.array(SIZES, float) ** power
    expected = shares / shares.sum() * (size or len(data))
    for epoch in epochs(data.balance("cls", power, size=size), 3):
        assert epoch == sorted(epoch) and len(epoch) == (size or len(data))
        turns = np.bincount(epoch, minlength=len(data))
        assert (abs(np.bincount(LABELS, turns) - expected) < 1).all()
        assert (abs(turns - (expected / SIZES)[LABELS]) < 1).all()


def test_weights_hold_to_within_one_and_the_odd_turn_moves_on(data):
    weights = np.arange(len(data)) % 4
    expected = weights / weights.sum() * 200
    weighted = data.weighted("json.weight", size=200)
    turns = np.array([np.bincount(each, minlength=len(data)) for each in epochs(weighted, 8)])
    assert (abs(turns - expected) < 1).all()
    assert (turns.any(0) == (weights > 0)).all()


def test_a_stratified_split_keeps_each_share_in_every_part(data):
    fractions = {"train": 0.7, "val": 0.2, "test": 0.1}
    parts = {name: numbers(p) for name, p in data.split(stratify="cls", **fractions).items()}
    assert sorted(number for part in parts.values() for number in part) == list(range(len(data)))
    for name, part in parts.items():
        counts = Counter(LABELS[number] for number in part)
        assert all(abs(counts[at] - size * fractions[name]) < 1 for at, size in enumerate(SIZES))
    assert numbers(data.split(stratify="cls", seed=1, **fractions)["val"]) != parts["val"]
    assert len(data.split(stratify="key", train=0.9, val=0.1)["val"]) == 51


def test_with_by_dropping_one_sample_moves_no_other(data):
    def validation(pipeline, **options):
        return set(numbers(pipeline.split(train=0.9, val=0.1, **options)["val"]))

    whole, fewer = validation(data, by="key"), data.select(range(1, len(data)))
    assert 35 < len(whole) < 70
    assert validation(fewer, by="key") == whole - {0}
    assert validation(data, by="key", seed=1) != whole
    assert len(validation(data) - validation(fewer)) > 30


def test_with_by_equal_values_stay_together(data):
    parts = data.split(by="cls", a=0.5, b=0.5)
    a, b = ({LABELS[number] for number in numbers(part)} for part in parts.values())
    assert a and b and not a & b and sum(map(len, parts.values())) == len(data)


def test_the_hashes_of_values_never_change(data):
    texts = pa.array(["", "a", "12345678", "123456789", "é" * 20], TEXT)
    assert (hashes(texts) >> 48).tolist() == [0, 20967, 52901, 13158, 31692]
    assert [hashes(texts[at : at + 1])[0] for at in range(5)] == hashes(texts).tolist()
    assert (hashes(texts[3:]) == hashes(texts)[3:]).all()
    assert hashes(pa.array([3, -1], pa.int8())).tolist() == hashes(pa.array([3.0, -1.0])).tolist()
    assert numbers(data.split(by="key", train=0.99, val=0.01)["val"]) == [263, 387]


def test_by_and_stratify_name_one_column(data):
    with pytest.raises(wdsload.UsageError, match="A column is named by a string"):
        data.split(by=0.25, a=1)
    with pytest.raises(wdsload.UsageError, match="not both"):
        data.split(by="key", stratify="cls", a=1)


@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d.balance("json.odd"),
        lambda d: d.weighted("json.odd"),
        lambda d: d.split(by="json.odd", a=1)["a"],
        lambda d: d.split(stratify="json.odd", a=1)["a"],
    ],
)
def test_a_null_names_its_sample_and_the_advice_works(data, choose):
    with pytest.raises(wdsload.DataError, match=r"sample 's0000': 'json.odd' is null") as caught:
        choose(data)
    condition = str(caught.value).partition("where(")[2][1:-3]
    assert len(choose(data.where(condition))) == len(data) // 2


def test_buckets_take_a_column_and_a_collate_function(data):
    batches = list(data.bucket("cls", 300, collate=lambda samples: {"count": len(samples)}))
    assert {batch["__bucket__"]: batch["count"] for batch in batches} == dict(enumerate(SIZES))
    assert [batch["__bucket__"] for batch in batches] == list(dict.fromkeys(LABELS))


@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d.where("cls > 0"),
        lambda d: d.filter(lambda sample: sample.cls > 0),
        lambda d: d.expand(lambda sample: range(sample.cls % 3)),
        lambda d: d.balance("cls", 0.5),
        lambda d: d.weighted("json.weight", size=50),
        lambda d: d.split(by="key", a=0.5, b=0.5)["a"],
        lambda d: d.split(stratify="cls", a=0.5, b=0.5)["a"],
    ],
)
def test_the_promises_hold(data, choose):
    chosen = choose(data.select(range(0, 500, 10)))
    expected = chosen.table("key")["key"].to_pylist()
    check_promises(lambda n: chosen.shuffle().decode(label="cls").batch(global_size=n), expected)


def test_the_promises_hold_for_buckets_of_a_column(data):
    chosen = data.select(range(0, 500, 10)).shuffle().decode(label="cls")
    expected = chosen.table("key")["key"].to_pylist()
    steps = check_promises(lambda size: chosen.bucket("cls", global_size=size), expected)
    assert all(len({row["label"] for row in step}) == 1 for step in steps)


def test_splitting_a_part_again_with_its_seed_is_refused_even_after_saving(data, tmp_path, warned):
    train = data.split(by="key", train=0.9, test=0.1)["train"]
    train.save(tmp_path / "train")
    for seed in range(20):
        data.repeat(2).split(by="key", seed=seed, a=0.5, b=0.5)
    assert not warned()
    for part in train, wdsload.open(tmp_path / "train"):
        with pytest.raises(wdsload.UsageError, match=r"earlier split.*seed=1"):
            part.split(by="key", train=0.8, val=0.2)
        val = part.split(by="key", seed=1, train=0.8, val=0.2)["val"]
        assert 0.16 < len(val) / len(part) < 0.24 and not warned()
