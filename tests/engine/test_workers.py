"""User code: in worker processes, reproducible, and leaving nothing behind."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import wdsload
from tests.support import datasets
from tests.support.promises import run_job
from tests.support.resources import resources
from tests.support.warm import warm_python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 50, 20)


@pytest.fixture
def data(folder):
    return wdsload.open(folder).decode(label="cls", x="npy")


def test_a_lambda_gives_the_same_under_fork_spawn_and_no_workers(data):
    offset, rng = torch.tensor(3.0), np.random.default_rng()
    noisy = data.shuffle().transform(
        "x",
        lambda x: torch.rand(2000) + random.random() + np.random.rand() + rng.normal(offset + x[0]),
    )
    runs = [
        run_job([noisy.batch(8).load(**options)])[0]
        for options in (
            {"workers": 0},
            {"workers": 2, "start_method": "fork"},
            {"workers": 1, "start_method": "spawn"},
        )
    ]
    assert runs[0] == runs[1] == runs[2]


def test_python_runs_in_other_processes_unless_declared_thread_safe(data):
    def pids(**options):
        tagged = data.repeat(9).map(lambda _: {"pid": os.getpid()}, **options).batch(8)
        return {pid for batch in tagged.load(workers=2) for pid in batch["pid"].tolist()}

    assert os.getpid() not in pids()
    assert pids(threads=True) == {os.getpid()}


def test_the_users_generators_are_left_alone(data):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item(), torch.get_num_threads()

    noisy = data.transform("x", lambda _: random.random() + np.random.rand() + torch.rand(1))
    assert draws(lambda: (list(noisy.batch(8).load(workers=0)), noisy[0])) == draws(lambda: None)


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize("workers, threads", [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("error", [KeyError("my own"), Odd("my", "own"), StopIteration("my own")])
def test_an_exception_brings_key_and_traceback(folder, workers, threads, error):
    def fail_on_33(label):
        if label == 33:
            raise error
        return label

    data = wdsload.open(folder, on_error="skip").decode(label="cls")
    with pytest.raises(wdsload.StageError, match=r"train-000001\.tar, sample 's0033'") as caught:
        data = data.transform("label", fail_on_33, threads=threads).batch(4)
        list(data.load(workers=workers, start_method="fork"))  # `Odd` cannot be unpickled
    if not (threads and isinstance(error, StopIteration)):
        assert "in fail_on_33" in str(caught.value) and "own" in str(caught.value)
    assert isinstance(caught.value, KeyError) == isinstance(error, KeyError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_map_that_returns_nothing_is_told_about_filter(data):
    with pytest.raises(wdsload.Error, match=r"returned NoneType.*filter"):
        list(data.map(lambda _: None).batch(4).load(workers=1))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_floats_that_numpy_lacks_come_from_a_worker(data, dtype):
    small = data.select(range(4)).transform(
        "label", lambda n: torch.tensor([[n, 1], [2, 3]]).to(dtype).T
    )
    (batch,) = small.batch(4).load(workers=1)
    assert batch["label"].dtype == dtype
    assert batch["label"].float().tolist() == [[[n, 2], [1, 3]] for n in range(4)]


def test_a_value_that_cannot_be_pickled_is_named(data):
    with pytest.raises(wdsload.UsageError, match="cannot leave its worker"):
        list(data.transform("x", lambda _: threading.Lock()).batch(4).load(workers=1))


@pytest.mark.parametrize(
    "die, message",
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"), (lambda: sys.exit(3), "status 3")],
)
def test_a_killed_worker_raises(data, die, message):
    loader = data.transform("label", lambda n: die() if n == 40 else n).batch(4).load(workers=2)
    with pytest.raises(wdsload.WorkerError, match=message):
        list(loader)


@pytest.mark.parametrize("user_code", [False, True])
@pytest.mark.parametrize("ending", ["break", "last batch", "close", "error"])
def test_nothing_is_left_behind(data, user_code, ending):
    data = data.repeat(1 if ending == "last batch" else 10**6)
    data = data.map(lambda sample: sample) if user_code else data
    loader = data.batch(10).load(workers=2, start_method="fork")  # others stay until `close`
    before = resources()
    if ending == "break":
        for _ in loader:
            assert resources() - before
            break
    elif ending == "error":
        with pytest.raises(ZeroDivisionError):
            for _ in loader:
                raise ZeroDivisionError
    else:
        batches = iter(loader)
        for _ in range(5):
            next(batches)
        if ending == "close":
            loader.close()
    assert not resources() - before


SLOW_JOB = """
import os, sys, time, wdsload
slow = lambda label: time.sleep(600) if os.path.exists(sys.argv[2]) else label
batches = iter(wdsload.open(sys.argv[1]).decode(label="cls").transform("label", slow)
               .repeat(1000).batch(32).load(workers=2))
next(batches)
os.mkdir(sys.argv[2])
print("ready", flush=True)
if sys.stdin.readline().strip() == "wait":
    list(batches)
"""


@pytest.mark.parametrize("ending", ["ctrl-c", "exit", "kill"])
def test_a_job_that_ends_takes_its_workers_along(folder, ending, tmp_path):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SLOW_JOB, folder, tmp_path / "be slow"]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            workers = psutil.Process(job.pid).children()
            assert len(workers) == 2
            print("exit" if ending == "exit" else "wait", file=job.stdin, flush=True)
            if ending == "ctrl-c":
                time.sleep(0.3)
                os.killpg(job.pid, signal.SIGINT)
            elif ending == "kill":
                job.kill()
            errors = job.communicate(timeout=60)[1]  # the workers hold these pipes too
        finally:
            job.kill()
    assert errors.count("Traceback") == (ending == "ctrl-c")


OWN_CLASSES = """
import enum, sys, wdsload
Kind = enum.Enum("Kind", "A B")
class Mine(Exception): pass
def fail(sample): raise Mine
data = wdsload.open(sys.argv[1]).select([0]).expand(lambda _: list(Kind))
(batch,) = data.map(lambda s: {"b": s["__variant__"] is Kind.B, "own": Kind.A}).batch(2).load()
assert batch["b"].tolist() == [False, True] and batch["own"][0] is Kind.A
try:
    list(data.map(fail).batch(2).load())
except Mine:
    print("caught")
"""


def test_a_scripts_classes_keep_their_identity_in_workers(folder):
    assert subprocess.check_output([warm_python(), "-c", OWN_CLASSES, folder]) == b"caught\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_started_workers_stay_between_passes_and_get_the_stages_again(data, method):
    setting = {"scale": 1}
    tagged = data.map(lambda s: {"pid": os.getpid(), "n": s["label"] * setting["scale"]})
    loader = tagged.batch(5).load(workers=1, start_method=method)
    (pid,) = {pid for batch in loader for pid in batch["pid"].tolist()}
    for setting["scale"] in 2, 3:
        batch = next(iter(loader))  # which leaves its pass early
        assert batch["n"].tolist() == [n * setting["scale"] for n in range(5)]
        assert batch["pid"].tolist() == [pid] * 5
    if method == "spawn":
        loader.close()
    else:
        del loader
    assert not psutil.pid_exists(pid)


GLOBAL = 0


def test_forked_workers_see_the_globals_of_each_pass(data, monkeypatch):
    loader = data.map(lambda _: {"n": GLOBAL}).batch(50).load(workers=1, start_method="fork")
    for value in 1, 2:
        monkeypatch.setitem(globals(), "GLOBAL", value)
        assert next(iter(loader))["n"].tolist() == [value] * 50


@pytest.mark.skipif(sys.platform == "darwin", reason="it spawns")
def test_a_script_needs_no_guard_whatever_pythons_own_start_method(folder, tmp_path):
    (script := tmp_path / "job.py").write_text("""
import multiprocessing, sys, wdsload
multiprocessing.set_start_method("forkserver", force=True)  # the default from Python 3.14 on
print(len(list(wdsload.open(sys.argv[1]).map(lambda s: s).batch(10).load(workers=1))))
""")
    assert subprocess.check_output([warm_python(), script, folder], text=True) == "5\n"


def test_a_program_that_has_chosen_spawn_is_not_forked(folder, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    monkeypatch.setattr(sys, "only_in_this_process", True, raising=False)
    data = wdsload.open(folder).map(lambda _: {"is_copy": hasattr(sys, "only_in_this_process")})
    with data.batch(10).load(workers=1) as loader:
        assert not next(iter(loader))["is_copy"].any()


def test_a_fork_servers_busy_workers_end_with_a_killed_job(folder):
    script = """
import os, sys, time, wdsload
stuck = lambda sample: (print(os.getpid(), flush=True), time.sleep(600))
list(wdsload.open(sys.argv[1]).map(stuck).batch(4).load(workers=1, start_method="forkserver"))
"""
    with subprocess.Popen([sys.executable, "-c", script, folder], stdout=subprocess.PIPE) as job:
        worker = psutil.Process(int(job.stdout.readline()))
        job.kill()
        try:
            job.communicate(timeout=20)  # the worker holds this pipe too
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
