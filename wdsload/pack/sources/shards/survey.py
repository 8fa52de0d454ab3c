"""Read a stretch of samples in stored order: verify them, and make their records.

Small samples at a URL would later cost a request each. So they are also spooled, in the order of
the new shards, and each of those then takes one range from each spooled file.
"""

import marshal
from typing import Any, NamedTuple

import numpy as np
import xxhash

from wdsload.errors import UsageError
from wdsload.format.index import decode_keys, encode_name
from wdsload.format.tar.ustar import BLOCK, check_key
from wdsload.pack.sources.shards.records import Cell, portion_bytes
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.pack.stored.shard_fields import ShardField, read_fields

MARK = "~"


class Spooling(NamedTuple):
    url: str
    file: int
    places: np.ndarray  # of the samples in the new order


class SampleStretch(NamedTuple):
    """Neighbouring samples. `cells` and `files` are [samples, fields]."""

    keys: np.ndarray
    fields: tuple[str, ...]
    cells: np.ndarray
    files: np.ndarray
    shards: dict[int, tuple[str, str]]  # the URL and the name of each file
    notes: list[tuple[Any, ...]]  # each sample's path, start and columns
    remote: RemoteFiles
    spooling: Spooling | None


class Survey(NamedTuple):
    records: bytes
    numbers: np.ndarray  # for each sample: its record's length, its key's hash, and its weight
    bad: dict[int, tuple[str, str]]  # by row: the place and the cause
    dotted: list[str]  # the keys that lost their dots
    marks: int  # the most in one key


def survey(stretch: SampleStretch) -> Survey:
    written = decode_keys(stretch.keys)
    cells: list[list[Cell]] = [
        [
            (name, file, cell[0], cell[1], cell[2], cell[3:])
            for name, file, cell in zip(stretch.fields, *own, strict=True)
            if cell[1] >= 0
        ]
        for own in zip(stretch.files.tolist(), stretch.cells.tolist(), strict=True)
    ]
    keys = [*map(_without_dots, written)]
    causes, values = _verified(stretch, cells)
    for row, key in enumerate(keys):
        try:
            check_key(key, None)
        except UsageError:
            causes[row] = cells[row][0][1], "its key cannot name a file in a new shard"
    bad = {
        row: (f"{stretch.shards[file][1]}, sample {written[row]!r}", cause)
        for row, (file, cause) in sorted(causes.items())
    }
    if stretch.spooling:
        _spool(stretch.spooling, stretch.remote, cells, values)
    records, numbers = [], []
    for key, notes, own in zip(keys, stretch.notes, cells, strict=True):
        records.append(marshal.dumps((key, *notes, own)))
        sizes = [cell[3] for cell in own] + ([len(notes[2])] if notes[2] else [])
        size = sum(BLOCK + each + -each % BLOCK for each in sizes)
        content = ascii((key, notes[2], [(cell[0], cell[4]) for cell in own])).encode()
        hashes = xxhash.xxh3_64_intdigest(encode_name(key)), xxhash.xxh3_64_intdigest(content)
        numbers.append((len(records[-1]), hashes[0], size, hashes[1]))
    dotted = [old for old, new in zip(written, keys, strict=True) if old != new]
    marks = max(key.count(MARK) for key in keys)
    return Survey(b"".join(records), np.array(numbers, np.uint64), bad, dotted, marks)


def _without_dots(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.replace(".", "_") if "." in name else key


def _verified(
    stretch: SampleStretch, cells: list[list[Cell]]
) -> tuple[dict[int, tuple[int, str]], list[list[bytes]]]:
    """The file and cause of each bad row and, if they are to be spooled, every row's bytes."""
    causes = {}
    values: list[list[bytes]] = [[] for _ in cells]
    totals = np.maximum(stretch.cells["size"], 0).sum(1).cumsum()
    portion = totals // portion_bytes(url for url, _ in stretch.shards.values())
    for rows in np.split(np.arange(len(cells)), np.flatnonzero(np.diff(portion)) + 1):
        wanted = [(row, cell) for row in rows.tolist() for cell in cells[row]]
        fields = [
            ShardField(stretch.shards[c[1]][0], c[2], c[3], c[4], stretch.remote) for _, c in wanted
        ]
        for (row, cell), value in zip(wanted, read_fields(fields), strict=True):
            if value is None:
                causes[row] = cell[1], f"its field {cell[0]!r} is damaged, cut short or missing"
            if stretch.spooling:
                values[row].append(value or b"")
    return causes, values


def _spool(
    spooling: Spooling, remote: RemoteFiles, cells: list[list[Cell]], values: list[list[bytes]]
) -> None:
    """Write the file, and point the cells to it."""
    start = 0
    with remote.store.create(spooling.url) as file:
        for row in spooling.places.argsort().tolist():
            for at, (name, _, _, size, checksum, media) in enumerate(cells[row]):
                cells[row][at] = name, spooling.file, start, size, checksum, media
                start += size
            file.write(b"".join(values[row]))
