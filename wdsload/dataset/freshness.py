"""Tell whether stored indexes still describe tars that other programs may change.

Sizes are always compared. A shard of the same size is read again when there is a sign that it
was written since, within a budget: a copy gives the same signs. What slips through fails its
checksum when it is read.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from wdsload.dataset import listing
from wdsload.dataset.indexer.in_cache import InCache
from wdsload.dataset.indexer.in_folder import may_have_changed
from wdsload.dataset.indexer.make import make_indexes
from wdsload.errors import DataError, NotFoundError, OutageError, StorageError
from wdsload.format import index
from wdsload.format.manifest import MAX_INLINE_SHARDS, Manifest, Split
from wdsload.format.shard_list import ShardEntry, locate
from wdsload.storage import Stat, Store, urls
from wdsload.storage.refusals import unless_refused

RECHECK_BYTES = 256 * 2**20


def recheck(store: Store, doubtful: Mapping[str, Stat], group: str | None) -> dict[str, ShardEntry]:
    """Index some of these shards again, the same ones each time, so that the cache answers."""
    entries, missing, spent = {}, [], 0
    for url, stat in sorted(doubtful.items(), key=lambda item: item[1].version, reverse=True):
        if spent >= RECHECK_BYTES:
            break
        place, spent = InCache(store, url, stat, group, "skip"), spent + stat.size
        if entry := place.find():
            entries[url] = entry
        else:
            missing.append(place)
    with unless_refused():  # a dataset that has its indexes must open without a writable cache
        entries |= {url: made.entry for url, made in make_indexes(missing).items()}
    return entries


def find_staleness(store: Store, manifest: Manifest, split: Split) -> str | None:
    """How the tars differ from what the manifest says, as far as can be told cheaply."""
    if not split.indexed or not 0 < len(split.table) <= MAX_INLINE_SHARDS:
        return None
    entries = {locate(manifest.folder, entry.name): entry for entry in split.table.entries()}
    if any(map(urls.is_http, entries)):
        return None
    files: dict[str, Stat] = {}
    found: set[str] = set()
    for where in split.listed:
        try:
            tars = listing.list_tars(store, listing.listed_url(manifest.folder, where))
        except OutageError:
            raise
        except NotFoundError:
            continue
        except StorageError:  # reading may be allowed where listing is not
            return None
        files |= tars.files
        found.update(tars.shards)
    if gained := found - entries.keys():
        for other in manifest.splits().values():
            gained -= {locate(manifest.folder, entry.name) for entry in other.table.entries()}
    if gained:
        return f"{urls.redact(min(gained))} is new (to leave it out, index the others by name)"

    stats = listing.stat_shards(store, list(entries), files)
    doubtful, group = {}, split.table[0].group
    for url, entry in entries.items():
        stat, index_at = stats.get(url), index.url_of(manifest.folder, entry, url)
        if stat is None:
            return f"{urls.redact(url)} is gone"
        if stat.size != entry.size:
            sample = "" if entry.tar_size else _first_past(store, index_at, stat.size)
            return f"{urls.redact(url)} has {stat.size:,} bytes, not {entry.size:,}{sample}"
        if entry.group == group and may_have_changed(url, stat, index_at, entry.etag):
            doubtful[url] = stat
    if split.lacks_scattered:  # a new index would differ anyway
        return None
    for url, current in recheck(store, doubtful, group).items():
        if current.digest != entries[url].digest:
            index_at = index.url_of(manifest.folder, entries[url], url)
            return f"{urls.redact(url)} has changed{_first_change(store, index_at, current)}"
    return None


def _first_past(store: Store, index_at: str, size: int) -> str:
    try:
        _, keys, cells = index.read_index(store.read(index_at, limit=index.MAX_FILE_BYTES))
    except (DataError, NotFoundError):
        return ""
    return _from_sample(keys, (cells["offset"] + cells["size"] > size).any(axis=1))


def _first_change(store: Store, index_at: str, current: ShardEntry) -> str:
    try:
        _, keys, cells = index.read_index(store.read(index_at, limit=index.MAX_FILE_BYTES))
        _, new_keys, new_cells = index.read_index(Path(current.index or "").read_bytes())
    except (DataError, FileNotFoundError):
        return ""
    differs, shared = np.ones(len(keys), bool), min(len(keys), len(new_keys))
    old, new = (part["checksum"][:shared].sum(axis=1) for part in (cells, new_cells))
    differs[:shared] = (keys[:shared] != new_keys[:shared]) | (old != new)
    return _from_sample(keys, differs)


def _from_sample(keys: np.ndarray, affected: np.ndarray) -> str:
    if not affected.any():
        return ""
    return f" (the first sample affected is {index.decode_name(keys[affected.argmax()])!r})"
