"""`expand`: what its variants cost, and the order in which large samples give them."""

import enum
import itertools
import pickle
import tracemalloc
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import wdsload
from tests.support import datasets, traffic
from tests.support.promises import check_promises, loaders
from wdsload.read import RankShare, remote

KIB, MIB = 2**10, 2**20
# States of release 6625870, and its next batches.
RELEASED = {
    "epochs": (
        {
            "version": 2,
            "fingerprint": "5544288368c747cb order=permuted step=2 since=[0,0,[],[2]]",
            "seed": 5,
            "run": 4,
            "epoch": 0,
            "history": [[[2], 2]],
            "finished": False,
        },
        [([184, 130], [2, 17]), ([184, 130], [1, 16]), ([251, 455], [24, 7])],
    ),
    "blend": (
        {
            "version": 2,
            "fingerprint": "ea23620a42775ac5 order=blend step=2 since=0 batches=rows",
            "seed": 0,
            "run": 4,
            "epoch": 0,
            "history": [
                [
                    "a",
                    "1",
                    4,
                    True,
                    ["5544288368c747cb", "a3448deff8a80829", [18], [16200]],
                    0,
                    [[16200, 2, []]],
                ]
            ],
            "finished": False,
        },
        [([51, 75], [14, 0]), ([51, 74], [13, 29]), ([150, 109], [0, 14])],
    ),
}


class Clip(NamedTuple):
    start: float
    name: str


class Side(enum.Enum):
    LEFT = 1


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return wdsload.open(datasets.write_numbers(tmp_path_factory.mktemp("few"), 40))


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """Past the 256 MiB up to which a dataset is fetched whole."""
    return traffic.MadeUpDataset(tmp_path_factory.mktemp("episodes"), 512 * KIB, 18, 15 * MIB)


def marks(sample):
    return {"window": sample["__variant__"], "episode": sample["index"]}


def windows_of(episodes, count, chosen=slice(None)):
    data = episodes.open().select(chosen).attach("index")
    return data.expand(count if callable(count) else lambda _: range(count)).map(
        marks, threads=True
    )


@pytest.mark.parametrize(
    "variants",
    [
        [0, -128, 127, 128],
        [2**63 - 1, -(2**63) + 1],
        [2**70, 1],
        [0.0, -0.0, 0.0, 0.0, -0.0],
        [0.1, float("inf")],
        [1, 1.0, True, None, "1", b"1", Side.LEFT, (1,), (1.0,), ()],
        [(0, (1.5, "a")), (2, (2.5, None))],
        [Clip(0.5, "a"), Clip(1.5, "a")],
        list(np.arange(3, dtype=np.float32)),
        list(np.arange(3)),
    ],
)
def test_a_variant_comes_back_as_it_was_given(few, variants):
    data = pickle.loads(pickle.dumps(few.select([0, 1]).expand(lambda _: iter(variants))))
    assert repr([sample["__variant__"] for sample in data]) == repr(2 * variants)


def test_long_lists_and_empty_ones_keep_their_samples(few):
    data = few.select(range(4)).expand(lambda sample: range(sample.cls % 2 * 2**14 + sample.cls))
    found = [(data[n]["__key__"], data[n]["__variant__"]) for n in (2**14, 2**14 + 1, -1)]
    assert found == [("s0001", 2**14), ("s0002", 0), ("s0003", 2**14 + 2)]


@pytest.mark.parametrize("variant", [int, lambda n: n / 30, lambda n: (n, n + 16)])
def test_an_entry_takes_a_few_bytes(few, variant):
    variants = [*map(variant, range(1000))]
    few.expand(lambda _: [])  # what it imports is not to be counted
    tracemalloc.start()
    try:
        data = few.expand(lambda _: variants)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 9 * len(data)


@pytest.mark.parametrize(("size", "world", "windows"), [(8, 1, 4), (256, 4, 3)])
def test_a_sample_is_fetched_once_and_its_windows_are_mixed(episodes, size, world, windows):
    ranks = loaders(windows_of(episodes, windows).shuffle().batch(global_size=size), world)
    steps = [
        {
            pair
            for b in step
            for pair in zip(b["episode"].tolist(), b["window"].tolist(), strict=True)
        }
        for step in zip(*ranks, strict=True)
    ]
    assert len(set().union(*steps)) == episodes.count * windows
    assert ranks[0].stats()["bytes"] < 1.1 * episodes.count * episodes.stride
    pairs = itertools.pairwise(steps)
    near = sum((n, at + 1) in a | b for a, b in pairs for n, at in a | b)
    assert near < 0.15 * 2 * episodes.count * windows


def test_a_blend_fetches_a_sample_little_more_than_once_a_round(episodes):
    loader = wdsload.blend({"a": windows_of(episodes, 4)}, {"a": 1}).batch(8).load(workers=0)
    assert sum(1 for _ in loader.steps(episodes.count * 4 // 8))
    assert loader.stats()["bytes"] < 1.5 * episodes.count * episodes.stride


def test_a_small_look_ahead_is_kept_to_and_says_what_would_do(episodes, monkeypatch, caplog):
    held, fetch = [], remote.RemoteReader._fetch

    def noting(reader, *arguments):
        held.append(reader._held)
        fetch(reader, *arguments)

    monkeypatch.setattr(remote.RemoteReader, "_fetch", noting)
    batches = windows_of(episodes, 4, slice(100)).shuffle().batch(4)
    assert len(list(batches.load(workers=0, lookahead="16MiB"))) == 100
    assert max(held) <= 18 * MIB and len(held) > 150
    enough = caplog.text.partition("lookahead='")[2].partition("'")[0]
    held.clear()
    assert len(list(batches.load(workers=0, lookahead=enough))) == 100 and len(held) <= 105


def test_the_default_look_ahead_grows_to_hold_the_windows(episodes, monkeypatch, caplog):
    monkeypatch.setattr("wdsload.pipeline.RankShare", partial(RankShare, lookahead=16 * MIB))

    def times_fetched():
        loader = windows_of(episodes, 4, slice(100)).shuffle().batch(4).load(workers=0)
        assert len(list(loader)) == 100
        return loader.stats()["bytes"] / (100 * episodes.stride)

    assert times_fetched() < 1.1 and not caplog.text
    monkeypatch.setattr("wdsload.job.memory.memory_share", lambda: 64 * MIB)
    assert times_fetched() > 1.5 and "lookahead=" in caplog.text


@pytest.mark.parametrize("has_buckets", [False, True])
def test_the_promises_hold(episodes, has_buckets):
    data = windows_of(episodes, lambda sample: range(sample.index % 7), slice(20)).shuffle(3)

    def batched(size):
        if has_buckets:
            return data.bucket(lambda sample: sample.variant > 4, global_size=size)
        return data.batch(global_size=size)

    assert "order=windows" in batched(6).load().state_dict()["fingerprint"]
    rows = [row for step in check_promises(batched) for row in step]
    assert set(Counter((row["episode"], row["window"]) for row in rows).values()) == {1}
    assert len(rows) == len(data) == 57


@pytest.mark.parametrize("kind", ["epochs", "blend"])
def test_a_state_of_the_release_goes_on_with_its_own_batches(episodes, kind):
    data = windows_of(episodes, 30)
    data = data.shuffle(5) if kind == "epochs" else wdsload.blend({"a": data}, {"a": 1})
    state, expected = RELEASED[kind]
    (loader,) = loaders(data.batch(2), 1, state=state)
    batches = loader.steps(loader.step + 3)
    assert [(b["episode"].tolist(), b["window"].tolist()) for b in batches] == expected
