"""How every race is timed: ways to do one job take turns, and their medians count.

A loader's clock starts once it has warmed up and handed over as many batches as it can hold, and
stops after a whole burst.
"""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from benchmarks.jobs import Feed
from benchmarks.processes import cpu_seconds

Name = TypeVar("Name")
Result = TypeVar("Result")


class Turn(NamedTuple):
    rate: float  # things a second
    cpu_ms: float  # for each, child processes included


def timed(work: Callable[[], int], seconds: float = 0) -> Turn:
    """`work` returns how many things it did. It is repeated until `seconds` have passed."""
    cpu_before, began, count = cpu_seconds(), time.perf_counter(), 0
    while not count or time.perf_counter() - began < seconds:
        count += work()
    return Turn(count / (time.perf_counter() - began), 1000 * (cpu_seconds() - cpu_before) / count)


def timed_once(work: Callable[[], Any]) -> Turn:
    return timed(lambda: len([work()]))


def warm_up(feed: Feed, seconds: float) -> None:
    next(feed.batches)
    began = time.perf_counter()
    deque(itertools.islice(feed.batches, feed.ahead + feed.burst - 1), 0)
    while time.perf_counter() - began < seconds:
        deque(itertools.islice(feed.batches, feed.burst), 0)


def timed_feed(feed: Feed, seconds: float, size: Callable[[Any], int]) -> Turn:
    """`size` counts a batch's things. As in a loop, a batch is held until the next has come."""
    warm_up(feed, seconds / 5)
    sizes = (size(batch) for batch in feed.batches)
    return timed(lambda: sum(itertools.islice(sizes, feed.burst)), seconds)


def best_workers(turn: Callable[[int], Turn | None], counts: Sequence[int]) -> int:
    """A turn that failed is None."""
    return counts[0] if len(counts) == 1 else max(counts, key=lambda count: turn(count) or ())


def in_turns(ways: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """Every other round goes backwards, so that a machine's drift favours nobody."""
    results: dict[Name, list[Result]] = {name: [] for name in ways}
    for number in range(rounds):
        for name in [*ways][:: -1 if number % 2 else 1]:
            results[name].append(ways[name]())
    return results


def median(turns: Iterable[Turn]) -> Turn:
    return Turn(*map(statistics.median, zip(*turns, strict=True)))


def medians(ways: Mapping[Name, Callable[[], Turn]], rounds: int) -> dict[Name, Turn]:
    return {name: median(turns) for name, turns in in_turns(ways, rounds).items()}
