"""`together`: P x K batches, repeated augmentation and mosaics."""

import random
from collections import Counter
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from torch.utils.data import default_collate

import wdsload
from tests.support import datasets
from tests.support.promises import check_promises, keys_of, loaders, run_job
from wdsload import UsageError
from wdsload.transforms import concatenate

SIZES = [1, 2, 3, 4, 5, 6, 7, 7, 8, 10]  # of the classes
LABELS = random.Random(0).sample(range(len(SIZES)), sum(SIZES), counts=SIZES)
KEYS = datasets.keys(len(LABELS))
LABEL = dict(zip(KEYS, LABELS, strict=True))


def write(folder, labels, is_bad=lambda number: False):
    samples = (
        {"__key__": key, "cls": labels[n], "txt": b"\xff" if is_bad(n) else key}
        for n, key in enumerate(datasets.keys(len(labels)))
    )
    return datasets.write(folder, samples, max_count=20)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return wdsload.open(write(tmp_path_factory.mktemp("together"), LABELS)).decode()


def noisy(sample):
    return sample | {"noise": random.random()}


def mosaic(samples):
    return samples[0] | {"parts": tuple(each["txt"] for each in samples)}


def groups_of(batches, size, name="__key__"):
    rows = [row for batch in batches for row in np.asarray(batch[name]).tolist()]
    return [tuple(rows[at : at + size]) for at in range(0, len(rows), size)]


@pytest.mark.parametrize(
    ("by", "order"),
    [(None, "stored"), (None, 4), ("cls", "stored"), ("cls", None), ("index", 4), ("key", None)],
)
def test_the_promises_hold(data, by, order):
    copies = 3 if by in ("index", "key") else 1
    if order != "stored":
        data = data.shuffle(1, run=order)
    data = data.repeat(copies).together(3, by=by)
    check_promises(lambda groups: data.batch(global_size=3 * groups), KEYS * copies)


@pytest.mark.parametrize("by", [None, "cls"])
def test_the_promises_hold_for_merged_groups(data, by):
    data = data.shuffle(1).together(4, by=by, merge=mosaic).map(noisy)
    rows = [*chain(*check_promises(lambda size: data.batch(global_size=size)))]
    assert sorted(key for row in rows for key in row["__keys__"]) == KEYS
    for row in rows:
        assert len(row["parts"]) == 4
        assert list(row["parts"][: len(row["__keys__"])]) == row["__keys__"]
        assert not by or len({LABEL[key] for key in row["parts"]}) == 1


def test_a_group_shares_its_value_and_the_last_is_filled_up(data):
    batches = data.shuffle().together(4, by="cls").batch(12)
    with batches.load(workers=0) as loader:
        epoch = list(loader)
    assert len(epoch) == len(batches) == 6 and len(epoch[-1]["cls"]) == 8
    labels = groups_of(epoch, 4, "cls")
    assert Counter(labels) == {(n,) * 4: -(-size // 4) for n, size in enumerate(SIZES)}
    assert sum(int(batch["__valid__"].sum()) for batch in epoch) == len(KEYS)


@pytest.mark.parametrize("classes", [8, 11, 150])
def test_a_batch_has_each_value_once_also_after_a_change_of_size(tmp_path, classes):
    labels = pa.table({"key": datasets.keys(600), "id": np.arange(600) * classes // 600})
    data = wdsload.open(datasets.write_numbers(tmp_path, 600)).join(labels).select(range(592))
    data = data.attach("id").shuffle().together(2, by="id")
    loader = data.batch(14).load(workers=0)
    batches = list(loader.steps(len(loader) + 3))
    (smaller,) = loaders(data.batch(8), 1, state=loader.state_dict())
    for batch in *batches, *smaller:
        assert set(Counter(batch["id"].tolist()).values()) == {2}
    met = {frozenset(batch["id"].tolist()) for batch in batches}
    assert len(met) >= min(classes - 2, len(batches))


@pytest.mark.parametrize("by", [None, "cls"])
def test_groups_are_drawn_afresh_each_epoch(data, by):
    loader = data.shuffle().together(2, by=by).batch(6).load(workers=0)
    first, second = ({*map(frozenset, groups_of(loader, 2))} for _ in range(2))
    assert len(first & second) < len(first) / 2


def test_copies_and_fillers_are_augmented_afresh(data):
    for grouped in data.repeat(3).together(3, by="index"), data.together(3, by="index"):
        batches = list(grouped.shuffle().map(noisy).batch(9))
        assert sorted(groups_of(batches, 3)) == [(key,) * 3 for key in KEYS]
        assert len(set(sum(groups_of(batches, 3, "noise"), ()))) == 3 * len(KEYS)


def test_without_batches_the_rows_come_one_by_one(data):
    grouped = data.shuffle().together(3, by="cls").map(noisy)
    assert list(grouped) == [grouped[n] for n in range(len(grouped))]
    rows = [(row["txt"], row["__valid__"]) for row in grouped]
    assert all(LABEL[key] == LABEL[rows[n - n % 3][0]] for n, (key, _) in enumerate(rows))
    assert sorted(key for key, is_valid in rows if is_valid) == KEYS
    merged = data.together(4, merge=mosaic)
    assert len(merged) == 14 and merged[1]["parts"] == tuple(KEYS[4:8])


@pytest.mark.parametrize(
    ("merge", "is_valid"),
    [
        (lambda samples: samples[-1], [True, True]),
        (default_collate, [True, True]),
        (lambda samples: {"__valid__": samples[0]["txt"] != KEYS[0]}, [False, True]),
    ],
)
def test_a_merge_that_passes_on_a_fillers_mark_loses_no_sample(data, merge, is_valid):
    (batch,) = data.select(range(7)).together(4, merge=merge).batch(2)
    assert batch["__valid__"].tolist() == is_valid and batch["__keys__"] == [KEYS[:4], KEYS[4:7]]


@pytest.mark.parametrize("how", ["damaged", "excluded"])
def test_a_substitute_has_the_value_of_its_group(tmp_path, how):
    """Classes 0 and 1 are all bad, and 2 and 3 have one sound sample. 1 and 3 are large."""
    labels = [0] * 3 + [1] * 21 + [2] * 5 + [3] * 40 + [4] * 150 + [5] * 150
    bad = {*range(28), *range(30, 69), 100}
    keys = datasets.keys(len(labels))
    folder = write(tmp_path, labels, lambda n: how == "damaged" and n in bad)
    data = wdsload.open(folder, on_error="skip").decode().shuffle().together(3, by="cls")
    options = {"exclude": [keys[n] for n in bad]} if how == "excluded" else {}
    seen = []
    for world in 1, 2:
        batches = data.batch(global_size=12)
        ranks = [batches.load(workers=0, rank=n, world_size=world, **options) for n in range(world)]
        epoch = [batch for step in zip(*ranks, strict=True) for batch in step]
        assert all(len(set(group)) == 1 for group in groups_of(epoch, 3, "cls"))
        rows = zip(groups_of(epoch, 1), groups_of(epoch, 1, "__valid__"), strict=True)
        assert sorted(key for (key,), (is_valid,) in rows if is_valid) == [
            key for n, key in enumerate(keys) if n not in bad
        ]
        seen.append(groups_of(epoch, 3)[:125])
    assert seen[0] == seen[1]


def test_bad_samples_leave_copies_alike_and_mosaics_whole(tmp_path):
    data = wdsload.open(write(tmp_path, LABELS, lambda n: n % 9 == 0), on_error="skip").decode()
    sound = [key for n, key in enumerate(KEYS) if n % 9]
    copies = list(data.shuffle().repeat(3).together(3, by="index").batch(6))
    assert all(len(set(group)) == 1 for group in groups_of(copies, 3))
    rows = [*chain(*run_job(loaders(data.shuffle().together(4, merge=mosaic).batch(2), 2))[0])]
    assert sorted(key for row in rows for key in row["__keys__"]) == sound
    assert all(len(row["parts"]) == 4 and set(row["parts"]) <= set(sound) for row in rows)


def test_groups_without_a_value_follow_a_thinned_mix(data):
    loader = wdsload.mix([data], size=20).shuffle().together(2).batch(4).load(workers=0)
    assert {key for _ in range(3) for key in keys_of(run_job([loader])[0])} == set(KEYS)


def test_a_state_belongs_to_its_groups(data):
    state = data.shuffle().together(2, by="cls").batch(4).load().state_dict()
    for other in data, data.together(2), data.together(4, by="cls"), data.together(2, by="key"):
        with pytest.raises(wdsload.StateError, match="another selection"):
            other.shuffle().batch(4).load().load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda d: d.together(0), "size of together"),
        (lambda d: d.together(2, by="clz"), "no column 'clz'"),
        (lambda d: d.together(4).batch(6).load(), r"multiple of 4, not 6. Use batch\(8\)"),
        (
            lambda d: d.together(4).batch(global_size=12).load(rank=0, world_size=2),
            r"batch\(global_size=16\)",
        ),
        (lambda d: d.together(2).together(2), "Call it once"),
        (lambda d: d.together(2, merge=concatenate("txt")), "Use pack_sequences"),
        (lambda d: d.together(2).repeat(2), "before together"),
        (lambda d: d.together(2).bucket("cls", 2), "Use batch"),
        (lambda d: d.together(2).pack_sequences("cls", 99), "one of the two"),
        (lambda d: d.pack_sequences("cls", 99).together(2), "one of the two"),
        (lambda d: d.together(2, merge=mosaic).attach("cls"), "before together"),
        (lambda d: d.batch(2).together(2), "already batched"),
        (lambda d: wdsload.mix([d.together(2)]), "before together"),
        (lambda d: wdsload.mix([d, d]).together(2, by="index"), "by='key'"),
        (lambda d: wdsload.blend({"a": d.together(2)}, {"a": 1}), "wdsload.mix"),
        (lambda d: wdsload.blend({"a": d}, {"a": 1}).together(2), "wdsload.mix"),
        (lambda d: d.balance("cls").together(2, by="cls"), "Pass size=100 to balance"),
        (lambda d: d.shuffle(sticky=True).together(2).batch(2).load(), "Leave sticky out"),
        (lambda d: d.shuffle(run=5).together(2, by="cls").batch(2).load(), "Leave run out"),
        (lambda d: d.together(2, by="cls").to_tuple("cls").batch(2).load(), "__valid__"),
    ],
)
def test_what_cannot_be_done_is_refused(data, make, advice):
    with pytest.raises(UsageError, match=advice):
        make(data)
