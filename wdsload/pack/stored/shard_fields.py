"""Read fields out of existing shards, many at a time, and verify their checksums."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from wdsload.dataset.ranges import MAX_PIECE_BYTES, cut_pieces
from wdsload.errors import DataError, NotFoundError, StorageError
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.storage import urls
from wdsload.storage.parallel import map_threads

_GAP_BYTES = 16 << 10  # fetched along, to save a request


class ShardField(NamedTuple):
    """One field of one sample, where it is stored."""

    url: str
    start: int
    size: int
    checksum: int
    remote: RemoteFiles

    def read(self) -> bytes:
        [data] = read_fields([self])
        if data is None:
            raise DataError(self.changed())
        return data

    def changed(self) -> str:
        return f"{urls.redact(self.url)} changed while packing. Run the command again."


def read_fields(fields: Sequence[ShardField]) -> list[bytes | None]:
    """The bytes of each, or None where they are damaged or missing."""
    values, by_url = [b""] * len(fields), defaultdict(list)
    for at, field in enumerate(fields):
        by_url[field.url].append(at)
    distant: list[tuple[int, int, int, int]] = []
    for number, (url, own) in enumerate(by_url.items()):
        if (path := urls.local_path(url)) is None:
            distant += [(number, fields[at].start, fields[at].size, at) for at in own]
            continue
        try:
            with open(path, "rb", buffering=0) as file:
                for at in own:
                    values[at] = _read_at(file.fileno(), fields[at].start, fields[at].size)
        except FileNotFoundError:
            continue
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
    if distant:
        _fetch(fields, np.array(distant), values)
    return [
        value if xxhash.xxh64_intdigest(value) == field.checksum else None
        for value, field in zip(values, fields, strict=True)
    ]


def _read_at(descriptor: int, start: int, size: int) -> bytes:
    data = os.pread(descriptor, size, start)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
        data += more  # one read gives at most 2 GiB
    return data


def _fetch(fields: Sequence[ShardField], wanted: np.ndarray, values: list[bytes]) -> None:
    files, starts, sizes, places = wanted.T
    cut = cut_pieces(files, starts, starts + sizes, MAX_PIECE_BYTES, gap=_GAP_BYTES)

    def fetch_piece(piece: int) -> None:
        own = places[cut.order[cut.bounds[piece] : cut.bounds[piece + 1]]].tolist()
        url, first, _, _, remote = fields[own[0]]
        try:
            data = remote.store.read_range(url, first, cut.stops[piece]).data
        except NotFoundError:
            return
        for at in own:
            start = fields[at].start - first
            values[at] = bytes(data[start : start + fields[at].size])

    map_threads(fetch_piece, range(len(cut.starts)))
