"""The lease, on storage that is awkward for it."""

import errno
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash

import wdsload
from tests.support.buckets import mock_bucket
from tests.support.scripted import scripted_server
from tests.support.shards import members_of, numbered, tar_bytes
from wdsload.job.process import process_name
from wdsload.storage import Store
from wdsload.write import lease
from wdsload.write.lease import Lease


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", ["x?sig=x", "run[1]"])
def test_an_index_dir_may_look_like_a_pattern(tmp_path, name):
    (shard := tmp_path / "a.tar").write_bytes(tar_bytes(members_of(numbered(3))))
    assert len(wdsload.open(shard, index_dir=f"memory://{tmp_path.name}/{name}")) == 3


def test_a_name_like_a_pattern_is_written_and_removed_alone(tmp_path):
    store, folder = Store(), f"memory://{tmp_path.name}"
    for name in "a1", "a[1]", "a*":
        store.write(f"{folder}/{name}", name.encode())
    assert store.read(f"{folder}/a[1]") == b"a[1]"
    for name in "a[1]", "a*":
        store.remove(f"{folder}/{name}")
    assert list(store.list(folder, recursive=True)) == [f"{folder}/a1"]


def test_a_lease_needs_no_right_to_delete():
    def answer(request):
        if request.command == "PUT":
            files[request.path] = request.body
        elif request.command == "DELETE":
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        elif request.path not in files:
            return 404, {}, b""
        return 200, {}, files[request.path] if request.command == "GET" else b""

    files = {}
    with scripted_server(answer) as server:
        store = Store({"endpoint_url": server.endpoint, "key": "a", "secret": "b"})
        first, second = (Lease(store, "s3://bucket/lock") for _ in range(2))
        assert first.try_acquire() and not second.try_acquire()
        first.release()
        assert second.try_acquire()
        second.release()


@pytest.mark.parametrize("conditions", ["kept", "ignored", "refused"])
def test_a_condition_is_trusted_only_once_it_has_been_seen_to_hold(conditions):
    with mock_bucket(conditions=conditions) as bucket:
        store = Store(bucket.options)
        assert store.has_conditional_writes(bucket.url) == (conditions == "kept")
        assert not bucket.objects


@pytest.mark.parametrize("storage", ["disk", "s3"])
@pytest.mark.parametrize("left", [[], ["lock"], ["lock", "its heir"]])
def test_of_many_exactly_one_takes_a_free_lease_or_a_dead_holders(request, tmp_path, storage, left):
    s3 = request.getfixturevalue("s3") if storage == "s3" else None
    store, folder = (Store(s3.options), s3.url()) if s3 else (Store(), str(tmp_path))
    url = name = f"{folder}/lock"
    for token in left:
        store.write(name, dead := json.dumps({"token": token, "process": process_name()}).encode())
        name = f"{url}.{xxhash.xxh3_64_hexdigest(dead)}.heir"
    leases, barrier = [Lease(store, url) for _ in range(8)], threading.Barrier(8, timeout=60)
    with ThreadPoolExecutor(8) as pool:  # all have seen it free before any takes it
        won = list(pool.map(lambda each: each.try_acquire(lambda: barrier.wait() >= 0), leases))
    assert sum(won) == 1 and won == [each.is_held() for each in leases]
    leases[won.index(True)].release()
    assert store.list(folder) == {}


def test_one_passing_error_does_not_rule_out_conditional_writes(tmp_path, monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(os, "link", link)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    link = os.link
    monkeypatch.setattr(os, "link", fail_once)
    assert Store().has_conditional_writes(str(tmp_path))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("slow", ["conditional", "door"])
@pytest.mark.parametrize("found", ["free", "a dead holder's"])
def test_rivals_with_and_without_conditional_writes_exclude_each_other(
    tmp_path, monkeypatch, slow, found
):
    """One has found the lock free, and writes only once the other has finished, or waits."""

    def held_up(write):
        def late(target, data):
            if target == url:
                is_about_to_write.set()
                assert may_write.wait(60)
            return write(target, data)

        return late

    url, stores = str(tmp_path / "lock"), {"conditional": Store(), "door": Store()}
    if found != "free":
        Store().write(url, json.dumps({"token": "dead", "process": process_name()}).encode())
    is_about_to_write, may_write, pause = threading.Event(), threading.Event(), lease.pause
    monkeypatch.setattr(lease, "pause", lambda since: (may_write.set(), pause(since)))
    stores["door"].has_conditional_writes = lambda folder: False
    store = stores.pop(slow)
    store.write, store.write_new = held_up(store.write), held_up(store.write_new)
    leases = Lease(store, url), Lease(*stores.values(), url)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(leases[0].try_acquire)
        assert is_about_to_write.wait(60)
        second = leases[1].try_acquire()
        may_write.set()
        won = [first.result(), second]
    assert sum(won) == 1 and won == [each.is_held() for each in leases]
    leases[won.index(True)].release()
    assert not os.listdir(tmp_path)


def test_the_bid_of_a_rival_that_died_on_another_machine_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.4)
    (tmp_path / "lock.bid").write_text(json.dumps({"token": "dead", "process": "elsewhere 1 1"}))
    (own := Lease(Store(), str(tmp_path / "lock"))).acquire()
    assert own.is_held()
    own.release()
    assert not os.listdir(tmp_path)
