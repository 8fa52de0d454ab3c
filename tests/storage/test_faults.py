"""Faults injected in front of a real server."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.proxy import FAULTS
from wdsload.errors import ChangedError, OutageError, StorageError
from wdsload.storage import Store
from wdsload.storage import s3 as s3_module


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_does_not_change_the_bytes(proxy, url, data, fault):
    store = Store(proxy.options)
    store.read_range(url, 0, 1)
    proxy.log.clear()
    proxy.script(fault)
    assert store.read_range(url, 1000, 600_000) == (data[1000:600_000], len(data))
    assert [request.fault for request in proxy.log[:2]] == [fault, None]
    proxy.script(fault)
    assert store.read(url) == data


@pytest.mark.parametrize("fault", ["500", "reset", "cut", "short", "stall"])
def test_a_fault_does_not_change_a_listing(proxy, url, fault):
    proxy.script(fault)
    assert list(Store(proxy.options).list(url.rpartition("/")[0])) == [url]


def test_a_cut_body_resumes_where_it_stopped(proxy, url, data):
    store = Store(proxy.options | {"stall_timeout": 30})
    proxy.script("short", "short")
    assert store.read_range(url, 0, 800_000).data == data[:800_000]
    assert [request.range[0] for request in proxy.log] == [0, 400_000, 600_000]
    assert store.counters() == {"bytes": 800_000, "requests": 3, "retries": 2}


def test_a_stream_does_not_resume_into_another_version(s3, proxy, url, data):
    proxy.script("short")
    with Store(proxy.options).open_stream(url) as stream:
        stream.read(10)
        Store(s3.options).write(url, data[::-1])
        with pytest.raises(ChangedError):
            stream.read()


def test_a_slow_consumer_is_not_a_stall(proxy, url, data):
    store = Store(proxy.options | {"stall_timeout": 2, "deadline": 2})
    with store.open_stream(url) as stream:
        first = stream.read(10)
        threading.Event().wait(2.5)
        assert first + stream.read() == data


@pytest.mark.parametrize("fault", ["503", "reset", "silent", "trickle", "shifted"])
def test_a_lasting_fault_raises_after_the_deadline(proxy, url, data, fault, monkeypatch):
    monkeypatch.setenv("WDSLOAD_DEADLINE", "0.6")
    store = Store(proxy.options)
    proxy.outage(fault=fault)
    with pytest.raises(OutageError, match=r"shard\.tar.*deadline of 0\.6 s"):
        store.read_range(url, 10, 500_000)
    proxy.outage(0)
    assert store.read_range(url, 10, 20).data == data[10:20]


def test_a_slow_link_shared_by_32_connections_outlasts_the_deadline(proxy, url, data):
    store = Store(proxy.options | {"deadline": 2})
    store.read_range(url, 0, 1)
    proxy.bandwidth = 300_000
    step = len(data) // 32
    with ThreadPoolExecutor(32) as pool:
        parts = pool.map(lambda n: store.read_range(url, n * step, (n + 1) * step).data, range(32))
        assert b"".join(parts) == data


@pytest.mark.parametrize("fault", ["silent", "stall", "trickle", "503"])
def test_cancel_ends_a_wait(proxy, url, fault):
    store, cancel = (
        Store(proxy.options | {"stall_timeout": 900, "deadline": 900}),
        threading.Event(),
    )
    proxy.outage(fault=fault)
    threading.Timer(0.3, cancel.set).start()
    with pytest.raises(StorageError, match="cancelled"):
        store.read_range(url, 0, 500_000, cancel=cancel)


def test_a_server_that_ignores_range_is_asked_once(proxy, url, data):
    proxy.ignore_range = True
    store = Store(proxy.options | {"stall_timeout": 30})
    starts = range(0, 1_100_000, 50_000)
    with ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(lambda start: store.read_range(url, start, start + 50_000), starts))
    assert b"".join(part.data for part in parts) == data
    assert {part.object_size for part in parts} == {len(data)}
    assert len(proxy.log) == 1


def test_a_server_may_begin_to_ignore_range(proxy, url, data):
    store = Store(proxy.options | {"stall_timeout": 30})
    store.read_range(url, 0, 10)
    proxy.ignore_range = True
    assert store.read_range(url, 10, 20).data == data[10:20]
    requests = len(proxy.log)
    assert store.read_range(url, 900_000, 900_010).data == data[900_000:900_010]
    assert len(proxy.log) == requests


@pytest.mark.parametrize("fault", ["cut", "short", "stall"])
def test_a_whole_download_survives_a_fault(proxy, url, data, fault):
    proxy.ignore_range = True
    proxy.script(fault)
    assert Store(proxy.options).read_range(url, 10, 999_999) == (data[10:999_999], len(data))


def test_writes_are_retried(s3, proxy, data):
    proxy.script("503", "reset", "lost")
    Store(proxy.options).write(url := s3.url(), data)
    assert Store(s3.options).read(url) == data


def test_a_large_write_goes_in_parts_and_shows_only_when_complete(s3, proxy, data, monkeypatch):
    monkeypatch.setattr(s3_module, "PART_SIZE", 5 << 20)
    store, folder = Store(proxy.options | {"stall_timeout": 30}), s3.url()
    proxy.script("500", None, "lost", None, "reset")
    with store.create(f"{folder}/big") as file:
        for _ in range(12):
            file.write(data)
        assert store.list(folder) == {}
        proxy.script(None, "lost")  # the last part, then the request that completes the upload
    assert store.read(f"{folder}/big") == data * 12
    assert store.stat(f"{folder}/big").version.endswith("-3")


def test_an_abandoned_large_write_frees_its_parts(s3, data, monkeypatch):
    monkeypatch.setattr(s3_module, "PART_SIZE", 5 << 20)
    url = s3.url()
    with pytest.raises(KeyboardInterrupt), Store(s3.options).create(url) as file:
        file.write(data * 6)
        raise KeyboardInterrupt
    uploads = s3.client().list_multipart_uploads(Bucket="my-bucket").get("Uploads", [])
    assert not [upload for upload in uploads if url.endswith(upload["Key"])]
