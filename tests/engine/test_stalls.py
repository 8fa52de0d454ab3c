"""A pass that stands still says what it waits for, and can be ended."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import wdsload
from tests.support import datasets
from wdsload.engine import waiting
from wdsload.engine.workers import Line
from wdsload.errors import StallError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 50, 20)


@pytest.fixture
def never():
    """A function that blocks on sample 33, until the test is over."""
    released = threading.Event()
    yield lambda label: released.wait() if int(label) == 33 else int(label)
    released.set()


@pytest.mark.parametrize("kind", ["processes", "threads", "decoder"])
def test_a_function_that_never_returns_is_named_with_its_sample(
    folder, never, kind, monkeypatch, warned
):
    monkeypatch.setattr(waiting, "FIRST_NOTICE_SECONDS", 1)
    data = wdsload.open(folder).decode(label=("cls", never) if kind == "decoder" else "cls")
    if kind != "decoder":
        data = data.transform("label", never, threads=kind == "threads")
    loader, seen = data.batch(4).load(workers=2, timeout=4, start_method="fork"), []
    told = r"\(.?label.*\) on .*train-000001\.tar, sample 's0033'"
    with pytest.raises(StallError, match=told):
        for batch in loader:
            seen += batch["label"].tolist()
    assert "The loader has waited" in warned()[-1]
    assert seen == list(range(len(seen))) and loader.state_dict()["history"] == [
        [[4], len(seen) // 4]
    ]


def test_a_stuck_sample_is_named_though_an_earlier_step_waits_behind_it(folder, never, monkeypatch):
    call = Line.call

    def overtaken(line, samples, *more):
        time.sleep(0.5 * (samples.key(0) == "s0000"))
        return call(line, samples, *more)

    monkeypatch.setattr(Line, "call", overtaken)
    data = wdsload.open(folder).decode(label="cls").transform("label", never)
    with pytest.raises(StallError, match=r"sample 's0033', in worker.* its turn after"):
        data = data.select([*range(8), *range(30, 38)]).batch(8)
        list(data.load(workers=1, timeout=4, start_method="fork"))


def test_a_stopped_worker_is_named(folder):
    def stop(label):
        return os.kill(os.getpid(), signal.SIGSTOP) if label == 0 else label

    data = wdsload.open(folder).decode(label="cls").transform("label", stop)
    with pytest.raises(StallError, match=r"sample 's0000'.* in worker process \d+"):
        list(data.batch(4).load(workers=1, timeout=1))


def test_shards_that_do_not_come_are_named():
    loader = wdsload.open("pipe:sleep 600", index=False).batch(4).load(workers=1, timeout=0.3)
    with pytest.raises(StallError, match="the indexes or shards of pipe:sleep"):
        next(iter(loader))


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": "1"}, {"timeout": 1, "workers": 0}]
)
def test_a_timeout_that_cannot_work_is_refused(folder, options):
    with pytest.raises(wdsload.UsageError, match="timeout must be"):
        wdsload.open(folder).batch(4).load(**options)


def test_a_second_ctrl_c_ends_a_pass_whose_threads_are_stuck(folder):
    script = f"""
import logging, sys, threading, wdsload
from wdsload.engine import waiting
waiting.FIRST_NOTICE_SECONDS = 0.1
logging.basicConfig(stream=sys.stdout)
data = wdsload.open({str(folder)!r}).map(lambda _: threading.Event().wait(), threads=True)
with data.batch(4).load(workers=2) as loader:
    list(loader)
"""
    command = [sys.executable, "-u", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        try:
            for _ in range(2):
                assert b"has waited" in job.stdout.readline()
                job.send_signal(signal.SIGINT)
                time.sleep(0.5)
            assert job.wait(60) == -signal.SIGINT
        finally:
            job.kill()
