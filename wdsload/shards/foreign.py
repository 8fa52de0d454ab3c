"""Get an index for each tar that has no manifest: from beside it, from the cache, or by reading."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.shards import finding, firstuse, freshness, index, sidecars
from wdsload.shards.entries import ShardEntry
from wdsload.shards.grouping import SKIP_ADVICE
from wdsload.shards.parallel import map_threads
from wdsload.shards.sidecars import Count
from wdsload.storage import Stat, Store, urls

log = logging.getLogger("wdsload")

MAX_UNINDEXED_REMOTE_BYTES = 32 * 2**30

_LOT = 256  # shards looked at before the limit is checked again
_SHOWN_WARNINGS = 5


def find_entries(
    store: Store,
    tars: finding.Tars,
    shards: Sequence[str],
    name: str,
    on_error: str,
    group: str | None,
) -> list[ShardEntry]:
    distinct = list(dict.fromkeys(shards))
    files = tars.files if not tars.is_named else finding.list_crowded_folders(store, distinct)
    known = tars.files | files
    entries: dict[str, ShardEntry] = {}
    stats: dict[str, Stat] = {}
    unindexed: dict[str, Stat] = {}
    remote_bytes = 0

    def known_entry(url: str) -> ShardEntry | None:
        if urls.is_pipe(url):
            return None
        may_exist = url not in files or index.url_beside(url) in files
        beside = may_exist and stored_entry(store, url, stats[url], group, index.url_beside(url))
        return beside or firstuse.cached_entry(store, url, stats[url], group)

    for start in range(0, len(distinct), _LOT):
        lot = distinct[start : start + _LOT]
        stats |= finding.stat_shards(store, lot, known)
        require_all(lot, stats)
        found = map_threads(known_entry, lot, finding.request_threads(lot))
        for url, entry in zip(lot, found, strict=True):
            if entry:
                entries[url] = entry
            else:
                unindexed[url] = stats[url]
                remote_bytes += 0 if urls.local_path(url) else stats[url].size
        _check_size(name, remote_bytes)

    doubtful = {
        url: stats[url]
        for url, entry in entries.items()
        if not entry.index
        and freshness.may_have_changed(url, stats[url], index.url_beside(url), None)
    }
    for url, current in freshness.recheck(store, doubtful, group).items():
        if current.digest != entries[url].digest:
            _warn_of_index(url, "the shard has changed or been damaged since")
            entries[url] = current

    if pipes := [url for url in unindexed if urls.is_pipe(url)]:
        # A command's size is known only once it has run, so the first stands for the rest.
        entries |= firstuse.index_shards(store, {pipes[0]: stats[pipes[0]]}, on_error, group)
        _check_size(name, remote_bytes + entries[pipes[0]].size * (len(pipes) - 1))
    rest = {url: stat for url, stat in unindexed.items() if url not in entries}
    entries |= firstuse.index_shards(store, rest, on_error, group)
    compare_counts(store, {url: entries[url] for url in unindexed}, tars.counts)

    for entry in entries.values():
        if entry.loss and on_error != "skip":
            raise DataError(f"{entry.loss}.", SKIP_ADVICE)
    return [entries[url] for url in shards]


def require_all(shards: Iterable[str], stats: Mapping[str, Stat]) -> None:
    if missing := [url for url in shards if url not in stats]:
        raise NotFoundError(
            f"The shard {urls.redact(missing[0])} does not exist. Check its name, and the bucket "
            "or folder."
        )


def compare_counts(
    store: Store, entries: Mapping[str, ShardEntry], counts: Mapping[str, Count]
) -> None:
    """Warn of shards whose sidecars claim another number of samples than was found."""
    counts = counts or sidecars.read_counts(store, list(entries), foreign_only=True)
    differing = [u for u in entries if u in counts and counts[u].samples != entries[u].count]
    for url in differing[:_SHOWN_WARNINGS]:
        log.warning(
            "%s has %d samples, but %s says %d. The shard's own count is used.",
            urls.redact(url),
            entries[url].count,
            urls.redact(counts[url].source),
            counts[url].samples,
        )
    if len(differing) > _SHOWN_WARNINGS:
        log.warning("%d more shards differ from their counts.", len(differing) - _SHOWN_WARNINGS)


def stored_entry(
    store: Store, url: str, stat: Stat, group: str | None, index_at: str
) -> ShardEntry | None:
    """The shard's entry, if the index that may lie at `index_at` describes it."""
    try:
        page = freshness.read_first_page(store, index_at)
        if page is None or index.read_header(page).group != group:
            return None
        entry, header = index.describe(url, page), index.read_header(page)
    except DataError as error:
        _warn_of_index(url, str(error))
        return None
    if freshness.describes(store, url, stat, header):
        return entry
    if not header.partial and urls.basename(url).endswith(".tar"):
        _warn_of_index(url, "it is stale: the shard has changed since")
    return None


def _warn_of_index(url: str, cause: str) -> None:
    log.warning(
        "The index beside %s is not used, as %s. Rebuild it with `wdsload index`.",
        *(urls.redact(url), cause),
    )


def _check_size(name: str, remote_bytes: int) -> None:
    if remote_bytes > MAX_UNINDEXED_REMOTE_BYTES:
        raise UsageError(
            f"{name} has more than {MAX_UNINDEXED_REMOTE_BYTES / 2**30:g} GiB of remote shards "
            "without an index, too much for each machine to read before training starts. Give "
            "index_dir= a place that all ranks may write to, and they share the work. Or run "
            "`wdsload index URL` once, or open with index=False to stream them now. The first two "
            "need the shards' own URLs in place of pipe:."
        )
