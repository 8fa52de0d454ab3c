"""One check of promises 1 to 4 that serves every kind of pipeline."""

import json
from collections import Counter

import torch


def valid_rows(batch, padded=("tokens", "attention_mask")):
    """A batch's valid rows as comparable values, tokens without their padding."""
    rows = []
    for row in torch.nonzero(batch["__valid__"]).flatten().tolist():
        values = {}
        for name, column in batch.items():
            if name == "cu_seqlens":  # which is of the rank's whole batch
                continue
            value = column if name == "__bucket__" else column[row]
            if name in padded and "lengths" in batch:
                value = value[: batch["lengths"][row]]
            if isinstance(value, torch.Tensor):
                value = tuple(value.shape), hash(value.numpy().tobytes())
            values[name] = value
        rows.append(values)
    return rows


def loaders(pipeline, world, workers=0, state=None):
    ranks = [pipeline.load(workers=workers, rank=rank, world_size=world) for rank in range(world)]
    for loader in ranks if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return ranks


def run_job(ranks, steps=None):
    """Each step's valid rows, joined in rank order, and the state afterwards."""
    passes = [iter(loader) for loader in ranks]
    taken = []
    while steps is None or len(taken) < steps:
        batches = [next(each, None) for each in passes]
        if all(batch is None for batch in batches):
            break
        assert all(batch is not None for batch in batches), "the ranks took unequal steps"
        assert len({len(batch["__key__"]) for batch in batches}) == 1
        assert len({batch.get("__bucket__") for batch in batches}) == 1
        taken.append([row for batch in batches for row in valid_rows(batch)])
    states = [loader.state_dict() for loader in ranks]
    assert all(state == states[0] for state in states)
    for each in passes:
        each.close()
    return taken, states[0]


def keys_of(steps):
    return [row["__key__"] for step in steps for row in step]


def check_promises(batched, keys=None, size=6):
    """`batched(global_size)` makes the pipeline; `keys` are those expected in an epoch."""
    ranks = loaders(batched(size), 1)
    expected, _ = run_job(ranks)
    assert len(expected) == len(ranks[0]) > 0
    if keys is not None:
        assert Counter(keys_of(expected)) == Counter(keys)
    for world, workers in (1, 2), (2, 1), (3, 0):
        ranks = loaders(batched(size), world, workers)
        assert {len(loader) for loader in ranks} == {len(expected)}
        assert run_job(ranks)[0] == expected

    cut = len(expected) // 2
    before, state = run_job(loaders(batched(size), 2, 1), cut)
    assert before + run_job(loaders(batched(size), 3, 0, state))[0] == expected
    middle, state = run_job(loaders(batched(4), 2, 0, state), 1)
    rest = [] if state["finished"] else run_job(loaders(batched(5), 1, 0, state))[0]
    assert Counter(keys_of(before + middle + rest)) == Counter(keys_of(expected))
    return expected


def rounds_of(steps, keys):
    """How many rounds each source of a blend has ended. None may repeat a sample within one."""
    seen, rounds = {name: set() for name in keys}, dict.fromkeys(keys, 0)
    for row in (row for step in steps for row in step):
        name = row["__source__"]
        for key in row.get("__keys__") or [row["__key__"]]:
            assert key in keys[name] and key not in seen[name], f"{key} came again too soon"
            seen[name].add(key)
        if len(seen[name]) == len(keys[name]):
            seen[name], rounds[name] = set(), rounds[name] + 1
    return rounds


def check_endless(batched, keys, size=6, steps=16):
    """`check_promises` for a blend. `keys` are those of each source."""
    expected, _ = run_job(loaders(batched(size), 1), steps)
    for world, workers in (1, 2), (2, 1), (3, 0):
        assert run_job(loaders(batched(size), world, workers), steps)[0] == expected

    cut = steps // 2
    before, state = run_job(loaders(batched(size), 2, 1), cut)
    assert before + run_job(loaders(batched(size), 3, 0, state), steps - cut)[0] == expected
    assert valid_rows(loaders(batched(size), 1, 0, state)[0].batch_at(1)) == expected[1]
    middle, state = run_job(loaders(batched(4), 2, 0, state), 1)
    rest, _ = run_job(loaders(batched(5), 1, 0, state), steps)
    assert min(rounds_of(before + middle + rest, keys).values()) >= 1
    return expected
