"""Let contenders take turns at one job.

Each has its own process, which lives through the race. Its loader lives for one turn only, so
nothing runs or is prefetched during another's turn. A turn's clock starts once the loader has
warmed up and handed over as many batches as it can hold, and stops after a whole burst.
"""

import contextlib
import gc
import importlib
import importlib.util
import itertools
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks import processes
from benchmarks.contenders import CONTENDERS, PEERS
from benchmarks.data import Settings
from benchmarks.jobs import Feed, Job
from benchmarks.processes import Failed, Process, cpu_seconds
from benchmarks.report import LEAD, Row


def synchronize(job: Job) -> None:
    import torch

    if str(job.device).startswith("cuda"):
        torch.cuda.current_stream(job.device).synchronize()


def warm_up(feed: Feed, seconds: float) -> None:
    next(feed.batches)
    began = time.perf_counter()
    deque(itertools.islice(feed.batches, feed.ahead + feed.burst - 1), 0)
    while time.perf_counter() - began < seconds:
        deque(itertools.islice(feed.batches, feed.burst), 0)


def take_turn(name: str, job: Job, workers: int, seconds: float) -> tuple[float, float]:
    """Images a second, and CPU seconds an image."""
    with CONTENDERS[name].start(job, workers) as feed:
        warm_up(feed, seconds / 5)
        began, cpu_before, count = time.perf_counter(), cpu_seconds(), 0
        while not count or time.perf_counter() - began < seconds:
            count += sum(len(next(feed.batches)[1]) for _ in range(feed.burst))
            synchronize(job)
        return count / (time.perf_counter() - began), (cpu_seconds() - cpu_before) / count


def then_tidy(function: Callable[..., Any], *arguments: Any) -> Any:
    """Some loaders stop only when they are collected."""
    result = function(*arguments)
    gc.collect()
    return result


def import_modules(name: str) -> None:
    import torchvision  # noqa: F401

    if name != "litdata":  # which must be configured first
        importlib.import_module(CONTENDERS[name].module)
    gc.freeze()  # or each collection in a forked worker would copy the modules' pages


def is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(CONTENDERS[name].module) is not None
    except ImportError:
        return False


@dataclass
class Entrant:
    name: str
    process: Process | None = None
    problem: str | None = None
    workers: int = 0
    turns: list[tuple[float, float]] = field(default_factory=list)
    peak: int = 0

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """None once it has failed."""
        if self.process is None or self.problem:
            return None
        self.process.begin(then_tidy, function, *arguments)
        return self.result()

    def result(self) -> Any:
        try:
            return self.process.result()
        except Failed as failed:
            print(f"{self.name} failed:\n{failed}", file=sys.stderr)
            self.problem = "failed: " + str(failed).strip().splitlines()[-1][:100]
            return None


@contextlib.contextmanager
def entrants(names: list[str], settings: Settings) -> Iterator[list[Entrant]]:
    unwanted = set() if settings.peers is None else set(PEERS) - set(settings.peers)
    everyone = [Entrant(name) for name in names if name not in unwanted]
    with contextlib.ExitStack() as stack:
        for entrant in everyone:
            if is_installed(entrant.name):
                entrant.process = stack.enter_context(processes.Process())
                entrant.process.begin(import_modules, entrant.name)
            else:
                entrant.problem = "not installed"
        for entrant in everyone:
            if entrant.process:
                entrant.result()
        yield everyone


def choose_workers(entrant: Entrant, job: Job, settings: Settings) -> None:
    counts = [1] if settings.quick else CONTENDERS[entrant.name].worker_counts
    entrant.workers = counts[0]
    if len(counts) > 1:
        turns = {
            n: entrant.call(take_turn, entrant.name, job, n, settings.seconds / 2) for n in counts
        }
        entrant.workers = max(counts, key=lambda n: turns[n] or (0, 0))


def race(everyone: list[Entrant], job: Job, settings: Settings) -> list[Row]:
    for entrant in everyone:
        choose_workers(entrant, job, settings)
        entrant.turns, entrant.peak = [], 0
    for number in range(settings.rounds):
        for entrant in reversed(everyone) if number % 2 else everyone:
            if turn := entrant.call(
                take_turn, entrant.name, job, entrant.workers, settings.seconds
            ):
                entrant.turns.append(turn)
                entrant.peak = max(entrant.peak, entrant.process.peak)
    rows = [_summary(entrant) for entrant in everyone]
    for row in rows:
        if "images/s" in row and "images/s" in rows[0]:
            row[LEAD] = rows[0]["images/s"] / row["images/s"]
    return rows


def _summary(entrant: Entrant) -> Row:
    if entrant.problem:
        return {"loader": entrant.name, "note": entrant.problem}
    rates, costs = zip(*entrant.turns, strict=True)
    return {
        "loader": entrant.name,
        "workers": entrant.workers,
        "images/s": statistics.median(rates),
        "slowest": min(rates),
        "fastest": max(rates),
        "CPU ms/image": 1000 * statistics.median(costs),
        "peak MiB": entrant.peak >> 20,
    }
