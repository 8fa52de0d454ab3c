"""Open URLs as one dataset: find what they name, take a split of each, and get its indexes."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from wdsload.dataset import discover, first_use, freshness
from wdsload.dataset.dataset import Dataset, ShardSet
from wdsload.dataset.discover import Found, SelectionFile
from wdsload.dataset.indexer.in_index_dir import SharedIndexing
from wdsload.dataset.listing import Tars
from wdsload.dataset.stored_list import StoredList
from wdsload.errors import Advice, ChangedError, UsageError
from wdsload.format.manifest import Manifest, Split
from wdsload.format.tar.grouping import allowing_dotted_keys, check_on_error
from wdsload.format.tar.names import check_group, stored_group
from wdsload.storage import Store
from wdsload.storage.urls import Urls, redact

log = logging.getLogger("wdsload")

_SHOWN_LOSSES = 20


def open_urls(
    urls: Urls,
    *,
    split: str | None = None,
    store: Store,
    on_error: str = "raise",
    group: str | None = None,
    index_dir: str | os.PathLike[str] | None = None,
    refresh: bool = False,
    is_pinned: bool = False,
) -> Dataset | SelectionFile:
    """Open a split. Tars that have no index are indexed now, into `index_dir` or the cache."""
    check_on_error(on_error)
    check_group(group)
    if index_dir is not None:  # its list stands for discovery, which one rank did for all
        stored = StoredList(store, index_dir, urls, ("index", split, stored_group(group)), refresh)
        return _open_stored_list(stored, urls, split, on_error, group)
    found = discover.find(store, urls)
    if isinstance(found, SelectionFile):
        return found
    return open_found(store, found, split, on_error, group, is_pinned)


def open_dataset(urls: Urls, **options: Any) -> Dataset:
    """`open_urls`, for callers that have no use for a saved selection."""
    if isinstance(opened := open_urls(urls, **options), SelectionFile):
        raise opened.refusal()
    return opened


def open_found(
    store: Store,
    found: Found,
    split: str | None,
    on_error: str,
    group: str | None = None,
    is_pinned: bool = False,
) -> Dataset:
    def of_manifest(manifest: Manifest) -> ShardSet:
        own = manifest.split(discover.choose_split(manifest, split))
        _require_fresh(store, manifest, own, on_error)
        _require_group(manifest, own, group)
        return ShardSet(manifest.folder, own)

    def of_tars(tars: Tars) -> ShardSet:
        shards = discover.choose_shards(tars, split, is_pinned)

        def indexed(group: str | None) -> Split:
            how = on_error, stored_group(group), is_pinned
            return Split.of(first_use.find_entries(store, tars, shards, found.name, *how))

        own = allowing_dotted_keys(found.name, group, indexed, lambda made: [made])
        return ShardSet(tars.folder, own, has_manifest=False)

    shard_sets = [of_tars(o) if isinstance(o, Tars) else of_manifest(o) for o in found.origins]
    _log_losses([each.split for each in shard_sets])
    chosen, splits = discover.split_name(found.origins[0], split), found.split_names
    return Dataset(
        found.name, shard_sets, store, split=chosen, splits=splits, metadata=found.metadata(chosen)
    )


def _open_stored_list(
    stored: StoredList, urls: Urls, split: str | None, on_error: str, group: str | None
) -> Dataset:
    document, own = SharedIndexing(stored, urls, split, group, on_error).run()
    _log_losses([own])
    listing, [chosen] = document["listing"], document["splits"]
    return Dataset(
        discover.describe(urls),
        [ShardSet(stored.folder, own, home=listing["home"])],
        stored.store,
        split=chosen,
        splits=listing["splits"],
        metadata=document["metadata"],
    )


def _log_losses(splits: Sequence[Split]) -> None:
    losses = [loss for split in splits for loss in split.losses]
    for loss in losses[:_SHOWN_LOSSES]:
        log.warning("Samples are left out of %s.", loss)
    if len(losses) > _SHOWN_LOSSES:
        log.warning("Samples are left out of %d more shards.", len(losses) - _SHOWN_LOSSES)
    if any(split.lacks_scattered for split in splits):
        log.warning("Samples whose fields lie apart come back if you run `wdsload index` again.")


def _require_group(manifest: Manifest, split: Split, group: str | None) -> None:
    if group and len(split.table) and split.table[0].group != stored_group(group):
        folder = redact(manifest.folder)
        problem = f"The samples of {folder} are stored with another grouping than {group!r}."
        if split.indexed:
            raise UsageError(f"{problem} Run `wdsload index {folder} --group {group}`.")
        raise UsageError(problem, Advice("Leave out {}.", "group", group))


def _require_fresh(store: Store, manifest: Manifest, split: Split, on_error: str) -> None:
    if cause := freshness.find_staleness(store, manifest, split):
        message = (
            f"The index {redact(manifest.url)} is stale: {cause}. Restore the shards, or run "
            f"`wdsload index {redact(manifest.folder)}`."
        )
        if on_error != "skip":
            raise ChangedError(message)
        log.warning("%s Until then, the samples that it lists are used.", message)
