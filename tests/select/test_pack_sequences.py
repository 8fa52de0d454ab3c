"""pack_sequences: full packs, exact lengths, and its place in blends."""

import shutil

import numpy as np
import pytest
import torch

import wdsload
from tests.support import datasets
from tests.support.promises import check_endless, check_promises, loaders, rounds_of, run_job
from wdsload.plan.packs import Packs

LIMIT = 20


def texts(prefix, first, count):
    for number in range(first, first + count):
        length = 1 + number * 7 % 13
        yield {"__key__": f"{prefix}{number:04d}", "txt": "a" * length, "json": {"n": length}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return datasets.write(tmp_path_factory.mktemp("texts"), texts("s", 0, 90), max_count=25)


def opened(folder, **options):
    letters = wdsload.transforms.character_tokenizer(["_", "?", "a"], pad="_", unknown="?")
    return wdsload.open(folder, **options).decode(text="txt").tokenize("text", letters)


def joined(samples):
    tokens = torch.cat([sample["tokens"] for sample in samples])
    return {"tokens": tokens, "lengths": len(tokens), "draw": int(torch.randint(10**9, ()))}


def test_log_normal_lengths_fill_97_percent_from_near_neighbours():
    lengths = np.random.default_rng(0).lognormal(np.log(300), 1, 20_000).round().clip(1, 4096)
    packs = Packs(lengths, 4096)
    counts, samples = packs.samples(np.arange(packs.count))
    assert np.array_equal(np.sort(samples), np.arange(20_000))
    totals = np.add.reduceat(lengths[samples], counts.cumsum() - counts)
    assert totals.max() <= 4096 and totals.mean() > 0.97 * 4096
    assert np.percentile(abs(samples - np.arange(20_000)), 99) < 200


def test_the_promises_hold_for_packs(folder):
    data = opened(folder).shuffle().pack_sequences("json.n", LIMIT, joined)
    steps = check_promises(lambda size: data.batch(global_size=size))
    rows = [row for step in steps for row in step]
    assert len(rows) == len(data) < 35
    assert sorted(key for row in rows for key in row["__keys__"]) == datasets.keys(90)
    assert max(row["tokens"][0][0] for row in rows) == LIMIT
    assert len({row["draw"] for row in rows}) == len(rows)


def test_the_default_is_lists_and_later_stages_see_the_pack(folder):
    data = opened(folder).pack_sequences("json.n", LIMIT)
    assert data[0]["lengths"] == [len(text) for text in data[0]["text"]]
    assert data[0]["__key__"] == data[0]["__keys__"][0] == "s0000"
    later = data.transform("text", "|".join).map(lambda pack: {"all": pack["text"]})
    batch = next(iter(later.to_tuple("all", "__keys__").batch(3).load(workers=1)))
    assert batch[0] == ["|".join(data[at]["text"]) for at in range(3)]
    assert batch[1] == [data[at]["__keys__"] for at in range(3)]


def test_a_state_is_refused_by_other_packs(folder):
    first, second = (opened(folder).pack_sequences("json.n", n).batch(2).load() for n in (20, 21))
    with pytest.raises(wdsload.StateError, match="another selection"):
        second.load_state_dict(first.state_dict())


def test_a_sample_over_the_limit_is_named_with_the_where_that_drops_it(folder):
    with pytest.raises(wdsload.DataError, match=r"'s0003'.* is 9, more than") as caught:
        opened(folder).pack_sequences("json.n", 8)
    condition = str(caught.value).partition("where('")[2].removesuffix("').")
    assert (
        max(sum(p["lengths"]) for p in opened(folder).where(condition).pack_sequences("json.n", 8))
        == 8
    )


@pytest.mark.parametrize("merge", [None, joined])
def test_a_bad_sample_is_left_out_of_its_pack(folder, tmp_path, merge):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    datasets.flip_a_bit(damaged, "s0030", "txt")
    data = opened(damaged, on_error="skip").pack_sequences("json.n", LIMIT, merge)
    keys = [
        key for batch in data.batch(4).load(workers=1) for own in batch["__keys__"] for key in own
    ]
    assert sorted([*keys, "s0030"]) == datasets.keys(90)


def test_an_error_in_merge_names_the_pack(folder):
    with pytest.raises(wdsload.StageError, match=r"'s0000': merge=len raised .* returned int"):
        opened(folder).pack_sequences("json.n", LIMIT, len)[0]


def test_samples_are_chosen_before_they_are_packed(folder):
    packed = opened(folder).pack_sequences("json.n", LIMIT)
    for call in packed.filter, lambda fn: packed.bucket(fn, 2), lambda _: wdsload.mix([packed]):
        with pytest.raises(wdsload.UsageError, match="packed already"):
            call(bool)


def test_a_blend_s_weights_count_packs(folder):
    sources = {"packed": opened(folder).pack_sequences("json.n", LIMIT, joined)}
    sources["single"] = opened(folder).select(range(9)).map(lambda one: joined([one]))
    data = wdsload.blend(sources, {"packed": 2, "single": 1})
    keys = {"packed": datasets.keys(90), "single": datasets.keys(9)}
    for step in check_endless(lambda size: data.batch(global_size=size), keys):
        assert [row["__source__"] for row in step].count("packed") == 4


def test_a_packed_source_may_grow_twice(folder, tmp_path):
    grown, steps, state = shutil.copytree(folder, tmp_path / "grown"), [], None
    for first, count in (90, 3), (101, 3), (112, 20):
        sources = {"grown": opened(grown), "same": opened(folder)}
        data = wdsload.blend(sources, {"grown": 1, "same": 1}).pack_sequences("json.n", LIMIT)
        data = data.map(lambda pack: {"total": sum(pack["lengths"])})
        taken, state = run_job(loaders(data.batch(3), 2, 0, state), count)
        steps += taken
        datasets.write(grown, texts("s", first, 11), append=True)
    assert rounds_of(steps, {"grown": datasets.keys(112), "same": datasets.keys(90)})["grown"] == 1
