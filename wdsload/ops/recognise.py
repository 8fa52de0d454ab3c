"""Find the prefix of a torchvision chain that one kernel call can do.

Only exact classes count: a subclass may do anything.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from wdsload.ops import geometry
from wdsload.plan.hashing import uniform

_FILTERS = {"nearest", "tensor-nearest-exact", "bilinear", "bicubic", "lanczos", "box"}
_UNKNOWN = "only torchvision's crops, resizes, flips and conversions are built in"


def flatten(fn: Callable[[Any], Any]) -> list[Callable[[Any], Any]]:
    if type(fn) in (v1.Compose, v2.Compose):
        return [inner for part in fn.transforms for inner in flatten(part)]  # type: ignore[attr-defined]
    if type(fn) is torch.nn.Sequential:
        return [inner for part in fn for inner in flatten(part)]
    return [fn]


def class_name(fn: Any) -> str | None:
    """The name of the torchvision transform that `fn` is exactly an instance of."""
    name = type(fn).__name__
    return name if type(fn) in (getattr(v1, name, None), getattr(v2, name, None)) else None


@dataclass
class Chain:
    """Recognised transforms, folded into one view and one affine map of the levels."""

    is_array: bool = False  # of a uint8 array: then only the conversions are recognised
    taken: list[Callable[[Any], Any]] = field(default_factory=list)
    refusal: str | None = None  # why the next transform was not taken
    operations: list[geometry.Operation] = field(default_factory=list)
    filter: str = "bilinear"
    channels: int = 3
    fill: int = 0
    is_tensor: bool = False
    is_image: bool = False  # a tv_tensors.Image, which later v2 transforms treat differently
    scale: np.ndarray | None = None  # None: the result is uint8
    bias: np.ndarray | None = None
    _is_normalised: bool = False

    def take(self, fn: Callable[[Any], Any]) -> bool:
        """Add `fn` if that keeps the chain within one kernel call."""
        if self.refusal is None:
            name = class_name(fn)
            rule = _CONVERSIONS.get(name) or (None if self.is_array else _GEOMETRY.get(name))
            self.refusal = rule(self, fn) if rule else _UNKNOWN
        if self.refusal is None:
            self.taken.append(fn)
        return self.refusal is None

    def views(self, cells: np.ndarray, seeds: np.ndarray, name: str) -> np.ndarray:
        views = geometry.Views(cells["width"], cells["height"])
        for number, operation in enumerate(self.operations):
            operation.apply(
                views,
                lambda which, rows, number=number: uniform(seeds[rows], name, number, which),  # type: ignore[misc]
            )
        return views.table()

    def finishes_like(self, other: "Chain | None") -> bool:
        def finish(chain: "Chain") -> tuple[Any, ...]:
            affine = (None if part is None else part.tolist() for part in (chain.scale, chain.bias))
            return chain.is_array, chain.is_tensor, chain.channels, chain.filter, *affine

        return other is not None and finish(self) == finish(other)

    def _has(self, *kinds: type) -> bool:
        return any(isinstance(operation, kinds) for operation in self.operations)

    def _flip(self, fn: Any) -> str | None:
        self.operations.append(geometry.Flip(int("Vertical" in type(fn).__name__), fn.p))
        return None

    def _resize(self, fn: Any) -> str | None:
        if not all(isinstance(operation, geometry.Flip) for operation in self.operations):
            return "the kernel resizes once, before any other crop"
        mode = getattr(fn.interpolation, "value", fn.interpolation)
        if self.is_tensor and (mode == "nearest" or not fn.antialias):
            return "tensors are resized without antialiasing here"
        if self.scale is not None and mode != "bilinear":
            return "only bilinear resizing of floats matches the kernel"
        if mode == "nearest-exact":
            mode = "tensor-nearest-exact" if self.is_tensor else "nearest"
        if mode not in _FILTERS or fn.size is None:
            return "the kernel lacks this interpolation or kind of size"
        sides = [fn.size] if isinstance(fn.size, int) else list(fn.size)
        if type(fn).__name__ == "RandomResizedCrop":
            operation: geometry.Operation = geometry.RandomResizedCrop(
                _width_height(sides), tuple(fn.scale), tuple(fn.ratio)
            )
        elif len(sides) == 1 and (fn.max_size is None or fn.max_size > sides[0]):
            operation = geometry.Resize(sides[0], fn.max_size)
        elif fn.max_size is None:
            operation = geometry.Resize(_width_height(sides))
        else:
            return "its max_size does not fit its size"
        self.operations.append(operation)
        self.filter = mode
        return None

    def _crop(self, fn: Any) -> str | None:
        if self._has(geometry.CenterCrop, geometry.RandomCrop) or self._is_normalised:
            return "the kernel crops once, before Normalize"
        size = _width_height(fn.size)
        if type(fn).__name__ == "CenterCrop":
            self.operations.append(geometry.CenterCrop(size))
            return None
        if fn.padding_mode != "constant" or not isinstance(fn.fill, int):
            return "the kernel pads with one constant level only"
        if fn.fill and (self.scale is not None or not 0 <= fn.fill <= 255):
            return "the kernel pads with a level from 0 to 255 only"
        padding = [fn.padding or 0] if isinstance(fn.padding or 0, int) else list(fn.padding)
        left, top, right, bottom = padding * (4 // len(padding))
        if type(fn) is v2.RandomCrop:  # it stores left, right, top, bottom
            top, right = right, top
        self.fill = fn.fill
        self.operations.append(
            geometry.RandomCrop(size, (left, top), (right, bottom), fn.pad_if_needed)
        )
        return None

    def _grey(self, fn: Any) -> str | None:
        if fn.num_output_channels != 1 or self._is_normalised:
            return "the kernel makes one grey channel, before Normalize"
        self.channels = 1
        return None

    def _to_tensor(self, fn: Any) -> str | None:
        name = type(fn).__name__
        if (self.is_tensor and name != "ToImage") or (self.is_array and name == "PILToTensor"):
            return "its input is not a PIL image"
        self.is_tensor, self.is_image = True, name == "ToImage"
        if name == "ToTensor":
            self.scale, self.bias = np.array([1 / 255]), np.zeros(1)
        return None

    def _to_dtype(self, fn: Any) -> str | None:
        if not self.is_tensor:
            return "its input is not a tensor"
        if fn.dtype is torch.uint8 and self.scale is None:
            return None
        if fn.dtype is not torch.float32:
            return "the kernel writes uint8 and float32 only"
        if self.scale is None:
            step = 1 / 255 if getattr(fn, "scale", True) else 1.0
            self.scale, self.bias = np.array([step]), np.zeros(1)
        return None

    def _normalise(self, fn: Any) -> str | None:
        if self.scale is None or self.bias is None:
            return "its input is not a float tensor"
        mean, std = (np.array(torch.as_tensor(v).tolist()).reshape(-1) for v in (fn.mean, fn.std))
        if not {len(mean), len(std)} <= {1, self.channels} or not std.all():
            return "its mean and std do not fit the image"
        self.scale, self.bias = np.broadcast_arrays(self.scale / std, (self.bias - mean) / std)
        self._is_normalised = True
        return None

    def _to_pure_tensor(self, fn: Any) -> str | None:
        self.is_image = False
        return None

    def _rgb(self, fn: Any) -> str | None:
        return None if self.channels == 3 else "it follows Grayscale"


def _width_height(size: Sequence[int]) -> tuple[int, int]:
    return int(size[-1]), int(size[0])


_Rule = Callable[[Chain, Any], str | None]
_CONVERSIONS: dict[str | None, _Rule] = {
    "ToTensor": Chain._to_tensor,
    "ToImage": Chain._to_tensor,
    "PILToTensor": Chain._to_tensor,
    "ToDtype": Chain._to_dtype,
    "ConvertImageDtype": Chain._to_dtype,
    "Normalize": Chain._normalise,
    "ToPureTensor": Chain._to_pure_tensor,
}
_GEOMETRY: dict[str | None, _Rule] = {
    "RandomResizedCrop": Chain._resize,
    "Resize": Chain._resize,
    "CenterCrop": Chain._crop,
    "RandomCrop": Chain._crop,
    "RandomHorizontalFlip": Chain._flip,
    "RandomVerticalFlip": Chain._flip,
    "Grayscale": Chain._grey,
    "RGB": Chain._rgb,
}
