"""The column `sizes`: the upright width and height of each of a sample's images."""

from typing import Any

import numpy as np
import pyarrow as pa

from wdsload.columns.column import TableColumn


class SizesColumn(TableColumn):
    """Gives Python the pairs of `pairs` as tuples, which is how Pillow gives sizes."""

    origin = "built in"

    def __init__(self, pairs: TableColumn) -> None:
        super().__init__(pairs.name, pairs.dataset, None)
        self._pairs = pairs

    def of_shard(self, shard: int) -> pa.Array:
        return self._pairs.of_shard(shard)

    def take(self, numbers: np.ndarray) -> pa.Array:
        return self._pairs.take(numbers)

    def values(self, numbers: np.ndarray) -> list[Any]:
        if not len(lists := self.take(numbers)):
            return []
        pairs = [*zip(*lists.flatten().flatten().to_numpy().reshape(-1, 2).T.tolist(), strict=True)]
        counts = lists.value_lengths().to_numpy()
        bounds = zip(counts.cumsum().tolist(), counts.tolist(), strict=True)
        return [pairs[stop - count : stop] for stop, count in bounds]
