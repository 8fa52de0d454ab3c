"""Sample counts and splits that other programs store beside their shards.

One that cannot be read is reported and passed over.
"""

import functools
import logging
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar

from wdsload.errors import DataError
from wdsload.format import checked_json, index, manifest
from wdsload.format.shard_list import locate
from wdsload.storage import Store, urls
from wdsload.storage.parallel import MAX_REQUESTS, map_threads
from wdsload.storage.refusals import unless_refused

log = logging.getLogger("wdsload")

MAX_SIDECAR_REQUESTS = 2_000
MAX_SIDECARS = 50_000
MAX_WIDS_DEPTH = 8

_OWN_INDEX = "{name}" + index.INDEX_SUFFIX
_OWN_KINDS = (manifest.OWN_MANIFEST_NAME, _OWN_INDEX)

Result = TypeVar("Result")


class Count(NamedTuple):
    samples: int
    file: str  # that says so


def read_counts(
    store: Store,
    shards: Sequence[str],
    *,
    foreign_only: bool = False,
    is_shared: bool = False,
    listed: Container[str] = (),
) -> dict[str, Count]:
    """The counts that are known. The kind of sidecar is the one that the first shard has.

    `is_shared`: one process reads them for a whole job, so there may be any number.
    `listed`: the files of folders that were listed, which spares requests for absent ones.
    """
    shards = [url for url in shards if not urls.is_pipe(url)]
    if not shards:
        return {}
    is_local = urls.local_path(shards[0]) is not None
    threads, cheap = (1, MAX_SIDECARS) if is_local else (MAX_REQUESTS, MAX_SIDECAR_REQUESTS)
    folders = list(dict.fromkeys(map(urls.parent, shards)))

    searched = set() if is_local else {urls.parent(url) for url in shards if url in listed}
    parsers = _FOLDER_SIDECARS | ({manifest.MANIFEST_NAME: _from_wids} if foreign_only else {})

    def read_in(folder: str, url: str, parse: Callable[[Store, str], Result]) -> Result | None:
        is_absent = folder in searched and url not in listed
        return None if is_absent else _attempt(url, lambda: parse(store, url))

    def in_folder(name: str, folder: str) -> dict[str, Count]:
        url = urls.join(folder, name)
        found = read_in(folder, url, parsers[name]) or {}
        return {shard: Count(count, url) for shard, count in found.items()}

    def beside(kind: str, shard: str) -> dict[str, Count]:
        name = urls.basename(shard)
        stem = re.sub(r"\.(tar|tgz)(\.\w+)?$", "", name)
        url = urls.join(urls.parent(shard), kind.format(name=name, stem=stem))
        found = read_in(urls.parent(shard), url, _SHARD_SIDECARS[kind])
        return {} if found is None else {shard: Count(found, url)}

    def try_first(kind: str) -> dict[str, Count]:
        return in_folder(kind, folders[0]) if kind in _FOLDER_SIDECARS else beside(kind, shards[0])

    kinds = [*_FOLDER_SIDECARS, *_SHARD_SIDECARS]
    if foreign_only:
        kinds = [kind for kind in kinds if kind not in _OWN_KINDS]
    for kind, counts in zip(kinds, map_threads(try_first, kinds, threads), strict=True):
        read, places = (in_folder, folders) if kind in _FOLDER_SIDECARS else (beside, shards)
        if shards[0] in counts:
            if len(places) > cheap and not is_shared:
                if foreign_only:  # they would only be compared
                    continue
                log.warning(
                    "The counts lie in %d files such as %s, which %s. With index_dir=, one rank "
                    "reads them once for all.",
                    *(len(places), urls.redact(counts[shards[0]].file)),
                    "are too many to read" if len(places) > MAX_SIDECARS else "every rank reads",
                )
                if len(places) > MAX_SIDECARS:
                    continue
            for more in map_threads(functools.partial(read, kind), places[1:], threads):
                counts |= more
            return {shard: counts[shard] for shard in shards if shard in counts}
    return {}


def has_manifest(store: Store, folder: str) -> bool:
    url = urls.join(folder, manifest.MANIFEST_NAME)
    return _attempt(url, lambda: store.stat(url)) is not None


def read_total(store: Store, folder: str) -> int | None:
    """open_clip's count of a whole folder."""
    url = urls.join(folder, "__len__")
    return _attempt(
        url, lambda: _whole_number(checked_json.parse_stored(store.read(url, limit=256)))
    )


def read_timm_splits(store: Store, url: str) -> dict[str, dict[str, int]]:
    """Each split's shards and their counts, from timm's `_info.json`."""
    return _attempt(url, lambda: _timm_splits(store, url)) or {}


def is_wids(document: dict[str, Any]) -> bool:
    return "shardlist" in document or "wids_version" in document


def wids_shards(store: Store, url: str, document: dict[str, Any]) -> list[tuple[str, Count]]:
    """The shards of a wids manifest, with those of the datasets that it includes."""
    shards: list[tuple[str, Count]] = []
    budget = MAX_SIDECAR_REQUESTS

    def collect(file: str, part: Any, folder: str, depth: int) -> None:
        nonlocal budget
        if depth > MAX_WIDS_DEPTH or budget < 0:
            raise ValueError("its datasets include each other too deeply or too often")
        if part.get("source_url"):
            budget -= 1
            file = locate(urls.parent(file), part["source_url"])
            collect(file, manifest.read_document(store, file), urls.parent(file), depth + 1)
            return
        if part.get("base"):
            folder = locate(folder, part["base"])
        for item in part.get("shardlist") or []:
            count = Count(_whole_number(item["nsamples"]), file)
            shards.append((locate(folder, item["url"]), count))
        for included in part.get("datasets") or []:
            collect(file, included, folder, depth + 1)

    try:
        collect(url, {**document, "source_url": None}, urls.parent(url), 0)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"The wids manifest {urls.redact(url)} cannot be used: {_cause(error)}. Mend it, or "
            "name the shards themselves."
        ) from error
    return shards


def _attempt(url: str, read: Callable[[], Result]) -> Result | None:
    try:
        with unless_refused():
            return read()
    except (DataError, AttributeError, KeyError, TypeError, ValueError) as error:
        log.warning("The counts in %s are ignored: %s.", urls.redact(url), _cause(error))
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, AttributeError | TypeError):
        return "it does not have the expected layout"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")


def _whole_number(value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise ValueError(f"{value!r:.50} is not a count")
    return int(value)


def _json(store: Store, url: str) -> Any:
    return checked_json.parse_stored(store.read(url, limit=manifest.MAX_MANIFEST_BYTES))


def _by_url(folder: str, counts: Any) -> dict[str, int]:
    return {locate(folder, name.removeprefix("./")): _whole_number(n) for name, n in counts}


def _from_wids(store: Store, url: str, document: dict[str, Any] | None = None) -> dict[str, int]:
    document = document or manifest.read_document(store, url)
    shards = [] if manifest.is_ours(document) else wids_shards(store, url, document)
    return {shard: count.samples for shard, count in shards}


def _from_manifest(store: Store, url: str) -> dict[str, int]:
    document = manifest.read_document(store, url)
    if not manifest.is_ours(document):
        return _from_wids(store, url, document)
    splits = manifest.Manifest(store, url, document).splits().values()
    entries = [entry for split in splits for entry in split.table.entries()]
    return _by_url(urls.parent(url), [(entry.name, entry.count) for entry in entries])


def _from_open_clip(store: Store, url: str) -> dict[str, int]:
    return _by_url(urls.parent(url), _json(store, url).items())


def _timm_splits(store: Store, url: str) -> dict[str, dict[str, int]]:
    document = _json(store, url)
    splits = document.get("splits") if isinstance(document, dict) else None
    if not isinstance(splits, dict):
        return {}  # other programs use this file name too
    return {
        name: _by_url(urls.parent(url), zip(s["filenames"], s["shard_lengths"], strict=True))
        for name, s in splits.items()
    }


def _from_timm(store: Store, url: str) -> dict[str, int]:
    return {shard: n for split in _timm_splits(store, url).values() for shard, n in split.items()}


def _from_energon(store: Store, url: str) -> dict[str, int]:
    return _by_url(urls.parent(urls.parent(url)), _json(store, url)["shard_counts"].items())


def _from_own_index(store: Store, url: str) -> int:
    return index.read_header(store.read_range(url, 0, index.HEAD_BYTES).data).rows


def _from_img2dataset(store: Store, url: str) -> int:
    return _whole_number(_json(store, url)["successes"])


def _from_idx(store: Store, url: str) -> int:
    """DALI's text starts with its count. Energon's offsets are counted by the file's size."""
    data, size = store.read_range(url, 0, 64)
    if match := re.match(rb"(?:\xef\xbb\xbf)?v1\.\d+[ \t]+(\d+)\s", bytes(data)):
        return int(match[1])
    if size < 8 or size % 8 or bytes(data[5:8]) != bytes(3):
        raise ValueError("it is neither DALI's index nor Energon's")
    return size // 8 - 1


_FOLDER_SIDECARS: dict[str, Callable[[Store, str], dict[str, int]]] = {
    manifest.OWN_MANIFEST_NAME: _from_manifest,
    manifest.MANIFEST_NAME: _from_manifest,
    "sizes.json": _from_open_clip,
    "_info.json": _from_timm,
    "info.json": _from_timm,
    ".nv-meta/.info.json": _from_energon,
}
_SHARD_SIDECARS: dict[str, Callable[[Store, str], int]] = {
    _OWN_INDEX: _from_own_index,
    "{stem}_stats.json": _from_img2dataset,
    "{stem}.idx": _from_idx,
    "{name}.idx": _from_idx,
}
