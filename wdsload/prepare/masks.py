"""Keep masks fitting their images: decoded as numbers, and moved together."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from wdsload.dataset import stored_facts
from wdsload.errors import UsageError
from wdsload.format.media_headers import IMAGE_TYPES, field_type
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import Apply, Decode, Slot, describe, is_own_code, slots_of

MASK_FIELD = "mask.png"  # where `pack` stores masks. It lists them in the metadata's "masks".

_FLIPS = {"RandomHorizontalFlip", "RandomVerticalFlip"}
_RANDOM_MOVES = _FLIPS | {
    *("RandomCrop", "RandomResizedCrop", "RandomIoUCrop", "RandomZoomOut", "ScaleJitter"),
    *("RandomResize", "RandomShortestSize", "RandomRotation", "RandomAffine"),
    *("RandomPerspective", "ElasticTransform"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
}


def with_packed_masks(branch: Branch, stage: Decode) -> Decode:
    spellings = (MASK_FIELD,), (f"{MASK_FIELD}?",)
    is_named = any(slot.fields in spellings for slot in stage.slots)
    if stage.handlers or not (is_named if stage.slots else branch.fields):
        return stage
    datasets = branch.dataset, *(partner.dataset for _, partner in branch.partners)
    if not any(stored_facts.metadata(each).get("masks") == [MASK_FIELD] for each in datasets):
        return stage
    from wdsload.ops.decode.images import mask

    slots = tuple(
        slot._replace(decoder=mask, role="mask")
        if slot.fields in spellings and slot.decoder is None
        else slot
        for slot in stage.slots or slots_of([stage], branch.fields)
    )
    return replace(stage, slots=slots, packed_masks=(MASK_FIELD,))


def check_masks_fit(definition: Definition) -> None:
    """Each call draws afresh, so the calls that move a mask at random must be those of an image."""
    for branch in definition.branches:
        stages = definition.stages_of(branch)
        for at, stage in enumerate(stages):
            if isinstance(stage, Decode):
                later = [each for each in stages[at:] if isinstance(each, Apply)]
                _check_calls(definition, stage.slots, later)


def _check_calls(definition: Definition, slots: Sequence[Slot], later: Sequence[Apply]) -> None:
    calls = [*itertools.takewhile(lambda call: call.names, later)]  # a map can make anything

    def moves(slot: Slot) -> dict[int, Any]:
        """By call. With a record of a move, later code can follow it."""
        own = (call for call in calls if slot.name in (call.names or ()) and not call.record)
        return {id(call): move for call in own if (move := _random_move(call.fn))}

    def is_mask(slot: Slot) -> bool:
        """Whether it is surely used as one. Other code may only look at it."""
        if not slot.is_target:  # such as an array of depths
            return any(move in of_images for move in moves(slot).values())
        if own := [call for call in calls if slot.name in (call.names or ())]:
            return not all(is_own_code(call.fn) for call in own)
        is_asked_for = slot.name != MASK_FIELD and definition.delivers(slot.name)
        return is_asked_for and len(calls) == len(later)

    images = {slot.name: moves(slot) for slot in slots if _is_image(slot) and not slot.is_target}
    of_images = [move for own in images.values() for move in own.values()]
    pictures = {slot.fields for slot in slots if slot.name in images}  # a copy of one is no mask
    for slot in slots if images else ():
        if slot.fields not in pictures and is_mask(slot) and moves(slot) not in images.values():
            names = next(iter(images)), slot.name
            move = [*moves(slot).values(), *of_images][0]
            raise UsageError(
                f"Each transform call draws its own random numbers, so {describe(move)} would "
                f"move {names[0]!r} and {names[1]!r} apart. For one draw, write "
                f"transform({names!r}, fn) with torchvision's v2 transforms. For values that are "
                "meant to move apart, transform them in map()."
            )


def _is_image(slot: Slot) -> bool:
    types = {field_type(field.removesuffix("?")) for field in slot.fields}
    return slot.role is not None or (slot.decoder is None and bool(types & IMAGE_TYPES))


def _random_move(fn: Any, is_by_chance: bool = False) -> Any:
    """A transform of torchvision's that is sure to move pixels at random. Other code may not."""
    name, chance = type(fn).__name__, getattr(fn, "p", None)
    if is_own_code(fn) or chance == 0:
        return None
    if name in _RANDOM_MOVES:
        return None if name in _FLIPS and chance == 1 and not is_by_chance else fn
    is_by_chance |= name in ("RandomApply", "RandomChoice") and chance != 1
    parts = fn if name == "Sequential" else getattr(fn, "transforms", ())
    moves = (_random_move(part, is_by_chance) for part in parts)
    return next(filter(None, moves), None)
