"""The fields of a stream, as far as its stages tell before any sample is read."""

from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply, Decode, Tokenize, recorded_names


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
