"""`wdsload.compile` of Hugging Face's image processors. ViT's and CLIP's use the kernel.

They turn an image into an array before they resize it, so a deferred image alone saves little.
They draw no numbers, so the kernel stands in for one that gives its results, whatever the version.
"""

import functools
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsload.errors import UsageError
from wdsload.ops.user_code.snapshots import AttributeSnapshot
from wdsload.ops.vision.chains import geometry, rules
from wdsload.ops.vision.chains.chain import Chain, Refusal, Transform
from wdsload.ops.vision.chains.known_code import ChangedCode
from wdsload.ops.vision.chains.recognise import check_unpatched, parts_within
from wdsload.ops.vision.deferred.image import is_rgb
from wdsload.ops.vision.fused import Fused
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply

_BASE = "transformers.image_processing_base"
_CLASSES = {
    f"transformers.models.{model.lower()}.image_processing_{prefix}{model.lower()}"
    f".{model}ImageProcessor{suffix}"
    for model in ("ViT", "CLIP")
    for prefix, suffix in (("", ""), ("pil_", "Pil"))
}


def is_processor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(_BASE), "ImageProcessingMixin", ()))


class CompiledProcessor:
    """The kernel serves `(images, return_tensors="pt")`. Any other call gets the processor."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.__name__ = processor, f"compile({type(processor).__name__})"
        self._compiled: tuple[AttributeSnapshot, Fused | None] | None = None
        self._tried: tuple[AttributeSnapshot, bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledProcessor, (self.processor,)

    def __call__(self, images: Any, *others: Any, **options: Any) -> Any:
        listed = images if isinstance(images, list | tuple) else [images]
        is_plain = not others and options == {"return_tensors": "pt"}
        if is_plain and listed and all(map(is_rgb, listed)) and (fused := self._fused()):
            tensors = [*map(fused.tensor_of, listed)]
            if all(each is not None and each.shape == tensors[0].shape for each in tensors):
                pixels = torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]
                return _features({"pixel_values": pixels})
        return self.processor(images, *others, **options)

    @property
    def to_tensors(self) -> Transform:
        """As `transform` calls it."""
        return functools.partial(self, return_tensors="pt")

    def chain(self) -> Chain:
        """Or a Refusal."""
        kind = type(self.processor)
        if f"{kind.__module__}.{kind.__qualname__}" not in _CLASSES:
            raise Refusal("only ViT's and CLIP's processors are built in")
        check_unpatched(self.processor, "transformers")
        try:
            chain = _chain(self.processor)
            if self._tried is None or self._tried[0].have_changed():
                self._tried = AttributeSnapshot([self.processor]), _agrees(self.processor, chain)
        except (AttributeError, TypeError, ValueError) as error:
            raise Refusal(f"its settings are unusual ({error})") from None
        if not self._tried[1]:
            changed = ChangedCode(kind.__name__, "its results differ from the kernel's")
            changed.tell()
            raise changed
        return chain

    def _fused(self) -> Fused | None:
        if self._compiled is None or self._compiled[0].have_changed():
            try:
                self._compiled = AttributeSnapshot([self.processor]), Fused(self.chain())
            except Refusal:
                self._compiled = AttributeSnapshot([self.processor]), None
        return self._compiled[1]


def as_features(pixels: torch.Tensor) -> Any:
    """What a processor gives for one image, from its chain's result."""
    return _features({"pixel_values": pixels[None]})


def processed_names(definition: Definition) -> set[str]:
    """The values that a compiled processor makes, row by row."""
    stages = (stage for branch in definition.branches for stage in branch.stages)
    return {
        stage.names[0]
        for stage in stages
        if isinstance(stage, Apply) and stage.names
        if CompiledProcessor in map(type, parts_within(stage.fn))
    }


def joined_features(name: str, rows: Any) -> Any:
    """What a processor gives for all the images of a batch, unless later code changed its rows."""
    if not (isinstance(rows, list) and {*map(type, rows)} == {sys.modules[_BASE].BatchFeature}):
        return rows
    joined: dict[str, Any] = {}
    for key, first in rows[0].items():
        parts = [row[key] for row in rows]
        if not isinstance(first, torch.Tensor):
            joined[key] = [item for part in parts for item in part]
        elif len({part.shape[1:] for part in parts}) == 1:
            joined[key] = torch.cat(parts)
        else:
            raise UsageError(
                f"The processor of {name!r} gives {key!r} of different sizes within a batch. To "
                f"let it pad them, call it after batch(): transform({name!r}, lambda images: "
                'processor(images, return_tensors="pt")).'
            )
    return _features(joined)


def _features(values: dict[str, Any]) -> Any:
    return sys.modules[_BASE].BatchFeature(values)


def _agrees(processor: Any, chain: Chain) -> bool:
    """On noise, in which another filter or a shift by one pixel shows."""
    noise = np.random.default_rng(0).integers(64, 192, (317, 260, 3), np.uint8)
    level = torch.tensor(chain.finish.scale, device="cpu").abs().reshape(-1, 1, 1)
    for image in map(Image.fromarray, (noise, noise[:37, :50])):
        ours, theirs = Fused(chain).tensor_of(image), processor(image, return_tensors="pt")
        if ours is None or [*theirs] != ["pixel_values"]:
            return False
        pixels = theirs["pixel_values"]
        is_alike = (pixels.shape, pixels.dtype) == (ours[None].shape, ours.dtype)
        if not is_alike or ((pixels - ours).abs() / level).mean() > 0.5:
            return False
    return True


def _chain(processor: Any) -> Chain:
    size = {name: side for name, side in vars(processor.size).items() if side}
    is_usual = processor.do_resize and processor.do_rescale and processor.resample in (2, 3)
    if not is_usual or processor.do_pad or processor.device or processor.input_data_format:
        raise Refusal("its settings are unusual")
    if size.keys() == {"shortest_edge"}:
        resize, least = geometry.Resize(size["shortest_edge"]), [size["shortest_edge"]] * 2
    elif size.keys() == {"width", "height"}:
        least = [size["width"], size["height"]]
        resize = geometry.Resize((least[0], least[1]))
    else:
        raise Refusal("the kernel lacks this kind of size")
    chain = rules.resized(Chain(taken=(processor,)), resize, processor.resample)
    if processor.do_center_crop:
        crop = processor.crop_size.width, processor.crop_size.height
        if np.greater(crop, least).any():
            raise Refusal("its crop needs padding")
        chain = rules.windowed(chain, geometry.CenterCrop(crop, rounds_down=True))
    chain = rules.as_tensor(chain, "float32", float(processor.rescale_factor))
    if not processor.do_normalize:
        return chain
    mean, std = (np.broadcast_to(each, 3) for each in (processor.image_mean, processor.image_std))
    return replace(chain, finish=chain.finish.normalised(mean, std))
