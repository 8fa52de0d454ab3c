"""The columns that `define` adds. Their values are in memory."""

import numpy as np
import pyarrow as pa

from wdsload.columns import arrays
from wdsload.columns.column import TableColumn
from wdsload.dataset.dataset import Dataset
from wdsload.spec.definition import Defined


class DefinedColumn(TableColumn):
    """Null for the samples that the pipeline had left out by then."""

    origin = "define"

    def __init__(self, defined: Defined, dataset: Dataset) -> None:
        super().__init__(defined.name, dataset, None)
        self._defined, self.is_local = defined, True

    def of_shard(self, shard: int) -> pa.Array:
        return self.take(np.arange(*self.dataset.starts[shard : shard + 2]))

    def _parts(self, numbers: np.ndarray) -> tuple[list[pa.Array], None]:
        values, known = self._defined.values, self._defined.numbers
        if known is None:
            rows = np.where(numbers < len(values), numbers, -1)
        else:
            rows = known.searchsorted(numbers)
            rows[known.take(rows, mode="clip") != numbers] = -1
        return [arrays.take(values, rows)], None
