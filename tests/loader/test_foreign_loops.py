"""What loops written for other loaders need: tuples for collate, and batches without padding."""

import pytest
import torch

import wdsload
from tests.support.counting import COUNT, numbers, write_numbers
from wdsload.errors import StageError, UsageError


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbers(write_numbers(tmp_path_factory.mktemp("loops") / "numbers"))


@pytest.mark.parametrize("workers", [0, 2])
def test_collate_gets_tuples_when_asked(data, workers):
    pairs = data.select(range(3)).to_tuple("number", "__key__")
    batches = pairs.batch(2, collate=list, tuples=True).load(workers=workers)
    assert list(batches) == [[(0, "n000"), (1, "n001")], [(2, "n002")]]


@pytest.mark.parametrize("collate", [lambda pairs: [pair[0] for pair in pairs], tuple])
def test_a_collate_that_wanted_tuples_is_told_how_to_get_them(data, collate):
    with pytest.raises((StageError, UsageError), match="tuples=True"):
        data.to_tuple("number").batch(2, collate=collate)[0]
    assert len(data.to_tuple("number").batch(2, collate=collate, tuples=True)[0]) == 2


def test_tuples_need_names_and_a_collate(data):
    with pytest.raises(UsageError, match="needs both"):
        data.batch(2, collate=list, tuples=True)
    with pytest.raises(UsageError, match="needs both"):
        data.to_tuple("number").batch(2, tuples=True)


BATCHINGS = {
    "plain": lambda data: data.to_tuple("number").batch(2),
    "collated": lambda data: data.to_tuple("number").batch(
        3, collate=torch.utils.data.default_collate, tuples=True
    ),
    "buckets": lambda data: data.bucket(lambda each: each.key[-1] < "3", 2).to_tuple("number"),
}


@pytest.mark.parametrize("world", [1, 2, 5, 8, 50])
@pytest.mark.parametrize("batched", BATCHINGS.values(), ids=BATCHINGS)
def test_valid_only_gives_each_sample_once_and_a_true_length(data, batched, world):
    seen, states = [], []
    for rank in range(world):
        loader = batched(data).load(rank=rank, world_size=world, workers=0, valid_only=True)
        batches = [batch.tolist() for (batch,) in loader]
        assert len(batches) == len(loader) and all(batches)
        seen += [number for batch in batches for number in batch]
        states.append(loader.state_dict())
    assert sorted(seen) == list(range(COUNT))
    assert all(state == states[0] for state in states)


@pytest.mark.parametrize("index", [True, False])
def test_valid_only_leaves_out_the_stand_ins_for_bad_samples(tmp_path, index):
    with wdsload.ShardWriter(tmp_path / "some", max_count=4) as writer:
        for number in range(11):
            writer.write({"__key__": str(number), "cls": b"?" if number in (2, 3, 6) else number})
    data = wdsload.open(tmp_path / "some", on_error="skip", index=index).decode(number="cls")
    loaders = [data.batch(2).load(rank=rank, world_size=2, valid_only=True) for rank in (0, 1)]
    seen = [number for loader in loaders for batch in loader for number in batch["number"].tolist()]
    assert sorted(seen) == [0, 1, 4, 5, 7, 8, 9, 10]
