"""How users name samples, and the search for them in the indexes."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from wdsload.dataset.dataset import Dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.format.index import decode_name, encode_name
from wdsload.storage import urls
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

Key = str | Sequence[str | os.PathLike[str]] | Mapping[str, Any]
Name = tuple[str | None, bytes]  # a key, after the shard that it came with
Result = TypeVar("Result")


class StoredSample(NamedTuple):
    dataset: Dataset
    shard: int
    row: int

    @property
    def shard_name(self) -> str:
        return self.dataset.shard_name(self.shard)

    @property
    def identity(self) -> tuple[str, int]:
        """Equal in copies of a shard."""
        return self.dataset.shard_digest(self.shard), self.row


def name_of(item: object) -> Name | None:
    """None for what is neither a key, nor a shard with a key."""
    match item:
        case str(key):
            return None, encode_name(key)
        case [shard, str(key)] | {"shard": shard, "key": str(key)} if isinstance(
            shard, str | os.PathLike
        ):
            return os.fsdecode(shard), encode_name(key)
    return None


def shown(shard: str | None, key: bytes) -> str:
    return repr(decode_name(key) if shard is None else (shard, decode_name(key)))


def endings(name: str) -> set[str]:
    """Of "a/b/c.tar": itself, "b/c.tar" and "c.tar". The last also without a URL's query."""
    parts = name.split("/")
    return {urls.basename(name), *("/".join(parts[first:]) for first in range(len(parts)))}


def search(
    dataset: Dataset, shards: Sequence[int], look: Callable[[int, np.ndarray], Result]
) -> list[Result]:
    """Call `look` with each of these shards and its keys."""

    def in_shard(shard: int) -> Result:
        pages = DatasetReader(dataset).shard_index(shard)
        return look(shard, pages.rows["key"].reshape(-1)[: pages.header.rows])

    return map_threads(in_shard, shards, 1 if dataset.is_local else MAX_REQUESTS)


def why_missing(shard: str | None, datasets: Iterable[Dataset]) -> str:
    spelling = 'A key is as in batch["__key__"], without an extension.'
    if shard is None:
        return spelling
    names = [each.shard_name(number) for each in datasets for number in range(each.shard_count)]
    if any(shard in endings(name) for name in names):
        return f'Is that the key\'s shard? data.table("shard", "key") lists them. {spelling}'
    example = f", as in {names[0]!r} or {urls.basename(names[0])!r}" if names else ""
    return f"The data has no shard {shard!r}. Give a shard's URL, or its end after a /{example}."
