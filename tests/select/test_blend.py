"""Blends: their promises, their changes and their refusals."""

import itertools
import shutil
from collections import Counter

import pytest
import torch.distributed.checkpoint as dcp

import wdsload
from tests.support import datasets
from tests.support.promises import check_endless, keys_of, loaders, rounds_of, run_job, valid_rows

COUNTS = {"a": 50, "b": 17, "c": 3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return {n: datasets.write_numbers(root / n, count, 20, n) for n, count in COUNTS.items()}


@pytest.fixture
def sources(folders):
    return {name: wdsload.open(folder).decode(n="cls") for name, folder in folders.items()}


def blend_of(sources, seed=0, **weights):
    return wdsload.blend({name: sources[name] for name in weights}, weights, seed=seed)


def append(folder, prefix, first, count):
    samples = ({"__key__": f"{prefix}{n:04d}", "cls": n} for n in range(first, first + count))
    datasets.write(folder, samples, append=True)


def parity(metadata):
    return int(metadata.key[1:]) % 2


def test_the_promises_hold_with_each_source_s_own_stages(tmp_path):
    pictures = datasets.open_pictures(datasets.write_pictures(tmp_path))
    sources = {
        "cropped": pictures.transform("image", datasets.train_chain(8)),
        "few": pictures.select(range(4)).transform("image", datasets.train_chain(8)).map(dict),
    }
    data = blend_of(sources, cropped=2, few=1)
    keys = {"cropped": datasets.keys(23), "few": datasets.keys(4)}
    steps = check_endless(lambda size: data.batch(global_size=size), keys)
    rows = [row for step in steps for row in step]
    assert len({row["image"] for row in rows}) > 0.9 * len(rows)


@pytest.mark.parametrize("run", [None, 4])
def test_the_promises_hold_with_buckets(sources, run):
    data = blend_of({n: each.shuffle(run=run) for n, each in sources.items()}, a=5, b=3, c=1)
    keys = {name: datasets.keys(count, name) for name, count in COUNTS.items()}
    steps = check_endless(lambda size: data.bucket(parity, global_size=size), keys)
    assert all(row["__bucket__"] == parity_of(row) for s in steps for row in s)


def parity_of(row):
    return int(row["__key__"][1:]) % 2


def test_each_round_and_each_seed_has_its_own_order(sources):
    def first(seed):
        return [each["__key__"] for each in itertools.islice(blend_of(sources, seed, b=1), 34)]

    assert len({tuple(keys[at : at + 17]) for keys in (first(0), first(1)) for at in (0, 17)}) == 4


def test_a_thinned_source_moves_on_each_round(sources):
    thinned = {"t": wdsload.mix([sources["a"]], size=10)}
    samples = itertools.islice(blend_of(thinned, t=1), 50)
    assert sorted(each["__key__"] for each in samples) == datasets.keys(50, "a")


def test_any_loop_goes_on_and_the_order_of_the_dicts_does_not_matter(sources):
    expected = [*map(valid_rows, blend_of(sources, a=3, b=1).batch(4).load().steps(6))]
    loader = blend_of(sources, b=0.25, a=0.75, c=0).batch(4).load()
    taken = []
    for epoch in range(3):
        loader.set_epoch(epoch)
        taken += map(valid_rows, itertools.islice(loader, 2))
    assert (taken, loader.step) == (expected, 6)
    assert "'b': weight 0.25, 6 of 17 entries into round 0" in loader.explain()


@pytest.mark.parametrize("is_bucketed", [False, True])
def test_changing_weights_sources_and_shards_repeats_and_loses_nothing(
    sources, folders, tmp_path, is_bucketed
):
    grown = shutil.copytree(folders["a"], tmp_path / "a")
    steps, state = [], None

    def go_on(count, size, world, **weights):
        nonlocal state
        sources["a"] = wdsload.open(grown).filter(lambda m: m.key != "a0007").decode(n="cls")
        data = blend_of(sources, **weights)
        data = data.bucket(parity, size) if is_bucketed else data.batch(size)
        taken, state = run_job(loaders(data, world, 0, state), count)
        steps.extend(taken)
        return data

    go_on(5, 2, 2, a=2, b=2)
    append(grown, "a", 50, 9)
    go_on(4, 2, 3, a=5, c=1)
    data = go_on(40, 5, 1, a=3, b=3, c=1)
    keys = {name: datasets.keys(count, name) for name, count in (COUNTS | {"a": 59}).items()}
    keys["a"].remove("a0007")
    assert min(rounds_of(steps, keys).values()) >= 1
    (loader,) = loaders(data, 1, 0, state)
    assert valid_rows(loader.batch_at(9)) == steps[9]
    with pytest.raises(wdsload.UsageError, match="Step 8 came before step 9"):
        loader.batch_at(8)


CHANGES = {
    "split": lambda data: data.split(x=0.5, y=0.5)["x"],
    "repeat": lambda data: data.repeat(2),
}


@pytest.mark.parametrize("change", [*CHANGES, "rewritten", "shrunk", "filtered", "bucketed"])
def test_a_source_that_did_not_only_grow_is_refused(sources, folders, tmp_path, change):
    folder = shutil.copytree(folders["a"], tmp_path / "a")

    def batches(name, source, key=parity):
        return wdsload.blend({name: source}, {name: 1}).bucket(key, 4)

    choose = CHANGES.get(change, lambda data: data)
    _, state = run_job(loaders(batches("a", choose(wdsload.open(folder))), 1), 2)
    if change == "rewritten":
        datasets.write(
            folder, ({"__key__": f"a{n:04d}", "cls": 0} for n in range(50)), overwrite=True
        )
    append(folder, "a", 50, 9)
    now = choose(wdsload.open(folder))
    now = {"shrunk": now.select(range(20)), "filtered": now.select(slice(1, None))}.get(change, now)
    key = (lambda m: m.key[-1] < "5") if change == "bucketed" else parity
    with pytest.raises(wdsload.StateError, match=r"Source 'a' .* not only by growing.*new name"):
        loaders(batches("a", now, key), 1, 0, state)
    assert loaders(batches("a2", now, key), 1, 0, state)[0].step == 2


def test_states_of_blends_and_of_epochs_are_told_apart_and_damage_is_noticed(sources):
    blended, plain = blend_of(sources, a=1).batch(4).load(), sources["a"].batch(4).load()
    with pytest.raises(wdsload.StateError, match="not saved from a blend"):
        blended.load_state_dict(plain.state_dict())
    with pytest.raises(wdsload.StateError, match="saved from a blend"):
        plain.load_state_dict(blended.state_dict())
    state = blended.state_dict()
    state["history"][0][5] = 10**30
    too_far = blended.state_dict()["fingerprint"].replace("step=0", f"step={10**30}")
    for damaged in state, state | {"history": []}, blended.state_dict() | {"fingerprint": too_far}:
        with pytest.raises(wdsload.StateError, match="damaged"):
            blended.load_state_dict(damaged)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_into_another_blend(sources, tmp_path):
    first = blend_of(sources, 7, a=1, b=1).batch(4).load(workers=0)
    second, third = (blend_of(sources, a=1, c=1).batch(4).load(workers=0) for _ in range(2))
    list(first.steps(5))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    third.load_state_dict(first.state_dict())
    assert second.state_dict() == third.state_dict()
    assert (second.step, second.state_dict()["seed"]) == (5, 7)


def test_a_bad_sample_is_replaced_from_its_own_source(sources, folders, tmp_path):
    folder = shutil.copytree(folders["c"], tmp_path / "c")
    datasets.flip_a_bit(folder, "c0001", "cls")
    sources["c"] = wdsload.open(folder, on_error="skip").decode(n="cls")
    data = blend_of(sources, a=1, c=1).batch(global_size=6)
    for batch in data.load(workers=0).steps(30):
        assert Counter(batch["__source__"]) == {"a": 3, "c": 3}
        assert batch["__valid__"].sum() == 5
    assert keys_of(run_job(loaders(data, 2), 3)[0]) == keys_of(run_job(loaders(data, 1), 3)[0])


@pytest.mark.parametrize("buckets", [False, True])
def test_a_light_source_that_is_all_bad_is_skipped_however_large_it_is(tmp_path, buckets):
    def source(name, count, label):
        samples = ({"__key__": f"{name}{n}", "cls": label} for n in range(count))
        folder = datasets.write(tmp_path / name, samples, max_count=1000)
        return wdsload.open(folder, on_error="skip").decode(n="cls")

    blend = blend_of({"a": source("a", 20, 1), "b": source("b", 2000, b"?")}, a=9, b=1)
    data = blend.bucket(lambda _: 0, global_size=10) if buckets else blend.batch(global_size=10)
    batches = list(data.load(workers=0).steps(10))
    assert {source for batch in batches for source in batch["__source__"]} == {"a"}
    assert sum(batch["__valid__"].sum() for batch in batches) == 90
    assert keys_of(run_job(loaders(data, 2), 3)[0]) == keys_of(run_job(loaders(data, 1), 3)[0])


@pytest.mark.parametrize("world", [1, 16])
@pytest.mark.parametrize(("clean", "weight", "survives"), [(20, 1, True), (2000, 81, False)])
def test_bad_samples_count_by_their_sources_weight(tmp_path, clean, weight, survives, world):
    def source(name, count, is_bad):
        samples = ({"__key__": f"{n}", "cls": b"?" if is_bad(n) else n} for n in range(count))
        folder = datasets.write(tmp_path / name, samples, max_count=1000)
        return wdsload.open(folder, on_error="skip").decode(n="cls")

    sources = {"a": source("a", clean, lambda n: False), "b": source("b", 200, lambda n: n % 2)}
    data = blend_of(sources, a=9, b=weight).batch(global_size=160)  # 5% or 45% of its rows are bad
    with data.load(workers=2, rank=world - 1, world_size=world) as loader:
        for batches in (
            map(loader.batch_at, range(10)),
            loader.steps(10),
            itertools.islice(loader, 10),
        ):
            if survives:
                assert len(list(batches)) == 10
            else:
                with pytest.raises(wdsload.DataError, match="by the blend's weights are bad"):
                    list(batches)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: wdsload.blend([*s.values()], [1, 1, 1]), "pipelines by name"),
        (lambda s: wdsload.blend(s, [1, 1, 1]), "must be a dict"),
        (lambda s: wdsload.blend(s, {"a": 1, "b": 1}), "no weight for 'c'"),
        (lambda s: wdsload.blend(s, dict.fromkeys("abcd", 1)), "'d', but no such source"),
        (lambda s: blend_of(s, a=-1), "The weight of 'a' must be a number"),
        (lambda s: blend_of(s, a=0), "more than 0"),
        (lambda s: blend_of({"a": s["a"].select([])}, a=1), "is empty"),
        (lambda s: blend_of({"a": s["a"].batch(2)}, a=1), "already batched"),
        (lambda s: blend_of({"a": blend_of(s, a=1)}, a=1), "in one blend"),
        (lambda s: blend_of(s, a=1).filter(bool), "on each source"),
        (lambda s: blend_of(s, a=1).save("nowhere"), "on each source"),
        (lambda s: blend_of(s, a=1).shuffle(), "seed="),
        (lambda s: blend_of(s, c=1).bucket(parity, 4, drop_last=True).load(), "fills no batch"),
    ],
)
def test_wrong_calls_are_refused(sources, call, message):
    with pytest.raises(wdsload.UsageError, match=message):
        call(sources)


def test_a_blend_has_no_length(sources):
    data = blend_of(sources, a=1).batch(2)
    for endless in data, data.load():
        assert endless
        with pytest.raises(TypeError, match=r"loader\.steps"):
            len(endless)


def test_a_light_source_keeps_its_turn_among_buckets_through_changes(sources):
    state, seen = None, Counter()
    for resume in range(40):
        data = blend_of(sources, a=19, b=1 + resume / 1000).bucket(parity, 2)
        loader = data.load(workers=0)
        if state:
            loader.load_state_dict(state)
        seen.update(name for b in loader.steps(loader.step + 5) for name in b["__source__"])
        state = loader.state_dict()
    assert abs(seen["b"] - seen.total() / 20) <= 4


def test_a_choice_of_every_sample_is_the_same_source_as_its_saved_form(folders, tmp_path):
    whole = wdsload.open(folders["b"])
    whole.save(tmp_path / "saved")
    both = [
        blend_of({"b": each}, b=1).batch(4) for each in (whole, wdsload.open(tmp_path / "saved"))
    ]
    for first, second in both, both[::-1]:
        old, new = first.load(workers=0), second.load(workers=0)
        list(old.steps(2))
        new.load_state_dict(old.state_dict())
        assert [b["__key__"] for b in new.steps(9)] == [b["__key__"] for b in old.steps(9)]


def test_a_collate_function_s_batch_still_names_its_sources_and_packed_samples(sources):
    packs = blend_of(sources, a=1, b=1).pack_sequences("cls", 60)
    plain, own = packs.batch(4)[0], packs.batch(4, collate=lambda samples: {})[0]
    assert sorted(own["__source__"]) == ["a", "a", "b", "b"]
    assert (own["__source__"], own["__keys__"]) == (plain["__source__"], plain["__keys__"])


def test_a_refused_state_names_the_cause_and_blend(sources):
    blended = blend_of(sources, a=1)
    with pytest.raises(wdsload.StateError, match=r"has 50 samples, as when .* other buckets"):
        blended.bucket(parity, 4).load().load_state_dict(blended.batch(4).load().state_dict())
    old, new = (wdsload.mix([sources["a"], sources["b"]], [n, 1]).batch(4).load() for n in (1, 2))
    with pytest.raises(wdsload.StateError, match=r"repeats .* wdsload\.blend"):
        new.load_state_dict(old.state_dict())
