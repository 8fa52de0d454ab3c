"""Hugging Face's image processors as chains. transformers is not imported.

A rule gets a processor's settings, with those of the call. Sizes come from the processor's own
functions, so only the filter, the crop and the layout are ours.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from wdsload.native.patches import Patches
from wdsload.ops.vision.chains import geometry, layouts, rules
from wdsload.ops.vision.chains.chain import Chain, Refusal
from wdsload.ops.vision.chains.framing import DownFirst, Frame
from wdsload.ops.vision.chains.layouts import Layout

Settings = SimpleNamespace  # with `module`, that of the processor's class, and `is_pil`


def _plain(chain: Chain, given: Settings) -> Chain:
    """What most processors inherit: a resize and a centre crop."""
    size = (
        {name: side for name, side in vars(given.size).items() if side} if given.do_resize else {}
    )
    if size.keys() == {"width", "height"}:
        chain = _resized(chain, geometry.Resize(least := (size["width"], size["height"])), given)
    elif size.keys() == {"shortest_edge"}:
        least = (size["shortest_edge"],) * 2
        chain = _resized(chain, geometry.Resize(least[0]), given)
    else:
        raise Refusal("the kernel lacks this kind of size")
    if given.do_center_crop:
        crop = given.crop_size.width, given.crop_size.height
        if np.greater(crop, least).any():
            raise Refusal("its crop needs padding")
        chain = rules.windowed(chain, geometry.CenterCrop(crop, rounds_down=True))
    if given.do_pad:
        raise Refusal("it pads")
    return replace(chain, layout=Layout())


def _qwen2_vl(chain: Chain, given: Settings) -> Chain:
    side, size = given.patch_size, given.size
    limits = {"min_pixels": size.shortest_edge, "max_pixels": size.longest_edge}
    rule = partial(given.module.smart_resize, factor=side * given.merge_size, **limits)
    patches = Patches(side, side, given.merge_size, given.temporal_patch_size)
    layout = Layout(notes=(("image_grid_thw", layouts.one_frame_grids),), patches=patches)
    chain = replace(_resized(chain, geometry.ResizeBy(rule), given), layout=layout)
    return chain.finished(dtype="float32") if given.is_pil else chain


def _siglip2(chain: Chain, given: Settings) -> Chain:
    side, most = given.patch_size, given.max_num_patches
    rule = given.module.get_image_size_for_max_num_patches
    resize = geometry.ResizeBy(partial(rule, patch_size=side, max_num_patches=most))
    notes = (
        ("pixel_attention_mask", layouts.attention_mask),
        ("spatial_shapes", layouts.plain_grids),
    )
    layout = Layout(notes=notes, patches=Patches(side, side), channels_last=True, length=most)
    return replace(_resized(chain, resize, given), layout=layout)


def _resized(chain: Chain, operation: geometry.Framing, given: Settings) -> Chain:
    if not given.do_resize:
        raise Refusal("it does not resize")
    (mode,) = rules.modes(given.resample)
    if given.is_pil and isinstance(given.resample, int):
        return rules.as_tensor(rules.resized(chain, operation, mode))
    if given.is_pil or mode == "box":
        raise Refusal("its resample is not one of its own backend's")
    if mode in ("bilinear", "bicubic"):
        return rules.as_tensor(chain).moved_by(Frame(operation, (f"tensor-{mode}",)))
    is_exact = mode == "nearest" and isinstance(given.resample, int)
    return rules.resized(rules.as_tensor(chain), operation, "nearest-exact" if is_exact else mode)


# By the model's folder, and the start of its classes' names.
_RULES: dict[tuple[str, str], Callable[[Chain, Settings], Chain]] = {
    ("bit", "Bit"): _plain,  # DINOv2's
    ("clip", "CLIP"): _plain,
    ("siglip", "Siglip"): _plain,
    ("vit", "ViT"): _plain,
    ("qwen2_vl", "Qwen2VL"): _qwen2_vl,
    ("siglip2", "Siglip2"): _siglip2,
}
RULES = {
    f"transformers.models.{folder}.image_processing_{prefix}{folder}.{name}{end}": rule
    for (folder, name), rule in _RULES.items()
    for prefix, end in (("", "ImageProcessor"), ("pil_", "ImageProcessorPil"))
}


def settings_of(processor: Any, options: dict[str, Any]) -> dict[str, Any]:
    """As `preprocess` hands them on."""
    own = {name: getattr(processor, name, None) for name in processor.valid_kwargs.__annotations__}
    if not own.keys() >= options.keys():
        raise Refusal("the call has an unknown argument")
    return processor._standardize_kwargs(**own | options)


def extended(chain: Chain, processor: Any, settings: dict[str, Any]) -> Chain:
    kind = type(processor)
    module, is_pil = sys.modules[kind.__module__], kind.__name__.endswith("Pil")
    given = Settings(**settings, module=module, is_pil=is_pil)
    if chain.subject != "image" or chain.is_tensor or chain.channels != 3:
        raise Refusal("its input is not an RGB PIL image")
    if str(given.device or "cpu") != "cpu" or given.input_data_format:
        raise Refusal("it has a device or an input format")
    chain = RULES[f"{kind.__module__}.{kind.__qualname__}"](chain, given)
    if is_pil and chain.is_view and chain.filter != "nearest" and DownFirst.is_pillows():
        chain = chain.linked(DownFirst())
    if given.do_rescale or given.do_normalize:
        scale = float(given.rescale_factor) if given.do_rescale else 1.0
        chain = chain.finished(dtype="float32", scale=(scale,))
    if given.do_normalize:
        mean, std = (np.broadcast_to(each, 3) for each in (given.image_mean, given.image_std))
        chain = replace(chain, finish=chain.finish.normalised(mean, std))
    return replace(chain, taken=(*chain.taken, processor))
