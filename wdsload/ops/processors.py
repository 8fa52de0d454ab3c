"""Hugging Face's ViT and CLIP image processors, compiled inside the user's code.

They turn an image into an array before they resize it, so a deferred image alone saves little.
"""

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from wdsload.ops.chains import geometry, rules
from wdsload.ops.chains.chain import Chain, Refusal
from wdsload.ops.recognise import check_known
from wdsload.ops.standins import Segment, StandIn, compiling_turn, is_rgb

_CLASSES = {
    f"transformers.models.{model.lower()}.image_processing_{prefix}{model.lower()}"
    f".{model}ImageProcessor{suffix}"
    for model in ("ViT", "CLIP")
    for prefix, suffix in (("", ""), ("pil_", "Pil"))
}


class ProcessorStandIn(StandIn):
    """Serves `processor(image, return_tensors="pt")`. Any other call gets the original."""

    __slots__ = ()

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        given = [*inputs, *(options[name] for name in options if name == "images")]
        images = given[0] if len(given) == 1 and type(given[0]) is list else given[:1]
        is_plain = len(given) == len(images) == 1 and is_rgb(images[0])
        is_plain &= options.keys() <= {"images", "return_tensors"}
        if is_plain and options.get("return_tensors") == "pt" and (turn := compiling_turn()):
            (segment,) = self._for_one
            assert isinstance(segment, Segment)
            if (pixels := segment.on_image(turn, images[0])) is not None:
                batch = sys.modules["transformers.image_processing_base"].BatchFeature
                return batch({"pixel_values": pixels[None]})  # type: ignore[index]
        return self._original(*inputs, **options)


def processor_stand_in(value: Any) -> ProcessorStandIn | None:
    if f"{type(value).__module__}.{type(value).__qualname__}" not in _CLASSES:
        return None
    try:
        check_known(value, "transformers")
        return ProcessorStandIn(value, [Segment(_chain(value), False)], None)
    except (Refusal, AttributeError, TypeError, ValueError):
        return None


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
