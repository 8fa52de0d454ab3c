"""A transaction that several ranks share. They meet through files, with no collective call.

The first rank to come enters the write in the journal. The others only read that, and join it if
it is of their run. When they close, one at a time reads all parts, and either commits or names a
rank that is still awaited. The others only read that name.
"""

import dataclasses
import functools
import os
import random
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from wdsload.errors import Error, StorageError, UsageError
from wdsload.format.shard_list import ShardEntry
from wdsload.job.job import Job, is_same_run, restarted_at
from wdsload.write import journal, leftovers, presence
from wdsload.write.journal import OpenWrite
from wdsload.write.lease import Lease
from wdsload.write.rank_records import RankRecord, RankRecords, is_closed
from wdsload.write.transaction import Change, FindStart, Transaction, at_work, taken_over

Publish = Callable[[list[ShardEntry], dict[str, Any]], Change]


class JointWrite:
    """One rank's side of it."""

    def __init__(self, transaction: Transaction, rank: int, job: str | None) -> None:
        self._transaction, self._rank = transaction, rank
        self.folder, write = transaction.folder, transaction.write
        self._part = RankRecord("", _process_token(os.getpid()))
        named = Job(rank, write.world_size).run_names() if job is None else {"job": job}
        if not named and Job.serves_many_runs():
            raise self._needs_job()
        write.run = named or {"process": self._part.process}

    @property
    def write(self) -> OpenWrite:
        return self._transaction.write

    def begin(self, start: FindStart) -> None:
        self._transaction.begin(start, self._joins)
        assert self._transaction.presence
        is_repeated = self._parts.read(self._rank) is not None
        self._part.holder = self._transaction.presence.name
        self._record("writing")
        self.check()
        if is_repeated:
            self._remove_own_shards()

    def check(self) -> None:
        self._transaction.check()
        stored = self._parts.read(self._rank)
        if not stored or stored.holder != self._part.holder:
            raise taken_over(self.folder, self.write)

    def hand_in(
        self, entries: list[ShardEntry], metadata: dict[str, Any], publish: Publish
    ) -> None:
        """The last rank calls `publish` with the shards and the metadata of all."""
        self.check()
        self._part.entries = [dataclasses.asdict(entry) for entry in entries]
        self._part.metadata = metadata
        self._record("closed")

        def change() -> Change | None:
            found = self._parts.each()
            if late := [rank for rank, part in enumerate(found) if not is_closed(part)]:
                if any(found):  # or another rank has published them
                    self._parts.wait_for(random.SystemRandom().choice(late))
                return None
            parts = list(filter(None, found))
            merged = {key: value for part in parts for key, value in part.metadata.items()}
            return publish([ShardEntry(**e) for part in parts for e in part.entries], merged)

        def commit_after(rank: int) -> None:
            # A lock of its own for each round, as a key may take only one write a second.
            url = self.folder.url_of(f".wdsload-{self.write.id}-{rank}.lock")
            Lease(self.folder.store, url).once(
                lambda: self._due_after() == rank, lambda: self._transaction.commit(change)
            )

        try:
            while (awaited := self._due_after()) is not None:
                commit_after(awaited)
        except StorageError:
            if not self._is_published():  # as by another rank, which could not tidy up
                raise

    def abort(self) -> None:
        """A part that was handed in stays, as any rank may be publishing it."""
        with suppress(Error, OSError):
            self.check()
            stored = self._parts.read(self._rank)
            if stored and stored.state != "closed":
                self._remove_own_shards()
                self._record("failed")

    @property
    def _parts(self) -> RankRecords:
        return RankRecords(self.folder, self.write)

    def _due_after(self) -> int | None:
        """The awaited rank, if it has closed and the write is still to be published."""
        awaited = self._parts.awaited()
        is_due = is_closed(self._parts.read(awaited)) and not self._is_published()
        return awaited if is_due else None

    def _is_published(self) -> bool:
        swaps = [write.swap for write in journal.read(self.folder) if write.id == self.write.id]
        return any(swap and swap.has_happened(self.folder) for swap in swaps)

    def _record(self, state: str) -> None:
        self._part.state = state
        self._parts.store(self._rank, self._part)

    def _remove_own_shards(self) -> None:
        leftovers.remove_files(self.folder, leftovers.files_of(self.folder, self.write, self._rank))

    def _joins(self, rival: OpenWrite, is_alive: bool) -> bool:
        """Whether that write is of this run, and has room for this rank."""
        run, name = self.write.run, rival.place(self.folder)
        if run in rival.superseded:
            raise UsageError(
                f"Another job has taken over {name} and dropped the parts of the job "
                f"{run['job']!r}, none of whose ranks was at work. Start it again with a new job=."
            )
        if rival.holder is None or rival.world_size != self.write.world_size:
            return False
        earlier = RankRecords(self.folder, rival).read(self._rank)
        if earlier:
            self._refuse_running_ahead(rival, earlier)
        if not is_same_run(run, rival.run):
            is_unnamed = "process" in run and "process" in rival.run
            if is_unnamed and not earlier and RankRecords(self.folder, rival).present():
                raise self._needs_job()
            return False
        if earlier and "job" not in run:  # the launcher's run has started its writers again
            return False
        holders = [earlier.holder] if earlier and earlier.state == "writing" else []
        if presence.is_any_alive(self.folder, holders):
            raise at_work(self.folder, rival)
        return is_alive or rival.began >= restarted_at(run)  # else it may be from before a restart

    def _refuse_running_ahead(self, rival: OpenWrite, earlier: RankRecord) -> None:
        """A process that goes on to its next writer is not a job that starts again."""
        if earlier.state == "closed" and earlier.process == self._part.process:
            parts = RankRecords(self.folder, rival).present()
            if not any(part.is_lost() for part in parts) and rival in journal.read(self.folder):
                raise UsageError(
                    f"This process has written rank {self._rank}'s part of "
                    f"{rival.place(self.folder)}, which still waits for other ranks. Wait for "
                    "them, as with torch.distributed.barrier(), before the next writer. If one of "
                    "them has died, start the job again in new processes."
                )

    def _needs_job(self) -> UsageError:
        return UsageError(
            f"The ranks that write {self.write.place(self.folder)} are in separate processes "
            "that no launcher names, so one run cannot be told from the next. Pass them all the "
            "same job=, a new one for each run, such as a uuid.uuid4().hex or a job array's id."
        )


@functools.cache
def _process_token(pid: int) -> str:
    return uuid.uuid4().hex
