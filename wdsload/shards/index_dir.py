"""Keep the list of a dataset's shards in a folder of the user's, made once for all ranks."""

import itertools
import json
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from wdsload.errors import Advice, DataError, NotFoundError, UsageError
from wdsload.shards import manifest
from wdsload.shards.leases import Lease, process_age
from wdsload.shards.writer import one_folder
from wdsload.storage import Stat, Store, urls

VERSION = 1

_LONGEST_PAUSE = 10.0
_JOB_VARIABLES = (
    *("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "OMPI_COMM_WORLD_SIZE"),
)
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
        job = [os.environ.get(name) for name in _JOB_VARIABLES]
        turn = next(_refreshes[self.url]) if refresh else None
        self._job = xxhash.xxh3_64_hexdigest(json.dumps([job, turn]).encode()) if any(job) else None
        self._lease = Lease(store, urls.join(self.folder, f"work-{self.key}/lock"))
        self._last: tuple[Stat, Document] | None = None

    def read(self) -> Document | None:
        """The list as it is stored now."""
        try:
            stat = self.store.stat(self.url) if self._refresh else Stat(0, "")
            if not (self._last and stat.version and self._last[0] == stat):
                document = manifest.read_document(self.store, self.url)
                if (version := document["listing"]["version"]) != VERSION:
                    raise ValueError(f"it has format version {version}")
                self._last = stat, document
        except NotFoundError:
            return None
        except (DataError, KeyError, TypeError, ValueError) as error:
            raise self.unusable() from error
        return self._last[1]

    def current(self) -> Document | None:
        """The list, unless it is missing or has yet to be refreshed."""
        document = self.read()
        if document is None or not self._refresh:
            return document
        listing = document["listing"]
        is_of_this_job = self._job is not None and listing["job"] == self._job
        oldest = time.time() - process_age() if is_of_this_job else self.began
        return document if listing["time"] >= oldest else None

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
            "it, and the shards are listed again. Their indexes are kept."
        )


def pause(since: float) -> None:
    """Sleep for about a fifth of the time waited so far, so that waiting costs few requests."""
    seconds = min(max((time.monotonic() - since) / 5, 0.05), _LONGEST_PAUSE)
    time.sleep(seconds * random.SystemRandom().uniform(0.5, 1))
