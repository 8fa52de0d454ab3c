"""DuckDB parses the user's SQL, and only a checked expression on columns is ever run."""

import functools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays, json_values
from wdsload.columns.catalog import entry_column
from wdsload.columns.entries import EntryColumn, quoted
from wdsload.columns.sql import syntax
from wdsload.columns.sql.comparisons import ComparedText, mended
from wdsload.columns.sql.database import Failure, query
from wdsload.columns.sql.dates import misleading_date
from wdsload.columns.sql.syntax import Node
from wdsload.errors import UsageError
from wdsload.spec.definition import Definition

_MAX_LENGTH = 2**22
_COMPUTED_DATES = 1000  # the rows for which computed text is looked at
_REFUSED = {
    "SUBQUERY": "a query of its own",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
EXAMPLE = "such as \"width >= 256 AND txt != ''\""
_TAKES_JSON = re.compile(r"(?i)json_\w+|to_json|->>")
_READS_JSON = re.compile(r"(?i)(json|list|array|struct)_\w+|to_json|->>|typeof")
# What Python and pandas would take: a pattern of the error, one of the condition, and the SQL.
_HABITS = (
    ("error_on_division", "", "For null there, divide by nullif(x, 0)."),
    ("aggregate", r"(?i)\b(min|max)\s*\(", "For two values, write least(a, b) or greatest(a, b)."),
    (r"Chained|'[&|~]\(", r"&|~|(?<!\|)\|(?!\|)", "Combine conditions with AND, OR and NOT."),
    ("None", r"\bNone\b", "For a missing value, write IS NULL or IS NOT NULL."),
    ("Referenced column", r"\w\.\w+\(", "Call a function as lower(txt), not as txt.lower()."),
    (r"Overflow.*DECIMAL|cast value.*DECIMAL", "", "For more room, write CAST(... AS DOUBLE)."),
)


class Expression:
    """A value for each of a definition's entries, from that entry's own columns alone.

    `call` names it in messages. The `values` of a condition are the entries for which it is true.
    """

    def __init__(self, definition: Definition, text: str, call: str, is_condition: bool) -> None:
        self._text, self._call, self._is_condition = text, call, is_condition
        self._kind = "condition" if is_condition else "expression"
        self._columns: dict[str, EntryColumn] = {}  # by their names in the statement
        self._tree = self._parsed(text)
        # By the columns' types, which differ where some entries have only nulls.
        self._statements: dict[pa.Schema, tuple[str, list[ComparedText]]] = {}
        nodes = list(syntax.nodes(syntax.condition_of(self._tree)))
        self._takes_json = any(_TAKES_JSON.fullmatch(n.get("function_name", "")) for n in nodes)
        # `x -> x > 0` and `json -> 'a'` parse alike, so a column of that name comes first.
        lambdas = [node["lhs"] for node in nodes if node.get("class") == "LAMBDA"]
        bound = {name for node in syntax.nodes(lambdas) for name in node.get("column_names", ())}
        for node in nodes:
            self._check(node)
            if found := syntax.lambda_call(node):
                found[1]["syntax_type"] = "LAMBDA_KEYWORD"  # DuckDB 2 refuses the arrow
            if node.get("class") == "COLUMN_REF":
                try:
                    node["column_names"] = [self._add(definition, ".".join(node["column_names"]))]
                except UsageError as error:
                    if node["column_names"][0] not in bound:
                        hint = " Text goes in 'single quotes'." if '"' in text else ""
                        hint += self._advice(node["column_names"][0])
                        raise UsageError(f"{self._call}: {error}{hint}") from None

    def values(self, entries: np.ndarray) -> pa.Array:
        values = {name: self._for_sql(own.take(entries)) for name, own in self._columns.items()}
        samples = pa.table({"__row": entries, **values})
        try:
            if samples.schema not in self._statements:
                self._check_json(samples)
                self._statements[samples.schema] = mended(
                    self._tree, samples.schema, self._is_condition
                )
            sql, texts = self._statements[samples.schema]
            for text in texts:
                self._check_text(text, samples, entries)
            found = query(sql, samples)
        except Failure as error:
            notes = [
                _described(self._columns[name], own, entries, str(error))
                for name, own in values.items()
            ]
            line = str(error).splitlines()[0].rstrip(".!")  # which may quote a sample's text
            cause = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
            message = f"{self._call} fails: {cause}.{self._advice(cause)}"
            raise UsageError(" ".join([message, *notes])) from error
        if not (self._is_condition or np.array_equal(found[0], entries)) or found.num_columns > 2:
            raise UsageError(f"{self._call} must give one value for each sample.")
        return arrays.plain(found.columns[-1])

    def _for_sql(self, values: pa.Array) -> pa.Array:
        # SQL computes in its operands' type, in which the product of two narrow numbers overflows.
        if pa.types.is_integer(values.type) and values.type.bit_width < 64:
            return values.cast(pa.int64())
        if pa.types.is_decimal256(values.type):  # which DuckDB lacks
            return arrays.as_floats(values)
        values = values if self._takes_json else json_values.as_structs(values, is_exact=False)
        if values.type == arrays.DOCUMENTS:
            return pa.json_(arrays.TEXT).wrap_array(values.storage)
        return arrays.without_nan(values)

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
            raise UsageError(
                f"{self._call} is not an SQL {self._kind}: {cause}.{self._advice(cause)}"
            )
        if tree["error"] or "\0" in text or _frame(tree) != _usual_frame():
            raise UsageError(
                f"{self._call} must be one {self._kind}, {EXAMPLE}, with no statement or "
                "clause after it."
            )
        return tree

    def _check(self, node: Node) -> None:
        if what := _REFUSED.get(node.get("class", "")):
            raise UsageError(
                f"{self._call} holds {what}, but it may see only one sample's columns. To "
                "use a file or a list of ids, join it first."
            )
        if node.get("class") == "FUNCTION" and node["function_name"].lower() in _unsteady():
            raise UsageError(
                f"{self._call}: {node['function_name']} may give each rank another answer. For a "
                "random part, use split."
            )

    def _check_json(self, samples: pa.Table) -> None:
        """DuckDB hands JSON to a function of text, which would see its brackets and quotes."""
        documents = [
            [field.name] for field in samples.schema if isinstance(field.type, pa.JsonType)
        ]
        for node in syntax.nodes(self._tree) if documents else ():
            if node.get("class") == "FUNCTION" and not _READS_JSON.fullmatch(node["function_name"]):
                for name in (each.get("column_names") for each in syntax.arguments(node)):
                    if name in documents:
                        column = quoted(self._columns[name[0]].name)
                        raise UsageError(
                            f"{self._call} would look at the JSON text of {column}, whose values "
                            f"have no one type. Write json_array_length({column}) for a list's "
                            f"length, ({column}->>'$') for a text, or json_type({column})."
                        )

    def _check_text(self, text: ComparedText, samples: pa.Table, entries: np.ndarray) -> None:
        column, values = self._columns[text.column], samples[text.column].chunk(0)
        if text.meets_number:
            are_whole = pc.all(pc.match_substring_regex(values, r"^\s*\d*\s*$")).as_py()
            raise UsageError(
                f"{self._call} compares text with a number. {_described(column, values, entries)} "
                "Text goes in 'single quotes'. To compare numbers, write TRY_CAST("
                f"{quoted(column.name)} AS {'HUGEINT' if are_whole else 'DOUBLE'}), which is null "
                "for other text."
            )
        if not text.is_ordered and not text.meets_iso_date:
            return
        if text.computed:
            try:
                values = query(text.computed, samples[:_COMPUTED_DATES])[0].combine_chunks()
            except Failure:  # the condition may guard it
                return
        if (at := misleading_date(values, text.meets_iso_date)) is not None:
            raise UsageError(
                f"{self._call} would compare dates as text, letter by letter: "
                f"{column.place(int(entries[at]))} has {arrays.shown(values[at].as_py())}. Give "
                f"their format, as in strptime({quoted(column.name)}, '%d/%m/%Y') > '2024-03-01'."
            )

    def _add(self, definition: Definition, name: str) -> str:
        for alias, column in self._columns.items():
            if column.name == name:
                return alias
        alias = name
        while alias.lower() in map(str.lower, ["__row", *self._columns]):
            alias += "_"
        self._columns[alias] = entry_column(definition, name)
        return alias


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
