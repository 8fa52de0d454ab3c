"""`batch`: how many samples make a step, and what puts them together."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.prepare.to_tuple import TupleCollate
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Batching, Definition
from wdsload.spec.stages import describe

Collate = Callable[[list[Any]], Any]
Size = int | Callable[[Hashable], int]


def batched(
    definition: Definition,
    size: int | None,
    global_size: int | None,
    drop_last: bool,
    collate: Collate | None,
    tuples: bool,
) -> Definition:
    check_order("batch", definition)
    if callable(size) or callable(global_size):
        raise UsageError("batch takes a number; only bucket takes a function for its size.")
    given, shown = checked_batching("batch", size, global_size, drop_last, collate)
    assert isinstance(given, int)
    batching = Batching(given, global_size is not None, bool(drop_last), collate)
    if not tuples:
        return definition.after(f"batch({shown})", batching=batching)
    batching = replace(batching, collate=TupleCollate(collate, definition.tuple_names))
    return definition.after(f"batch({shown}, tuples=True)", batching=batching, tuple_names=None)


def checked_batching(
    verb: str, size: Size | None, global_size: Size | None, drop_last: bool, collate: Collate | None
) -> tuple[Size, str]:
    """The size that was given, and the arguments as a pipeline shows them."""
    name, given = ("size", size) if global_size is None else ("global_size", global_size)
    if given is None or (size is not None and global_size is not None):
        raise UsageError(f"{verb} needs either size (on each rank) or global_size.")
    given = given if callable(given) else arguments.whole(name, given, 1)
    shown = f"{name}={describe(given) if callable(given) else given}"
    shown += ", drop_last=True" if drop_last else ""
    if collate is not None:
        arguments.function("collate", collate)
        shown += f", collate={describe(collate)}"
    return given, shown


def check_has_batch(definition: Definition, world: int) -> None:
    if definition.count == 0:
        raise UsageError(
            "This pipeline has no samples, so its loader would give no batch. Print the pipeline, "
            "and correct the choice that keeps none. If it may be empty, write `if len(pipeline):` "
            "before load."
        )
    sizes = definition.global_sizes(world)
    pairs = zip(definition.entry_buckets, sizes, strict=True)
    if definition.drop_last and definition.count and all(own.count < size for own, size in pairs):
        raise UsageError(
            f"drop_last leaves no batch: the {definition.count:,} samples fill no global batch of "
            f"{min(sizes):,}. Use a smaller size, or drop_last=False."
        )
