import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsload.plan.order import ShuffledRuns, run_length
from wdsload.plan.permutation import Permutation
from wdsload.plan.schedule import Bucket, Schedule, Stretch

quick = settings(derandomize=True, max_examples=200, deadline=None)
orders = st.fixed_dictionaries(
    {
        "seed": st.none() | st.integers(0, 3),
        "run": st.sampled_from([1, 2, 7, 1000]),
        "is_permuted": st.booleans(),
        "is_shared": st.booleans(),
        "is_sticky": st.booleans(),
        "epoch": st.integers(0, 2),
    }
)
counts = st.lists(st.integers(0, 3) | st.integers(0, 150), min_size=1, max_size=3)


def buckets_of(counts):
    starts = np.cumsum([0, *counts])
    return [Bucket(count, at, np.arange(count) + starts[at]) for at, count in enumerate(counts)]


def schedule_of(buckets, sizes, is_shared, is_sticky, **options):
    """If it is shared, the third bucket keeps to itself."""
    if is_sticky and options["seed"] is not None:
        fixed = [ShuffledRuns(bucket.count, options["run"], 0) for bucket in buckets]
        return Schedule(buckets, sizes, fixed=fixed, **options)
    return Schedule(buckets, sizes, sharing=range(min(len(buckets), 2) * is_shared), **options)


def job(schedule, world, rows=10):
    """Each step as (bucket, valid entries in rank order, rows on each rank)."""
    per_rank = []
    for rank in range(world):
        steps = []
        for window in schedule.windows(rank, world, rows):
            cuts = np.cumsum(window.sizes)[:-1]
            parts = np.split(window.entries, cuts), np.split(window.valid, cuts), window.buckets
            steps += zip(*parts, strict=True)
        assert len(steps) == len(schedule)
        per_rank.append(steps)
    joined = []
    for step in zip(*per_rank, strict=True):
        assert len({(len(entries), bucket) for entries, _, bucket in step}) == 1
        valid = [entry for entries, valid, _ in step for entry in entries[valid].tolist()]
        assert len(step[0][0]) == -(-len(valid) // world), "more padding than needed"
        assert {entry for entries, _, _ in step for entry in entries.tolist()} == set(valid)
        joined.append((step[0][2], valid))
    return joined


def entries_of(steps):
    return [entry for _, entries in steps for entry in entries]


@quick
@given(counts, st.integers(1, 5), st.integers(1, 8), orders)
def test_an_epoch_yields_each_entry_once_in_equal_steps(counts, size, world, order):
    schedule = schedule_of(buckets_of(counts), [size * world] * len(counts), **order)
    assert sorted(entries_of(job(schedule, world))) == list(range(sum(counts)))
    assert len(schedule) == sum(-(-count // (size * world)) for count in counts)


@quick
@given(counts, st.sampled_from([12, 24]), st.integers(1, 90), st.booleans(), orders)
def test_batches_are_the_same_at_any_world_size(counts, size, rows, drop_last, order):
    schedule = schedule_of(buckets_of(counts), [size] * len(counts), drop_last=drop_last, **order)
    expected = job(schedule, 1)
    assert all(job(schedule, world, rows) == expected for world in (2, 3, 4, 12))
    if drop_last:
        assert len(entries_of(expected)) == sum(count - count % size for count in counts)


@quick
@given(counts, st.lists(st.tuples(st.integers(1, 9), st.floats(0, 1)), max_size=4), orders)
def test_resuming_at_other_sizes_gives_the_rest_once(counts, stops, order):
    buckets, history, seen = buckets_of(counts), [], []
    for size, share in [*stops, (5, 1)]:
        sizes = tuple(size + at for at in range(len(counts)))
        steps = job(schedule_of(buckets, sizes, history=history, **order), 1)
        taken = int(share * len(steps))
        seen += entries_of(steps[:taken])
        if history and history[-1].sizes == sizes:
            history[-1] = Stretch(sizes, history[-1].steps + taken)
        elif taken:
            history.append(Stretch(sizes, taken))
        assert job(schedule_of(buckets, sizes, history=history, **order), 1) == steps[taken:]
    assert sorted(seen) == list(range(sum(counts)))


@pytest.mark.parametrize("count", [0, 1, 2, 1000, 2**16, 2**16 + 1, 200_003])
def test_a_permutation_is_one(count):
    assert np.array_equal(np.sort(Permutation(count, 5).at(np.arange(count))), np.arange(count))


def test_a_large_permutation_scatters_neighbours():
    values = Permutation(10**12, 1).at(np.arange(20_000)) / 10**12
    assert np.histogram(values, 10, (0, 1))[0].min() > 1800
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.03


def test_runs_keep_neighbours_together_and_move_each_epoch():
    starts = set()
    for key in range(5):
        order = ShuffledRuns(1003, 10, key).at(np.arange(1003))
        assert (np.diff(order[:1000].reshape(-1, 10)) % 1003 == 1).all()
        starts.add(order[0] % 10)
    assert len(starts) > 1


@pytest.mark.parametrize(("count", "run"), [(1, 1), (1003, 10), (1000, 10), (5, 9), (200_003, 2)])
def test_an_entrys_place_among_runs_is_found(count, run):
    runs = ShuffledRuns(count, run, 3)
    assert np.array_equal(runs.place(runs.at(np.arange(count))), np.arange(count))


def test_a_batch_of_class_sorted_data_is_as_varied_as_a_full_shuffle():
    def classes(run):
        steps = Schedule([Bucket(100_000)], [128], seed=0, run=run).steps(0, 100, 0, 1)
        return np.mean([len(set(row // 500)) for row in steps.entries.reshape(100, 128)])

    assert classes(20) > 0.97 * classes(1) > 90


@pytest.mark.parametrize(("count", "size"), [(100_000, 128), (100_000, 4096), (5_000, 96)])
def test_no_batch_holds_much_of_a_permuted_run(count, size):
    schedule = Schedule([Bucket(count)], [size], seed=0, run=680, is_permuted=True)
    for _, entries in job(schedule, 1, 10**5):
        # Two runs that were neighbours can meet by chance, but a run gives a batch one sample.
        assert np.count_nonzero(np.diff(np.sort(entries)) == 1) <= len(entries) / 8


def test_a_permuted_lane_keeps_to_a_run_but_not_to_its_order():
    schedule = Schedule([Bucket(10**6)], [128], seed=0, run=680, is_permuted=True)
    lane = schedule.steps(0, 680, 0, 128).entries
    assert np.array_equal(np.sort(lane), lane.min() + np.arange(680))
    assert abs(np.diff(lane)).min() > 200


def test_one_seed_does_not_replay_another_an_epoch_later():
    def first(seed, epoch):
        return job(Schedule([Bucket(50)], [50], seed=seed, epoch=epoch), 1)

    assert first(1, 0) != first(0, 1) != first(0, 0)


def test_the_run_length_follows_the_size_of_the_data():
    assert run_length(2000, 256 * 2**20) == 1
    assert run_length(10**6, 10**6 * 110_000) == 19
    assert run_length(1000, 1000 * 5 * 10**6) == 1
