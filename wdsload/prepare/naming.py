"""Check the names that stages use against the fields and values that will be there."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wdsload.common.arguments import choices, function
from wdsload.dataset.streams import Streams
from wdsload.errors import UsageError
from wdsload.format.tar.grouping import LAST_DOT_ADVICE
from wdsload.ops.decode.handlers import (
    WholeDecoder,
    check_no_unpickler,
    is_decoder,
    is_pickle,
    without_pickles,
)
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import (
    Apply,
    Attach,
    Decode,
    Padding,
    Slot,
    Stage,
    Tokenize,
    recorded_names,
)

_WEBDATASET_KEYWORDS = "only", "pre", "post", "partial", "handler"


def decode_stage(handlers: Sequence[Any], names: Mapping[str, Any], allow_pickle: bool) -> Decode:
    if handlers and isinstance(names.get("only"), str):
        raise UsageError(
            "decode(only=...) would make a value named 'only'. For webdataset's option, write "
            "decode(wds.Decoder(handlers, only=...)); for a value, choose another name."
        )
    slots = tuple(_slot(name, wanted) for name, wanted in names.items())
    if not allow_pickle:
        for given in (*handlers, *(slot.decoder for slot in slots)):
            check_no_unpickler(given)
        handlers = [without_pickles(each) if is_decoder(each) else each for each in handlers]
    return Decode(slots, tuple(map(_handler, handlers)), bool(allow_pickle))


def _slot(name: str, wanted: Any) -> Slot:
    fields, decoder = wanted if isinstance(wanted, tuple) and len(wanted) == 2 else (wanted, None)
    if not isinstance(fields, str) or not (decoder is None or callable(decoder)):
        hint = f" For webdataset's option, write decode(wds.Decoder(handlers, {name}=...))."
        raise UsageError(
            f'decode({name}=...) takes field names such as "jpg;png", or those and a function of '
            f"the bytes, not {wanted!r}.{hint if name in _WEBDATASET_KEYWORDS else ''}"
        )
    if name.startswith("__"):
        raise UsageError(f"decode({name}=...): names that start with __ are the loader's own.")
    spelt = (field.strip().lower().removeprefix(".") for field in fields.split(";"))
    return Slot(name, tuple(spelt), decoder, role=getattr(decoder, "slot_role", None))


def _handler(given: Any) -> Any:
    if is_decoder(given):
        return WholeDecoder(given)
    if not isinstance(given, str):
        function("A handler of decode", given)
        return given
    from webdataset.autodecode import imagehandler, imagespecs

    if given.lower() not in imagespecs:
        raise UsageError(
            f"{given!r} is not one of webdataset's image formats ({', '.join(imagespecs)}). To "
            f"pick a field, name it: decode(image={given!r})."
        )
    return imagehandler(given.lower())


def check_decode(stage: Decode, branch: Branch) -> None:
    from wdsload.ops.decode.fields import pickle_refusal

    if any(isinstance(earlier, Decode) for earlier in branch.stages):
        raise UsageError("decode was called twice. Name all the values in one call.")
    if _are_attached(branch.stages):
        _check_not_hidden(stage, branch.stages)
        branch = branch._replace(stages=())
    present = known_names(branch)
    for slot in stage.slots:
        found = slot.among(present or ())
        if present is not None and not set(found[0].fields) & set(present):
            problem = (
                f"decode({slot.name}={';'.join(slot.fields)!r}): {branch.dataset.name} has no such "
                f"field. {choices(slot.fields[0], present)}"
            )
            advice = None
            if any(field.rpartition(".")[2] in slot.fields for field in present):
                problem += " A field's name is all that follows the first dot of its file's name."
                advice = LAST_DOT_ADVICE
            elif any(slot.fields[0] in join.joined.names for join in branch.joins):
                problem += f" For the joined column, use attach({slot.name}={slot.fields[0]!r})."
            if found[0].if_absent != "none":
                raise UsageError(problem, advice)
            logging.getLogger("wdsload").warning("%s So it is always None.", problem)
        for field in (field for each in found for field in each.fields):
            if is_pickle(field) and slot.decoder is None and not stage.allow_pickle:
                raise pickle_refusal(field)


def _are_attached(stages: Sequence[Stage]) -> bool:
    return all(isinstance(stage, Attach) for stage in stages)


def with_stage(stages: tuple[Stage, ...], stage: Stage) -> tuple[Stage, ...]:
    """`decode` goes before `attach`, so that it still picks the fields to read."""
    goes_first = isinstance(stage, Decode) and _are_attached(stages)
    return (stage, *stages) if goes_first else (*stages, stage)


def _check_not_hidden(stage: Decode, earlier: Sequence[Stage]) -> None:
    for attach in (each for each in earlier if isinstance(each, Attach)):
        for name, column in zip(attach.names, attach.columns, strict=True):
            for slot in stage.slots:
                if name in slot.fields and name not in (slot.name, column):
                    raise UsageError(
                        f"decode({slot.name}={name!r}) would read the stored field, not the "
                        f"attached value. Write attach({slot.name}={column!r}) in its place."
                    )


def attach_stage(branch: Branch, columns: Sequence[str], named: Mapping[str, str]) -> Attach:
    from wdsload.columns.catalog import Catalog

    catalog, pairs = Catalog(branch), [*zip(columns, columns, strict=True), *named.items()]
    if not pairs:
        raise UsageError('attach needs columns, as in attach("cls", score="json.similarity").')
    for name, column in pairs:
        catalog[column].check()
        if name.startswith("__") or (name in named and name in columns):
            raise UsageError(f"attach: {name!r} is given twice, or is a name of the loader's own.")
    return Attach(tuple(n for n, _ in pairs), tuple(c for _, c in pairs), len(branch.joins))


def check_name(method: str, name: Any, branch: Branch) -> None:
    if not isinstance(name, str):
        raise UsageError(
            f'{method} takes the name of a value first, as in {method}("image", ...), not '
            f"{type(name).__name__}."
        )
    is_mapped = any(isinstance(each, Apply) and each.names is None for each in branch.stages)
    if name in ("__url__", "__local_path__") and not is_mapped:
        raise UsageError(
            f"{method}({name!r}): samples do not carry their shard's URL, as webdataset's do, and "
            "errors name the shard already. To tell sources apart, open each on its own and tag "
            "its samples with map()."
        )
    present = known_names(branch)
    wanted = name.split(";") if method == "to_tuple" else [name]
    if present is None or name.startswith("__") or set(wanted) & set(present):
        return
    is_decoded = any(isinstance(stage, Decode) for stage in branch.stages)
    hint = "" if is_decoded else f' Name it first, as in decode({name}="...").'
    raise UsageError(
        f"{method}({name!r}): samples have no such value. {choices(name, present)}{hint}"
    )


def check_record(stage: Apply, definition: Definition) -> None:
    """`definition` is still without the stage."""
    from wdsload.ops.program import Program

    record = stage.record
    if not isinstance(record, str) or not record or record.startswith("__"):
        raise UsageError(f'record takes a name for the crop, such as "crop", not {record!r}.')
    if definition.batching is not None:
        raise UsageError("record works on samples. Call this transform before batch or bucket.")
    for branch in definition.branches:
        if taken := set(recorded_names(record)).intersection(known_names(branch) or ()):
            raise UsageError(f"record={record!r} would replace {min(taken)!r}. Pick another name.")
        longer = branch._replace(stages=(*branch.stages, stage))
        fields = branch.dataset.fields
        if isinstance(branch.dataset, Streams):
            fields = named_fields(replace(definition, branches=(longer,)))
        Program(longer.stages, fields)  # refuses a chain that cannot tell


def check_padding(branches: Sequence[Branch]) -> None:
    paddings: dict[str, Padding] = {}
    for stage in (stage for branch in branches for stage in branch.stages):
        for name, own in stage.paddings.items() if isinstance(stage, Tokenize) else ():
            if (first := paddings.setdefault(name, own)).value != own.value:
                how = f"with different ids ({first.value} and {own.value})"
            elif first.is_left != own.is_left:
                how = "on different sides"
            else:
                continue
            raise UsageError(
                f"The parts of this mix pad {name!r} {how}. Use one tokenizer, or give each its "
                "own name with into=."
            )


def known_names(branch: Branch) -> list[str] | None:
    """The names in a sample after the branch's stages; None where that cannot be told."""
    names: list[str] | None = None
    if not isinstance(branch.dataset, Streams):
        names = list(branch.fields) or None
    for stage in branch.stages:
        if isinstance(stage, Decode):
            names = [slot.name for slot in stage.slots] or names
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
