"""The default run is shortened where many batches would keep their classes or lack a part."""

import re
from unittest import mock

import numpy as np
import pytest

import wdsload
from tests.support import datasets
from tests.support.promises import check_promises

CLASSES, RUN = 16, 52  # the run that the size of these samples gives


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """40 MB, with classes a little longer than a run."""
    samples = (
        {"__key__": f"k{n}", "bin": bytes(38_500), "cls": n // 64} for n in range(64 * CLASSES)
    )
    return datasets.write(tmp_path_factory.mktemp("sorted"), samples) / "train-000000.tar"


@pytest.fixture
def by_class(shard):
    return wdsload.open([str(shard)] * 7).decode(label="cls")


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    samples = ({"__key__": f"k{n}", "bin": bytes(38_500), "cls": n % CLASSES} for n in range(200))
    folder = datasets.write(tmp_path_factory.mktemp("varied"), samples)
    return wdsload.open([str(folder / "train-000000.tar")] * 36).decode(label="cls")


@pytest.fixture
def light(tmp_path):
    return wdsload.open(datasets.write_numbers(tmp_path, 400, prefix="light")).decode(label="cls")


def run_of(batches, **options):
    return batches.load(workers=0, **options).state_dict()["run"]


def keys(loader, steps):
    return [batch["__key__"] for batch in loader.steps(steps)]


def unjudged(batches):
    """A loader whose states have the run that the size alone gives."""
    with mock.patch("wdsload.read.planning.limit_of_classes", return_value=None):
        return batches.load(workers=0)


def test_a_shorter_run_brings_more_classes(by_class):
    def classes(loader):
        labels = np.array([batch["label"].tolist() for batch in loader.steps(800)])
        return np.mean([len(np.unique(window)) for window in np.split(labels, 16)])

    batches = by_class.shuffle().batch(6)
    assert RUN / 4 <= run_of(batches) < RUN / 2
    assert classes(batches.load(workers=0)) > classes(unjudged(batches))


def test_the_run_follows_from_the_data_and_the_global_size(by_class, shard, s3):
    url = f"{s3.upload(shard.parent)}/{shard.name}"
    remote = wdsload.open([url] * 7, storage_options=s3.options)
    runs = {
        run_of(data.shuffle(seed).batch(global_size=8), rank=world - 1, world_size=world)
        for seed, data in enumerate([by_class, remote])
        for world in (1, 4)
    }
    assert len(runs) == 1 and runs.pop() < RUN


def test_batches_that_are_varied_anyway_keep_their_run(by_class, varied):
    one_class = by_class.where("cls = 3").repeat(2)
    assert run_of(by_class.shuffle().batch(64)) == run_of(varied.shuffle().batch(2)) == RUN
    assert run_of(wdsload.mix([varied, varied]).shuffle().batch(16)) == RUN
    assert keys(one_class.shuffle().batch(1).load(workers=0), 1)
    assert by_class.shuffle()[0] == next(iter(by_class.shuffle()))


def test_too_many_requests_are_refused_and_a_named_run_is_taken(by_class):
    with pytest.raises(
        wdsload.UsageError, match=r"stored by class.*times the requests.*repack"
    ) as e:
        next(iter(by_class.shuffle().batch(2).load(workers=0)))
    for run in int(re.search(r"run=(\d+)", str(e.value))[1]), RUN:
        loader = by_class.shuffle(run=run).batch(2).load(workers=0)
        assert keys(loader, 1) and loader.state_dict()["run"] == run


KINDS = {
    "epochs": lambda data: data.shuffle(),
    "blend": lambda data: wdsload.blend({"a": data}, {"a": 1}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 8])
def test_a_states_run_wins(by_class, kind, size):
    batches = KINDS[kind](by_class).batch(size)
    old, new = unjudged(batches), batches.load(workers=0)
    keys(old, 3)
    assert new.state_dict()["run"] < old.state_dict()["run"] == RUN
    new.load_state_dict(old.state_dict())
    assert keys(new, 40) == keys(old, 40)


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_loaders_own_state_is_no_way_out(by_class, kind):
    loader = KINDS[kind](by_class).batch(2).load(workers=0)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(wdsload.UsageError, match="stored by class"):
        keys(loader, 1)


def test_a_light_part_of_a_mix_is_not_absent_for_long(varied, light):
    batches = wdsload.mix([varied, light], [24, 1], size=20_000).shuffle().batch(24)
    assert run_of(batches) < RUN / 2
    has = (any(key.startswith("light") for key in b["__key__"]) for b in batches.load(workers=0))
    assert max(map(len, "".join(".x"[each] for each in has).split("x"))) <= 100


def test_an_epoch_of_under_100_steps_keeps_its_run(by_class, light):
    mixed = wdsload.mix([by_class, light], [24, 1], size=2000)
    assert run_of(mixed.shuffle().batch(24)) >= RUN


def test_buckets_make_an_epoch_long(varied, light):
    mixed = wdsload.mix([varied, light.select(slice(100))]).shuffle()
    assert run_of(mixed.batch(80)) >= RUN
    assert run_of(mixed.bucket(lambda sample: sample["index"] % 8, 10)) < RUN * 0.9


def test_a_thinned_mix_keeps_its_members_and_the_promises(by_class, light):
    mixed = wdsload.mix([by_class, light], [24, 1], size=2500)
    shortened, named = (mixed.shuffle(run=run).batch(24) for run in (None, RUN))
    assert run_of(shortened) < RUN / 2
    ours, theirs = (each.load(workers=0) for each in (shortened, named))
    for _ in range(2):
        assert sorted(k for b in ours for k in b["__key__"]) == sorted(
            k for b in theirs for k in b["__key__"]
        )
    check_promises(lambda size: mixed.shuffle().batch(global_size=size * 4), None)


def test_a_part_too_light_for_any_cheap_run_points_to_blend(varied, light):
    mixed = wdsload.mix([varied, light], [99, 1]).shuffle()
    with pytest.raises(wdsload.UsageError, match=r"Pipeline 1 of this mix.*run=8.*wdsload\.blend"):
        keys(mixed.batch(16).load(workers=0), 1)
    blend = wdsload.blend({"a": varied, "b": light}, {"a": 99, "b": 1}).batch(16)
    assert any("b" in batch["__source__"] for batch in blend.load(workers=0).steps(20))


def test_a_part_that_a_full_shuffle_would_leave_out_as_long_changes_nothing(varied, light):
    loader = wdsload.mix([varied, light.select([0, 5])]).shuffle().batch(16).load(workers=0)
    assert keys(loader, 1) and loader.state_dict()["run"] == RUN
