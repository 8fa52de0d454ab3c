"""`decode`: which fields to keep, and how each becomes a value."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from wdsload.common import arguments
from wdsload.common.arguments import choices
from wdsload.errors import UsageError
from wdsload.format.media_headers import (
    AUDIO_TYPES,
    IMAGE_TYPES,
    JSON_TYPES,
    TEXT_TYPES,
    VIDEO_TYPES,
    field_type,
)
from wdsload.format.tar.grouping import LAST_DOT_ADVICE
from wdsload.ops.decode.handlers import (
    WholeDecoder,
    check_no_unpickler,
    is_decoder,
    is_pickle,
    without_pickles,
)
from wdsload.prepare.extensions import with_other_extensions
from wdsload.prepare.masks import with_packed_masks
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.names import known_names
from wdsload.spec.stages import Attach, Decode, Slot, describe

_WEBDATASET_KEYWORDS = "only", "pre", "post", "partial", "handler"
_KINDS = IMAGE_TYPES, VIDEO_TYPES, AUDIO_TYPES, TEXT_TYPES, JSON_TYPES, frozenset({"npy", "npz"})


def decoded(
    definition: Definition, handlers: Sequence[Any], names: Mapping[str, Any], allow_pickle: bool
) -> Definition:
    check_order("decode", definition)
    stage = _stage(handlers, names, allow_pickle)
    branches = tuple(_added(stage, branch) for branch in definition.branches)
    shown = [each if isinstance(each, str) else describe(each) for each in handlers]
    shown += [f"{slot.name}={';'.join(slot.fields)!r}" for slot in stage.slots]
    return definition.after(f"decode({', '.join(shown)})", branches=branches)


def _stage(handlers: Sequence[Any], names: Mapping[str, Any], allow_pickle: bool) -> Decode:
    if handlers and isinstance(names.get("only"), str):
        raise UsageError(
            "decode(only=...) would make a value named 'only'. For webdataset's option, write "
            "decode(wds.Decoder(handlers, only=...)); for a value, choose another name."
        )
    slots = _with_views([_slot(name, wanted) for name, wanted in names.items()])
    made = [name for slot in slots for name in slot.names]
    for slot in slots:
        for name in slot.names[1:]:
            if made.count(name) > 1:
                raise UsageError(f"decode would make two values named {name!r}. Rename one.")
            if any("*" in field for field in slot.fields):
                raise UsageError(f"A list of fields cannot make {name!r}. Name each field.")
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


def _with_views(slots: list[Slot]) -> tuple[Slot, ...]:
    """A field that one kind of decoder takes again, as for a second piece, gives its next view."""

    def is_alike(one: Slot, other: Slot) -> bool:
        return type(one.decoder) is type(other.decoder) and bool({*one.fields} & {*other.fields})

    return tuple(
        slot._replace(view=sum(is_alike(slot, earlier) for earlier in slots[:at]))
        for at, slot in enumerate(slots)
    )


def _handler(given: Any) -> Any:
    if is_decoder(given):
        return WholeDecoder(given)
    if not isinstance(given, str):
        arguments.function("A handler of decode", given)
        return given
    from webdataset.autodecode import imagehandler, imagespecs

    if given.lower() not in imagespecs:
        raise UsageError(
            f"{given!r} is not one of webdataset's image formats ({', '.join(imagespecs)}). To "
            f"pick a field, name it: decode(image={given!r})."
        )
    return imagehandler(given.lower())


def _added(stage: Decode, branch: Branch) -> Branch:
    if any(isinstance(earlier, Decode) for earlier in branch.stages):
        raise UsageError("decode was called twice. Name all the values in one call.")
    attaches = [earlier for earlier in branch.stages if isinstance(earlier, Attach)]
    if len(attaches) < len(branch.stages):
        _check_fields(stage, branch)
        return branch.with_stage(stage)
    # It goes before `attach`, so that it still picks the fields to read.
    _check_not_hidden(stage, attaches)
    _check_fields(stage, branch._replace(stages=()))
    stage = with_other_extensions(branch, with_packed_masks(branch, stage))
    return branch._replace(stages=(stage, *attaches))


def _check_fields(stage: Decode, branch: Branch) -> None:
    from wdsload.ops.decode.fields import pickle_refusal

    present = known_names(branch)
    for slot in stage.slots:
        found = slot.among(present or ())
        is_absent = present is not None and not set(found[0].fields) & set(present)
        if is_absent and found[0].if_absent == "unlisted" and _may_be_empty(slot, present or ()):
            continue
        if present is not None and is_absent:
            problem = (
                f"decode({slot.name}={';'.join(slot.fields)!r}): {branch.dataset.name} has no such "
                f"field. {choices(slot.fields[0], present)}"
            )
            advice = None
            if any(field.rpartition(".")[2] in slot.fields for field in present):
                problem += " A field's name is all that follows the first dot of its file's name."
                advice = LAST_DOT_ADVICE
            elif branch.joins and _is_joined(slot.fields[0], branch):
                problem += f" For the joined column, use attach({slot.name}={slot.fields[0]!r})."
            if found[0].if_absent == "unlisted":
                problem += f" If none is to be expected, write {slot.fields[0] + '?'!r}."
            if found[0].if_absent != "none":
                raise UsageError(problem, advice)
            logging.getLogger("wdsload").warning("%s So it is always None.", problem)
        for field in (field for each in found for field in each.fields):
            if is_pickle(field) and slot.decoder is None and not stage.allow_pickle:
                raise pickle_refusal(field)


def _may_be_empty(slot: Slot, present: Sequence[str]) -> bool:
    """A pattern that matches nothing is a typo if its type is unknown, or the data has its kind."""
    stored = set(map(field_type, present))
    for pattern in (each for each in slot.fields if not each.endswith("?")):
        wanted = field_type(pattern).lstrip("*")
        kind = next((each for each in _KINDS if wanted in each), None)
        if kind is None or kind & stored:
            return False
    return True


def _is_joined(name: str, branch: Branch) -> bool:
    from wdsload.columns.catalog import matcher_of

    return any(name in matcher_of(join).names for join in branch.joins)


def _check_not_hidden(stage: Decode, attaches: Sequence[Attach]) -> None:
    for attach in attaches:
        for name, column in zip(attach.names, attach.columns, strict=True):
            for slot in stage.slots:
                if name in slot.fields and name not in (slot.name, column):
                    raise UsageError(
                        f"decode({slot.name}={name!r}) would read the stored field, not the "
                        f"attached value. Write attach({slot.name}={column!r}) in its place."
                    )
