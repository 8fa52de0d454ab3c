"""List tars that have no manifest: which there are, their splits, their sizes and versions."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from wdsload.errors import NotFoundError, UsageError
from wdsload.format import sidecars, split_names
from wdsload.format.file_names import is_tar_name
from wdsload.format.shard_list import locate
from wdsload.format.sidecars import Count
from wdsload.storage import Stat, Store, urls
from wdsload.storage.parallel import MAX_REQUESTS, map_threads
from wdsload.storage.refusals import unless_refused
from wdsload.write import published

_SIDECAR_NAME = re.compile(r"\..*|.*\.(wdsidx|wdstab|idx|json|parquet|unfinished)|__len__", re.S)
_SPLIT_WORD = re.compile(rf"(?<![^-_./])({'|'.join(split_names.NAMES_OF_TARS)})(?![^-_./\d])")
_TIMM_NAMES = ("_info.json", "info.json")
_WORTH_LISTING = 64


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

    def refuse_mixed_splits(self, known: Container[str] = ()) -> None:
        """Refuse a folder as one split if tars in it, but the `known`, are named as held out."""
        if self.is_named or not self.listed or self.split_names != ["train"]:
            return
        splits = _by_split_word(self.shards, self.folder)
        unnamed, _ = splits.pop("", None), splits.pop("train", None)
        held_out = [url for named in splits.values() for url in named if url not in known]
        if unnamed and held_out:
            cause = f"is named for a split, but {urls.redact(unnamed[0])} is not"
        else:
            held_out = [url for url in _beside_train(self.shards, self.folder) if url not in known]
            cause = "is named as held out from the training tars, but not by a split's own name"
        if held_out:
            raise UsageError(
                f"{urls.redact(held_out[0])} {cause}, so the folder's splits are unknown. Choose "
                f"the tars with a glob; {urls.redact(urls.join(self.folder, '**/*.tar'))} takes "
                "them all as one split."
            )


def list_tars(store: Store, where: str) -> Tars:
    """The tars that a glob matches or a folder holds. If it has none, those in its subfolders."""
    if urls.is_glob(where):
        files = matches(store, where)
        return Tars(urls.parent(where), list(files), splits_by_name(list(files)), files=files)
    shards, files = published.tars_in(store, where)
    for url in filter(files.__contains__, (urls.join(where, name) for name in _TIMM_NAMES)):
        described = sidecars.read_timm_splits(store, url)
        if described and {shard for split in described.values() for shard in split} == set(shards):
            splits = {name: list(split) for name, split in described.items()}
            return Tars(where, shards, splits, listed=[where], files=files)
    return Tars(where, shards, splits_by_name(shards, where), listed=[where], files=files)


def listed_url(folder: str, where: str) -> str:
    """One of the folders and globs that a manifest in `folder` has as `listed`."""
    return folder if where == "." else locate(folder, where)


def matches(store: Store, pattern: str) -> dict[str, Stat]:
    return published.listing(store, lambda: _shards_among(store.glob(pattern)), is_whole=False)


def _shards_among(files: dict[str, Stat]) -> dict[str, Stat]:
    return {url: stat for url, stat in files.items() if is_tar_name(url)} or {
        url: stat for url, stat in files.items() if not _SIDECAR_NAME.fullmatch(urls.basename(url))
    }


def splits_by_name(shards: Sequence[str], root: str | None = None) -> dict[str, list[str]]:
    """Splits, if every shard's name (or its path below `root`) tells one. Else all are `train`."""
    splits = _by_split_word(shards, root)
    return dict(sorted(splits.items())) if splits and "" not in splits else {"train": list(shards)}


def _beside_train(shards: Sequence[str], root: str) -> Iterator[str]:
    """Tars with a name in their path that differs from a sibling's as `Test` does from `Train`."""
    paths = {url: url.removeprefix(root.rstrip("/")) for url in shards}
    if not split_names.may_name_held_out("".join(paths.values())):
        return
    folders: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for url, path in paths.items():
        names = path.split("/")
        for depth, name in enumerate(names):
            folders["/".join(names[:depth])][name].append(url)
    for below in folders.values():
        splits = split_names.split_folders(below)
        held_out = [name for name in splits if split_names.usual_split(splits[name]) != "train"]
        if len(held_out) < len(splits):
            yield from (url for name in held_out for url in below[name])


def _by_split_word(shards: Sequence[str], root: str | None) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for url in shards:
        name = url.removeprefix(root.rstrip("/")) if root else urls.basename(url)
        words = set() if urls.is_pipe(url) else set(_SPLIT_WORD.findall(name))
        splits.setdefault(words.pop() if len(words) == 1 else "", []).append(url)
    return splits


def stat_shards(
    store: Store, shards: Sequence[str], known: dict[str, Stat] | None = None
) -> dict[str, Stat]:
    """The size and version of each shard that exists, by as few requests as may be."""
    known = known or {}
    crowded = list_crowded_folders(store, [url for url in shards if url not in known])
    return stat_each(store, shards, known | crowded)


def stat_each(store: Store, shards: Sequence[str], known: dict[str, Stat]) -> dict[str, Stat]:
    """Ask for each shard that is not `known`. A pipe has neither size nor version."""

    def stat(url: str) -> Stat | None:
        try:
            return Stat(0, "") if urls.is_pipe(url) else store.stat(url)
        except NotFoundError:
            return None

    unknown = [url for url in shards if url not in known]
    asked = dict(zip(unknown, map_threads(stat, unknown, request_threads(unknown)), strict=True))
    return {url: found for url in shards if (found := known.get(url) or asked[url])}


def list_crowded_folders(store: Store, shards: Iterable[str]) -> dict[str, Stat]:
    """List the remote folders that hold so many of the shards that asking for each is slower."""
    crowds: dict[str, int] = {}
    for url in shards:
        if urls.scheme(url) not in ("file", "pipe", "http", "https"):
            crowds[urls.parent(url)] = crowds.get(urls.parent(url), 0) + 1
    files: dict[str, Stat] = {}
    for folder in (folder for folder, crowd in crowds.items() if crowd >= _WORTH_LISTING):
        with unless_refused():  # reading may be allowed where listing is not
            files |= store.list(folder)
    return files


def require_all(shards: Iterable[str], stats: Mapping[str, Stat]) -> None:
    if missing := [url for url in shards if url not in stats]:
        raise NotFoundError(
            f"The shard {urls.redact(missing[0])} does not exist. Check its name, and the bucket "
            "or folder."
        )


def request_threads(places: Iterable[str]) -> int:
    return 1 if all(urls.scheme(url) in ("file", "pipe") for url in places) else MAX_REQUESTS
