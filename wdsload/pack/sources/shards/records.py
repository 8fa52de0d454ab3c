"""A split's samples as records on the driver's disk, so that memory holds only numbers."""

import marshal
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wdsload.errors import DataError
from wdsload.format.origins import SEGMENT_MARK
from wdsload.pack.items import COLUMNS_FIELD, PORTION_BYTES, Item, LazyItems, Media, portions
from wdsload.pack.stored.byte_log import ByteLog
from wdsload.pack.stored.remote_files import RemoteFiles, is_url
from wdsload.pack.stored.shard_fields import ShardField, read_fields

_BEFORE_SEGMENT = re.compile(rf"(?={SEGMENT_MARK}\d+$)|$")

# A field's name, the number of its file, its start, size and checksum, and its media size.
Cell = tuple[str, int, int, int, int, Media]
# The key, path, start, selection's columns and cells. Plain tuples, as `marshal` takes no others.
Record = tuple[str, str | None, float | None, bytes | None, list[Cell]]


class RecordFiles(NamedTuple):
    """The shards and spooled files that records name by number."""

    urls: Sequence[str]
    remote: RemoteFiles
    mark: str  # before the number of a repeated key

    def item(self, record: bytes, repeat: int) -> Item:
        key, path, start, columns, cells = marshal.loads(record)
        if repeat:
            key = _BEFORE_SEGMENT.sub(f"{self.mark}{repeat + 1}", key, count=1)
        item = Item(key, {COLUMNS_FIELD: columns} if columns else {}, key, {}, path or "", start)
        for name, file, offset, size, checksum, media in cells:
            item.fields[name] = ShardField(self.urls[file], offset, size, checksum, self.remote)
            if media[0]:
                item.media[name] = media
        return item


class _ShardItems(LazyItems):
    """Those of one new shard."""

    portion_bytes = PORTION_BYTES

    def loaded(self) -> Iterator[Item]:
        for items in portions(self, self.portion_bytes):
            unread = [(i, n) for i in items for n, v in i.fields.items() if type(v) is ShardField]
            values = read_fields([item.fields[name] for item, name in unread])
            for (item, name), value in zip(unread, values, strict=True):
                if value is None:
                    raise DataError(item.fields[name].changed())
                item.fields[name] = value
            del unread, values
            items.reverse()
            while items:  # so that the memory of one portion serves the next
                yield items.pop()


class StoredRecords(LazyItems):
    """`bounds` are the records' places in the log, and `weights` those of `cut_shards`."""

    def __init__(
        self,
        log: ByteLog,
        bounds: np.ndarray,
        repeats: np.ndarray,
        weights: np.ndarray,
        files: RecordFiles,
    ) -> None:
        read = log.part
        super().__init__(
            lambda start, stop, repeat: files.item(read(start, stop), repeat),
            *(bounds[:-1], bounds[1:], repeats),
        )
        self.weights, self._read, self._files = weights, read, files

    def take(self, rows: list[int]) -> LazyItems:
        starts, stops, repeats = (column[rows].tolist() for column in self._columns)
        items = _ShardItems(self._files.item, [*map(self._read, starts, stops)], repeats)
        items.portion_bytes = portion_bytes(self._files.urls)
        return items


def portion_bytes(files: Iterable[str]) -> int:
    """How much to read at once: much to save requests, but from a disk what stays in the cache."""
    return PORTION_BYTES if any(map(is_url, files)) else 2**20


def count_repeats(hashes: np.ndarray) -> np.ndarray:
    """How many of the earlier values equal each."""
    repeats, ordered = np.zeros(len(hashes), np.uint32), np.sort(hashes)
    repeated = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    if len(repeated):
        rows = np.flatnonzero(np.isin(hashes, repeated))
        rows = rows[hashes[rows].argsort(kind="stable")]
        repeats[rows] = np.arange(len(rows)) - hashes[rows].searchsorted(hashes[rows])
    return repeats
