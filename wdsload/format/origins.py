"""The file beside a pack's shards that says where each sample came from.

It has a compressed block for each shard, so one range request fetches a shard's columns. Blocks
are found by their shard's digest, so none is taken for a shard that was written later.
docs/reference/formats.md gives the layout.
"""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from wdsload.errors import DataError

ORIGINS_NAME = "wdsload.origins"
VERSION = 1
HEADER = struct.Struct("<6sHQ")
PLACE = np.dtype([("shard", "<u8"), ("start", "<u8"), ("stop", "<u8")])

# A dataset of segments has this in its metadata, and each one's key ends in this and a number.
SEGMENT_SECONDS, SEGMENT_MARK = "segment_seconds", "@"

_MAGIC = b"WDSORG"
_MOST_BYTES_PER_SAMPLE = 2**15


def shard_id(digest: str) -> int:
    return int(digest[:16], 16)


def encode_block(columns: Mapping[str, list[Any]]) -> bytes:
    """Nothing, if no column has a value."""
    kept = {name: own for name, own in columns.items() if own.count(None) < len(own)}
    return zlib.compress(json.dumps(kept, separators=(",", ":")).encode(), 3) if kept else b""


def decode_block(data: bytes, count: int) -> dict[str, list[Any]]:
    try:
        inflater = zlib.decompressobj()
        columns = json.loads(inflater.decompress(data, count * _MOST_BYTES_PER_SAMPLE))
        if inflater.eof and all(len(values) == count for values in columns.values()):
            return dict(columns)
    except (zlib.error, ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise DataError("it is damaged")


def render(blocks: Mapping[int, bytes]) -> bytes:
    """The file, from the block of each `shard_id`."""
    shards = sorted(blocks)
    first = HEADER.size + len(shards) * PLACE.itemsize + 8
    bounds = np.cumsum([first, *(len(blocks[shard]) for shard in shards)]).tolist()
    places = np.array([*zip(shards, bounds, bounds[1:], strict=False)], PLACE).tobytes()
    head = HEADER.pack(_MAGIC, VERSION, len(shards)) + places + xxhash.xxh64_digest(places)[::-1]
    return b"".join([head, *(blocks[shard] for shard in shards)])


def table_size(header: bytes) -> int:
    """The bytes after the header that `read_table` needs."""
    if len(header) < HEADER.size or not header.startswith(_MAGIC):
        raise DataError("it is damaged")
    _, version, shards = HEADER.unpack(header)
    if version != VERSION:
        raise DataError(f"it has format version {version}, which a newer wdsload may read")
    return int(shards) * PLACE.itemsize + 8


def read_table(data: bytes) -> np.ndarray:
    """A PLACE for each shard, sorted by its id."""
    if xxhash.xxh64_digest(data[:-8])[::-1] != data[-8:]:
        raise DataError("it is damaged")
    return np.frombuffer(data[:-8], PLACE)
