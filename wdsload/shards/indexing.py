"""Store indexes and a manifest for existing tars, so that everyone can open them at once."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from wdsload.common.progress import progress_bar
from wdsload.errors import DataError, NotFoundError, OutageError, StorageError, UsageError
from wdsload.shards import finding, firstuse, foreign, freshness, index, manifest, tar
from wdsload.shards.entries import ShardEntry, is_plain_name, locate
from wdsload.shards.grouping import allowing_dotted_keys, check_on_error
from wdsload.shards.manifest import Manifest, Split
from wdsload.shards.names import check_group, stored_group
from wdsload.shards.parallel import map_threads, scanning_threads
from wdsload.shards.sidecars import Count
from wdsload.shards.writer import one_folder
from wdsload.storage import Stat, Store
from wdsload.storage.urls import Urls, basename, is_glob, join, parent, redact

log = logging.getLogger("wdsload")

RunTasks = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@dataclass(frozen=True)
class IndexSummary:
    manifest: str  # its URL
    splits: dict[str, int]  # the number of samples in each
    shards: int
    scanned: int  # the shards that had to be read; the others' indexes were current
    losses: list[str]


@dataclass
class _Wanted:
    """One split of the manifest to be."""

    shards: list[str] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)
    indexed: bool = True


class ShardTask(NamedTuple):
    store: Store
    url: str
    stat: Stat
    index_url: str
    old: ShardEntry | None
    on_error: str
    force: bool
    group: str | None


def index_dataset(
    urls: Urls,
    *,
    out: str | os.PathLike[str] | None = None,
    store: Store,
    run_tasks: RunTasks | None = None,
    on_error: str = "raise",
    force: bool = False,
    group: str | None = None,
) -> IndexSummary:
    """Index the tars at `urls`, or bring an existing manifest and its indexes up to date.

    Args:
        out: The folder for the indexes and the manifest. By default they go beside the shards.
        run_tasks: `run_tasks(function, tasks)` yields the results in order. The default is threads.
        on_error: With "skip", a damaged tar keeps its good samples and the loss is recorded.
        force: Read every shard again, even where its index looks current.
        group: Where keys end. By default, where they did when the shards were last indexed.
    """
    check_on_error(on_error)
    check_group(group)
    sources = finding.find_sources(store, urls)
    for source in sources:
        manifest.refuse_unstorable(source.shards if isinstance(source, finding.Tars) else [])
    folder = _own_folder(sources) if out is None else one_folder(out)
    existing = next((s for s in sources if isinstance(s, Manifest) and s.folder == folder), None)
    existing = existing or _manifest_in(store, folder)
    old_splits = existing.splits() if existing else {}
    old = {locate(folder, e.name): e for s in old_splits.values() for e in s.table.entries()}

    wanted = _plan(store, sources)
    if existing and existing not in sources:
        wanted = _spare_packed_splits(store, existing, old_splits, wanted)
    shards = list(dict.fromkeys(url for split in wanted.values() for url in split.shards))
    manifest.refuse_unstorable(shards)
    stats = finding.stat_shards(store, shards, finding.list_crowded_folders(store, shards))
    if on_error != "skip":
        foreign.require_all(shards, stats)

    index_names = _index_names(folder, shards)
    packed = {url for split in wanted.values() if not split.indexed for url in split.shards}
    usual = next((entry.group for entry in old.values() if entry.group), None)

    def index_all(group: str | None) -> dict[str, tuple[ShardEntry, bool]]:
        tasks = []
        for url, stat in stats.items():
            own = stored_group(group) if group else old[url].group if url in old else usual
            index_url, own = join(folder, index_names[url]), None if url in packed else own
            tasks.append(ShardTask(store, url, stat, index_url, old.get(url), on_error, force, own))
        results = dict(zip(stats, _run(tasks, run_tasks), strict=True))
        splits_of(results)  # for its limit
        return results

    def splits_of(results: dict[str, tuple[ShardEntry, bool]]) -> list[Split]:
        groups = [want.shards for want in wanted.values()]
        return [Split.of([results[u][0] for u in own if u in results]) for own in groups]

    results = allowing_dotted_keys(finding.describe(urls), group, index_all, splits_of)
    scanned = {url: entry for url, (entry, was_read) in results.items() if was_read}
    entries = {url: entry for url, (entry, _) in results.items() if url not in packed}
    foreign.compare_counts(store, entries, _known_counts(sources), on_error)
    for url, (entry, _) in results.items():
        entry.name = _relative(folder, url)
        entry.index = None if entry.name != url else index_names[url]

    splits = {
        name: split
        for name, split in old_splits.items()
        if existing not in sources and not _is_replaced(folder, split, wanted)
    }
    for name, want in wanted.items():
        present = [(url, results[url][0]) for url in want.shards if url in results]
        for url, entry in present:
            if want.indexed:
                entry.etag = freshness.etag_of(url, stats[url])
            elif url in old and old[url].digest != entry.digest:
                log.warning("%s is not what was packed. It is indexed as it is now.", redact(url))
        splits[name] = split = Split.of([entry for _, entry in present])
        split.indexed, split.listed = want.indexed, [_relative(folder, w) for w in want.listed]
        split.losses += [f"{redact(url)}: it is missing" for url in want.shards if url not in stats]

    metadata = _gather_metadata(store, folder, [existing, *sources])
    losses = [loss for name in wanted for loss in splits[name].losses]
    for loss in losses:
        log.warning("Samples are left out of %s.", loss)
    return IndexSummary(
        redact(manifest.write_manifest(store, folder, splits, metadata)),
        {name: int(split.table.counts.sum()) for name, split in sorted(splits.items())},
        len(results),
        len(scanned),
        losses,
    )


def _own_folder(sources: Sequence[finding.Source]) -> str:
    first, *others = sources
    if others or (
        isinstance(first, finding.Tars)
        and any(_relative(first.folder, url) == url for url in first.shards)
    ):
        raise UsageError("The shards lie in several folders. Name one for the index with --out.")
    return first.folder


def _manifest_in(store: Store, folder: str) -> Manifest | None:
    try:
        return manifest.find(store, folder)[0]
    except DataError:
        if manifest.is_foreign_file(store, join(folder, manifest.MANIFEST_NAME)):
            return None
        raise


def shards_now(store: Store, source: Manifest, split: str) -> list[str]:
    """The shards that a split would have if it were indexed again."""
    return _plan(store, [source]).get(split, _Wanted()).shards


def _plan(store: Store, sources: Sequence[finding.Source]) -> dict[str, _Wanted]:
    wanted: dict[str, _Wanted] = {}

    def add(name: str, shards: Sequence[str], listed: Sequence[str], indexed: bool = True) -> None:
        split = wanted.setdefault(name, _Wanted(indexed=indexed))
        split.shards += shards
        split.listed += [where for where in listed if where not in split.listed]

    for source in sources:
        if isinstance(source, finding.Tars):
            listed = _listings_of(source)
            for name, shards in source.splits.items():
                add(name, shards, listed)
            continue
        fixed: set[str] = set()
        listings: dict[str, None] = {}
        for name, split in source.splits().items():
            if split.listed:
                listings |= {freshness.listed_url(source.folder, w): None for w in split.listed}
            else:
                shards = [locate(source.folder, entry.name) for entry in split.table.entries()]
                if split.indexed:
                    shards = _those_left(store, shards)
                add(name, shards, [], split.indexed)
                fixed.update(shards)
        for where in listings:
            for name, shards in finding.list_tars(store, where).splits.items():
                if new := [url for url in shards if url not in fixed]:
                    add(name, new, [where])
                    fixed.update(new)
        if not any(split.shards or not split.indexed for split in wanted.values()):
            raise NotFoundError(f"The tars that {redact(source.url)} describes are all gone.")
    return wanted


def _those_left(store: Store, shards: list[str]) -> list[str]:
    stats = finding.stat_shards(store, shards, finding.list_crowded_folders(store, shards))
    for url in shards:
        if url not in stats:
            log.warning("%s is gone, so it is taken out of the manifest.", redact(url))
    return [url for url in shards if url in stats]


def _listings_of(tars: finding.Tars) -> list[str]:
    """The folders or globs that gave exactly these shards, and so can show new ones later."""
    return tars.listed if not tars.is_named or tars.files.keys() == set(tars.shards) else []


def _spare_packed_splits(
    store: Store, existing: Manifest, old_splits: dict[str, Split], wanted: dict[str, _Wanted]
) -> dict[str, _Wanted]:
    """Naming some shards of a packed dataset mends it. Nothing else may replace its splits."""
    packed = {name: split for name, split in old_splits.items() if not split.indexed}
    own = {locate(existing.folder, e.name) for s in packed.values() for e in s.table.entries()}
    named = {url for split in wanted.values() for url in split.shards}
    if named <= own:
        return _plan(store, [existing])
    if named & own or packed.keys() & wanted.keys():
        raise UsageError(
            f"{redact(existing.folder)} holds a packed dataset that these shards would replace. "
            "Name another folder with --out."
        )
    return wanted


def _is_replaced(folder: str, old: Split, wanted: dict[str, _Wanted]) -> bool:
    shards = {url for split in wanted.values() for url in split.shards}
    listed = {_relative(folder, where) for split in wanted.values() for where in split.listed}
    return not listed.isdisjoint(old.listed) or any(
        locate(folder, entry.name) in shards for entry in old.table.entries()
    )


def _relative(folder: str, url: str) -> str:
    """`url` as a path below `folder`, if it is one that stays there. Otherwise `url` itself."""
    if url.rstrip("/") == folder.rstrip("/"):
        return "."
    name = basename(url) if parent(url) == folder else url.removeprefix(folder.rstrip("/") + "/")
    is_inside = ".." not in name.split("/") and "::" not in name and not name.startswith("pipe:")
    return name if is_inside and (is_glob(url) or join(folder, name) == url) else url


def _index_names(folder: str, shards: Sequence[str]) -> dict[str, str]:
    """Where in `folder` each index goes. No name from a manifest can lead outside it."""
    uses = Counter(map(basename, shards))
    names = {}
    for url in shards:
        name = _relative(folder, url)
        if name == url:
            name = basename(url)
            if uses[name] > 1 or not is_plain_name(name):
                name = xxhash.xxh64_hexdigest(index.encode_text(url))
        names[url] = name + index.INDEX_SUFFIX
    return names


def _known_counts(sources: Sequence[finding.Source]) -> dict[str, Count]:
    tars = [source for source in sources if isinstance(source, finding.Tars)]
    return {url: count for source in tars for url, count in source.counts.items()}


def _gather_metadata(
    store: Store, folder: str, sources: Sequence[finding.Source | None]
) -> dict[str, Any]:
    """The manifests' metadata. Files that it lists, such as a tokenizer, are brought along."""
    metadata: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, Manifest):
            metadata |= source.metadata
            files = source.metadata.get("files") if source.folder != folder else None
            for name in files if isinstance(files, list) else []:
                if isinstance(name, str) and is_plain_name(name):
                    store.write(join(folder, name), store.read(join(source.folder, name)))
    return metadata


def _run(tasks: list[ShardTask], run_tasks: RunTasks | None) -> list[tuple[ShardEntry, bool]]:
    with progress_bar("Indexing", sum(task.stat.size for task in tasks), "B") as bar:

        def counted(task: ShardTask, result: tuple[ShardEntry, bool]) -> tuple[ShardEntry, bool]:
            bar.update(task.stat.size)
            return result

        if run_tasks:
            results = run_tasks(index_shard, tasks)
            return [counted(*pair) for pair in zip(tasks, results, strict=True)]
        threads = scanning_threads(task.url for task in tasks)
        stop = threading.Event()
        return map_threads(lambda t: counted(t, index_shard(t, stop)), tasks, threads, stop)


def index_shard(task: ShardTask, cancel: threading.Event | None = None) -> tuple[ShardEntry, bool]:
    """Store one shard's index. Returns its entry, and whether the shard had to be read."""
    store, url, stat, old = task.store, task.url, task.stat, task.old
    try:
        stored = store.read(task.index_url, limit=2 * index.MAX_INDEX_BYTES)
        index.read_index(stored)
        previous = index.describe(url, stored)
    except (DataError, NotFoundError):
        stored, previous = b"", None
    if (
        previous
        and not task.force
        and previous.group == task.group
        and (old is None or old.digest == previous.digest)
        and not freshness.may_have_changed(url, stat, task.index_url, old.etag if old else None)
        and freshness.describes(store, url, stat, index.read_header(stored))
    ):
        return previous, False

    is_doubted = task.force or previous
    cached = None if is_doubted else firstuse.cached_entry(store, url, stat, task.group)
    if found := cached and _from_cache(store, cached, task.on_error):
        entry, data = found
    else:
        entry, data = tar.scan(store, url, on_error=task.on_error, group=task.group, cancel=cancel)
        firstuse.check_unchanged(store, url, stat, entry)
    if previous and not task.force and _same_shard(stored, data):
        # The packer counts a video's frames by decoding, which is better than what headers say.
        data, entry.index_size = stored, len(stored)
    try:
        store.write(task.index_url, data)
    except OutageError:
        raise
    except StorageError as error:
        raise StorageError(f"{error} To store the index in another place, use --out.") from error
    return entry, not found


def _from_cache(store: Store, entry: ShardEntry, on_error: str) -> tuple[ShardEntry, bytes] | None:
    """The index that an earlier `open` made, if it is sound."""
    try:
        index.read_index(data := store.read(entry.index or ""))
    except (DataError, NotFoundError):
        return None
    return None if entry.loss and on_error != "skip" else (entry, data)


def _same_shard(first: bytes, second: bytes) -> bool:
    one, other = index.read_header(first), index.read_header(second)
    return one._replace(page_size=0) == other._replace(page_size=0)
