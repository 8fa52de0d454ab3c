"""One `cache_size` for ranges, indexes and unpacked shards, and locks that are not let go."""

import contextlib
import gzip
import multiprocessing
import os
import signal
import threading
import time

import pytest

from tests.support.shards import members_of, opened, samples_of, tar_bytes
from wdsload.dataset.indexer import in_cache
from wdsload.storage import Fetched, Store
from wdsload.storage.cache import space
from wdsload.storage.cache.ranges import DiskCache

FORK = multiprocessing.get_context("fork")
LIMIT = 400_000  # room for three shards


def disk_use(folder):
    return sum(max(p.stat().st_size, p.stat().st_blocks * 512) for p in folder.rglob("*"))


def samples(number):
    return [(f"s{number}", {"bin": bytes([number]) * 90_000})]


@pytest.fixture
def shards(tmp_path):
    paths = [tmp_path / f"{number}.tar.gz" for number in range(8)]
    for number, path in enumerate(paths):
        path.write_bytes(gzip.compress(tar_bytes(members_of(samples(number)))))
    return paths


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def open_in(cache, urls):
    return opened(urls, Store(cache_dir=cache, cache_size=LIMIT))


@contextlib.contextmanager
def stopped_child(enter):
    """A process that was stopped within the block that `enter()` gives."""

    def run():
        with enter():
            os.kill(os.getpid(), signal.SIGSTOP)

    child = FORK.Process(target=run)
    child.start()
    try:
        os.waitpid(child.pid, os.WUNTRACED)
        yield child
    finally:
        child.kill()
        child.join()


def test_unpacked_shards_indexes_and_ranges_share_the_limit(cache, shards, caplog):
    (cache / "indexes").mkdir(parents=True)
    (mine := cache / "indexes" / "mine.json").write_bytes(b"")
    ranges = DiskCache(str(cache), LIMIT)
    for number, shard in enumerate(shards * 2):
        assert samples_of(open_in(cache, shard)) == samples(number % 8)
        assert disk_use(cache) <= LIMIT
        ranges.add(f"k{number}", 0, Fetched(bytes(50_000), 50_000))
        assert ranges.read(f"k{number}", 0, 50_000, None) and disk_use(cache) <= LIMIT
    assert mine.exists() and not caplog.text


def test_the_default_folder_is_bounded_too(cache, shards, monkeypatch):
    monkeypatch.setenv("WDSLOAD_CACHE", str(cache))
    for shard in shards:
        opened(shard, Store(cache_size=LIMIT))
    assert disk_use(cache) <= LIMIT


def test_an_open_dataset_keeps_its_files_past_the_limit_and_warns_once(cache, shards, caplog):
    dataset = open_in(cache, shards)
    DiskCache(str(cache), LIMIT).add("k", 0, Fetched(bytes(50_000), 50_000))
    for shard in shards:
        shard.unlink()  # so that nothing can be made again
    assert samples_of(dataset) == [each for number in range(8) for each in samples(number)]
    assert caplog.text.count("Raise cache_size") == 1
    del dataset
    DiskCache(str(cache), LIMIT).add("k", 0, Fetched(bytes(50_000), 50_000))
    assert disk_use(cache) <= LIMIT


def test_another_process_keeps_its_files_until_it_is_killed(cache, shards):
    with stopped_child(lambda: contextlib.nullcontext(open_in(cache, shards[0]))):
        held = [*cache.glob("unpacked/*"), *cache.glob("indexes/*.wdsidx")]
        for shard in shards[1:]:
            open_in(cache, shard)
        assert len(held) == 2 and all(path.exists() for path in held)
    for shard in shards[1:]:
        open_in(cache, shard)
    assert not any(path.exists() for path in held)
    assert not list(cache.glob("in-use/*"))


def test_what_a_killed_unpacking_left_is_removed_but_not_while_it_runs(cache, shards):
    @contextlib.contextmanager
    def unpacking():
        with in_cache._locked(Store(cache_dir=cache), str(shards[0]), True, None) as scratch:
            scratch.write_bytes(b"half")
            yield

    with stopped_child(unpacking):
        for shard in shards[1:]:
            open_in(cache, shard)
        assert len(list(cache.rglob("*.partial"))) == 1
    for shard in shards[1:]:
        open_in(cache, shard)
    assert not list(cache.rglob("*.partial"))


def test_a_wait_for_a_stopped_indexer_is_logged_and_ends_with_it(
    cache, shards, caplog, monkeypatch
):
    monkeypatch.setattr(in_cache, "_WARN_SECONDS", 0.1)
    store, found = Store(cache_dir=cache), []
    waiter = threading.Thread(target=lambda: found.extend(samples_of(opened(shards[0], store))))
    with stopped_child(lambda: in_cache._locked(store, str(shards[0]), True, None)) as child:
        waiter.start()
        while not caplog.text:
            time.sleep(0.02)
    waiter.join()
    assert f"process {child.pid} on" in caplog.text and "0.tar.gz" in caplog.text
    assert found == samples(0)


@pytest.mark.timeout(20)
def test_a_stopped_writer_is_named_once_and_waited_for_once(cache, caplog, monkeypatch):
    monkeypatch.setattr(space, "_LOCK_WAIT", 0.1)
    ranges = DiskCache(str(cache), LIMIT)
    with stopped_child(lambda: space.space_of(str(cache), LIMIT).turn()) as child:
        ranges.add("k", 0, Fetched(b"x", 1))
        monkeypatch.setattr(space, "_LOCK_WAIT", 900)
        ranges.add("k", 0, Fetched(b"x", 1))
        assert ranges.read("k", 0, 1, None) is None
    assert caplog.text.count(f"held by process {child.pid} on") == 1
    ranges.add("k", 0, Fetched(b"x", 1))
    assert ranges.read("k", 0, 1, None).data == b"x"
