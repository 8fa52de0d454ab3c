"""SQL conditions. DuckDB parses the text, and only a checked expression on columns is ever run."""

import functools
import logging
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.errors import UsageError
from wdsload.plan.bitmap import BitmapBuilder, Kept
from wdsload.plan.selection import Selection
from wdsload.shards.probe import JSON_TYPES, field_type
from wdsload.spec.definition import Definition
from wdsload.table import arrays, syntax
from wdsload.table.comparisons import ComparedText, compared_texts
from wdsload.table.entries import EntryColumn, entry_lots, quoted
from wdsload.table.sql import Failure, query
from wdsload.table.syntax import Node

_MAX_LENGTH = 2**22
_EXAMINED_DATES = 100
_REFUSED = {
    "SUBQUERY": "a query of its own",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
_EXAMPLE = "such as \"width >= 256 AND txt != ''\""
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Dates whose text sorts otherwise than that of 2024-03-01.
_LOCAL_DATE = (
    rf"^\s*(\d\d?[-/.]\d\d?[-/.](\d\d|\d{{4}})|\d{{4}}[/.]\d\d?[/.]\d\d?"
    rf"|\d\d?[- ]{_MONTH}[- ]\d+|{_MONTH} \d\d?, \d{{4}})($|[ T,])"
)
# What Python and pandas would take: a pattern of the error, one of the condition, and the SQL.
_HABITS = (
    ("aggregates", r"(?i)\b(min|max)\s*\(", "For two values, write least(a, b) or greatest(a, b)."),
    (r"Chained|'[&|~]\(", r"&|~|(?<!\|)\|(?!\|)", "Combine conditions with AND, OR and NOT."),
    ("None", r"\bNone\b", "For a missing value, write IS NULL or IS NOT NULL."),
    ("Referenced column", r"\w\.\w+\(", "Call a function as lower(txt), not as txt.lower()."),
)


class Condition:
    """Tells which of a definition's entries it holds for, from each entry's own values alone."""

    def __init__(self, definition: Definition, text: str) -> None:
        if not isinstance(text, str):
            hint = " For a function, use filter." if callable(text) else ""
            raise UsageError(f"where takes an SQL condition, {_EXAMPLE}, not {text!r}.{hint}")
        self._text = text
        self._call = f"where({arrays.shown(text)})"
        self._columns: dict[str, EntryColumn] = {}  # by their names in the statement
        tree = self._parsed(text)
        self._tree = syntax.condition_of(tree)
        self._texts: dict[pa.Schema, list[ComparedText]] = {}  # a column of nulls has no type
        self._warned: set[str] = set()
        nodes = list(syntax.nodes(self._tree))
        # `x -> x > 0` and `json -> 'a'` parse alike, so a column of that name comes first.
        lambdas = [node["lhs"] for node in nodes if node.get("class") == "LAMBDA"]
        bound = {name for node in syntax.nodes(lambdas) for name in node.get("column_names", ())}
        for node in nodes:
            self._check(node)
            if call := syntax.lambda_call(node):
                call[1]["syntax_type"] = "LAMBDA_KEYWORD"  # DuckDB 2 refuses the arrow
            if node.get("class") == "COLUMN_REF":
                try:
                    node["column_names"] = [self._add(definition, ".".join(node["column_names"]))]
                except UsageError as error:
                    if node["column_names"][0] not in bound:
                        hint = " Text goes in 'single quotes'." if '"' in text else ""
                        hint += self._advice(node["column_names"][0])
                        raise UsageError(f"{self._call}: {error}{hint}") from None
        self._sql = syntax.printed(tree)

    def holds(self, entries: np.ndarray) -> np.ndarray:
        """Those of these entries for which it is true."""
        values = {n: _for_sql(c.take(entries)) for n, c in self._columns.items()}
        samples = pa.table({"__row": entries, **values})
        try:
            if samples.schema not in self._texts:
                texts = compared_texts(self._tree, samples.schema)
                self._texts[samples.schema] = [*dict.fromkeys(texts)]
            for text in self._texts[samples.schema]:
                self._check_text(text, values[text.column], entries)
            found = query(self._sql, samples)
        except Failure as error:
            notes = [
                _described(self._columns[name], own, entries, str(error))
                for name, own in values.items()
            ]
            cause = str(error).splitlines()[0].rstrip(".!")
            message = f"{self._call} fails: {cause}.{self._advice(cause)}"
            raise UsageError(" ".join([message, *notes])) from error
        return found[0].to_numpy()

    def _advice(self, cause: str) -> str:
        return "".join(
            f" {advice}"
            for error, habit, advice in _HABITS
            if re.search(error, cause) and re.search(habit, self._text)
        )

    def _parsed(self, text: str) -> Node:
        if len(text) > _MAX_LENGTH:
            raise UsageError(
                f"{self._call} is too long. Put a list of ids in a table, and join it."
            )
        try:
            tree = syntax.parsed(text)
        except (RecursionError, Failure, UnicodeError) as error:
            raise UsageError(f"{self._call} cannot be parsed: {error}") from None
        if tree["error"] and tree.get("error_type") == "parser":
            cause = tree["error_message"].rstrip(".")
            raise UsageError(f"{self._call} is not an SQL condition: {cause}.{self._advice(cause)}")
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

    def _check_text(self, text: ComparedText, values: pa.Array, entries: np.ndarray) -> None:
        column = self._columns[text.column]
        if text.meets_number and text.is_column:
            raise UsageError(
                f"{self._call} compares text with a number. {_described(column, values, entries)} "
                "Text goes in 'single quotes'. To compare numbers, write "
                f"TRY_CAST({quoted(column.name)} AS DOUBLE), which is null for other text."
            )
        if text.meets_number:
            way_out = "To compare numbers, write TRY_CAST(... AS DOUBLE) around the text."
            if field_type(column.name) in JSON_TYPES:
                way_out = f"A path, as in {column.name}.score, keeps its value's type."
            elif not text.needs_order:  # as text, '1000' is less than '256'
                way_out += " To compare text, put the number in 'single quotes'."
            self._warn(
                column,
                f"compares text made from {column.name!r} with a number, so '003' equals 3. "
                + way_out,
            )
        elif text.is_column and text.needs_order and values.type == arrays.TEXT:
            filled = pc.indices_nonzero(pc.not_equal(values, ""))[:_EXAMINED_DATES]
            is_date = pc.match_substring_regex(values.take(filled), _LOCAL_DATE)
            if is_date.true_count > is_date.false_count:
                at = filled.filter(is_date)[0].as_py()
                self._warn(
                    column,
                    f"compares dates as text, letter by letter: {column.place(int(entries[at]))} "
                    f"has {arrays.shown(values[at].as_py())}. Give their format, as in "
                    f"strptime({quoted(column.name)}, '%d/%m/%Y') > '2024-03-01'.",
                )

    def _warn(self, column: EntryColumn, message: str) -> None:
        if column.name not in self._warned:
            self._warned.add(column.name)
            logging.getLogger("wdsload").warning("%s %s", self._call, message)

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


def _described(column: EntryColumn, values: pa.Array, entries: np.ndarray, error: str = "") -> str:
    """A column's type, and the row that most likely is at fault."""
    note = f"{column.name!r} is {arrays.type_name(values.type)}"
    if values.null_count == len(values):
        return f"{note}."
    is_quoted = "'" in error and values.type == arrays.TEXT
    at = pc.index(values, error.split("'")[1]).as_py() if is_quoted else -1
    at = at if at >= 0 else arrays.first_non_number(values)
    return f"{note}: {column.place(int(entries[at]))} has {arrays.shown(values[at].as_py())}."


def _frame(tree: Node) -> list[Node]:
    """The statements apart from their conditions."""
    return [statement["node"] | {"where_clause": None} for statement in tree["statements"]]


@functools.cache
def _usual_frame() -> list[Node]:
    return _frame(syntax.parsed("true"))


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
