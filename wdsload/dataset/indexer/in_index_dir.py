"""Keep indexes in an `index_dir`: one listing, and one read of each tar, for all ranks."""

import dataclasses
import json
import logging
import threading
import uuid
from typing import NamedTuple

import xxhash

from wdsload.dataset import counts, discover, listing
from wdsload.dataset.indexer.in_folder import InFolder, stored_entry
from wdsload.dataset.indexer.make import make_index
from wdsload.dataset.indexer.shared_tasks import SharedTasks
from wdsload.dataset.listing import Tars
from wdsload.dataset.relisting import Wanted, shards_now
from wdsload.dataset.stored_list import Document, StoredList
from wdsload.errors import ChangedError, DataError, NotFoundError, UsageError
from wdsload.format import index, manifest
from wdsload.format.checked_json import read_if_whole, seal
from wdsload.format.manifest import Manifest, Split
from wdsload.format.shard_list import ShardEntry, locate
from wdsload.format.tar.grouping import LAST_DOT_ADVICE
from wdsload.format.tar.names import stored_group
from wdsload.storage import Stat, urls
from wdsload.storage.parallel import scanning_threads

log = logging.getLogger("wdsload")

INDEXES = "indexes/"

_GROWING = -1  # the size of a shard that changed while a refresh read it


class _Todo(NamedTuple):
    url: str
    size: int
    version: str
    group: str | None
    index_at: str | None  # where an index may lie already


@dataclasses.dataclass
class InIndexDir(InFolder):
    """Named by the shard's version. An index that lies with the dataset is used where it is."""

    index_at: str | None = None
    elsewhere = "choose another index_dir"

    def find(self) -> ShardEntry | None:
        at = self.index_at
        if at and (entry := stored_entry(self.store, self.url, self.stat, self.group, at)):
            entry.index = None if at == index.url_beside(self.url) else at
            return entry
        return (entry := super().find()) and self._named(entry)

    def keep(self, entry: ShardEntry, index: bytes) -> ShardEntry:
        return self._named(super().keep(entry, index))

    def _named(self, entry: ShardEntry) -> ShardEntry:
        return dataclasses.replace(entry, index=INDEXES + urls.basename(self.index_url))


class SharedIndexing:
    """Brings a stored list up to date, together with every process that opens the same data.

    One process lists the shards and stores an agenda, all do its tasks, and one adds the results
    to the list. Shards that are in the list keep their places, and new ones come after them.
    """

    def __init__(
        self,
        stored: StoredList,
        given: urls.Urls,
        split: str | None,
        group: str | None,
        on_error: str,
    ) -> None:
        self._stored, self._store, self._given = stored, stored.store, given
        self._split, self._group, self._on_error = split, group, on_error
        self._work = stored.work_folder
        self._agenda_url = urls.join(self._work, "plan.json")

    def run(self) -> tuple[Document, Split]:
        document = self._stored.up_to_date(self._take_part)
        return document, self._split_of(document)

    def _take_part(self) -> None:
        self._stored.once(lambda: not self._agenda() and self._stored.is_due(), self._make_agenda)
        if agenda := self._agenda():
            self._carry_out(agenda)

    def _split_of(self, document: Document) -> Split:
        try:
            found = Manifest(self._store, self._stored.url, document)
            return found.split(found.split_names[0])
        except DataError as error:
            raise self._stored.unusable() from error

    def _old(self) -> tuple[Split | None, dict[str, ShardEntry]]:
        split = self._split_of(document) if (document := self._stored.read()) else None
        return split, {entry.name: entry for entry in split.table.entries()} if split else {}

    def _agenda(self) -> Document | None:
        return read_if_whole(self._store, self._agenda_url)

    def _make_agenda(self) -> None:
        store, stamp = self._store, self._stored.stamp()
        found = discover.find(store, self._given)
        if isinstance(found, discover.SelectionFile):
            raise UsageError(
                f"{urls.redact(found.url)} is a selection, and knows how to open its samples. "
                "Leave out split, group and index_dir."
            )
        shards = [shard for origin in found.origins for shard in self._shards_of(origin)]
        _, old = self._old()
        everything = list(dict.fromkeys([*old, *(url for url, _, _ in shards)]))
        manifest.refuse_unstorable(everything)
        files = {url: stat for tars in found.tars for url, stat in tars.files.items()}
        crowded = listing.list_crowded_folders(store, set(everything) - files.keys())
        stats = listing.stat_each(store, everything, files | crowded)
        listed = {*crowded, *(url for t in found.tars if not t.is_named for url in t.files)}

        todo, current = [], {url for url, _, _ in shards}
        for url, entry in old.items():
            if url in stats and url not in current:  # so it would be read beside its replacement
                raise ChangedError(self._describe_change(url, "has left the dataset"))
            if url not in stats or stats[url].size != entry.size:
                self._report_change(url, "has changed" if url in stats else "is gone")
            elif stats[url].version != entry.etag:  # its checksums decide
                todo.append(_Todo(url, *stats[url], entry.group, None))
        for url, group, index_at in shards:
            if url not in old:
                listing.require_all([url], stats)
                is_absent = url in listed and index_at not in listed
                todo.append(_Todo(url, *stats[url], group, None if is_absent else index_at))

        tasks = SharedTasks.create(
            store, self._work, uuid.uuid4().hex, todo, [t.size for t in todo]
        )
        agenda = {
            "lots": [tasks.name, tasks.sizes, tasks.length],  # as a killed job stored them
            "threads": scanning_threads(everything),
            "split": (split := discover.split_name(found.origins[0], self._split)),
            "metadata": found.metadata(split),
            "listing": stamp | {"home": found.origins[0].folder, "splits": found.split_names},
        }
        store.write(self._agenda_url, seal(agenda))

    def _shards_of(self, origin: discover.Origin) -> list[tuple[str, str | None, str]]:
        """Each shard's URL and grouping, and where it may have an index."""
        group = stored_group(self._group)
        if isinstance(origin, Tars):
            shards = discover.choose_shards(origin, self._split)
            return [(url, group, index.url_beside(url)) for url in shards]
        name, folder = discover.choose_split(origin, self._split), origin.folder
        split = origin.split(name)
        known = {locate(folder, entry.name): entry for entry in split.table.entries()}
        group = group if self._group or not known else split.table[0].group
        shards = list(known)
        if split.listed:
            shards = shards_now(self._store, [origin]).get(name, Wanted()).shards
        return [
            (u, group, index.url_of(folder, known[u], u) if u in known else index.url_beside(u))
            for u in shards
        ]

    def _carry_out(self, agenda: Document) -> None:
        tasks = SharedTasks(self._store, self._work, *agenda["lots"])
        title = f"Indexing {discover.describe(self._given)}"

        def is_wanted() -> bool:
            return self._agenda() == agenda

        def publish() -> None:
            self._stored.once(is_wanted, lambda: self._publish(agenda, tasks))

        try:
            tasks.work(title, self._index_one, agenda["threads"], is_wanted)
            tasks.finish(is_wanted, publish)
        except (DataError, NotFoundError, UsageError) as error:
            if not is_wanted():  # it was finished or given up meanwhile
                return
            self._store.remove(self._agenda_url)  # so that the next try lists what has been mended
            is_outdated = isinstance(error, ChangedError | NotFoundError)
            if is_outdated and agenda["listing"]["time"] < self._stored.began:
                return
            if isinstance(error, index.FieldLimitError) and self._group is None:
                raise index.FieldLimitError(error.problem, LAST_DOT_ADVICE) from None
            raise

    def _index_one(self, item: list, cancel: threading.Event) -> Document:
        todo = _Todo(*item)
        url, stat = todo.url, Stat(todo.size, todo.version)
        name = xxhash.xxh3_128_hexdigest(json.dumps(todo[:4]).encode()) + index.INDEX_SUFFIX
        index_url = urls.join(self._stored.folder, INDEXES + name)
        place = InIndexDir(
            self._store, url, stat, todo.group, self._on_error, index_url, index_at=todo.index_at
        )
        try:
            made = make_index(place, cancel)
            assert made is not None
            entry = made.entry
        except ChangedError:
            if self._on_error != "skip" or self._stored.read() is None:
                raise
            loss = f"{urls.redact(url)}, which changed while it was read"
            entry = ShardEntry(url, 0, _GROWING, 0, "", loss=loss)
        entry.etag = todo.version
        return dataclasses.asdict(entry)

    def _publish(self, agenda: Document, tasks: SharedTasks) -> None:
        split, old = self._old()
        new = []
        for entry in (ShardEntry(**result) for result in tasks.results()):
            if entry.name not in old:
                new.append(entry)
            elif entry.digest != old[entry.name].digest:
                self._report_change(entry.name, "has changed")
        arriving = self._arriving(new) if split else {}
        new = [entry for entry in new if entry.name not in arriving]
        counts.compare(self._store, {entry.name: entry for entry in new}, {}, self._on_error)
        splits = {agenda["split"]: split.extended(Split.of(new)) if split else Split.of(new)}
        extras = {
            "metadata": agenda["metadata"],
            "listing": agenda["listing"] | {"arriving": arriving},
        }
        self._stored.replace(splits, extras)
        self._store.remove(self._agenda_url)
        tasks.clear()

    def _arriving(self, new: list[ShardEntry]) -> dict[str, int]:
        """The sizes of damaged shards that may only be half written. Once listed, none may grow."""
        document = self._stored.read()
        before = document["listing"].get("arriving", {}) if document else {}
        sizes = {e.name: e.size for e in new if e.loss}
        sizes = {url: n for url, n in sizes.items() if n == _GROWING or n != before.get(url)}
        if sizes:
            log.warning(
                "Of the new shards, %d may still be being written and are left out, such as %s. "
                "A later refresh adds each once it is whole, or its good samples if its size stays "
                "the same.",
                len(sizes),
                next(entry.loss for entry in new if entry.name in sizes),
            )
        return sizes

    def _report_change(self, url: str, how: str) -> None:
        if self._on_error != "skip":
            raise ChangedError(self._describe_change(url, how))
        log.warning(
            "%s Until then, its samples count as bad ones.", self._describe_change(url, how)
        )

    def _describe_change(self, url: str, how: str) -> str:
        return (
            f"{urls.redact(url)} {how} since it was indexed, and a refresh only adds shards. "
            f"Restore it, or delete {urls.redact(self._stored.url)} to start a new list, which "
            "saved states will not fit."
        )
