"""The columns `path` and `start`: the file that `pack` took a sample from, and where in it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from wdsload.columns.arrays import TEXT
from wdsload.columns.column import TableColumn
from wdsload.columns.fields import SEARCHED_SHARDS, spread_shards
from wdsload.common.recent import Recent
from wdsload.dataset.dataset import Dataset
from wdsload.errors import DataError, OutageError, StorageError
from wdsload.format import origins
from wdsload.storage import urls

_TYPES = {"path": TEXT, "start": pa.float64()}
WHY_MISSING = {
    "path": "Only `wdsload pack` stores it, for samples that come from files. Pack the source "
    f"again with --overwrite, or copy {origins.ORIGINS_NAME} along with the shards.",
    "start": f"Only `wdsload pack --segment` stores it, in the file {origins.ORIGINS_NAME}.",
}

_tables: Recent[np.ndarray] = Recent(64 * 2**20)


class OriginColumn(TableColumn):
    """Null for a sample that has none, such as one that was appended."""

    origin = "stored by pack"

    def __init__(self, name: str, dataset: Dataset) -> None:
        super().__init__(name, dataset, (name, dataset))  # equal shards may come from other files

    def of_shard(self, shard: int) -> pa.Array:
        values, kind = _columns(self.dataset, shard).get(self.name), _TYPES[self.name]
        if values is None:
            return pa.nulls(_count(self.dataset, shard), kind)
        try:
            return pa.array(values, kind)
        except UnicodeEncodeError:  # a file name need not be UTF-8
            raw = (each and each.encode(errors="surrogateescape") for each in values)
            return pa.array([each and each.decode(errors="backslashreplace") for each in raw], kind)


def origin_column(name: str, dataset: Dataset) -> OriginColumn | None:
    """None for another name, or if the data lacks it."""
    shards = spread_shards(dataset, SEARCHED_SHARDS) if name in _TYPES else ()
    is_stored = any(name in _columns(dataset, shard) for shard in shards)
    return OriginColumn(name, dataset) if is_stored else None


def _count(dataset: Dataset, shard: int) -> int:
    return int(dataset.starts[shard + 1] - dataset.starts[shard])


def _columns(dataset: Dataset, shard: int) -> dict[str, list[Any]]:
    if urls.is_pipe(shard_url := dataset.shard_url(shard)):
        return {}
    url = urls.join(urls.parent(shard_url), origins.ORIGINS_NAME)
    wanted = np.uint64(origins.shard_id(dataset.shard_digest(shard)))
    with _naming(url):
        table = _tables.get((dataset, url), lambda: _table(dataset, url))
        at = table["shard"].searchsorted(wanted)
        if at == len(table) or table["shard"][at] != wanted:
            return {}
        block = dataset.store.read_range(url, table["start"][at], table["stop"][at]).data
        return origins.decode_block(bytes(block), _count(dataset, shard))


def _table(dataset: Dataset, url: str) -> np.ndarray:
    start = origins.HEADER.size
    try:
        header, size = dataset.store.read_range(url, 0, start)
    except OutageError:
        raise
    except StorageError:  # missing, or "forbidden" where a bucket or a signature hides that
        return np.zeros(0, origins.PLACE)
    stop = min(start + origins.table_size(bytes(header)), size)
    return origins.read_table(bytes(dataset.store.read_range(url, start, stop).data))


@contextlib.contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(
            f"{urls.redact(url)}: {error}. Copy it again, or pack again with --overwrite."
        ) from error
