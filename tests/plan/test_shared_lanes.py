import numpy as np
import pytest
import xxhash

from tests.plan.test_schedule import entries_of, job
from wdsload.plan.hashing import scramble
from wdsload.plan.schedule import Bucket, Schedule, Stretch
from wdsload.plan.shared_lanes import sharing_buckets

COUNT = 200_000
AT_RANDOM = (scramble(np.arange(COUNT), 0) % np.uint64(20)).astype(int)


def members_of(owners):
    return np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])


def schedule_of(owners, size, run=100, **options):
    members = members_of(owners)
    order = {"seed": 1, "run": run, "is_permuted": True, "sharing": sharing_buckets(members, run)}
    buckets = [Bucket(len(own), at, own) for at, own in enumerate(members)]
    sizes = [size(at) if callable(size) else size for at in range(len(buckets))]
    return Schedule(buckets, sizes, **order | options)


@pytest.mark.parametrize(
    ("owners", "run", "expected"),
    [
        (AT_RANDOM, 1000, range(20)),
        (AT_RANDOM, 20, range(20)),
        (AT_RANDOM, 10**30, range(20)),
        (AT_RANDOM, 4, []),  # samples so large that a request for each adds little
        (np.sort(AT_RANDOM), 1000, []),
        (np.where(np.arange(COUNT) < COUNT // 4, 0, AT_RANDOM + 1), 1000, range(1, 21)),
        (np.where(AT_RANDOM < 18, 0, AT_RANDOM - 17), 1000, range(3)),  # one holds nearly all
        (np.arange(COUNT) % 50_000 == 7, 1000, []),
    ],
)
def test_only_scattered_buckets_share(owners, run, expected):
    assert sharing_buckets(members_of(owners.astype(int)), run) == list(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"is_permuted": False}, "82f02daad270ff25"),
        ({"sharing": ()}, "de94cdfb0dbe69a6"),
        ({}, "4d3830c889d4fe73"),
    ],
)
def test_each_order_that_a_state_can_name_stays_the_same(options, expected):
    history = [Stretch((32,) * 20, 900), Stretch((48,) * 20, 7)]
    schedule = schedule_of(AT_RANDOM, 48, epoch=2, history=history, **options)
    entries = schedule.steps(0, len(schedule), 1, 4).entries
    assert xxhash.xxh64_hexdigest(entries.tobytes()) == expected


def test_many_eras_give_each_entry_once_across_a_change_of_sizes():
    first = job(schedule_of(AT_RANDOM, lambda at: 60 + 4 * at, run=20), 2, COUNT)
    history = [Stretch(tuple(range(60, 140, 4)), 700)]
    steps = first[:700] + job(schedule_of(AT_RANDOM, 90, run=20, history=history), 3, COUNT)
    assert sorted(entries_of(first)) == sorted(entries_of(steps)) == list(range(COUNT))
    assert all((AT_RANDOM[entries] == bucket).all() for bucket, entries in steps)


@pytest.mark.parametrize("history", [[], [Stretch((100,) * 20, 600)]])
def test_a_rank_keeps_to_its_own_runs_and_is_soon_done_with_each(history):
    schedule = schedule_of(AT_RANDOM, 64, history=history)
    entries = schedule.steps(0, len(schedule) - 20, 2, 4).entries
    order = entries.argsort()
    is_near = np.diff(entries[order]) == 1
    assert is_near.mean() > 0.7
    assert np.median(abs(np.diff(order))[is_near]) < 16 * 100


def test_a_batch_is_nearly_as_varied_as_a_full_shuffles_from_start_to_end():
    def places(**options):
        schedule = schedule_of(AT_RANDOM, 64, drop_last=True, **options)
        runs = schedule.steps(0, len(schedule), 0, 1).entries.reshape(-1, 64) // 100
        return np.array([len(set(batch)) for batch in runs.tolist()])

    shared, full = places(), places(is_permuted=False, run=1).mean()
    assert min(shared[:50].mean(), shared.mean(), shared[-50:].mean()) > 0.85 * full


def test_buckets_take_turns_in_no_fixed_order_and_epochs_differ():
    first, second = (schedule_of(AT_RANDOM, 64, epoch=at).steps(0, 400, 0, 1) for at in (0, 1))
    assert np.mean(np.equal(first.buckets[20:], first.buckets[:-20])) < 0.2
    assert len(np.intersect1d(first.entries, second.entries)) < 0.2 * len(first.entries)
