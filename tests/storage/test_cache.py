import errno
import multiprocessing
import os
import random
import shutil
import signal

import numpy as np
import pytest

from tests.support.scripted import scripted_server
from wdsload.storage import Fetched, Store
from wdsload.storage.cache import ranges
from wdsload.storage.cache.ranges import DiskCache, parse_size

FORK = multiprocessing.get_context("fork")


def disk_use(folder):
    return sum(max(p.stat().st_size, p.stat().st_blocks * 512) for p in folder.rglob("*"))


@pytest.fixture
def store(proxy, tmp_path):
    return Store(proxy.options | {"stall_timeout": 30}, cache_dir=tmp_path / "cache")


def test_sizes_may_be_written_with_units():
    sizes = [7, 1e9, "10GB", "1.5 kb", "2MiB", "12"]
    assert list(map(parse_size, sizes)) == [7, 10**9, 10**10, 1500, 2 << 20, 12]


def test_other_cuts_of_fetched_bytes_need_no_request(store, proxy, url, data):
    for start in range(0, len(data), 300_000):
        store.read_range(url, start, start + 300_000, identity="a")
    assert proxy.totals()["bytes"] == len(data)
    later = Store(store.options, cache_dir=store.cache_dir)
    for start, stop in [(0, 5), (299_999, 700_000), (950_000, 2**50)]:
        assert later.read_range(url, start, stop, identity="a") == (data[start:stop], len(data))
    assert later.counters()["requests"] == 0


def test_only_needed_bytes_that_are_missing_are_fetched(store, proxy, url, data):
    store.read_range(url, 0, 100, identity="a")
    store.read_range(url, 200, 300, identity="a")
    got = store.read_range(url, 50, 250, identity="a", needed=np.array([[50, 100], [200, 250]]))
    assert (got.data[:50], got.data[150:]) == (data[50:100], data[200:250])
    assert store.read_range(url, 50, 250, identity="a").data == data[50:250]
    assert [request.range for request in proxy.log] == [(0, 100), (200, 300), (100, 200)]


def test_refresh_replaces_bad_bytes(store, proxy, url, data):
    proxy.script("garbled")
    assert store.read_range(url, 0, 100, identity="a").data != data[:100]
    assert store.read_range(url, 0, 100, identity="a", refresh=True).data == data[:100]
    assert store.read_range(url, 0, 100, identity="a").data == data[:100]
    assert len(proxy.log) == 2


def test_a_whole_download_is_cached_for_other_processes(store, proxy, url, data):
    proxy.ignore_range = True
    store.read_range(url, 10, 20, identity="a")
    assert Store(store.options, cache_dir=store.cache_dir).read_range(
        url, 0, len(data), identity="a"
    ) == (data, len(data))
    assert len(proxy.log) == 1


def test_buckets_endpoints_and_versions_are_kept_apart(tmp_path):
    def answer(request):
        return 200, {}, f"{request.headers['Host']}{request.path} {version}".encode()

    seen = set()
    with scripted_server(answer) as first, scripted_server(answer) as second:
        for server in (first, second):
            store = Store({"endpoint_url": server.endpoint, "anon": True}, cache_dir=tmp_path)
            for bucket, version in [("one", "a"), ("two", "a"), ("one", "b")]:
                url = f"s3://{bucket}/train-000000.tar"
                seen.add(bytes(store.read_range(url, 0, 99, identity=version).data))
    assert len(seen) == 6


def test_survives_deletion_and_files_cut_short(store, url, data, tmp_path):
    def cut_short(folder):
        for extent in folder.glob("*/*/*"):
            os.truncate(extent, 10)

    for damage in (shutil.rmtree, cut_short):
        store.read_range(url, 0, 5000, identity="a")
        damage(tmp_path / "cache")
        requests = store.counters()["requests"]
        for _ in range(2):
            assert store.read_range(url, 0, 5000, identity="a").data == data[:5000]
        assert store.counters()["requests"] == requests + 1


def test_a_full_disk_costs_one_warning(store, url, data, tmp_path, monkeypatch, caplog):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ranges.os, "rename", no_space)
    for _ in range(2):
        assert store.read_range(url, 0, 5000, identity="a").data == data[:5000]
    assert caplog.text.count("No space left") == 1
    assert not list(tmp_path.rglob("*.partial"))


def test_a_kill_during_a_write_leaves_a_working_cache(tmp_path):
    def die_while_writing():
        os.rename = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        DiskCache(tmp_path, 100_000).add("k", 0, Fetched(bytes(50_000), 50_000))

    child = FORK.Process(target=die_while_writing)
    child.start()
    child.join()
    disk = DiskCache(tmp_path, 100_000)
    assert child.exitcode == -signal.SIGKILL and disk.read("k", 0, 50_000, None) is None
    disk.add("k", 0, Fetched(b"x" * 50_000, 50_000))
    assert disk.read("k", 0, 50_000, None).data == b"x" * 50_000
    assert disk_use(tmp_path) <= 100_000


def test_processes_share_one_bound_and_read_only_right_bytes(tmp_path, data, monkeypatch):
    monkeypatch.setattr(ranges, "_REGION", 100_000)

    def churn(seed):
        disk, draw, hits = DiskCache(tmp_path, 500_000), random.Random(seed), 0
        for _ in range(300):
            start = draw.randrange(len(data) - 30_000)
            stop = start + draw.randrange(1, 30_000)
            cached = disk.read("k", start, stop, None)
            if cached and cached.missing is None:
                assert cached.data == data[start:stop]
                hits += 1
            disk.add("k", start, Fetched(data[start:stop], len(data)))
        assert hits

    children = [FORK.Process(target=churn, args=(seed,)) for seed in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    assert 250_000 < disk_use(tmp_path) <= 500_000


def test_evicts_what_was_used_longest_ago_and_nothing_that_is_not_its_own(tmp_path):
    (tmp_path / "mine").write_bytes(bytes(10**6))
    disk = DiskCache(tmp_path, 300_000)
    for key in ("a", "b"):
        disk.add(key, 0, Fetched(bytes(100_000), 100_000))
    for extent in tmp_path.glob("*/*/*"):
        os.utime(extent, (0, 0))
    disk.read("a", 0, 1, None)
    disk.add("c", 0, Fetched(bytes(100_000), 100_000))
    assert [key for key in "abc" if disk.read(key, 0, 1, None)] == ["a", "c"]
    assert (tmp_path / "mine").exists()
