"""What wdsload costs besides decoding: the GIL, serial work, and memory over many epochs."""

import contextlib
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from benchmarks import processes
from benchmarks.contenders import endless, our_loader
from benchmarks.data import Settings
from benchmarks.jobs import Job
from benchmarks.report import Row, Table
from wdsload.native import extension

_STEP_SECONDS = 0.1
_EPOCHS = 40


@contextlib.contextmanager
def cpu_by_part() -> Iterator[Counter[str]]:
    """CPU seconds of the threads that end meanwhile, by name, and of the kernel's calls."""
    spans: list[tuple[str, float]] = []
    totals: Counter[str] = Counter()

    def timed(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            began = time.thread_time()
            try:
                return function(*arguments)
            finally:
                spans.append((name or threading.current_thread().name, time.thread_time() - began))

        return wrapper

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(threading.Thread, "run", timed(threading.Thread.run)))
        for name in ("render", "gather") if extension.available() else ():
            call = timed(getattr(extension.kernel, name), name)
            stack.enter_context(mock.patch.object(extension.kernel, name, call))
        yield totals
    for name, seconds in spans:
        totals[name] += seconds


def serial_work(job: Job, seconds: float) -> Row:
    with our_loader(job) as loader:
        with contextlib.closing(endless(loader)) as batches:
            next(batches)
        tree, own, caller = processes.cpu_seconds(), time.process_time(), time.thread_time()
        with cpu_by_part() as parts, contextlib.closing(endless(loader)) as batches:
            began, count = time.perf_counter(), 0
            while not count or time.perf_counter() - began < seconds:
                next(batches)
                count += 1
        own, caller = time.process_time() - own, time.thread_time() - caller
        tree = processes.cpu_seconds() - tree
    locked = own - parts["render"] - parts["gather"]
    return {
        "CPU ms/batch": 1000 * tree / count,
        "caller ms": 1000 * caller / count,
        "planner ms": 1000 * parts["wdsload-plan"] / count,
        "GIL ms, at most": 1000 * locked / count,
        "cap in cores, at least": tree / locked,
    }


def python_work(rounds: int) -> None:
    table = {}
    for number in range(rounds):
        table[number & 255] = str(number)


def seconds_without_a_core() -> float:
    """How long this thread has been ready to run but has not run. Only Linux tells."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def timed_steps(rounds: int, seconds: float, before_each: Callable[[], Any]) -> Counter[str]:
    totals: Counter[str] = Counter()
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < seconds:
        asked = time.perf_counter()
        before_each()
        queued, start, cpu = seconds_without_a_core(), time.perf_counter(), time.thread_time()
        python_work(rounds)
        totals["cpu"] += time.thread_time() - cpu
        totals["wall"] += time.perf_counter() - start
        totals["queued"] += seconds_without_a_core() - queued
        totals["waited"] += start - asked
        count += 1
    return Counter({name: total / count for name, total in totals.items()})


def slowdown(job: Job, seconds: float, rounds: int) -> Row:
    cpu = time.thread_time()
    python_work(500_000)
    size = int(500_000 * _STEP_SECONDS / (time.thread_time() - cpu))
    rows = []
    with our_loader(job) as loader:
        for _ in range(rounds):
            alone = timed_steps(size, seconds / 2, lambda: None)
            with contextlib.closing(endless(loader)) as batches:
                timed_steps(size, seconds / 4, batches.__next__)
                beside = timed_steps(size, seconds, batches.__next__)
            bare, loaded = (each["wall"] - each["queued"] for each in (alone, beside))
            rows.append(
                {
                    "step ms alone": 1000 * bare,
                    "with loader": 1000 * beside["wall"],
                    "of that without a core": 1000 * beside["queued"],
                    "without the GIL": 1000 * (loaded - beside["cpu"]),
                    "slower beyond CPU share %": 100 * (loaded / bare - 1),
                    "ms waiting for a batch": 1000 * beside["waited"],
                }
            )
    medians = {name: statistics.median(row[name] for row in rows) for name in rows[0]}
    return medians | {"GIL ms/batch, at most": serial_work(job, seconds)["GIL ms, at most"]}


def memory_by_epoch(job: Job, epochs: int) -> Row:
    process, row = psutil.Process(), {}
    with our_loader(job) as loader:
        for epoch in range(1, epochs + 1):
            for _ in loader:
                pass
            if epoch in (1, epochs // 4, epochs // 2, epochs):
                row[f"MiB after epoch {epoch}"] = process.memory_info().rss / 2**20
        return row | {"threads": threading.active_count(), "open files": process.num_fds()}


def _for_chains(
    settings: Settings, batches: dict[str, int], measure: Callable[..., Row], *arguments: Any
) -> list[Row]:
    rows = []
    with processes.Process() as process:
        for chain, batch in batches.items():
            kind = "tiny" if chain == "tiny" else "photos"
            job = Job(settings.shards(kind, captions=chain == "trivial"), chain, batch)
            if settings.quick:
                job = replace(job, batch=2)
            elif measure is memory_by_epoch:
                job = replace(job, limit=4 * batch if kind == "photos" else 32 * batch)
            rows.append(
                {"chain": chain, "batch": job.batch} | process.call(measure, job, *arguments)
            )
    return rows


def run_gil(settings: Settings) -> Iterator[Table]:
    chains = {"train": 64, "trivial": 32, "tiny": 256}
    rows = _for_chains(settings, chains, slowdown, settings.seconds, settings.rounds)
    yield Table("a step of pure Python in the main thread, which takes a batch each time", rows)


def run_serial(settings: Settings) -> Iterator[Table]:
    chains = {"train": 256, "eval": 256, "tiny": 256, "trivial": 64, "lambda": 64}
    yield Table(
        "work that cannot be shared among cores. All of the process's CPU time outside the "
        "kernel\ncounts as holding the GIL, though some (system calls, numpy's copies) does not",
        _for_chains(settings, chains, serial_work, 2 * settings.seconds),
    )


def run_memory(settings: Settings) -> Iterator[Table]:
    chains = {"train": 64, "tiny": 256, "lambda": 32}
    rows = _for_chains(settings, chains, memory_by_epoch, 2 if settings.quick else _EPOCHS)
    yield Table("resident memory over short epochs, torch included", rows)
