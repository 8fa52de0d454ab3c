"""A part of a remote dataset costs at most twice the requests and bytes that it needs."""

import tracemalloc

import pytest

from tests.support import traffic

SHARDS, SHARD_BYTES = 16, 25_000_000


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return traffic.MadeUpDataset(tmp_path_factory.mktemp("tiny"), 2048, SHARDS, SHARD_BYTES)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return traffic.MadeUpDataset(tmp_path_factory.mktemp("photos"), 102_400, SHARDS, SHARD_BYTES)


def test_a_full_shuffle_of_a_split_does_not_fetch_its_index_page_by_page(tiny):
    counts, _ = traffic.selected(tiny, traffic.scattered(tiny, 0.1), run=1)
    assert counts["samples"] > 2000 and counts["index requests"] <= 3 * SHARDS


@pytest.mark.parametrize("kind", ["random", "first"])
def test_a_tenth_of_small_samples(tiny, kind):
    numbers = traffic.scattered(tiny, 0.1) if kind == "random" else range(tiny.count // 10)
    counts, least = traffic.selected(tiny, numbers)
    assert counts["cost"] <= 2 * least


@pytest.mark.parametrize("share", [0.5, 0.1, 0.01])
def test_a_random_share_of_large_samples(photos, share):
    counts, least = traffic.selected(photos, traffic.scattered(photos, share))
    assert counts["cost"] <= 2 * least


@pytest.mark.parametrize("kind", ["tiny", "photos"])
def test_buckets(kind, request):
    counts, least = traffic.bucketed(request.getfixturevalue(kind))
    assert counts["cost"] <= 2 * least and counts["index requests"] <= SHARDS
    assert counts["requests"] < counts["samples"] / 2


def test_buckets_are_held_within_a_small_look_ahead_and_say_what_would_do(tiny, caplog):
    batches = traffic.in_buckets(tiny)
    tracemalloc.start()
    try:
        tiny.traffic(batches, lookahead="16MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 45 * 2**20  # 33 to 37 with the plan and the indexes; over 60 with no limit
    enough = caplog.text.partition("lookahead='")[2].partition("'")[0]
    caplog.clear()
    counts, least = traffic.bucketed(tiny, lookahead=enough)
    assert counts["cost"] <= 2 * least and not caplog.text


def test_a_small_look_ahead_does_not_shorten_the_requests_of_unbucketed_data(tiny):
    counts = tiny.traffic(tiny.open().shuffle().batch(traffic.BATCH), lookahead="32MiB")
    assert counts["requests"] < counts["samples"] / 50
