"""`shuffle(sticky=True)`: each row keeps its share, and only the order within it changes."""

import numpy as np
import pytest

import wdsload
from tests.support import datasets
from tests.support.promises import check_promises, keys_of, loaders, run_job
from wdsload.plan import order, runs, shares
from wdsload.plan.order import ShuffledRuns
from wdsload.plan.schedule import Bucket, Schedule
from wdsload.plan.selection import digest

COUNT = 131


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    samples = (
        {"__key__": key, "cls": number % 3, "json": {"tokens": 1 + number * 5 % 9}}
        for number, key in enumerate(datasets.keys(COUNT))
    )
    return datasets.write(tmp_path_factory.mktemp("sticky"), samples, max_count=50)


@pytest.fixture
def data(folder):
    return wdsload.open(folder).decode(label="cls")


def epochs_of(loader, count=3):
    """Each epoch's valid keys."""
    return [
        [
            key
            for b in loader
            for key, valid in zip(b["__key__"], b["__valid__"], strict=True)
            if valid
        ]
        for _ in range(count)
    ]


KINDS = {
    "all": lambda data, size: data.batch(global_size=size),
    "selected": lambda data, size: data.select(range(100, 0, -3)).batch(global_size=size),
    "mixed": lambda data, size: wdsload.mix([data.select([0] * 9), data]).batch(global_size=size),
    "buckets": lambda data, size: data.bucket("cls", global_size=size),
    "packs": lambda data, size: data.pack_sequences("json.tokens", 14).batch(global_size=size),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("run", [None, 4])
def test_the_promises_hold_and_each_rank_keeps_its_share(data, kind, run):
    def batched(size):
        return KINDS[kind](data.shuffle(3, run=run, sticky=True), size)

    if run is None:
        check_promises(batched)
    kept = []
    for size in 3, 12:
        first, *later = epochs_of(batched(size).load(workers=0, rank=1, world_size=3))
        assert all(sorted(epoch) == sorted(first) for epoch in later) and later != [first, first]
        kept.append(sorted(first))
    assert kept[0] == kept[1]


def test_a_rank_keeps_its_share_when_the_batch_size_changes_within_an_epoch(data):
    batched = data.shuffle(sticky=True).batch
    (share,) = epochs_of(loaders(batched(5), 2)[1], 1)
    before = loaders(batched(5), 2)[1]
    seen = [key for batch in before.steps(4) for key in batch["__key__"]]
    rest, following = epochs_of(loaders(batched(3), 2, state=before.state_dict())[1], 2)
    assert sorted(seen + rest) == sorted(share) == sorted(following)


def test_the_copies_of_a_sample_are_one_ranks(data):
    loader = data.repeat(4).shuffle(sticky=True).batch(2).load(workers=0, rank=2, world_size=4)
    (keys,) = epochs_of(loader, 1)
    assert len(set(keys)) <= COUNT / 4 + 4


def test_drop_last_drops_other_samples_in_each_epoch(data):
    loader = data.shuffle(sticky=True).batch(12, drop_last=True).load(workers=0)
    assert len(set().union(*epochs_of(loader, 4))) == COUNT


@pytest.mark.parametrize("was_sticky", [False, True])
def test_the_order_of_a_state_wins(data, was_sticky, caplog):
    saving, other = (data.shuffle(sticky=each).batch(8) for each in (was_sticky, not was_sticky))
    (loader,) = loaders(saving, 1)
    state = run_job([loader], 3)[1]
    assert state.keys() == loaders(other, 1)[0].state_dict().keys()
    (expected,), (resumed,) = loaders(saving, 1, state=state), loaders(other, 1, state=state)
    assert epochs_of(resumed, 2) == epochs_of(expected, 2)
    assert ("own share" in resumed.explain()) == was_sticky
    assert caplog.text.count("leave the state out and call set_epoch") == (not was_sticky)


def test_a_run_becomes_sticky_by_set_epoch(data, caplog):
    loader = loaders(data.shuffle(sticky=True).batch(8), 2)[1]
    loader.set_epoch(3)
    first, second = epochs_of(loader, 2)
    assert sorted(first) == sorted(second) and loader.epoch == 5 and not caplog.text


@pytest.mark.parametrize("sticky", [False, True])
def test_substitutes_are_the_same_in_every_sticky_epoch(data, sticky):
    batches = data.shuffle(sticky=sticky).batch(8)
    with batches.load(workers=0, exclude=datasets.keys(COUNT)[::10]) as loader:
        first, second = (
            sorted(key for batch in loader.steps(total) for key in batch["__key__"])
            for total in (len(loader), 2 * len(loader))
        )
    assert (first == second) == sticky


@pytest.fixture(scope="module")
def by_class(tmp_path_factory):
    samples = ({"__key__": f"k{number}", "cls": number // 100} for number in range(5000))
    return datasets.write(tmp_path_factory.mktemp("by-class"), samples, max_count=5000)


@pytest.mark.parametrize("is_large", [False, True])
def test_neighbouring_rows_of_sorted_data_have_different_classes(by_class, is_large, monkeypatch):
    if is_large:  # as if each sample had 32 KiB, and came in runs
        for module in order, runs, shares:
            monkeypatch.setattr(module, "FULL_SHUFFLE_BYTES", 0)
            monkeypatch.setattr(module, "RUN_BYTES", 2**16)
        monkeypatch.setattr(shares, "_GAP_BYTES", 2**11)
    batches = wdsload.open(by_class).shuffle(sticky=True).decode(y="cls").batch(256, drop_last=True)
    with batches.load(workers=0) as loader:
        assert (loader.state_dict()["run"] > 1) == is_large
        labels = np.stack([batch["y"] for _ in range(5) for batch in loader])
    partners = np.roll(labels, 1, 1)  # as MixUp pairs them
    assert (labels == partners).mean() < 0.04  # 0.02 by chance
    assert len(np.unique(labels * 50 + partners)) > 1800
    assert len(np.unique(labels[:, :32])) > 40


def test_a_mix_is_sticky_if_any_part_is(data):
    mixed = wdsload.mix([data.shuffle(1), data.shuffle(sticky=True)])
    assert "order=sticky-runs" in mixed.batch(4).load().state_dict()["fingerprint"]


def test_what_cannot_keep_a_share_is_refused(folder, data):
    sticky = data.shuffle(sticky=True)
    refused = [
        ("needs an index", lambda: wdsload.open(folder, index=False).shuffle(sticky=True)),
        ("True or False", lambda: data.shuffle(sticky="no")),
        ("cannot be sticky", lambda: wdsload.blend({"a": sticky}, {"a": 1})),
        ("cannot be sticky", lambda: wdsload.blend({"a": data}, {"a": 1}).shuffle(sticky=True)),
        ("other samples in each", lambda: sticky.balance("cls").batch(4).load()),
        ("other samples in each", lambda: wdsload.mix([sticky, data], [1, 4]).batch(4).load()),
        ("100,000,000 at most", lambda: sticky.repeat(10**9).batch(4).load()),
    ]
    for cause, call in refused:
        with pytest.raises(wdsload.UsageError, match=cause):
            call()
    way_out = wdsload.mix([data.repeat(3), data]).shuffle(sticky=True).batch(64)
    assert len(keys_of(run_job(loaders(way_out, 1))[0])) == 4 * COUNT


def lanes_of(count, size, run, is_permuted, epoch):
    """[full steps, rows]"""
    options = {"seed": 0, "run": run, "is_permuted": is_permuted, "epoch": epoch}
    schedule = Schedule([Bucket(count)], [size], fixed=[ShuffledRuns(count, run, 0)], **options)
    return schedule.steps(0, count // size, 0, 1).entries.reshape(-1, size)


@pytest.mark.parametrize(
    ("run", "is_permuted"), [(1, False), (19, False), (19, True), (5000, False), (5000, True)]
)
def test_a_row_keeps_its_entries_but_not_their_batch_mates(run, is_permuted):
    first, second = (lanes_of(51_200, 256, run, is_permuted, epoch) for epoch in (0, 1))
    assert (np.sort(first, 0) == np.sort(second, 0)).all()
    later_step = np.empty(first.size, int)
    later_step[second] = np.arange(len(second))[:, None]
    assert min(len(set(batch)) for batch in later_step[first].tolist()) > 100


def test_an_epoch_of_sorted_classes_ends_on_most_of_them():
    for size, steps, classes in (128, 10, 550), (32, 40, 250):
        assert len(set((lanes_of(100_000, size, 455, True, 1)[-steps:] // 100).flat)) > classes


def test_the_order_is_part_of_the_state_format(data):
    assert digest(lanes_of(100_003, 256, 19, True, 5)) == "ce7388cce231ab32"
    pipelines = (KINDS[kind](data.shuffle(sticky=True), 4) for kind in ("all", "buckets"))
    firsts = [" ".join(next(iter(each))["__key__"]) for each in pipelines]
    assert firsts == ["s0086 s0089 s0106 s0045", "s0088 s0013 s0049 s0052"]
