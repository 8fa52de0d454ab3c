"""The default order above 256 MiB: how well it mixes, and how it reads."""

from unittest import mock

import numpy as np
import pytest

import wdsload
from tests.support import datasets
from tests.support.promises import check_promises
from wdsload.plan.schedule import Bucket, Schedule
from wdsload.plan.shared_lanes import SharedLanes

MIB = 2**20


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """8 MiB each, of 200 samples. Listed over and over, they pass 256 MiB."""

    def write(label):
        samples = (
            {
                "__key__": f"k{n}",
                "bin": bytes(38_000),
                "cls": label(n),
                "json": {"n": 1 + n * 7 % 9},
            }
            for n in range(200)
        )
        return datasets.write(tmp_path_factory.mktemp("shards"), samples) / "train-000000.tar"

    return {
        "sorted": write(lambda n: n // 100),
        "short classes": write(lambda n: n // 10),
        "skewed": write(lambda n: int(n % 97 == 0)),
    }


def large(shard, copies=40, **options):
    return wdsload.open([str(shard)] * copies, **options)


def test_the_promises_hold(shards):
    data = large(shards["sorted"]).shuffle().decode(label="cls").batch
    with data(4).load() as loader:
        assert "order=permuted" in loader.state_dict()["fingerprint"]
        assert "each permuted" in loader.explain()
    steps = check_promises(lambda size: data(global_size=size * 150), None)
    assert len({row["__key__"] for step in steps for row in step}) == 200


def test_an_epoch_of_sorted_classes_ends_on_most_of_them():
    def classes(**order):
        schedule = Schedule([Bucket(100_000)], [128], seed=0, run=455, **order)
        return len(set(schedule.steps(770, 780, 0, 1).entries // 100))

    assert classes(is_permuted=True) > 550 > 200 > classes()


@pytest.mark.parametrize(("kind", "size"), [("sorted", 32), ("short classes", 1), ("skewed", 1)])
def test_few_short_or_skewed_classes_keep_the_run(shards, kind, size):
    loader = large(shards[kind]).shuffle().decode(label="cls").batch(size).load(workers=0)
    assert next(iter(loader)) and loader.state_dict()["run"] > 45


@pytest.fixture(scope="module")
def url(shards, s3):
    return f"{s3.upload(shards['short classes'].parent)}/train-000000.tar"


@pytest.fixture
def remote(url, proxy):
    return large(url, storage_options=proxy.options | {"stall_timeout": 60}).decode(stored="bin")


KINDS = {
    "epochs": lambda data: data.shuffle(),
    "packs": lambda data: data.shuffle().pack_sequences("json.n", 24),
    "blend": lambda data: wdsload.blend({"a": data, "b": data}, {"a": 0.87, "b": 0.13}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_reads_stay_long_on_a_rank_among_eight(remote, proxy, kind):
    with KINDS[kind](remote).batch(1).load(workers=1, rank=1, world_size=8) as loader:
        proxy.log.clear()
        batches = loader.steps(1000) if kind == "blend" else loader
        rows = sum(len(np.hstack(each.get("__keys__", each["__key__"]))) for each in batches)
    sizes = [request.bytes for request in proxy.log if request.path.endswith(".tar")]
    assert sum(sizes) < 1.15 * 41_000 * rows
    assert np.mean(sizes) > MIB / (4 if kind == "packs" else 2)


def test_a_look_ahead_too_small_for_the_order_says_what_would_do(remote, caplog):
    batches = remote.shuffle().batch(4)
    next(iter(batches.load(workers=0, lookahead="4MiB")))
    enough = caplog.text.partition("lookahead='")[2].partition("'")[0]
    caplog.clear()
    next(iter(batches.load(workers=0, lookahead=enough)))
    assert not caplog.text


def in_buckets(data, **size):
    return data.shuffle().bucket("json.n", **size)


def test_the_promises_hold_for_buckets_that_share_their_runs(shards):
    data = large(shards["skewed"]).decode(label="cls")
    with in_buckets(data, size=4).load() as loader:
        assert "order=shared" in loader.state_dict()["fingerprint"]
        assert "shared by the buckets" in loader.explain()
    check_promises(lambda size: in_buckets(data, global_size=size * 50), None)


def test_a_state_keeps_the_order_in_which_each_bucket_has_its_own_runs(shards):
    loader = in_buckets(large(shards["skewed"]).decode(label="cls"), size=8).load(workers=0)
    state, shared = loader.state_dict(), loader.batch_at(0)["__key__"]
    state["fingerprint"] = state["fingerprint"].replace("shared", "permuted")
    loader.load_state_dict(state)
    assert next(loader.steps(1))["__key__"] == loader.batch_at(0)["__key__"] != shared
    assert "order=permuted" in loader.state_dict()["fingerprint"]


def test_batch_at_plans_a_later_epoch_once(shards):
    loader = in_buckets(large(shards["skewed"]).decode(label="cls"), size=8).load(workers=0)
    loader.batch_at(len(loader))
    with mock.patch.object(SharedLanes, "_deal", side_effect=AssertionError):
        assert loader.batch_at(len(loader) + 1)["__key__"]
