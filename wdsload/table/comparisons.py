"""Find where a condition compares text, which DuckDB would take for a number without a word."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from wdsload.table import syntax
from wdsload.table.sql import Failure, query
from wdsload.table.syntax import Node

_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")
_ORDERING = re.compile("LESS|GREATER|BETWEEN")
_ISO_DATE = re.compile(r'"\d{4}-\d\d-\d\d')


class ComparedText(NamedTuple):
    """One side of a comparison, which is text and no literal."""

    column: str  # the first that it is made from
    is_column: bool
    meets_number: bool
    needs_order: bool  # as `<` does, and a literal such as '2024-03-01'


def compared_texts(condition: Node, schema: pa.Schema) -> Iterator[ComparedText]:
    if not (found := list(_comparisons(condition))):
        return
    tree = syntax.parsed("true")
    sides = [syntax.filled("typeof(side)", side=side) for _, own in found for side in own]
    tree["statements"][0]["node"]["select_list"] = sides
    nulls = pa.table([pa.nulls(1, field.type) for field in schema], schema=schema)
    try:
        types = (column[0].as_py() for column in query(syntax.printed(tree), nulls).columns)
    except Failure:  # running the condition itself says it better
        return
    for node, own in found:
        kinds = [next(types) for _ in own]
        meets_number = any(map(_NUMBER.fullmatch, kinds))
        needs_order = bool(_ORDERING.search(node["type"]) or _ISO_DATE.search(json.dumps(own)))
        for side, kind in zip(own, kinds, strict=True):
            names = [name for part in syntax.nodes(side) for name in part.get("column_names", ())]
            if kind == "VARCHAR" and (columns := [name for name in names if name in schema.names]):
                yield ComparedText(columns[0], "column_names" in side, meets_number, needs_order)


def _comparisons(tree: object) -> Iterator[tuple[Node, list[Node]]]:
    """Each with its sides, in a form whose type can be asked for outside any lambda."""
    inside: set[int] = set()
    for node in syntax.nodes(tree):
        if id(node) in inside:
            continue
        if node.get("syntax_type") == "LAMBDA_KEYWORD":  # a name in it may be no column
            inside |= set(map(id, syntax.nodes(node)))
        elif (call := syntax.lambda_call(node)) and "reduce" not in node["function_name"].lower():
            items, function = call
            first = "list_transform(items, lambda names: side)[1]"
            for inner, sides in _comparisons(function["expr"]):
                parts = {"items": items, "names": function["lhs"]}
                yield inner, [syntax.filled(first, **parts, side=side) for side in sides]
        elif sides := _sides(node):
            yield from ((node, own) for own in _by_item(sides))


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
