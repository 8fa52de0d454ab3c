"""Work out what the user's URLs name: manifests of ours, or tars. No shard is read."""

import logging
import os
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsload.dataset import class_lists
from wdsload.errors import Advice, DataError, NotFoundError, OutageError, StorageError, UsageError
from wdsload.format import manifest, sidecars
from wdsload.format.checked_json import read_if_there
from wdsload.format.manifest import Manifest
from wdsload.format.sidecars import Count
from wdsload.format.tar.members import BLOCK
from wdsload.format.tar.unpacking import looks_like_shard
from wdsload.storage import Stat, Store, urls
from wdsload.storage.parallel import MAX_REQUESTS, map_threads
from wdsload.write import published

log = logging.getLogger("wdsload")

SELECTION_NAME, SELECTION_PARTS = "selection.json", "selection.parts"  # see select/saved.py

_TAR_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))", re.IGNORECASE | re.S)
_SIDECAR_NAME = re.compile(r"\..*|.*\.(wdsidx|wdstab|idx|json|parquet|unfinished)|__len__", re.S)
_SPLIT_WORD = re.compile(r"(?<![^-_./])(train|validation|valid|val|test|dev)(?![^-_./\d])")
_TIMM_NAMES = ("_info.json", "info.json")
_WORTH_LISTING = 64
_MOST_LOOKED_AT = 1000  # among more URLs, one named like a tar is not checked for being a folder


@dataclass
class Tars:
    """Shards that have no manifest of ours."""

    folder: str
    shards: list[str]
    splits: dict[str, list[str]]
    is_named: bool = False  # the user chose the shards, so by default all of them are opened
    listed: list[str] = field(default_factory=list)  # the folders and globs that found them
    files: dict[str, Stat] = field(default_factory=dict)  # whatever listing has shown
    counts: dict[str, Count] = field(default_factory=dict)

    @property
    def split_names(self) -> list[str]:
        return list(self.splits)


Source = Manifest | Tars


def find_sources(store: Store, given: urls.Urls) -> list[Source]:
    sources: list[Source] = []
    expanded = urls.expand(given)
    trusts_names = len(expanded) > _MOST_LOOKED_AT
    for url in expanded:
        if urls.is_glob(url):
            files = _glob(store, url)
            shards, listed = list(files), [url]
        elif (trusts_names and is_tar_name(url)) or (source := _dataset_at(store, url)) is None:
            files, shards, listed = {}, [url], []
        else:
            sources.append(source)
            continue
        named = sources[-1] if sources else None
        if not (isinstance(named, Tars) and named.is_named and not named.counts):
            named = Tars("" if urls.is_pipe(url) else urls.parent(shards[0]), [], {}, True)
            sources.append(named)
        named.shards += shards
        named.listed += listed
        named.files |= files
    for source in sources:
        if isinstance(source, Tars) and source.is_named:
            published.refuse_unpublished(store, [u for u in source.shards if u not in source.files])
            source.splits = splits_by_name(source.shards)
    return sources


def describe(given: urls.Urls) -> str:
    """A short name for messages."""
    if isinstance(given, str | os.PathLike):
        return urls.redact(os.fspath(given))
    first = urls.redact(os.fspath(given[0]))
    return first if len(given) == 1 else f"{first} and {len(given) - 1:,} more"


def choose_split(source: Source, split: str | None) -> str:
    names = source.split_names
    chosen = manifest.default_split(names) if split is None else split
    if chosen not in names or chosen is None:
        lacks = "no split 'train' to open by default" if split is None else f"no split {split!r}"
        raise UsageError(
            f"{urls.redact(source.folder) or 'The pipe'} has {lacks}. Its splits are "
            f"{', '.join(map(repr, names))}.",
            Advice("Choose one with {}.", "split"),
        )
    return chosen


def choose_shards(tars: Tars, split: str | None, is_pinned: bool = False) -> tuple[str, list[str]]:
    """`is_pinned`: the choice was made earlier, and the caller will check it by a fingerprint."""
    if not is_pinned:
        refuse_mixed_splits(tars)
    if split is None and tars.is_named:
        return manifest.default_split(tars.splits) or "train", tars.shards
    chosen = choose_split(tars, split)
    return chosen, tars.splits[chosen]


def common_splits(sources: Sequence[Source]) -> list[str]:
    return [name for name in sources[0].split_names if all(name in s.split_names for s in sources)]


def common_metadata(name: str, sources: Sequence[Source]) -> dict[str, Any]:
    manifests = [source for source in sources if isinstance(source, Manifest)]
    first, *others = class_lists.reconciled(manifests) or [{}]
    differing = [key for key in first if any(other.get(key) != first[key] for other in others)]
    if differing:
        log.warning(
            "The datasets in %s disagree on the metadata %s; it is left out.", name, differing
        )
    return {key: value for key, value in first.items() if key not in differing}


def splits_by_name(shards: Sequence[str], root: str | None = None) -> dict[str, list[str]]:
    """Splits, if every shard's name (or its path below `root`) tells one. Else all are `train`."""
    splits = _by_split_word(shards, root)
    return dict(sorted(splits.items())) if splits and "" not in splits else {"train": list(shards)}


def refuse_mixed_splits(tars: Tars, known: Container[str] = ()) -> None:
    """Refuse a folder as one split if tars in it, other than the `known`, are named as held out."""
    if tars.is_named or not tars.listed or tars.split_names != ["train"]:
        return
    splits = _by_split_word(tars.shards, tars.folder)
    unnamed, _ = splits.pop("", None), splits.pop("train", None)
    held_out = [url for named in splits.values() for url in named if url not in known]
    if unnamed and held_out:
        raise UsageError(
            f"{urls.redact(held_out[0])} is named for a split, but {urls.redact(unnamed[0])} is "
            "not, so the folder's splits are unknown. Choose the tars with a glob; "
            f"{urls.redact(urls.join(tars.folder, '**/*.tar'))} takes them all as one split."
        )


def _by_split_word(shards: Sequence[str], root: str | None) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for url in shards:
        name = url.removeprefix(root.rstrip("/")) if root else urls.basename(url)
        words = set() if urls.is_pipe(url) else set(_SPLIT_WORD.findall(name))
        splits.setdefault(words.pop() if len(words) == 1 else "", []).append(url)
    return splits


def list_tars(store: Store, where: str) -> Tars:
    """The tars that a glob matches or a folder holds. If it has none, those in its subfolders."""
    if urls.is_glob(where):
        files = _matches(store, where)
        return Tars(urls.parent(where), list(files), splits_by_name(list(files)), files=files)
    files = published.listing(store, lambda: store.list(where), is_whole=True)
    if not any(map(is_tar_name, files)):
        files = published.listing(store, lambda: store.list(where, recursive=True), is_whole=True)
    root = where.rstrip("/")
    visible = [url for url in files if not re.search(r"/(\.|__MACOSX/)", url.removeprefix(root))]
    shards = list(filter(is_tar_name, visible))
    for url in filter(files.__contains__, (urls.join(where, name) for name in _TIMM_NAMES)):
        described = sidecars.read_timm_splits(store, url)
        if described and {shard for split in described.values() for shard in split} == set(shards):
            splits = {name: list(split) for name, split in described.items()}
            return Tars(where, shards, splits, listed=[where], files=files)
    return Tars(where, shards, splits_by_name(shards, where), listed=[where], files=files)


def refuse_hiding_selection(store: Store, folder: str) -> None:
    document = read_if_there(store, urls.join(folder, SELECTION_NAME))
    if b'"selection_version"' in (document or b""):  # another program may use that name
        raise UsageError(
            f"{urls.redact(folder)} holds a saved selection, which shards would hide. Write them "
            "to another folder."
        )


def is_tar_name(url: str) -> bool:
    return bool(_TAR_NAME.fullmatch(urls.basename(url)))


def list_crowded_folders(store: Store, shards: Iterable[str]) -> dict[str, Stat]:
    """List the remote folders that hold so many of the shards that asking for each is slower."""
    crowds: dict[str, int] = {}
    for url in shards:
        if urls.scheme(url) not in ("file", "pipe", "http", "https"):
            crowds[urls.parent(url)] = crowds.get(urls.parent(url), 0) + 1
    files: dict[str, Stat] = {}
    for folder in (folder for folder, crowd in crowds.items() if crowd >= _WORTH_LISTING):
        try:
            files |= store.list(folder)
        except OutageError:
            raise
        except StorageError:  # reading may be allowed where listing is not
            continue
    return files


def stat_shards(store: Store, shards: Sequence[str], known: dict[str, Stat]) -> dict[str, Stat]:
    """The size and version of each shard that exists. A pipe has neither."""

    def stat(url: str) -> Stat | None:
        try:
            return Stat(0, "") if urls.is_pipe(url) else store.stat(url)
        except NotFoundError:
            return None

    unknown = [url for url in shards if url not in known]
    asked = dict(zip(unknown, map_threads(stat, unknown, request_threads(unknown)), strict=True))
    return {url: found for url in shards if (found := known.get(url) or asked[url])}


def request_threads(places: Iterable[str]) -> int:
    return 1 if all(urls.scheme(url) in ("file", "pipe") for url in places) else MAX_REQUESTS


def _glob(store: Store, pattern: str) -> dict[str, Stat]:
    if files := _matches(store, pattern):
        return files
    if not urls.is_glob(urls.parent(pattern)):
        published.refuse_unfinished(store, urls.parent(pattern))
    raise NotFoundError(f"No shard matches {urls.redact(pattern)}. Check the pattern.")


def _matches(store: Store, pattern: str) -> dict[str, Stat]:
    return published.listing(store, lambda: _shards_among(store.glob(pattern)), is_whole=False)


def _shards_among(files: dict[str, Stat]) -> dict[str, Stat]:
    return {url: stat for url, stat in files.items() if is_tar_name(url)} or {
        url: stat for url, stat in files.items() if not _SIDECAR_NAME.fullmatch(urls.basename(url))
    }


def _dataset_at(store: Store, url: str) -> Source | None:
    """The manifest or folder at `url`; None if it is a single shard."""
    path = urls.local_path(url)
    if not (path and os.path.isdir(path)):
        if urls.is_pipe(url) or is_tar_name(url):
            return None
        if urls.basename(url).lower().endswith(".json"):
            return _from_document(store, url, manifest.read_document(store, url))
        if path:
            store.stat(url)
            return None

    try:
        ours, foreign = manifest.find(store, url)
    except StorageError as error:
        if not isinstance(error, OutageError) and urls.is_http(url) and _is_shard(store, url):
            return None  # a signed URL, which opens nothing but itself
        raise
    if ours:
        return ours
    if foreign and sidecars.is_wids(foreign):
        return _from_document(store, urls.join(url, manifest.MANIFEST_NAME), foreign)
    if not path and _is_shard(store, url):
        return None
    if urls.is_http(url):
        raise NotFoundError(
            f"{urls.redact(url)} has no {manifest.MANIFEST_NAME}, and a web server cannot be "
            "listed. Check the URL, or name the shards, as in .../train-{000..099}.tar."
        )
    tars = list_tars(store, url)
    if not tars.shards and urls.join(url, SELECTION_NAME) in tars.files:
        raise NotFoundError(
            f"{urls.redact(url)} is a saved selection, but shards are needed here. Name the "
            "dataset that it chose from, or open the selection alone and with its index."
        )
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
    try:
        return looks_like_shard(bytes(store.read_range(url, 0, BLOCK).data))
    except OutageError:
        raise
    except StorageError:
        return False


def _from_document(store: Store, url: str, document: dict) -> Source:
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
