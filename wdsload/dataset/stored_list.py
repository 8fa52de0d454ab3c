"""Keep the list of a dataset's shards in a folder of the user's, made once for all ranks."""

import itertools
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import xxhash

from wdsload.errors import Advice, DataError, NotFoundError, UsageError
from wdsload.format import manifest
from wdsload.format.checked_json import read_if_there, read_if_whole, seal, unseal
from wdsload.job import launchers
from wdsload.job.job import Job, restarted_at
from wdsload.job.process import process_age
from wdsload.storage import Stat, Store, urls
from wdsload.write.folder import one_folder
from wdsload.write.lease import Lease

VERSION = 1
KEPT_REFRESHES = 8  # for their late ranks

_COPY = re.compile(r"/(\d+\.\d+)-(\w+)\.json$")  # its time and its job
_refreshes: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)  # of each list, so far

Document = dict[str, Any]


class StoredList:
    """One file in an `index_dir`, named by what the user opened.

    Only the holder of its lease writes it. It notes when and by which job the shards were listed,
    so that the ranks of a job that refreshes it take one listing, however late they come.
    """

    def __init__(
        self,
        store: Store,
        index_dir: str | os.PathLike[str],
        given: urls.Urls,
        choice: tuple[str | None, ...],
        refresh: bool,
    ) -> None:
        self.store, self.folder = store, one_folder(index_dir)
        if urls.is_http(self.folder):
            raise UsageError(
                f"{urls.redact(self.folder)} can only be read.",
                Advice("Give {} a folder or a bucket that every rank may write to.", "index_dir"),
            )
        expanded = urls.expand(given)
        manifest.refuse_unstorable(expanded)
        self.key = xxhash.xxh3_64_hexdigest(json.dumps([expanded, choice]).encode())
        self.url = urls.join(self.folder, f"list-{self.key}.json")
        self._refresh, self.began = refresh, time.time()
        rank, self._run = _named_run() if refresh else (0, {})
        job = [*launchers.job_marks(), self._run.get("logs")]
        turn = next(_refreshes[self.url]) if refresh else None
        self._job = xxhash.xxh3_64_hexdigest(json.dumps([job, turn]).encode()) if any(job) else None
        self.work_folder = urls.join(self.folder, f"work-{self.key}")
        self._lease = Lease(store, urls.join(self.work_folder, "lock"))
        self._taken_folder = urls.join(self.work_folder, "taken")
        self._marks_folder = urls.join(self.work_folder, "ranks")
        self._mark_url = urls.join(self._marks_folder, f"{self._job}-{rank}")
        self._own_copy: Document | None = None
        self._foreign_copies: set[str] = set()
        self._last: tuple[Stat, Document] | None = None

    def read(self) -> Document | None:
        """The list as it is stored now."""
        try:
            stat = self.store.stat(self.url) if self._refresh else Stat(0, "")
            if not (self._last and stat.version and self._last[0] == stat):
                document = unseal(self.store.read(self.url, limit=manifest.MAX_MANIFEST_BYTES))
                if (version := document["listing"]["version"]) != VERSION:
                    raise ValueError(f"it has format version {version}")
                self._last = stat, document
        except NotFoundError:
            return None
        except (DataError, KeyError, TypeError, ValueError) as error:
            raise self.unusable() from error
        return self._last[1]

    def _current(self) -> Document | None:
        """The list, unless it is missing or has yet to be refreshed."""
        if taken := self._taken():
            return taken
        document = self.read()
        if document is None or not self._refresh:
            return document
        listing = document["listing"]
        is_of_this_job = self._job is not None and listing["job"] == self._job
        oldest = time.time() - process_age() if is_of_this_job else self.began
        return document if listing["time"] >= oldest else None

    def replace(self, splits: dict[str, manifest.Split], extras: Document) -> None:
        """Store a manifest, and remove the shard tables that no rank can still be about to read."""
        store, prefix, previous = self.store, f"{self.key}-", self.read()
        document, files = manifest.describe_splits(splits, prefix)
        document |= extras
        for name, data in files.items():
            store.write(urls.join(self.folder, name), data)
        store.write(self.url, seal(document))
        if not (previous and self._side_files(previous)):
            return
        lists = [document, previous, *(read_if_whole(store, url) for url in self._copies())]
        wanted = {name for each in lists if each for name in self._side_files(each)}
        for url in store.list(self.folder):
            name = urls.basename(url)
            is_own = name.startswith(prefix) and name.endswith(manifest.SIDE_SUFFIXES)
            if is_own and name not in wanted:
                store.remove(url)

    def _side_files(self, document: Document) -> set[str]:
        return manifest.Manifest(self.store, self.url, document).side_files()

    def up_to_date(self, update: Callable[[], object]) -> Document:
        """The list of this job. `update` is called until this process or another has stored it."""
        while not (document := self._current()):
            update()
        return self._agreed(document)

    def is_due(self) -> bool:
        return not self._current()

    def _agreed(self, document: Document) -> Document:
        """What the job's first rank took."""
        if self._refresh and self._job:
            self._lease.once(lambda: not self._taken(), self._keep_copy)
        return self._taken() or document

    def _keep_copy(self) -> None:
        """For the job's other ranks, as a newer refresh replaces the list."""
        if not (self._refresh and self._job) or self._taken() or not (document := self._current()):
            return
        name = f"{time.time():017.6f}-{self._job}.json"
        self.store.write(urls.join(self._taken_folder, name), seal(document | {"run": self._run}))
        if old := (copies := self._copies())[:-KEPT_REFRESHES]:
            kept = "".join(copies[-KEPT_REFRESHES:])
            self.store.remove_all(old)
            with suppress(NotFoundError):
                marks = self.store.list(self._marks_folder)
                self.store.remove_all([m for m in marks if urls.basename(m)[:16] not in kept])

    def _copies(self) -> list[str]:
        """From the oldest."""
        with suppress(NotFoundError):
            return sorted(filter(_COPY.search, self.store.list(self._taken_folder)))
        return []

    def _taken(self) -> Document | None:
        if self._refresh and self._job and not self._own_copy:
            found = filter(None, map(_COPY.search, self._copies()))
            times = {each.string: float(each[1]) for each in found if each[2] == self._job}
            for url in self._candidates(times):
                if not (copy := read_if_whole(self.store, url)):
                    continue
                if self._run and not _is_same_program(self._run, copy.get("run", {})):
                    self._foreign_copies.add(url)
                    continue
                if self._run:
                    self.store.write(self._mark_url, urls.basename(url).encode())
                self._own_copy = copy
                break
        return self._own_copy

    def _candidates(self, times: dict[str, float]) -> list[str]:
        """From the oldest, the copies that this process has seen made or its rank has missed.

        Only a launcher's name tells a run from an earlier one. A script may start one program after
        another under that name, so each rank marks the last copy that it has had.
        """
        copies = [url for url in times if url not in self._foreign_copies]
        began = time.time() - process_age()
        if not (self._run and copies):
            return [url for url in copies if times[url] >= began]
        had, since = read_if_there(self.store, self._mark_url) or b"", restarted_at(self._run)
        missed = {
            url for url in copies if times[url] >= since and urls.basename(url).encode() > had
        }
        return [url for url in copies if url in missed or times[url] >= began]

    def stamp(self) -> Document:
        """What a list holds as its `listing`. Take it just before the shards are listed."""
        return {"version": VERSION, "job": self._job, "time": max(time.time(), self.began)}

    def once(self, is_needed: Callable[[], bool], action: Callable[[], object]) -> None:
        """Return when `action` is no longer needed, or this process has done it."""

        def act() -> None:
            action()
            self._keep_copy()

        self._lease.once(is_needed, act)

    def unusable(self) -> DataError:
        return DataError(
            f"The list of shards {urls.redact(self.url)} is damaged, or of a newer wdsload. Delete "
            "it, and the shards are listed again. Their indexes are kept. If a refresh had added "
            "shards, they may then come in another order, which older loader states do not fit."
        )


def _is_same_program(own: dict[str, str], other: dict[str, str]) -> bool:
    giver = "group" if "group" in own and "group" in other else "command"
    return own[giver] == other.get(giver)


def _named_run() -> tuple[int, dict[str, str]]:
    """This rank, and the names of its run and program. Nothing unless a launcher names the run."""
    with suppress(UsageError):
        rank, world, _ = launchers.place()
        if world > 1 and launchers.run_names(rank, world):
            command = re.sub(r"\d+", "", json.dumps(sys.orig_argv[1:]))  # it may hold the rank
            digest = xxhash.xxh3_64_hexdigest(command.encode())  # or a secret
            return rank, Job(rank, world).run_names() | {"command": digest}
    return 0, {}
