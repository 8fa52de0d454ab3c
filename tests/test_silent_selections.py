"""Choices that would not do what their author meant say so, and their advice works."""

import pickle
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


def caught(metadata):
    try:
        return metadata["punsafe"] < 0.5
    except KeyError:
        return True


@pytest.mark.parametrize(
    "asks",
    [
        lambda m: m.get("punsafe", 0) < 0.5,
        lambda m: "punsafe" not in m,
        lambda m: getattr(m, "punsafe", 0) < 0.5,
        lambda m: not hasattr(m, "punsafe"),
        lambda m: m.pop("punsafe", 0) < 0.5,
        lambda m: m.setdefault("punsafe", 0) < 0.5 and m["punsafe"] == 0,
        lambda m: "punsafe" not in m.keys(),  # noqa: SIM118
        lambda m: not m.keys() & {"punsafe"},
        lambda m: m.copy().get("punsafe") is None,
        caught,
    ],
)
def test_asking_for_an_unknown_name_works_as_before_and_warns_once(data, warned, asks):
    assert len(data.filter(asks)) == 60
    (message,) = warned()
    assert "no column 'punsafe'" in message and "'width'" in message


def test_expand_and_bucket_warn_of_unknown_names_too(data, warned):
    data.expand(lambda m: [m.get("widht")]).bucket(lambda m: m.get("hieght"), 4)
    first, second = warned()
    assert "Did you mean 'width'" in first and "Did you mean 'height'" in second


@pytest.mark.parametrize(
    ("asks", "error"), [(lambda m: m.punsafe, AttributeError), (lambda m: m.pop("x"), KeyError)]
)
def test_an_unknown_name_without_a_default_still_raises(data, warned, asks, error):
    with pytest.raises(error, match="has no column"):
        data.filter(asks)
    assert not warned()


def test_known_names_give_their_values_and_no_warning(data, warned):
    def asks(m):
        assert list(m.keys()) == ["key", "width", "height", "frames", "fields", "variant"]
        assert pickle.loads(pickle.dumps(m)) == dict(m) == {**m}
        return "cls" in m and m.get("cls", 0) == m.cls == 1 and m["json.weight"] == 5

    assert keys(data.filter(asks)) == datasets.keys(60)[50:]
    assert not warned()


@pytest.mark.parametrize(
    ("choose", "expected"),
    [
        (lambda d: d.filter(lambda m: m.width > 9), "keeps none of the 60"),
        (lambda d: d.where("cls > 9"), "keeps none of the 60"),
        (lambda d: d.select([]), "keeps none of the 60"),
        (lambda d: d.shuffle().select(np.zeros(60, bool)), "keeps none of the 60"),
        (lambda d: d.expand(lambda m: []), "keeps none of the 60"),
        (lambda d: d.repeat(0), "keeps none of the 60"),
        (lambda d: d.balance("cls", size=0), "keeps none of the 60"),
        (lambda d: d.split(train=0.999, val=0.001), "part 'val' of this split gets none"),
        (lambda d: d.split(by="cls", a=0.999, b=0.001), "part 'b' of this split gets none"),
        (lambda d: wdsload.mix([d, d], [999, 1]), "Pipeline 1 of the mix gets none"),
        (lambda d: d.batch(61, drop_last=True).load(rank=0, world_size=2), "leaves no batch"),
        (lambda d: d.batch(40, drop_last=True).load(rank=0, world_size=2), "leaves no batch"),
        (lambda d: d.bucket("cls", 51, drop_last=True), "leaves no batch"),
    ],
)
def test_a_choice_that_keeps_nothing_warns_once(data, warned, choose, expected):
    choose(data)
    (message,) = warned()
    assert expected in message


def test_what_was_meant_to_be_empty_does_not_warn_again(data, warned):
    data.split(train=1, val=0)["val"].filter(bool).repeat(2).batch(4, drop_last=True)
    wdsload.mix([data, data], [1, 0])
    assert not warned()


def test_the_advised_size_gives_a_light_part_of_a_mix_its_turn(data, warned):
    parts = [data.select(range(50)), data.select([59])]
    wdsload.mix(parts, [999, 1])
    size = int(re.search(r"size=(\d+)", warned()[0])[1])
    assert "s0059" in keys(wdsload.mix(parts, [999, 1], size=size)) and not warned()


def test_select_after_shuffle_warns_and_counts_in_stored_order_as_before(data, warned):
    mask = np.array([sample["cls"] == b"1" for sample in data])
    assert keys(data.shuffle().select(mask)) == datasets.keys(60)[50:]
    (message,) = warned()
    assert "select before shuffle" in message
    assert {sample["cls"] for sample in data.select(mask).shuffle()} == {b"1"} and not warned()


@pytest.mark.parametrize(
    "multiply",
    [
        lambda d: d.repeat(3),
        lambda d: d.expand(lambda m: "a b c".split()),  # noqa: SIM905
        lambda d: wdsload.mix([d], size=180),
        lambda d: wdsload.mix([d, d]),
        lambda d: d.balance("cls", size=200),
        lambda d: d.weighted("json.weight", size=200),
        lambda d: d.select([*range(len(d))] * 2),
    ],
)
def test_a_split_that_shares_samples_warns_and_both_ways_out_work(data, warned, multiply):
    parts = multiply(data).split(train=0.7, val=0.3)
    shared = set(keys(parts["train"])) & set(keys(parts["val"]))
    (message,) = warned()
    assert f"puts {len(shared)} samples in more than one part" in message
    earlier = {name: multiply(part) for name, part in data.split(train=0.7, val=0.3).items()}
    for parts in earlier, multiply(data).split(by="key", train=0.7, val=0.3):
        assert not set(keys(parts["train"])) & set(keys(parts["val"]))
    assert not warned()


def test_a_split_of_distinct_samples_in_any_order_does_not_warn(data, warned):
    data.select(range(59, -1, -1)).split(a=0.5, b=0.5)
    wdsload.mix([data.select(range(9)), data.select(range(9, 60))]).split(a=0.5, b=0.5)
    assert not warned()


@pytest.mark.parametrize(
    "thin",
    [
        lambda d, size: wdsload.mix([d.select(range(50)), d.select(range(50, 60))], [1, 2], **size),
        lambda d, size: d.balance("cls", **size).repeat(2),
        lambda d, size: d.weighted("json.weight", **size),
    ],
)
def test_buckets_of_a_thinned_choice_advise_a_size_that_brings_every_sample(data, warned, thin):
    def seen(**size):
        return {key for batch in thin(data, size).bucket("cls", 4) for key in batch["__key__"]}

    assert len(seen()) < 60
    (message,) = warned()
    assert "before it" not in message
    assert len(seen(size=int(re.search(r"size=(\d+)", message)[1]))) == 60 and not warned()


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
