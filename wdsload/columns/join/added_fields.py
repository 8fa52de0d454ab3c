"""Index rows with the fields of joined pipelines filled in."""

import numpy as np

from wdsload.dataset.dataset import Rows
from wdsload.dataset.reader import DatasetReader
from wdsload.spec.definition import Branch


def joined_cells(
    branch: Branch, numbers: np.ndarray, own: Rows, readers: int = 1
) -> tuple[np.ndarray, np.ndarray | None]:
    """A cell for each of the branch's fields, and each cell's ORIGIN unless all are its own."""
    if not branch.partners:
        return own.cells, None
    from wdsload.columns.catalog import partner_matchers  # which brings pyarrow
    from wdsload.columns.join.merging import merged_cells

    return merged_cells(branch, partner_matchers(branch), numbers, own, readers)


def joined_rows(branch: Branch, numbers: np.ndarray) -> Rows:
    own = DatasetReader(branch.indexed()).rows(numbers)
    return Rows(own.shard, own.keys, joined_cells(branch, numbers, own)[0], branch.fields)
