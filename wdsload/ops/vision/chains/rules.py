"""What the rules of all libraries share. A rule reads one transform and extends a chain by it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torchvision.transforms.v2 import functional

from wdsload.native import Edit
from wdsload.ops.vision.chains import geometry
from wdsload.ops.vision.chains.chain import Chain, Refusal, Transform
from wdsload.ops.vision.chains.drawing import Colour, Step
from wdsload.ops.vision.chains.framing import Frame
from wdsload.ops.vision.chains.steps import Erase, InOrder, Sometimes
from wdsload.ops.vision.chains.warps import Sampling

Extend = Callable[[Chain, Transform], Chain]  # for the transforms that one holds
# The transform is of another library's class, whose attributes only the rule knows.
Rule = Callable[[Chain, Any, Extend], Chain]
Fill = float | Sequence[float] | None
_RESIZING = {"nearest", "nearest-exact", "bilinear", "bicubic", "lanczos", "box"}


def width_height(size: Sequence[int] | int) -> tuple[int, int]:
    sides = [size] if isinstance(size, int) else list(size)
    if len(sides) > 2 or min(sides) < 1:
        raise Refusal("its size is not one or two positive numbers")
    return int(sides[-1]), int(sides[0])


def bounds(pair: Sequence[float]) -> tuple[float, float]:
    low, high = map(float, pair)
    if not np.isfinite([low, high]).all():
        raise Refusal("its range is not finite")
    return low, high


def modes(interpolation: object) -> list[str]:
    """The names of one or several of torchvision's or Pillow's interpolations."""
    if isinstance(interpolation, list | tuple):
        return [name for each in interpolation for name in modes(each)]
    if isinstance(interpolation, int):
        return [Image.Resampling(interpolation).name.lower()]
    return [str(getattr(interpolation, "value", interpolation))]


def colour(chain: Chain, fill: Fill) -> Colour:
    levels = np.ravel(0 if fill is None else fill).tolist()
    if len(levels) not in (1, chain.channels):
        raise Refusal("its fill does not fit the channels")
    if not all(0 <= level <= (0 if chain.is_float else 255) for level in levels):
        raise Refusal("the kernel fills with levels from 0 to 255 only, and floats with 0")
    red, green, blue = map(int, levels * (3 // len(levels)))
    return red, green, blue


def resized(
    chain: Chain, operation: geometry.Framing, interpolation: object, antialias: bool = True
) -> Chain:
    names = modes(interpolation)
    if not set(names) <= _RESIZING:
        raise Refusal("the kernel lacks this interpolation")
    if chain.subject == "mask":
        is_crop = isinstance(operation, geometry.RandomResizedCrop)
        names = ["nearest" if is_crop else mask_filter(names)]
    elif chain.is_tensor and not antialias and not all("nearest" in name for name in names):
        raise Refusal("tensors are resized without antialiasing here")
    elif chain.is_float and names != ["bilinear"]:
        raise Refusal("only bilinear resizing of floats matches the kernel")
    if chain.is_tensor:
        names = [f"tensor-{name}" if "nearest" in name else name for name in names]
    else:
        names = [name.removesuffix("-exact") for name in names]
    return chain.moved_by(Frame(operation, tuple(names)))


def mask_filter(names: list[str]) -> str:
    """Only newer versions of `resize` pass the mode on to a mask."""
    is_heeded = "interpolation" in inspect.signature(functional.resize_mask).parameters
    return "nearest-exact" if is_heeded and names == ["nearest-exact"] else "nearest"


def windowed(
    chain: Chain, operation: geometry.Framing, fill: Fill = 0, padding: str = "constant"
) -> Chain:
    if chain.is_normalised:
        raise Refusal("the kernel crops and pads before Normalize")
    return chain.moved_by(Frame(operation, (), colour(chain, fill), padding))


def recoloured(chain: Chain, step: Step, probability: float = 1) -> Chain:
    if chain.subject == "mask":
        return chain
    if chain.is_float:
        raise Refusal("the kernel edits 8-bit levels, and here they are floats already")
    return chain.then(sometimes(step, probability))


def sometimes(step: Step, probability: float) -> Step:
    return step if probability >= 1 else Sometimes(float(probability), step)


def sampling(chain: Chain, interpolation: object, fill: Fill) -> Sampling:
    if chain.shared_stream is not None:
        raise Refusal("only crops, resizes and flips are built in for several values")
    names = modes(interpolation)
    if not set(names) <= {"nearest", "bilinear", "bilinear" if chain.is_tensor else "bicubic"}:
        raise Refusal("the kernel lacks this interpolation")
    if not chain.is_tensor:
        return Sampling(Edit.AFFINE, tuple(names), colour(chain, fill))
    levels = (-1, 0, 0) if fill is None else colour(chain, fill)
    return Sampling(Edit.TENSOR_AFFINE, tuple(names), levels)


def warped(chain: Chain, step: Step) -> Chain:
    geometry = (*chain.geometry, chain.next_stream)
    return replace(recoloured(chain, step), is_warped=True, geometry=geometry)


def erased(chain: Chain, step: Erase, probability: float) -> Chain:
    """`step.levels` are still values, as the transform would write them at this point."""
    if chain.subject == "mask":
        return chain
    if step.levels is None:
        if not chain.is_float:
            raise Refusal("the kernel writes noise as floats only")
    elif len(step.levels) not in (1, chain.channels):
        raise Refusal("its value does not fit the channels")
    elif not chain.is_float and not all(value in range(256) for value in step.levels):
        raise Refusal("its value is not a level from 0 to 255")
    else:
        levels = np.subtract(step.levels, chain.finish.bias) / chain.finish.scale
        step = replace(step, levels=tuple(levels.tolist()))
    has_noise = chain.has_noise or step.levels is None
    return replace(chain.linked(sometimes(step, probability)), is_erased=True, has_noise=has_noise)


def holding(
    chain: Chain,
    branches: Sequence[Sequence[Transform]],
    extend: Extend,
    combine: Callable[[tuple[Step, ...]], Step],
) -> Chain:
    """Add a step that chooses among branches. None of them may change the kind of the result."""
    ends = []
    for branch in branches:
        end = replace(chain, links=(), is_nested=True, owes_grey=False)
        for fn in branch:
            end = extend(end, fn)
        if end.finish != chain.finish or end.layout:
            raise Refusal("it changes the type or scale of only some results")
        ends.append(end)
    if not any(end.links for end in ends):
        return chain
    step = combine(tuple(InOrder(tuple(link.step for link in end.links)) for end in ends))
    return replace(
        chain.moved_by(step)
        if any(end.geometry != chain.geometry for end in ends)
        else chain.then(step),
        may_turn_over=any(end.may_turn_over for end in ends),
        is_erased=any(end.is_erased for end in ends),
        has_noise=any(end.has_noise for end in ends),
        is_warped=any(end.is_warped for end in ends),
    )


def as_tensor(chain: Chain, dtype: str = "uint8", scale: float = 1) -> Chain:
    if chain.is_tensor:
        raise Refusal("its input is not a PIL image")
    return chain.finished(is_tensor=True, dtype=dtype, scale=(scale,))


def unchanged(chain: Chain, fn: object, extend: Extend) -> Chain:
    return chain
