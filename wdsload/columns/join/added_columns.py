"""The columns that joins add."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from wdsload.columns import arrays
from wdsload.columns.builtin import cell_column
from wdsload.columns.column import TableColumn
from wdsload.columns.join.added_fields import joined_rows
from wdsload.spec.definition import Branch

if TYPE_CHECKING:
    from wdsload.columns.join.matching import Joined


class _MatchedColumn(TableColumn):
    def __init__(self, name: str, joined: "Joined") -> None:
        super().__init__(name, joined.dataset, (joined.identity, name))
        self._joined, self.is_local = joined, joined.is_local

    def _take_from(self, shard: int, rows: np.ndarray) -> pa.Array:
        self._joined.rows_in(shard, rows)  # for its error
        return super()._take_from(shard, rows)


class JoinedColumn(_MatchedColumn):
    """A column of a joined table, or a part of its structs."""

    def __init__(self, name: str, joined: "Joined", path: Sequence[str]) -> None:
        super().__init__(name, joined)
        self._path, self.origin = path, joined.name
        joined.is_used = True

    def check(self) -> None:
        if not self._joined.is_per_shard:
            self._joined.column(self._joined.side(0), self._path)

    def of_shard(self, shard: int) -> pa.Array:
        side, rows, _ = self._joined.matches(shard)
        if not side.count:
            return pa.nulls(len(rows))
        return arrays.take(self._joined.column(side, self._path), rows)

    def place(self, number: int) -> str:
        shard = int(self.dataset.starts.searchsorted(number, "right")) - 1
        side, rows, _ = self._joined.matches(shard)
        if (row := int(rows[number - self.dataset.starts[shard]])) < 0:
            return f"{super().place(number)}, which has no row in {side.name}"
        return side.place(self._path[0], row)


class PartnerColumn(_MatchedColumn):
    """A stored field of a joined pipeline."""

    def __init__(self, column: TableColumn, joined: "Joined") -> None:
        super().__init__(column.name, joined)
        self._column, self.is_json = column, column.is_json
        self.origin = f"{column.origin} of {joined.name}"

    def of_shard(self, shard: int) -> pa.Array:
        is_matched = self._joined.matches(shard).rows >= 0
        numbers = self.dataset.starts[shard] + np.flatnonzero(is_matched)
        values = self._column.take(self._joined.partner_numbers(numbers))
        return arrays.take(values, np.where(is_matched, is_matched.cumsum() - 1, -1))

    def place(self, number: int) -> str:
        if (theirs := int(self._joined.partner_numbers(np.array([number]))[0])) < 0:
            return f"{super().place(number)}, which has no partner in {self._joined.name}"
        return self._column.place(theirs)


class MergedColumn(TableColumn):
    """A built-in column that must count the fields of joined pipelines too."""

    origin = "built in"

    def __init__(self, name: str, branch: Branch) -> None:
        super().__init__(name, branch.indexed(), (branch.joins[-1].joined.identity, "merged", name))
        self._branch = branch

    def of_shard(self, shard: int) -> pa.Array:
        return self._take_from(shard, np.arange(np.diff(self.dataset.starts[shard : shard + 2])[0]))

    def _take_from(self, shard: int, rows: np.ndarray) -> pa.Array:
        found = joined_rows(self._branch, self.dataset.starts[shard] + rows)
        return cell_column(self.name, found.cells, found.fields)
