"""The arithmetic of blends, with no files."""

import json
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsload.format.state import position_in, state_of
from wdsload.plan.blend.position import BlendSetting
from wdsload.plan.blend.rounds import PoolRecord
from wdsload.plan.blend.steps import Contents, SourceRecord

quick = settings(derandomize=True, max_examples=60, deadline=None)


def records(pools, weights, size, run=1):
    """`pools` are each source's counts, one for each bucket."""
    return [
        SourceRecord(
            name,
            Fraction(weight) / sum(weights.values()),
            run,
            run > 1,
            Contents("", "", (), (sum(pools[name]),)),
            tuple(PoolRecord(count, size * (at + 1)) for at, count in enumerate(pools[name])),
        )
        for name, weight in sorted(weights.items())
    ]


def job(setting, first, stop, world=1):
    """Each step's valid rows in rank order, as (source, round, pool, member)."""
    steps = [[] for _ in range(first, stop)]
    for rank in range(world if steps else 0):
        drawn = setting.blending.steps(first, stop, rank, world)
        names = [setting.sources[at].name for at in drawn.sources]
        numbers = (each.tolist() for each in (drawn.rounds, drawn.pools, drawn.members))
        owners = np.arange(len(steps)).repeat(drawn.sizes)
        for step, is_valid, *row in zip(owners, drawn.valid, names, *numbers, strict=True):
            steps[step] += [tuple(row)] * bool(is_valid)
    return steps


def saved_and_loaded(position):
    return position_in(json.loads(json.dumps(state_of(position))), position, (), None)


stints = st.tuples(
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 20), min_size=1),  # weights
    st.sampled_from([(1, 1), (2, 2), (6, 3), (7, 1)]),  # global size and world
    st.integers(0, 25),  # steps
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 15), max_size=1),  # growth
)


@quick
@given(
    st.lists(st.integers(1, 60), min_size=3, max_size=3),
    st.lists(stints, min_size=1, max_size=6),
    st.sampled_from([1, 4]),
    st.sampled_from(["rows", "buckets"]),
)
def test_no_chain_of_changes_repeats_or_loses_a_sample(counts, chain, run, kind):
    pools = {
        name: [count] + [5] * (kind != "rows") for name, count in zip("abc", counts, strict=True)
    }
    setting, step, seen, rounds = None, 0, defaultdict(set), defaultdict(int)
    for weights, (size, world), steps, growth in chain:
        for name, added in growth.items():
            if name in weights:
                pools[name] = [pools[name][0] + added, *pools[name][1:]]
                pools[name] += [added] * (kind != "rows" and added < 4)
        wanted = records(pools, weights, size, run)
        setting = setting.changed(step, wanted, kind) if setting else BlendSetting(wanted, 3, kind)
        taken = job(setting, step, step + steps, world)
        assert taken[steps // 2 :] == job(setting, step + steps // 2, step + steps)
        for name, number, pool, member in (row for rows in taken for row in rows):
            assert number == rounds[name]
            assert (pool, member) not in seen[name]
            assert 0 <= member < pools[name][pool]
            seen[name].add((pool, member))
            if len(seen[name]) == sum(pools[name]):
                seen[name], rounds[name] = set(), number + 1
        step += steps
        setting = saved_and_loaded(setting.position(step)).setting


def counts_by_step(setting, first, steps):
    drawn = setting.blending.steps(first, first + steps, 0, 1)
    counts = np.zeros((steps + 1, len(setting.sources)))
    np.add.at(counts, (np.arange(steps).repeat(drawn.sizes) + 1, drawn.sources), 1)
    return counts.cumsum(0), np.array([float(source.share) for source in setting.sources])


@quick
@given(
    st.lists(st.integers(1, 1000), min_size=2, max_size=8),
    st.sampled_from([1, 8, 32, 100]),
    st.sampled_from([0, 10**9]),
)
def test_any_ten_steps_hold_each_share_to_within_two_samples(weights, size, first):
    weights = {str(at): weight for at, weight in enumerate(weights)}
    sources = records(dict.fromkeys(weights, (10**9,)), weights, size, 1000)
    running, shares = counts_by_step(BlendSetting(sources, 0, "rows"), first, 300)
    assert abs(running[10:] - running[:-10] - 10 * size * shares).max() <= 2


@pytest.mark.parametrize("weights", [[9, 1], [5, 3, 2], [7, 1, 1, 1], [20] + [1] * 20])
@pytest.mark.parametrize("kind", ["buckets", "whole-buckets"])
def test_with_buckets_running_shares_hold_to_a_batch_for_each(weights, kind):
    weights = {f"{at:02}": weight for at, weight in enumerate(weights)}
    pools = {name: [500 + 37 * int(name), 90, 2000] for name in weights}
    running, shares = counts_by_step(BlendSetting(records(pools, weights, 8), 0, kind), 0, 1000)
    errors = abs(running - running.sum(1, keepdims=True) * shares).max(0)
    assert errors[1:].max() <= 8 + 16 + 24
    assert errors[0] <= (8 + 16 + 24) * (1 if len(weights) < 10 else 1.5)


@settings(quick, max_examples=20)
@given(
    st.lists(stints, min_size=2, max_size=4),
    st.sampled_from(["buckets", "whole-buckets"]),
    st.sampled_from([30, 3000]),
)
def test_with_buckets_shares_hold_through_any_changes(cycle, kind, count):
    pools = {name: [count, count + 7, 2 * count] for name in "abc"}
    setting, step, owed = None, 0, defaultdict(float)
    for weights, _, steps, growth in cycle * 10:
        for name in growth.keys() & weights.keys():
            pools[name] = [pools[name][0] + growth[name], *pools[name][1:]]
        wanted, steps = records(pools, weights, 2), steps // 4 + 1
        setting = setting.changed(step, wanted, kind) if setting else BlendSetting(wanted, 3, kind)
        names = [name for rows in job(setting, step, step + steps) for name, *_ in rows]
        for source in wanted:
            owed[source.name] += len(names) * source.share - names.count(source.name)
        step += steps
        setting = saved_and_loaded(setting.position(step)).setting
    assert max(map(abs, owed.values())) <= 1.5 * (2 + 4 + 6)


def test_each_rank_has_its_share_of_each_source_and_reads_whole_runs():
    sources = records({"a": [10**7], "b": [10**7]}, {"a": 9, "b": 1}, 128, 100)
    drawn = BlendSetting(sources, 0, "rows").blending.steps(0, 1000, 3, 4)
    assert 0.05 < drawn.sources.mean() < 0.15
    stored = np.sort(drawn.members + drawn.sources * 10**8)
    assert np.count_nonzero(np.diff(stored) > 10) < 1.5 * len(stored) / 100
