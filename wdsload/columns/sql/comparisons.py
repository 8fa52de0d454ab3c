"""Mend the comparisons in a condition that DuckDB would get wrong without a word.

It ranks NaN above every number, rounds text that meets a whole number, and orders text by letter.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

from wdsload.columns.sql import syntax
from wdsload.columns.sql.database import Failure, query
from wdsload.columns.sql.syntax import Node

_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")
_FLOATS = "DOUBLE", "FLOAT"
_ORDERING = re.compile("LESS|GREATER|BETWEEN")
_ISO_DATE = re.compile(r'"\d{4}-\d\d-\d\d')
# Their arguments may stay NaN: they give it back, or they ask for it.
_PASS_NAN_ON = frozenset("+-*/%") | {"abs", "sqrt", "round", "isnan", "isinf", "isfinite"}

_Scope = Callable[[Node], Node]  # gives an expression a form that stands outside any lambda


class ComparedText(NamedTuple):
    """One side of a comparison, which is text and no literal."""

    column: str  # the first that it is made from
    computed: str | None  # a query for its values, unless it is the column itself
    meets_number: bool
    is_ordered: bool  # as by `<`
    meets_iso_date: bool  # a literal such as '2024-03-01'


def mended(tree: Node, schema: pa.Schema, is_condition: bool) -> tuple[str, list[ComparedText]]:
    """The statement for columns of these types, and the texts whose values must be looked at.

    It selects the rows that meet a condition, or else all rows with the expression's values.
    """
    tree = json.loads(json.dumps(tree))
    scoped = list(_scoped(syntax.condition_of(tree), lambda node: node))
    comparisons = [(n, own, scope) for n, scope in scoped for own in _by_item(_sides(n))]
    passing = (n for n, _ in scoped if n.get("function_name", "").lower() in _PASS_NAN_ON)
    passed_on = {id(argument) for node in passing for argument in syntax.arguments(node)}
    computed = [(n, scope) for n, scope in scoped if _is_computed(n) and id(n) not in passed_on]
    asked = computed + [(side, scope) for _, own, scope in comparisons for side in own]
    kinds = _types(asked, schema)

    texts, casts = [], []
    for node, own, scope in comparisons:
        numbers = [kind for side in own if _NUMBER.fullmatch(kind := kinds.get(id(side), ""))]
        for side in own:
            names = [name for part in syntax.nodes(side) for name in part.get("column_names", ())]
            columns, kind = [n for n in names if n in schema.names], kinds.get(id(side), "")
            is_column = bool(columns) and "column_names" in side
            if numbers and (kind == "JSON" or (kind == "VARCHAR" and names and not is_column)):
                casts.append((side, next((k for k in _FLOATS if k in numbers), "DECIMAL(38, 18)")))
            elif kind == "VARCHAR" and columns:
                sql = None if is_column else _selecting([scope(side)])
                by = bool(_ORDERING.search(node["type"])), bool(_ISO_DATE.search(json.dumps(own)))
                texts.append(ComparedText(columns[0], sql, bool(numbers), *by))
    for side, kind in casts:
        syntax.wrap(side, f"CAST(part AS {kind})")
    _make_nan_null([node for node, _ in computed if kinds.get(id(node)) in _FLOATS], kinds)
    for node, _ in scoped:
        if node.get("function_name", "").lower() == "isnan":
            syntax.wrap(node, "coalesce(part, true)")  # since a column's NaN has become null
    values = [syntax.filled("__row"), syntax.condition_of(tree)]
    return syntax.printed(tree) if is_condition else _selecting(values), [*dict.fromkeys(texts)]


def _make_nan_null(floats: list[Node], kinds: dict[int, str]) -> None:
    done: set[int] = set()
    for node in reversed(floats):  # inner ones first
        nan = f"'nan'::{kinds[id(node)]}"
        if done.isdisjoint(map(id, syntax.nodes(node))):
            syntax.wrap(node, f"nullif(part, {nan})")
        else:  # nullif is faster, but holds its argument twice, which would double at each level
            syntax.wrap(node, "list_filter([part], lambda __x: NOT isnan(__x))[1]")
        done.add(id(node))


def _is_computed(node: Node) -> bool:
    if node.get("class") == "CAST":
        return node["child"]["class"] != "CONSTANT"
    return node.get("class") == "FUNCTION"


def _types(asked: list[tuple[Node, _Scope]], schema: pa.Schema) -> dict[int, str]:
    """By the id of each expression. If one has no type, running the condition will say why."""
    nulls = pa.table([pa.nulls(1, field.type) for field in schema], schema=schema)
    typed = [syntax.filled("typeof(part)", part=scope(node)) for node, scope in asked]
    try:
        found = query(_selecting(typed), nulls).columns if asked else []
    except Failure:
        if len(asked) == 1:
            return {}
        half = len(asked) // 2
        return _types(asked[:half], schema) | _types(asked[half:], schema)
    return {id(node): kind[0].as_py() for (node, _), kind in zip(asked, found, strict=True)}


def _selecting(expressions: list[Node]) -> str:
    tree = syntax.parsed("true")
    tree["statements"][0]["node"]["select_list"] = expressions
    return syntax.printed(tree)


def _scoped(tree: Node, scope: _Scope) -> Iterator[tuple[Node, _Scope]]:
    """Each expression, before those inside it."""
    inside: set[int] = set()
    for node in syntax.nodes(tree):
        if id(node) in inside or "class" not in node:
            continue
        if node.get("syntax_type") == "LAMBDA_KEYWORD":  # a name in it may be no column
            inside |= set(map(id, syntax.nodes(node)))
            continue
        yield node, scope
        if (call := syntax.lambda_call(node)) and "reduce" not in node["function_name"].lower():
            yield from _scoped(call[1]["expr"], _in_lambda(call[0], call[1]["lhs"], scope))


def _in_lambda(items: Node, names: Node, outer: _Scope) -> _Scope:
    first = "list_transform(items, lambda names: part)[1]"
    return lambda part: outer(syntax.filled(first, items=items, names=names, part=part))


def _by_item(sides: list[Node]) -> Iterator[list[Node]]:
    """Tuples, as in `(shard, key) = ('a', 3)`, are compared item by item."""
    if all(side.get("function_name") == "row" for side in sides):
        for items in zip(*map(syntax.arguments, sides), strict=False):
            yield from _by_item([*items])
    else:
        yield sides


def _sides(node: Node) -> list[Node]:
    if node.get("class") == "COMPARISON":
        return [node["left"], node["right"]]
    if node.get("class") == "BETWEEN":
        return [node["input"], node["lower"], node["upper"]]
    if node.get("function_name", "").lower() == "nullif":
        return syntax.arguments(node)
    if node.get("type") not in ("COMPARE_IN", "COMPARE_NOT_IN"):
        return []
    # A list may be long, so its literals are typed together.
    literals = [side for side in node["children"] if side["class"] == "CONSTANT"]
    others = [side for side in node["children"] if side["class"] != "CONSTANT"]
    together = syntax.filled("coalesce(NULL, NULL)") | {"children": literals}
    return [*others, together] if literals else others
