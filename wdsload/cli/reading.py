"""Read chosen fields straight from shards, for the commands that must not import torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from wdsload.dataset.dataset import Dataset, Rows
from wdsload.dataset.ranges import cut_pieces
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

ROWS_AT_A_TIME = 50_000
_LONGEST_READ = 8 << 20
_LOCAL_GAP, _REMOTE_GAP = 8 << 10, 256 << 10  # cheaper to read through than to ask again


def sample_numbers(count: int, limit: int, seed: int = 0) -> np.ndarray:
    """All of `count` samples or a random `limit` of them, rising. Shards are often sorted."""
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).choice(count, limit, replace=False))


def rows_in_turn(dataset: Dataset, numbers: np.ndarray | None = None) -> Iterator[Rows]:
    count = dataset.count if numbers is None else len(numbers)
    for start in range(0, count, ROWS_AT_A_TIME):
        stop = min(start + ROWS_AT_A_TIME, count)
        yield DatasetReader(dataset).rows(
            np.arange(start, stop) if numbers is None else numbers[start:stop]
        )


def read_field(dataset: Dataset, rows: Rows, field: str) -> list[bytes | DataError | None]:
    """Each row's bytes of `field`: None where it is absent, and the error where it is damaged."""
    cells = rows.cells[:, rows.fields.index(field)]
    values: list[bytes | DataError | None] = [None] * len(rows)
    if not len(present := np.flatnonzero(cells["size"] >= 0)):
        return values
    shards, starts, stops = rows.shard, cells["offset"], cells["offset"] + cells["size"]
    gap = _LOCAL_GAP if dataset.is_local else _REMOTE_GAP
    cut = cut_pieces(shards[present], starts[present], stops[present], _LONGEST_READ, gap=gap)
    opened = {number: DatasetReader(dataset).shard(number) for number in set(shards.tolist())}
    wanted = np.stack([np.arange(len(rows)), shards, starts, stops], 1)[present[cut.order]].tolist()
    checksums, bounds = cells["checksum"].tolist(), cut.bounds.tolist()

    def read_piece(piece: int) -> None:
        own = wanted[bounds[piece] : bounds[piece + 1]]
        shard, first = opened[own[0][1]], own[0][2]
        data = dataset.store.read_range(shard.url, first, int(cut.stops[piece])).data
        for row, _, start, stop in own:
            value = bytes(data[start - first : stop - first])
            if xxhash.xxh64_intdigest(value) == checksums[row]:
                values[row] = value
            else:
                values[row] = DataError(
                    f"{shard.name}, sample {rows[row : row + 1].key_list()[0]!r}: field {field!r} "
                    "is damaged or cut short. `wdsload verify` lists all the damage."
                )

    map_threads(read_piece, range(len(cut.starts)), 1 if dataset.is_local else MAX_REQUESTS)
    return values


def class_name(metadata: dict[str, Any], label: int) -> str | None:
    names = metadata.get("classes") or metadata.get("vocabulary")
    if isinstance(names, Sequence) and 0 <= label < len(names):
        return str(names[label])
    return None
