"""`wdsload index`: store indexes and a manifest for existing tars, for everyone to open at once."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import xxhash

from wdsload.dataset import class_lists, counts, discover, listing
from wdsload.dataset.discover import Origin
from wdsload.dataset.indexer.in_folder import InFolder, etag_of
from wdsload.dataset.indexer.make import Indexed, RunTasks, make_indexes
from wdsload.dataset.listing import Tars
from wdsload.dataset.relisting import Wanted, shards_now
from wdsload.errors import (
    ChangedError,
    DataError,
    OutageError,
    StorageError,
    UsageError,
)
from wdsload.format import index, manifest
from wdsload.format.manifest import Manifest, Split
from wdsload.format.shard_list import ShardEntry, is_plain_name, locate
from wdsload.format.tar.grouping import allowing_dotted_keys, check_on_error
from wdsload.format.tar.names import check_group, stored_group
from wdsload.storage import Store
from wdsload.storage.urls import Urls, basename, is_glob, join, parent, redact
from wdsload.write import published
from wdsload.write.folder import Folder, one_folder
from wdsload.write.journal import OpenWrite
from wdsload.write.transaction import Change, Transaction, manifest_change

log = logging.getLogger("wdsload")


@dataclass(frozen=True)
class IndexSummary:
    manifest: str  # its URL
    splits: dict[str, int]  # the number of samples in each
    shards: int
    scanned: int  # the shards that had to be read; the others' indexes were current
    losses: list[str]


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
    found = discover.find_shards(store, urls)
    origins = found.origins
    manifest.refuse_unstorable(url for tars in found.tars for url in tars.shards)
    folder = _own_folder(origins) if out is None else one_folder(out)
    existing = next((each for each in found.manifests if each.folder == folder), None)
    existing = existing or _manifest_in(store, folder)
    old_splits = existing.splits() if existing else {}
    old = {locate(folder, e.name): e for s in old_splits.values() for e in s.table.entries()}

    wanted = shards_now(store, origins)
    if existing and existing not in origins:
        wanted = _spare_packed_splits(store, existing, old_splits, wanted)
    shards = list(dict.fromkeys(url for split in wanted.values() for url in split.shards))
    manifest.refuse_unstorable(shards)
    stats = listing.stat_shards(store, shards)
    if on_error != "skip":
        listing.require_all(shards, stats)

    try:
        Folder(store, folder).require_replacing()
    except OutageError:
        raise
    except StorageError as error:
        raise StorageError(f"{error} To store the index in another place, use --out.") from error

    usual_names, index_names = _index_names(folder, shards), dict[str, str]()
    packed = _packed_digests([*filter(None, [existing]), *found.manifests])
    usual = next((entry.group for entry in old.values() if entry.group), None)

    def index_all(group: str | None) -> dict[str, Indexed]:
        places = []
        for url, stat in stats.items():
            own = stored_group(group) if group else old[url].group if url in old else usual
            own, entry = None if url in packed else own, old.get(url)
            index_names[url] = _index_name(usual_names[url], entry, own)
            index_url = join(folder, index_names[url])
            places.append(
                InFolder(store, url, stat, own, on_error, index_url, entry, force, packed.get(url))
            )
        results = make_indexes(places, run_tasks)
        splits_of(results)  # for its limit
        return results

    def splits_of(results: dict[str, Indexed]) -> list[Split]:
        return [
            Split.of([e for url in want.shards if url in results and (e := results[url][0]).digest])
            for want in wanted.values()
        ]

    results = allowing_dotted_keys(found.name, group, index_all, splits_of)
    entries = {url: entry for url, (entry, _) in results.items() if url not in packed}
    stated = {url: count for tars in found.tars for url, count in tars.counts.items()}
    counts.compare(store, entries, stated, on_error)
    for url, (entry, _) in results.items():
        entry.name = _relative(folder, url)
        is_beside = entry.name != url and index_names[url] == usual_names[url]
        entry.index = None if is_beside else index_names[url]

    splits = {
        name: split
        for name, split in old_splits.items()
        if existing not in origins and not _is_replaced(folder, split, wanted)
    }
    for name, want in wanted.items():
        own = [(url, results[url].entry) for url in want.shards if url in results]
        present = [(url, entry) for url, entry in own if entry.digest]
        for url, entry in present if want.indexed else ():
            entry.etag, entry.packed = etag_of(url, stats[url]), url in packed or None
        splits[name] = split = Split.of([entry for _, entry in present])
        split.indexed, split.listed = want.indexed, [_relative(folder, w) for w in want.listed]
        if before := old_splits.get(name):
            split.jobs, split.classes = before.jobs, before.classes
        split.losses += [f"{redact(url)}: it is missing" for url in want.shards if url not in stats]
        split.losses += [entry.loss for _, entry in own if entry.loss and not entry.digest]

    _report_dropped(folder, old, splits)
    losses = [loss for name in wanted for loss in splits[name].losses]
    for loss in losses:
        log.warning("Samples are left out of %s.", loss)
    superseded = [_stored_index(usual_names[url], old[url]) for url in results if url in old]
    superseded = list(set(superseded) - set(index_names.values()))
    copied = [each for each in found.manifests if each.folder != folder]
    keeps_samples = existing in origins or bool(splits.keys() - wanted.keys())
    own_manifest = _publish(store, folder, old_splits, splits, copied, keeps_samples, superseded)
    return IndexSummary(
        redact(own_manifest),
        {name: int(split.table.counts.sum()) for name, split in sorted(splits.items())},
        len(results),
        sum(made.was_read for made in results.values()),
        losses,
    )


def _publish(
    store: Store,
    url: str,
    before: dict[str, Split],
    indexed: dict[str, Split],
    copied: Sequence[Manifest],
    keeps_samples: bool,
    old_indexes: list[str],
) -> str:
    """Returns the manifest's URL. What other writers have published since `before` stays.

    The `copied` manifests bring their metadata and files, as they would to one `open` of them all.
    `keeps_samples`: the folder's own classes still describe some.
    """
    transaction = Transaction(url, store.options, OpenWrite("index"))
    folder, changes = transaction.folder, []
    homes = {name: each.folder for each in reversed(copied) for name in each.stored_files()}
    files = {name: published.read_file(store, home, name) for name, home in homes.items()}
    brought = class_lists.common_metadata(str(folder), copied)

    def change() -> Change:
        current = _manifest_in(folder.store, url)
        splits = _merged(folder, before, indexed, current.splits() if current else {})
        metadata = (current.metadata if current else {}) | brought
        described = [current, *copied] if current and keeps_samples else copied
        metadata = class_lists.reconciled(metadata, described)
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


def _packed_digests(manifests: Sequence[Manifest]) -> dict[str, str]:
    return {
        locate(each.folder, entry.name): entry.digest
        for each in manifests
        for split in each.splits().values()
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


def _own_folder(origins: Sequence[Origin]) -> str:
    first, *others = origins
    if others or (
        isinstance(first, Tars) and any(_relative(first.folder, url) == url for url in first.shards)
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


def _spare_packed_splits(
    store: Store, existing: Manifest, old_splits: dict[str, Split], wanted: dict[str, Wanted]
) -> dict[str, Wanted]:
    """Naming some shards of a packed dataset mends it. Nothing else may replace its splits."""
    packed = {name: split for name, split in old_splits.items() if not split.indexed}
    own = {locate(existing.folder, e.name) for s in packed.values() for e in s.table.entries()}
    named = {url for split in wanted.values() for url in split.shards}
    if named <= own:
        return shards_now(store, [existing])
    if named & own or packed.keys() & wanted.keys():
        raise UsageError(
            f"{redact(existing.folder)} holds a packed dataset that these shards would replace. "
            "Name another folder with --out."
        )
    return wanted


def _is_replaced(folder: str, old: Split, wanted: dict[str, Wanted]) -> bool:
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
                name = xxhash.xxh64_hexdigest(index.encode_name(url))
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
