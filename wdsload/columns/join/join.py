"""`join`: add the columns of a table, or the fields of other shards."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from wdsload.columns.catalog import matcher_of
from wdsload.columns.join.matching import SHARD
from wdsload.columns.join.tally import check_matches
from wdsload.columns.reader.files import LIST_HINT
from wdsload.errors import UsageError
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Branch, Definition, Join
from wdsload.spec.stages import Attach
from wdsload.storage import urls


def joined(definition: Definition, given: object, on: object) -> Definition:
    check_order("join", definition)
    definition = replace(definition, branches=unchecked_join(definition.branches, given, on))
    check_matches(definition)
    name = matcher_of(definition.branches[0].joins[-1]).name
    return definition.after(f"join({name!r}, on={on!r})")


def unchecked_join(branches: Sequence[Branch], given: object, on: object) -> tuple[Branch, ...]:
    """Nothing is read yet."""
    other, pairs = _other_side(given), _pairs(on)
    staged = (s for branch in branches for s in branch.stages if not isinstance(s, Attach))
    if isinstance(other, Definition) and any(staged):
        raise UsageError("join a pipeline before decode and the other stages, which pick fields.")
    return tuple(
        branch._replace(joins=(*branch.joins, Join(branch._replace(stages=()), other, pairs)))
        for branch in branches
    )


def table_url(text: str) -> str:
    """So that it means the same in any working directory."""
    path = None if text.startswith(SHARD) else urls.local_path(text)
    return text if path is None else os.path.abspath(os.path.expanduser(path))


def _other_side(given: object) -> "tuple[str, ...] | pa.Table | Definition":
    if isinstance(given, Definition):
        branch, *others = given.branches
        is_done = given.batching or given.tuple_names or given.blend or given.packs or given.groups
        branch.indexed("join")
        if others or is_done or branch.stages or branch.partners:
            raise UsageError(
                "join takes a pipeline as open gives it, or a choice of its samples. Join each "
                "dataset on its own, and decode afterwards."
            )
        return given
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        return (table_url(text),) if SHARD in text else tuple(urls.expand(text))
    if isinstance(given, list | tuple):
        if not any(SHARD in str(each) for each in given):
            return tuple(urls.expand(given))
        if len(given) > 1:
            raise UsageError(f"A pattern with {SHARD} needs a join of its own, not {given!r}.")
        return _other_side(given[0])
    try:
        return pa.table(given)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UsageError(
            "join takes a path, a URL, a pyarrow table, a DataFrame or a pipeline. This "
            f"{type(given).__name__} makes no table: {str(error).rstrip('.')}. {LIST_HINT}"
        ) from error


def _pairs(on: object) -> tuple[tuple[str, str], ...]:
    pairs: list[tuple[object, object]] = []
    if isinstance(on, str):
        pairs = [(on, on)]
    elif isinstance(on, Mapping):
        pairs = list(on.items())
    elif isinstance(on, list | tuple) and sorted(map(str, on)) == ["key", "shard"]:
        pairs = [("shard", "shard"), ("key", "key")]
    elif isinstance(on, list | tuple) and len(on) in (1, 2):
        pairs = [(on[0], on[-1])]
    named = tuple((a, b) for a, b in pairs if isinstance(a, str) and isinstance(b, str))
    if not named or len(named) < len(pairs):
        raise UsageError(
            'on is a column\'s name, ours and theirs as in ("json.uid", "uid"), or a dict of '
            f"several such pairs, not {on!r}."
        )
    return named
