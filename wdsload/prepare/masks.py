"""Keep masks fitting their images as stages are added: decoded as numbers, and moved together."""

from dataclasses import replace
from typing import Any

from wdsload.dataset.streams import Streams
from wdsload.errors import UsageError
from wdsload.format.media_headers import IMAGE_TYPES, field_type
from wdsload.spec.definition import Branch
from wdsload.spec.stages import Apply, Decode, Slot, describe, slots_of

MASK_FIELD = "mask.png"  # where `pack` stores masks. It lists them in the metadata's "masks".

_FLIPS = {"RandomHorizontalFlip", "RandomVerticalFlip"}
_RANDOM_MOVES = _FLIPS | {
    *("RandomCrop", "RandomResizedCrop", "RandomIoUCrop", "RandomZoomOut", "ScaleJitter"),
    *("RandomResize", "RandomShortestSize", "RandomRotation", "RandomAffine"),
    *("RandomPerspective", "ElasticTransform"),
}


def with_packed_masks(branch: Branch, stage: Decode) -> Decode:
    spellings = (MASK_FIELD,), (f"{MASK_FIELD}?",)
    is_named = any(slot.fields in spellings for slot in stage.slots)
    if stage.handlers or not (is_named or not (stage.slots or isinstance(branch.dataset, Streams))):
        return stage
    datasets = branch.dataset, *(partner.dataset for _, partner in branch.partners)
    if not any(each.metadata.get("masks") == [MASK_FIELD] for each in datasets):
        return stage
    from wdsload.ops.decode.images import mask

    slots = tuple(
        slot._replace(decoder=mask, role="mask")
        if slot.fields in spellings and slot.decoder is None
        else slot
        for slot in stage.slots or slots_of([stage], branch.fields)
    )
    return replace(stage, slots=slots, packed_masks=(MASK_FIELD,))


def check_moved_together(branch: Branch, new: Apply) -> None:
    """Each call draws afresh. That is right for two pictures, but not for one and its target."""
    slots: dict[str, Slot] = {}
    calls = []
    for stage in branch.stages:
        if isinstance(stage, Decode):
            slots = {slot.name: slot for slot in stage.slots if _is_image(slot)}
        elif isinstance(stage, Apply) and stage.names is None:
            slots = {}  # a map can make anything of any name
        elif isinstance(stage, Apply):
            calls.append(stage)

    def targets(call: Apply) -> set[bool]:
        return {slots[name].is_target for name in call.names or () if name in slots}

    if len(own := targets(new)) != 1 or not (move := _random_move(new.fn)):
        return
    for call in calls:
        if targets(call) == {True, False} - own and _random_move(call.fn):
            names = (*(call.names or ()), *(new.names or ()))
            raise UsageError(
                f"Each transform call draws its own random numbers, so {describe(move)} would "
                f"move {' and '.join(map(repr, names))} apart. For one draw, write "
                f"transform({names!r}, fn) with torchvision's v2 transforms. For values that are "
                "meant to move apart, transform one of them in map()."
            )


def _is_image(slot: Slot) -> bool:
    types = {field_type(field.removesuffix("?")) for field in slot.fields}
    return slot.role is not None or (slot.decoder is None and bool(types & IMAGE_TYPES))


def _random_move(fn: Any) -> Any:
    """A transform of torchvision's that is sure to move pixels at random. Other code may not."""
    if not type(fn).__module__.startswith("torchvision."):
        return None
    name, chance = type(fn).__name__, getattr(fn, "p", None)
    if name in _RANDOM_MOVES:
        return None if chance == 0 or (name in _FLIPS and chance == 1) else fn
    return next(filter(None, map(_random_move, getattr(fn, "transforms", ()))), None)
