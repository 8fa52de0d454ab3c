"""What `open` found: a split's shards, and the numbers of their samples. Nothing here reads."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from wdsload.format import index
from wdsload.format.index import CELL
from wdsload.format.manifest import Split
from wdsload.format.shard_list import ShardEntry, locate
from wdsload.storage import Store, urls


@dataclass(frozen=True)
class Rows:
    """Index rows: each sample's shard and key, and one cell per field."""

    shard: np.ndarray
    keys: np.ndarray
    cells: np.ndarray
    fields: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.shard)

    def __getitem__(self, which: slice | np.ndarray | Sequence[int]) -> "Rows":
        if isinstance(which, slice):
            return Rows(self.shard[which], self.keys[which], self.cells[which], self.fields)
        chosen = np.asarray(which)
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        return Rows(self.shard[chosen], self.keys[chosen], self.cells.take(chosen, 0), self.fields)

    @staticmethod
    def concat(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return Rows(
            np.concatenate([part.shard for part in parts]),
            np.concatenate([part.keys for part in parts]),
            np.concatenate([as_bytes(part.cells) for part in parts]).view(CELL),
            parts[0].fields,
        )

    def key_list(self) -> list[str]:
        return index.decode_keys(self.keys)


class Shard(NamedTuple):
    """A plain tar that is ready to be read by ranges."""

    name: str  # for messages
    url: str  # where to read ranges
    size: int
    count: int  # type: ignore[assignment]
    digest: str


class ShardSet(NamedTuple):
    """Shards that were found together: one manifest's, or tars without one."""

    folder: str  # holds the files that are stored with the dataset
    split: Split
    has_manifest: bool = True  # if not, the shards' names are the caller's own URLs
    home: str | None = None  # where the dataset itself lies, if `folder` is an index_dir


class Dataset:
    """The samples of one split, numbered in stored order. It never changes.

    A `DatasetReader` finds where they lie, by the settings in `store`.
    """

    may_mix_classes = True

    def __init__(
        self,
        name: str,
        shard_sets: Sequence[ShardSet],
        store: Store,
        *,
        split: str,
        splits: Sequence[str],
        metadata: dict[str, Any],
    ) -> None:
        self.name, self.store, self.metadata = name, store, metadata
        self.split, self.splits = split, list(splits)
        self.shard_sets = tuple(shard_sets)
        tables = [each.split.table for each in shard_sets]
        self._first_shards = [0, *itertools.accumulate(map(len, tables))]
        self.shard_count = self._first_shards[-1]
        self.nbytes = sum(table.tar_bytes() for table in tables)
        self.is_local = all(map(_is_local, shard_sets))
        self.is_scattered = any(table.has("scattered") for table in tables)

        counted: Counter[str] = Counter()
        for each in shard_sets:
            counted.update(each.split.fields)
        self.fields = tuple(sorted(counted))
        self.field_counts = {field: counted[field] for field in self.fields}
        self.key_width = max(each.split.key_width for each in shard_sets)
        self.fingerprint = self.fingerprint_of(self.shard_count)

        # The number of each shard's first sample, and then the count.
        self.starts = running_total(np.concatenate([table.counts for table in tables]))
        self.count = int(self.starts[-1])

    def fingerprint_of(self, shards: int) -> str:
        """Of the contents of the first so many shards."""
        fingerprint = xxhash.xxh3_128()
        for each, first in zip(self.shard_sets, self._first_shards, strict=False):
            fingerprint.update(each.split.table.digests[: max(shards - first, 0)].reshape(-1).data)
        return fingerprint.hexdigest()

    def shard_name(self, number: int) -> str:
        return urls.redact(self.shard_url(number))

    def shard_url(self, number: int) -> str:
        """Where the shard is stored, compressed or not."""
        return self.entry(number)[1]

    def shard_digest(self, number: int) -> str:
        return self.entry(number)[0].digest

    def entry(self, shard: int) -> tuple[ShardEntry, str, ShardSet]:
        """Also gives the shard's URL, and the set that it belongs to."""
        if not 0 <= shard < self.shard_count:
            raise IndexError(f"{self.name} has no shard {shard}.")
        number = bisect.bisect_right(self._first_shards, shard) - 1
        own = self.shard_sets[number]
        entry = own.split.table[shard - self._first_shards[number]]
        return entry, locate(own.folder, entry.name) if own.has_manifest else entry.name, own


def _is_local(shards: ShardSet) -> bool:
    if shards.has_manifest:
        return shards.split.table.is_local(shards.folder)
    entries = shards.split.table.entries()
    return all(entry.tar_size is not None or urls.local_path(entry.name) for entry in entries)


def running_total(values: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(values) + 1, np.int64)
    totals[1:] = values
    return np.cumsum(totals, out=totals)


def as_bytes(cells: np.ndarray) -> np.ndarray:
    """numpy copies plain bytes several times faster than records."""
    return np.ascontiguousarray(cells).view(np.uint8)
