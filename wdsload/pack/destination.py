"""The folder that a pack writes to: what may be replaced there, and what is already done.

Each finished shard gets a receipt, by which a pack that was killed goes on.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wdsload.errors import DataError, NotFoundError, StorageError, UsageError
from wdsload.format import manifest, origins
from wdsload.format.checked_json import read_if_whole
from wdsload.format.file_names import is_tar_name, series_of_shards
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.manifest import MANIFEST_NAME, OWN_MANIFEST_NAME, UNFINISHED_NAME, Split
from wdsload.format.origins import ORIGINS_NAME
from wdsload.format.shard_list import ShardEntry
from wdsload.pack.shard_cuts import ShardCut
from wdsload.storage import Stat, urls
from wdsload.storage.parallel import map_threads
from wdsload.write import journal, published, refusals, shard_names
from wdsload.write.folder import one_folder
from wdsload.write.journal import OpenWrite
from wdsload.write.shard_names import ShardName, receipt_name, with_indexes
from wdsload.write.transaction import Change, Start, Transaction

log = logging.getLogger("wdsload")

_COUNT_FILES = ("sizes.json", "__len__", "_info.json")
_MANIFESTS = frozenset({MANIFEST_NAME, OWN_MANIFEST_NAME})

Splits = dict[str, list[ShardEntry]]
Blocks = dict[str, list[bytes]]  # of origins, one for each shard


class InPlace(NamedTuple):
    """Of a pack whose items come from its own folder."""

    require_unchanged: Callable[[], None]  # since they were listed
    shards: set[str]  # the names of those that were read


class Destination:
    """The output folder of one pack. What it held opens until all of the new dataset is written."""

    def __init__(
        self,
        out: str | os.PathLike[str],
        storage_options: dict[str, Any] | None,
        in_place: InPlace | None = None,
    ) -> None:
        self._in_place = in_place
        url = one_folder(out)
        if urls.is_http(url):
            raise UsageError(f"{urls.redact(url)} can only be read. Pack to a folder or to s3://.")
        if urls.local_path(url) and os.path.isfile(url):
            raise UsageError(f"{url} is a file. Name a folder to pack to.")
        self.transaction = Transaction(url, storage_options, OpenWrite("pack"))
        self.folder = self.transaction.folder
        self.finished: dict[str, ShardEntry] = {}  # by an earlier run

    def check_access(self) -> None:
        """Raise if the bucket is missing, the credentials are wrong, or nothing could be stored."""
        with contextlib.closing(self.transaction):
            if not self.is_published():  # a finished pack is run again without a write
                self.folder.require_replacing()

    def is_published(self) -> bool:
        return not _MANIFESTS.isdisjoint(self._listing())

    def name_of(self, shard: ShardCut) -> str:
        return _name(shard, self.transaction.write.first)

    @contextlib.contextmanager
    def writing(
        self, shards: Sequence[ShardCut], files: Mapping[str, bytes], *, overwrite: bool
    ) -> Iterator[None]:
        """Claim the folder. After an error, the finished shards stay for the next run."""

        def start(left: set[str]) -> Start:
            if self._in_place:
                self._in_place.require_unchanged()
            listing = self._listing()
            present = listing.keys() - left
            refusals.refuse_hiding_selection(self.folder)
            others = {n for n in present if is_tar_name(n) or n in files or n in _MANIFESTS}
            if others and not overwrite:
                raise self._occupied(f"another dataset's files ({_some(others)})")
            taken = present | {entry.name for entry in self._published_shards()}
            splits = {shard.split for shard in shards}
            first = {split: shard_names.next_number(split, taken) for split in sorted(splits)}
            self.finished = self._finished({_name(s, first): s for s in shards}, listing, left)
            receipts = map(receipt_name, self.finished)
            return Start(first, with_indexes(self.finished).union(receipts))

        try:
            self.transaction.begin(start)
            if done := len(self.finished):
                log.info("continuing: %d of %d shards are already written", done, len(shards))
            yield
        except BaseException:
            self.transaction.abort(keep_shards=True)
            raise

    def publish(
        self,
        splits: Splits,
        blocks: Blocks,
        metadata: dict[str, Any],
        files: Mapping[str, bytes],
        overwrite: bool,
    ) -> None:
        if origins_file := _origins(splits, blocks):
            files = {**files, ORIGINS_NAME: origins_file}

        def change() -> Change:
            listing = self._listing()
            if lost := _lost_shards(splits, listing):
                raise StorageError(
                    f"{self.folder}: shards that were just written are missing or have changed "
                    f"({_some(lost)}). Let one pack at a time write there and, on a cluster, write "
                    "to storage that all nodes share."
                )
            present = {name for name in listing if not self.transaction.write.reserves(name)}
            if (old := self._other_dataset(present)) - {ORIGINS_NAME} and not overwrite:
                raise self._occupied(f"another dataset's files ({_some(old)})")
            built = {name: Split.of(entries) for name, entries in splits.items()}
            data, side_files = manifest.render(built, metadata)
            return Change(MANIFEST_NAME, data, {**files, **side_files}, old)

        self.transaction.commit(change)

    def tidy(self) -> None:
        """Clear away what a kill left beside the dataset."""
        if any(name == UNFINISHED_NAME or name.startswith(".wdsload-") for name in self._listing()):
            self.transaction.begin(lambda left: Start({}))
            self.transaction.abort()

    def expect_layout(
        self, shards: Sequence[ShardCut], files: Mapping[str, bytes], *, may_skip: bool
    ) -> None:
        """Refuse at once a published dataset that plainly is not this one.

        `may_skip`: samples may yet turn out bad as their shards are written.
        """
        counts = {
            (split, number): entry.count
            for split, entries in self._published()[0].items()
            for number, entry in enumerate(entries)
        }
        if not may_skip and counts != {
            (shard.split, shard.number): len(shard.rows) for shard in shards
        }:
            raise self._occupied("another dataset")
        for name, data in files.items():
            with contextlib.suppress(NotFoundError):
                if published.read_file(self.folder.store, self.folder.url, name) == data:
                    continue
            raise self._occupied(f"a dataset with another {name}")

    def expect_content(self, splits: Splits, blocks: Blocks, metadata: dict[str, Any]) -> None:
        """Refuse a published dataset unless it has these very shards and this metadata."""
        stored, stored_metadata = self._published()
        if _digests(splits) != _digests(stored):
            raise self._occupied("a dataset from other files or options")
        if json.loads(json.dumps(metadata)) != stored_metadata:
            raise self._occupied("a dataset with other metadata")
        with contextlib.suppress(NotFoundError):  # a release that stored none made the same shards
            found = published.read_file(self.folder.store, self.folder.url, ORIGINS_NAME)
            if found != _origins(stored, blocks):
                raise self._occupied("a dataset from files of other names")
        if lost := _lost_shards(stored, self._listing()):
            raise self._occupied(f"this dataset, but with missing or cut shards ({_some(lost)})")
        log.info("%s already holds this dataset: nothing to do", self.folder)

    def _occupied(self, what: str) -> UsageError:
        return UsageError(
            f"{self.folder} already holds {what}. "
            "Pack to another folder, or replace it with --overwrite."
        )

    def _listing(self) -> dict[str, Stat]:
        try:
            files = self.folder.store.list(self.folder.url)
        except NotFoundError:
            if urls.scheme(self.folder.url) in ("s3", "s3a"):
                raise  # the bucket is missing
            return {}
        return {urls.basename(url): stat for url, stat in files.items()}

    def _published(self) -> tuple[Splits, dict[str, Any]]:
        with contextlib.suppress(DataError):  # damaged or newer, so not what this pack would write
            if found := self.folder.manifest():
                splits = {name: split.table.entries() for name, split in found.splits().items()}
                return splits, found.metadata
        return {}, {}

    def _published_shards(self) -> list[ShardEntry]:
        return [entry for entries in self._published()[0].values() for entry in entries]

    def _other_dataset(self, present: set[str]) -> set[str]:
        """The files that --overwrite removes. An archive such as `backup.tar` is not one."""
        names = journal.published_files(self.folder) | _MANIFESTS | {ORIGINS_NAME}
        shards = {entry.name for entry in self._published_shards()}
        if self._in_place:
            shards |= self._in_place.shards
        elif not shards:
            shards = series_of_shards(present)
        for shard in shards:
            stem = shard.partition(".")[0]
            names |= {shard, shard + INDEX_SUFFIX, *_COUNT_FILES, f"{shard}.idx", f"{stem}.idx"}
            # img2dataset's table goes with its shard, unless the samples are still here.
            if f"{stem}_stats.json" in present and not self._in_place:
                names |= {f"{stem}_stats.json", f"{stem}.parquet"}
        return names & present

    def _finished(
        self, shards: dict[str, ShardCut], listing: dict[str, Stat], left: set[str]
    ) -> dict[str, ShardEntry]:
        def entry_of(name: str) -> ShardEntry | None:
            url = self.folder.url_of(receipt_name(name))
            receipt = read_if_whole(self.folder.store, url) or {}
            if receipt.get("fingerprint") != shards[name].fingerprint:
                return None
            entry = ShardEntry(**receipt["entry"])
            is_whole = entry.count == len(
                shards[name].rows
            )  # or its bad samples must be told again
            return entry if is_whole and _is_stored(entry, listing) else None

        candidates = [name for name in shards if receipt_name(name) in left]
        return {entry.name: entry for entry in map_threads(entry_of, candidates) if entry}


def _name(shard: ShardCut, first: Mapping[str, int]) -> str:
    return str(ShardName(shard.split, None, first.get(shard.split, 0) + shard.number))


def _origins(splits: Splits, blocks: Blocks) -> bytes:
    """The file, or nothing if no sample has a path."""
    by_shard = {
        origins.shard_id(entry.digest): block
        for split, entries in splits.items()
        for entry, block in zip(entries, blocks[split], strict=True)
        if block
    }
    return origins.render(by_shard) if by_shard else b""


def _digests(splits: Splits) -> dict[str, list[str]]:
    return {name: [entry.digest for entry in entries] for name, entries in splits.items()}


def _is_stored(entry: ShardEntry, listing: dict[str, Stat]) -> bool:
    present = with_indexes([entry.name]) <= listing.keys()
    return present and listing[entry.name].size == entry.size


def _lost_shards(splits: Splits, listing: dict[str, Stat]) -> set[str]:
    return {e.name for entries in splits.values() for e in entries if not _is_stored(e, listing)}


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (
        f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    )
