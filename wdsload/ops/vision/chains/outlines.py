"""Reduce a function's source to what it does, in a form that is the same on every Python.

Comments, docstrings, annotations, layout, warnings and the wording of errors are left out.
"""

import ast
import functools
import linecache
import re
import types
from typing import NamedTuple

import xxhash

Dotted = tuple[str, ...]
# A decorator's work shows in the live function.
_UNREAD = "annotation", "returns", "decorator_list", "type_comment", "kind", "ctx"
_REMARKS = ("warnings", "warn"), ("_log_api_usage_once",)
_STATEMENT = re.compile(r"[\w@]")


class Outline(NamedTuple):
    digest: str
    names: list[Dotted]  # that it mentions


@functools.cache
def outline_of(code: types.CodeType) -> Outline:
    """Without a source file, it is that of no function."""
    lines, line = linecache.getlines(code.co_filename), code.co_firstlineno
    try:
        nodes = _functions_at(line, lines, *_paragraph(lines, line - 1))
    except SyntaxError:  # the cut went through a string
        nodes = _functions_at(line, lines, 0, len(lines))
    names: list[Dotted] = []
    text = ascii(_plain(nodes, names))
    return Outline(xxhash.xxh3_64_hexdigest(text.encode()), [*dict.fromkeys(names)])


def _paragraph(lines: list[str], at: int) -> tuple[int, int]:
    """The top-level statements around a line. Whole files take too long to parse."""

    def begins(number: int) -> bool:
        return lines[number - 1] == "\n" and bool(_STATEMENT.match(lines[number]))

    start = next(filter(begins, range(min(at, len(lines) - 1), 0, -1)), 0)
    return start, next(filter(begins, range(at + 1, len(lines))), len(lines))


def _functions_at(line: int, lines: list[str], start: int, stop: int) -> list[ast.AST]:
    return _functions("".join(lines[start:stop])).get(line - start, [])


@functools.lru_cache(4)  # a class's methods come in a row
def _functions(source: str) -> dict[int, list[ast.AST]]:
    """By their first line, which several lambdas may share."""
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found.setdefault(first.lineno, []).append(node)
    return found


def _plain(node: object, names: list[Dotted]) -> object:
    """A syntax tree as lists. The dotted names in it go to `names`."""
    if isinstance(node, list):
        return [_plain(each, names) for each in node if not _is_remark(each)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Raise):
        return "raise"
    if isinstance(node, ast.Assert):
        return "assert", _plain(node.test, names)
    if name := _dotted(node):
        names.append(name)
        return name
    # A later Python adds fields, which are empty for code that an earlier one reads.
    fields = [(f, v) for f, v in ast.iter_fields(node) if f not in _UNREAD and v not in (None, [])]
    return type(node).__name__, [(field, _plain(value, names)) for field, value in fields]


def _dotted(node: ast.AST) -> Dotted:
    if isinstance(node, ast.Attribute):
        return (start := _dotted(node.value)) and (*start, node.attr)
    if isinstance(node, ast.Call) and _dotted(node.func) == ("super",):
        return ("super",)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _is_remark(node: object) -> bool:
    if not isinstance(node, ast.Expr):
        return False
    is_call = isinstance(call := node.value, ast.Call) and _dotted(call.func) in _REMARKS
    return is_call or isinstance(node.value, ast.Constant)
