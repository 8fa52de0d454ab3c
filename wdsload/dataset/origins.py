"""Read where `pack` took a shard's samples from."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsload.common.recent import Recent
from wdsload.dataset.dataset import Dataset
from wdsload.errors import DataError, OutageError, StorageError
from wdsload.format import origins
from wdsload.storage import urls

_tables: Recent[np.ndarray] = Recent(64 * 2**20)


def origins_of(dataset: Dataset, shard: int) -> dict[str, list[Any]]:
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
        return origins.decode_block(bytes(block), dataset.entry(shard)[0].count)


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
