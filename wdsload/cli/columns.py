"""The columns that `wdsload inspect` lists, with the types and ranges of some samples' values."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsload.cli.reading import read_field, sample_numbers
from wdsload.cli.terminal import say, say_table, shortened
from wdsload.columns.index_cells import media_cells
from wdsload.common.text import leaves
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import NotFoundError
from wdsload.format.media_headers import INTEGER_TYPES, JSON_TYPES, TEXT_TYPES, field_type
from wdsload.spec.definition import Branch, Definition

_LOCAL_SAMPLE, _REMOTE_SAMPLE = 20_000, 2_000
_ROWS_AT_ONCE = 10_000
_LONGEST_VALUE = 2**20
_JOINED_SHARDS = 64  # each costs a table's read
_MOST_COLUMNS, _MOST_SHOWN = 1000, 60
_TYPE_NAMES: dict[type, str] = {str: "text", dict: "object"}


class _Range:
    def __init__(self, origin: str) -> None:
        self.origin, self.values = origin, 0
        self.types: set[str] = set()
        self._ends: dict[bool, list[Any]] = {}  # of texts, and of numbers

    def add(self, values: Sequence[object]) -> None:
        present = [value for value in values if value is not None and value == value]
        self.values += len(present)
        self.types |= {_TYPE_NAMES.get(kind, kind.__name__) for kind in set(map(type, present))}
        texts = [value[:200] for value in present if isinstance(value, str)]
        numbers = [v for v in present if isinstance(v, int | float) and abs(v) < math.inf]
        for is_text, own in (True, texts), (False, numbers):
            if both := [*own, *self._ends.get(is_text, ())]:
                self._ends[is_text] = [min(both), max(both)]

    def facts(self, examined: int) -> dict[str, Any]:
        types = self.types - {"int"} if "float" in self.types else self.types
        low, high = self._ends.get(False) or self._ends.get(True) or (None, None)
        kind, nulls = " or ".join(sorted(types)) or "null", examined - self.values
        return {"type": kind, "min": low, "max": high, "nulls": nulls, "from": self.origin}


def summarize_columns(definition: Definition, limit: int | None) -> dict[str, Any]:
    (branch,), selection = definition.branches, definition.selection
    limit = limit or (_LOCAL_SAMPLE if branch.indexed().is_local else _REMOTE_SAMPLE)
    numbers = np.sort(selection.resolve(sample_numbers(selection.count, limit), 0).number)
    if (branch.joins or _origin_names(branch)) and len(numbers) < selection.count:
        shards = branch.indexed().starts.searchsorted(numbers, "right")
        distinct = np.unique(shards)
        numbers = numbers[np.isin(shards, distinct[sample_numbers(len(distinct), _JOINED_SHARDS)])]
    ranges: dict[str, _Range] = {}
    for first in range(0, len(numbers), _ROWS_AT_ONCE):
        for name, origin, values in _columns(branch, numbers[first : first + _ROWS_AT_ONCE]):
            if name in ranges or len(ranges) < _MOST_COLUMNS:
                found = ranges.setdefault(name, _Range(origin))
                found.add(values if found.origin == origin else ())
    columns = {name: found.facts(len(numbers)) for name, found in ranges.items()}
    return {"columns": columns, "columns_examined": len(numbers)}


def _origin_names(branch: Branch) -> list[str]:
    from wdsload.columns.origins import origin_column

    return [name for name in ("path", "start") if origin_column(name, branch.indexed())]


def _columns(branch: Branch, numbers: np.ndarray) -> Iterator[tuple[str, str, Sequence[object]]]:
    """Single samples are read, where a column proper would read all of each shard."""
    from wdsload.columns.catalog import Catalog

    dataset = branch.indexed()
    rows = DatasetReader(dataset).rows(numbers)
    names = [dataset.shard_name(shard).rpartition("/")[2] for shard in set(rows.shard.tolist())]
    yield "key", "built in", rows.key_list()
    yield "shard", "built in", (names * len(rows))[: len(rows)]
    yield "index", "built in", numbers.tolist()
    for name in ("width", "height", "frames"):
        yield name, "built in", media_cells(rows.cells, rows.fields)[name].tolist()
    catalog = Catalog(branch)
    added = [*catalog.joined_names(), *catalog.defined_names(), *_origin_names(branch)]
    for name in dict.fromkeys(added):
        try:
            yield name, catalog[name].origin, catalog[name].values(numbers)
        except NotFoundError:  # a saved selection outlives its tables
            yield name, "a table that is gone", ()
    for at, field in enumerate(rows.fields):
        if (kind := field_type(field)) in INTEGER_TYPES | JSON_TYPES | TEXT_TYPES:
            parse = (
                json.loads if kind in JSON_TYPES else bytes.decode if kind in TEXT_TYPES else int
            )
            found: dict[str, list[object]] = {}
            for data in read_field(
                dataset, rows[rows.cells["size"][:, at] < _LONGEST_VALUE], field
            ):
                with contextlib.suppress(ValueError, RecursionError):  # `verify` names these
                    for name, value in (
                        leaves(field, parse(data)) if isinstance(data, bytes) else ()
                    ):
                        found.setdefault(name, []).append(value)
            yield from ((name, "stored", values) for name, values in found.items())


def print_columns(summary: dict[str, Any]) -> None:
    def shown(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, float) else shortened(repr(value), 24)

    table = [("column", "type", "range", "nulls", "from")]
    for name, facts in [*summary["columns"].items()][:_MOST_SHOWN]:
        ends = dict.fromkeys(shown(facts[end]) for end in ("min", "max") if facts[end] is not None)
        nulls = f"{facts['nulls']:,}" if facts["nulls"] else ""
        table.append((shortened(name, 40), facts["type"], " to ".join(ends), nulls, facts["from"]))
    if summary["columns_examined"] < summary["samples"]:
        say(f"  Columns are of {summary['columns_examined']:,} random samples; --all reads all.")
    if summary["columns"]:
        say_table(table, "<<<><")
    if (more := len(summary["columns"]) - _MOST_SHOWN) > 0:
        say(f"  (and {more:,} more columns, which --json has)")
