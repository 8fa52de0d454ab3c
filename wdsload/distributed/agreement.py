"""Catch ranks that would load different things, before their collectives hang or mislead.

A collective would itself hang when one rank uses a loader alone, so ranks meet in
torch.distributed's key-value store instead. Nothing tells which loaders of two processes belong
together, except that the same code made them: so a meeting's key comes from the call stack.
"""

import contextlib
import inspect
import json
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
import xxhash
from torch.utils.data import get_worker_info

from wdsload.distributed.ranks import Placement, process_group
from wdsload.errors import StateError, UsageError
from wdsload.feeds.feed import Feed
from wdsload.plan.state import Position

log = logging.getLogger("wdsload")

SETTING = "WDSLOAD_RANK_CHECK"
DEFAULT_WAIT = 5.0
_AGREED = "agreed"

Facts = dict[str, Any]

_loads: Counter[str] = Counter()  # by call site
_lonely: set[tuple[str, str]] = set()  # sites at which the others once did not come
_lives: dict[tuple[str, str], int] = {}


class Agreement:
    """One loader's check. Each pass costs a rank a few requests, at any world size."""

    def __init__(self, feed: Feed, placement: Placement, group: Any, name: str | None) -> None:
        definition, sizes, start = feed.definition, feed.share.sizes, feed.start
        self._placement, self._group, self._owner = placement, process_group(group), os.getpid()
        self._wait = _wait_setting() if placement.world > 1 else None
        self._meetings: list[_Meeting] = []  # those with no verdict yet
        if self._wait is None:
            return
        self._site = _call_site()
        _loads[self._site] += 1
        self._name = f"{self._site}.{_loads[self._site]}"
        self._passes: Counter[str] = Counter()
        self._facts = {
            "data and selection": f"{definition.selection.count:,} samples ({start.fingerprint})",
            "shuffle": _shuffle(start),
            "global batch size": _sizes(sizes),
            "drop_last": definition.drop_last,
        }

    def begin(self, start: Position, is_nested: bool) -> None:
        """Say where this pass starts, and wait a bounded time for the others to say the same."""
        if self._wait is None or (group := self._sharers()) is None:
            return
        # The position has a meeting of its own, so that a peek elsewhere is not compared with it.
        site = _call_site()
        self._passes[site] += 1
        with self._store_may_go():
            room = f"{_lifetime(group)}/{self._name}"
            # A conflict over the loader itself stays, and is raised at each pass.
            self._meetings = [each for each in self._meetings if each.key == f"{room}/loader"]
            if self._passes.total() == 1:
                self._attend(group, f"{room}/loader", self._facts)
            self._attend(group, f"{room}/{site}.{self._passes[site]}", _position_facts(start))
            wait = 0 if (self._site, site) in _lonely else self._wait
            if not _comes_true(self._is_settled, wait) and wait:
                _lonely.add((self._site, site))
                log.info(
                    "Not all of %d ranks began this pass within %g s. To read all the data on one "
                    "rank, use load(rank=0, world_size=1).",
                    self._placement.world,
                    wait,
                )

    def look(self, step: int, is_last: bool) -> None:
        """At steps 1, 2, 4 and so on, see whether a rank that came late has objected."""
        if self._meetings and step.bit_count() == 1 and self._sharers() is not None:
            with self._store_may_go():
                self._is_settled()

    def _sharers(self) -> Any:
        """The process group that shares the data, if it is known."""
        # A forked child must not talk on its parent's connection.
        is_child = os.getpid() != self._owner or get_worker_info() is not None
        if is_child or not (dist.is_available() and dist.is_initialized()):
            return None
        group: Any = self._group or dist.group.WORLD
        return group if self._placement[:2] == (group.rank(), group.size()) else None

    def _attend(self, group: Any, key: str, facts: Facts) -> None:
        meeting = _Meeting(group.get_group_store(), key, group.size())
        meeting.attend(dist.get_rank(), facts)
        self._meetings.append(meeting)

    def _is_settled(self) -> bool:
        for meeting in list(self._meetings):
            verdict = meeting.verdict()
            if verdict == _AGREED:
                self._meetings.remove(meeting)
            elif verdict is not None:
                meeting.leave(self._wait or 0)
                raise StateError(verdict)
        return not self._meetings

    @contextlib.contextmanager
    def _store_may_go(self) -> Iterator[None]:
        """The rank that hosts the store may finish first, which is no fault of the data."""
        try:
            yield
        except dist.DistError as error:
            log.info("Ranks are no longer compared, since their store is gone: %s", error)
            self._wait, self._meetings = None, []


@dataclass
class _Meeting:
    """The first rank to come sets the facts. The last to agree, or any that differs, rules."""

    store: Any
    key: str
    size: int

    def attend(self, rank: int, facts: Facts) -> None:
        said = json.dumps([rank, facts])
        first, its_facts = json.loads(self.store.compare_set(f"{self.key}/facts", "", said))
        if its_facts != facts:
            self._rule(_conflict(first, its_facts, rank, facts))
        elif self.store.add(f"{self.key}/came", 1) == self.size:
            self._rule(_AGREED)

    def _rule(self, verdict: str) -> None:
        self.store.compare_set(f"{self.key}/verdict", "", verdict)

    def verdict(self) -> str | None:
        key = f"{self.key}/verdict"
        return self.store.get(key).decode() if self.store.check([key]) else None

    def leave(self, wait: float) -> None:
        """Let the others read the verdict first: a launcher ends them all when one rank fails."""
        with contextlib.suppress(dist.DistError):
            self.store.add(f"{self.key}/told", 1)
            _comes_true(lambda: self.store.add(f"{self.key}/told", 0) >= self.size, wait)


def _lifetime(group: Any) -> str:
    """A key prefix that no earlier run of these workers used: torchrun's store outlives them."""
    prefix = f"wdsload/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{group.size()}"
    # When nodes come or go, torchrun restarts the workers without counting it.
    if (key := (group.group_name, prefix)) not in _lives:
        _lives[key] = group.get_group_store().add(f"{prefix}/lives/{group.rank()}", 1)
    return f"{prefix}/{_lives[key]}"


def _conflict(first: int, its_facts: Facts, rank: int, facts: Facts) -> str:
    differences = "; ".join(
        f"{name} is {its_facts.get(name)} on rank {first}, but {value} on rank {rank}"
        for name, value in facts.items()
        if its_facts.get(name) != value
    )
    return (
        f"The ranks disagree: {differences}. Build the same pipeline on every rank, with one seed "
        "(each rank takes its own part), and give all the same set_epoch and load_state_dict. If "
        f"they are meant to differ, use load(rank=0, world_size=1) or set {SETTING}=off."
    )


def _position_facts(start: Position) -> Facts:
    steps = (f"{steps} steps of {_sizes(sizes)}" for sizes, steps in start.history)
    return {
        "shuffle": _shuffle(start),
        "epoch": None if start.seed is None else start.epoch,  # stored order has no epochs
        "position": f"after {' and '.join(steps)}" if start.history else "the epoch's start",
    }


def _shuffle(position: Position) -> str:
    return "off" if position.seed is None else f"(seed={position.seed}, run={position.run})"


def _sizes(sizes: tuple[int, ...]) -> str:
    return "/".join(map(str, sizes))


def _call_site() -> str:
    """A digest of the call stack that is the same on machines with other paths.

    Generators are left out, since often one rank alone wraps the loader in a progress bar.
    """
    places = []
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            places.append((os.path.basename(frame.f_code.co_filename), frame.f_lineno))
        frame = frame.f_back
    return xxhash.xxh64_hexdigest(ascii(places).encode())


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    # Polled, since the store's own wait logs an alarming trace when it times out.
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited >= seconds:
            return False
        time.sleep(min(0.0005 + waited / 4, 0.1))
    return True


def _wait_setting() -> float | None:
    text = os.environ.get(SETTING) or str(DEFAULT_WAIT)
    if text.lower() == "off":
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"${SETTING} is {text!r}. Give the seconds to wait for other ranks, or 'off'.")
