"""What holds for every kind of storage."""

import multiprocessing
import pickle
import subprocess
import sys
import threading
import uuid
import zipfile

import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from wdsload.errors import ChangedError, DataError, NotFoundError, StorageError, UsageError
from wdsload.storage import Store, urls


@pytest.fixture(params=["local", "file", "memory", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return Store(s3.options), s3.url()
    folders = {"local": f"{tmp_path}/a", "file": f"file://{tmp_path}/a"}
    return Store(), folders.get(request.param, f"memory://{uuid.uuid4().hex}")


@pytest.mark.parametrize("name", ["a.tar", "deep/er/é +%41&=#'~.tar"])
def test_reads_back_what_was_written(place, data, name):
    store, folder = place
    url = urls.join(folder, name)
    store.write(url, data)
    assert store.read(url) == data
    assert store.list(folder, recursive=True) == {url: store.stat(url)}
    size = len(data)
    for start, stop in [(0, 1), (5, 70_000), (9, 9), (size - 3, 2**50), (size, size + 1)]:
        assert store.read_range(url, start, stop) == (data[start:stop], size)
    with store.open_stream(url) as stream:
        assert [stream.read(512), stream.read(), stream.read(1)] == [data[:512], data[512:], b""]
    with pytest.raises(DataError, match="limit"):
        store.read(url, limit=size - 1)


def test_an_empty_file_is_empty(place):
    store, folder = place
    store.write(f"{folder}/empty", b"")
    assert store.read(f"{folder}/empty") == b""
    assert store.read_range(f"{folder}/empty", 0, 10) == (b"", 0)
    assert store.stat(f"{folder}/empty").size == 0


def test_a_removed_file_is_not_found(place):
    store, folder = place
    store.write(url := f"{folder}/gone", b"x")
    store.remove(url)
    store.remove(url)
    for action in (store.stat, store.read, lambda url: store.read_range(url, 0, 1)):
        with pytest.raises(NotFoundError, match="gone"):
            action(url)


def test_lists_and_globs_files_in_order(place):
    store, folder = place
    for name in ("b.tar", "a.tar", "._a.tar", "a.json", "sub/c.tar"):
        store.write(f"{folder}/{name}", b"x")

    def names(found):
        return [url.rpartition(urls.basename(folder) + "/")[2] for url in found]

    assert names(store.list(folder)) == ["._a.tar", "a.json", "a.tar", "b.tar"]
    assert names(store.glob(f"{folder}/*.tar")) == ["a.tar", "b.tar"]
    assert names(store.glob(f"{folder}/s?b/[a-c].tar")) == ["sub/c.tar"]
    assert names(store.glob(f"{folder}/**/*.tar")) == ["a.tar", "b.tar", "sub/c.tar"]
    with pytest.raises(NotFoundError):
        store.stat(f"{folder}/sub")


def test_a_failed_write_leaves_the_old_file(place):
    store, folder = place
    store.write(url := f"{folder}/a", b"old")
    with pytest.raises(KeyboardInterrupt), store.create(url) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert store.read(url) == b"old"
    assert list(store.list(folder)) == [url]


@pytest.mark.parametrize("place", ["memory", "s3"], indirect=True)
@pytest.mark.parametrize("replacement", [b"9876543210", b"0"])
def test_an_object_replaced_by_someone_else_raises(place, replacement):
    store, folder = place
    store.write(url := f"{folder}/a.tar", b"0123456789")
    store.read_range(url, 0, 2)
    Store(store.options).write(url, replacement)
    with pytest.raises(ChangedError, match=r"a\.tar was replaced"):
        store.read_range(url, 2, 4)
    store.write(url, b"our own")
    assert store.read_range(url, 0, 3).data == b"our"


def test_reads_through_an_fsspec_chain(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("shards/a.tar", b"0123456789")
    store = Store()
    (url,) = store.glob(f"zip://shards/*.tar::{tmp_path}/set.zip")
    assert store.read_range(url, 2, 5) == (b"234", 10)


def test_another_file_system_is_checked_and_retried(monkeypatch):
    store = Store({"token": "SECRET", "deadline": 0.3})
    store.write(url := f"memory://{uuid.uuid4().hex}", b"0123456789")
    answers = iter([b"2", b"234"])
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *a, **k: next(answers))
    assert store.read_range(url, 2, 5).data == b"234"

    def fail(*arguments, **options):
        raise RuntimeError("bad token SECRET")

    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail)
    with pytest.raises(StorageError, match=r"deadline.*bad token \*\*\*"):
        store.read_range(url, 2, 5)


def test_an_unknown_protocol_is_refused():
    with pytest.raises(UsageError, match="nosuch"):
        Store().stat("nosuch://a/b")


@pytest.mark.parametrize(
    "arguments",
    [
        {"options": "key"},
        {"options": {"deadline": -1}},
        {"options": {"stall_timeout": "soon"}},
        {"cache_dir": "s3://bucket/cache"},
        {"cache_dir": "cache", "cache_size": "much"},
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments):
    with pytest.raises(UsageError):
        Store(**arguments)


def test_a_used_store_works_after_pickling_and_in_a_forked_child(s3, url, data):
    store = Store(s3.options)
    store.read_range(url, 0, 10)
    assert pickle.loads(pickle.dumps(store)).read(url) == data
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(store.read(url) != data)
    )
    child.start()
    assert store.read(url) == data
    child.join()
    assert child.exitcode == 0


def test_reading_s3_starts_no_thread_and_imports_no_torch(s3, url):
    script = f"""
import sys, threading
from wdsload.storage import Store
Store().read({url!r})
assert threading.active_count() == 1 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], env=s3.env, check=True)


def test_blocks_left_open_print_nothing_when_the_interpreter_exits(s3, url, tmp_path):
    script = f"""
import os
from wdsload.storage import Store, s3
s3.PART_SIZE = 10
store = Store()
os.held = [store.open_stream(each) for each in ({url!r}, "pipe:yes", os.__file__)]
for block in os.held:
    block.__enter__().read(1)
for each in ({url!r}, "memory://a/b", "{tmp_path}/a"):
    os.held.append(store.create(each))
    os.held[-1].__enter__().write(bytes(20))
"""
    ended = subprocess.run([sys.executable, "-c", script], env=s3.env, capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_pipe_gives_its_commands_output_and_reports_its_failure():
    assert Store().read("pipe:printf abc | cat") == b"abc"
    with pytest.raises(StorageError, match="exit status 3"):
        Store().read("pipe:printf abc; exit 3")
    with pytest.raises(StorageError, match="no output"):
        Store({"deadline": 0.2}).read("pipe:sleep 600")
    with pytest.raises(UsageError, match="pipe"):
        Store().read_range("pipe:true", 0, 1)


def test_leaving_a_pipe_stops_its_whole_pipeline():
    cancel = threading.Event()
    with Store().open_stream("pipe:sleep 600 & printf %9d $!; wait", cancel=cancel) as stream:
        sleeper = psutil.Process(int(stream.read(9)))
        cancel.set()
        with pytest.raises(StorageError, match="cancelled"):
            stream.read(1)
    gone, alive = psutil.wait_procs([sleeper], timeout=3)
    assert gone or alive[0].status() == psutil.STATUS_ZOMBIE
