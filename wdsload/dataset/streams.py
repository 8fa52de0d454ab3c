"""Shards that are opened without an index, to be read from start to end."""

import functools
import logging
import os
from dataclasses import dataclass
from typing import NamedTuple

from wdsload.common.lazy import lazy
from wdsload.dataset import discover, listing
from wdsload.dataset.stored_list import StoredList
from wdsload.format import manifest, sidecars
from wdsload.format.checked_json import seal
from wdsload.format.manifest import Manifest
from wdsload.format.shard_list import locate
from wdsload.format.tar.names import check_group, stored_group
from wdsload.plan.hashing import derive
from wdsload.storage import Store
from wdsload.storage.refusals import unless_refused
from wdsload.storage.urls import Urls, basename, local_path, parent, redact

log = logging.getLogger("wdsload")


class StreamShard(NamedTuple):
    url: str
    count: int | None  # type: ignore[assignment]
    group: str | None = None


@dataclass(frozen=True, eq=False)
class Streams:
    """Stands where a `Dataset` does. Nothing about it comes from reading a shard."""

    name: str
    store: Store
    urls: tuple[str, ...]
    counts: tuple[int, ...] | None  # of every shard, if all are known
    total: int | None
    given: Urls  # with `split`, as the user named the data
    split: str | None
    groups: tuple[str | None, ...]  # where each shard's keys end

    fields = ()  # unknown without a request
    nbytes = 0  # unknown

    @property
    def count(self) -> int:
        return self.total or 0

    @property
    def fingerprint(self) -> str:
        """The contents are unknown, and a moved copy is the same data, so only names can tell."""
        return f"streams {derive(*map(basename, self.urls), *(self.counts or ()))}"

    @property
    def may_mix_classes(self) -> bool:
        """Shards of one folder are one dataset, whose metadata would cost requests."""
        return parent(self.urls[0]) != parent(self.urls[-1])

    @property
    def shard_count(self) -> int:
        return len(self.urls)

    @lazy
    def is_local(self) -> bool:
        return all(map(local_path, self.urls))

    def shard_name(self, shard: int) -> str:
        return redact(self.urls[shard])


def open_streams(
    urls: Urls,
    split: str | None,
    store: Store,
    count: int | None,
    group: str | None,
    index_dir: str | os.PathLike[str] | None,
    refresh: bool,
) -> Streams:
    check_group(group)
    if index_dir is None:
        shards, total = find_streams(urls, split=split, store=store)
    else:
        stored = StoredList(store, index_dir, urls, ("streams", split), refresh)
        store_list = functools.partial(_store_list, stored, urls, split)
        document = stored.up_to_date(lambda: stored.once(stored.is_due, store_list))
        shards, total = [StreamShard(*row) for row in document["shards"]], document["total"]
    name = discover.describe(urls)
    counts = tuple(shard.count for shard in shards if shard.count is not None)
    if count is not None and total not in (None, count):
        log.warning("count=%d is used for %s, though its stored counts say %d.", count, name, total)
    total = count or total or None  # were 0 believed, no shard would be read to prove it wrong
    is_counted = len(counts) == len(shards) and sum(counts) == total
    places = tuple(shard.url for shard in shards)
    groups = tuple(stored_group(group or shard.group) for shard in shards)
    return Streams(name, store, places, counts if is_counted else None, total, urls, split, groups)


def find_streams(
    urls: Urls, *, split: str | None = None, store: Store, is_shared: bool = False
) -> tuple[list[StreamShard], int | None]:
    """A split's shards and, if manifests or sidecars tell it, its count. No shard is read."""
    streams: list[StreamShard] = []
    totals: list[int | None] = []
    for origin in discover.find_shards(store, urls).origins:
        if isinstance(origin, Manifest):
            entries = origin.split(discover.choose_split(origin, split)).table.entries()
            streams += [
                StreamShard(locate(origin.folder, e.name), e.count, e.group) for e in entries
            ]
            totals.append(sum(entry.count for entry in entries))
            continue
        shards = discover.choose_shards(origin, split)
        counts = origin.counts or sidecars.read_counts(store, shards, is_shared=is_shared)
        streams += [StreamShard(u, counts[u].samples if u in counts else None) for u in shards]
        if all(url in counts for url in shards):
            totals.append(sum(counts[url].samples for url in shards))
        else:
            totals.append(_folder_total(store, origin, shards))
    return streams, None if None in totals else sum(filter(None, totals))


def _folder_total(store: Store, tars: listing.Tars, shards: list[str]) -> int | None:
    """A count of the whole folder, if the shards are known to be all that it holds."""
    if tars.folder and (total := sidecars.read_total(store, tars.folder)) is not None:
        with unless_refused():
            whole = listing.list_tars(store, tars.folder) if tars.is_named else tars
            return total if sorted(whole.shards) == sorted(shards) else None
    return None


def _store_list(stored: StoredList, urls: Urls, split: str | None) -> None:
    stamp, old = stored.stamp(), stored.read()
    shards, total = find_streams(urls, split=split, store=stored.store, is_shared=True)
    manifest.refuse_unstorable(shard.url for shard in shards)
    if old:
        places = {url: place for place, (url, *_) in enumerate(old["shards"])}
        shards.sort(key=lambda shard: places.get(shard.url, len(places)))
    document = {"listing": stamp, "shards": shards, "total": total}
    stored.store.write(stored.url, seal(document))
