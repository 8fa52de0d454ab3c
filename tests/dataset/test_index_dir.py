"""The ranks of a job index a bucket together, into a folder of their own."""

import contextlib
import gzip
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import wdsload
from tests.support.shards import (
    numbered,
    opened,
    read_all,
    samples_of,
    write_packed,
    write_tar,
    write_tars,
)
from wdsload.dataset import first_use
from wdsload.dataset.index import index_dataset
from wdsload.dataset.indexer import shared_tasks
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import ChangedError, DataError, UsageError
from wdsload.format import manifest, sidecars
from wdsload.format.tar import scan as tar
from wdsload.job.job import Job
from wdsload.storage import Store
from wdsload.write import lease

# Reads as many tars as it is told to, and then stands still.
OPEN = """
import itertools, sys, time
import wdsload
from wdsload.format.tar import scan as tar

def scan(*arguments, scan=tar.scan, count=itertools.count(), **options):
    if next(count) >= int(sys.argv[3]):
        print("stuck", flush=True)
        time.sleep(600)
    return scan(*arguments, **options)

tar.scan = scan
print("ready", flush=True)
sys.stdin.read()
print(len(wdsload.open(sys.argv[1], index_dir=sys.argv[2], refresh=True)))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WDSLOAD_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def scans(monkeypatch):
    scanned, scan = [], tar.scan
    monkeypatch.setattr(tar, "scan", lambda s, url, **o: scanned.append(url) or scan(s, url, **o))
    return scanned


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "mine"


@pytest.fixture
def rank(data, mine):
    """Starts a process of the job at this port, and gives a function that has it refresh."""
    with contextlib.ExitStack() as stack:

        def started(port, index=True):
            process = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
            )
            process.submit(os.getpid).result()
            return lambda: process.submit(refresh_and_count, data, mine, port, index).result()

        yield started


def refresh_and_count(data, mine, port, index):
    os.environ["MASTER_PORT"] = port
    return len(wdsload.open(data, index=index, index_dir=mine, refresh=True))


def start(data, mine, tars=1000, **variables):
    command = [sys.executable, "-c", OPEN, data, mine, str(tars)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | variables)
    assert process.stdout.readline() == b"ready\n"
    return process


def test_ranks_list_once_and_read_each_tar_once_and_the_next_job_asks_once(
    s3, proxy, data, monkeypatch
):
    monkeypatch.setattr(first_use, "MAX_UNINDEXED_REMOTE_BYTES", 1)
    samples = write_tars(data, [2] * 12)
    url, mine, options = s3.upload(data), s3.url("mine"), proxy.options | {"stall_timeout": 30}
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda _: opened(url, Store(options), index_dir=mine), range(4)))
    theirs = [request for request in proxy.log if url.split("/")[3] in request.path]
    assert {request.method for request in theirs} == {"GET", "HEAD"}
    assert sum(url.split("/")[3] in request.query for request in proxy.log) == 1
    reads = Counter(r.path for r in theirs if r.method == "GET" and r.path.endswith(".tar"))
    assert list(reads.values()) == [1] * 12
    assert {dataset.fingerprint for dataset in datasets} == {opened(data).fingerprint}

    proxy.log.clear()
    dataset = opened(url, Store(options), index_dir=mine)
    assert len(proxy.log) == 1
    assert samples_of(dataset) == samples


def test_a_refresh_puts_new_shards_after_the_old_ones(data, mine, scans):
    old = write_tars(data, [2, 3], "m-{}.tar")
    assert read_all(data, index_dir=mine) == old
    write_tar(data / "a.tar", numbered(1, 50))
    (data / "z.tgz").write_bytes(gzip.compress(write_tar(mine / "z", numbered(1, 60)).read_bytes()))
    assert len(wdsload.open(data, index_dir=mine)) == 5
    for _ in range(2):
        assert len(wdsload.open(data, index_dir=mine, refresh=True)) == 7
    assert len(scans) == 4
    assert read_all(data, index_dir=mine) == old + numbered(1, 50) + numbered(1, 60)
    assert [path for path in mine.glob("work-*/**/*") if path.is_file()] == []


def test_a_late_rank_takes_the_listing_of_its_job_and_the_next_job_does_not(data, mine):
    write_tars(data, [2])
    ranks = [start(data, mine, RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    assert ranks[0].communicate()[0] == b"2\n"
    write_tars(data, [3], "new.tar")
    assert ranks[1].communicate()[0] == b"2\n"
    assert start(data, mine, RANK="0", WORLD_SIZE="2").communicate()[0] == b"5\n"


@pytest.mark.parametrize("machine", ["same", "other"])
def test_a_killed_job_is_continued(data, mine, scans, machine, monkeypatch):
    samples = write_tars(data, [1] * 20)
    with start(data, mine, tars=12) as killed:
        killed.stdin.close()
        assert killed.stdout.readline().startswith(b"stuck")
        while len(list(mine.glob("indexes/*.wdsidx"))) < 12:
            time.sleep(0.01)
        killed.kill()
    if machine == "other":
        monkeypatch.setattr(lease, "is_alive", lambda data: None)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    assert (read_all(data, index_dir=mine), len(scans)) == (samples, 8)


def test_a_killed_job_whose_tasks_have_been_removed_is_listed_again(data, mine):
    samples = write_tars(data, [3, 4])
    with start(data, mine, tars=0) as killed:
        killed.stdin.close()
        assert killed.stdout.readline().startswith(b"stuck")
        killed.kill()
    next(mine.glob("work-*/todo/*")).unlink()
    assert read_all(data, index_dir=mine) == samples


@pytest.mark.parametrize("change", ["removed", "longer", "edited"])
def test_a_refresh_refuses_changed_shards_and_its_advice_works(data, mine, change):
    write_tars(data, [3, 4])
    opened(data, index_dir=mine)
    path = data / "part-001.tar"
    content = path.read_bytes()
    path.unlink()
    if change != "removed":
        path.write_bytes(content * 2 if change == "longer" else content.replace(b"xt 6", b"XT 6"))
    [listed] = mine.glob("list-*.json")
    with pytest.raises(ChangedError, match=rf"part-001\.tar.*delete {listed}"):
        opened(data, index_dir=mine, refresh=True)
    assert opened(data, index_dir=mine, refresh=True, on_error="skip").count == 7
    listed.unlink()
    assert read_all(data, index_dir=mine) == read_all(data)


@pytest.mark.parametrize("then", ["whole", "stays cut", "grows while read"])
def test_a_half_written_shard_waits_for_a_later_refresh(data, mine, caplog, monkeypatch, then):
    old, new, path = write_tars(data, [3]), numbered(8, 50), data / "z.tar"
    opened(data, index_dir=mine)
    content, scan = write_tar(path, new).read_bytes(), tar.scan
    path.write_bytes(content[:6200])

    def refreshed():
        return read_all(data, index_dir=mine, refresh=True, on_error="skip")

    def scan_more(*arguments, **options):
        path.write_bytes(content[: path.stat().st_size + 100])
        return scan(*arguments, **options)

    assert refreshed() == old
    assert "may still be being written" in caplog.text and "z.tar" in caplog.text
    if then == "grows while read":
        with monkeypatch.context() as patch:
            patch.setattr(tar, "scan", scan_more)
            assert refreshed() == refreshed() == old
    if then == "stays cut":
        assert old != refreshed() == read_all(data, on_error="skip")
    else:
        path.write_bytes(content)
        assert read_all(data, index_dir=mine, refresh=True) == old + new


def test_the_same_bytes_under_another_version_are_no_change(data, mine):
    samples = write_tars(data, [3, 4])
    opened(data, index_dir=mine)
    os.utime(data / "part-001.tar", (1, 1))
    assert read_all(data, index_dir=mine, refresh=True) == samples


def test_a_damaged_tar_stops_the_job_until_it_is_mended(data, mine):
    samples = write_tars(data, [3, 4])
    content = (data / "part-001.tar").read_bytes()
    (data / "part-001.tar").write_bytes(content[:5000])
    with pytest.raises(DataError, match=r"part-001\.tar.*cut short"):
        opened(data, index_dir=mine)
    (data / "part-001.tar").write_bytes(content)
    assert read_all(data, index_dir=mine) == samples


def test_damage_in_the_index_dir_is_mended_or_named(data, mine):
    samples = write_tars(data, [3, 4])
    opened(data, index_dir=mine)
    first, second = mine.glob("indexes/*")
    first.unlink()
    second.write_bytes(second.read_bytes()[::-1])
    assert read_all(data, index_dir=mine) == samples
    next(mine.glob("list-*.json")).write_text("{")
    with pytest.raises(DataError, match=r"list-.*Delete it"):
        opened(data, index_dir=mine)


def test_datasets_and_splits_share_an_index_dir_and_use_the_indexes_that_exist(
    tmp_path, data, mine, scans
):
    train, validation = write_tars(data, [2, 2], "train-{}.tar"), write_tars(data, [1], "val.tar")
    assert read_all(data, index_dir=mine, split="val") == validation
    assert (opened(data, index_dir=mine).splits, len(scans)) == (["train", "val"], 3)
    assert read_all(data / "train-{0..1}.tar", index_dir=mine) == train

    packed = write_packed(tmp_path / "packed", numbered(3), metadata={"a": 1})
    opened(tmp_path / "packed", index_dir=mine)
    packed += write_packed(tmp_path / "packed", numbered(2, 3), append=True)
    dataset = opened(tmp_path / "packed", index_dir=mine, refresh=True)
    assert (samples_of(dataset), dataset.metadata, len(scans)) == (packed, {"a": 1}, 3)
    assert b"wids_version" in DatasetReader(dataset).read_file("shardindex.json")


def test_a_bucket_whose_own_manifest_is_stale_opens_whole(data, mine, scans):
    samples = write_tars(data, [3])
    index_dataset(data, store=Store())
    samples += write_tars(data, [1], "z.tar")
    assert (read_all(data, index_dir=mine), len(scans)) == (samples, 2)


def test_indexes_in_the_cache_spare_the_tars(tmp_path, data, mine, scans):
    samples = write_tars(data, [3, 4])
    opened(data)
    assert index_dataset(data, out=tmp_path / "out", store=Store()).scanned == 0
    assert read_all(tmp_path / "out") == read_all(data, index_dir=mine) == samples
    assert len(scans) == 2


def test_progress_is_logged_with_an_estimate(data, mine, monkeypatch, caplog):
    monkeypatch.setattr(shared_tasks, "SHOW_SECONDS", 0)
    write_tars(data, [1] * 4)
    opened(data, index_dir=mine)
    assert caplog.messages[0].startswith(f"Indexing {data}: ")
    assert "% of 41.0kB, about 00:0" in caplog.messages[0]


def test_streams_get_any_number_of_counts_from_one_reading(mine, monkeypatch, caplog):
    monkeypatch.setattr(sidecars, "MAX_SIDECAR_REQUESTS", 2)
    url = f"memory://{mine.parent.name}"

    def add(name):
        Store().write(f"{url}/{name}.tar", b"")
        Store().write(f"{url}/{name}_stats.json", json.dumps({"successes": 5}).encode())

    for name in "bcd":
        add(name)
    assert len(wdsload.open(url, index=False, index_dir=mine)) == 15
    add("a")
    assert len(wdsload.open(url, index=False, index_dir=mine)) == 15
    assert len(wdsload.open(url, index=False, index_dir=mine, refresh=True)) == 20
    assert not caplog.records
    assert len(wdsload.open(url, index=False)) == 20
    assert "every rank reads. With index_dir=" in caplog.text


def test_what_cannot_be_stored_or_refreshed_is_refused(data, mine):
    with pytest.raises(UsageError, match="index_dir"):
        wdsload.open(data, refresh=True)
    with pytest.raises(UsageError, match="cannot be stored"):
        wdsload.open("pipe:cat a.tar", index_dir=mine)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("meanwhile", ["the first rank", "another job"])
def test_a_late_rank_takes_its_jobs_list_after_a_newer_refresh(data, mine, rank, meanwhile, index):
    write_packed(data, numbered(2))
    first, late = rank("1", index), rank("1", index)
    assert first() == 2
    write_packed(data, numbered(3, 2), append=True)
    assert (first if meanwhile == "the first rank" else rank("2", index))() == 5
    write_packed(data, numbered(1, 5), append=True)
    assert late() == 2
    assert late() == (5 if meanwhile == "the first rank" else 6)
    for _ in range(8):
        late()
    assert len(list(mine.glob("work-*/taken/*"))) == 8


@pytest.mark.parametrize("job", ["", "1"])
def test_refreshes_keep_only_the_shard_tables_that_are_still_wanted(
    data, mine, rank, monkeypatch, job
):
    monkeypatch.setattr(manifest, "MAX_INLINE_SHARDS", 0)
    first, late = rank(job), rank(job)
    write_tars(data, [1])
    # Another list, whose table has the same bytes as the first.
    assert len(wdsload.open(data / "*.tar", index_dir=mine)) == 1
    for count in range(1, 13):
        assert first() == count
        write_tars(data, [1], f"new-{count}.tar")
        if job and count <= 4:
            assert late() == count
    kept = 9 if job else 2
    assert len([*mine.glob("*.wdstab")]) == len([*mine.glob("*.shardlist.json")]) == kept + 1
    assert len(wdsload.open(data / "*.tar", index_dir=mine)) == 1
    assert late() == (5 if job else 13)  # in a job, it is eight refreshes behind


@pytest.fixture(params=["srun", "torchrun"])
def program(request, data, mine, tmp_path):
    """Has a new process refresh as a rank of this run, and then adds a sample. One is there."""
    launcher = request.param

    def program(run, rank, command="train.py", group=None, meanwhile=lambda: None):
        if not (logs := tmp_path / f"attempt_{run}").exists():
            logs.mkdir()
        variables = {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_ID": run}
        if launcher == "torchrun":  # on several machines, where every run has the same id
            variables = {"RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "constant"}
            variables["TORCHELASTIC_ERROR_FILE"] = logs / "0/error.json"
        time.sleep(0.03)  # a process's age is counted in hundredths of a second
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            process.submit(become_rank, variables, f"{command} --rank={rank}", group).result()
            meanwhile()
            count = process.submit(refresh_and_count, data, mine, "1", True).result()
        write_tars(data, [1], f"new-{len(os.listdir(data))}.tar")
        time.sleep(0.03)
        return count

    write_tars(data, [1])
    return program


def test_a_rank_that_starts_after_its_runs_refresh_gets_that_list(program):
    assert [program(1, 0), program(1, 1)] == [1, 1]
    assert [program(1, 1), program(1, 0)] == [3, 3]  # the next program of the same script
    assert program(2, 0) == 5  # whose other rank never comes
    assert [program(3, 1), program(3, 0)] == [6, 6]


def test_a_rank_that_is_several_programs_behind_gets_the_list_of_each(program):
    assert [program(1, 0), program(1, 0)] == [1, 2]
    assert [program(1, 1), program(1, 1)] == [1, 2]
    assert [program(1, 1), program(1, 0)] == [5, 5]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_no_rank_takes_the_list_of_a_program_that_another_ran_alone(program, order):
    assert program(1, 0, "train.py --prepare") == 1
    assert [program(1, rank) for rank in order] == [2, 2]


def test_a_rank_that_waits_while_another_prepares_alone_gets_the_same_list_as_it(program):
    waited = program(1, 1, meanwhile=lambda: program(1, 0, "prepare.py"))
    assert program(1, 0) == waited


def test_a_process_group_joins_ranks_with_different_commands(program):
    assert [program(1, 0, "chief.py", "ours"), program(1, 1, "worker.py", "ours")] == [1, 1]


def test_a_process_group_tells_a_second_try_from_the_first(program):
    assert program(1, 0, group="first") == 1  # whose other rank died
    assert [program(1, rank, group="second") for rank in (1, 0)] == [2, 2]


def become_rank(variables, command, group):
    sys.orig_argv = ["python", *command.split()]
    if group:  # as a real one would name it, but without importing torch
        names = Job.run_names
        Job.run_names = lambda job: names(job) | {"group": group}
    os.environ.update({name: str(value) for name, value in variables.items()})
