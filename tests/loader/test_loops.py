"""Loops as people write them: with `break`, looks and errors, and over a pipeline itself."""

import itertools
import subprocess
import sys

import pytest
from torch.utils.data import ConcatDataset, DataLoader

import wdsload
from tests.support import datasets


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 40, 15)


@pytest.fixture
def data(folder):
    return wdsload.open(folder).decode(label="cls")


def keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


@pytest.mark.parametrize("kind", ["indexed", "valid_only", "streamed"])
def test_each_loop_after_a_break_is_the_next_epoch(folder, kind):
    batches = wdsload.open(folder, index=kind != "streamed").shuffle(seed=1).batch(8)
    whole, cut = (batches.load(workers=0, valid_only=kind == "valid_only") for _ in range(2))
    for _ in range(3):
        assert keys(itertools.islice(cut, 2)) == keys(whole)[:16]
    assert (cut.epoch, cut.step) == (3, 6)
    assert keys(cut) == keys(whole)


def test_ranks_that_break_together_share_each_epoch(data):
    batches = data.shuffle(seed=1).batch(global_size=8)
    ranks = [batches.load(workers=0, rank=rank, world_size=2) for rank in range(2)]
    alone, held = batches.load(workers=0), []
    for _ in range(3):
        held.append(iter(ranks[0]))  # only this rank keeps its iterators
        pairs = zip(itertools.islice(held[-1], 2), itertools.islice(ranks[1], 2), strict=True)
        assert keys(itertools.chain(*pairs)) == keys(alone)[:16]
        assert ranks[0].state_dict() == ranks[1].state_dict()


def test_a_loop_after_an_error_of_the_loader_is_the_same_epoch(data):
    shuffled = data.shuffle(seed=1)
    expected = keys(shuffled.batch(8).load(workers=0))
    broken = {expected[20]}
    checked = shuffled.map(lambda sample: {"n": 1 / (sample["__key__"] not in broken)})
    loader = checked.batch(8).load(workers=0)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    broken.clear()
    assert loader.step == 2 and keys(loader) == expected


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("peek_at", [{0}, {2}, {4}, {0, 1, 2, 3, 4}])
def test_a_look_inside_the_loop_changes_neither_order_nor_state(data, peek_at, sets_epoch):
    def run(peeks):
        loader, seen = data.shuffle(seed=1).batch(8).load(workers=1), []
        for epoch in range(3):
            if sets_epoch:
                loader.set_epoch(epoch)
            for step, batch in enumerate(loader):
                if step in peeks:
                    next(iter(loader))
                seen.append((batch["__key__"], loader.state_dict()))
        return seen, loader.state_dict()

    expected = run(())
    assert run(peek_at) == expected
    assert (expected[1]["epoch"], expected[1]["history"]) == (2, [[[8], 5]])


def test_two_live_loops_take_turns_at_the_position(data):
    loader = data.batch(8).load(workers=0)
    first, second = iter(loader), iter(loader)
    turns = first, first, second, first, second
    assert [next(each) and loader.state_dict()["history"][0][1] for each in turns] == [
        1,
        2,
        1,
        3,
        2,
    ]


@pytest.mark.parametrize("kind", ["stored", "shuffled", "set_epoch", "steps", "blend"])
def test_a_look_after_a_resume_takes_nothing_from_the_run(data, kind):
    data = data if kind == "stored" else data.shuffle(seed=1)
    data = wdsload.blend({"a": data}, {"a": 1}) if kind == "blend" else data
    first = data.batch(4).load(workers=0)
    list(first.steps(3))

    def run(looks):
        loader, seen = data.batch(4).load(workers=0), []
        loader.load_state_dict(first.state_dict())
        for epoch in range(2):
            if looks and (epoch == 0 or kind == "set_epoch"):
                next(iter(loader))
            if kind == "set_epoch":
                loader.set_epoch(epoch)
            seen += keys(loader.steps(10 + 10 * epoch) if kind in ("steps", "blend") else loader)
        return seen, loader.step, loader.state_dict()

    assert run(True) == run(False) and len(run(False)[0]) == 68


def test_looks_between_epochs_are_no_steps(data):
    loader = data.shuffle(seed=1).batch(8).load(workers=0)
    for _ in range(3):
        assert next(iter(loader))["__key__"] == keys(loader)[:8]
    assert loader.step == 15


def test_a_look_inside_an_epoch_of_one_step_skips_no_epoch(data):
    loader = data.shuffle(seed=1).batch(40).load(workers=0)
    for epoch in range(3):
        for _ in loader:
            next(iter(loader))
            assert loader.state_dict()["epoch"] == epoch
    next(held := iter(loader))
    assert keys(loader) != keys(loader) and loader.epoch == 6 and held


def test_a_second_whole_loop_over_shuffled_batches_raises_and_the_ways_out_work(data):
    batches = data.shuffle(seed=1).batch(8)
    next(iter(batches))
    kept = list(batches)
    assert keys(itertools.islice(batches, 3)) == keys(kept[:3])
    for again in batches, itertools.islice(batches, len(batches)):
        with pytest.raises(wdsload.UsageError, match=r"load\(\).*list\("):
            keys(again)
    loader = batches.load(workers=0)
    assert keys(loader) == keys(kept) != keys(loader)
    for other in data.batch(8), data.shuffle(seed=1):
        assert len(list(other)) == len(list(other)) == len(other)


@pytest.mark.parametrize("index, size", [(True, 40), (False, 8)])
def test_one_batch_and_a_stream_are_whole_loops_too(folder, index, size):
    batches = wdsload.open(folder, index=index).shuffle().batch(size)
    assert next(iter(batches))["__key__"] == next(iter(batches))["__key__"] == keys(batches)[:size]
    with pytest.raises(wdsload.UsageError, match="second whole loop"):
        list(batches)


def test_a_dataloader_without_workers_gives_a_stream_a_new_order(folder):
    loader = DataLoader(wdsload.open(folder, index=False).shuffle().batch(8), batch_size=None)
    first, second = keys(loader), keys(loader)
    assert first != second and sorted(first) == sorted(second) == datasets.keys(40)


def thinned(data, size=None):
    return wdsload.mix([data.select(range(30)), data.select(range(30, 40))], [1, 1], size=size)


@pytest.mark.parametrize(
    "make",
    [
        lambda mixed: DataLoader(mixed, batch_size=8),
        lambda mixed: DataLoader(mixed.batch(8), batch_size=None),
        lambda mixed: DataLoader(ConcatDataset([mixed]), batch_size=8),
    ],
)
def test_a_dataloader_passes_a_thinned_mix_once_and_the_way_out_gives_all(data, make):
    loader = make(thinned(data, 20))
    assert len(keys(loader)) == 20
    with pytest.raises(wdsload.UsageError, match="size=60 to mix"):
        list(loader)
    assert len({*keys(make(thinned(data, 60)))}) == 40


def test_a_dataloaders_workers_refuse_a_thinned_mix_at_once(data):
    with pytest.raises(wdsload.UsageError, match="size=60 to mix"):
        next(iter(DataLoader(thinned(data), batch_size=8, num_workers=1)))


def test_a_dataloader_refuses_to_repeat_shuffled_batches(folder):
    batches = wdsload.open(folder).shuffle().batch(8)
    loader = DataLoader(batches, batch_size=None)
    assert keys(loader) == keys(batches[at] for at in range(5))
    with pytest.raises(wdsload.UsageError, match="second whole loop"):
        list(loader)
    plain = DataLoader(wdsload.open(folder).batch(8), batch_size=None)
    assert keys(plain) == keys(plain)


def test_indexing_a_thinned_mix_is_refused_at_the_end_of_its_second_round(data):
    batches = thinned(data).batch(20)
    assert len(keys(batches[at] for at in (0, 1, 0, 0, 0))) == 100
    with pytest.raises(wdsload.UsageError, match="indexing always gets epoch 0"):
        batches[1]
    assert batches[0]


def test_a_script_may_end_while_it_holds_iterators(folder):
    script = f"""
import wdsload
data = wdsload.open({str(folder)!r}).decode(label="cls").repeat(50)
held = [iter(data), iter(wdsload.open({str(folder)!r}, index=False))]
held += [iter(data.batch(2).load(workers=count)) for count in (0, 2)]
held.append(iter(data.map(lambda sample: sample).batch(2).load(workers=1)))
held.append(held)
print(len([next(each) for each in held[:-1]]))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "5\n", "")
