"""Store indexes and a manifest for existing tars, so that everyone can open them at once."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from wdsload.common.progress import progress_bar
from wdsload.dataset import discover, freshness
from wdsload.dataset.indexer import firstuse, foreign
from wdsload.errors import (
    ChangedError,
    DataError,
    NotFoundError,
    OutageError,
    StorageError,
    UsageError,
)
from wdsload.format import index, manifest
from wdsload.format.manifest import Manifest, Split
from wdsload.format.shard_list import ShardEntry, is_plain_name, locate
from wdsload.format.sidecars import Count
from wdsload.format.tar import scan
from wdsload.format.tar.grouping import allowing_dotted_keys, check_on_error
from wdsload.format.tar.names import check_group, stored_group
from wdsload.storage import Stat, Store
from wdsload.storage.parallel import map_threads, scanning_threads
from wdsload.storage.urls import Urls, basename, is_glob, join, parent, redact
from wdsload.write import published
from wdsload.write.folder import Folder, one_folder
from wdsload.write.journal import OpenWrite
from wdsload.write.transaction import Change, Transaction, manifest_change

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
    packed_digest: str | None = None  # what it must be, if a writer of ours made it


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
    sources = discover.find_sources(store, urls)
    for source in sources:
        manifest.refuse_unstorable(source.shards if isinstance(source, discover.Tars) else [])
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
    stats = discover.stat_shards(store, shards, discover.list_crowded_folders(store, shards))
    if on_error != "skip":
        foreign.require_all(shards, stats)

    usual_names, index_names = _index_names(folder, shards), dict[str, str]()
    packed = _packed_digests([existing, *sources])
    usual = next((entry.group for entry in old.values() if entry.group), None)

    def index_all(group: str | None) -> dict[str, tuple[ShardEntry, bool]]:
        tasks = []
        for url, stat in stats.items():
            own = stored_group(group) if group else old[url].group if url in old else usual
            own, entry = None if url in packed else own, old.get(url)
            index_names[url] = _index_name(usual_names[url], entry, own)
            index_url = join(folder, index_names[url])
            tasks.append(
                ShardTask(store, url, stat, index_url, entry, on_error, force, own, packed.get(url))
            )
        results = dict(zip(stats, _run(tasks, run_tasks), strict=True))
        splits_of(results)  # for its limit
        return results

    def splits_of(results: dict[str, tuple[ShardEntry, bool]]) -> list[Split]:
        groups = [want.shards for want in wanted.values()]
        return [
            Split.of([e for u in own if u in results and (e := results[u][0]).digest])
            for own in groups
        ]

    results = allowing_dotted_keys(discover.describe(urls), group, index_all, splits_of)
    scanned = {url: entry for url, (entry, was_read) in results.items() if was_read}
    entries = {url: entry for url, (entry, _) in results.items() if url not in packed}
    foreign.compare_counts(store, entries, _known_counts(sources), on_error)
    for url, (entry, _) in results.items():
        entry.name = _relative(folder, url)
        is_beside = entry.name != url and index_names[url] == usual_names[url]
        entry.index = None if is_beside else index_names[url]

    splits = {
        name: split
        for name, split in old_splits.items()
        if existing not in sources and not _is_replaced(folder, split, wanted)
    }
    for name, want in wanted.items():
        found = [(url, results[url][0]) for url in want.shards if url in results]
        present = [(url, entry) for url, entry in found if entry.digest]
        for url, entry in present if want.indexed else ():
            entry.etag, entry.packed = freshness.etag_of(url, stats[url]), url in packed or None
        splits[name] = split = Split.of([entry for _, entry in present])
        split.indexed, split.listed = want.indexed, [_relative(folder, w) for w in want.listed]
        split.losses += [f"{redact(url)}: it is missing" for url in want.shards if url not in stats]
        split.losses += [entry.loss for _, entry in found if entry.loss and not entry.digest]

    _report_dropped(folder, old, splits)
    losses = [loss for name in wanted for loss in splits[name].losses]
    for loss in losses:
        log.warning("Samples are left out of %s.", loss)
    superseded = [_stored_index(usual_names[url], old[url]) for url in results if url in old]
    superseded = list(set(superseded) - set(index_names.values()))
    return IndexSummary(
        redact(_publish(store, folder, old_splits, splits, sources, superseded)),
        {name: int(split.table.counts.sum()) for name, split in sorted(splits.items())},
        len(results),
        len(scanned),
        losses,
    )


def _publish(
    store: Store,
    url: str,
    before: dict[str, Split],
    indexed: dict[str, Split],
    sources: Sequence[discover.Source],
    old_indexes: list[str],
) -> str:
    """Returns the manifest's URL. What other writers have published since `before` stays."""
    transaction = Transaction(url, store.options, OpenWrite("index"))
    folder, changes = transaction.folder, []
    copied = [s for s in sources if isinstance(s, Manifest) and s.folder != url]
    files = {n: published.read_file(store, s.folder, n) for s in copied for n in s.stored_files()}

    def change() -> Change:
        current = _manifest_in(folder.store, url)
        splits = _merged(folder, before, indexed, current.splits() if current else {})
        metadata = dict(current.metadata) if current else {}
        for source in copied:
            metadata |= source.metadata
        plain = manifest_change(folder, current, splits, metadata)
        changes.append(plain)
        return plain._replace(
            files={**files, **plain.files}, replaced=[*plain.replaced, *old_indexes]
        )

    with closing(transaction):
        transaction.commit(change)
    return folder.url_of(changes[0].document)


def _merged(
    folder: Folder, before: dict[str, Split], ours: dict[str, Split], theirs: dict[str, Split]
) -> dict[str, Split]:
    splits = {}
    for name in sorted({*before, *ours, *theirs}):
        base, own, other = before.get(name), ours.get(name), theirs.get(name)
        if base not in (own, other) and own != other:
            raise ChangedError(
                f"Another writer has changed the split {name!r} of {folder} while it was being "
                "indexed. Run the command again; the indexes that it made are kept."
            )
        if split := own if other == base else other:
            splits[name] = split
    return splits


def _packed_digests(sources: Sequence[discover.Source | None]) -> dict[str, str]:
    return {
        locate(source.folder, entry.name): entry.digest
        for source in sources
        if isinstance(source, Manifest)
        for split in source.splits().values()
        for entry in split.table.entries()
        if entry.packed or not split.indexed
    }


def _report_dropped(folder: str, old: dict[str, ShardEntry], splits: dict[str, Split]) -> None:
    kept = {locate(folder, e.name) for split in splits.values() for e in split.table.entries()}
    for url, entry in old.items():
        if url not in kept:
            log.warning(
                "%s is gone or left out, so its %d samples are taken out of the manifest.",
                *(redact(url), entry.count),
            )


def _own_folder(sources: Sequence[discover.Source]) -> str:
    first, *others = sources
    if others or (
        isinstance(first, discover.Tars)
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


def _plan(store: Store, sources: Sequence[discover.Source]) -> dict[str, _Wanted]:
    wanted: dict[str, _Wanted] = {}

    def add(name: str, shards: Sequence[str], listed: Sequence[str], indexed: bool = True) -> None:
        split = wanted.setdefault(name, _Wanted(indexed=indexed))
        split.shards += shards
        split.listed += [where for where in listed if where not in split.listed]

    for source in sources:
        if isinstance(source, discover.Tars):
            discover.refuse_mixed_splits(source)
            listed = _listings_of(source)
            for name, shards in source.splits.items():
                add(name, shards, listed)
            continue
        fixed: set[str] = set()
        listings: dict[str, None] = {}
        known: dict[str, list[str]] = {}
        for name, split in source.splits().items():
            shards = [locate(source.folder, entry.name) for entry in split.table.entries()]
            if split.listed:
                listings |= {freshness.listed_url(source.folder, w): None for w in split.listed}
                known[name] = shards
            else:
                add(
                    name, _those_left(store, shards) if split.indexed else shards, [], split.indexed
                )
                fixed.update(shards)
        for where in listings:
            tars = discover.list_tars(store, where)
            discover.refuse_mixed_splits(tars, fixed.union(*known.values()))
            for name, shards in tars.splits.items():
                if new := [url for url in shards if url not in fixed]:
                    add(name, new, [where])
                    fixed.update(new)
        for name, shards in known.items():  # appended ones need not match what was listed
            if unlisted := _those_left(store, [url for url in shards if url not in fixed]):
                add(name, unlisted, [])
        if not any(split.shards or not split.indexed for split in wanted.values()):
            raise NotFoundError(f"The tars that {redact(source.url)} describes are all gone.")
    return wanted


def _those_left(store: Store, shards: list[str]) -> list[str]:
    stats = discover.stat_shards(store, shards, discover.list_crowded_folders(store, shards))
    return [url for url in shards if url in stats]


def _listings_of(tars: discover.Tars) -> list[str]:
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


def _stored_index(usual: str, old: ShardEntry) -> str:
    other = _second_name(usual)
    return other if old.index == other else usual


def _index_name(usual: str, old: ShardEntry | None, group: str | None) -> str:
    """An index of another grouping goes beside the old one, which is in use until the swap."""
    if old is None:
        return usual
    stored = _stored_index(usual, old)
    return stored if old.group == group else usual if stored != usual else _second_name(usual)


def _second_name(index_name: str) -> str:
    return f"{index_name.removesuffix(index.INDEX_SUFFIX)}.2{index.INDEX_SUFFIX}"


def _known_counts(sources: Sequence[discover.Source]) -> dict[str, Count]:
    tars = [source for source in sources if isinstance(source, discover.Tars)]
    return {url: count for source in tars for url, count in source.counts.items()}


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
        and task.packed_digest in (None, previous.digest)
        and not freshness.may_have_changed(url, stat, task.index_url, old.etag if old else None)
        and freshness.describes(store, url, stat, index.read_header(stored))
    ):
        return previous, False

    is_doubted = task.force or previous
    cached = None if is_doubted else firstuse.cached_entry(store, url, stat, task.group)
    if found := cached and _from_cache(store, cached, task.on_error):
        entry, data = found
    else:
        entry, data = scan.scan(store, url, on_error=task.on_error, group=task.group, cancel=cancel)
        firstuse.check_unchanged(store, url, stat, entry)
    if task.packed_digest not in (None, entry.digest):
        return _as_packed(task, previous), True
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


def _as_packed(task: ShardTask, previous: ShardEntry | None) -> ShardEntry:
    """A packed shard has changed. Only its old index can tell the good samples from the bad."""
    name = redact(task.url)
    if task.on_error != "skip":
        raise DataError(
            f"{name} is not what was packed, and a new index would hide the damage. Copy or pack "
            "it again, or pass --on-error skip. If it was changed on purpose, index the tars by a "
            "glob into another folder, with --out."
        )
    if previous and previous.digest == task.packed_digest:
        return replace(previous, loss=f"{name} where they are not what was packed")
    return ShardEntry(task.url, 0, 0, 0, "", loss=f"{name}: it is not what was packed")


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
