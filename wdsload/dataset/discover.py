"""Find what URLs name: manifests of ours, tars, or a saved selection. No shard is read."""

import os
import shlex
from dataclasses import dataclass
from typing import Any, NamedTuple

from wdsload.dataset import class_lists, listing
from wdsload.dataset.listing import Tars, splits_by_name
from wdsload.errors import Advice, DataError, NotFoundError, OutageError, StorageError, UsageError
from wdsload.format import manifest, sidecars
from wdsload.format.file_names import SELECTION_NAME, SELECTION_PARTS, is_tar_name
from wdsload.format.manifest import Manifest
from wdsload.format.tar.members import BLOCK
from wdsload.format.tar.unpacking import looks_like_shard
from wdsload.storage import Stat, Store, urls
from wdsload.storage.refusals import unless_refused
from wdsload.write import published

_MOST_LOOKED_AT = 1000  # among more URLs, one named like a tar is not checked for being a folder


Origin = Manifest | Tars  # where some of a dataset's shards are from


@dataclass
class Found:
    """The shards that URLs name."""

    name: str  # for messages
    origins: list[Origin]

    @property
    def manifests(self) -> list[Manifest]:
        return [origin for origin in self.origins if isinstance(origin, Manifest)]

    @property
    def tars(self) -> list[Tars]:
        return [origin for origin in self.origins if isinstance(origin, Tars)]

    @property
    def split_names(self) -> list[str]:
        """The splits that every origin has."""
        first, *others = self.origins
        return [name for name in first.split_names if all(name in o.split_names for o in others)]

    def metadata(self, split: str) -> dict[str, Any]:
        return class_lists.common_metadata(self.name, [m.for_split(split) for m in self.manifests])


class SelectionFile(NamedTuple):
    """The document of a saved selection, not yet parsed."""

    url: str
    data: bytes

    def refusal(self) -> NotFoundError:
        return NotFoundError(
            f"{urls.redact(urls.parent(self.url))} is a saved selection, but shards are needed "
            "here. Name the dataset that it chose from, or open the selection alone and with its "
            "index."
        )


def find(store: Store, given: urls.Urls) -> Found | SelectionFile:
    origins: list[Origin] = []
    expanded = urls.expand(given)
    trusts_names = len(expanded) > _MOST_LOOKED_AT
    for url in expanded:
        if url.lower().endswith(".parquet") and not urls.is_pipe(url):
            _refuse_table(url)
        if urls.is_glob(url):
            files = _glob(store, url)
            shards, listed = list(files), [url]
        elif (trusts_names and is_tar_name(url)) or (found := _what_is(store, url)) is None:
            files, shards, listed = {}, [url], []
        elif isinstance(found, SelectionFile):
            if len(expanded) > 1:
                raise found.refusal()
            return found
        else:
            origins.append(found)
            continue
        named = origins[-1] if origins else None
        if not (isinstance(named, Tars) and named.is_named and not named.counts):
            named = Tars("" if urls.is_pipe(url) else urls.parent(shards[0]), [], {}, True)
            origins.append(named)
        named.shards += shards
        named.listed += listed
        named.files |= files
    for tars in origins:
        if isinstance(tars, Tars) and tars.is_named:
            published.refuse_unpublished(store, [u for u in tars.shards if u not in tars.files])
            tars.splits = splits_by_name(tars.shards)
    return Found(describe(given), origins)


def find_shards(store: Store, given: urls.Urls) -> Found:
    """For callers that have no use for a saved selection."""
    if isinstance(found := find(store, given), SelectionFile):
        raise found.refusal()
    return found


def find_selection(store: Store, folder: str) -> SelectionFile | None:
    with unless_refused():
        return _selection_file(store, urls.join(folder, SELECTION_NAME))
    return None


def describe(given: urls.Urls) -> str:
    """A short name for messages."""
    if isinstance(given, str | os.PathLike):
        return urls.redact(os.fspath(given))
    first = urls.redact(os.fspath(given[0]))
    return first if len(given) == 1 else f"{first} and {len(given) - 1:,} more"


def choose_split(origin: Origin, split: str | None) -> str:
    names = origin.split_names
    chosen = manifest.default_split(names) if split is None else split
    if chosen not in names or chosen is None:
        lacks = "no split 'train' to open by default" if split is None else f"no split {split!r}"
        raise UsageError(
            f"{urls.redact(origin.folder) or 'The pipe'} has {lacks}. Its splits are "
            f"{', '.join(map(repr, names))}.",
            Advice("Choose one with {}.", "split"),
        )
    return chosen


def split_name(origin: Origin, split: str | None) -> str:
    """As `choose_split`, but shards that the user named need no choice: all are taken."""
    if split is None and isinstance(origin, Tars) and origin.is_named:
        return manifest.default_split(origin.splits) or "train"
    return choose_split(origin, split)


def choose_shards(tars: Tars, split: str | None, is_pinned: bool = False) -> list[str]:
    """`is_pinned`: the choice was made earlier, and the caller will check it by a fingerprint."""
    if not is_pinned:
        tars.refuse_mixed_splits()
    return (
        tars.shards if split is None and tars.is_named else tars.splits[choose_split(tars, split)]
    )


def _refuse_table(url: str) -> None:
    if not os.path.isdir(urls.local_path(url) or ""):
        source = urls.redact(urls.parent(url) if urls.is_glob(url) else url)
        raise UsageError(
            f"{urls.redact(url)} names Parquet tables, but shards are needed here. Make them with: "
            + shlex.join(["wdsload", "pack", "table", source, "OUT"])
        )


def _glob(store: Store, pattern: str) -> dict[str, Stat]:
    if files := listing.matches(store, pattern):
        return files
    if not urls.is_glob(urls.parent(pattern)):
        published.refuse_unfinished(store, urls.parent(pattern))
    raise NotFoundError(f"No shard matches {urls.redact(pattern)}. Check the pattern.")


def _what_is(store: Store, url: str) -> Origin | SelectionFile | None:
    """None for a single shard."""
    path = urls.local_path(url)
    if not (path and os.path.isdir(path)):
        if urls.is_pipe(url) or is_tar_name(url):
            return None
        if urls.basename(url) == SELECTION_NAME:
            return _selection_file(store, url)
        if urls.basename(url).lower().endswith(".json"):
            return _from_document(store, url, manifest.read_document(store, url))
        if path:
            store.stat(url)
            return None

    ours, foreign, refusal = manifest.look_in(store, url)
    if ours:
        return ours
    if foreign and sidecars.is_wids(foreign):
        return _from_document(store, urls.join(url, manifest.MANIFEST_NAME), foreign)
    # A signed URL opens nothing but itself, so on the web a refusal may still be a shard's.
    if not path and (urls.is_http(url) or not refusal) and _is_shard(store, url):
        return None
    if not (refusal or urls.is_http(url)):
        return _in_folder(store, url)
    if selection := find_selection(store, url):
        return selection
    raise refusal or NotFoundError(
        f"{urls.redact(url)} has no {manifest.MANIFEST_NAME}, and a web server cannot be "
        "listed. Check the URL, or name the shards, as in .../train-{000..099}.tar."
    )


def _in_folder(store: Store, url: str) -> Tars | SelectionFile:
    try:
        tars = listing.list_tars(store, url)
    except StorageError as error:  # reading may be allowed where listing is not
        if isinstance(error, OutageError) or not (selection := find_selection(store, url)):
            raise
        return selection
    if not tars.shards and (document := urls.join(url, SELECTION_NAME)) in tars.files:
        return _selection_file(store, document)
    marked = {urls.parent(f) for f in tars.files if urls.basename(f) == manifest.UNFINISHED_NAME}
    for folder in sorted(marked.difference(map(urls.parent, tars.shards))):
        published.refuse_unfinished(store, folder)
    if not tars.shards and urls.join(url, SELECTION_PARTS) in map(urls.parent, tars.files):
        raise NotFoundError(
            f"{urls.redact(url)} is an unfinished selection. Run the same `wdsload select` again."
        )
    if not tars.shards:
        raise NotFoundError(
            f"{urls.redact(url)} holds no tar shards and no manifest. Check the path, or make "
            "shards with `wdsload pack`."
        )
    return tars


def _is_shard(store: Store, url: str) -> bool:
    if url.endswith("/") or (not urls.is_http(url) and urls.parent(url).endswith("://")):
        return False
    with unless_refused():
        return looks_like_shard(bytes(store.read_range(url, 0, BLOCK).data))
    return False


def _selection_file(store: Store, url: str) -> SelectionFile:
    return SelectionFile(url, store.read(url, limit=manifest.MAX_MANIFEST_BYTES))


def _from_document(store: Store, url: str, document: dict) -> Origin:
    if manifest.is_ours(document):
        return Manifest(store, url, document)
    counted = sidecars.wids_shards(store, url, document)
    if not counted:
        raise DataError(
            f"{urls.redact(url)} is not a manifest: it has no 'shardlist' that names shards. "
            "Open the folder or the shards instead."
        )
    shards = [shard for shard, _ in counted]
    return Tars(urls.parent(url), shards, splits_by_name(shards), True, counts=dict(counted))
