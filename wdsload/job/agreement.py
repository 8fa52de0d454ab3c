"""Catch ranks that would load different things, before their collectives hang or mislead.

A collective would itself hang when one rank uses a loader alone, so ranks meet in
torch.distributed's key-value store instead. Nothing tells which loaders of two processes belong
together, except a name or that the same code made them: so a meeting's key comes from one of those.

A pass may be one rank's look at a batch, so no rank waits at its start. Whoever comes second and
differs raises, and the first learns of that at its next look or at the pass's end.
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
from wdsload.job.groups import RankGroup, has_group, job_store, members
from wdsload.job.job import FROM_ARGUMENTS, Job
from wdsload.job.process import process_age, process_name

log = logging.getLogger("wdsload")

SETTING = "WDSLOAD_RANK_CHECK"
_END_WAIT = 300.0
_TELLING_WAIT = 5.0  # before a rank raises, for the others to read why
_AGREED = "agreed"
_BY_NAME = "pass"  # in place of a call site
_IMPORTED = time.monotonic()

Facts = dict[str, Any]

_loads: Counter[str] = Counter()  # by call site
_lives: dict[str, str] = {}  # by group
_endings: Counter[str] = Counter()  # of whole passes, by what they read


class Agreement:
    """One loader's check. Each pass costs a rank a few requests, at any world size."""

    def __init__(self, facts: Facts, job: Job, group: RankGroup, name: str | None) -> None:
        self._facts = facts
        self._job, self._has_own_group, self._owner = job, group is not None, os.getpid()
        self._wait = _wait_setting() if job.world > 1 else None
        self._meetings: list[_Meeting] = []  # those with no verdict yet
        self._is_placed_by_hand = job.origin == FROM_ARGUMENTS
        self._predates_group = not self._is_placed_by_hand and not has_group()
        if not isinstance(name, str | None):
            raise UsageError(f'name must be a str, such as "train", not {name!r}.')
        if self._wait is None:
            return
        self._group = _digest([*range(job.world)] if group is None else members(group))
        self._is_named = name is not None
        self._site = _call_site() if name is None else _digest(name)
        _loads[self._site] += 1
        self._name = f"{self._site}.{_loads[self._site]}"
        self._passes: Counter[str] = Counter()  # by place
        self._attended: set[str] = set()
        self._uncounted = ""  # where a named pass will report, unless it is just one look

    def begin(self, position: Facts, is_whole: bool, is_nested: bool) -> Callable[[], None]:
        """Say where this pass starts, and compare that with what others have said so far.

        Returns what to call if the caller's loop runs to its end.
        """
        self._require_its_world()
        if self._wait is None or not self._can_meet():
            return lambda: None
        # The position has a meeting of its own, so that a peek elsewhere is not compared with it.
        is_by_name = self._is_named and not is_nested
        site = _BY_NAME if is_by_name else _call_site()
        turn = self._passes[site]
        if not is_by_name:
            self._passes[site] += 1
        with self._store_may_go():
            room = f"{_lifetime(self._group, self._job.rank)}/{self._name}"
            # A conflict over the loader itself stays, and is raised at each pass.
            kept = f"{room}/loader", f"{room}/{site}.{turn}"
            self._meetings = [each for each in self._meetings if each.key in kept]
            joining = kept[1]
            if is_by_name:  # a look shares that meeting with the next pass, but joins nothing
                joining = self._uncounted = f"{joining}/counted"
            self._attend(kept[0], self._facts)
            self._attend(kept[1], position)
            self._heed_verdicts()
            if is_whole:
                return functools.partial(self._end, joining, self._facts | position)
        return lambda: None

    def look(self, step: int, is_last: bool) -> None:
        """At steps 1, 2, 4 and so on, and the last, see whether a later rank has objected."""
        if step > 1 or is_last:
            self._count_pass()
        if step.bit_count() == 1 or is_last:
            self._require_its_world()
            if self._meetings and self._can_meet():
                with self._store_may_go():
                    self._heed_verdicts()

    def _count_pass(self) -> None:
        """A named loader's pass has turned out to be more than a look."""
        if self._wait is None or not self._uncounted:
            return
        key, self._uncounted = self._uncounted, ""
        self._passes[_BY_NAME] += 1
        if self._can_meet():
            with self._store_may_go():
                self._attend(key, {})

    def _end(self, key: str, facts: Facts) -> None:
        """Refuse a whole pass that other ranks stayed out of, since nobody read their shares.

        They have joined it if they began the same loop, went beyond a look at a loader of the same
        name, or read the same from any other line.
        """
        if self._wait is None or self._is_placed_by_hand or not self._can_meet():
            return
        rank, world, _ = self._job
        read = f"{_lifetime(self._group, rank)}/ended/{_digest(facts)}"
        _endings[read] += 1
        if key in self._attended and all(each.key != key for each in self._meetings):
            return  # all came, and the store may be gone by now
        store, ended = job_store(), f"{read}.{_endings[read]}"

        def joined() -> int:
            count = max(store.add(f"{key}/came", 0), store.add(ended, 0))
            self._heed_verdicts()  # afterwards, since one that is counted may have disagreed
            return count

        with self._store_may_go():
            store.add(ended, 1)
            try:
                if not _comes_true(lambda: joined() >= world, self._wait):
                    raise self._not_joined(joined())
            except (StateError, UsageError):  # the program may catch it and go on with the others
                store.add(ended, -1)
                _endings[read] -= 1
                raise

    def _not_joined(self, count: int) -> UsageError:
        rank, world, _ = self._job
        return UsageError(
            f"Only {count} of {world} ranks joined this pass within {self._wait:g} s of its "
            f"end, so rank {rank} read just its own share of the data. To read it all on one "
            "rank, use load(rank=0, world_size=1); to share it among some, load(group=...). "
            "If the others load it from other lines of code, give all the same "
            f"load(name=...). If they come later, raise ${SETTING}."
        )

    def _require_its_world(self) -> None:
        rank, world, _ = self._job
        if self._predates_group and has_group() and dist.get_world_size() > world:
            raise UsageError(
                f"This loader was made before init_process_group, as rank {rank} of {world}, so "
                f"the job's {dist.get_world_size()} ranks would read the same samples. Call load() "
                "after it. To read all the data on this rank, use load(rank=0, world_size=1)."
            )

    def _can_meet(self) -> bool:
        """Whether torch.distributed knows the ranks that share the data."""
        # A forked child must not talk on its parent's connection.
        is_child = os.getpid() != self._owner or get_worker_info() is not None
        if is_child or not has_group():
            return False
        return self._has_own_group or self._job[:2] == (dist.get_rank(), dist.get_world_size())

    def _attend(self, key: str, facts: Facts) -> None:
        if key in self._attended:
            return
        self._attended = {each for each in self._attended if each.endswith("/loader")} | {key}
        meeting = _Meeting(job_store(), key, self._job.world)
        meeting.attend(dist.get_rank(), facts)
        self._meetings.append(meeting)

    def _heed_verdicts(self) -> None:
        # The loader's is read last and heeded first, so that all ranks leave the same meeting.
        verdicts = [(each, each.verdict()) for each in reversed(self._meetings)]
        for meeting, verdict in reversed(verdicts):
            if verdict == _AGREED:
                self._meetings.remove(meeting)
            elif verdict is not None:
                meeting.leave(min(self._wait or 0, _TELLING_WAIT))
                raise StateError(verdict)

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


def _lifetime(group: str, rank: int) -> str:
    """A key prefix that no earlier run of these workers used: torchrun's store outlives them.

    Its count of restarts will not do, since each node keeps its own. A prefix is an earlier run's
    if this rank has been there, or if it was begun before this process was.
    """
    store, number = job_store(), 0
    while group not in _lives:
        prefix, number = f"wdsload/{group}/{number}", number + 1
        begun = float(store.compare_set(f"{prefix}/begun", "", repr(time.time())))
        is_first_visit = store.add(f"{prefix}/visits/{rank}", 1) == 1
        if is_first_visit and begun >= _worker_start():
            _lives[group] = prefix
    return _lives[group]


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
    advice = (
        "Build the same pipeline on every rank, with one seed (each rank takes its own part), and "
        "give all the same set_epoch and load_state_dict."
    )
    if its_facts | {"exclude": None} == facts | {"exclude": None}:
        advice = (
            "Any rank may be dealt any sample, so give all the whole list. To join lists that each "
            'rank made, such as stats()["skipped"], use torch.distributed.all_gather_object.'
        )
    return (
        f"The ranks disagree: {differences}. {advice} If they are meant to differ, use "
        f"load(rank=0, world_size=1) or set {SETTING}=off."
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
    return _digest(places)


def _digest(value: object) -> str:
    return xxhash.xxh64_hexdigest(ascii(value).encode())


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
    text = os.environ.get(SETTING) or str(_END_WAIT)
    if text.lower() == "off":
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"${SETTING} is {text!r}. Give the seconds to wait for other ranks, or 'off'.")
