"""Many datasets and loaders in one process, at `ulimit -n 256`."""

import contextlib
import os
import socket

import pytest

from tests.support.budgets import at_most, loaders_of_a_mix, local_loaders, side_by_side
from tests.support.datasets import write_numbers
from tests.support.proxy import ProxyProcess
from wdsload.errors import StorageError
from wdsload.storage import Store


def test_200_remote_datasets_open_and_feed_four_loaders(s3, tmp_path):
    url = s3.upload(write_numbers(tmp_path, 4, per_shard=2))
    with ProxyProcess(s3.endpoint, latency=0.001) as proxy, at_most(256):
        options = s3.options | {"endpoint_url": proxy.endpoint, "stall_timeout": 60}
        loaders = loaders_of_a_mix(url, options, 200)
        assert side_by_side(loaders) == [sorted([0, 1, 2, 3] * 200)] * 4
    assert not any(loader.stats()["retries"] for loader in loaders)


def test_four_local_loaders_run_side_by_side_over_2000_shards(tmp_path):
    folder = write_numbers(tmp_path, 2000, per_shard=1)
    with at_most(256):
        assert side_by_side(local_loaders(folder)) == [list(range(2000))] * 4


def test_stores_use_each_others_connections(proxy, url, monkeypatch):
    made, connect = [], socket.socket.connect_ex
    monkeypatch.setattr(socket.socket, "connect_ex", lambda *a: made.append(a) or connect(*a))
    for _ in range(3):
        Store(proxy.options | {"stall_timeout": 30}).read_range(url, 0, 10)
    assert len(made) == 1


def test_running_out_of_descriptors_is_not_called_an_outage(s3, url):
    store = Store(s3.options)
    store.stat(url)
    store.close()
    with at_most(64), contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            while True:
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        with pytest.raises(StorageError, match="ulimit -n"):
            store.stat(url)
