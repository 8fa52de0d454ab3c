import pytest
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.counting import COUNT, numbers, steps_alone, valid_numbers, write_numbers


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    data = numbers(write_numbers(tmp_path_factory.mktemp("numbers"))).shuffle()
    data[0]  # workers must cope with a pipeline that is already in use
    return data


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_workers_give_each_sample_once(data, context):
    loader = DataLoader(data, 5, shuffle=True, num_workers=2, multiprocessing_context=context)
    assert sorted(n for batch in loader for n in batch["number"].tolist()) == list(range(COUNT))


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_each_batch_once(data, context, workers):
    batched = data.batch(5)
    loader = DataLoader(batched, None, num_workers=workers, multiprocessing_context=context)
    assert len(loader) == 9
    assert [valid_numbers(batch) for batch in loader] == steps_alone(batched)


def test_a_distributed_sampler_alone_does_the_sharding(data, monkeypatch):
    seen, even = [], data.where("cls < 40")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in 0, 1:
        monkeypatch.setenv("RANK", str(rank))
        loader = DataLoader(even, 5, sampler=DistributedSampler(even, 2, rank))
        seen += [n for batch in loader for n in batch["number"].tolist()]
    assert sorted(seen) == list(range(40))
