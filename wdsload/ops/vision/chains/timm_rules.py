"""The transforms of timm and open_clip, by their module and name. Neither is imported."""

import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from wdsload.native import Edit
from wdsload.native.patches import Patches
from wdsload.ops.vision.chains import geometry, layouts, policies, rules, sequences, steps
from wdsload.ops.vision.chains.chain import Chain, Refusal
from wdsload.ops.vision.chains.known_code import check_source
from wdsload.ops.vision.chains.rules import Extend, Rule, bounds, width_height

_AUTO_AUGMENT = "timm.data.auto_augment"
NAFLEX_MODULE = "timm.data.naflex_transforms"
_LEVELS = 10  # timm's nominal magnitude
_SIGNED, _WHOLE = {"is_signed": True}, {"is_whole": True}
_ENHANCEMENTS = {
    "Color": Edit.SATURATION,
    "Contrast": Edit.CONTRAST,
    "Brightness": Edit.BRIGHTNESS,
    "Sharpness": Edit.SHARPNESS,
}
# Each operation's kind, and its value as fields of policies.Scaled.
OPERATIONS: dict[str, tuple[int, dict[str, Any]]] = {
    "AutoContrast": (Edit.AUTOCONTRAST, {}),
    "Equalize": (Edit.EQUALIZE, {}),
    "Invert": (Edit.INVERT, {}),
    "Rotate": (policies.ROTATE, {"gain": 30, **_SIGNED}),
    "ShearX": (policies.SHEAR_X, {"gain": 0.3, **_SIGNED}),
    "ShearY": (policies.SHEAR_Y, {"gain": 0.3, **_SIGNED}),
    "TranslateX": (policies.SHIFT_X, _SIGNED),
    "TranslateY": (policies.SHIFT_Y, _SIGNED),
    "TranslateXRel": (policies.SLIDE_X, _SIGNED),
    "TranslateYRel": (policies.SLIDE_Y, _SIGNED),
    "Posterize": (Edit.POSTERIZE, {"gain": 4, "most": 8, **_WHOLE}),
    "PosterizeIncreasing": (Edit.POSTERIZE, {"base": 4, "gain": -4, "least": 0, **_WHOLE}),
    "PosterizeOriginal": (Edit.POSTERIZE, {"base": 4, "gain": 4, "most": 8, **_WHOLE}),
    "Solarize": (Edit.SOLARIZE, {"gain": 256, "most": 256, **_WHOLE}),
    "SolarizeIncreasing": (Edit.SOLARIZE, {"base": 256, "gain": -256, "least": 0, **_WHOLE}),
    "SolarizeAdd": (Edit.SOLARIZE_ADD, {"gain": 110, "most": 128, **_WHOLE}),
    "Desaturate": (Edit.SATURATION, {"base": 0.5, "gain": -0.5, "least": 0}),
    "GaussianBlur": (Edit.PILLOW_BLUR, {"base": 0.1, "gain": 1.9, "most": 2}),
    **{name: (kind, {"base": 0.1, "gain": 1.8}) for name, kind in _ENHANCEMENTS.items()},
    **{
        f"{name}Increasing": (kind, {"base": 1, "gain": 0.9, "least": 0.1, **_SIGNED})
        for name, kind in _ENHANCEMENTS.items()
    },
}


def _entry(op: Any) -> policies.Scaled:
    if type(op) is not sys.modules[_AUTO_AUGMENT].AugmentOp or op.name not in OPERATIONS:
        raise Refusal(f"the operation {op.name!r} is not built in")
    check_source("AugmentOp", type(op))
    check_source(op.name, (op.aug_fn, op.level_fn))
    kind, value = OPERATIONS[op.name]
    if kind in (policies.SHIFT_X, policies.SHIFT_Y):
        value = value | {"gain": op.hparams["translate_const"]}
    elif kind in (policies.SLIDE_X, policies.SLIDE_Y):
        value = value | {"gain": op.hparams.get("translate_pct", 0.45)}
    magnitudes = op.magnitude, max(op.magnitude_std, 0), op.magnitude_max or _LEVELS
    magnitude, deviation, top = (each / _LEVELS for each in magnitudes)
    return policies.Scaled(kind, op.prob, magnitude, deviation, top, **value)


def _policy(chain: Chain, ops: list[Any], layers: int, **choosing: np.ndarray | None) -> Chain:
    if chain.is_tensor or chain.channels != 3:
        raise Refusal("its input is not an RGB PIL image")
    menu = policies.ScaledMenu(np.array([_entry(op) for op in ops], float).T)
    samplings = {rules.sampling(chain, op.kwargs["resample"], op.kwargs["fillcolor"]) for op in ops}
    is_plain = all(len(op.kwargs) == 2 and type(op.kwargs["fillcolor"]) is tuple for op in ops)
    if len(samplings) > 1 or not is_plain:
        raise Refusal("its operations differ in their interpolation or fill")
    return rules.warped(chain, policies.AugmentPolicy(menu, samplings.pop(), layers, **choosing))


def _rand_augment(chain: Chain, fn: Any, extend: Extend) -> Chain:
    weights = None if fn.choice_weights is None else np.array(fn.choice_weights, float)
    if weights is not None and (len(weights) != len(fn.ops) or (weights > 0).sum() < fn.num_layers):
        raise Refusal("its weights do not fit its operations")
    return _policy(chain, list(fn.ops), int(fn.num_layers), weights=weights)


def _auto_augment(chain: Chain, fn: Any, extend: Extend) -> Chain:
    ops, (layers,) = [op for sequence in fn.policy for op in sequence], set(map(len, fn.policy))
    return _policy(chain, ops, layers, sequences=np.arange(len(ops)).reshape(-1, layers))


def _resized_crop(chain: Chain, fn: Any, extend: Extend) -> Chain:
    steps.logarithms(fn.ratio)
    crop = geometry.RandomResizedCrop(width_height(fn.size), bounds(fn.scale), bounds(fn.ratio))
    return rules.resized(chain, crop, fn.interpolation)


def _keep_ratio(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if fn.random_scale_prob > 0 or fn.random_aspect_prob > 0:
        raise Refusal("its random scale and aspect are not built in")
    operation = geometry.ResizeKeepRatio(width_height(fn.size), float(fn.longest))
    return rules.resized(chain, operation, fn.interpolation)


def _crop_or_pad(chain: Chain, fn: Any, extend: Extend) -> Chain:
    crop = geometry.CenterCrop(width_height(fn.size))
    return rules.windowed(chain, crop, fn.fill, getattr(fn, "padding_mode", "constant"))


def _sequence(fn: Any, patch: tuple[int, int], max_ratio: float | None) -> sequences.ToSequence:
    if not fn.divisible_by_patch or fn.max_seq_len < 1 or (max_ratio or 1) <= 0.001:
        raise Refusal("only sizes of one or more whole patches are built in")
    return sequences.ToSequence(
        patch, int(fn.max_seq_len), math.inf if max_ratio is None else max_ratio
    )


def _resize_to_sequence(chain: Chain, fn: Any, extend: Extend) -> Chain:
    resize = _sequence(fn, width_height(fn.patch_size), fn.max_ratio)
    return replace(rules.resized(chain, resize, fn.interpolation), multiples=resize.patch)


def _crop_to_sequence(chain: Chain, fn: Any, extend: Extend) -> Chain:
    heeds_max_ratio = "max_ratio" in fn.forward.__code__.co_names  # from timm 1.1 on
    patch = width_height((fn.patch_h, fn.patch_w))
    resize = _sequence(fn, patch, fn.max_ratio if heeds_max_ratio else None)
    ratio = bounds(fn.ratio)
    if not 0 < ratio[0] <= 1 <= ratio[1] or min(fn.scale) < 0 or fn.attempts < 1:
        raise Refusal("only a range of ratios that holds 1 is built in")
    shrinking = None if fn.final_scale_range is None else bounds(fn.final_scale_range)
    crop = sequences.CropToSequence(
        resize, bounds(fn.scale), steps.logarithms(ratio), int(fn.attempts), shrinking
    )
    return replace(rules.resized(chain, crop, fn.interpolation), multiples=resize.patch)


def _patchify(chain: Chain, fn: Any, extend: Extend) -> Chain:
    patch = width_height(fn.patch_size)
    if np.remainder(chain.multiples, patch).any() or chain.finish.dtype == "bfloat16":
        raise Refusal("it may have to pad, or gets bfloat16")
    chain = chain if chain.is_tensor else rules.as_tensor(chain, "float32", 1 / 255)
    is_last = bool(getattr(fn, "channels_last", True))
    is_flat = bool(fn.flatten_patches)
    layout = layouts.Layout("patches", layouts.NAFLEX, Patches(*patch), is_last, is_flat)
    return replace(chain, layout=layout)


def _erase(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if not chain.is_tensor or str(getattr(fn, "device", "cpu")) != "cpu":
        raise Refusal("its input is not a tensor, or its device is not the CPU")
    step = steps.Erase(
        bounds((fn.min_area, fn.max_area)),
        bounds(fn.log_aspect_ratio),
        None if fn.per_pixel or fn.rand_color else (0.0,),
        bool(fn.per_pixel),
        (int(fn.min_count), int(fn.max_count)),
    )
    return rules.erased(chain, step, fn.probability)


def _to_floats(chain: Chain, fn: Any, extend: Extend) -> Chain:
    return chain if chain.is_float else rules.as_tensor(chain, "float32", 1 / 255)


def _to_levels(chain: Chain, fn: Any, extend: Extend) -> Chain:
    return chain if chain.is_tensor else rules.as_tensor(chain)


def _to_rgb(chain: Chain, fn: Any, extend: Extend) -> Chain:
    if chain.is_tensor or chain.channels != 3 or getattr(fn, "mode", "RGB") != "RGB":
        raise Refusal("only an RGB PIL image that stays so is built in")
    return chain


def _sometimes(chain: Chain, fn: Any, extend: Extend) -> Chain:
    return rules.holding(chain, [[fn.transf]], extend, lambda one: rules.sometimes(one[0], fn.p))


RULES: dict[str, Rule] = {
    f"{_AUTO_AUGMENT}.RandAugment": _rand_augment,
    f"{_AUTO_AUGMENT}.AutoAugment": _auto_augment,
    "timm.data.random_erasing.RandomErasing": _erase,
    "timm.data.transforms.RandomResizedCropAndInterpolation": _resized_crop,
    "timm.data.transforms.ResizeKeepRatio": _keep_ratio,
    "timm.data.transforms.CenterCropOrPad": _crop_or_pad,
    "timm.data.transforms.MaybeToTensor": _to_floats,
    "timm.data.transforms.MaybePILToTensor": _to_levels,
    f"{NAFLEX_MODULE}.ResizeToSequence": _resize_to_sequence,
    f"{NAFLEX_MODULE}.RandomResizedCropToSequence": _crop_to_sequence,
    f"{NAFLEX_MODULE}.Patchify": _patchify,
    "open_clip.transform.ResizeKeepRatio": _keep_ratio,
    "open_clip.transform.CenterCropOrPad": _crop_or_pad,
    "open_clip.transform.MaybeToTensor": _to_floats,
    "open_clip.transform.MaybeConvertMode": _to_rgb,
    "open_clip.transform._convert_to_rgb": _to_rgb,
    "open_clip.transform.color_jitter": _sometimes,
    "open_clip.transform.gray_scale": _sometimes,
}
