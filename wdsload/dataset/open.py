"""Open what the user's URLs name as one dataset, with indexes or as streams."""

import functools
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from wdsload.dataset import discover, freshness
from wdsload.dataset.dataset import Dataset, DatasetPart
from wdsload.dataset.indexer import foreign
from wdsload.dataset.indexer.firstuse import is_needless_loss
from wdsload.dataset.indexer.index_dir import StoredList
from wdsload.dataset.indexer.shared_indexing import SharedIndexing
from wdsload.errors import Advice, ChangedError, OutageError, StorageError, UsageError
from wdsload.format import sidecars
from wdsload.format.manifest import Manifest, Split
from wdsload.format.shard_list import locate
from wdsload.format.tar.grouping import allowing_dotted_keys, check_on_error
from wdsload.format.tar.names import check_group, stored_group
from wdsload.storage import Store
from wdsload.storage.urls import Urls, redact

log = logging.getLogger("wdsload")

_SHOWN_LOSSES = 20


class StreamShard(NamedTuple):
    url: str
    count: int | None  # type: ignore[assignment]
    group: str | None = None


def split_names(urls: Urls, store: Store) -> list[str]:
    """The splits that all of `urls` have."""
    return discover.common_splits(discover.find_sources(store, urls))


def open_dataset(
    urls: Urls,
    *,
    split: str | None = None,
    store: Store,
    on_error: str = "raise",
    group: str | None = None,
    index_dir: str | os.PathLike[str] | None = None,
    refresh: bool = False,
    is_pinned: bool = False,
) -> Dataset:
    """Open a split. Tars that have no index are indexed now, into `index_dir` or the cache."""
    check_on_error(on_error)
    check_group(group)
    name = discover.describe(urls)
    if index_dir is not None:
        stored = StoredList(store, index_dir, urls, ("index", split, stored_group(group)), refresh)
        document, found = SharedIndexing(stored, urls, split, group, on_error).run()
        _log_losses(found.losses)
        listing, [split] = document["listing"], document["splits"]
        part, metadata = (
            DatasetPart(stored.folder, found, home=listing["home"]),
            document["metadata"],
        )
        return Dataset(
            name, [part], store, split=split, splits=listing["splits"], metadata=metadata
        )
    sources = discover.find_sources(store, urls)
    parts, chosen = [], []
    for source in sources:
        if isinstance(source, Manifest):
            chosen.append(discover.choose_split(source, split))
            parts.append(
                DatasetPart(source.folder, _fresh_split(store, source, chosen[-1], on_error))
            )
            _require_group(source, parts[-1].split, group)
        else:
            split_name, shards = discover.choose_shards(source, split, is_pinned)
            chosen.append(split_name)
            build = functools.partial(_split_of_tars, store, source, shards, name, on_error)
            found = allowing_dotted_keys(name, group, build, lambda split: [split])
            parts.append(DatasetPart(source.folder, found, has_manifest=False))

    _log_losses([loss for part in parts for loss in part.split.losses])
    splits, metadata = discover.common_splits(sources), discover.common_metadata(name, sources)
    return Dataset(name, parts, store, split=chosen[0], splits=splits, metadata=metadata)


def find_streams(
    urls: Urls, *, split: str | None = None, store: Store, is_shared: bool = False
) -> tuple[list[StreamShard], int | None]:
    """A split's shards and, if manifests or sidecars tell it, its count. No shard is read."""
    streams: list[StreamShard] = []
    totals: list[int | None] = []
    for source in discover.find_sources(store, urls):
        if isinstance(source, Manifest):
            entries = source.split(discover.choose_split(source, split)).table.entries()
            streams += [
                StreamShard(locate(source.folder, e.name), e.count, e.group) for e in entries
            ]
            totals.append(sum(entry.count for entry in entries))
            continue
        _, shards = discover.choose_shards(source, split)
        counts = source.counts or sidecars.read_counts(store, shards, is_shared=is_shared)
        streams += [StreamShard(u, counts[u].samples if u in counts else None) for u in shards]
        if all(url in counts for url in shards):
            totals.append(sum(counts[url].samples for url in shards))
        else:
            totals.append(_folder_total(store, source, shards))
    return streams, None if None in totals else sum(filter(None, totals))


def _log_losses(losses: list[str]) -> None:
    for loss in losses[:_SHOWN_LOSSES]:
        log.warning("Samples are left out of %s.", loss)
    if len(losses) > _SHOWN_LOSSES:
        log.warning("Samples are left out of %d more shards.", len(losses) - _SHOWN_LOSSES)
    if any(map(is_needless_loss, losses)):
        log.warning("Samples whose fields lie apart come back if you run `wdsload index` again.")


def _split_of_tars(
    store: Store,
    tars: discover.Tars,
    shards: list[str],
    name: str,
    on_error: str,
    group: str | None,
) -> Split:
    return Split.of(foreign.find_entries(store, tars, shards, name, on_error, stored_group(group)))


def _require_group(manifest: Manifest, split: Split, group: str | None) -> None:
    if group and len(split.table) and split.table[0].group != stored_group(group):
        folder = redact(manifest.folder)
        problem = f"The samples of {folder} are stored with another grouping than {group!r}."
        if split.indexed:
            raise UsageError(f"{problem} Run `wdsload index {folder} --group {group}`.")
        raise UsageError(problem, Advice("Leave out {}.", "group", group))


def _fresh_split(store: Store, manifest: Manifest, name: str, on_error: str) -> Split:
    split = manifest.split(name)
    if cause := freshness.find_staleness(store, manifest, split):
        message = (
            f"The index {redact(manifest.url)} is stale: {cause}. Restore the shards, or run "
            f"`wdsload index {redact(manifest.folder)}`."
        )
        if on_error != "skip":
            raise ChangedError(message)
        log.warning("%s Until then, the samples that it lists are used.", message)
    return split


def _folder_total(store: Store, tars: discover.Tars, shards: Sequence[str]) -> int | None:
    """A count of the whole folder, if the shards are known to be all that it holds."""
    total = sidecars.read_total(store, tars.folder) if tars.folder else None
    if total is None:
        return None
    try:
        everything = discover.list_tars(store, tars.folder).shards if tars.is_named else tars.shards
    except OutageError:
        raise
    except StorageError:
        return None
    return total if sorted(everything) == sorted(shards) else None
