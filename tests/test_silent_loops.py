"""Loops as people write them keep their position, or say what happens."""

import itertools
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import wdsload
from tests.support import datasets
from tests.support.shards import write_tar


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 40, 15)


@pytest.fixture
def data(folder):
    return wdsload.open(folder).decode(label="cls")


def keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("peek_at", [{0}, {2}, {4}, {0, 1, 2, 3, 4}])
def test_a_look_inside_the_loop_changes_neither_order_nor_state(data, warned, peek_at, sets_epoch):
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
    assert not warned()
    assert run(peek_at) == expected
    assert (expected[1]["epoch"], expected[1]["history"]) == (2, [[[8], 5]])
    assert len(warned()) == (peek_at != {4})


def test_two_live_passes_take_turns_at_the_position(data, warned):
    loader = data.shuffle(seed=1).batch(8).load(workers=0)
    first, second = iter(loader), iter(loader)
    steps = []
    for each in first, first, second, first, second:
        next(each)
        steps.append(loader.state_dict()["history"][0][1])
    assert steps == [1, 2, 1, 3, 2]
    (message,) = warned()
    assert "another is under way" in message and "pipeline[0]" in message


def test_leaving_each_pass_early_warns_once_and_both_ways_out_work(data, warned):
    def three_times(before):
        loader, seen = data.shuffle(seed=1).batch(4).load(workers=0), []
        for turn in range(3):
            before(loader, turn)
            seen.append(keys(itertools.islice(loader, 2)))
        return seen

    same = three_times(lambda loader, turn: None)
    (message,) = warned()
    assert same[0] == same[1] == same[2] and "set_epoch" in message
    assert len({*map(tuple, three_times(lambda loader, turn: loader.set_epoch(turn)))}) == 3
    onward = three_times(lambda loader, turn: loader.load_state_dict(loader.state_dict()))
    assert len({*itertools.chain(*onward)}) == 24 and not warned()


def test_one_look_before_the_loop_is_harmless_but_a_look_at_every_step_warns(data, warned):
    loader = data.shuffle(seed=1).batch(8).load(workers=0)
    next(iter(loader))
    assert len(keys(loader)) == 40 and not warned()
    loader = data.shuffle(seed=1).batch(8).load(workers=0)
    assert len({tuple(next(iter(loader))["__key__"]) for _ in range(4)}) == 1
    assert len(warned()) == 1


def test_a_thinned_mix_in_a_dataloader_warns_and_the_way_out_gives_every_sample(data, warned):
    mixed = wdsload.mix([data.select(range(30)), data.select(range(30, 40))], [0.5, 0.5])
    assert len({*keys(DataLoader(mixed, batch_size=8))}) == 30
    (message,) = warned()
    assert "will never come" in message
    loader = mixed.batch(8).load(workers=0)
    assert len({*keys(loader), *keys(loader)}) == 40
    list(DataLoader(data, batch_size=8))
    assert not warned()


def test_a_map_that_returns_a_new_dict_keeps_bucket_and_marks(data):
    def by_parity(pipeline):
        return pipeline.bucket(lambda metadata: int(metadata.key[1:]) % 2, 4)

    marked = data.map(lambda sample: sample | {"__valid__": sample["label"] != 3})
    renewed = marked.map(lambda sample: {"n": sample["label"]})
    for batched in by_parity(renewed), by_parity(renewed).map(lambda batch: {"n": batch["n"]}):
        for batch in batched:
            assert {batch["__bucket__"]} == {*(batch["n"] % 2).tolist()}
            assert torch.equal(batch["__valid__"], batch["n"] != 3)
    collated = renewed.batch(8, collate=lambda samples: {"n": len(samples)})[0]
    assert collated["__valid__"].tolist() == [n != 3 for n in range(8)]
    assert renewed.to_tuple("n", "__valid__").batch(8)[0][1].sum() == 7


def test_a_sample_without_a_field_is_shown_its_fields_and_told_of_dots(tmp_path):
    write_tar(tmp_path / "a.tar", [("one", {"txt": b"a"}), ("take 2.0 final", {"txt": b"b"})])
    for index in True, False:
        data = wdsload.open(tmp_path / "a.tar", index=index)
        with pytest.raises(wdsload.DataError, match=r"only \['0 final.txt'\].*first dot"):
            list(data.decode(text="txt"))
        assert [sample["text"] for sample in data.decode(text="txt;0 final.txt")] == ["a", "b"]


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
