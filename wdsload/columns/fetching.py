"""Read one field of all of a shard's samples, once: the result is cached as Parquet."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from wdsload import native
from wdsload.columns.builtin import shard_cells
from wdsload.columns.column import sample_place
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.ranges import cut_pieces
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import Advice, DataError, StorageError
from wdsload.format.index import encode_name
from wdsload.storage import urls
from wdsload.storage.backend import Buffer
from wdsload.storage.cache.space import make_cache_folder
from wdsload.storage.parallel import map_threads

VERSION = 1  # of the cached files
_MAX_GAP_BYTES = 16 * 2**10  # a longer one is most likely an image
_MAX_RANGE_BYTES = 2 * 2**20
_REQUESTS_FOR_A_SHARD = 8  # several shards are read at once, too
_RANGES_AT_ONCE = 256
_BYTES_AT_ONCE = 8 * 2**20


class BadValues:
    """What to do with a stored value that cannot be read: raise, or take it as null and warn."""

    def __init__(self, dataset: Dataset, skips: bool) -> None:
        self._dataset, self.skips, self._has_warned = dataset, skips, False

    def report(self, shard: int, row: int, cause: str, taken_as: str = "null") -> None:
        number = int(self._dataset.starts[shard]) + row
        place = sample_place(self._dataset, number)
        if not self.skips:
            advice = Advice(f"To take such values as {taken_as}, pass {{}}.", "on_error", "skip")
            (key,) = DatasetReader(self._dataset).rows(np.array([number])).key_list()
            name = self._dataset.shard_name(shard)
            raise DataError(f"{place}: {cause}.", advice, shard=name, key=key)
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("wdsload").warning(
                "%s: %s. Such values are %s.", place, cause, taken_as
            )


def cached(
    dataset: Dataset, shard: int, name: str, compute: Callable[[], tuple[pa.Array, bool]]
) -> pa.Array:
    """A shard's column from the cache. `compute` gives it, and whether it is fit to be kept."""
    stem = f"{dataset.shard_digest(shard)}-{xxhash.xxh64_hexdigest(encode_name(name))}"
    path = dataset.store.cache_folder / "columns" / f"{stem}.v{VERSION}.parquet"
    unusable = contextlib.suppress(OSError, pa.ArrowException)
    with unusable, pq.ParquetFile(path, page_checksum_verification=True) as file:
        values = file.read(use_threads=False)[0].combine_chunks()
        if len(values) == dataset.starts[shard + 1] - dataset.starts[shard]:
            return values
    values, is_whole = compute()
    if is_whole:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"value": values}), sink, write_page_checksum=True)
        with contextlib.suppress(OSError):  # without a cache, it is read again next time
            make_cache_folder(dataset.store.cache_folder, "columns")
            dataset.store.write(str(path), memoryview(sink.getvalue()))
    return values


def field_bytes(dataset: Dataset, shard: int, field: str, damage: BadValues) -> pa.Array:
    """Each sample's bytes of the field, or null."""
    return cached(dataset, shard, field, lambda: _read(dataset, shard, field, damage))


def _read(dataset: Dataset, shard: int, field: str, damage: BadValues) -> tuple[pa.Array, bool]:
    cells = shard_cells(dataset, shard)[:, dataset.fields.index(field)]
    bounds = np.append(0, np.maximum(cells["size"], 0).cumsum())
    data, status = np.zeros(bounds[-1], np.uint8), np.zeros(len(cells), np.int32)
    is_valid = cells["size"] >= 0
    for refresh in (False, True):  # the damage may have happened on the way, or in a cache
        rows = np.flatnonzero(status if refresh else cells["size"] > 0)
        for contents, holder, bases, own in _contents(dataset, shard, cells, rows, refresh):
            spans = cells["offset"][own] - bases, cells["size"][own], cells["checksum"][own]
            status[own] = native.gather(contents, holder, *spans, data, bounds[own])
    for row in np.flatnonzero(status).tolist():
        if status[row] < 0:
            cause = os.strerror(-status[row])
            raise StorageError(f"{dataset.shard_name(shard)}: reading failed ({cause}).")
        fault = "is cut short" if status[row] == 1 else "does not match its checksum"
        damage.report(shard, row, f"field {field!r} {fault}, so the shard is damaged or changed")
        is_valid[row] = False
    buffers = np.packbits(is_valid, bitorder="little"), bounds, data
    values = pa.Array.from_buffers(pa.large_binary(), len(cells), [*map(pa.py_buffer, buffers)])
    return values, not status.any()


def _contents(
    dataset: Dataset, number: int, cells: np.ndarray, rows: np.ndarray, refresh: bool
) -> Iterator[tuple[list[int | Buffer], np.ndarray, np.ndarray | int, np.ndarray]]:
    """Some at a time: what to copy from; each row's holder among those, and its start; the rows."""
    if not len(rows):
        return
    if refresh:
        DatasetReader(dataset).renew_copy(number)
    shard = DatasetReader(dataset).shard(number)
    if (path := urls.local_path(shard.url)) is not None:
        dataset.store.stat(shard.url)  # for its error
        with open(path, "rb", buffering=0) as file:
            yield [file.fileno()], np.zeros(len(rows), np.int64), 0, rows
        return
    starts = cells["offset"][rows]
    stops = starts + cells["size"][rows]
    cut = cut_pieces(np.zeros_like(rows), starts, stops, _MAX_RANGE_BYTES, gap=_MAX_GAP_BYTES)
    rows, pieces = rows[cut.order], cut.pieces()[cut.order]

    def fetch(piece: int) -> int | Buffer:
        start, stop = int(cut.starts[piece]), int(cut.stops[piece])
        return dataset.store.read_range(shard.url, start, stop, refresh=refresh).data

    turns = np.arange(len(cut.starts)) // _RANGES_AT_ONCE
    turns += (cut.stops - cut.starts).cumsum() // _BYTES_AT_ONCE
    for first, stop in itertools.pairwise([*np.unique(turns, return_index=True)[1], len(turns)]):
        own = slice(cut.bounds[first], cut.bounds[stop])
        contents = map_threads(fetch, range(first, stop), _REQUESTS_FOR_A_SHARD)
        yield contents, pieces[own] - first, cut.starts[pieces[own]], rows[own]
