"""Several writers on one folder: rivals, the ranks of a job, and those that die."""

import gc
import http.client
import http.server
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import wdsload
from tests.support.packing import run
from tests.support.shards import numbered, opened, read_all, write_packed, write_tars
from wdsload.dataset.index import index_dataset
from wdsload.errors import ChangedError, DataError, StorageError, UsageError
from wdsload.pack.items import Item
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.storage import Store, urls
from wdsload.write import joint, lease, presence
from wdsload.write.writer import ShardWriter

WRITE_AND_WAIT = """
import ast, sys
from wdsload.write import presence
from wdsload.write.writer import ShardWriter

presence.ANSWER_SECONDS = 0.1
writer = ShardWriter(sys.argv[1], max_count=2, **ast.literal_eval(sys.argv[2]))
for number in range(9):
    writer.write({"__key__": f"other{number}", "cls": number})
print("written", flush=True)
sys.stdin.read()
writer.close()
"""


class Place:
    def __init__(self, folder, options):
        self.folder, self.options, self.store = str(folder), options, Store(options)

    def writer(self, **options):
        return ShardWriter(self.folder, storage_options=self.options, **options)

    def write(self, samples, **options):
        return write_packed(self.folder, samples, storage_options=self.options, **options)

    def read(self, **options):
        return read_all(self.folder, self.store, **options)

    def files(self):
        return {urls.basename(url): stat for url, stat in self.store.list(self.folder).items()}

    def start_process(self, **options):
        options = repr(options | {"storage_options": self.options})
        command = [sys.executable, "-c", WRITE_AND_WAIT, self.folder, options]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"written\n"
        return process


@pytest.fixture
def local(tmp_path):
    return Place(tmp_path, None)


@pytest.fixture(params=["local", "s3"])
def place(request, local):
    if request.param == "local":
        return local
    s3 = request.getfixturevalue("s3")
    return Place(s3.url(), s3.options)


@pytest.fixture
def on_another_machine(monkeypatch):
    monkeypatch.setattr(lease, "is_alive", lambda data: None)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)


def test_a_second_process_is_refused_and_the_first_loses_nothing(place):
    with place.start_process() as first:
        for options in ({}, {"overwrite": True}, {"append": True}):
            with pytest.raises(UsageError, match="Another ShardWriter is writing"):
                place.writer(**options)
    assert first.returncode == 0
    assert [key for key, _ in place.read()] == [f"other{n}" for n in range(9)]


def test_of_writers_that_start_together_exactly_one_goes_on(place):
    barrier = threading.Barrier(4)

    def start(_):
        barrier.wait()
        try:
            return place.writer()
        except UsageError:
            return None

    with ThreadPoolExecutor(4) as pool:
        [winner] = filter(None, pool.map(start, range(4)))
    winner.close()
    assert place.read() == []


def test_splits_that_close_together_are_all_published(place):
    writers = [place.writer(split=f"s{n}") for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ShardWriter.close, writers))
    assert opened(place.folder, place.store, split="s0").splits == ["s0", "s1", "s2", "s3"]


def test_a_killed_writer_neither_locks_the_folder_nor_leaves_shards(place):
    with place.start_process() as killed:
        killed.kill()
    with pytest.raises(DataError, match="unfinished"):
        place.read()
    assert place.write(numbered(3)) == place.read()
    assert place.files().keys() == {
        "shardindex.json",
        "train-000000.tar",
        "train-000000.tar.wdsidx",
    }


def test_a_writer_that_was_dropped_does_not_lock_the_folder(local):
    local.writer().write({"__key__": "a", "cls": 1})
    gc.collect()
    assert local.write(numbered(3)) == local.read()


def test_a_silent_writer_is_replaced_and_then_harms_nothing(local, on_another_machine, monkeypatch):
    monkeypatch.setattr(presence, "ANSWER_SECONDS", 600)
    silent = local.writer(max_count=1)
    for key in "ab":
        silent.write({"__key__": key, "cls": 1})
    samples = local.write(numbered(3), max_count=1)
    with pytest.raises(StorageError, match="taken over"):
        silent.close()
    assert local.read() == samples


def test_ranks_write_one_split_which_appears_when_the_last_has_closed(place):
    parts = [numbered(5), [], numbered(3, 5)]
    for rank in (2, 0):
        place.write(parts[rank], rank=rank, world_size=3, max_count=2, metadata={f"m{rank}": 1})
        with pytest.raises(DataError, match="unfinished"):
            place.read()
    place.write(parts[1], rank=1, world_size=3)
    assert place.read() == numbered(8)
    assert opened(place.folder, place.store).metadata == {"m0": 1, "m2": 1}
    assert len(place.files()) == 1 + 2 * 5


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_rerun_is_not_mixed_with_the_job_whose_rank_died(local, order):
    with local.start_process(rank=0, world_size=2, job="first"):
        pass
    with local.start_process(rank=1, world_size=2, job="first") as killed:
        killed.kill()
    for rank in order:
        with pytest.raises(DataError, match="unfinished"):
            local.read()
        local.write(numbered(2, 2 * rank), rank=rank, world_size=2)
    assert local.read() == read_all(f"{local.folder}/*.tar") == numbered(4)


@pytest.fixture(params=["torchrun", "restart", "srun", "mpirun", "process group", "job="])
def launched(request, monkeypatch):
    """Makes this process a rank of two in a run, and gives the writer's options."""
    stores = {}

    def become(run, rank):
        monkeypatch.setattr(joint, "_process_token", lambda _: f"{run} {rank}")
        if request.param == "process group":
            import torch.distributed as dist
            import torch.testing._internal.distributed.fake_pg  # noqa: F401

            request.addfinalizer(lambda: dist.is_initialized() and dist.destroy_process_group())
            if dist.is_initialized():
                dist.destroy_process_group()
            store = stores.setdefault(run, dist.HashStore())
            dist.init_process_group("fake", rank=rank, world_size=2, store=store)
        torchrun = {"RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}
        error_file = f"/logs/none_x/attempt_{run}/{rank}/error.json"
        variables = {
            "torchrun": torchrun | {"TORCHELASTIC_RUN_ID": run, "TORCHELASTIC_ERROR_FILE": rank},
            "restart": torchrun | {"LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_ERROR_FILE": error_file},
            "srun": {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_ID": run},
            "mpirun": {
                "OMPI_COMM_WORLD_RANK": rank,
                "OMPI_COMM_WORLD_SIZE": 2,
                "PMIX_NAMESPACE": run,
            },
        }
        for name, value in variables.get(request.param, {}).items():
            monkeypatch.setenv(name, str(value))
        return {"rank": rank, "world_size": 2} | ({"job": run} if request.param == "job=" else {})

    return become


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_rerun_is_not_mixed_with_a_job_whose_rank_died_before_it_wrote(local, launched, order):
    local.write(numbered(3, 50), max_count=1, **launched("1", 0))
    for rank in order:
        with pytest.raises(DataError, match="unfinished"):
            local.read()
        local.write(numbered(2, 2 * rank), **launched("2", rank))
    assert local.read() == read_all(f"{local.folder}/*.tar") == numbered(4)


def test_ranks_that_were_launched_apart_still_write_one_split(local, monkeypatch):
    for rank in range(2):
        for name, value in {"RANK": 0, "WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": rank}.items():
            monkeypatch.setenv(name, str(value))
        local.write(numbered(2, 2 * rank), rank=rank, world_size=2)
    assert local.read() == numbered(4)


def test_ranks_whose_launchers_name_their_run_differently_are_told_of_job(
    local, monkeypatch, caplog
):
    for job in None, "second try":
        for rank in range(2):
            for name, value in {"RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": rank}.items():
                monkeypatch.setenv(name, str(value))
            monkeypatch.setattr(joint, "_process_token", f"{job} {rank}".format)
            local.write(numbered(2, 2 * rank), rank=rank, world_size=2, job=job)
        assert "the same job=" in caplog.text
    assert local.read() == numbered(4)


@pytest.mark.parametrize("job", ["", 7])
def test_a_job_is_named_by_text(local, job):
    with pytest.raises(UsageError, match="job must be text"):
        local.writer(rank=0, world_size=2, job=job)


def test_a_job_whose_rank_raised_can_run_again_on_fewer_ranks(local):
    for rank in (0, 2):
        local.write(numbered(2, 50), rank=rank, world_size=3)
    with pytest.raises(KeyError), local.writer(rank=1, world_size=3):
        raise KeyError
    for rank in range(2):
        local.write(numbered(2, 2 * rank), rank=rank, world_size=2)
    assert (local.read(), len(local.files())) == (numbered(4), 5)


def test_a_rank_that_runs_ahead_to_its_next_writer_loses_nothing(local):
    local.write(numbered(2), rank=0, world_size=2, append=True)
    for job in None, "next":
        with pytest.raises(UsageError, match="barrier"):
            local.writer(rank=0, world_size=2, append=True, job=job)
    local.write(numbered(2, 2), rank=1, world_size=2, append=True)
    assert local.read() == numbered(4)


def test_append_leaves_the_old_files_alone_and_comes_after_them(place):
    samples = place.write(numbered(3), max_count=2, append=True)
    for ranks in (1, 2, 2, 1):
        before = place.files()
        del before["shardindex.json"]
        for rank in range(ranks):
            assert place.read() == samples
            part = [(key, {"bin": b"x"}) for key, _ in numbered(3, len(samples) + 3 * rank)]
            place.write(part, max_count=2, append=True, rank=rank, world_size=ranks)
        samples = samples + [(key, {"bin": b"x"}) for key, _ in numbered(3 * ranks, len(samples))]
        assert before.items() <= place.files().items()
    assert place.read() == samples
    assert opened(place.folder, place.store).field_counts == {"bin": 18, "cls": 3, "txt": 3}


def test_a_killed_append_leaves_the_old_split(local):
    samples = local.write(numbered(3))
    with local.start_process(append=True) as killed:
        killed.kill()
    assert local.read() == read_all(f"{local.folder}/*.tar") == samples
    with pytest.raises(DataError, match=r"train-000001\.tar is no part"):
        opened(local.folder + "/train-{000000..000001}.tar")
    local.write(numbered(2, 3), append=True)
    assert local.read() == read_all(f"{local.folder}/*.tar") == numbered(5)


def test_append_to_other_tars_needs_their_manifest(local, tmp_path):
    samples = write_tars(tmp_path, [2])
    with pytest.raises(UsageError, match="wdsload index"):
        local.writer(append=True)
    index_dataset(tmp_path, store=local.store)
    assert samples + local.write(numbered(2, 2), append=True) == local.read()


def test_ranks_replace_a_split_only_when_all_have_closed(local):
    samples = local.write(numbered(5, 50), max_count=2)
    for _ in range(2):
        for rank in range(2):
            assert local.read() == samples
            local.write(numbered(2, 2 * rank), rank=rank, world_size=2, overwrite=True)
        samples = numbered(4)
        assert (local.read(), len(local.files())) == (samples, 5)


def test_ranks_in_separate_processes_need_a_name(local, monkeypatch):
    with local.start_process(rank=0, world_size=2):
        pass
    with pytest.raises(UsageError, match="same job="):
        local.writer(rank=1, world_size=2)
    monkeypatch.setenv("RAY_RAYLET_PID", "1")  # where one process serves many runs
    with pytest.raises(UsageError, match="same job="):
        local.writer(rank=0, world_size=2)
    with local.start_process(rank=0, world_size=2, job="named"):
        pass
    local.write(numbered(2), rank=1, world_size=2, job="named")
    assert len(local.read()) == 11


def test_a_rank_of_a_named_job_may_be_tried_again_but_not_run_twice(local):
    ranks = {"world_size": 2, "job": "named"}
    local.write(numbered(2), rank=0, **ranks)
    with local.start_process(rank=1, **ranks) as killed:
        with pytest.raises(UsageError, match="Another ShardWriter"):
            local.writer(rank=1, **ranks)
        killed.kill()
    local.write(numbered(2, 2), rank=1, **ranks)
    assert (local.read(), len(local.files())) == (numbered(4), 5)


def test_a_job_is_safe_while_any_of_its_ranks_is_at_work(local):
    with local.start_process(rank=0, world_size=2, job="a"):
        pass
    with local.writer(rank=1, world_size=2, job="a"):
        for options in {}, {"rank": 0, "world_size": 2, "job": "b"}:
            with pytest.raises(UsageError, match="Another ShardWriter"):
                local.writer(**options)
    assert len(local.read()) == 9


def test_a_late_rank_learns_that_its_job_was_taken_for_dead(local):
    with local.start_process(rank=0, world_size=2, job="a"):
        pass
    local.write(numbered(2), rank=0, world_size=2, job="b")
    with pytest.raises(UsageError, match="dropped the parts of the job 'a'"):
        local.writer(rank=1, world_size=2, job="a")
    local.write(numbered(2, 2), rank=1, world_size=2, job="b")
    assert local.read() == numbered(4)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_torchrun_restarts_on_several_machines_are_not_mixed(tmp_path, monkeypatch, order):
    local, logs = Place(tmp_path / "out", None), tmp_path / "attempt"
    logs.mkdir()
    variables = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "constant"}

    def write(attempt, rank, samples):
        own = {"RANK": rank, "TORCHELASTIC_ERROR_FILE": logs / "0/error.json"}
        for name, value in (variables | own).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(joint, "_process_token", f"{attempt} {rank}".format)
        local.write(samples, rank=rank, world_size=2)

    write(0, 0, numbered(3, 50))
    os.utime(logs, (time.time(),) * 2)
    for rank in order:
        write(1, rank, numbered(2, 2 * rank))
    assert local.read() == numbered(4)


def test_an_idle_writer_writes_nothing_but_answers_another_machine(
    local, on_another_machine, monkeypatch
):
    monkeypatch.setattr(presence, "ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 30)
    with local.writer():
        before = local.files()
        with pytest.raises(UsageError, match="Another ShardWriter"):
            local.writer()
        assert local.files() == before


def test_a_pack_and_any_other_writer_exclude_each_other(local, monkeypatch):
    items = {"train": [Item("a", {"cls": 1}, "here")]}
    with local.writer(split="val"), pytest.raises(UsageError, match="Another ShardWriter"):
        pack(items, local.folder, PackOptions(overwrite=True), metadata={})

    def run_tasks(function, tasks, **_):
        with pytest.raises(UsageError, match="Another pack"):
            local.writer(split="test")
        with pytest.raises(UsageError, match="Another pack"):
            pack(items, local.folder, PackOptions(overwrite=True), metadata={})
        yield from map(function, tasks)

    monkeypatch.setattr("wdsload.pack.pack.run_tasks", run_tasks)
    pack(items, local.folder, PackOptions(overwrite=True), metadata={})
    assert local.read() == [("a", {"cls": b"1"})]


def test_index_keeps_what_was_published_meanwhile_or_is_refused(local, tmp_path):
    def index_during(**options):
        def run_tasks(function, tasks):
            local.write(numbered(1, 50), **options)
            return map(function, tasks)

        index_dataset(tmp_path, store=local.store, run_tasks=run_tasks)

    samples = write_tars(tmp_path, [2])
    index_dataset(tmp_path, store=local.store)
    samples += write_tars(tmp_path, [1], "part-05.tar")
    index_during(split="extra", metadata={"a": 1})
    assert (local.read(), local.read(split="extra")) == (samples, numbered(1, 50))
    assert opened(tmp_path).metadata == {"a": 1}
    samples += write_tars(tmp_path, [1], "part-1.tar")
    with pytest.raises(ChangedError, match="Run the command again"):
        index_during(append=True)
    index_dataset(tmp_path, store=local.store)
    assert local.read() == samples + numbered(1, 50)


def test_a_selection_and_shards_do_not_come_to_share_a_folder(local, tmp_path_factory):
    write_packed(source := tmp_path_factory.mktemp("source"), numbered(2))
    with local.writer():
        assert run("select", source, local.folder, "--where", "true") == 2


@pytest.mark.parametrize("name", ["", "*.tar"])
def test_a_refresh_takes_neither_unpublished_nor_replaced_shards(tmp_path, name, monkeypatch):
    def refreshed():
        return wdsload.open(tmp_path / "data" / name, index_dir=tmp_path / "lists", refresh=True)

    write_tars(tmp_path / "data", [2], "train-{:06d}.tar")
    index_dataset(tmp_path / "data", store=Store())
    with ShardWriter(tmp_path / "data", overwrite=True, max_count=1) as writer:
        for key in "abc":
            writer.write({"__key__": key, "cls": 1})
            assert len(refreshed()) == 2
        monkeypatch.setattr("wdsload.write.leftovers.finish_swap", lambda *_: os.close(-1))
    with pytest.raises(ChangedError, match="has left the dataset"):
        refreshed()


class Unlistable(http.server.BaseHTTPRequestHandler):
    """Answers as S3 does without ListBucket: "forbidden" for listings and for missing files."""

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        status, headers, data = answer.status, answer.getheaders(), answer.read()
        upstream.close()
        if status == 404 or "list-type" in self.path or self.command in self.server.denied:
            data = b"<Error><Code>AccessDenied</Code></Error>" * (self.command != "HEAD")
            status, headers = 403, [("Content-Length", len(data))]
        self.send_response_only(status)
        for name, value in [*headers, ("Connection", "close")]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_DELETE = forward


def test_a_writer_needs_no_listing_but_never_overwrites_what_it_may_not_read(s3):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unlistable) as server:
        server.upstream, server.denied = s3.endpoint.removeprefix("http://"), ()
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        place = Place(s3.url(), s3.options | {"endpoint_url": endpoint})
        try:
            samples = place.write(numbered(2)) + place.write(numbered(2, 2), append=True)
            with pytest.raises(UsageError, match="already has"):
                place.writer()
            server.denied = ("GET", "HEAD")
            with pytest.raises(StorageError, match="denied"):
                place.writer()
            server.denied = ()
            assert place.read() == samples
        finally:
            server.shutdown()


def test_ranks_that_each_write_alone_are_told_how_to_write_together(tmp_path, monkeypatch):
    write_packed(tmp_path, numbered(1))
    with pytest.raises(UsageError, match=r"'train'\. Pass overwrite"):
        ShardWriter(tmp_path)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=r"rank= and world_size=.*erase"):
        ShardWriter(tmp_path)
