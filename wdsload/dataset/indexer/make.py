"""Make the missing indexes of some shards, each in its place. Only the places differ."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from wdsload.common.progress import progress_bar
from wdsload.errors import ChangedError, StorageError
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar import scan
from wdsload.storage import Stat, Store, urls
from wdsload.storage.parallel import map_threads, scanning_threads

NO_STAT = Stat(0, "")  # of a command's output, and of a shard that its digest will vouch for

RunTasks = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
Progress = Callable[[int], object]


class Indexed(NamedTuple):
    entry: ShardEntry
    was_read: bool  # if not, there was an index of the shard as it is


@dataclass
class Place(ABC):
    """Where the index of one version of one shard is kept."""

    store: Store
    url: str
    stat: Stat
    group: str | None
    on_error: str

    @abstractmethod
    def find(self) -> ShardEntry | None:
        """The shard's entry, if a current index is here."""

    @abstractmethod
    def write(self, entry: ShardEntry, index: bytes) -> None:
        """Store the index, and nothing else."""

    @abstractmethod
    def keep(self, entry: ShardEntry, index: bytes) -> ShardEntry:
        """Take a new index, so that `find` has it. Returns the entry to list."""

    def turn(self, wait: bool, cancel: threading.Event | None) -> AbstractContextManager[bool]:
        """Keep other processes from the same work. Gives False if one of them is at it."""
        return nullcontext(True)

    def borrow(self) -> tuple[ShardEntry, bytes] | None:
        """An index from another place, which spares reading the shard."""
        return None

    def open_copy(self) -> Callable[[bytes], object] | None:
        """What takes the plain bytes of a shard that cannot seek, if they are kept here."""
        return None


def make_indexes(places: Sequence[Place], run_tasks: RunTasks | None = None) -> dict[str, Indexed]:
    """By URL. `run_tasks(function, tasks)` yields results in order; the default is threads."""
    if not places:
        return {}
    shards = [place.url for place in places]
    total = None if any(map(urls.is_pipe, shards)) else sum(place.stat.size for place in places)
    done: dict[str, Indexed] = {}
    stop = threading.Event()

    def make(place: Place, wait: bool) -> None:
        if indexed := make_index(place, stop, bar.update, wait):
            done[place.url] = indexed
            bar.update(0 if indexed.was_read else place.stat.size)

    with progress_bar("Indexing", total, "B") as bar:
        if run_tasks:
            results = run_tasks(make_index, places)
            for place, done[place.url] in zip(places, results, strict=True):
                bar.update(place.stat.size)
        for wait in (False, True):  # first, those that no other process is at
            rest = [place for place in places if place.url not in done]
            map_threads(partial(make, wait=wait), rest, scanning_threads(shards), stop)
    return {url: done[url] for url in shards}


def make_index(
    place: Place,
    cancel: threading.Event | None = None,
    progress: Progress | None = None,
    wait: bool = True,
) -> Indexed | None:
    """None if another process is at it, and this one does not wait or is cancelled."""
    with place.turn(wait, cancel) as is_ours:
        if not is_ours:
            return None
        if entry := place.find():
            return Indexed(entry, False)
        if borrowed := place.borrow():
            return Indexed(place.keep(*borrowed), False)
        entry, index = _read(place, cancel, progress)
        _require_unchanged(place, entry)
        return Indexed(place.keep(entry, index), True)


def remake_index(
    place: Place, entry: ShardEntry, is_done: Callable[[], bool] = lambda: False
) -> None:
    """Put back what the place has lost of a shard that is in use."""
    with place.turn(True, None):
        if is_done():
            return
        if place.url == "-":
            raise StorageError("The cached copy of standard input is gone. Run the job again.")
        found, index = _read(place)
        if found.digest != entry.digest:
            raise ChangedError(
                f"{found.loss or urls.redact(found.name)}: it is no longer the shard that was "
                "indexed. Restore it, or index the dataset again.",
                shard=urls.redact(found.name),
            )
        place.write(found, index)


def _read(
    place: Place, cancel: threading.Event | None = None, progress: Progress | None = None
) -> tuple[ShardEntry, bytes]:
    return scan.scan(
        place.store,
        place.url,
        on_error=place.on_error,
        group=place.group,
        open_copy=place.open_copy,
        cancel=cancel,
        progress=progress,
    )


def _require_unchanged(place: Place, entry: ShardEntry) -> None:
    """Mirrors give the same bytes other versions, so a second reading decides."""
    store, url, before = place.store, place.url, place.stat
    if urls.is_pipe(url) or (entry.size == before.size and store.stat(url) == before):
        return
    if (
        entry.size != before.size
        or scan.scan(store, url, on_error="skip", group=place.group)[0].digest != entry.digest
    ):
        raise ChangedError(
            f"{urls.redact(url)} changed while it was being indexed. Try again once it is written."
        )
