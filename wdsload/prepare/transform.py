"""`transform`: apply a function to one value, or to several at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.names import check_name, known_names, named_fields
from wdsload.spec.stages import Apply, describe, recorded_names


def transformed(
    definition: Definition, name: Any, fn: Callable[..., Any], threads: bool, record: str | None
) -> Definition:
    check_order("transform", definition)
    names = tuple(name) if isinstance(name, tuple | list) and name else (name,)
    for each in names:
        check_name("transform", each, definition)
    arguments.function("The function of transform", fn)
    stage, shown = Apply(names, fn, threads, record), f"{name!r}, {describe(fn)}"
    if record is not None:
        _check_record(stage, definition)
        shown += f", record={record!r}"
    return definition.with_stage(f"transform({shown})", stage)


def _check_record(stage: Apply, definition: Definition) -> None:
    """`definition` is still without the stage."""
    from wdsload.ops.branch_program import Program

    record = stage.record
    if not isinstance(record, str) or not record or record.startswith("__"):
        raise UsageError(f'record takes a name for the crop, such as "crop", not {record!r}.')
    if definition.batching is not None:
        raise UsageError("record works on samples. Call this transform before batch or bucket.")
    for branch in definition.branches:
        if taken := set(recorded_names(record)).intersection(known_names(branch) or ()):
            raise UsageError(f"record={record!r} would replace {min(taken)!r}. Pick another name.")
        longer = branch._replace(stages=(*branch.stages, stage))
        fields = branch.fields or named_fields(replace(definition, branches=(longer,)))
        Program(longer.stages, fields)  # refuses a chain that cannot tell
