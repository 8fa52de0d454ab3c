"""Catch ranks that would load different things, before their collectives hang or mislead.

A collective would itself hang when one rank uses a loader alone, so ranks meet in
torch.distributed's key-value store instead. Nothing tells which loaders of two processes belong
together, except a name or that the same code made them: so a meeting's key comes from one of those.
"""

import contextlib
import functools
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

from wdsload.errors import StateError, UsageError
from wdsload.job import launchers
from wdsload.job.job import FROM_ARGUMENTS, Job, RankGroup, process_group
from wdsload.job.process import process_age, process_name

log = logging.getLogger("wdsload")

SETTING = "WDSLOAD_RANK_CHECK"
START_WAIT = 5.0  # at most, since the pass may be one rank's look at a batch
END_WAIT = 300.0
_AGREED = "agreed"
_IMPORTED = time.monotonic()

Facts = dict[str, Any]

_loads: Counter[str] = Counter()  # by call site
_lonely: set[tuple[str, str]] = set()  # sites at which the others once did not come
_lives: dict[str, str] = {}  # by group
_endings: Counter[str] = Counter()  # of whole passes, by what they read


class Agreement:
    """One loader's check. Each pass costs a rank a few requests, at any world size."""

    def __init__(self, facts: Facts, job: Job, group: RankGroup, name: str | None) -> None:
        self._facts = facts
        self._job, self._group, self._owner = job, process_group(group), os.getpid()
        self._wait = _wait_setting() if job.world > 1 else None
        self._meetings: list[_Meeting] = []  # those with no verdict yet
        self._is_placed_by_hand = job.origin == FROM_ARGUMENTS
        self._predates_group = not self._is_placed_by_hand and not _has_group()
        if not isinstance(name, str | None):
            raise UsageError(f'name must be a str, such as "train", not {name!r}.')
        if self._wait is None:
            return
        self._is_named = name is not None
        self._site = _call_site() if name is None else xxhash.xxh64_hexdigest(ascii(name).encode())
        _loads[self._site] += 1
        self._name = f"{self._site}.{_loads[self._site]}"
        self._passes: Counter[str] = Counter()  # by place
        self._attended: set[str] = set()
        self._uncounted = ""  # the place of a pass that may yet turn out to be one look

    def begin(self, position: Facts, is_whole: bool, is_nested: bool) -> Callable[[], None]:
        """Say where this pass starts, and wait a short time for the others to say the same.

        Returns what to call if the caller's loop runs to its end.
        """
        self._require_its_world()
        if self._wait is None or (group := self._sharers()) is None:
            return lambda: None
        # The position has a meeting of its own, so that a peek elsewhere is not compared with it.
        is_by_name = self._is_named and not is_nested
        site = "pass" if is_by_name else _call_site()
        turn = self._passes[site]
        if is_by_name:
            self._uncounted = site
        else:
            self._passes[site] += 1
        with self._store_may_go():
            room = f"{_lifetime(group)}/{self._name}"
            # A conflict over the loader itself stays, and is raised at each pass.
            kept = f"{room}/loader", f"{room}/{site}.{turn}"
            self._meetings = [each for each in self._meetings if each.key in kept]
            self._attend(group, kept[0], self._facts)
            self._attend(group, kept[1], position)
            wait = 0 if is_nested or (self._site, site) in _lonely else min(self._wait, START_WAIT)
            if not _comes_true(self._is_settled, wait) and wait:
                _lonely.add((self._site, site))
            if is_whole:
                return functools.partial(self._end, kept[1], self._facts | position)
        return lambda: None

    def look(self, step: int, is_last: bool) -> None:
        """At steps 1, 2, 4 and so on, see whether a rank that came late has objected."""
        if self._wait is not None and self._uncounted and (step > 1 or is_last):
            self._passes[self._uncounted] += 1
            self._uncounted = ""
        if self._meetings and step.bit_count() == 1 and self._sharers() is not None:
            with self._store_may_go():
                self._is_settled()

    def _end(self, key: str, facts: Facts) -> None:
        """Refuse a whole pass that other ranks stayed out of, since nobody read their shares.

        They have joined it if they began the same loop, or read the same from any other line.
        """
        if self._wait is None or self._is_placed_by_hand or (group := self._sharers()) is None:
            return
        read = f"{_lifetime(group)}/ended/{xxhash.xxh64_hexdigest(ascii(facts).encode())}"
        _endings[read] += 1
        if key in self._attended and all(each.key != key for each in self._meetings):
            return  # all came, and the store may be gone by now
        store, ended = group.get_group_store(), f"{read}.{_endings[read]}"

        def joined() -> int:
            self._is_settled()  # raises if one came and disagreed
            return max(store.add(f"{key}/came", 0), store.add(ended, 0))

        rank, world, _ = self._job
        with self._store_may_go():
            store.add(ended, 1)
            if _comes_true(lambda: joined() >= world, self._wait):
                return
            count = joined()
            store.add(ended, -1)  # the program may catch this and go on with the others
            _endings[read] -= 1
            raise UsageError(
                f"Only {count} of {world} ranks joined this pass within {self._wait:g} s of its "
                f"end, so rank {rank} read just its own share of the data. To read it all on one "
                "rank, use load(rank=0, world_size=1); to share it among some, load(group=...). "
                "If the others load it from other lines of code, give all the same "
                f"load(name=...). If they come later, raise ${SETTING}."
            )

    def _require_its_world(self) -> None:
        rank, world, _ = self._job
        if self._predates_group and _has_group() and dist.get_world_size() > world:
            raise UsageError(
                f"This loader was made before init_process_group, as rank {rank} of {world}, so "
                f"the job's {dist.get_world_size()} ranks would read the same samples. Call load() "
                "after it. To read all the data on this rank, use load(rank=0, world_size=1)."
            )

    def _sharers(self) -> "dist.ProcessGroup | None":
        """The process group that shares the data, if it is known."""
        # A forked child must not talk on its parent's connection.
        is_child = os.getpid() != self._owner or get_worker_info() is not None
        if is_child or not _has_group():
            return None
        group = self._group or dist.group.WORLD
        return group if group and self._job[:2] == (group.rank(), group.size()) else None

    def _attend(self, group: "dist.ProcessGroup", key: str, facts: Facts) -> None:
        if key in self._attended:
            return
        self._attended = {each for each in self._attended if each.endswith("/loader")} | {key}
        meeting = _Meeting(group.get_group_store(), key, group.size())
        meeting.attend(dist.get_rank(), facts)
        self._meetings.append(meeting)

    def _is_settled(self) -> bool:
        # The loader's is read last and heeded first, so that all ranks leave the same meeting.
        verdicts = [(each, each.verdict()) for each in reversed(self._meetings)]
        for meeting, verdict in reversed(verdicts):
            if verdict == _AGREED:
                self._meetings.remove(meeting)
            elif verdict is not None:
                meeting.leave(min(self._wait or 0, START_WAIT))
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

    store: "dist.Store"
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


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _lifetime(group: "dist.ProcessGroup") -> str:
    """A key prefix that no earlier run of these workers used: torchrun's store outlives them.

    Its count of restarts will not do, since each node keeps its own. A prefix is an earlier run's
    if this rank has been there, or if it was begun before this process was.
    """
    store, number = group.get_group_store(), 0
    while group.group_name not in _lives:
        prefix, number = f"wdsload/{group.size()}/{number}", number + 1
        begun = float(store.compare_set(f"{prefix}/begun", "", repr(time.time())))
        is_first_visit = store.add(f"{prefix}/visits/{group.rank()}", 1) == 1
        if is_first_visit and begun >= _worker_start():
            _lives[group.group_name] = prefix
    return _lives[group.group_name]


def _worker_start() -> float:
    """When torchrun started this process. Other launchers start theirs at any time: then 0."""
    if not (launchers.is_under_torchrun() and process_name()):
        return 0
    return time.time() - max(process_age(), time.monotonic() - _IMPORTED)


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
    text = os.environ.get(SETTING) or str(END_WAIT)
    if text.lower() == "off":
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"${SETTING} is {text!r}. Give the seconds to wait for other ranks, or 'off'.")
