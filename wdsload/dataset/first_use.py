"""Get an index for each tar that has no manifest: from beside it, from the cache, or by reading."""

import logging
from collections.abc import Iterable, Sequence

from wdsload.dataset import counts, freshness, listing
from wdsload.dataset.indexer.in_cache import InCache
from wdsload.dataset.indexer.in_folder import may_have_changed, stored_entry
from wdsload.dataset.indexer.make import make_indexes
from wdsload.errors import ChangedError, DataError, UsageError
from wdsload.format import index, sidecars
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar.grouping import SKIP_ADVICE
from wdsload.storage import Stat, Store, urls
from wdsload.storage.parallel import map_threads

log = logging.getLogger("wdsload")

MAX_UNINDEXED_REMOTE_BYTES = 32 * 2**30

_SHARDS_AT_ONCE = 256  # looked at before the limit is checked again


def find_entries(
    store: Store,
    tars: listing.Tars,
    shards: Sequence[str],
    name: str,
    on_error: str,
    group: str | None,
    is_pinned: bool = False,
) -> list[ShardEntry]:
    """`is_pinned`: a fingerprint will show that these are the samples, whatever else is lost."""
    on_loss = "skip" if is_pinned else on_error
    distinct = list(dict.fromkeys(shards))
    files = tars.files if not tars.is_named else listing.list_crowded_folders(store, distinct)
    known = tars.files | files
    entries: dict[str, ShardEntry] = {}
    stats: dict[str, Stat] = {}
    unindexed: list[str] = []
    remote_bytes = 0

    def known_entry(url: str) -> ShardEntry | None:
        if urls.is_pipe(url):
            return None
        may_exist = url not in files or index.url_beside(url) in files
        beside = may_exist and stored_entry(store, url, stats[url], group, index.url_beside(url))
        return beside or InCache(store, url, stats[url], group, on_loss).find()

    def read(shards: Iterable[str]) -> dict[str, ShardEntry]:
        places = [
            InCache(store, url, stats[url], group, on_loss) for url in shards if url not in entries
        ]
        return {url: made.entry for url, made in make_indexes(places).items()}

    for start in range(0, len(distinct), _SHARDS_AT_ONCE):
        some = distinct[start : start + _SHARDS_AT_ONCE]
        stats |= listing.stat_each(store, some, known)
        listing.require_all(some, stats)
        found = map_threads(known_entry, some, listing.request_threads(some))
        for url, entry in zip(some, found, strict=True):
            if entry:
                entries[url] = entry
            else:
                unindexed.append(url)
                remote_bytes += 0 if urls.local_path(url) else stats[url].size
        _check_size(name, remote_bytes)

    doubtful = {
        url: stats[url]
        for url, entry in entries.items()
        if not entry.index and may_have_changed(url, stats[url], index.url_beside(url), None)
    }
    for url, current in freshness.recheck(store, doubtful, group).items():
        if current.digest != entries[url].digest:
            _report_change(url, on_error)

    if pipes := [url for url in unindexed if urls.is_pipe(url)]:
        # A command's size is known only once it has run, so the first stands for the rest.
        entries |= read(pipes[:1])
        _check_size(name, remote_bytes + entries[pipes[0]].size * (len(pipes) - 1))
    entries |= read(unindexed)
    # Whoever stored indexes and then a manifest has compared them, and a manifest can be huge.
    are_stored = not any(entry.index for entry in entries.values())
    if tars.counts or not (are_stored and sidecars.has_manifest(store, tars.folder)):
        counts.compare(store, entries, tars.counts, on_loss, files)

    for entry in entries.values():
        if entry.loss and on_loss != "skip":
            raise DataError(f"{entry.loss}.", SKIP_ADVICE)
    return [entries[url] for url in shards]


def _report_change(url: str, on_error: str) -> None:
    message = (
        f"{urls.redact(url)} has the size and the start that its index records, but other "
        f"contents, so it is damaged or was edited. Restore it, or delete "
        f"{urls.redact(index.url_beside(url))} to take it as it is."
    )
    if on_error != "skip":
        raise ChangedError(message)
    log.warning("%s Until then, the samples that differ count as bad ones.", message)


def _check_size(name: str, remote_bytes: int) -> None:
    if remote_bytes > MAX_UNINDEXED_REMOTE_BYTES:
        raise UsageError(
            f"{name} has more than {MAX_UNINDEXED_REMOTE_BYTES / 2**30:g} GiB of remote shards "
            "without an index, too much for each machine to read before training starts. Give "
            "index_dir= a place that all ranks may write to, and they share the work. Or run "
            "`wdsload index URL` once, or open with index=False to stream them now. The first two "
            "need the shards' own URLs in place of pipe:."
        )
