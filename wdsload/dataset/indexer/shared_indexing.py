"""Index a bucket into an `index_dir`: one listing, and one read of each tar, for all ranks."""

import dataclasses
import json
import logging
import threading
import uuid
from typing import NamedTuple

import xxhash

from wdsload.dataset import discover
from wdsload.dataset.indexer import foreign, indexing
from wdsload.dataset.indexer.index_dir import Document, StoredList
from wdsload.dataset.indexer.shared_tasks import Lots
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

_GROWING = -1  # the size of a shard that changed while a refresh read it


class _Todo(NamedTuple):
    url: str
    size: int
    version: str
    group: str | None
    index_at: str | None  # where an index may lie already


class SharedIndexing:
    """Brings a stored list up to date, together with every process that opens the same data.

    One process lists the shards and stores a plan, all index its lots, and one adds the results to
    the list. Shards that are in the list keep their places, and new ones come after them.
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
        self._work = urls.join(stored.folder, f"work-{stored.key}")
        self._plan_url = urls.join(self._work, "plan.json")

    def run(self) -> tuple[Document, Split]:
        stored = self._stored
        while not (document := stored.current()):
            stored.once(lambda: not self._plan() and not stored.current(), self._make_plan)
            if plan := self._plan():
                self._carry_out(plan)
        document = stored.agreed(document)
        return document, self._split_of(document)

    def _split_of(self, document: Document) -> Split:
        try:
            found = Manifest(self._store, self._stored.url, document)
            return found.split(found.split_names[0])
        except DataError as error:
            raise self._stored.unusable() from error

    def _old(self) -> tuple[Split | None, dict[str, ShardEntry]]:
        split = self._split_of(document) if (document := self._stored.read()) else None
        return split, {entry.name: entry for entry in split.table.entries()} if split else {}

    def _plan(self) -> Document | None:
        return read_if_whole(self._store, self._plan_url)

    def _make_plan(self) -> None:
        store, listing = self._store, self._stored.stamp()
        sources = discover.find_sources(store, self._given)
        shards = [shard for source in sources for shard in self._shards_of(source)]
        _, old = self._old()
        places = list(dict.fromkeys([*old, *(url for url, _, _ in shards)]))
        manifest.refuse_unstorable(places)
        files: dict[str, Stat] = {}
        for source in sources:
            files |= source.files if isinstance(source, discover.Tars) else {}
        listed = {
            url
            for s in sources
            if isinstance(s, discover.Tars) and not s.is_named
            for url in s.files
        }
        crowded = discover.list_crowded_folders(store, [url for url in places if url not in files])
        stats = discover.stat_shards(store, places, files | crowded)
        listed.update(crowded)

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
                foreign.require_all([url], stats)
                is_absent = url in listed and index_at not in listed
                todo.append(_Todo(url, *stats[url], group, None if is_absent else index_at))

        lots = Lots.create(store, self._work, uuid.uuid4().hex, todo, [t.size for t in todo])
        name = discover.describe(self._given)
        listing |= {"home": sources[0].folder, "splits": discover.common_splits(sources)}
        plan = {
            "lots": [lots.name, lots.sizes, lots.length],
            "threads": scanning_threads(places),
            "split": self._split_name(sources[0]),
            "metadata": discover.common_metadata(name, sources),
            "listing": listing,
        }
        store.write(self._plan_url, seal(plan))

    def _split_name(self, source: discover.Source) -> str:
        if isinstance(source, Manifest):
            return discover.choose_split(source, self._split)
        return discover.choose_shards(source, self._split)[0]

    def _shards_of(self, source: discover.Source) -> list[tuple[str, str | None, str]]:
        """Each shard's URL and grouping, and where it may have an index."""
        group = stored_group(self._group)
        if isinstance(source, discover.Tars):
            _, shards = discover.choose_shards(source, self._split)
            return [(url, group, index.url_beside(url)) for url in shards]
        name, folder = self._split_name(source), source.folder
        split = source.split(name)
        known = {locate(folder, entry.name): entry for entry in split.table.entries()}
        group = group if self._group or not known else split.table[0].group
        shards = indexing.shards_now(self._store, source, name) if split.listed else list(known)
        return [
            (u, group, index.url_of(folder, known[u], u) if u in known else index.url_beside(u))
            for u in shards
        ]

    def _carry_out(self, plan: Document) -> None:
        lots = Lots(self._store, self._work, *plan["lots"])
        title = f"Indexing {discover.describe(self._given)}"

        def is_wanted() -> bool:
            return self._plan() == plan

        try:
            lots.work(title, self._index_one, plan["threads"], is_wanted)
            self._stored.once(is_wanted, lambda: self._publish(plan, lots))
        except (DataError, NotFoundError, UsageError) as error:
            if not is_wanted():  # it was finished or given up meanwhile
                return
            self._store.remove(self._plan_url)  # so that the next try lists what has been mended
            is_outdated = isinstance(error, ChangedError | NotFoundError)
            if is_outdated and plan["listing"]["time"] < self._stored.began:
                return
            if isinstance(error, index.FieldLimitError) and self._group is None:
                raise index.FieldLimitError(error.problem, LAST_DOT_ADVICE) from None
            raise

    def _index_one(self, item: list, cancel: threading.Event) -> Document:
        store, todo = self._store, _Todo(*item)
        url, stat = todo.url, Stat(todo.size, todo.version)
        if todo.index_at and (
            entry := foreign.stored_entry(store, url, stat, todo.group, todo.index_at)
        ):
            entry.index = None if todo.index_at == index.url_beside(url) else todo.index_at
        else:
            digest = xxhash.xxh3_128_hexdigest(json.dumps(todo[:4]).encode())
            name = f"indexes/{digest}{index.INDEX_SUFFIX}"
            index_url = urls.join(self._stored.folder, name)
            task = indexing.ShardTask(
                store, url, stat, index_url, None, self._on_error, False, todo.group
            )
            try:
                entry, _ = indexing.index_shard(task, cancel)
            except ChangedError:
                if self._on_error != "skip" or self._stored.read() is None:
                    raise
                loss = f"{urls.redact(url)}, which changed while it was read"
                entry = ShardEntry(url, 0, _GROWING, 0, "", loss=loss)
            entry.index = name
        entry.etag = todo.version
        return dataclasses.asdict(entry)

    def _publish(self, plan: Document, lots: Lots) -> None:
        split, old = self._old()
        new = []
        for entry in (ShardEntry(**result) for result in lots.results()):
            if entry.name not in old:
                new.append(entry)
            elif entry.digest != old[entry.name].digest:
                self._report_change(entry.name, "has changed")
        arriving = self._arriving(new) if split else {}
        new = [entry for entry in new if entry.name not in arriving]
        foreign.compare_counts(
            self._store, {entry.name: entry for entry in new}, {}, self._on_error
        )
        splits = {plan["split"]: split.extended(Split.of(new)) if split else Split.of(new)}
        extras = {"metadata": plan["metadata"], "listing": plan["listing"] | {"arriving": arriving}}
        self._stored.replace(splits, extras)
        self._store.remove(self._plan_url)
        lots.clear()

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
