"""Transforms that draw no numbers, as one call of the kernel from Python code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten

from wdsload.ops.vision.chains.chain import Chain, Refusal, Transform
from wdsload.ops.vision.chains.recognise import extended, jointly_extended
from wdsload.ops.vision.chains.torchvision_rules import CONVERSIONS
from wdsload.ops.vision.deferred.image import Sight, is_rgb, pending_pixels
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.outputs import as_result, numpy_type, style_of

_ONE_SEED = np.zeros(1, np.uint64)
_MOST_SIZES_KEPT = 4096


def in_order(parts: Sequence[Transform], inputs: tuple[Any, ...]) -> Any:
    """As a Compose calls them."""
    for part in parts:
        result: Any = part(*inputs)
        inputs = result if len(inputs) > 1 else (result,)
    return inputs if len(inputs) > 1 else inputs[0]


class Fused:
    """A chain that makes a tensor of an RGB PIL image. Other values get its transforms."""

    def __init__(self, chain: Chain, is_joint: bool = False) -> None:
        self._chain, self._is_joint, self.transforms = chain, is_joint, chain.taken
        self._type, self._style = numpy_type(chain.finish), style_of(chain.finish)
        self._looks: dict[tuple[int, int], Look | None] = {}
        self._passed_on: set[object] = set()  # the kinds of inputs whose targets stay as they are

    def __call__(self, *inputs: Any) -> Any:
        if not self._is_joint:
            tensor = self.tensor_of(inputs[0]) if is_rgb(inputs[0]) else None
            return in_order(self.transforms, inputs) if tensor is None else tensor
        leaves, shape = tree_flatten(inputs)
        kinds = tuple(map(_kind, leaves))
        converted = leaves
        if kinds not in self._passed_on:
            # The transforms convert the targets, beside an image of one pixel.
            others = [Image.new("RGB", (1, 1)) if is_rgb(leaf) else leaf for leaf in leaves]
            converted = tree_flatten(in_order(self.transforms, tree_unflatten(others, shape)))[0]
            if all(is_rgb(old) or old is new for old, new in zip(leaves, converted, strict=True)):
                self._passed_on.add(kinds)
        pairs = zip(leaves, converted, strict=True)
        results = [self.tensor_of(leaf) if is_rgb(leaf) else other for leaf, other in pairs]
        outputs = tree_unflatten(results, shape)
        return outputs if len(outputs) > 1 else outputs[0]

    def tensor_of(self, image: Image.Image) -> Any:
        """None if it is too large for the kernel."""
        pending = pending_pixels(image)
        sight = pending.shared() if pending else Sight.of(np.asarray(image))
        if self._chain.links:
            if (look := self._look_of(image.size)) is None:
                return None
            sight = Sight(sight.origin if sight.look.is_whole else sight.levels(), look)
        size = sight.look.size
        sight.render(out := np.empty(3 * size[0] * size[1], self._type), **self._style)
        return as_result(out, size, self._chain.finish)

    def _look_of(self, size: tuple[int, int]) -> Look | None:
        if size in self._looks:
            return self._looks[size]
        drawing = self._chain.draw(np.array(size)[:, None], _ONE_SEED)
        look = None if drawing.too_large else Look.of_rows(drawing)[0]
        if len(self._looks) < _MOST_SIZES_KEPT:
            self._looks[size] = look
        return look


def _kind(value: object) -> object:
    """All that decides whether a conversion takes a value."""
    return type(value), value.dtype if isinstance(value, torch.Tensor) else is_rgb(value)


def fused(transforms: Sequence[Transform], is_joint: bool) -> list[Transform]:
    """The transforms, with each conversion to a tensor and its normalising as one."""
    parts: list[Transform] = []
    chain = None
    for fn in transforms:
        if longer := chain and _converting(chain, fn, is_joint):
            chain, parts[-1] = longer, Fused(longer, is_joint)
        else:
            chain = _converting(Chain(), fn, is_joint)
            parts.append(Fused(chain, is_joint) if chain else fn)
    return parts


def _converting(chain: Chain, fn: Transform, is_joint: bool) -> Chain | None:
    if type(fn).__name__.removeprefix("Maybe") not in CONVERSIONS:  # timm's are named so
        return None
    try:
        if is_joint:
            (longer,) = jointly_extended([chain], fn, (), has_others=True)
        else:
            longer = extended(chain, fn)
    except Refusal:
        return None
    return longer if longer.is_tensor else None
