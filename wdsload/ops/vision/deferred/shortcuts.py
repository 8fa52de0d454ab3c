"""torchvision's commonest random transforms, done to a deferred image's look with no step between.

Each draws from torch's generator exactly what its transform would, in the same order and type. So
rewinding the generator still gives a mask or a tensor the same crop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsload import native
from wdsload.native import Edit
from wdsload.ops.user_code.snapshots import AttributeSnapshot
from wdsload.ops.vision.chains.chain import Chain, Refusal, Transform
from wdsload.ops.vision.chains.recognise import (
    extended,
    flatten,
    is_library_transform,
    parts_within,
)
from wdsload.ops.vision.deferred.functionals import FORGETTING
from wdsload.ops.vision.deferred.image import pending_pixels
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.deferred.methods import as_size, is_modest

Shortcut = Callable[[Look, torch.Tensor], Look]  # the tensor is room for one number
_JITTERS = Edit.BRIGHTNESS, Edit.CONTRAST, Edit.SATURATION, Edit.HUE
_SETTINGS = "p scale ratio brightness contrast saturation hue transforms".split()  # noqa: SIM905
_PLAIN = int, float, list, tuple  # a snapshot would miss a change within an array or a ModuleList
_CALLS_TO_WAIT = 64  # reading settings takes long, and code may change them for each sample


def shortcut_of(fn: Transform) -> Shortcut | None:
    """For the settings that `fn` has now, if they and its code are known."""
    make = _MAKERS.get(type(fn).__name__)
    if make is None or not is_library_transform(fn):
        return None
    try:
        extended(Chain(), fn)
    except Refusal:
        return None
    settings = [vars(fn)[name] for name in _SETTINGS if name in vars(fn)]
    is_plain = all(each is None or isinstance(each, _PLAIN) for each in settings)
    return make(fn) if is_plain else None


class Shortened:
    """Neighbouring transforms. Once their settings change, they run themselves for a while."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self.transforms = transforms
        self._settings: AttributeSnapshot | None = None
        self._known: list[Shortcut | None] = [None]
        self._calls_to_wait = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortened, (self.transforms,)

    def __call__(self, value: Any) -> Any:
        if pending_pixels(value) and (image := _taken(self._shortcuts(), value)):
            return image
        for fn in self.transforms:
            value = fn(value)
        return value

    def _shortcuts(self) -> list[Shortcut | None]:
        if self._settings is None or self._settings.have_changed():
            self._known, self._calls_to_wait = [None], _CALLS_TO_WAIT if self._settings else 1
            parts = [part for fn in self.transforms for part in parts_within(fn)]
            self._settings = AttributeSnapshot(parts)
        self._calls_to_wait -= 1
        if not self._calls_to_wait:
            self._known = [*map(shortcut_of, self.transforms)]
        return self._known


def _taken(shortcuts: list[Any], value: object) -> Image.Image | None:
    """None, with nothing drawn, if the transforms must do it themselves."""
    pending = pending_pixels(value)
    if not (pending and all(shortcuts) and as_size(pending.sight.look.size)) or pending.repeats:
        return None
    room = torch.empty(1)
    if room.dtype != torch.float32 or not room.is_cpu:
        return None
    look = before = pending.sight.look
    for shortcut in shortcuts:
        look = shortcut(look, room)
    if look is before:
        return value  # type: ignore[return-value]
    image = pending.relative(pending.shared().origin, look)
    if image.info and any(edit[0] in FORGETTING for edit in look.edits[len(before.edits) :]):
        image.info.clear()
    return image


def _sometimes(change: Callable[[Look], Look]) -> Callable[[Any], Shortcut]:
    def make(fn: Any) -> Shortcut:
        p = float(np.float32(fn.p))
        return lambda look, room: change(look) if room.uniform_().item() < p else look

    return make


def _apply(fn: Any) -> Shortcut | None:
    parts = [shortcut_of(part) for each in fn.transforms for part in flatten(each)]
    shortcuts, p = [*filter(None, parts)], float(np.float32(fn.p))
    if ".v2." not in type(fn).__module__:
        p = math.nextafter(p, math.inf)  # v1 also applies them at p itself

    def apply(look: Look, room: torch.Tensor) -> Look:
        if room.uniform_().item() < p:
            for shortcut in shortcuts:
                look = shortcut(look, room)
        return look

    return apply if all(parts) else None


def _jitter(fn: Any) -> Shortcut | None:
    ranges = [each and tuple(each) for each in (fn.brightness, fn.contrast, fn.saturation, fn.hue)]
    if not all(is_modest(low) and is_modest(high) for low, high in filter(None, ranges)):
        return None

    def jitter(look: Look, room: torch.Tensor) -> Look:
        order = torch.randperm(4).tolist()
        factors = [each and room.uniform_(*each).item() for each in ranges]
        for at in order:
            if ranges[at]:
                look = look.edited(_JITTERS[at], factors[at])
        return look

    return jitter if max(map(abs, fn.hue or [0])) <= 0.5 else None


def _resized_crop(fn: Any) -> Shortcut | None:
    size, mode = as_size(fn.size), getattr(fn.interpolation, "value", fn.interpolation)
    if not (size and fn.antialias and mode in ("bilinear", "bicubic")):
        return None
    logs = fn._log_ratio if hasattr(fn, "_log_ratio") else torch.tensor(fn.ratio).log()
    scale, logs, narrowest, widest = tuple(fn.scale), logs.tolist(), min(fn.ratio), max(fn.ratio)
    filter = native.FILTERS.index(mode)

    def box(width: int, height: int, room: torch.Tensor) -> tuple[int, int, int, int]:
        for _ in range(10):
            area = width * height * room.uniform_(*scale).item()
            ratio = room.uniform_(*logs).exp_().item()
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                top = int(room.random_(0, height - h + 1).item())
                return int(room.random_(0, width - w + 1).item()), top, w, h
        w = round(height * widest) if width / height > widest else width
        h = round(width / narrowest) if width / height < narrowest else height
        return (width - w) // 2, (height - h) // 2, w, h

    def crop(look: Look, room: torch.Tensor) -> Look:
        return look.cropped(*box(*look.size, room)).resized((size[1], size[0]), filter)

    return crop if narrowest <= 1 <= widest else None  # else the last resort may be empty


_MAKERS: dict[str, Callable[[Any], Shortcut | None]] = {
    "RandomResizedCrop": _resized_crop,
    "RandomHorizontalFlip": _sometimes(lambda look: look.flipped(1, 0)),
    "RandomVerticalFlip": _sometimes(lambda look: look.flipped(0, 1)),
    "RandomGrayscale": _sometimes(lambda look: look.edited(Edit.GREY)),
    "RandomApply": _apply,
    "ColorJitter": _jitter,
}
