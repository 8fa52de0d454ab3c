"""Have torchvision's joint transforms move every value that lies on the image's canvas.

v2 passes arrays on untouched, and plain tensors beside an image. A depth map would stay behind.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsload.errors import UsageError
from wdsload.ops.vision.chains.chain import Transform
from wdsload.ops.vision.chains.recognise import Wrapper, flatten, parts_within
from wdsload.ops.vision.fused import in_order
from wdsload.ops.vision.sizes import Size, size_of
from wdsload.spec.stages import describe

# torch cannot flip or pad the former.
_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.bool: torch.uint8}


class _Layer(tv_tensors.Mask):
    """Moved as a mask is, so that no value is blended. It does not take a mask's fill."""


def moves_pixels(fn: Transform) -> bool:
    """Whether it is, or holds, one of v2's crops, resizes, flips, warps or policies of warps."""
    return _holds(fn, v2.Resize.__module__, v2.RandAugment.__module__)


def _holds(fn: Transform, *modules: str) -> bool:
    homes = (base.__module__ for part in parts_within(fn) for base in type(part).__mro__)
    return isinstance(fn, v2.Transform | Wrapper) and any(home in modules for home in homes)


def called_jointly(fn: Transform, *inputs: Any) -> Any:
    """`fn(*inputs)`. If it moves pixels, so are the arrays and tensors of the image's size."""
    if not (moves_pixels(fn) and any(map(_is_bare, tree_leaves(inputs)))):
        return fn(*inputs)
    parts = flatten(fn, is_joint=True)
    return in_order([partial(_moved, p) if moves_pixels(p) else p for p in parts], inputs)


def _moved(fn: Transform, *inputs: Any) -> Any:
    values, shape = tree_flatten(inputs)
    canvas = next(filter(None, map(size_of, values)), None)
    # Among plain tensors alone, v2 takes the first for the image.
    image = None if any(map(is_image, values)) else next(filter(_is_plain, values), None)
    if image is not None and image.ndim > 1:
        canvas = image.shape[-1], image.shape[-2]
    given = [value if value is image else _as_layer(value, canvas) for value in values]
    if all(map(operator.is_, given, values)):
        return fn(*inputs)
    if _holds(fn, v2.RandAugment.__module__):
        raise UsageError(
            f"{describe(fn)} may rotate, shear or shift the image, but cannot move the array of "
            "its size along with it. Use v2's RandomAffine for both and ColorJitter for the image, "
            "or name only the image if the array is no picture"
        )
    result = fn(*tree_unflatten(given, shape))
    # FiveCrop makes five of each value.
    moved = shape.flatten_up_to(result if len(inputs) > 1 else (result,))
    results = [
        tree_map_only(_Layer, partial(_as_given, given=value, canvas=canvas), own)
        for value, own in zip(values, moved, strict=True)
    ]
    outputs = tree_unflatten(results, shape)
    return outputs if len(inputs) > 1 else outputs[0]


def is_image(value: object) -> bool:
    return isinstance(value, Image.Image | tv_tensors.Image | tv_tensors.Video)


def _is_plain(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, tv_tensors.TVTensor)


def _is_bare(value: object) -> bool:
    return _is_plain(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _has_channels_last(value: Any, canvas: Size | None) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim == 3
    is_first = not is_array and value.shape[:-3:-1] == canvas
    return value.ndim == 3 and value.shape[1::-1] == canvas and not is_first


def _as_layer(value: Any, canvas: Size | None) -> Any:
    """Or the value itself, if it is no array or tensor of that size."""
    if not _is_bare(value):
        return value
    is_array, is_last = isinstance(value, np.ndarray), _has_channels_last(value, canvas)
    if not is_last and value.shape[:-3:-1] != canvas:
        return value
    tensor = torch.from_numpy(value.astype(value.dtype.newbyteorder("="))) if is_array else value
    tensor = tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))
    return (tensor.permute(2, 0, 1) if is_last else tensor).as_subclass(_Layer)


def _as_given(layer: _Layer, given: Any, canvas: Size | None) -> Any:
    tensor = layer.as_subclass(torch.Tensor)
    tensor = tensor.permute(1, 2, 0) if _has_channels_last(given, canvas) else tensor
    if isinstance(given, np.ndarray):
        return np.ascontiguousarray(tensor.numpy(), given.dtype)
    return tensor.to(given.dtype)
