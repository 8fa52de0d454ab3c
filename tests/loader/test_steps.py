"""Counting in steps: `step`, `steps` and `batch_at`."""

import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

import wdsload
from tests.support import datasets
from tests.support.promises import loaders, valid_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return datasets.write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def data(folder):
    return datasets.open_pictures(folder).shuffle(3).transform("image", datasets.train_chain(8))


def rows(batches):
    return [valid_rows(batch) for batch in batches]


def epochs(pipeline, count):
    loader = pipeline.load(workers=0)
    return [step for _ in range(count) for step in rows(loader)]


def resumed(pipeline, loader):
    return loaders(pipeline, 1, 0, loader.state_dict())[0]


KINDS = {
    "batches": lambda data: data.batch(6),
    "dropped": lambda data: data.batch(6, drop_last=True),
    "buckets": lambda data: data.bucket(lambda m: m.width, 3),
    "thinned mix": lambda data: wdsload.mix([data, data], [1, 3], size=14).batch(4),
}


@pytest.mark.parametrize("kind", KINDS)
def test_steps_are_the_epochs_joined_and_batch_at_is_any_of_them(data, kind):
    batches = KINDS[kind](data)
    expected = epochs(batches, 3)[:-1]
    loader = batches.load(workers=2)
    assert rows(map(loader.batch_at, range(len(expected)))) == expected
    assert (loader.step, loader.stats()["batches"]) == (0, 0)
    assert rows(loader.steps(len(expected))) == expected
    assert (loader.step, loader.epoch) == (len(expected), 2)
    assert rows(map(resumed(batches, loader).batch_at, range(len(expected)))) == expected
    assert not list(loader.steps(len(expected)))


def test_steps_go_on_after_a_break_and_after_the_other_kind_of_loop(data):
    expected, loader = epochs(data.batch(6), 4), data.batch(6).load(workers=1)
    taken = rows(loader) + rows(itertools.islice(loader, 2))
    assert loader.step == 6
    for count in 1, 1, 3, 9:
        taken += rows(itertools.islice(loader.steps(14), count))
    assert taken == expected[:14]


def test_steps_resume_at_another_world_size(data):
    batches, taken, state = data.batch(global_size=6), [], None
    for world, total in (2, 5), (3, 8), (1, 11):
        ranks = loaders(batches, world, 1, state)
        for step in zip(*(rows(loader.steps(total)) for loader in ranks), strict=True):
            taken.append([row for own in step for row in own])
        state = ranks[-1].state_dict()
    assert taken == epochs(batches, 3)[:11]


def test_batch_at_reaches_back_to_the_last_change_of_size(data):
    first = data.batch(6).load(workers=0)
    list(first.steps(6))
    second = resumed(data.batch(4), first)
    taken = rows(second.steps(20))
    third = resumed(data.batch(4), second)
    assert rows(map(third.batch_at, range(6, 20))) == taken
    with pytest.raises(wdsload.UsageError, match="Step 5 came before step 6"):
        third.batch_at(5)


def test_set_epoch_inside_steps_is_obeyed(data):
    expected, loader, taken = epochs(data.batch(6), 4), data.batch(6).load(workers=0), []
    for batch in loader.steps(5):
        taken.append(valid_rows(batch))
        if loader.step == 2:
            loader.set_epoch(3)
    assert taken == expected[:2] + expected[12:15]
    assert valid_rows(loader.batch_at(2)) == expected[12]


def test_the_next_epoch_is_fetched_before_this_one_ends(s3, tmp_path):
    url = s3.upload(datasets.write_numbers(tmp_path, 40))
    data = wdsload.open(url, storage_options=s3.options).shuffle(run=4).batch(4)
    with data.load(workers=1) as one, data.load(workers=1) as loader:
        list(one)
        an_epoch, before = one.stats()["bytes"], loader.stats()["bytes"]
        running = loader.steps(30)
        next(running)
        give_up = time.monotonic() + 30
        while loader.stats()["bytes"] - before <= an_epoch and time.monotonic() < give_up:
            time.sleep(0.01)
        assert loader.stats()["bytes"] - before > an_epoch
        keys = [key for batch in running for key in batch["__key__"]]
    assert sorted(keys[-40:]) == datasets.keys(40)


def test_skipped_samples_do_not_add_up_over_epochs(tmp_path):
    folder = datasets.write_numbers(tmp_path, 20)
    datasets.flip_a_bit(folder, "s0003", "cls")
    batches = wdsload.open(folder, on_error="skip").decode(n="cls").shuffle().batch(5)
    by_epochs = batches.load(workers=0)
    expected = [batch["__key__"] for _ in range(12) for batch in by_epochs]
    assert [batch["__key__"] for batch in batches.load(workers=1).steps(48)] == expected


@pytest.mark.parametrize("counted", [True, False])
def test_streams_count_steps_too(folder, tmp_path, counted):
    for shard in folder.glob("*.tar"):
        (tmp_path / shard.name).write_bytes(shard.read_bytes())
    batches = wdsload.open(folder if counted else tmp_path, index=False).shuffle().batch(6)
    loader = batches.load(workers=0)
    assert rows(loader.steps(4)) + rows(loader.steps(10)) == epochs(batches, 3)[:10]
    with pytest.raises(wdsload.UsageError, match="needs an index"):
        loader.batch_at(1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_of_both_versions_load(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures" / "v1-runs"
    old = json.loads((fixtures / "runs.json").read_text())["runs"]["state"]
    batches = wdsload.open(fixtures / "rulers").shuffle().batch(4)
    first, second = batches.load(workers=0), batches.load(workers=0)
    dcp.save({"loader": old}, checkpoint_id=tmp_path / "old")
    dcp.load({"loader": first}, checkpoint_id=tmp_path / "old")
    assert first.step == old["epoch"] * len(first) + sum(steps for _, steps in old["history"]) > 0
    list(first.steps(40))
    dcp.save({"loader": first}, checkpoint_id=tmp_path / "new")
    dcp.load({"loader": second}, checkpoint_id=tmp_path / "new")
    assert (second.step, second.state_dict()) == (40, first.state_dict())


@pytest.mark.parametrize("history", [[[[6], 10**30]], [[[6], 5]], [[[6], 3], [[2], 4]]])
def test_a_state_with_more_steps_than_its_epoch_is_refused(data, history):
    loader = data.batch(6).load()
    with pytest.raises(wdsload.StateError, match="damaged"):
        loader.load_state_dict(loader.state_dict() | {"history": history})


def test_a_state_at_a_step_that_no_run_reaches_is_refused(data):
    loader = data.batch(6).load()
    state = loader.state_dict()
    with pytest.raises(wdsload.StateError, match="damaged"):
        loader.load_state_dict(state | {"fingerprint": f"{state['fingerprint']} step={10**30}"})


def test_a_history_of_1100_sizes_goes_on(folder):
    loader = wdsload.open(folder).repeat(100).shuffle().batch(50).load(workers=0)
    history = [[[1 + at % 2], 1] for at in range(1100)]
    loader.load_state_dict(loader.state_dict() | {"history": history})
    assert sum(len(batch["__key__"]) for batch in loader) == 2300 - 1650


@pytest.mark.parametrize("workers", [0, 2])
def test_a_changed_transform_holds_from_the_next_epoch(folder, workers):
    def run(loop):
        chain, shift, taken = datasets.train_chain(8), np.zeros(1), []
        data = datasets.open_pictures(folder).shuffle(3).transform("image", chain)
        loader = data.transform("label", lambda n: n + shift).batch(12).load(workers=workers)
        for batch in loop(loader):
            taken.append(valid_rows(batch))
            if loader.step == 2:
                chain.transforms[0].size = 12, 12
            if loader.step == 6:
                shift += 1
        return taken, loader.state_dict(), loader.stats()["batches"]

    by_epochs = run(lambda loader: itertools.chain(*[loader] * 4))
    assert run(lambda loader: loader.steps(8)) == by_epochs
    assert [step[0]["image"][0][-1] for step in by_epochs[0]] == [8] * 2 + [12] * 6


@pytest.mark.parametrize(
    "table, workers_in_all",
    [([0], 1), ([*range(5000)], 1), (np.zeros(2**18), 1), ([[n] for n in range(5000)], 3)],
)
def test_workers_stay_unless_the_code_holds_too_much_to_compare(folder, table, workers_in_all):
    tagged = wdsload.open(folder).map(lambda _: {"pid": os.getpid(), "n": table[-1]})
    with tagged.batch(23).load(workers=1, start_method="fork") as loader:
        assert len({batch["pid"][0].item() for batch in loader.steps(3)}) == workers_in_all


@pytest.mark.parametrize("make", [list, np.array, dict.fromkeys])
def test_a_change_deep_in_a_large_table_holds_from_the_next_epoch(folder, make):
    table, seen = make(range(2**18)), []
    table[200_000] = 0
    with (
        wdsload.open(folder)
        .map(lambda _: {"n": table[200_000]})
        .batch(23)
        .load(workers=1) as loader
    ):
        for batch in loader.steps(3):
            seen.append(batch["n"][0].item())
            table[200_000] += 1
    assert seen == [0, 1, 2]


def test_a_global_with_the_name_of_an_attribute_does_not_restart_the_workers(folder):
    script = {"os": os, "step": 0}
    exec("def tag(sample): return {'pid': os.getpid(), 'n': range(3).step}", script)
    with wdsload.open(folder).map(script["tag"]).batch(23).load(workers=1) as loader:
        pids = set()
        for script["step"], batch in enumerate(loader.steps(3), 1):
            pids.add(batch["pid"][0].item())
    assert len(pids) == 1
