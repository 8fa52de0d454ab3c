"""The columns `path` and `start`: the file that `pack` took a sample from, and where in it."""

import numpy as np
import pyarrow as pa

from wdsload.columns.arrays import TEXT
from wdsload.columns.column import TableColumn
from wdsload.columns.fields import SEARCHED_SHARDS, spread_shards
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.origins import origins_of
from wdsload.format import origins

_TYPES = {"path": TEXT, "start": pa.float64()}
WHY_MISSING = {
    "path": "Only `wdsload pack` stores it, for samples that come from files. If these do, pack "
    f"the source again with --overwrite, or copy {origins.ORIGINS_NAME} along with the shards.",
    "start": f"Only `wdsload pack --segment` stores it, in the file {origins.ORIGINS_NAME}.",
}


class OriginColumn(TableColumn):
    """Null for a sample that has none, such as one that was appended."""

    origin = "stored by pack"

    def __init__(self, name: str, dataset: Dataset) -> None:
        super().__init__(name, dataset, (name, dataset))  # equal shards may come from other files

    def of_shard(self, shard: int) -> pa.Array:
        values, kind = origins_of(self.dataset, shard).get(self.name), _TYPES[self.name]
        if values is None:
            return pa.nulls(int(np.diff(self.dataset.starts[shard : shard + 2])[0]), kind)
        try:
            return pa.array(values, kind)
        except UnicodeEncodeError:  # a file name need not be UTF-8
            raw = (each and each.encode(errors="surrogateescape") for each in values)
            return pa.array([each and each.decode(errors="backslashreplace") for each in raw], kind)


def origin_column(name: str, dataset: Dataset) -> OriginColumn | None:
    """None for another name, or if the data lacks it."""
    shards = spread_shards(dataset, SEARCHED_SHARDS) if name in _TYPES else ()
    is_stored = any(name in origins_of(dataset, shard) for shard in shards)
    return OriginColumn(name, dataset) if is_stored else None
