"""DuckDB's syntax trees, as JSON."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from wdsload.columns.sql.database import query

Node = dict[str, Any]

_TAKES_LAMBDA = re.compile(r"(list_|array_)?(filter|transform|apply|reduce)", re.IGNORECASE)


def parsed(condition: str) -> Node:
    """The tree of a query for the rows that meet it. Nothing is run."""
    return json.loads(_serialized(condition))


def condition_of(tree: Node) -> Node:
    return tree["statements"][0]["node"]["where_clause"]


def printed(tree: Node) -> str:
    return _scalar("json_deserialize_sql(?::JSON)", json.dumps(tree))


def filled(template: str, **parts: Node) -> Node:
    """The expression, with these parts in the places of their names."""
    expression = condition_of(json.loads(_template(template)))
    for node in [node for node in nodes(expression) if "column_names" in node]:
        if part := parts.get(node["column_names"][0]):
            node.clear()
            node |= part
    return expression


def wrap(node: Node, template: str) -> None:
    """Change it into the template, with its old self in the place of `part`."""
    wrapped = filled(template, part=node | {"alias": ""}) | {"alias": node["alias"]}
    node.clear()
    node |= wrapped


def nodes(tree: object) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += reversed(value.values())
        elif isinstance(value, list):
            waiting += reversed(value)


def arguments(function: Node) -> list[Node]:
    """DuckDB 2 wraps them, and DuckDB 1 does not."""
    return function.get("children") or [own["expression"] for own in function.get("arguments", ())]


def lambda_call(node: Node) -> tuple[Node, Node] | None:
    """The list and the lambda, if this is a call such as `list_filter(tags, tag -> tag != '')`."""
    given = arguments(node) if _TAKES_LAMBDA.fullmatch(node.get("function_name", "")) else []
    return (given[0], given[1]) if len(given) > 1 and given[1]["class"] == "LAMBDA" else None


def _serialized(condition: str) -> str:
    return _scalar("json_serialize_sql(?)", f"SELECT __row FROM samples WHERE {condition}")


_template = functools.cache(_serialized)


def _scalar(expression: str, parameter: str) -> str:
    return query(f"SELECT {expression}", parameters=[parameter])[0][0].as_py()
