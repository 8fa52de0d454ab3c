"""Decide which sample goes into which shard.

The answer depends on the samples and the options alone, never on the number of workers, so
every run writes the same bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from wdsload import __version__
from wdsload.format.manifest import check_split_name
from wdsload.format.tar.ustar import BLOCK, END_BYTES
from wdsload.pack.items import (
    FilePart,
    FileSlice,
    FrameFolder,
    Item,
    LazyItems,
    SourceFile,
    portable_item,
)
from wdsload.pack.options import PackOptions
from wdsload.pack.stored.shard_fields import ShardField
from wdsload.write.encoding import encode_value

# By default a split is cut into 64 shards, so that a small one still keeps many cores busy.
_WANTED_SHARDS = 64
_LEAST_SHARD_BYTES = 4 << 20
_MOST_SHARD_BYTES = 256 << 20
_NPY_HEADER_BYTES = 128
_TRANSCODED_GROWTH = 1.3


@dataclass(frozen=True)
class ShardCut:
    """One shard's samples. It can be written on any worker, and always has the same bytes."""

    split: str
    number: int  # its place in the split
    rows: np.ndarray  # positions in the split's items, in stored order
    fingerprint: str  # changes when the shard's bytes might


def cut_shards(split: str, items: Sequence[Item], options: PackOptions) -> list[ShardCut]:
    check_split_name(split)
    ready = items if isinstance(items, LazyItems) else map(portable_item, items)
    if (weighed := getattr(items, "weights", None)) is None:
        weighed = np.fromiter(map(_weigh, ready), np.dtype((np.uint64, 2)), len(items))
    flags = ascii(tuple(options.recoding)).encode() if any(options.recoding) else b""
    if flags:
        growth = np.fromiter((_growth(item, options) for item in items), float, len(items))
        weighed[:, 0] = weighed[:, 0] * growth
    order = shuffled(len(items), options.seed)
    ends = np.cumsum(weighed[order, 0].astype(np.int64))
    max_bytes = options.max_bytes
    if max_bytes is None and options.max_count is None:
        max_bytes = min(max(int(ends[-1]) // _WANTED_SHARDS, _LEAST_SHARD_BYTES), _MOST_SHARD_BYTES)

    shards: list[ShardCut] = []
    start = 0
    while start < len(items):
        stop = start + (options.max_count or len(items))
        if max_bytes is not None:
            limit = (int(ends[start - 1]) if start else 0) + max_bytes - END_BYTES
            stop = min(stop, max(start + 1, int(np.searchsorted(ends, limit, "right"))))
        rows = order[start:stop]
        fingerprint = xxhash.xxh3_128_hexdigest(
            __version__.encode() + flags + weighed[rows].tobytes()
        )
        shards.append(ShardCut(split, len(shards), rows, fingerprint))
        start = stop
    return shards


def shuffled(count: int, seed: int) -> np.ndarray:
    """A permutation that, unlike those of numpy's Generator, no release of numpy will change."""
    words = xxhash.xxh3_128_digest(f"stored order {seed}".encode())
    return np.random.RandomState(np.frombuffer(words, "<u4")).permutation(count)


def _growth(item: Item, options: PackOptions) -> float:
    """By about how much recoding will change an item's size. Under a limit, it errs upwards."""
    _, transcode, short_side = options.recoding
    side = min((min(media[:2]) for media in item.media.values()), default=0)
    if short_side and side > short_side and options.max_bytes is None:
        return min(2 * (short_side / side) ** 2, 1)
    return _TRANSCODED_GROWTH if transcode or short_side else 1


def _weigh(item: Item) -> tuple[int, int]:
    """The bytes that an item takes in a tar, and a hash of what decides them. Reads no file."""
    size = 0
    described: list[Any] = [item.key, item.media]
    digest = xxhash.xxh3_64()
    for name, value in item.fields.items():
        part = value if isinstance(value, FilePart) else None
        if part:
            value = part.source
            described.append(part.plan.start)
        if isinstance(value, SourceFile):
            length = value.size + value.growth
            described += value.path, value.mtime_ns, value.convert and value.convert.__qualname__
        elif type(value) is bytes:
            length = len(value)
            digest.update(value)
        elif isinstance(value, FrameFolder):
            length = value.size
            described += value
        elif isinstance(value, FileSlice):
            length = value.size
            described.append(value.digest)
        elif isinstance(value, ShardField):
            length = value.size
            described.append(value.checksum)
        elif name == "npy" and isinstance(value, np.ndarray):  # np.save is slow for tiny arrays
            length = _NPY_HEADER_BYTES + value.nbytes
            described += value.dtype.str, value.shape, value.strides
            digest.update(value.tobytes())
        else:
            data = encode_value(name, value)
            length = len(data)
            digest.update(data)
        described += name, length
        length = part.plan.size if part else length
        size += BLOCK + length + -length % BLOCK
    digest.update(ascii(described).encode())
    return size, digest.intdigest()
