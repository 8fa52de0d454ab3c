"""A look at one batch costs the run nothing."""

import pytest
from torch.utils.data import DataLoader

import wdsload


@pytest.fixture
def data(tmp_path):
    with wdsload.ShardWriter(tmp_path) as writer:
        for n in range(20):
            writer.write({"__key__": f"{n:02d}", "txt": "x"})
    return wdsload.open(tmp_path).shuffle(seed=0)


def keys(batches):
    return [batch["__key__"] for batch in batches]


@pytest.mark.parametrize("how", ["loop", "set_epoch", "steps"])
def test_a_look_keeps_a_loaded_position(data, warned, how):
    first, second = (data.batch(4).load(workers=0) for _ in "12")
    keys(first.steps(2))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    if how == "set_epoch":
        second.set_epoch(0)
    assert keys(second.steps(5) if how == "steps" else second) == keys(first.steps(5))
    assert second.state_dict() == first.state_dict()
    assert not warned()


def test_a_look_before_each_epoch_is_not_counted(data, warned):
    plain, looked_at = (data.batch(4).load(workers=0) for _ in "12")
    for _ in range(3):
        next(iter(looked_at))
        assert keys(looked_at) == keys(plain)
    assert looked_at.state_dict() == plain.state_dict()
    assert not warned()


def test_nothing_but_looks_warns(data, warned):
    loader = data.batch(4).load(workers=0)
    assert len({tuple(next(iter(loader))["__key__"]) for _ in range(3)}) == 1
    (message,) = warned()
    assert "repeats the batches" in message


def test_a_look_inside_an_epoch_of_one_step_skips_no_epoch(data):
    plain, looked_at = (data.batch(20).load(workers=0) for _ in "12")
    for _ in range(3):
        for batch in looked_at:
            next(iter(looked_at))
            assert [batch["__key__"]] == keys(plain)
    assert looked_at.state_dict() == plain.state_dict()


def test_a_thinned_mix_warns_in_a_dataloader_of_batches_but_not_on_a_look(data, warned):
    batches = wdsload.mix([data], size=8).batch(4)
    batches[0]
    assert not warned()
    assert len(list(DataLoader(batches, batch_size=None))) == 2
    (message,) = warned()
    assert "always asks for epoch 0" in message
