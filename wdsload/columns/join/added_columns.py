"""The columns that joins add."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from wdsload.columns import arrays
from wdsload.columns.column import TableColumn
from wdsload.columns.join.matching import Matcher


class _MatchedColumn(TableColumn):
    def __init__(self, name: str, matcher: Matcher) -> None:
        super().__init__(name, matcher.dataset, (matcher.identity, name))
        self._matcher, self.is_local = matcher, matcher.is_local

    def _take_from(self, shard: int, rows: np.ndarray) -> pa.Array:
        self._matcher.rows_in(shard, rows)  # for its error
        return super()._take_from(shard, rows)


class JoinedColumn(_MatchedColumn):
    """A column of a joined table, or a part of its structs."""

    def __init__(self, name: str, matcher: Matcher, path: Sequence[str]) -> None:
        super().__init__(name, matcher)
        self._path, self.origin = path, matcher.name
        matcher.is_used = True

    def check(self) -> None:
        if not self._matcher.is_per_shard:
            self._matcher.column(self._matcher.side(0), self._path)

    def of_shard(self, shard: int) -> pa.Array:
        side, rows, _ = self._matcher.matches(shard)
        if not side.count:
            return pa.nulls(len(rows))
        return arrays.take(self._matcher.column(side, self._path), rows)

    def place(self, number: int) -> str:
        shard = int(self.dataset.starts.searchsorted(number, "right")) - 1
        side, rows, _ = self._matcher.matches(shard)
        if (row := int(rows[number - self.dataset.starts[shard]])) < 0:
            return f"{super().place(number)}, which has no row in {side.name}"
        return side.place(self._path[0], row)


class PartnerColumn(_MatchedColumn):
    """A stored field of a joined pipeline."""

    def __init__(self, column: TableColumn, matcher: Matcher) -> None:
        super().__init__(column.name, matcher)
        self._column, self.is_json = column, column.is_json
        self.origin = f"{column.origin} of {matcher.name}"

    def of_shard(self, shard: int) -> pa.Array:
        is_matched = self._matcher.matches(shard).rows >= 0
        numbers = self.dataset.starts[shard] + np.flatnonzero(is_matched)
        values = self._column.take(self._matcher.partner_numbers(numbers))
        return arrays.take(values, np.where(is_matched, is_matched.cumsum() - 1, -1))

    def place(self, number: int) -> str:
        if (theirs := int(self._matcher.partner_numbers(np.array([number]))[0])) < 0:
            return f"{super().place(number)}, which has no partner in {self._matcher.name}"
        return self._column.place(theirs)
