"""Ranks that meet on storage with limits: of its rate, its conditions, its handles or its verbs."""

import base64
import errno
import io
import json
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs

import pytest

import wdsload
from tests.support.buckets import mock_bucket
from tests.support.hub import mock_hub
from tests.support.packing import run
from tests.support.shards import numbered, read_all, write_packed, write_tars
from wdsload.errors import StorageError
from wdsload.format.tar import scan as tar
from wdsload.storage import Store, local
from wdsload.write import presence

RANKS = 24


def together(function, count=RANKS):
    barrier = threading.Barrier(count, timeout=60)
    with ThreadPoolExecutor(count) as pool:
        return list(
            pool.map(lambda rank: (barrier.wait(), function(rank, barrier))[1], range(count))
        )


def write_together(folder, options, count=RANKS):
    def write(rank, barrier):
        ranks = {"rank": rank, "world_size": count, "job": "a"}
        with wdsload.ShardWriter(folder, storage_options=options, **ranks) as writer:
            writer.write({"__key__": f"{rank:02d}", "cls": rank})
            barrier.wait()

    together(write, count)
    assert read_all(folder, Store(options)) == [
        (f"{rank:02d}", {"cls": b"%d" % rank}) for rank in range(count)
    ]


def open_together(data, index_dir, options, count=RANKS):
    samples = write_tars(data, [2] * 4)
    lengths = together(
        lambda *_: len(wdsload.open(data, index_dir=index_dir, storage_options=options)), count
    )
    assert lengths == [len(samples)] * count


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("work", ["open", "write"])
def test_ranks_read_shared_keys_and_do_not_fight_for_them(tmp_path, scheme, work):
    if scheme == "gs":
        pytest.importorskip("gcsfs")
    with mock_bucket(scheme, seconds=0.2 * (scheme == "s3")) as bucket:
        if work == "open":
            open_together(tmp_path, f"{bucket.url}/index", bucket.options)
        else:
            write_together(f"{bucket.url}/data", bucket.options)
            assert len(bucket.objects) == 1 + 2 * RANKS
    written = [name for kind, name in bucket.requests if kind == "write"]
    assert written and not [name for name in written if name.endswith((".door", ".bid"))]
    shared = [
        n for (kind, name), n in bucket.requests.items() if kind == "write" and "lock" in name
    ]
    assert max(shared) <= 2 * RANKS and bucket.count("too soon") <= RANKS
    # Each part is read in a few rounds, not by every rank. Only an awaited one is.
    reads = [n for (kind, name), n in bucket.requests.items() if kind == "GET" and ".rank" in name]
    assert not reads or statistics.median(reads) < RANKS / 2 + 4


@pytest.mark.parametrize("conditions", ["ignored", "refused"])
def test_ranks_meet_without_conditional_writes(tmp_path, conditions):
    with mock_bucket(conditions=conditions) as bucket:
        open_together(tmp_path, f"{bucket.url}/index", bucket.options, 3)
        write_together(f"{bucket.url}/data", bucket.options, 3)


def test_a_stale_handle_is_opened_again(tmp_path, monkeypatch):
    class Stale(io.FileIO):
        def read(self, size=-1):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def open_on_nfs(path, mode):
        """Each thread's every other handle of a writer's or an index_dir's file is stale."""
        if mode == "rb" and os.path.exists(path) and "/data/" not in path:
            own.is_stale = not getattr(own, "is_stale", False)
            if own.is_stale:
                stale.append(path)
                return Stale(path)
        return open(path, mode)

    own, stale = threading.local(), []
    monkeypatch.setattr(local, "open", open_on_nfs, raising=False)
    open_together(tmp_path / "data", tmp_path / "index", None, 4)
    write_together(tmp_path / "out", None, 4)
    assert {"plan.json", "wdsload.unfinished"} <= set(map(os.path.basename, stale))


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_mount_without_hard_links_will_do(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    assert write_packed(tmp_path, numbered(2)) == read_all(tmp_path)
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("work", ["write", "open", "index", "select", "pack"])
def test_a_mount_without_rename_is_refused_before_any_work(tmp_path, monkeypatch, capsys, work):
    write_tars(data := tmp_path / "data", [2])
    out = tmp_path / "mount"
    if work == "select":
        assert run("index", data) == 0
        monkeypatch.setattr("wdsload.cli.select_tasks._run", None)
    monkeypatch.setattr(os, "replace", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(tar, "scan", None)
    commands = {
        "index": ["index", data, "--out", out],
        "select": ["select", data, out, "--where", "true"],
        "pack": ["pack", "folder", tmp_path / "no such source", out],
    }
    if work in commands:
        assert run(*commands[work]) != 0
        assert "renaming a file fails" in capsys.readouterr().err
    else:
        with pytest.raises(StorageError, match=r"renaming a file fails.*s3://bucket"):
            wdsload.ShardWriter(out) if work == "write" else wdsload.open(data, index_dir=out)
    assert not [path for path in tmp_path.rglob(".*") if path.is_file()]


def test_a_bucket_that_replaces_no_object_is_refused_before_any_work():
    with mock_bucket() as bucket:
        bucket.may_replace = False
        with pytest.raises(StorageError, match="does not let a file be replaced"):
            wdsload.ShardWriter(bucket.url + "/data", storage_options=bucket.options)
        assert not bucket.objects
        bucket.may_replace = True
        write_packed(bucket.url + "/data", numbered(1), storage_options=bucket.options)


def test_a_writer_on_the_hub_makes_three_commits_a_shard_and_none_while_idle(monkeypatch):
    def take_commits(request):
        files, action = hub.commits[hub.branches["main"]], request.path.split("/")[-2]
        if action == "preupload":
            asked = json.loads(request.body)["files"]
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": each["path"]} | regular for each in asked]}
        elif action == "paths-info":
            is_json = request.body.startswith(b"{")
            paths = (json.loads if is_json else parse_qs)(request.body.decode())["paths"]
            answer = [
                {"type": "file", "path": p, "size": 1, "oid": "0"} for p in paths if p in files
            ]
        elif action == "commit":
            hub.branches["main"] = commit = f"{len(hub.commits):040x}"
            hub.commits[commit] = files = dict(files)
            for line in map(json.loads, request.body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            address = f"{hub.endpoint}/datasets/me/set/commit/{commit}"
            answer = {"commitUrl": address, "commitOid": commit}
        else:
            return None
        return 200, {}, json.dumps(answer).encode()

    monkeypatch.setattr(presence, "ANSWER_SECONDS", 0.01)
    with mock_hub() as hub:
        hub.refusal, folder = take_commits, "hf://datasets/me/set/data"
        options = {"token": "hf_dummy", "endpoint": hub.endpoint}
        with wdsload.ShardWriter(folder, storage_options=options, max_count=1) as writer:
            commits, asked = len(hub.commits), hub.calls["resolver"]
            while hub.calls["resolver"] < asked + 3:
                time.sleep(0.01)
            monkeypatch.setattr(presence, "ANSWER_SECONDS", 60)
            assert len(hub.commits) == commits
            for key in "abc":
                writer.write({"__key__": key, "cls": 1})
            assert len(hub.commits) == commits + 2 * 3
        assert len(hub.commits) <= 21 + 3 * 3
        assert len(hub.commits[hub.branches["main"]]) == 1 + 2 * 3
        assert len(wdsload.open(folder, storage_options=options)) == 3
