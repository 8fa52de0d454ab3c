"""The folder that a pack writes to: what may be replaced there, and what is already done.

A pack writes the marker first, then each shard with its index and a receipt, then the manifest.
It removes the marker last. So the folder opens only when it is complete, and after a kill the
marker tells which files are the pack's own and the receipts which shards are finished.
"""

import contextlib
import dataclasses
import fcntl
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wdsload.errors import DataError, NotFoundError, StorageError, UsageError
from wdsload.pack.layout import PlannedShard
from wdsload.shards import manifest
from wdsload.shards.entries import ShardEntry
from wdsload.shards.finding import SELECTION_NAME
from wdsload.shards.index import INDEX_SUFFIX
from wdsload.shards.manifest import MANIFEST_NAME, OWN_MANIFEST_NAME, UNFINISHED_NAME
from wdsload.shards.parallel import map_threads
from wdsload.shards.sealing import read_if_whole, seal
from wdsload.shards.writer import one_folder, refuse_hiding_selection
from wdsload.storage import Stat, Store, urls

log = logging.getLogger("wdsload")

_JOURNAL_VERSION = 1
_SCRATCH = re.compile(r"\.wdsload-.*\.(partial|receipt)")
_ARCHIVE = re.compile(r"[^.].*\.(tar|tgz|tar\.(gz|bz2|xz))", re.IGNORECASE)
_NUMBERED = re.compile(r"[^.]*\d\.t.*", re.IGNORECASE)
_COUNT_FILES = ("sizes.json", "__len__", "_info.json")
_MANIFESTS = frozenset({MANIFEST_NAME, OWN_MANIFEST_NAME})
_LOCK_SECONDS = 2  # the workers of a killed pack take a moment to follow it

Splits = dict[str, list[ShardEntry]]


class Destination:
    """The output folder of one pack. It opens as a dataset only once all of it is written."""

    def __init__(self, out: str | os.PathLike[str], storage_options: dict[str, Any] | None) -> None:
        self.folder = one_folder(out)
        if urls.is_http(self.folder):
            raise UsageError(
                f"{urls.redact(self.folder)} can only be read. Pack to a folder or to s3://."
            )
        if urls.local_path(self.folder) and os.path.isfile(self.folder):
            raise UsageError(f"{self.folder} is a file. Name a folder to pack to.")
        self.store = Store(storage_options)

    def url(self, name: str) -> str:
        return urls.join(self.folder, name)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keep other packs out of a local folder, and drop connections at the end."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.store.close)
            if urls.local_path(self.folder):
                try:
                    os.makedirs(self.folder, exist_ok=True)
                    descriptor = os.open(self.folder, os.O_RDONLY)
                except OSError as error:
                    raise StorageError(
                        f"Cannot pack to {self.folder}: {error.strerror}."
                    ) from error
                stack.callback(os.close, descriptor)
                if not lock_folder(descriptor):
                    raise UsageError(f"Another pack is writing to {self.folder}. Wait for it.")
            yield

    def check_access(self) -> None:
        """Raise if the bucket is missing or the credentials are wrong."""
        with contextlib.closing(self.store):
            self._listing()

    def is_published(self) -> bool:
        return not _MANIFESTS.isdisjoint(self._listing())

    def begin(
        self, shards: Sequence[PlannedShard], files: Mapping[str, bytes], *, overwrite: bool
    ) -> dict[str, ShardEntry]:
        """Claim the folder and clear the way. Return the shards that an earlier run finished."""
        listing = self._listing()
        if SELECTION_NAME in listing:
            refuse_hiding_selection(self.store, self.folder)
        planned = {name for shard in shards for name in _with_index(shard.name)} | set(files)
        owned = self._journal(listing)
        in_the_way = (planned & listing.keys()) - (owned or set())
        others = self._other_dataset(listing, owned) | in_the_way
        if not overwrite:
            if owned is None:
                others |= {name for name in listing if _ARCHIVE.fullmatch(name)}
                others |= listing.keys() & {UNFINISHED_NAME}
            if others:
                raise self._occupied(f"another dataset's files ({_some(others)})")

        finished = self._finished(shards, listing) if owned is not None else {}
        kept = {name for shard in finished for name in (*_with_index(shard), _receipt(shard))}
        old = (owned or set()) | others | set(filter(_SCRATCH.fullmatch, listing))
        journal = {"version": _JOURNAL_VERSION, "pack": sorted((old | planned) - _MANIFESTS)}
        self.store.write(self.url(UNFINISHED_NAME), json.dumps(journal).encode())
        self._remove(listing.keys() & _MANIFESTS)
        self._remove((listing.keys() & old) - kept - _MANIFESTS - {UNFINISHED_NAME})
        if finished:
            log.info("continuing: %d of %d shards are already written", len(finished), len(shards))
        return finished

    def record(self, name: str, fingerprint: str, entry: ShardEntry) -> None:
        """Note that a shard and its index are complete."""
        receipt = {
            "version": _JOURNAL_VERSION,
            "fingerprint": fingerprint,
            "entry": dataclasses.asdict(entry),
        }
        self.store.write(self.url(_receipt(name)), seal(receipt))

    def publish(self, splits: Splits, metadata: dict[str, Any], files: Mapping[str, bytes]) -> None:
        if lost := _lost_shards(splits, self._listing()):
            raise StorageError(
                f"{urls.redact(self.folder)}: shards that were just written are missing or have "
                f"changed ({_some(lost)}). Let one pack at a time write there and, on a cluster, "
                "write to storage that all nodes share."
            )
        for name, data in files.items():
            self.store.write(self.url(name), data)
        manifest.publish(self.store, self.folder, splits, metadata)

    def tidy(self) -> None:
        listing = self._listing()
        self._remove(set(filter(_SCRATCH.fullmatch, listing)))
        self._remove(listing.keys() & {UNFINISHED_NAME})

    def expect_layout(self, shards: Sequence[PlannedShard], files: Mapping[str, bytes]) -> None:
        """Refuse at once a published dataset that plainly is not the planned one."""
        counts = {entry.name: entry.count for entry in self._published()[0]}
        if counts != {shard.name: len(shard.rows) for shard in shards}:
            raise self._occupied("another dataset")
        listing = self._listing()
        for name, data in files.items():
            if name not in listing or self.store.read(self.url(name)) != data:
                raise self._occupied(f"a dataset with another {name}")

    def expect_content(self, splits: Splits, metadata: dict[str, Any]) -> None:
        """Refuse a published dataset unless it has these very shards and this metadata."""
        published, published_metadata = self._published()
        digests = {entry.name: entry.digest for entries in splits.values() for entry in entries}
        if digests != {entry.name: entry.digest for entry in published}:
            raise self._occupied("a dataset from other files or options")
        if json.loads(json.dumps(metadata)) != published_metadata:
            raise self._occupied("a dataset with other metadata")
        if lost := _lost_shards(splits, self._listing()):
            raise self._occupied(f"this dataset, but with missing or cut shards ({_some(lost)})")
        log.info("%s already holds this dataset: nothing to do", urls.redact(self.folder))

    def _occupied(self, what: str) -> UsageError:
        return UsageError(
            f"{urls.redact(self.folder)} already holds {what}. "
            "Pack to another folder, or replace it with --overwrite."
        )

    def _listing(self) -> dict[str, Stat]:
        try:
            return {urls.basename(url): stat for url, stat in self.store.list(self.folder).items()}
        except NotFoundError:
            if urls.scheme(self.folder) in ("s3", "s3a"):
                raise  # the bucket is missing
            return {}

    def _read_json(self, name: str) -> dict[str, Any]:
        return read_if_whole(self.store, self.url(name)) or {}

    def _journal(self, listing: dict[str, Stat]) -> set[str] | None:
        """The files of an unfinished pack, or None if there is no such pack."""
        journal = self._read_json(UNFINISHED_NAME) if UNFINISHED_NAME in listing else {}
        if "pack" not in journal:
            return None
        if journal.get("version") != _JOURNAL_VERSION:
            raise DataError(
                f"{urls.redact(self.folder)} holds an unfinished pack of another version of "
                "wdsload. Finish it with that version, or pack to another folder."
            )
        return _names(journal["pack"])

    def _manifest(self) -> manifest.Manifest | None:
        try:
            return manifest.find(self.store, self.folder)[0]
        except DataError:  # damaged or newer, so not the one that this pack would write
            return None

    def _published(self) -> tuple[list[ShardEntry], dict[str, Any]]:
        if found := self._manifest():
            with contextlib.suppress(DataError):
                tables = [split.table for split in found.splits().values()]
                return [entry for table in tables for entry in table.entries()], found.metadata
        return [], {}

    def _other_dataset(self, listing: dict[str, Stat], owned: set[str] | None) -> set[str]:
        """The files that --overwrite removes. An archive such as `backup.tar` is not one."""
        entries, metadata = self._published()
        names = _names(metadata.get("files")) | {e.index for e in entries if e.index} | _MANIFESTS
        if found := self._manifest():
            names |= found.side_files()
        shards = {entry.name for entry in entries}
        if not shards and owned is None:
            shards = {n for n in listing if _ARCHIVE.fullmatch(n) and _NUMBERED.fullmatch(n)}
        for shard in shards:
            stem = shard.partition(".")[0]
            names |= {*_with_index(shard), *_COUNT_FILES, f"{shard}.idx", f"{stem}.idx"}
            if f"{stem}_stats.json" in listing:  # written by img2dataset
                names |= {f"{stem}_stats.json", f"{stem}.parquet"}
        return names & listing.keys()

    def _finished(
        self, shards: Sequence[PlannedShard], listing: dict[str, Stat]
    ) -> dict[str, ShardEntry]:
        def entry_of(shard: PlannedShard) -> ShardEntry | None:
            receipt = self._read_json(_receipt(shard.name))
            if receipt.get("fingerprint") != shard.fingerprint:
                return None
            entry = ShardEntry(**receipt["entry"])
            return entry if _is_stored(entry, listing) else None

        candidates = [shard for shard in shards if _receipt(shard.name) in listing]
        return {entry.name: entry for entry in map_threads(entry_of, candidates) if entry}

    def _remove(self, names: set[str]) -> None:
        map_threads(self.store.remove, [self.url(name) for name in names])


def lock_folder(descriptor: int) -> bool:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
            continue
        except OSError:
            pass  # a file system that cannot lock folders
        return True
    return False


def _with_index(shard: str) -> tuple[str, str]:
    return shard, shard + INDEX_SUFFIX


def _receipt(shard: str) -> str:
    return f".wdsload-{shard}.receipt"


def _is_stored(entry: ShardEntry, listing: dict[str, Stat]) -> bool:
    present = all(name in listing for name in _with_index(entry.name))
    return present and listing[entry.name].size == entry.size


def _lost_shards(splits: Splits, listing: dict[str, Stat]) -> set[str]:
    return {e.name for entries in splits.values() for e in entries if not _is_stored(e, listing)}


def _names(value: Any) -> set[str]:
    return {name for name in value if isinstance(name, str)} if isinstance(value, list) else set()


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (
        f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    )
