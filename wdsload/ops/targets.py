"""Move masks, boxes and key points as their image was moved, by torchvision's own functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from wdsload.ops.chains.chain import Transform
from wdsload.ops.chains.drawing import Move
from wdsload.ops.chains.torchvision_rules import fill_for
from wdsload.ops.sizes import size_of

_TARGETS = tv_tensors.Mask, tv_tensors.BoundingBoxes, tv_tensors.KeyPoints


def can_follow(others: Sequence[object], images: Sequence[Image.Image]) -> bool:
    """Whether each is a target of the images' size, or something that v2 passes on untouched."""
    targets = [each for each in others if type(each) in _TARGETS]
    foreign = tv_tensors.TVTensor | np.ndarray | Image.Image
    is_known = sum(isinstance(each, foreign) for each in others) == len(targets)
    return is_known and len({size_of(each) for each in (*images, *targets)}) == 1


def converts(fn: Transform) -> bool:
    """Whether it changes a target's type."""
    is_for_all = type(fn) in (v2.ToPureTensor, v2.ConvertImageDtype)
    return is_for_all or isinstance(getattr(fn, "dtype", None), dict)


def follow(value: Any, moves: Sequence[Move], row: int, taken: Sequence[Transform]) -> object:
    if type(value) not in _TARGETS:
        return value
    for move in moves:
        for at in np.flatnonzero(move.rows == row).tolist():
            value = _moved(value, move, at)
    for fn in filter(converts, taken):
        value = fn(value)
    return value


def _moved(value: torch.Tensor, move: Move, at: int) -> torch.Tensor:
    views, fn = move.views, move.transform
    size = views.out[::-1, at].tolist()
    if type(fn) in (v2.RandomHorizontalFlip, v2.RandomVerticalFlip):
        value = functional.horizontal_flip(value) if views.flip[0, at] else value
        return functional.vertical_flip(value) if views.flip[1, at] else value
    if type(fn) is v2.RandomResizedCrop:
        box = *views.crop_at[::-1, at].tolist(), *views.crop[::-1, at].tolist()
        return functional.resized_crop(value, *box, size, fn.interpolation)  # type: ignore[attr-defined]
    if type(fn) is v2.CenterCrop:
        return functional.center_crop(value, size)
    if type(fn) not in (v2.RandomCrop, v2.Pad):
        return functional.resize(value, size, fn.interpolation)  # type: ignore[attr-defined]
    corner, image = views.window_at[:, at], views.image[:, at]
    before, after = (-corner).clip(0), (corner + views.out[:, at] - image).clip(0)
    if before.any() or after.any():
        margins = [*before.tolist(), *after.tolist()]
        value = functional.pad(value, margins, fill_for(fn, type(value)), fn.padding_mode)  # type: ignore[attr-defined]
    if size_of(value) != (size[1], size[0]):
        value = functional.crop(value, *corner.clip(0)[::-1].tolist(), *size)
    return value
