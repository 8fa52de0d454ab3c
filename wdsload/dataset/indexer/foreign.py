"""Get an index for each tar that has no manifest: from beside it, from the cache, or by reading."""

import logging
from collections.abc import Container, Iterable, Mapping, Sequence

from wdsload.dataset import discover, freshness
from wdsload.dataset.indexer import firstuse
from wdsload.errors import Advice, ChangedError, DataError, NotFoundError, UsageError
from wdsload.format import index, sidecars
from wdsload.format.shard_list import ShardEntry
from wdsload.format.sidecars import Count
from wdsload.format.tar.grouping import SKIP_ADVICE
from wdsload.storage import Stat, Store, urls
from wdsload.storage.parallel import map_threads

log = logging.getLogger("wdsload")

MAX_UNINDEXED_REMOTE_BYTES = 32 * 2**30

_LOT = 256  # shards looked at before the limit is checked again
_COUNT_ADVICE = Advice(
    "Copy the shard again, correct the count, or use {} to take the samples that are there.",
    *("on_error", "skip"),
)


def find_entries(
    store: Store,
    tars: discover.Tars,
    shards: Sequence[str],
    name: str,
    on_error: str,
    group: str | None,
) -> list[ShardEntry]:
    distinct = list(dict.fromkeys(shards))
    files = tars.files if not tars.is_named else discover.list_crowded_folders(store, distinct)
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
        stats |= discover.stat_shards(store, lot, known)
        require_all(lot, stats)
        found = map_threads(known_entry, lot, discover.request_threads(lot))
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
            _report_change(url, on_error)

    if pipes := [url for url in unindexed if urls.is_pipe(url)]:
        # A command's size is known only once it has run, so the first stands for the rest.
        entries |= firstuse.index_shards(store, {pipes[0]: stats[pipes[0]]}, on_error, group)
        _check_size(name, remote_bytes + entries[pipes[0]].size * (len(pipes) - 1))
    rest = {url: stat for url, stat in unindexed.items() if url not in entries}
    entries |= firstuse.index_shards(store, rest, on_error, group)
    # Whoever stored indexes and then a manifest has compared them, and a manifest can be huge.
    are_stored = not any(entry.index for entry in entries.values())
    if tars.counts or not (are_stored and sidecars.has_manifest(store, tars.folder)):
        compare_counts(store, entries, tars.counts, on_error, files)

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
    store: Store,
    entries: Mapping[str, ShardEntry],
    counts: Mapping[str, Count],
    on_error: str = "raise",
    listed: Container[str] = (),
) -> None:
    """Refuse a shard with fewer samples than its sidecar says. With "skip", note it as a loss."""
    counts = counts or sidecars.read_counts(store, list(entries), foreign_only=True, listed=listed)
    for url, entry in entries.items():
        # Other programs count each run of files up to a first dot, and so find more in these.
        is_comparable = url in counts and not (entry.group or entry.scattered or entry.loss)
        if is_comparable and entry.count < counts[url].samples:
            loss = (
                f"{urls.redact(url)}, which has {entry.count:,} samples where "
                f"{urls.redact(counts[url].source)} says {counts[url].samples:,}"
            )
            if on_error != "skip":
                raise DataError(f"Samples are missing from {loss}.", _COUNT_ADVICE)
            entry.loss = loss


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


def _report_change(url: str, on_error: str) -> None:
    message = (
        f"{urls.redact(url)} has the size and the start that its index records, but other "
        f"contents, so it is damaged or was edited. Restore it, or delete "
        f"{urls.redact(index.url_beside(url))} to take it as it is."
    )
    if on_error != "skip":
        raise ChangedError(message)
    log.warning("%s Until then, the samples that differ count as bad ones.", message)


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
