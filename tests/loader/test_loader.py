import gc
import json
import pickle

import psutil
import pytest
import torch

import wdsload
from tests.support import datasets


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 10, 4)
    return wdsload.open(folder).decode(label="cls").shuffle().batch(4)


def labels(loader):
    return [batch["label"].tolist() for batch in loader]


def epoch(data, number):
    loader = data.load()
    loader.sampler.set_epoch(number)
    return labels(loader)


def test_handing_over_the_last_batch_finishes_the_epoch(data):
    loader = data.load()
    batches = iter(loader)
    epochs = [(next(batches), loader.epoch)[1] for _ in range(len(loader))]
    assert epochs == [0, 0, 1]
    assert labels(loader) == epoch(data, 1) != epoch(data, 0)


def test_a_pass_after_a_look_starts_its_epoch_again(data):
    loader = data.load()
    next(iter(loader))
    assert loader.state_dict()["history"] == [[[4], 1]]
    assert labels(loader) == epoch(data, 0)


def test_only_the_first_pass_continues_a_state(data):
    loader = data.load()
    loader.set_epoch(5)
    next(iter(loader))
    resumed = data.load()
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert (resumed.epoch, len(resumed)) == (5, 3)
    assert resumed.state_dict() == loader.state_dict()
    resumed.set_epoch(5)
    assert labels(resumed) == epoch(data, 5)[1:]
    resumed.set_epoch(5)
    assert labels(resumed) == epoch(data, 5)


@pytest.mark.parametrize("chosen, expected", [(None, 1), (0, None), (1, 1), (7, 7)])
def test_a_state_from_the_end_of_an_epoch(data, chosen, expected):
    loader = data.load()
    labels(loader)
    resumed = data.load()
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == 1
    if chosen is not None:
        resumed.set_epoch(chosen)
    assert labels(resumed) == ([] if expected is None else epoch(data, expected))
    assert resumed.epoch == (expected or 0) + 1


def test_a_state_brings_its_own_seed(data):
    loader = data.load()
    next(iter(loader))
    resumed = data.shuffle(99, run=3).load()
    resumed.load_state_dict(loader.state_dict())
    assert labels(resumed) == epoch(data, 0)[1:]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 3}, "Upgrade wdsload"),
        ({"seed": None}, "without shuffle"),
        ({"history": [[[0], 1]]}, "damaged"),
        ({"history": [[[4, 4], 1]]}, "buckets"),
        ({"history": 3}, "damaged"),
        ({"epoch": "1"}, "damaged"),
    ],
)
def test_a_wrong_state_is_refused(data, change, message):
    loader = data.load()
    with pytest.raises(wdsload.StateError, match=message):
        loader.load_state_dict(loader.state_dict() | change)
    with pytest.raises(wdsload.StateError, match="not a wdsload loader state"):
        loader.load_state_dict({"model": {}})


def test_a_closed_pass_raises_rather_than_ending_early(data):
    with data.load() as loader:
        batches = iter(loader)
        next(batches)
    with pytest.raises(wdsload.UsageError, match="ended by close"):
        next(batches)
    assert labels(loader) == epoch(data, 0)


def test_stats_count_what_was_handed_over(data):
    loader = data.load(workers=1)
    labels(loader)
    stats = loader.stats()
    counted = {name: stats[name] for name in ("bytes", "requests", "batches", "samples")}
    assert counted == {"bytes": 10, "requests": 0, "batches": 3, "samples": 10}
    assert set(stats["waited"]) == set(stats["busy"]) == {"plan", "read", "decode", "user"}


@pytest.mark.parametrize("user_code", [False, True])
def test_kept_batches_are_never_overwritten_and_memory_is_flat(tmp_path, user_code):
    data = datasets.open_pictures(datasets.write_pictures(tmp_path)).shuffle().repeat(4)
    data = data.transform("image", datasets.train_chain(128))
    loader = (data.map(lambda sample: sample) if user_code else data).batch(8).load(workers=2)
    kept = [(batch["image"][1:], batch["image"][1:].clone()) for batch in loader]
    used = []
    for _ in range(12):
        for _ in loader:
            pass
        gc.collect()
        used.append(psutil.Process().memory_info().rss)
    assert all(torch.equal(*pair) for pair in kept)
    assert used[-1] - max(used[:4]) < 16 * 2**20  # an epoch's batches are 18 MB


def test_the_position_follows_the_pass_that_last_handed_over_in_the_chosen_epoch(data):
    loader = data.load()
    old = iter(loader)
    next(old)
    labels(loader), labels(loader)
    assert (loader.epoch, loader.state_dict()["epoch"]) == (2, 1)
    next(old)
    assert (loader.epoch, loader.state_dict()["history"][0][1]) == (0, 2)
    for _ in loader:
        loader.set_epoch(7)
    assert (loader.epoch, loader.state_dict()["history"]) == (7, [])


def test_a_loader_says_why_it_cannot_be_pickled(data):
    with pytest.raises(wdsload.UsageError, match="Pass the pipeline"):
        pickle.dumps(data.load())


def test_a_transform_changed_between_epochs_takes_effect(tmp_path):
    chain = datasets.train_chain(16)
    data = datasets.open_pictures(datasets.write_pictures(tmp_path)).transform("image", chain)
    loader = data.batch(23).load()
    assert next(iter(loader))["image"].shape[-1] == 16
    chain.transforms[0].size = 24, 24
    assert next(iter(loader))["image"].shape[-1] == 24
