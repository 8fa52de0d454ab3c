"""The one way in which a dataset's folder changes.

New files go beside the old. Replacing one document, the manifest or a selection's, publishes them,
and is the only moment at which a reader sees a change. Then the old files are removed. The journal
records each step first, so the next writer finishes or undoes whatever a kill cut short.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from wdsload.errors import Error, OutageError, StorageError, UsageError
from wdsload.format import manifest
from wdsload.format.shard_list import is_plain_name
from wdsload.write import journal, leftovers
from wdsload.write.folder import Folder, WriterStore
from wdsload.write.journal import OpenWrite, Swap
from wdsload.write.lease import Lease
from wdsload.write.presence import Presence, is_any_alive
from wdsload.write.rank_records import RankRecords, holders_at_work, superseded_with
from wdsload.write.shard_names import with_indexes

log = logging.getLogger("wdsload")

_LOCK_NAME = ".wdsload-manifest.lock"


class Change(NamedTuple):
    """What a commit does to the folder. All names are of files in it."""

    document: str
    data: bytes
    files: Mapping[str, bytes] = {}  # that the new document needs, besides shards and indexes
    replaced: Collection[str] = ()  # to remove afterwards


class Start(NamedTuple):
    """Where a write begins."""

    first: dict[str, int]  # the number of the first new shard in each split
    kept: Collection[str] = ()  # files of dead writes that this one goes on with


FindStart = Callable[[set[str]], Start]  # from the names of the files that dead writes left
Joins = Callable[[OpenWrite, bool], bool]  # of a rival, and whether it has been seen at work


class Transaction:
    """One write to a folder. Only a write that makes shards needs to `begin`."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, write: OpenWrite) -> None:
        self.folder = Folder(WriterStore(options), url)
        self.write = write
        self._may_be_published = False
        self.presence: Presence | None = None

    def begin(self, start: FindStart, joins: Joins = lambda *_: False) -> None:
        """Claim the split or the folder, and clear away what dead writers left there.

        `start` is called while the folder is locked, and may refuse. If `joins` is true of an open
        write, this one becomes a rank of it instead.
        """
        self.presence = Presence(self.folder, self.write.world_size)
        self.write.holder = self.presence.name
        while not self._try_to_begin(start, joins):
            pass

    def check(self) -> None:
        """Call this before a shard takes its name, which another writer may have been given."""
        require_open(self.folder, self.write)

    def commit(self, change: Callable[[], Change | None]) -> None:
        """Publish what `change` makes of the folder, which is locked meanwhile.

        If this raises, nothing was published, unless the storage is out and the error says so.
        """
        with self._locked() as lease:
            writes = self._settled()
            if (wanted := change()) is None:
                return
            if self.presence:
                self.check()
            others = [write for write in writes if write.id != self.write.id]
            swap = self._swap_for(wanted)
            journal.store(self.folder, [*others, replace(self.write, swap=swap)])
            try:
                self._prepare(wanted, swap, lease)
                self._replace_document(wanted, swap)
            except Exception:
                if not self._may_be_published:
                    with suppress(Error, OSError):
                        self._settled()
                raise
            try:
                self._settled()
            except (Error, OSError) as error:
                log.warning(
                    "%s is published, but not tidied up: %s The next write there does that.",
                    *(self.folder, error),
                )

    def abort(self, *, keep_shards: bool = False) -> None:
        """Give up, as far as the storage allows. The next writer removes what stays."""
        if self._may_be_published:
            return
        with suppress(Error, OSError):  # the error that brought us here is the one to report
            self.check()
            if not keep_shards:  # first, since locking needs room on the disk
                leftovers.remove_files(self.folder, leftovers.files_of(self.folder, self.write))
            with self._locked():
                writes = self._settled()
                others = [write for write in writes if write.id != self.write.id]
                if len(others) == len(writes):
                    return
                ended = replace(self.write, holder=None)
                if keep_shards:
                    others.append(ended)
                elif self.folder.manifest():
                    leftovers.sweep(self.folder, [ended], others)
                else:  # so that opening the folder says why it is empty
                    others.append(replace(ended, first={}))
                journal.store(self.folder, others)

    def close(self) -> None:
        if self.presence:
            self.presence.stop()
        self.folder.store.close()

    def _try_to_begin(self, start: FindStart, joins: Joins) -> bool:
        """False if the journal changed meanwhile."""
        folder, rivals = self.folder, self._rivals(journal.read(self.folder))

        def is_unchanged() -> bool:
            return self._rivals(journal.read(folder)) == rivals

        for rival in () if any(rival.swap for rival in rivals) else rivals:
            if joins(rival, False):
                self.write = rival
                return True
        with self._locked(is_unchanged) as lease:
            if not lease or self._rivals(writes := self._settled()) != rivals:
                return False
            for rival in rivals:  # under the lock, so that one rank asks for all
                holders = holders_at_work(folder, rival)
                if is_any_alive(folder, holders):
                    if not joins(rival, True):
                        raise at_work(folder, rival)
                    self.write = rival
                    return True
                if holders != holders_at_work(folder, rival):
                    return False
            self._take_over(rivals, [write for write in writes if write not in rivals], start)
        return True

    def _rivals(self, writes: list[OpenWrite]) -> list[OpenWrite]:
        return list(filter(self.write.excludes, writes))

    def _take_over(self, dead: list[OpenWrite], others: list[OpenWrite], start: FindStart) -> None:
        folder = self.folder
        left = {name for write in dead for name in leftovers.files_of(folder, write)}
        self.write.first, kept = start(left)
        folder.require_replacing()
        self.write.superseded = [run for write in dead for run in superseded_with(folder, write)]
        if any(write.holder for write in dead):  # one that only seems dead must stop first
            journal.store(folder, [*others, *(replace(write, holder=None) for write in dead)])
        leftovers.remove_files(folder, left.difference(kept))
        folder.remove(name for write in dead for name in RankRecords(folder, write).files)
        if dead:
            leftovers.discard_partial_files(folder, dead, others)
        journal.store(folder, [*others, self.write])

    def _swap_for(self, change: Change) -> Swap:
        stored = {name: self.folder.read(name) for name in change.files}
        replaced = set(filter(is_plain_name, change.replaced)) - {change.document, *change.files}
        return Swap(
            change.document,
            journal.digest_of(change.data),
            {name: len(change.files[name]) for name, data in stored.items() if data is None},
            [name for name, data in stored.items() if data not in (None, change.files[name])],
            self.folder.sizes(sorted(replaced)),
        )

    def _prepare(self, change: Change, swap: Swap, lease: Lease | None) -> None:
        folder = self.folder
        files = {name: change.files[name] for name in swap.added}
        files |= {journal.staged_name(name): change.files[name] for name in swap.staged}
        for name, data in files.items():
            folder.write(name, data)
        if swap.replaced:  # or a loss of power could take both the old and the new
            folder.flush([*files, *with_indexes(leftovers.shards_of(folder, self.write))])
        if not (lease and lease.is_held()):
            raise StorageError(
                f"Another writer has taken the lock of {folder}, as this one had stood still. "
                "Nothing of this one is published. Run it again."
            )

    def _replace_document(self, change: Change, swap: Swap) -> None:
        self._may_be_published = True
        try:
            self.folder.write(change.document, change.data)
        except (Error, OSError) as error:
            with suppress(Error, OSError):
                if swap.has_happened(self.folder):  # only the answer was lost
                    return
                self._may_be_published = isinstance(error, OutageError)  # it may yet arrive
            if not self._may_be_published:
                raise
            raise OutageError(
                f"{error} So it is unknown whether {self.folder} is published. It holds either all "
                "of the old data or all of the new; open it before you append again."
            ) from error

    def _settled(self) -> list[OpenWrite]:
        """The open writes, once any swap is finished or undone. The folder must be locked."""
        folder, found = self.folder, journal.read(self.folder)
        if not any(write.swap for write in found):
            return found
        writes, ended = [], []
        for write in found:
            if write.swap and write.swap.has_happened(folder):
                leftovers.finish_swap(folder, write, write.swap)
                ended.append(write)
                continue
            if write.swap:
                leftovers.undo_swap(folder, write.swap)
            if write.first or write.files:
                writes.append(replace(write, swap=None))
            else:
                ended.append(write)
        leftovers.sweep(folder, ended, writes)
        journal.store(folder, writes)
        return writes

    @contextmanager
    def _locked(self, is_needed: Callable[[], bool] = lambda: True) -> Iterator[Lease | None]:
        lease = Lease(self.folder.store, self.folder.url_of(_LOCK_NAME))
        try:
            yield lease if lease.acquire(is_needed) else None
        finally:
            lease.release()


def manifest_change(
    folder: Folder,
    previous: manifest.Manifest | None,
    splits: Mapping[str, manifest.Split],
    metadata: dict[str, Any],
) -> Change:
    """Replace our manifest. Another program's is kept."""
    data, side_files = manifest.render(splits, metadata)
    old = previous.side_files() if previous else set()
    return Change(manifest.own_name(folder.store, folder.url, previous), data, side_files, old)


def require_open(folder: Folder, write: OpenWrite) -> None:
    if not any(each.id == write.id and each.holder for each in journal.read(folder)):
        raise taken_over(folder, write)


def at_work(folder: Folder, rival: OpenWrite) -> UsageError:
    return UsageError(
        f"Another {rival.writer} is writing {rival.place(folder)}. Let it finish, or write "
        "elsewhere. The ranks of one job each need their own rank= and world_size=, and the same "
        "job=. In a notebook, `del` a writer that an error left open."
    )


def taken_over(folder: Folder, write: OpenWrite) -> StorageError:
    return StorageError(
        f"Another writer has taken over {write.place(folder)}, as this one had seemed dead, or "
        "this machine has a folder of its own there. Nothing of this one is published. Let one "
        "writer at a time write there and, on a cluster, to storage that all nodes share."
    )
