"""What keeps the writers of one folder apart, and brings the ranks of one job together.

Each rank holds a lease and keeps a receipt, both hidden files in the folder. A lone writer is rank
0 of 1. Nothing here lists the folder, since a writer may not be allowed to.
"""

import dataclasses
import itertools
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import xxhash

from wdsload.errors import DataError, NotFoundError, OutageError, StorageError, UsageError
from wdsload.shards import manifest
from wdsload.shards.entries import ShardEntry
from wdsload.shards.index import INDEX_SUFFIX
from wdsload.shards.launches import run_names
from wdsload.shards.leases import Lease, process_name, read_if_there
from wdsload.shards.manifest import Split
from wdsload.shards.parallel import MAX_REQUESTS, map_threads
from wdsload.shards.sealing import seal, unseal
from wdsload.storage import Stat, Store, urls

log = logging.getLogger("wdsload")

_VERSION = 1
Result = TypeVar("Result")


class WriterStore(Store):
    """A bucket that may not be listed answers "forbidden" for a missing file. This store knows."""

    _may_read = False

    def read(self, url: str, *, limit: int | None = None) -> bytes:
        return self._unless_hidden(url, lambda: Store.read(self, url, limit=limit))

    def stat(self, url: str) -> Stat:
        return self._unless_hidden(url, lambda: Store.stat(self, url))

    def _unless_hidden(self, url: str, ask: Callable[[], Result]) -> Result:
        try:
            return ask()
        except (NotFoundError, OutageError):
            raise
        except StorageError as error:
            if urls.local_path(url):
                raise
            if not self._may_read:  # or a dataset that we may not see would be overwritten
                self.write(probe := urls.join(urls.parent(url), f".wdsload-{uuid.uuid4()}"), b"?")
                try:
                    self._may_read = Store.read(self, probe) == b"?"
                finally:
                    self.remove(probe)
            try:
                Store.stat(self, url)
            except OutageError:
                raise
            except StorageError:
                raise NotFoundError(f"{urls.redact(url)} does not exist.") from error
        return ask()  # it has just appeared, or the refusal has another cause


@dataclass
class Receipt:
    """How far one rank has come with its part of a split."""

    world_size: int
    first: int  # the number of its first shard
    base: str  # what the job adds to or replaces
    attempt: int  # how often the job has been started again
    process: str
    state: str = "writing"  # or "failed", or "closed"
    entries: list[dict[str, Any]] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    version: int = _VERSION
    run: dict[str, str] = field(default_factory=dict)  # its names, by who gave them


class Claim:
    """One rank's right to write its part of a split.

    Parts are published together only if they belong to one attempt, and nothing names their runs
    differently. A rank that finds its own receipt of the current attempt begins the next. A rank
    that died before it began left none, and then only a name tells a rerun from a slow start.
    """

    def __init__(
        self, store: Store, folder: str, split: str, rank: int, world_size: int, job: str | None
    ) -> None:
        self._store, self._folder, self._split = store, folder, split
        self._rank, self._world_size = rank, world_size
        self._lease = Lease(store, self._url(f"{split}-{rank}.lock"))
        self._attempt_url = self._url(f"{split}.attempt")
        self._receipt = Receipt(world_size, 0, "", 0, process_name())
        if world_size > 1:
            self._receipt.run = run_names(rank, world_size) if job is None else {"job": job}

    def take(self) -> None:
        if not self._lease.acquire(wait=False):
            raise UsageError(
                f"Another ShardWriter is writing {self._name}. Let it close, or choose another "
                "split or folder. The ranks of one job each need their own rank= and world_size=."
            )

    def release(self) -> None:
        self._lease.release()

    def is_held(self) -> bool:
        return self._lease.is_held()

    def check(self) -> None:
        if not self.is_held():
            raise StorageError(
                f"Another ShardWriter has taken over {self._name}, as this one had seemed dead. "
                "Nothing of this one is published. Let one writer at a time write a split."
            )

    def begin(self, old: Split | None, *, is_beside_old: bool) -> None:
        """Clear away this rank's unpublished shards, and number the new ones."""
        receipt = self._receipt
        published = {entry.name for entry in old.table.entries()} if old else set()
        if old and is_beside_old:
            numbers = [number for number in map(self.number_of, published) if number is not None]
            receipt.first = max(numbers, default=-1) + 1
            receipt.base = xxhash.xxh3_128_hexdigest(old.table.data)
        receipt.attempt = self._attempt()
        if earlier := self._read(self._rank):
            is_repeat = self._world_size > 1 and self._is_of_this_attempt(earlier)
            if is_repeat:
                self._refuse_second_part(earlier)
            if is_repeat and self._is_of_this_job(earlier):  # else its name sets this run apart
                receipt.attempt += 1
                self._store.write(self._attempt_url, b"%d" % receipt.attempt)
            self._remove_shards(self._rank, earlier, published)
            self._store.remove(self._receipt_url(self._rank))

    def record(self, state: str) -> None:
        self._receipt.state = state
        data = seal(dataclasses.asdict(self._receipt))
        self._store.write(self._receipt_url(self._rank), data)

    def give_up(self) -> None:
        """A part that was handed in keeps its receipt, by which the next writer finds it."""
        if self._receipt.state != "closed" and self._world_size > 1:
            self.record("failed")
        elif self._receipt.state != "closed":
            self._store.remove(self._receipt_url(0))

    def number_of(self, name: str) -> int | None:
        """The number in a shard's name, if a writer of this split would name one so."""
        match = re.fullmatch(rf"{re.escape(self._split)}-(?:rank\d+-)?(\d{{6,}})\.tar", name)
        return int(match[1]) if match else None

    def shard_name(self, number: int) -> str:
        return self._shard_name(self._rank, self._receipt, number)

    def hand_in(self, entries: Iterable[ShardEntry], metadata: dict[str, Any]) -> None:
        self.check()
        self._receipt.entries = [dataclasses.asdict(entry) for entry in entries]
        self._receipt.metadata = metadata
        self._receipt.attempt = self._attempt()  # it was alive when any later one began
        self.record("closed")

    def all_parts(self) -> list[Receipt] | None:
        """Every rank's receipt, if all have closed."""
        parts, ranks = [], range(self._world_size)
        for start in ranks[::MAX_REQUESTS]:
            for part in map_threads(self._read, ranks[start : start + MAX_REQUESTS]):
                if not (part and part.state == "closed"):
                    return None
                parts.append(part)
        if stale := [rank for rank in ranks if not self._is_of_this_job(parts[rank])]:
            log.warning(
                "The split %r of %s is not published yet: %d of its %d parts, from rank %d on, are "
                "those of an earlier job. It appears when those ranks have written theirs again. "
                "If they are of this run, start it again and give all its ranks the same job=.",
                *(self._split, urls.redact(self._folder), len(stale), len(ranks), stale[0]),
            )
        return None if stale else parts

    def tidy(self, published: set[str]) -> None:
        """Remove the job's receipts, and what a failed job of more ranks left."""
        map_threads(self._store.remove, list(map(self._receipt_url, range(self._world_size))))
        self._store.remove(self._attempt_url)
        for rank in itertools.count(self._world_size):
            if not (earlier := self._read(rank)):
                break
            self._remove_shards(rank, earlier, published)
            self._store.remove(self._receipt_url(rank))
            self._store.remove(self._url(f"{self._split}-{rank}.lock"))

    @contextmanager
    def changing_manifest(self) -> Iterator[None]:
        """Wait until no other writer, of any split, is between reading and writing it."""
        lease = Lease(self._store, self._url("manifest.lock"))
        try:
            lease.acquire(wait=True)
            yield
        finally:
            lease.release()

    @property
    def _name(self) -> str:
        part = f"rank {self._rank}'s part of " if self._world_size > 1 else ""
        return f"{part}the split {self._split!r} of {urls.redact(self._folder)}"

    def _url(self, name: str) -> str:
        return urls.join(self._folder, f".wdsload-{name}")

    def _receipt_url(self, rank: int) -> str:
        return self._url(f"{self._split}-{rank}.json")

    def _shard_name(self, rank: int, receipt: Receipt, number: int) -> str:
        part = f"rank{rank:05d}-" if receipt.world_size > 1 else ""
        return f"{self._split}-{part}{receipt.first + number:06d}.tar"

    def _attempt(self) -> int:
        data = read_if_there(self._store, self._attempt_url) or b""
        return int(data) if data.isdigit() else 0

    def _read(self, rank: int) -> Receipt | None:
        data = read_if_there(self._store, url := self._receipt_url(rank))
        try:
            if (receipt := data and Receipt(**unseal(data))) and receipt.version != _VERSION:
                raise ValueError
        except (ValueError, TypeError):
            raise DataError(
                f"{urls.redact(url)} is damaged, or was left by a newer wdsload. Delete it."
            ) from None
        return receipt or None

    def _is_of_this_attempt(self, other: Receipt) -> bool:
        own = self._receipt
        job = own.world_size, own.base, own.attempt
        return (other.world_size, other.base, other.attempt) == job

    def _is_of_this_job(self, other: Receipt) -> bool:
        names = self._receipt.run.items()
        return self._is_of_this_attempt(other) and all(
            other.run.get(giver, name) == name for giver, name in names
        )

    def _refuse_second_part(self, earlier: Receipt) -> None:
        """A process that runs ahead to its next writer is not a job that starts again."""
        if earlier.state == "closed" and earlier.process == self._receipt.process != "":
            parts = map_threads(self._read, range(self._world_size))
            if not any(part and part.state == "failed" for part in parts):
                raise UsageError(
                    f"This process has written {self._name}, which still waits for other ranks. "
                    "Wait for them, as with torch.distributed.barrier(), before the next writer. "
                    "If one of them has died, start the job again."
                )

    def _remove_shards(self, rank: int, receipt: Receipt, published: set[str]) -> None:
        names = (self._shard_name(rank, receipt, number) for number in itertools.count())
        left = itertools.takewhile(
            lambda name: (
                name not in published
                and manifest.exists(self._store, urls.join(self._folder, name))
            ),
            names,
        )
        remove_shards(self._store, self._folder, list(left))


def remove_shards(store: Store, folder: str, names: list[str]) -> None:
    """From the last, so that after a kill the rest are still found by counting."""
    for name in reversed(names):
        store.remove(urls.join(folder, name + INDEX_SUFFIX))
        store.remove(urls.join(folder, name))
