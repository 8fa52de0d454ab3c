"""The names that a sample has after each stage, and those that the stages ask for."""

from typing import Any

from wdsload.common.arguments import choices
from wdsload.errors import UsageError
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import Apply, Attach, Decode, Tokenize, recorded_names


def check_name(verb: str, name: Any, definition: Definition) -> None:
    """Refuse a name that no sample will have, where that can be told."""
    batching = definition.batching
    if not (batching and (batching.collate or batching.stages)):
        for branch in definition.branches:
            if branch.merging is None:
                _check_in_branch(verb, name, branch)


def _check_in_branch(verb: str, name: Any, branch: Branch) -> None:
    if not isinstance(name, str):
        raise UsageError(
            f'{verb} takes the name of a value first, as in {verb}("image", ...), not '
            f"{type(name).__name__}."
        )
    is_mapped = any(isinstance(each, Apply) and each.names is None for each in branch.stages)
    if name in ("__url__", "__local_path__") and not is_mapped:
        raise UsageError(
            f"{verb}({name!r}): samples do not carry their shard's URL, as webdataset's do, and "
            "errors name the shard already. To tell sources apart, open each on its own and tag "
            "its samples with map()."
        )
    present = known_names(branch)
    wanted = name.split(";") if verb == "to_tuple" else [name]
    if present is None or name.startswith("__") or set(wanted) & set(present):
        return
    is_decoded = any(isinstance(stage, Decode) for stage in branch.stages)
    hint = "" if is_decoded else f' Name it first, as in decode({name}="...").'
    raise UsageError(
        f"{verb}({name!r}): samples have no such value. {choices(name, present)}{hint}"
    )


def known_names(branch: Branch) -> list[str] | None:
    """The names in a sample after the branch's stages; None where that cannot be told."""
    names = list(branch.fields) or None
    for stage in branch.stages:
        if isinstance(stage, Decode):
            names = [name for slot in stage.slots for name in slot.names] or names
        elif isinstance(stage, Apply):
            names = None if stage.names is None else names
            if names is not None and stage.record is not None:
                names += recorded_names(stage.record)
        elif isinstance(stage, Attach):
            names = names and [*names, *stage.names]
        elif names is not None:
            names += [stage.lengths_name, *stage.paddings]
    return names


def named_fields(definition: Definition) -> tuple[str, ...]:
    """The stored fields that a stream's stages ask for by name."""
    batching = definition.batching
    wanted: set[str] = set()
    made: set[str] = set()
    for stage in definition.branches[0].stages:
        if isinstance(stage, Decode):
            found = (each for slot in stage.slots for each in slot.among(()))
            wanted |= {field for slot in found for field in slot.fields}
            if stage.slots:
                break
        elif isinstance(stage, Tokenize):
            wanted |= {stage.name} - made
            made |= {stage.lengths_name, *stage.paddings}
        elif stage.names is None:
            break  # a map can make any name
        else:
            wanted |= set(stage.names) - made
            if isinstance(stage, Apply) and stage.record:
                made.update(recorded_names(stage.record))
    else:
        if not (batching and (batching.collate or batching.stages)):
            wanted |= {each for name in definition.tuple_names or () for each in name.split(";")}
            wanted -= made
    return tuple(sorted(field for field in wanted if not field.startswith("__")))
