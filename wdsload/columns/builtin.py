"""The columns that every dataset has. They come from the indexes, so no sample is read."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from wdsload.columns.arrays import TEXT
from wdsload.columns.column import TableColumn
from wdsload.columns.index_cells import field_names, image_sizes, media_cells
from wdsload.common.recent import Recent
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.format.index import Pages
from wdsload.storage import urls

_indexes: Recent[Pages] = Recent(64 * 2**20)


def shard_index(dataset: Dataset, shard: int) -> Pages:
    return _indexes.get(
        (dataset.fingerprint, shard), lambda: DatasetReader(dataset).shard_index(shard)
    )


def shard_cells(dataset: Dataset, shard: int) -> np.ndarray:
    """CELL [samples, the dataset's fields]."""
    return DatasetReader(dataset).cells_of(shard, shard_index(dataset, shard))


def _keys(dataset: Dataset, shard: int) -> pa.Array:
    pages = shard_index(dataset, shard)
    keys = np.ascontiguousarray(pages.rows["key"]).reshape(-1)[: pages.header.rows]
    data, width = keys.view(np.uint8), keys.itemsize
    if len(keys) and data.min() > 0 and data.max() < 128:  # ASCII, and none is padded
        offsets = pa.py_buffer(np.arange(0, len(data) + 1, width, dtype=np.int64))
        return pa.Array.from_buffers(TEXT, len(keys), [None, offsets, pa.py_buffer(data)])
    try:
        return pa.array(keys).cast(TEXT)
    except pa.ArrowInvalid:  # a file name need not be UTF-8
        return pa.array([key.decode(errors="backslashreplace") for key in keys.tolist()], TEXT)


def _numbers(dataset: Dataset, shard: int) -> pa.Array:
    return pa.array(np.arange(dataset.starts[shard], dataset.starts[shard + 1]))


def _shard_names(dataset: Dataset, shard: int) -> pa.Array:
    name = urls.basename(dataset.shard_name(shard)).encode(errors="backslashreplace").decode()
    return pa.repeat(pa.scalar(name, TEXT), int(dataset.starts[shard + 1] - dataset.starts[shard]))


def cell_column(name: str, cells: np.ndarray, fields: Sequence[str]) -> pa.Array:
    """One of the CELL_COLUMNS, or `sizes`."""
    if name == "sizes":
        counts, sizes = image_sizes(cells, fields)
        pairs = pa.ListArray.from_arrays(np.arange(0, sizes.size + 1, 2), sizes.ravel())
        return pa.ListArray.from_arrays(np.append(0, counts.cumsum()), pairs)
    if name != "fields":
        return pa.array(media_cells(cells, fields)[name].astype(np.int64))
    names, which = field_names(cells, fields)
    return pa.array(names, pa.list_(pa.string())).take(which)


def _from_cells(name: str, dataset: Dataset, shard: int) -> pa.Array:
    return cell_column(name, shard_cells(dataset, shard), dataset.fields)


CELL_COLUMNS = "width", "height", "frames", "fields"
BUILT_IN: dict[str, Callable[[Dataset, int], pa.Array]] = {
    "key": _keys,
    "shard": _shard_names,
    "index": _numbers,
    **{name: functools.partial(_from_cells, name) for name in CELL_COLUMNS},
}
BUILT_IN_NAMES = (*BUILT_IN, "duration")


class BuiltInColumn(TableColumn):
    origin = "built in"

    def __init__(self, name: str, dataset: Dataset) -> None:
        # Copies of a dataset differ only in the names of their shards.
        super().__init__(name, dataset, (name, dataset.fingerprint, name == "shard" and dataset))

    def of_shard(self, shard: int) -> pa.Array:
        if self.name in BUILT_IN:
            return BUILT_IN[self.name](self.dataset, shard)
        return _from_cells(self.name, self.dataset, shard)
