"""torchvision's transforms, v1 and v2, by their class's name."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsload.native import Edit
from wdsload.ops.vision.chains import geometry, policies, rules, steps, warps
from wdsload.ops.vision.chains.chain import Chain, Refusal
from wdsload.ops.vision.chains.framing import Frame
from wdsload.ops.vision.chains.rules import Extend, Fill, Rule, bounds, width_height

_FLOATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_MASK_TYPES = {torch.int32: "int32", torch.int64: "int64"}
_LARGEST_BLUR = 1023
_POLICY_KINDS = {
    "Identity": Edit.NONE,
    "ShearX": policies.SHEAR_X,
    "ShearY": policies.SHEAR_Y,
    "TranslateX": policies.SHIFT_X,
    "TranslateY": policies.SHIFT_Y,
    "Rotate": policies.ROTATE,
    "Brightness": Edit.BRIGHTNESS,
    "Color": Edit.SATURATION,
    "Contrast": Edit.CONTRAST,
    "Sharpness": Edit.SHARPNESS,
    "Posterize": Edit.POSTERIZE,
    "Solarize": Edit.SOLARIZE,
    "AutoContrast": Edit.AUTOCONTRAST,
    "Equalize": Edit.EQUALIZE,
    "Invert": Edit.INVERT,
}
_ENHANCEMENTS = "Brightness", "Color", "Contrast", "Sharpness"
_ON_GREY_TENSORS: dict[int, Edit] = {
    Edit.BRIGHTNESS: Edit.TENSOR_BRIGHTNESS,
    Edit.SHARPNESS: Edit.TENSOR_SHARPNESS,
}
_ON_TENSORS = _ON_GREY_TENSORS | {
    Edit.CONTRAST: Edit.TENSOR_CONTRAST,
    Edit.SATURATION: Edit.TENSOR_SATURATION,
    Edit.HUE: Edit.TENSOR_HUE,
}


def _kind_for(chain: Chain, kind: int) -> int:
    """torchvision has other arithmetic for the colours of a tensor than for a PIL image's."""
    kinds = _ON_TENSORS if chain.channels == 3 else _ON_GREY_TENSORS
    return kinds.get(kind, kind) if chain.is_tensor else kind


def _type_of(chain: Chain) -> type:
    """That by which v2 looks up a fill or a dtype."""
    if not chain.finish.is_image:
        return torch.Tensor if chain.is_tensor else Image.Image
    return {"mask": tv_tensors.Mask, "clip": tv_tensors.Video}.get(chain.subject, tv_tensors.Image)


def _fill(chain: Chain, fn: Any) -> Fill:
    if not isinstance(fn, v2.Transform):
        return fn.fill
    return fn._fill.get(_type_of(chain), fn._fill.get("others"))


def _flip(chain: Chain, fn: Any, extend: Extend) -> Chain:
    is_vertical = "Vertical" in type(fn).__name__
    flipped = chain.moved_by(Frame(geometry.Flip(int(is_vertical), float(fn.p))))
    return replace(flipped, may_turn_over=chain.may_turn_over or is_vertical)


def _resize(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if fn.size is None:
        raise Refusal("the kernel lacks this kind of size")
    size = width_height(fn.size)
    is_short_side = isinstance(fn.size, int) or len(fn.size) == 1
    if fn.max_size is not None and not (is_short_side and fn.max_size > size[0]):
        raise Refusal("its max_size does not fit its size")
    operation = geometry.Resize(size[0] if is_short_side else size, fn.max_size)
    return rules.resized(chain, operation, fn.interpolation, fn.antialias)


def _resized_crop(chain: Chain, fn: Any, extend: Extend) -> Chain:
    steps.logarithms(fn.ratio)
    crop = geometry.RandomResizedCrop(width_height(fn.size), bounds(fn.scale), bounds(fn.ratio))
    return rules.resized(chain, crop, fn.interpolation, fn.antialias)


def _random_resize(chain: Chain, fn: Any, extend: Extend) -> Chain:
    operation: geometry.Framing
    if type(fn) is v2.RandomResize:
        if not 0 < fn.min_size < fn.max_size:
            raise Refusal("its range of sizes is empty")
        operation = geometry.RandomResize(int(fn.min_size), int(fn.max_size))
    elif type(fn) is v2.RandomShortestSize:
        operation = geometry.RandomShortestSize(tuple(map(int, fn.min_size)), fn.max_size)
    else:
        operation = geometry.ScaleJitter(bounds(fn.target_size), bounds(fn.scale_range))
    return rules.resized(chain, operation, fn.interpolation, fn.antialias)


def _centre_crop(chain: Chain, fn: Any, extend: Extend) -> Chain:
    return rules.windowed(chain, geometry.CenterCrop(width_height(fn.size)))


def _margins(padding: Any) -> tuple[int, int, int, int]:
    sides = [padding or 0] if isinstance(padding or 0, int) else list(padding)
    left, top, right, bottom = map(int, sides * (4 // len(sides)))
    return left, top, right, bottom


def _random_crop(chain: Chain, fn: Any, extend: Extend) -> Chain:
    left, top, right, bottom = _margins(fn.padding)
    if type(fn) is v2.RandomCrop:  # it stores left, right, top, bottom
        top, right = right, top
    crop = geometry.RandomCrop(
        width_height(fn.size), (left, top), (right, bottom), fn.pad_if_needed
    )
    if fn.padding_mode != "constant" and (fn.pad_if_needed or min(left, top, right, bottom) < 0):
        raise Refusal("the kernel mirrors or repeats an edge once only")
    return rules.windowed(chain, crop, _fill(chain, fn), fn.padding_mode)


def _pad(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if min(margins := _margins(fn.padding)) < 0:
        raise Refusal("its padding is negative")
    pad = geometry.Pad(margins[:2], margins[2:])
    return rules.windowed(chain, pad, _fill(chain, fn), fn.padding_mode)


def _is_passed_over(chain: Chain, fn: Any) -> bool:
    """Whether it is one of v2's transforms to or from grey, and leaves a Video as it is."""
    if _type_of(chain) is not tv_tensors.Video or not isinstance(fn, v2.Transform):
        return False
    clip = tv_tensors.Video(torch.zeros(1, 3, 1, 1))
    return v2.Grayscale()(clip).shape == clip.shape


def _random_grey(chain: Chain, fn: Any, extend: Extend) -> Chain:
    return chain if _is_passed_over(chain, fn) else _fixed(Edit.GREY)(chain, fn, extend)


def _grey(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if chain.subject == "mask" or _is_passed_over(chain, fn):
        return chain
    if chain.is_normalised or chain.is_erased or fn.num_output_channels not in (1, 3):
        raise Refusal("the kernel makes grey before Normalize and erasing")
    grey = replace(chain, owes_grey=True).finished(channels=1)
    return grey if fn.num_output_channels == 1 else _rgb(grey, fn, extend)


def _rgb(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if chain.subject == "mask" or chain.channels == 3 or _is_passed_over(chain, fn):
        return chain
    grey = replace(chain, owes_grey=False).then(steps.FixedEdit(Edit.GREY))
    return grey.finished(channels=3)


def _fixed(kind: Edit, attribute: str = "", least: float = 0, most: float = np.inf) -> Rule:
    def rule(chain: Chain, fn: Any, extend: Extend) -> Chain:
        values = (float(getattr(fn, attribute)),) if attribute else ()
        if not all(least <= value <= most for value in values):
            raise Refusal(f"its {attribute} is out of range")
        edit = steps.FixedEdit(Edit(_kind_for(chain, kind)), values)
        return rules.recoloured(chain, edit, fn.p)

    return rule


def _jitter(chain: Chain, fn: Any, extend: Extend) -> Chain:
    ranges = {
        Edit.BRIGHTNESS: fn.brightness,
        Edit.CONTRAST: fn.contrast,
        Edit.SATURATION: fn.saturation,
        Edit.HUE: fn.hue,
    }
    given = {
        Edit(_kind_for(chain, kind)): bounds(pair)
        for kind, pair in ranges.items()
        if pair is not None
    }
    return rules.recoloured(chain, steps.Jitter((*given,), (*given.values(),))) if given else chain


def _blur(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if max(fn.kernel_size) > _LARGEST_BLUR:
        raise Refusal(f"its kernel is over {_LARGEST_BLUR} pixels")
    width, height = map(int, fn.kernel_size)
    return rules.recoloured(chain, steps.Blur((width, height), bounds(fn.sigma)))


def _sampling(chain: Chain, fn: Any) -> warps.Sampling:
    return rules.sampling(chain, fn.interpolation, _fill(chain, fn))


def _rotate(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if fn.expand and chain.is_tensor:
        raise Refusal("the kernel expands only a PIL image")
    centre = None if fn.center is None else bounds(fn.center)
    step = warps.Rotate(_sampling(chain, fn), bounds(fn.degrees), centre, bool(fn.expand))
    return rules.warped(chain, step)


def _affine(chain: Chain, fn: Any, extend: Extend) -> Chain:
    shears = [*(fn.shear or ()), 0, 0, 0, 0]
    ranges = fn.degrees, fn.translate or (0, 0), fn.scale or (1, 1), shears[:2], shears[2:4]
    degrees, reach, scale, across, down = map(bounds, ranges)
    centre = None if fn.center is None else bounds(fn.center)
    step = warps.Affine(_sampling(chain, fn), degrees, reach, scale, across, down, centre)
    return rules.warped(chain, step)


def _space(fn: Any, bins: int, width: int, height: int) -> dict[str, tuple[Any, bool]]:
    """Each operation's magnitudes and whether they have a sign, as the transform has them."""
    if isinstance(fn, v2.Transform):
        entries = fn._AUGMENTATION_SPACE.items()
        return {name: (make(bins, height, width), signed) for name, (make, signed) in entries}
    if type(fn).__name__ == "TrivialAugmentWide":
        return fn._augmentation_space(bins)
    return fn._augmentation_space(bins, (height, width))


def _tabulate(fn: Any, bins: int, width: int, height: int) -> np.ndarray:
    space = _space(fn, bins, width, height)
    table = np.zeros((len(space), bins))
    for row, (name, (magnitudes, _)) in zip(table, space.items(), strict=True):
        row[:] = 0 if magnitudes is None else magnitudes.numpy()
        if name.startswith("Translate"):
            row[:] = -np.trunc(row)
        elif name == "Solarize" and isinstance(fn, v2.Transform):
            row *= 255
    return table


def _policy(chain: Chain, fn: Any, extend: Extend) -> Chain:
    sampling, kind = _sampling(chain, fn), type(fn).__name__
    bins = 10 if kind == "AutoAugment" else int(fn.num_magnitude_bins)
    space, sequences = _space(fn, bins, 1, 1), None
    if kind == "AutoAugment":
        listed = fn._policies if isinstance(fn, v2.Transform) else fn.policies
        wanted = [(name, p, at or 0) for sequence in listed for name, p, at in sequence]
        (layers,) = set(map(len, listed))
        sequences = np.arange(len(wanted)).reshape(-1, layers)
    elif kind == "RandAugment":
        wanted, layers = [(name, 1, range(bins)[fn.magnitude]) for name in space], int(fn.num_ops)
    else:
        wanted, layers = [(name, 1, -1) for name in space], 1
    kinds = {name: _kind_for(chain, _POLICY_KINDS[name]) for name in space}
    entries = [
        policies.Binned(
            kinds[name], p, [*space].index(name), at, space[name][1], name in _ENHANCEMENTS
        )
        for name, p, at in wanted
    ]
    menu = policies.BinnedMenu(np.array(entries, float).T, partial(_tabulate, copy.copy(fn), bins))
    return rules.warped(chain, policies.AugmentPolicy(menu, sampling, layers, sequences))


def _erase(chain: Chain, fn: Any, extend: Extend) -> Chain:
    is_v2 = isinstance(fn, v2.Transform)
    if not (is_v2 or chain.is_tensor):
        raise Refusal("its input is not a tensor")
    is_noise = fn.value is None or isinstance(fn.value, str)
    if is_noise and chain.shared_stream is not None and chain.subject == "image":
        raise Refusal("noise is built in for one value only")
    values = None if is_noise else tuple(np.ravel(fn.value).astype(float).tolist())
    log_ratio = bounds(fn._log_ratio.tolist()) if is_v2 else steps.logarithms(fn.ratio)
    return rules.erased(chain, steps.Erase(bounds(fn.scale), log_ratio, values), fn.p)


def _apply(chain: Chain, fn: Any, extend: Extend) -> Chain:
    return rules.holding(chain, [fn.transforms], extend, lambda one: rules.sometimes(one[0], fn.p))


def _choice(chain: Chain, fn: Any, extend: Extend) -> Chain:
    weights = tuple(map(float, fn.p or [1] * len(fn.transforms)))
    if len(weights) != len(fn.transforms) or min(weights) < 0 or not sum(weights) > 0:
        raise Refusal("its weights do not fit its transforms")
    branches = [[each] for each in fn.transforms]
    return rules.holding(chain, branches, extend, partial(steps.OneOf, weights))


def _order(chain: Chain, fn: Any, extend: Extend) -> Chain:
    longer = rules.holding(chain, [[each] for each in fn.transforms], extend, steps.InAnyOrder)
    if longer.is_erased:
        raise Refusal("the kernel erases last")
    return longer


def _to_tensor(chain: Chain, fn: Any, extend: Extend) -> Chain:
    return chain if chain.subject == "mask" else rules.as_tensor(chain, "float32", 1 / 255)


def _pil_to_tensor(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if chain.subject == "array":
        raise Refusal("its input is not a PIL image")
    return chain if chain.subject == "mask" else rules.as_tensor(chain)


def _to_image(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if chain.subject == "clip" and not chain.finish.is_image:
        raise Refusal("it makes an image of a clip")
    return chain.finished(is_tensor=True, is_image=True)


def _to_pure_tensor(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if chain.is_nested:
        raise Refusal("it changes the type of only some results")
    return chain.finished(is_image=False)


def _to_dtype(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if not chain.is_tensor:
        raise Refusal("its input is not a tensor")
    dtype = fn.dtype
    if isinstance(dtype, dict):
        if chain.is_nested:
            raise Refusal("it changes the type of only some results")
        dtype = dtype[_type_of(chain) if _type_of(chain) in dtype else "others"]
    elif chain.subject == "mask" and type(fn) is not v2.ConvertImageDtype:
        return chain
    if dtype is None or (dtype is torch.uint8 and chain.finish.dtype == "uint8"):
        return chain
    if chain.subject == "mask" and dtype in _MASK_TYPES:
        return chain.finished(dtype=_MASK_TYPES[dtype])
    if chain.subject == "mask" or dtype not in _FLOATS:
        raise Refusal("the kernel does not write this type")
    if chain.subject == "array" and dtype is not torch.float32:
        raise Refusal("arrays become uint8 or float32 only")
    if not chain.is_float and getattr(fn, "scale", True):
        chain = chain.finished(scale=(1 / 255,))
    return chain.finished(dtype=_FLOATS[dtype])


def _normalise(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if chain.subject == "mask":
        return chain
    if not chain.is_float or chain.has_noise:
        raise Refusal("its input is not a float tensor, or holds noise")
    mean, std = (np.array(torch.as_tensor(v).tolist()).reshape(-1) for v in (fn.mean, fn.std))
    if not {len(mean), len(std)} <= {1, chain.channels} or not std.all():
        raise Refusal("its mean and std do not fit the image")
    return replace(chain, finish=chain.finish.normalised(mean, std), is_normalised=True)


CONVERSIONS: dict[str, Rule] = {
    "ToTensor": _to_tensor,
    "ToImage": _to_image,
    "PILToTensor": _pil_to_tensor,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalise,
    "ToPureTensor": _to_pure_tensor,
}
RULES: dict[str, Rule] = CONVERSIONS | {
    "RandomResizedCrop": _resized_crop,
    "Resize": _resize,
    "CenterCrop": _centre_crop,
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": _flip,
    "RandomVerticalFlip": _flip,
    "Grayscale": _grey,
    "RGB": _rgb,
    "Identity": rules.unchanged,
    "RandomResize": _random_resize,
    "RandomShortestSize": _random_resize,
    "ScaleJitter": _random_resize,
    "Pad": _pad,
    "RandomGrayscale": _random_grey,
    "RandomInvert": _fixed(Edit.INVERT),
    "RandomEqualize": _fixed(Edit.EQUALIZE),
    "RandomAutocontrast": _fixed(Edit.AUTOCONTRAST),
    "RandomSolarize": _fixed(Edit.SOLARIZE, "threshold", most=256),
    "RandomPosterize": _fixed(Edit.POSTERIZE, "bits", most=8),
    "RandomAdjustSharpness": _fixed(Edit.SHARPNESS, "sharpness_factor"),
    "ColorJitter": _jitter,
    "GaussianBlur": _blur,
    "RandomRotation": _rotate,
    "RandomAffine": _affine,
    "AutoAugment": _policy,
    "RandAugment": _policy,
    "TrivialAugmentWide": _policy,
    "RandomErasing": _erase,
    "RandomApply": _apply,
    "RandomChoice": _choice,
    "RandomOrder": _order,
}
