"""Warn of calls that work, but probably not as their author meant."""

import io
import logging
import re
import types
from collections.abc import Sequence

from wdsload.shards.probe import IMAGE_TYPES, field_type
from wdsload.spec.holdings import held_by, is_library, is_own_generator
from wdsload.spec.stages import Apply, Decode, Slot, Stage, describe

log = logging.getLogger("wdsload")

WEBDATASET_KEYWORDS = "only", "pre", "post", "partial", "handler"
_DENSE_WORD = re.compile(
    r"masks?|seg(map|mentation)?s?|semseg|labels?|labelmap|annotations?|trimap|depth(map)?s?|"
    r"disparity|instances?|semantic|panoptic|segmask"
)
_MASK_TYPES = IMAGE_TYPES - {"jpg", "jpeg"}  # which have neither a palette nor 16 bits
_RANDOM_CLASS = re.compile(r"Rand|Augment|AugMix|Jitter|Elastic|Gaussian")
_PNG_HEAD = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_TIFF_AND_PGM_HEADS = b"II*\0", b"MM\0*", b"P5\n"


def check_decode(stage: Decode, fields: Sequence[str]) -> None:
    for slot in stage.slots:
        if slot.name in WEBDATASET_KEYWORDS:
            log.warning(
                "decode(%s=...) makes a value named %r; it is not webdataset's option. For that, "
                "write decode(wds.Decoder(handlers, %s=...)); otherwise choose another name.",
                *[slot.name] * 3,
            )
    if all(type(each).__name__ == "ImageHandler" for each in stage.handlers):
        for slot in stage.slots or (Slot(field, (field,)) for field in fields):
            if _is_named_like_a_mask(slot):
                _warn_of_mask(slot, "is named like a mask or a depth map")


def check_pictures(slot: Slot, files: Sequence[memoryview]) -> None:
    """`files` are some of the slot's, each of at least 26 bytes."""
    is_unwarned = slot.decoder is None and not _is_named_like_a_mask(slot)
    if is_unwarned and files and all(map(_holds_numbers, files)):
        _warn_of_mask(slot, "holds palette or 16-bit grey images, as a mask or a depth map does")


def _holds_numbers(file: memoryview) -> bool:
    head = bytes(file[:26])
    if head.startswith(_PNG_HEAD):
        bits, colours = head[24:]
        return colours == 3 or (bits, colours) == (16, 0)
    if not head.startswith(_TIFF_AND_PGM_HEADS):
        return False
    from PIL import Image

    try:
        with Image.open(io.BytesIO(file), formats=["TIFF", "PPM"]) as image:
            return image.mode.startswith(("P", "I", "F"))
    except Exception:  # the decoder reports damage, with its sample
        return False


def _is_named_like_a_mask(slot: Slot) -> bool:
    images = [field for field in slot.fields if field_type(field) in _MASK_TYPES]
    words = re.findall("[a-z]+", " ".join([slot.name, *images]).lower())
    return slot.decoder is None and bool(images) and any(map(_DENSE_WORD.fullmatch, words))


def _warn_of_mask(slot: Slot, why: str) -> None:
    fields = ";".join(slot.fields)
    log.warning(
        "%s %s, but is decoded as an 8-bit RGB picture: palette indices become colours, and 16 "
        "bits are scaled to 8. For the stored numbers, decode it as (%r, wdsload.decoders.mask) or "
        "with decoders.raw. If it is a picture, say so with (%r, wdsload.decoders.image()).",
        *(slot, why, fields, fields),
    )


def check_stage(stage: Stage, earlier: Sequence[Stage]) -> None:
    if isinstance(stage, Decode):
        for decoder in (*stage.handlers, *(slot.decoder for slot in stage.slots)):
            check_generators(decoder)
    elif isinstance(stage, Apply):
        check_generators(stage.fn)
        if stage.names:
            _check_shared_draws(stage, earlier)


def check_generators(fn: object) -> None:
    for held in held_by(fn):
        if is_own_generator(held):
            log.warning(
                "%s holds a %s of its own, which wdsload does not seed: each worker and each epoch "
                "would repeat its numbers. Draw from random, numpy.random or torch themselves, "
                "which are seeded for each sample, or make the generator inside the function with "
                "numpy.random.default_rng(random.getrandbits(64)).",
                *(describe(fn), type(held).__name__),
            )
            return


def _check_shared_draws(new: Apply, earlier: Sequence[Stage]) -> None:
    """Two views of one field are meant to differ; an image and its mask are not."""
    slots = (slot for stage in earlier if isinstance(stage, Decode) for slot in stage.slots)
    stored = {slot.name: slot.fields for slot in slots}

    def sources(call: Apply) -> set[object]:
        return {stored.get(name, name) for name in call.names or ()}

    drawing = {id(held): held for held in held_by(new.fn) if _is_random(held)}
    for stage in earlier if drawing else ():
        if isinstance(stage, Apply) and stage.names and not sources(stage) & sources(new):
            shared = next((held for held in held_by(stage.fn) if id(held) in drawing), None)
            if shared is not None:
                names = (*stage.names, *(new.names or ()))
                log.warning(
                    "Two transform calls share %s, but each draws its own random numbers, so %s "
                    "get different crops and flips. For one draw, write transform(%r, fn). For "
                    "separate draws, give each call its own copy.",
                    *(describe(shared), " and ".join(map(repr, names)), names),
                )
                return


def _is_random(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        draws = any(name.lower().startswith("rand") for name in value.__code__.co_names)
        return draws and not is_library(value)
    return callable(value) and bool(_RANDOM_CLASS.search(type(value).__name__))
