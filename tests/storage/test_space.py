"""One `cache_size` for ranges, indexes and unpacked shards, and locks that are not let go."""

import contextlib
import fcntl
import gc
import gzip
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import wdsload
from tests.support.scripted import ranged, scripted_server
from tests.support.shards import members_of, tar_bytes

FORK = multiprocessing.get_context("fork")
LIMIT = 400_000  # room for three shards
PATIENT = {"deadline": 1e9, "stall_timeout": 1e9}

pytestmark = pytest.mark.timeout(120)


def disk_use(folder):
    return sum(max(p.stat().st_size, p.stat().st_blocks * 512) for p in folder.rglob("*"))


def content(number):
    return bytes([number]) * 90_000


def tar(data):
    return tar_bytes(members_of([("key", {"bin": data})]))


def open_in(cache, urls):
    return wdsload.open(urls, cache_dir=cache, cache_size=LIMIT, storage_options=PATIENT)


def contents(data):
    return [sample["bin"] for sample in data]


def open_and_drop(cache, shards):
    for shard in shards:
        open_in(cache, shard)
        gc.collect(1)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


@pytest.fixture
def shards(tmp_path):
    paths = [tmp_path / f"{number}.tar.gz" for number in range(8)]
    for number, path in enumerate(paths):
        path.write_bytes(gzip.compress(tar(content(number))))
    return paths


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def remote():
    """The URLs of plain shards, whose ranges are cached."""
    files = {f"/{number}.tar": tar(content(number)) for number in range(8)}

    def answer(request):
        return ranged(request, files[request.path]) if request.path in files else (404, {}, b"")

    with scripted_server(answer) as server:
        yield [server.endpoint + path for path in files]


@pytest.fixture
def fast_clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: 500 * now())


@contextlib.contextmanager
def child_that(runs):
    """It is killed when the block ends."""
    child = FORK.Process(target=runs)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


@contextlib.contextmanager
def stuck_unpacking(cache):
    """Gives a shard's URL and content, and a process that waits for the rest of that shard."""
    data = random.Random(0).randbytes(6_000_000)
    packed, ended = gzip.compress(tar(data), 0), threading.Event()

    def answer(request):
        if request.path != "/big.tar.gz":
            return 404, {}, b""
        status, headers, body = whole = ranged(request, packed)
        if request.command == "HEAD" or len(body) < len(packed) or ended.is_set():
            return whole
        request.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(body[:-100_000])
        ended.wait()

    with scripted_server(answer) as server:
        url = f"{server.endpoint}/big.tar.gz"
        with child_that(lambda: open_in(cache, url)) as child:

            def kill():
                child.kill()
                child.join()
                ended.set()

            try:
                wait_until(lambda: list(cache.rglob("*.partial")))
                yield url, data, child.pid, kill
            finally:
                kill()


def test_unpacked_shards_indexes_and_ranges_share_the_limit(cache, shards, remote, caplog):
    (cache / "indexes").mkdir(parents=True)
    (mine := cache / "indexes" / "mine.json").write_bytes(b"")
    for number in [*range(8), *range(2)]:
        for url, kept in (shards[number], "unpacked/*"), (remote[number], "ranges-v1/*/*"):
            assert contents(open_in(cache, url)) == [content(number)]
            assert disk_use(cache) <= LIMIT and list(cache.glob(kept))
            gc.collect(1)
    assert mine.exists() and not caplog.text


def test_the_default_folder_is_bounded_too(cache, shards, monkeypatch):
    monkeypatch.setenv("WDSLOAD_CACHE", str(cache))
    open_and_drop(None, shards)
    assert 90_000 < disk_use(cache) <= LIMIT


def test_an_open_dataset_keeps_its_files_past_the_limit_and_warns_once(
    cache, shards, remote, caplog
):
    data = open_in(cache, shards)
    assert contents(open_in(cache, remote[0])) == [content(0)]
    for shard in shards:
        shard.unlink()  # so that nothing can be made again
    assert contents(data) == [content(number) for number in range(8)]
    assert caplog.text.count("Raise cache_size") == 1
    del data
    gc.collect()
    assert contents(open_in(cache, remote[1])) == [content(1)]
    assert disk_use(cache) <= LIMIT


def test_another_process_keeps_its_files_until_it_is_killed(cache, shards):
    is_open = FORK.Event()
    with child_that(lambda: (open_in(cache, shards[0]), is_open.set(), time.sleep(600))):
        is_open.wait()
        held = [*cache.glob("unpacked/*"), *cache.glob("indexes/*.wdsidx")]
        open_and_drop(cache, shards[1:])
        assert len(held) == 2 and all(path.exists() for path in held)
    open_and_drop(cache, shards[1:])
    assert not any(path.exists() for path in held)
    assert not list(cache.glob("in-use/*"))


def test_what_a_killed_unpacking_left_is_removed_but_not_while_it_runs(cache, shards):
    with stuck_unpacking(cache):
        open_and_drop(cache, shards)
        assert len(list(cache.rglob("*.partial"))) == 1
    open_and_drop(cache, shards)
    assert not list(cache.rglob("*.partial"))


def test_a_wait_for_a_stuck_indexer_is_logged_and_ends_with_it(cache, caplog, fast_clock):
    with ThreadPoolExecutor() as pool, stuck_unpacking(cache) as (url, data, pid, kill):
        waiter = pool.submit(open_in, cache, url)
        wait_until(lambda: caplog.text)
        assert f"process {pid} on" in caplog.text and "big.tar.gz" in caplog.text
        kill()
        assert contents(waiter.result()) == [data]


def test_a_stopped_writer_is_named_once_and_waited_for_once(
    cache, remote, caplog, fast_clock, monkeypatch
):
    first, second = (open_in(cache, url) for url in remote[:2])
    with open(cache / "ranges-v1" / "total") as total:
        fcntl.flock(total, fcntl.LOCK_EX)
        assert contents(first) == [content(0)]
        monkeypatch.setattr(time, "monotonic", lambda: 0)  # a second wait would never end
        assert contents(second) == [content(1)]
        assert not list(cache.glob("ranges-v1/*/*"))
    assert caplog.text.count("is held by process") == 1
    assert contents(first) == [content(0)] and list(cache.glob("ranges-v1/*/*"))
