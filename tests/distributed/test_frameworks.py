import re

import pytest

from tests.support.counting import COUNT, joined, numbers, steps_alone, write_numbers
from tests.support.ranks import ROOT, results, run_job

STEPS = 6  # of an epoch, at a global batch size of 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    write_numbers(folder / "numbers")
    run_job("frameworks", folder)
    return folder


@pytest.fixture(scope="module")
def two_epochs(folder):
    return steps_alone(numbers(folder / "numbers").shuffle().batch(8), 2)


def run_of(folder, name, job="under_lightning"):
    """Rank 0's record, with both ranks' batches."""
    ranks = [found[name] for found in results(folder, job)]
    assert len(ranks) == 2
    batches = {
        key: joined([each[key] for each in ranks]) for key in ranks[0].keys() & {"train", "val"}
    }
    return ranks[0] | batches


def test_lightning_resumes_a_blend_at_its_next_batch(folder):
    whole, resumed = run_of(folder, "blend"), run_of(folder, "blend/batch-4")
    assert len(whole["train"]) == 8
    assert (resumed["train"], resumed["weight"]) == (whole["train"][4:], whole["weight"])


def flat(steps):
    return [number for step in steps for number in step]


@pytest.mark.parametrize(("name", "validations"), [("plain", 0), ("validated", 2), ("often", 4)])
def test_lightning_shards_once_and_shows_the_right_length(folder, two_epochs, name, validations):
    run = run_of(folder, name)
    assert run["train"] == two_epochs
    assert set(run["bars"]) == {STEPS}
    assert flat(run["val"]) == list(range(COUNT)) * validations


@pytest.mark.parametrize(
    ("name", "done"),
    [
        *(
            (f"{setup}/{kind}-{step}", step)
            for setup in ("plain", "validated", "often")
            for kind, step in [("batch", 2), ("batch", 6), ("batch", 8), ("epoch", 6)]
        ),
        ("validated/val-6", 6),
        ("often/val-3", 3),
        ("often/val-6", 6),
        ("estimates", 2),
        ("by_steps", 6),
        ("by_steps/validated", 6),
        ("bare_loaders", 2),
        *((f"stopped-{step}{how}", step) for step in (4, 6, 8) for how in ("", "/by_steps")),
    ],
)
def test_lightning_resumes_at_the_next_batch(folder, two_epochs, name, done):
    run, whole = run_of(folder, name), run_of(folder, "plain")
    assert run["train"] == two_epochs[done:]
    assert run["epochs"] == whole["epochs"][done:]
    assert run["weight"] == whole["weight"]


@pytest.mark.parametrize(
    ("name", "validations"),
    [
        ("validated/batch-2", 2),
        ("validated/val-6", 1),
        ("often/val-3", 3),
        ("by_steps/validated", 1),
    ],
)
def test_lightning_still_validates_after_a_resume(folder, name, validations):
    assert flat(run_of(folder, name)["val"]) == list(range(COUNT)) * validations


@pytest.mark.parametrize(("kind", "done"), [("batch", 2), ("batch", 4), ("epoch", 4), ("batch", 6)])
def test_lightning_resumes_epochs_that_it_limits(folder, two_epochs, kind, done):
    limited = two_epochs[:4] + two_epochs[STEPS : STEPS + 4]
    assert run_of(folder, "limited")["train"] == limited
    assert run_of(folder, f"limited/{kind}-{done}")["train"] == limited[done:]


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("done", [2, 6])
def test_lightning_loses_nothing_at_another_batch_size(folder, two_epochs, size, done):
    run = run_of(folder, f"size-{size}/batch-{done}")
    epochs = [flat(two_epochs[:done]), []]
    for epoch, step in zip(run["epochs"], run["train"], strict=True):
        epochs[epoch] += step
    assert [sorted(seen) for seen in epochs] == [list(range(COUNT))] * 2
    assert flat(run["val"]) == list(range(COUNT)) * (2 if done < STEPS else 1)


def test_lightning_predicts_each_sample_once(folder):
    ranks = [found["predicted"] for found in results(folder, "under_lightning")]
    assert flat(joined(ranks)) == list(range(COUNT))


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize(
    ("name", "count"), [("first 1", 1), ("first 9", 9), ("first 11", 11), ("buckets", 11)]
)
def test_lightning_evaluates_each_sample_once_though_a_rank_has_none(folder, stage, name, count):
    ranks = [found[f"{name}/{stage}"] for found in results(folder, "evaluating")]
    expected = [*range(1, count + 1)]
    passes = 2 if stage == "fit" else 1
    assert sorted(flat(rank["seen"] for rank in ranks)) == sorted(expected * passes)
    mean = sum(expected) / count
    exact = {"total": sum(expected), "mean": mean, "both_epoch": mean, "least": 1}
    for rank in ranks if stage != "predict" else ():
        assert {key: rank["logged"][key] for key in exact} == pytest.approx(exact)
        assert 1 <= rank["logged"]["own"] <= count


def test_a_step_that_would_wait_for_an_idle_rank_is_refused_with_a_way_out(folder):
    ranks = results(folder, "evaluating")
    assert "calls all_gather" in ranks[0]["refusal"] and "valid_only=False" in ranks[0]["refusal"]
    assert [found["padded"] for found in ranks] == [5, 5]


def test_the_data_module_names_a_wrong_argument(folder):
    messages = results(folder, "misused")[0]
    assert "train is not batched" in messages[0]
    assert "already batched" in messages[1]
    assert "this is a Loader" in messages[2]
    assert "no test pipeline" in messages[3]
    assert "needs the length of train" in messages[4]
    bounds = re.search(r'"(lightning>=.*)"]', (ROOT / "pyproject.toml").read_text())[1]
    assert all(f"pip install '{bounds}'" in messages[at] for at in (5, 6))


def test_accelerate_shards_once_and_resumes(folder, two_epochs):
    whole, before, after = (
        run_of(folder, name, "under_accelerate") for name in ("whole", "before", "after")
    )
    assert whole["length"] == STEPS
    assert len(before["train"]) == 4
    assert whole["train"] == before["train"] + after["train"] == two_epochs
    assert after["weight"] == whole["weight"]


@pytest.mark.parametrize("name", ["even", "uneven", "dropped", "accumulated"])
def test_a_prepared_scheduler_gives_a_dataloaders_rates_at_every_step(folder, name):
    for found in results(folder, "scheduled"):
        ours, plain = found[name]
        assert ours == plain
        assert ours[0] == 1 and 0.4 < ours[len(ours) // 2] < 0.7
