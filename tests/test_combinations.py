"""Random combinations of choices, joins, buckets, packs, groups, blends and bad samples.

`WDSLOAD_TEST_SEEDS=1000 pytest tests/test_combinations.py` tries more of them.
"""

import itertools
import json
import os
import random
from collections import Counter

import pytest

import wdsload
from tests.support import model
from tests.support.promises import loaders, run_job, valid_rows

SEEDS = range(int(os.environ.get("WDSLOAD_TEST_SEEDS", 30)))
LIMIT = 14  # tokens in a pack


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return model.write_data(tmp_path_factory.mktemp("combinations"))


def noisy(sample):
    return sample | {"noise": str(random.random())}


def present(row):
    """A value that a sample lacks is None only if another in its rank's batch has it."""
    return {name: value for name, value in row.items() if value is not None}


class Case:
    """What follows the choices: packs, code of the user's, buckets, and the jobs that run it."""

    def __init__(self, root, seed):
        self.maker = model.Maker(root, seed)
        self.random = self.maker.random
        self.packs, self.maps, self.buckets = (self.random.random() < p for p in (0.3, 0.3, 0.4))
        self.buckets &= not self.packs
        self.size = self.random.choice([4, 6, 12])
        self.group = 1  # rows that stay on one rank

    def staged(self, data):
        data = data.pack_sequences("json.tokens", LIMIT) if self.packs else data
        return data.map(noisy) if self.maps else data

    def run(self, data, size, steps, state=None, world=None, stays_in_epoch=False):
        """The valid rows of each of the next steps of a job, and its state after them."""
        world = world or self.random.choice([n for n in range(1, 5) if size // self.group % n == 0])
        batches = data.bucket("cls", size // world) if self.buckets else data.batch(size // world)
        workers = 0 if self.maps else self.random.randint(0, 1)
        ranks = [batches.load(workers=workers, rank=n, world_size=world) for n in range(world)]
        for loader in ranks if state else ():
            loader.load_state_dict(json.loads(state))
        if stays_in_epoch:
            taken = [list(itertools.islice(loader, steps)) for loader in ranks]
            assert state or steps or {len(loader) for loader in ranks} == {len(taken[0])}
        else:
            taken = [list(loader.steps(loader.step + steps)) for loader in ranks]
        (after,) = {json.dumps(loader.state_dict()) for loader in ranks}
        return [self._joined(step) for step in zip(*taken, strict=True)], after

    def _joined(self, batches):
        assert len({(len(batch["__key__"]), batch.get("__bucket__")) for batch in batches}) == 1
        rows = [present(row) for batch in batches for row in valid_rows(batch)]
        for row in rows:
            samples = self.samples(row)
            for sample in samples:
                assert self.maker.values(sample["__key__"]).items() <= sample.items()
            assert sum(model.tokens(sample["__key__"]) for sample in samples) <= LIMIT
            assert not self.buckets or row["__bucket__"] == model.label(row["__key__"])
        return rows

    def samples(self, row):
        if not self.packs:
            return [row]
        lists = {name: values for name, values in row.items() if isinstance(values, list)}
        lists["__key__"] = row["__keys__"]
        return [dict(zip(lists, each, strict=True)) for each in zip(*lists.values(), strict=True)]

    def entries(self, rows):
        samples = (sample for row in rows for sample in self.samples(row))
        return Counter((sample["__key__"], sample.get("__variant__")) for sample in samples)

    def good(self, entries):
        return Counter({each: n for each, n in entries.items() if not self.maker.is_bad(each[0])})

    def shares(self, data, epoch):
        """The entries of each row of the global batch, which is a rank's whole batch here."""
        batches = data.bucket("cls", 1) if self.buckets else data.batch(1)
        ranks = [batches.load(workers=0, rank=rank, world_size=4) for rank in range(4)]
        for loader in ranks:
            loader.set_epoch(epoch)
        return [self.entries(flat(map(valid_rows, loader))) for loader in ranks]

    def check_resumes(self, data, expected):
        """Jobs of changing world sizes hand on their state, and give the steps of one alone."""
        seen, state = [], None
        for cut in [*sorted(self.random.sample(range(len(expected)), 2)), len(expected)]:
            steps, state = self.run(data, self.size, cut - len(seen), state)
            seen += steps
        assert seen == expected


def flat(steps):
    return list(itertools.chain(*steps))


def in_any_order(steps):
    return Counter(str(sorted(row.items())) for row in flat(steps))


@pytest.mark.parametrize("seed", SEEDS)
def test_epochs(root, seed):
    case, sticky = Case(root, f"epochs {seed}"), seed % 3 == 2
    chosen = case.maker.source(may_vary=not case.packs)
    case.buckets &= not chosen.is_thinned
    run = case.random.choice([None, 1, 3, 50] if sticky else ["unshuffled", None, 1, 3, 50])
    data = chosen.pipeline
    data = case.staged(data if run == "unshuffled" else data.shuffle(seed, run=run, sticky=sticky))
    print(data, f"buckets={case.buckets} size={case.size} skips={case.maker.skips}")
    if sticky and chosen.moves and not (case.buckets or case.packs):
        with pytest.raises(wdsload.UsageError, match="other samples in each epoch"):
            data.batch(1).load()
        return

    first, state = case.run(data, case.size, None, world=1, stays_in_epoch=True)
    second, _ = case.run(data, case.size, len(first), state, world=1)
    fewest, most = map(case.good, chosen.bounds())
    for epoch in first, second:
        entries = case.entries(flat(epoch))
        assert fewest <= entries <= most
        assert case.maker.skips or entries.total() == chosen.count
    if not (case.packs or case.buckets):
        assert len(first) == -(-chosen.count // case.size)
        if run == "unshuffled":
            stored = [key for key in model.stored_keys(data) if not case.maker.is_bad(key)]
            assert [row["__key__"] for row in flat(first)] == stored
    if sticky:
        assert case.shares(data, 0) == case.shares(data, 1)

    case.check_resumes(data, first + second)

    seen, state = [], None
    for steps in *(case.random.randint(1, 4) for _ in range(3)), None:
        size = case.random.choice([1, 2, 3, 8, 9])
        more, state = case.run(data, size, steps, state, stays_in_epoch=True)
        seen += more
        if json.loads(state)["finished"]:
            break
    assert in_any_order(seen) == in_any_order(first)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_groups(root, seed):
    case = Case(root, f"groups {seed}")
    chosen, size = case.maker.source(may_vary=True), case.random.randint(1, 3)
    by = None if chosen.is_thinned else case.random.choice([None, "cls", "key"])
    case.packs = case.buckets = False
    case.size *= size
    case.group = size
    data = chosen.pipeline if seed % 8 == 0 else chosen.pipeline.shuffle(seed)
    data = case.staged(data.together(size, by=by))
    print(data, f"size={case.size} skips={case.maker.skips}")

    first, state = case.run(data, case.size, None, world=1, stays_in_epoch=True)
    second, _ = case.run(data, case.size, len(first), state, world=1)
    fewest, most = map(case.good, chosen.bounds())
    for epoch in first, second:
        assert fewest <= case.entries(flat(epoch)) <= most
    for batch in data.batch(size) if by else ():
        assert len({model.label(key) if by == "cls" else key for key in batch["__key__"]}) == 1
    case.check_resumes(data, first + second)

    seen, state = [], None
    for steps in case.random.randint(1, 4), case.random.randint(1, 4), None:
        rows = size * case.random.choice([1, 2, 3, 8])
        more, state = case.run(data, rows, steps, state, stays_in_epoch=True)
        seen += more
        if json.loads(state)["finished"]:
            break
    assert in_any_order(seen) == in_any_order(first)


@pytest.mark.parametrize("seed", SEEDS)
def test_blends(root, seed):
    case = Case(root, f"blends {seed}")
    sources = {name: case.maker.source(may_vary=False) for name in "xyz"[: 2 + seed % 2]}
    runs = {name: case.random.choice([None, 1, 3]) for name in sources}

    def blended():
        weights = {name: case.random.choice([1, 1, 2, 5]) for name in sources}
        parts = {name: each.pipeline.shuffle(run=runs[name]) for name, each in sources.items()}
        return case.staged(wdsload.blend(parts, weights, seed=seed)), weights

    data, weights = blended()
    print(data, f"buckets={case.buckets} size={case.size} skips={case.maker.skips}")
    seen, state = case.run(data, case.size, 10, world=1)
    case.check_resumes(data, seen)
    if not (case.buckets or case.maker.skips):
        counts = Counter(row["__source__"] for row in flat(seen))
        for name, weight in weights.items():
            assert abs(counts[name] - 10 * case.size * weight / sum(weights.values())) <= 2

    for size in case.random.choice([1, 3, 8]), case.random.choice([9, 16]), 24:
        steps, state = case.run(blended()[0], size, case.random.randint(1, 8), state)
        seen += steps
    for name, chosen in sources.items():
        whole, left = case.good(chosen.bounds()[0]), Counter()
        for row in flat(seen):
            if row["__source__"] == name:
                left, entries = left or whole, case.entries([row])
                assert entries <= left, f"{name} gave {entries} again within a round"
                left = left - entries


def with_numbered_tokens(sample):
    return {"ids": [f"{sample['__key__']} {at}" for at in range(model.tokens(sample["__key__"]))]}


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_cut_packs(root, seed):
    case, is_blend = Case(root, f"cuts {seed}"), seed % 2
    chosen = case.maker.source(may_vary=False)
    data = chosen.pipeline.shuffle(seed, run=case.random.choice([None, 1, 3]))
    data = data.map(with_numbered_tokens, threads=True).define(n="json.tokens")
    data = data.pack_sequences("n", case.random.choice([2, 5, 14]), cut=True)
    count = len(data)
    data = wdsload.blend({"x": data}, {"x": 1}) if is_blend else data
    steps = -(-count // 6)
    seen, _ = run_job(loaders(data.batch(6), 1), steps)
    before, state = run_job(loaders(data.batch(3), 2, 1), steps // 2)
    assert before + run_job(loaders(data.batch(2), 3, 0, state), steps - steps // 2)[0] == seen
    found = Counter(token for row in flat(seen) for part in row["ids"] for token in part)
    expected = Counter()
    for (key, _), times in case.good(chosen.bounds()[0]).items():
        expected.update(with_numbered_tokens({"__key__": key})["ids"] * times)
    assert found >= expected if is_blend else found == expected
