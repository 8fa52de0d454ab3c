"""SQL conditions. DuckDB parses the text, and only a checked expression on columns is ever run."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.errors import UsageError
from wdsload.plan.bitmap import BitmapBuilder, Kept
from wdsload.plan.selection import Selection
from wdsload.spec.definition import Definition
from wdsload.table import arrays
from wdsload.table.entries import EntryColumn, entry_lots
from wdsload.table.sql import Failure, query

Node = dict[str, Any]  # of DuckDB's syntax tree, as JSON

_STATEMENT = "SELECT __row FROM samples WHERE "
_MAX_LENGTH = 2**22
_REFUSED = {
    "SUBQUERY": "a query of its own",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
_EXAMPLE = "such as \"width >= 256 AND txt != ''\""


class Condition:
    """Tells which of a definition's entries it holds for, from each entry's own values alone."""

    def __init__(self, definition: Definition, text: str) -> None:
        if not isinstance(text, str):
            hint = " For a function, use filter." if callable(text) else ""
            raise UsageError(f"where takes an SQL condition, {_EXAMPLE}, not {text!r}.{hint}")
        self._call = f"where({arrays.shown(text)})"
        self._columns: dict[str, EntryColumn] = {}  # by their names in the statement
        tree = self._parsed(text)
        nodes = list(_nodes(tree["statements"][0]["node"]["where_clause"]))
        # `x -> x > 0` and `json -> 'a'` parse alike, so a column of that name comes first.
        lambdas = (node["lhs"] for node in nodes if node.get("class") == "LAMBDA")
        bound = {name for lhs in lambdas for n in _nodes(lhs) for name in n.get("column_names", ())}
        for node in nodes:
            self._check(node)
            if node.get("class") == "COLUMN_REF":
                try:
                    node["column_names"] = [self._add(definition, ".".join(node["column_names"]))]
                except UsageError as error:
                    if node["column_names"][0] not in bound:
                        hint = " Text goes in 'single quotes'." if '"' in text else ""
                        raise UsageError(f"{self._call}: {error}{hint}") from None
        self._sql = _scalar("json_deserialize_sql(?::JSON)", json.dumps(tree))

    def holds(self, entries: np.ndarray) -> np.ndarray:
        """Those of these entries for which it is true."""
        values = {n: _for_sql(c.take(entries)) for n, c in self._columns.items()}
        try:
            found = query(self._sql, pa.table({"__row": entries, **values}))
        except Failure as error:
            notes = [
                _described(self._columns[name], own, entries, str(error))
                for name, own in values.items()
            ]
            cause = str(error).splitlines()[0].rstrip(".")
            raise UsageError(" ".join([f"{self._call} fails: {cause}.", *notes])) from error
        return found[0].to_numpy()

    def _parsed(self, text: str) -> Node:
        if len(text) > _MAX_LENGTH:
            raise UsageError(
                f"{self._call} is too long. Put a list of ids in a table, and join it."
            )
        try:
            tree = json.loads(_scalar("json_serialize_sql(?)", _STATEMENT + text))
        except (RecursionError, Failure, UnicodeError) as error:
            raise UsageError(f"{self._call} cannot be parsed: {error}") from None
        if tree["error"] and tree.get("error_type") == "parser":
            raise UsageError(f"{self._call} is not an SQL condition: {tree['error_message']}")
        if tree["error"] or "\0" in text or _frame(tree) != _usual_frame():
            raise UsageError(
                f"{self._call} must be one condition, {_EXAMPLE}, with no statement or clause "
                "after it."
            )
        return tree

    def _check(self, node: Node) -> None:
        if what := _REFUSED.get(node.get("class", "")):
            raise UsageError(
                f"{self._call} holds {what}, but a condition sees only one sample's columns. To "
                "use a file or a list of ids, join it first."
            )
        if node.get("class") == "FUNCTION" and node["function_name"].lower() in _unsteady():
            raise UsageError(
                f"{self._call}: {node['function_name']} may give each rank another answer. For a "
                "random part, use split."
            )

    def _add(self, definition: Definition, name: str) -> str:
        for alias, column in self._columns.items():
            if column.name == name:
                return alias
        alias = name
        while alias.lower() in map(str.lower, ["__row", *self._columns]):
            alias += "_"
        self._columns[alias] = EntryColumn(definition, name)
        return alias


def where(definition: Definition, text: str) -> Selection:
    condition, kept = Condition(definition, text), BitmapBuilder(definition.selection.count)
    for entries in entry_lots(definition.selection.count):
        kept.add(condition.holds(entries))
    return Kept(definition.selection, kept.finish())


def _for_sql(values: pa.Array) -> pa.Array:
    """SQL computes in its operands' type, in which the product of two narrow numbers overflows."""
    if pa.types.is_integer(values.type) and values.type.bit_width < 64:
        return values.cast(pa.int64())
    return arrays.without_nan(values)


def _described(column: EntryColumn, values: pa.Array, entries: np.ndarray, error: str) -> str:
    """A column's type, and for text the row that most likely is at fault."""
    note = f"{column.name!r} is {arrays.type_name(values.type)}"
    if values.type != arrays.TEXT or values.null_count == len(values):
        return f"{note}."
    at = pc.index(values, error.split("'")[1]).as_py() if "'" in error else -1
    at = at if at >= 0 else arrays.first_non_number(values)
    return f"{note}: {column.place(int(entries[at]))} has {arrays.shown(values[at].as_py())}."


def _scalar(expression: str, parameter: str) -> str:
    return query(f"SELECT {expression}", parameters=[parameter])[0][0].as_py()


def _nodes(tree: object) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += reversed(value.values())
        elif isinstance(value, list):
            waiting += reversed(value)


def _frame(tree: Node) -> list[Node]:
    """The statements apart from their conditions."""
    return [statement["node"] | {"where_clause": None} for statement in tree["statements"]]


@functools.cache
def _usual_frame() -> list[Node]:
    return _frame(json.loads(_scalar("json_serialize_sql(?)", _STATEMENT + "true")))


@functools.cache
def _unsteady() -> frozenset[str]:
    """Functions whose result does not follow from their arguments."""
    found = query(
        "SELECT function_name FROM duckdb_functions() WHERE function_type IN ('scalar', 'macro') "
        "GROUP BY function_name HAVING starts_with(function_name, 'current_') OR bool_and("
        "stability != 'CONSISTENT' AND function_type = 'scalar' OR "
        "regexp_matches(coalesce(macro_definition, ''), 'current_|sleep|(?i)select '))"
    )
    return frozenset(found[0].to_pylist())
