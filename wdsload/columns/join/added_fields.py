"""Index rows with the fields of joined pipelines filled in."""

import numpy as np

from wdsload.dataset.dataset import Rows
from wdsload.format.index import CELL
from wdsload.spec.definition import Branch

# Where a field lies. Source 0 is the sample's own shard, and k its branch's k-th joined pipeline.
ORIGIN = np.dtype([("source", "i8"), ("shard", "i8"), ("number", "i8")])


def joined_cells(
    branch: Branch, numbers: np.ndarray, own: Rows, readers: int = 1
) -> tuple[np.ndarray, np.ndarray | None]:
    """A cell for each of the branch's fields, and each cell's ORIGIN unless all are its own."""
    if not (partners := branch.partners):
        return own.cells, None
    fields = branch.fields
    cells, origins = (np.zeros((len(numbers), len(fields)), kind) for kind in (CELL, ORIGIN))
    cells[:, [*map(fields.index, own.fields)]] = own.cells
    for source, (join, partner) in enumerate(partners, 1):
        theirs, columns = join.joined.partner_numbers(numbers), [*map(fields.index, partner.fields)]
        cells[:, columns], origins[:, columns] = np.zeros(1, CELL), np.zeros(1, ORIGIN)
        cells["size"][:, columns] = -1
        matched = np.flatnonzero(theirs >= 0)
        rows = partner.indexed().rows(theirs[matched], readers=readers)
        at = matched[:, None], columns
        cells[at], origins["source"][at] = rows.cells, source
        origins["shard"][at], origins["number"][at] = rows.shard[:, None], theirs[matched, None]
    return cells, origins


def joined_rows(branch: Branch, numbers: np.ndarray) -> Rows:
    own = branch.indexed().rows(numbers)
    return Rows(own.shard, own.keys, joined_cells(branch, numbers, own)[0], branch.fields)
