"""Share a job among any processes that see one folder, with no leader and no collective call.

The work is cut into tasks. A process leases a task, does it and stores the result, so processes may
come late or die, and a job that was killed goes on where it stopped.
"""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import wdsload.write.lease
from wdsload.common.progress import progress_bar
from wdsload.errors import NotFoundError
from wdsload.format.checked_json import read_if_there, read_if_whole, seal
from wdsload.job.launchers import is_first_on_machine
from wdsload.storage import Stat, Store, urls
from wdsload.storage.parallel import map_threads
from wdsload.write.lease import Lease, pause

log = logging.getLogger("wdsload")

MAX_TASKS = 512  # so that one request lists them, with their leases
SHOW_SECONDS = 5.0

_VERSION = 1
_SHOWINGS_PER_LINE = 6
_SPARE_TRIES = 2
_FEW_ITEMS = 8

Item = Any  # a JSON value


class SharedTasks:
    """The tasks of one agenda, whose `name` no other agenda has. `sizes` are their bytes."""

    def __init__(self, store: Store, folder: str, name: str, sizes: list[int], length: int) -> None:
        self.name, self.sizes, self.length = name, sizes, length
        self._store, self._folder = store, folder
        self._random = random.SystemRandom()
        self._watched: dict[str, tuple[Stat, float]] = {}

    @classmethod
    def create(
        cls, store: Store, folder: str, name: str, items: Sequence[Item], sizes: Sequence[int]
    ) -> "SharedTasks":
        length = max(-(-len(items) // MAX_TASKS), min(len(items) // 16, _FEW_ITEMS), 1)
        parts = [slice(start, start + length) for start in range(0, len(items), length)]
        tasks = cls(store, folder, name, [sum(sizes[part]) for part in parts], length)
        tasks.clear()
        map_threads(lambda n: tasks._write("todo", n, items[parts[n]]), range(len(parts)))
        return tasks

    def work(
        self,
        title: str,
        function: Callable[[Item, threading.Event], Item],
        threads: int,
        is_wanted: Callable[[], bool],
    ) -> None:
        """Return when every task is done, by whomever, or the agenda is no longer wanted.

        Raises NotFoundError if the agenda's files have been removed or damaged.
        """
        since, at_once = time.monotonic(), max(threads // self.length, 1)
        with progress_bar(title, sum(self.sizes), "B") as bar:
            progress = _Progress(title, bar, self._bytes_done)
            while is_wanted():
                done, leased = self._survey()
                if len(done) == len(self.sizes):
                    bar.update(bar.total - bar.n)
                    return
                free = [n for n in range(len(self.sizes)) if n not in done and n not in leased]
                tries = self._random.sample(free, min(len(free), at_once + _SPARE_TRIES))
                # The lease of a process that died on this machine need not run out first.
                tries += self._random.sample(leased, min(len(leased), 1))
                if self._do_some(tries, at_once, function, threads, progress, is_wanted):
                    since = time.monotonic()
                else:
                    progress.show(0)
                    pause(since)

    def finish(self, is_wanted: Callable[[], bool], action: Callable[[], object]) -> None:
        """Have one process do the last step, while the others wait."""
        Lease(self._store, f"{self._url('done', len(self.sizes))}.lock").once(is_wanted, action)

    def results(self) -> list[Item]:
        tasks = map_threads(lambda n: self._read("done", n), range(len(self.sizes)))
        return [item for task in tasks for item in task]

    def clear(self) -> None:
        """Remove the files of any agenda."""
        for kind in ("todo", "done"):
            written = [url for url in self._files(kind) if not url.endswith(".partial")]
            self._store.remove_all(written)

    def _do_some(
        self,
        tries: list[int],
        at_once: int,
        function: Callable[[Item, threading.Event], Item],
        threads: int,
        progress: "_Progress",
        is_wanted: Callable[[], bool],
    ) -> bool:
        held: dict[int, Lease] = {}
        stop, finished = threading.Event(), itertools.count(1)

        def do_item(item: Item) -> Item:
            result = function(item, stop)
            progress.show(next(finished) / (len(held) * self.length))
            return result

        def is_needed(number: int) -> bool:
            return not read_if_there(self._store, self._url("done", number)) and is_wanted()

        def do_task(number: int) -> None:
            if not read_if_there(self._store, self._url("done", number)):
                results = map_threads(do_item, self._read("todo", number), threads, stop)
                if not stop.is_set():
                    self._write("done", number, results)

        try:
            for number in tries:
                lease = Lease(self._store, f"{self._url('done', number)}.lock")
                if len(held) < at_once and lease.try_acquire(partial(is_needed, number)):
                    held[number] = lease
            map_threads(do_task, list(held), at_once, stop)
        finally:
            for lease in held.values():
                lease.release()
        return bool(held)

    def _survey(self) -> tuple[set[int], list[int]]:
        """The tasks that are done, and those that are leased. Leases that have run out go."""
        files, now = self._files("done"), time.monotonic()
        done = {n for n in range(len(self.sizes)) if self._url("done", n) in files}
        watched = {}
        for url, stat in files.items():
            if url.endswith((".lock", ".bid")):
                before = self._watched.get(url)
                watched[url] = before if before and before[0] == stat else (stat, now)
                if now - watched[url][1] > wdsload.write.lease.EXPIRY_SECONDS:
                    self._store.remove(url)
                    del watched[url]
        self._watched = watched
        unfinished = (n for n in range(len(self.sizes)) if n not in done)
        return done, [n for n in unfinished if f"{self._url('done', n)}.lock" in watched]

    def _bytes_done(self, own_share: float) -> float:
        """The other leased tasks are taken to be as far along as this process's."""
        done, leased = self._survey()
        return sum(self.sizes[n] for n in done) + own_share * sum(self.sizes[n] for n in leased)

    def _files(self, kind: str) -> dict[str, Stat]:
        with suppress(NotFoundError):
            return self._store.list(f"{self._folder}/{kind}")
        return {}

    def _url(self, kind: str, number: int) -> str:
        return f"{self._folder}/{kind}/{self.name}-{number}"

    def _read(self, kind: str, number: int) -> list[Item]:
        task = read_if_whole(self._store, url := self._url(kind, number))
        if not task or task.get("version") != _VERSION:
            raise NotFoundError(f"{urls.redact(url)} is missing or damaged. Start the job again.")
        return task["items"]

    def _write(self, kind: str, number: int, items: Sequence[Item]) -> None:
        self._store.write(self._url(kind, number), seal({"version": _VERSION, "items": items}))


class _Progress:
    """A bar on a terminal, and otherwise lines in the log, from one rank of each machine."""

    def __init__(self, title: str, bar: Any, bytes_done: Callable[[float], float]) -> None:
        self._title, self._bar, self._bytes_done = title, bar, bytes_done
        self._is_shown = is_first_on_machine()
        self._began, self._showings = time.monotonic(), 0
        self._lock = threading.Lock()
        self._due, self._first = self._began + SHOW_SECONDS, self._is_shown and bytes_done(0)

    def show(self, own_share: float) -> None:
        with self._lock:
            if not self._is_shown or (now := time.monotonic()) < self._due:
                return
            self._due = now + SHOW_SECONDS
            bar, done = self._bar, self._bytes_done(own_share)
            bar.update(max(int(done) - bar.n, 0))
            if bar.disable and done > self._first:
                left = (now - self._began) * (bar.total - done) / (done - self._first)
                if self._showings % _SHOWINGS_PER_LINE == 0:
                    log.warning(
                        "%s: %d%% of %s, about %s left.",
                        *(self._title, 100 * done // bar.total),
                        *(bar.format_sizeof(bar.total, "B"), bar.format_interval(left)),
                    )
                self._showings += 1
