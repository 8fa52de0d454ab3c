"""Whatever form a batch takes, its padding can be told from its samples."""

from collections import OrderedDict, UserDict
from types import MappingProxyType

import pytest
import torch

import wdsload
from tests.support.counting import numbers, write_numbers


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbers(write_numbers(tmp_path_factory.mktemp("marks") / "numbers", 3))


def last_batch(batched, **options):
    return list(batched.load(**{"rank": 1, "world_size": 2, "workers": 0} | options))[-1]


def batch_feature(values):
    from transformers import BatchFeature

    return BatchFeature(values)


@pytest.mark.parametrize("make", [dict, OrderedDict, UserDict, batch_feature, MappingProxyType])
def test_any_mapping_gets_the_marks_and_moves_to_the_device(data, make):
    def remake(_):
        return make({"x": torch.ones(2), "inner": make({"y": torch.ones(2)})})

    for batched in data.batch(2, collate=remake), data.batch(2).map(remake).map(remake):
        batch = last_batch(batched)
        assert batch["__valid__"].tolist() == [True, False] and batch["__key__"][0] == "n002"
        assert type(batch) is (dict if make is MappingProxyType else type(make({})))
        moved = last_batch(batched, device="meta")
        assert moved["x"].is_meta and moved["inner"]["y"].is_meta and moved["__valid__"].is_meta


def test_a_map_of_batches_keeps_their_sources(data):
    batched = wdsload.blend({"own": data}, {"own": 1}).batch(2).map(lambda batch: {"x": 1})
    assert batched[0]["__source__"] == ["own", "own"]


def test_a_map_that_returns_a_new_dict_keeps_bucket_and_marks(data):
    marked = data.map(lambda sample: sample | {"__valid__": sample["number"] != 1})
    renewed = marked.map(lambda sample: {"n": sample["number"]})
    by_parity = renewed.bucket(lambda metadata: metadata.cls % 2, 2)
    for batched in by_parity, by_parity.map(lambda batch: {"n": batch["n"]}):
        found = [(b["__bucket__"], b["n"].tolist(), b["__valid__"].tolist()) for b in batched]
        assert found == [(0, [0, 2], [True, True]), (1, [1], [False])]
    collated = renewed.batch(3, collate=lambda samples: {"n": len(samples)})[0]
    _, in_a_tuple = renewed.to_tuple("n", "__valid__").batch(3)[0]
    assert collated["__valid__"].tolist() == in_a_tuple.tolist() == [True, False, True]


@pytest.mark.parametrize(
    "batched",
    [
        lambda pairs, **options: pairs.batch(2, **options),
        lambda pairs, **options: pairs.batch(2, collate=list, tuples=True, **options),
        lambda pairs, **options: pairs.bucket(lambda each: each.key < "n002", 1, **options),
    ],
)
def test_unshuffled_tuples_are_not_padded_unseen(data, batched):
    pairs = data.to_tuple("number")
    with pytest.raises(wdsload.UsageError, match=r'valid_only=True.*drop_last=True.*"__valid__"'):
        batched(pairs).load(rank=0, world_size=2)
    place = {"rank": 0, "world_size": 2, "workers": 0}
    uneven = pairs.select([0, 1, 0, 1, 2])
    kept = batched(uneven, drop_last=True).load(**place)
    assert len(kept) == len(batched(uneven.shuffle()).load(**place)) - 1 > 0
    assert list(batched(pairs).load(**place, valid_only=True))
    for harmless in data.to_tuple("number", "__valid__"), pairs.shuffle(), pairs.select([0, 1]):
        assert list(batched(harmless).load(**place))


def test_a_collate_of_tuples_that_returns_a_dict_shows_its_padding(data):
    batched = data.to_tuple("number").batch(2, collate=lambda pairs: {"x": pairs}, tuples=True)
    assert last_batch(batched)["__valid__"].tolist() == [True, False]
