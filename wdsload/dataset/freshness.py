"""Tell whether stored indexes still describe tars that other programs may change.

Sizes are always compared. A shard of the same size is read again when there is a sign that it
was written since, within a budget: a copy gives the same signs. What slips through fails its
checksum when it is read.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash

from wdsload.dataset import discover
from wdsload.dataset.indexer import firstuse
from wdsload.errors import DataError, NotFoundError, OutageError, StorageError
from wdsload.format import index
from wdsload.format.manifest import MAX_INLINE_SHARDS, Manifest, Split
from wdsload.format.shard_list import ShardEntry, locate
from wdsload.storage import Stat, Store, urls

RECHECK_BYTES = 256 * 2**20

_FIRST_READ_BYTES = 16 * 2**10


def etag_of(url: str, stat: Stat) -> str | None:
    """The version to store in a manifest: one that follows from the content, unlike a time."""
    return stat.version or None if urls.scheme(url) in ("s3", "s3a") else None


def may_have_changed(url: str, stat: Stat, index_at: str, etag: str | None) -> bool:
    if etag and (current := etag_of(url, stat)):
        return etag != current
    shard_path, index_path = urls.local_path(url), urls.local_path(index_at)
    try:
        return bool(
            shard_path
            and index_path
            and os.stat(shard_path).st_ctime_ns > os.stat(index_path).st_ctime_ns
        )
    except OSError:
        return False


def describes(store: Store, url: str, stat: Stat, header: index.Header) -> bool:
    """Whether an index is of a whole tar with this one's size and first bytes."""
    if header.partial or header.shard_size != stat.size or not stat.size:
        return False
    head = store.read_range(url, 0, min(index.HEAD_BYTES, stat.size)).data
    return xxhash.xxh64_intdigest(head) == header.head_checksum


def read_first_page(store: Store, url: str) -> bytes | None:
    """The first page of the index at `url`; None if there is none. DataError if it is damaged."""
    try:
        data, size = store.read_range(url, 0, _FIRST_READ_BYTES)
    except OutageError:
        raise
    except StorageError:  # missing, or "forbidden" where a bucket or a signature hides that
        return None
    header = index.read_header(data)
    if size != header.page_size * index.page_count(header.rows):
        raise DataError("it is cut short or damaged")
    if header.page_size > len(data):
        data = store.read_range(url, 0, header.page_size).data
    return bytes(data[: header.page_size])


def recheck(store: Store, doubtful: Mapping[str, Stat], group: str | None) -> dict[str, ShardEntry]:
    """Index some of these shards again, the same ones each time, so that the cache answers."""
    chosen, spent = {}, 0
    for url, stat in sorted(doubtful.items(), key=lambda item: item[1].version, reverse=True):
        if spent < RECHECK_BYTES:
            chosen[url], spent = stat, spent + stat.size
    cached = {url: firstuse.cached_entry(store, url, stat, group) for url, stat in chosen.items()}
    entries = {url: entry for url, entry in cached.items() if entry}
    rest = {url: stat for url, stat in chosen.items() if url not in entries}
    try:
        return entries | firstuse.index_shards(store, rest, "skip", group)
    except OutageError:
        raise
    except StorageError:  # a dataset that has its indexes must open without a writable cache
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
            tars = discover.list_tars(store, listed_url(manifest.folder, where))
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

    files |= discover.list_crowded_folders(store, entries.keys() - files.keys())
    stats = discover.stat_shards(store, list(entries), files)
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
    if any(map(firstuse.is_needless_loss, split.losses)):  # a new index would differ anyway
        return None
    for url, current in recheck(store, doubtful, group).items():
        if current.digest != entries[url].digest:
            index_at = index.url_of(manifest.folder, entries[url], url)
            return f"{urls.redact(url)} has changed{_first_change(store, index_at, current)}"
    return None


def listed_url(folder: str, where: str) -> str:
    return folder if where == "." else locate(folder, where)


def _first_past(store: Store, index_at: str, size: int) -> str:
    try:
        _, keys, cells = index.read_index(store.read(index_at, limit=2 * index.MAX_INDEX_BYTES))
    except (DataError, NotFoundError):
        return ""
    return _from_sample(keys, (cells["offset"] + cells["size"] > size).any(axis=1))


def _first_change(store: Store, index_at: str, current: ShardEntry) -> str:
    try:
        _, keys, cells = index.read_index(store.read(index_at, limit=2 * index.MAX_INDEX_BYTES))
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
    return f" (the first sample affected is {index.decode_text(keys[affected.argmax()])!r})"
