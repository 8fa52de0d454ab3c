import gzip
import json
import os
import shutil
import struct
import subprocess
import sys

import pytest

import wdsload
from tests.support.packing import run
from tests.support.shards import (
    members_of,
    numbered,
    opened,
    read_all,
    samples_of,
    tar_bytes,
    write_packed,
    write_tar,
    write_tars,
)
from wdsload.dataset import first_use
from wdsload.dataset.reader import DatasetReader
from wdsload.dataset.streams import find_streams
from wdsload.errors import ChangedError, DataError, NotFoundError, StorageError, UsageError
from wdsload.format import sidecars
from wdsload.format.tar import scan as tar
from wdsload.storage import Store

OPEN_AND_REPORT_SCANS = """
import os, sys, time
from wdsload.dataset.open import open_dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.format.tar import scan as tar
from wdsload.storage import Store

def slow_scan(store, url, scan=tar.scan, **options):
    os.write(1, f"scan {url}\\n".encode())
    time.sleep(float(sys.argv[2]))
    return scan(store, url, **options)

tar.scan = slow_scan
print("ready", flush=True)
sys.stdin.read()
dataset = open_dataset(sys.argv[1], store=Store())
print(dataset.fingerprint, len(DatasetReader(dataset).rows(range(dataset.count))))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("WDSLOAD_CACHE", str(folder))
    return folder


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], tar.scan
    monkeypatch.setattr(tar, "scan", lambda s, url, **o: scanned.append(url) or scan(s, url, **o))
    return scanned


def start_opening(folder, seconds_per_scan):
    command = [sys.executable, "-c", OPEN_AND_REPORT_SCANS, folder, str(seconds_per_scan)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_every_form_of_url_gives_the_same_dataset(tmp_path, monkeypatch, scans):
    samples = write_tars(tmp_path, [3, 0, 4])
    (tmp_path / "._part-000.tar").write_bytes(b"junk")
    (tmp_path / "notes.txt").write_bytes(b"junk")
    shards = sorted(tmp_path.glob("part*"))
    wids = {"wids_version": 1, "shardlist": [{"url": "part-000.tar", "nsamples": 3}]}
    wids["datasets"] = [{"shardlist": [{"url": str(shards[1]), "nsamples": 0}]}]
    wids["datasets"] += [{"shardlist": [{"url": str(shards[2]), "nsamples": 4}]}]
    (tmp_path / "list.json").write_text(json.dumps(wids))
    monkeypatch.setenv("WDS_DATA", str(tmp_path))
    forms = [tmp_path, f"file://{tmp_path}/", tmp_path / "*", tmp_path / "list.json", shards]
    forms += ["${DATA}/part-{000..002}.tar", "::".join(map(str, shards))]
    forms += [[tmp_path / "part-00[01].tar", shards[2]]]
    for form in forms:
        assert read_all(form) == samples, form
    assert len(scans) == 3
    assert read_all(f"pipe:cat {tmp_path}/part-{{000..002}}.tar") == samples
    assert read_all([shards[0], shards[0]]) == samples[:3] * 2


def test_packed_folders_and_tars_join_in_order(tmp_path, caplog):
    first = write_packed(tmp_path / "a", numbered(3), metadata={"same": 1, "classes": ["x"]})
    last = write_packed(tmp_path / "b", [("longer key", {"bin": b""})], metadata={"same": 1})
    middle = write_tars(tmp_path / "c", [2])
    dataset = opened([tmp_path / "a", tmp_path / "c/part-000.tar", tmp_path / "b"])
    assert samples_of(dataset) == first + middle + last
    assert dataset.metadata == {"same": 1}
    assert "classes" in caplog.text


def test_a_split_must_exist(tmp_path):
    for split in ("test", "val"):
        write_packed(tmp_path, numbered(1), split=split)
    for split in (None, "other"):
        with pytest.raises(UsageError, match="'test', 'val'"):
            opened(tmp_path, split=split)


@pytest.mark.parametrize("name", ["imagenet-{}-{{:03d}}.tar", "{}/{{:03d}}.tar", "{}{{}}.tar"])
def test_the_names_of_foreign_shards_tell_their_splits(tmp_path, name):
    train = write_tars(tmp_path, [2, 2], name.format("train"))
    validation = write_tars(tmp_path, [1], name.format("val"))
    assert opened(tmp_path).splits == ["train", "val"]
    assert (read_all(tmp_path), read_all(tmp_path, split="val")) == (train, validation)
    assert read_all(tmp_path / "**/*.tar") == train + validation


@pytest.mark.parametrize("name", ["absent", "absent.tar", "*.tgz", "empty", "part-{000..001}.tar"])
def test_what_is_missing_is_named(tmp_path, name):
    write_tars(tmp_path, [1])
    (tmp_path / "empty").mkdir()
    with pytest.raises(NotFoundError, match=str(tmp_path)):
        opened(tmp_path / name)


@pytest.mark.parametrize("name", ["", "*.tar"])
def test_an_unfinished_folder_does_not_open(tmp_path, name):
    write_tars(tmp_path, [1])
    (tmp_path / "wdsload.unfinished").touch()
    with pytest.raises(DataError, match="unfinished"):
        opened(tmp_path / name)


def test_a_changed_shard_is_indexed_again(tmp_path):
    path = write_tar(tmp_path / "a.tar", numbered(2))
    opened(path)
    write_tar(path, numbered(2, 7))
    os.utime(path, (1, 1))
    assert read_all(path) == numbered(2, 7)


@pytest.mark.parametrize("text", [b"text 1", b"edit 1"])
def test_another_version_during_indexing_is_judged_by_its_bytes(tmp_path, monkeypatch, text):
    path, scan = write_tar(tmp_path / "a.tar", numbered(2)), tar.scan

    def scan_and_replace(*arguments, **options):
        found = scan(*arguments, **options)
        path.write_bytes(path.read_bytes().replace(b"text 1", text))
        os.utime(path, (1, 1))
        return found

    monkeypatch.setattr(tar, "scan", scan_and_replace)
    if text == b"text 1":
        assert read_all(path) == numbered(2)
    else:
        with pytest.raises(ChangedError, match="while it was being indexed"):
            opened(path)


def test_a_pipe_is_run_again_by_each_open_and_may_fail(tmp_path, cache):
    for start in (0, 7):
        write_tar(tmp_path / "a.tar", numbered(2, start))
        assert read_all(f"pipe:TOKEN=secret cat {tmp_path}/a.tar") == numbered(2, start)
    assert not any(b"secret" in path.read_bytes() for path in cache.rglob("*.*"))
    with pytest.raises(StorageError):
        opened(f"pipe:cat {tmp_path}/a.tar; exit 3", on_error="skip")


def test_indexes_beside_shards_are_used_while_they_match(tmp_path, scans, caplog):
    samples = write_packed(tmp_path, numbered(14), max_count=7)
    pattern = tmp_path / "train-{000000..000001}.tar"
    assert (read_all(pattern), scans) == (samples, [])
    write_tar(tmp_path / "train-000000.tar", numbered(9, 50))
    path = tmp_path / "train-000001.tar"
    path.write_bytes(path.read_bytes().replace(b"text 13", b"edit 13"))
    with pytest.raises(ChangedError, match=rf"damaged or was edited.*delete {path}\.wdsidx"):
        opened(pattern)
    with wdsload.open(pattern, on_error="skip").batch(16).load(workers=0) as loader:
        assert next(iter(loader))["__valid__"].tolist() == [True] * 15 + [False]
    os.remove(f"{path}.wdsidx")
    assert read_all(pattern)[-1][1]["txt"].startswith(b"edit")
    assert "train-000000.tar is not used" in caplog.text


def test_a_deleted_or_damaged_cache_is_filled_again(tmp_path, cache, scans):
    path = write_tar(tmp_path / "a.tgz", numbered(3))
    path.write_bytes(gzip.compress(path.read_bytes()))
    first, second, third = opened(path), opened(path), opened(path)
    assert (len(scans), first.is_local) == (1, True)
    shutil.rmtree(cache)
    assert samples_of(first) == numbered(3)
    [index] = cache.rglob("*.wdsidx")
    index.write_bytes(index.read_bytes()[::-1])
    assert samples_of(second) == numbered(3)
    shutil.rmtree(cache)
    write_tar(path, numbered(1))
    with pytest.raises(ChangedError, match=r"a\.tgz"):
        DatasetReader(third).shard(0)


def test_cache_dir_comes_before_the_environment_and_must_be_writable(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar", numbered(1))
    monkeypatch.setenv("WDSLOAD_CACHE", str(path))
    assert read_all(path, Store(cache_dir=tmp_path / "own")) == numbered(1)
    with pytest.raises(StorageError, match="WDSLOAD_CACHE"):
        opened(path)


def test_a_loss_is_logged_at_every_open_and_still_raises_without_skip(tmp_path, caplog, scans):
    path = write_tar(tmp_path / "a.tar", numbered(5))
    path.write_bytes(path.read_bytes().partition(b"s00003.txt")[0])
    for _ in range(2):
        assert read_all(path, on_error="skip") == numbered(3)
    assert (caplog.text.count("left out of"), len(scans)) == (2, 1)
    with pytest.raises(DataError, match=r"a\.tar, at sample 's00003'.*skip"):
        opened(path)


def test_eight_processes_share_the_indexing(tmp_path):
    write_tars(tmp_path, [3] * 24)
    processes = [start_opening(tmp_path, 0.1) for _ in range(8)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.close()
    outputs = [process.stdout.read().splitlines() for process in processes]
    assert [process.wait() for process in processes] == [0] * 8
    assert {lines[-1] for lines in outputs} == {f"{opened(tmp_path).fingerprint} 72"}
    scanned = sorted(line for lines in outputs for line in lines[:-1])
    assert scanned == [f"scan {path}" for path in sorted(tmp_path.iterdir())]


def test_a_killed_indexer_does_not_block_the_others(tmp_path):
    write_tars(tmp_path, [3])
    with start_opening(tmp_path, 600) as holder:
        try:
            holder.stdin.close()
            assert holder.stdout.readline() and holder.stdout.readline().startswith("scan")
            waiter = start_opening(tmp_path, 0)
            waiter.stdin.close()
            waiter.stdout.readline()
        finally:
            holder.kill()
    with waiter:
        assert waiter.stdout.read().endswith(" 3\n")


def test_too_much_unindexed_remote_data_names_the_ways_on(tmp_path, monkeypatch, scans):
    monkeypatch.setattr(first_use, "MAX_UNINDEXED_REMOTE_BYTES", 15_000)
    samples = write_tars(tmp_path, [1, 1, 1])
    for path in tmp_path.iterdir():
        Store().write(f"memory://unindexed/{path.name}", path.read_bytes())
    for urls in ("memory://unindexed", f"pipe:cat {tmp_path}/part-{{000..002}}.tar"):
        with pytest.raises(UsageError, match=r"index_dir=.*wdsload index.*index=False"):
            opened(urls)
    assert len(scans) == 1
    assert read_all(tmp_path) == samples


NAMES = ["part-000.tar", "part-001.tar"]
SIDECARS = {
    "open_clip": {"sizes.json": {NAMES[0]: 2, NAMES[1]: "4"}},
    "timm": {"_info.json": {"splits": {"train": {"filenames": NAMES, "shard_lengths": [2, 4]}}}},
    "img2dataset": {
        "part-000_stats.json": {"count": 9, "successes": 2},
        "part-001_stats.json": {"count": 9, "successes": 4},
    },
    "wids": {
        "shardindex.json": {
            "shardlist": [{"url": NAMES[0], "nsamples": 2}, {"url": NAMES[1], "nsamples": 4}]
        }
    },
    "DALI": {"part-000.idx": b"v1.2 2\n", "part-001.idx": b"v1.2 4\r\n"},
    "Energon": {".nv-meta/.info.json": {"shard_counts": {NAMES[0]: 2, NAMES[1]: 4}}},
    "Energon offsets": {
        "part-000.tar.idx": bytes(24),
        "part-001.tar.idx": struct.pack("5Q", *range(5)),
    },
}


def write_files(folder, files):
    for name, content in files.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        Store().write(str(folder / name), data)


@pytest.mark.parametrize("peer", SIDECARS)
@pytest.mark.parametrize("name", ["", "part-{000..001}.tar"])
def test_sidecars_give_counts_and_a_shard_with_fewer_is_refused(
    tmp_path, peer, name, caplog, scans
):
    samples = write_tars(tmp_path, [2, 3])
    write_files(tmp_path, SIDECARS[peer])
    streams, total = find_streams(tmp_path / name, store=Store())
    assert ([stream.count for stream in streams], total, scans) == ([2, 4], 6, [])
    for _ in range(2):  # the second time, the index is in the cache
        with pytest.raises(DataError, match=r"part-001\.tar, which has 3 samples .* says 4.*skip"):
            opened(tmp_path / name)
    assert read_all(tmp_path / name, on_error="skip") == samples
    [warning] = caplog.messages
    assert "left out of" in warning and "says 4" in warning


def test_a_short_shard_is_refused_by_every_way_in_until_its_count_is_right(tmp_path, capsys):
    folder = tmp_path / "tars"
    samples = write_tars(folder, [2, 3])
    write_files(folder, SIDECARS["open_clip"])
    with pytest.raises(DataError, match="says 4"):
        opened(folder, index_dir=tmp_path / "strict")
    assert read_all(folder, index_dir=tmp_path / "lenient", on_error="skip") == samples
    assert [run("index", folder), run("index", folder), run("verify", folder)] == [1, 1, 1]
    assert "".join(capsys.readouterr()).count("says 4") == 3
    with pytest.raises(DataError, match="says 4"):
        opened(folder)
    write_files(folder, {"sizes.json": {NAMES[0]: 2, NAMES[1]: 3}})
    assert read_all(folder) == read_all(folder, index_dir=tmp_path / "strict") == samples
    assert [run("verify", folder), run("index", folder)] == [0, 0]


def test_a_count_that_shows_no_loss_does_not_stop_a_shard(tmp_path, caplog):
    samples = write_tars(tmp_path, [3])
    apart = sorted(members_of(samples), key=lambda member: member[0].endswith(".cls"))
    (tmp_path / NAMES[1]).write_bytes(tar_bytes(apart))
    write_files(tmp_path, {"sizes.json": {NAMES[0]: 2, NAMES[1]: 6}})  # as webdataset counts
    assert read_all(tmp_path) == samples * 2
    assert not caplog.records


def test_real_img2dataset_counts_are_the_successes(shared_data):
    streams, total = find_streams(shared_data / "tars/img2dataset", store=Store())
    assert ([stream.count for stream in streams], total) == ([11, 9], 20)


def test_a_total_counts_only_for_the_whole_folder(tmp_path):
    write_tars(tmp_path, [2, 3])
    (tmp_path / "__len__").write_text("5\n")
    assert find_streams(tmp_path / "part-{000..001}.tar", store=Store())[1] == 5
    assert find_streams(tmp_path / "part-000.tar", store=Store())[1] is None


@pytest.mark.parametrize("content", [b"{", [1], {NAMES[0]: -1}, {NAMES[0]: 1.5}, {NAMES[0]: None}])
def test_an_unreadable_sidecar_is_reported_and_ignored(tmp_path, content, caplog):
    write_tars(tmp_path, [2])
    write_files(tmp_path, {"sizes.json": content})
    assert find_streams(tmp_path, store=Store())[1] is None
    assert "sizes.json are ignored" in caplog.text


def test_streams_of_a_huge_set_are_found_without_asking_for_each_shard(monkeypatch, caplog):
    monkeypatch.setattr(sidecars, "MAX_SIDECARS", 10)
    Store().write("memory://huge/00000_stats.json", b'{"successes": 1}')
    streams, total = find_streams("memory://huge/{00000..19999}.tar", store=Store())
    assert (len(streams), total) == (20_000, None)
    assert "too many to read. With index_dir=" in caplog.text


def test_streams_of_a_packed_folder_have_counts(tmp_path):
    write_packed(tmp_path, numbered(5), max_count=3)
    expected = [
        (f"{tmp_path}/train-000000.tar", 3, None),
        (f"{tmp_path}/train-000001.tar", 2, None),
    ]
    assert find_streams(tmp_path, store=Store()) == (expected, 5)
    assert find_streams(tmp_path / "*.tar", store=Store()) == (expected, 5)


def test_a_wids_manifest_that_includes_itself_is_refused(tmp_path):
    write_files(tmp_path, {"a.json": {"wids_version": 1, "datasets": [{"source_url": "a.json"}]}})
    with pytest.raises(DataError, match="include each other"):
        opened(tmp_path / "a.json")


@pytest.mark.parametrize(
    "names",
    [
        "training/0.tar testing/0.tar",
        "Train/0.tar Test/0.tar",
        "trainset/0.tar testset/0.tar",
        "train/0.tar eval/0.tar",
        "train/train-0.tar test/train-0.tar",
        "data/Training-0.tar data/Testing-0.tar",
    ],
)
def test_tars_that_are_held_out_in_other_words_never_join_train(tmp_path, names):
    train, held_out = names.split()
    samples = write_tars(tmp_path, [2], train)
    write_tars(tmp_path, [1], held_out)
    for index in (True, False):
        with pytest.raises(UsageError, match=f"{held_out} is named.*with a glob"):
            wdsload.open(tmp_path, index=index)
    assert read_all(tmp_path / train.replace("0", "*")) == samples
    assert len(wdsload.open(tmp_path / "**/*.tar")) == 3


@pytest.mark.parametrize("names", ["BulletTrain TestTube", "eval other", "Training devices"])
def test_words_that_only_look_like_splits_leave_a_folder_whole(tmp_path, names):
    for name in names.split():
        write_tars(tmp_path / name, [1])
    assert len(wdsload.open(tmp_path)) == 2


@pytest.mark.parametrize("doubt", ["an overstated count", "a long end of zeros"])
def test_a_saved_selection_opens_on_the_shards_that_it_chose_from(tmp_path, doubt):
    data, saved = tmp_path / "data", tmp_path / "saved"
    write_tars(data, [4], "a.tar")
    if doubt == "an overstated count":
        (data / "sizes.json").write_text('{"a.tar": 5}')
    else:
        (data / "a.tar").write_bytes((data / "a.tar").read_bytes().ljust(23 * 10240, b"\0"))
    with pytest.raises(DataError):
        wdsload.open(data)
    wdsload.open(data, on_error="skip").select([0, 3]).save(saved)
    assert len(list(wdsload.open(saved))) == 2
    with pytest.raises(DataError):
        wdsload.open(data)
    (data / "a.tar").write_bytes((data / "a.tar").read_bytes()[:5000])
    with pytest.raises(ChangedError, match="no longer the data"):
        wdsload.open(saved)
