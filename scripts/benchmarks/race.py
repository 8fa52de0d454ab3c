"""Let contenders take turns at one job.

Each has its own process, which lives through the race. Its loader lives for one turn only, so
nothing runs or is prefetched during another's turn.
"""

import contextlib
import gc
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import processes
from benchmarks.contenders import CONTENDERS, PEERS
from benchmarks.data import Settings
from benchmarks.jobs import Job
from benchmarks.processes import Failed, Process
from benchmarks.report import LEAD, Row
from benchmarks.timing import Turn, best_workers, in_turns, median, timed_feed


def synchronize(job: Job) -> None:
    import torch

    if str(job.device).startswith("cuda"):
        torch.cuda.current_stream(job.device).synchronize()


def take_turn(name: str, job: Job, workers: int, seconds: float) -> Turn:
    def size(batch: Any) -> int:
        synchronize(job)
        return len(batch[1])

    with CONTENDERS[name].start(job, workers) as feed:
        return timed_feed(feed, seconds, size)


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
            self.problem = failed.note
            return None

    def turn(self, job: Job, seconds: float, workers: int) -> Turn | None:
        if turn := self.call(take_turn, self.name, job, workers, seconds):
            self.peak = max(self.peak, self.process.peak)
        return turn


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
    entrant.workers = best_workers(partial(entrant.turn, job, settings.seconds / 2), counts)
    entrant.peak = 0


def race(everyone: list[Entrant], job: Job, settings: Settings) -> list[Row]:
    for entrant in everyone:
        choose_workers(entrant, job, settings)
    ways = {each.name: partial(each.turn, job, settings.seconds, each.workers) for each in everyone}
    turns = in_turns(ways, settings.rounds)
    rows = [_summary(entrant, turns[entrant.name]) for entrant in everyone]
    for row in rows:
        if "images/s" in row and "images/s" in rows[0]:
            row[LEAD] = rows[0]["images/s"] / row["images/s"]
    return rows


def _summary(entrant: Entrant, turns: list[Turn]) -> Row:
    if entrant.problem:
        return {"loader": entrant.name, "note": entrant.problem}
    return {
        "loader": entrant.name,
        "workers": entrant.workers,
        "images/s": median(turns).rate,
        "slowest": min(turns).rate,
        "fastest": max(turns).rate,
        "CPU ms/image": median(turns).cpu_ms,
        "peak MiB": entrant.peak >> 20,
    }
