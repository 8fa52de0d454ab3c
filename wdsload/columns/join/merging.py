"""Fill in the cells of joined pipelines' fields beside a sample's own."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from wdsload.columns.builtin import cell_column
from wdsload.columns.column import TableColumn
from wdsload.columns.join.matching import Matcher
from wdsload.dataset.dataset import Rows
from wdsload.dataset.reader import DatasetReader
from wdsload.format.index import CELL
from wdsload.spec.definition import Branch

# Where a field lies. Source 0 is the sample's own shard, and k its branch's k-th joined pipeline.
ORIGIN = np.dtype([("source", "i8"), ("shard", "i8"), ("number", "i8")])


def merged_cells(
    branch: Branch, matchers: Sequence[Matcher], numbers: np.ndarray, own: Rows, readers: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """A cell for each of the branch's fields, and each cell's ORIGIN."""
    fields = branch.fields
    cells, origins = (np.zeros((len(numbers), len(fields)), kind) for kind in (CELL, ORIGIN))
    cells[:, [*map(fields.index, own.fields)]] = own.cells
    for place, (_, partner) in enumerate(branch.partners):
        theirs = matchers[place].partner_numbers(numbers)
        columns = [*map(fields.index, partner.fields)]
        cells[:, columns], origins[:, columns] = np.zeros(1, CELL), np.zeros(1, ORIGIN)
        cells["size"][:, columns] = -1
        matched = np.flatnonzero(theirs >= 0)
        rows = DatasetReader(partner.indexed()).rows(theirs[matched], readers=readers)
        at = matched[:, None], columns
        cells[at], origins["source"][at] = rows.cells, place + 1
        origins["shard"][at], origins["number"][at] = rows.shard[:, None], theirs[matched, None]
    return cells, origins


class MergedColumn(TableColumn):
    """A built-in column that must count the fields of joined pipelines too."""

    origin = "built in"

    def __init__(self, name: str, branch: Branch, matchers: Sequence[Matcher]) -> None:
        super().__init__(name, branch.indexed(), (matchers[-1].identity, "merged", name))
        self._branch, self._matchers = branch, matchers

    def of_shard(self, shard: int) -> pa.Array:
        return self._take_from(shard, np.arange(np.diff(self.dataset.starts[shard : shard + 2])[0]))

    def _take_from(self, shard: int, rows: np.ndarray) -> pa.Array:
        numbers = self.dataset.starts[shard] + rows
        cells, _ = merged_cells(
            self._branch, self._matchers, numbers, DatasetReader(self.dataset).rows(numbers)
        )
        return cell_column(self.name, cells, self._branch.fields)
