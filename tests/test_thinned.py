"""Thinned remote data costs at most twice the requests and bytes that its selection needs."""

import pytest

from tests.support import thinned
from wdsload.read.remote import RemoteReader

SHARDS, SHARD_BYTES = 16, 25_000_000


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return thinned.MadeUpDataset(tmp_path_factory.mktemp("tiny"), 2048, SHARDS, SHARD_BYTES)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return thinned.MadeUpDataset(tmp_path_factory.mktemp("photos"), 102_400, SHARDS, SHARD_BYTES)


def test_a_full_shuffle_of_a_split_does_not_fetch_its_index_page_by_page(tiny):
    counts, _ = thinned.selected(tiny, thinned.scattered(tiny, 0.1), run=1)
    assert counts["samples"] > 2000 and counts["index requests"] <= 3 * SHARDS


@pytest.mark.parametrize("kind", ["random", "first"])
def test_a_tenth_of_small_samples(tiny, kind):
    numbers = thinned.scattered(tiny, 0.1) if kind == "random" else range(tiny.count // 10)
    counts, least = thinned.selected(tiny, numbers)
    assert counts["cost"] <= 2 * least


@pytest.mark.parametrize("share", [0.5, 0.1, 0.01])
def test_a_random_share_of_large_samples(photos, share):
    counts, least = thinned.selected(photos, thinned.scattered(photos, share))
    assert counts["cost"] <= 2 * least


@pytest.mark.parametrize("kind", ["tiny", "photos"])
def test_buckets(kind, request):
    counts, least = thinned.bucketed(request.getfixturevalue(kind))
    assert counts["cost"] <= 2 * least and counts["index requests"] <= SHARDS
    assert counts["requests"] < counts["samples"] / 2


def test_buckets_are_held_within_a_small_look_ahead_and_say_what_would_do(
    tiny, monkeypatch, caplog
):
    held, finish = [], RemoteReader._finish
    monkeypatch.setattr(RemoteReader, "_finish", lambda r, p: (held.append(r._held), finish(r, p)))
    thinned.bucketed(tiny, lookahead="16MiB")
    assert max(held) < 1.25 * 16 * 2**20
    enough = caplog.text.partition("lookahead='")[2].partition("'")[0]
    caplog.clear()
    counts, least = thinned.bucketed(tiny, lookahead=enough)
    assert counts["cost"] <= 2 * least and not caplog.text


def test_a_small_look_ahead_does_not_shorten_the_requests_of_unbucketed_data(tiny):
    counts = tiny.traffic(lambda data: data.shuffle().batch(thinned.BATCH), lookahead="32MiB")
    assert counts["requests"] < counts["samples"] / 50
