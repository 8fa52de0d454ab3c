"""Keep the list of a dataset's shards in a folder of the user's, made once for all ranks."""

import itertools
import json
import os
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import xxhash

from wdsload.errors import Advice, DataError, NotFoundError, UsageError
from wdsload.format import manifest
from wdsload.format.checked_json import read_if_whole, seal, unseal
from wdsload.job.launchers import job_marks
from wdsload.job.process import process_age
from wdsload.storage import Stat, Store, urls
from wdsload.write.folder import one_folder
from wdsload.write.lease import Lease

VERSION = 1
KEPT_REFRESHES = 8  # for their late ranks

_LONGEST_PAUSE = 10.0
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
        job = job_marks()
        turn = next(_refreshes[self.url]) if refresh else None
        self._job = xxhash.xxh3_64_hexdigest(json.dumps([job, turn]).encode()) if any(job) else None
        self.work_folder = urls.join(self.folder, f"work-{self.key}")
        self._lease = Lease(store, urls.join(self.work_folder, "lock"))
        self._taken_folder = urls.join(self.work_folder, "taken")
        self._own_copy: Document | None = None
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
        """What the job's first rank took. A copy is kept, as a newer refresh replaces the list."""
        if not (self._refresh and self._job):
            return document

        def keep() -> None:
            name = f"{time.time():017.6f}-{self._job}.json"
            self.store.write(urls.join(self._taken_folder, name), seal(document))
            for url in self._copies()[:-KEPT_REFRESHES]:
                self.store.remove(url)

        self.once(lambda: not self._taken(), keep)
        return self._taken() or document

    def _copies(self) -> list[str]:
        """From the oldest."""
        with suppress(NotFoundError):
            return sorted(filter(_COPY.search, self.store.list(self._taken_folder)))
        return []

    def _taken(self) -> Document | None:
        if self._refresh and self._job and not self._own_copy:
            for found in filter(None, map(_COPY.search, self._copies())):
                # One from before this process began is of an earlier job with the same variables.
                if found[2] == self._job and float(found[1]) >= time.time() - process_age():
                    self._own_copy = self._own_copy or read_if_whole(self.store, found.string)
        return self._own_copy

    def stamp(self) -> Document:
        """What a list holds as its `listing`. Take it just before the shards are listed."""
        return {"version": VERSION, "job": self._job, "time": max(time.time(), self.began)}

    def once(self, is_needed: Callable[[], bool], action: Callable[[], object]) -> None:
        """Return when `action` is no longer needed, or this process has done it."""
        since = time.monotonic()
        while is_needed():
            if self._lease.try_acquire():
                try:
                    if is_needed():
                        action()
                    return
                finally:
                    self._lease.release()
            pause(since)

    def unusable(self) -> DataError:
        return DataError(
            f"The list of shards {urls.redact(self.url)} is damaged, or of a newer wdsload. Delete "
            "it, and the shards are listed again. Their indexes are kept. If a refresh had added "
            "shards, they may then come in another order, which older loader states do not fit."
        )


def pause(since: float) -> None:
    """Sleep for about a fifth of the time waited so far, so that waiting costs few requests."""
    seconds = min(max((time.monotonic() - since) / 5, 0.05), _LONGEST_PAUSE)
    time.sleep(seconds * random.SystemRandom().uniform(0.5, 1))
