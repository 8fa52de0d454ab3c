"""Let torchvision's functions note their work on a deferred image.

These reach Pillow or torch by no method of the image, so they are wrapped while the user's code
runs: v1's in their module, and v2's in its private registry of kernels. A wrapper passes any other
value on. On first use each is compared with its original, and unused if they differ.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from wdsload.native import Edit
from wdsload.ops.vision.deferred.image import PendingPixels, deferred, pending_pixels
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.deferred.methods import NOTED_METHODS, is_modest

Note = Callable[..., object]  # gives the result, or None to leave the call to the original
_WIDEST_BLUR = 1023
_RESAMPLINGS = {
    v1.InterpolationMode.BILINEAR: Image.Resampling.BILINEAR,
    v1.InterpolationMode.BICUBIC: Image.Resampling.BICUBIC,
}
# torchvision makes these results of new images or of arrays, which have no `info`.
FORGETTING = Edit.BRIGHTNESS, Edit.CONTRAST, Edit.HUE, Edit.GREY, Edit.GAUSSIAN_BLUR


def _edited(pending: PendingPixels, kind: Edit, *values: float) -> Image.Image:
    image: Image.Image = pending.noted(Look.edited, kind, *values)
    if kind in FORGETTING:
        image.info.clear()
    return image


def _by_factor(kind: Edit, most: float = np.inf) -> Note:
    def note(pending: PendingPixels, factor: Any) -> object:
        is_known = is_modest(factor) and abs(factor) <= most
        return _edited(pending, kind, factor) if is_known else None

    return note


def _always(kind: Edit) -> Note:
    return lambda pending: _edited(pending, kind)


def _grey(pending: PendingPixels, channels: object) -> object:
    return _edited(pending, Edit.GREY) if channels == 3 else None


def _blur(pending: PendingPixels, sides: Any, sigmas: Any) -> object:
    if not all(isinstance(each, list | tuple) and len(each) == 2 for each in (sides, sigmas)):
        return None
    widest = [min(2 * side - 1, _WIDEST_BLUR) for side in pending.sight.look.size]
    fits = all(type(s) is int and s % 2 and 0 < s <= w for s, w in zip(sides, widest, strict=True))
    if not (fits and all(is_modest(sigma) and sigma > 0 for sigma in sigmas)):
        return None
    return _edited(pending, Edit.GAUSSIAN_BLUR, *sides, *sigmas)


def _resized_crop(pending: PendingPixels, *values: Any) -> object:
    """Pillow's methods would note it too, but it starts most views, and this is quicker."""
    top, left, height, width, size, mode, antialias = values
    is_whole = all(type(each) is int for each in values[:4])
    if not (is_whole and antialias and isinstance(size, list | tuple) and mode in _RESAMPLINGS):
        return None

    def note(look: Look) -> Look | None:
        cropped = NOTED_METHODS["crop"](look, (left, top, left + width, top + height))
        return cropped and NOTED_METHODS["resize"](cropped, size[::-1], _RESAMPLINGS[mode])

    return pending.noted(note)


def _to_tensor(pending: PendingPixels) -> object:
    sight = pending.shared()
    sight.render(planes := np.empty((3, *sight.look.size[::-1]), np.uint8))
    return torch.from_numpy(planes).to(torch.get_default_dtype()).div_(255)


# Each function's note, and the arguments that it is tested with.
_NOTES: dict[str, tuple[Note, dict[str, Any]]] = {
    "adjust_brightness": (_by_factor(Edit.BRIGHTNESS), {"brightness_factor": 0.7}),
    "adjust_contrast": (_by_factor(Edit.CONTRAST), {"contrast_factor": 0.7}),
    "adjust_saturation": (_by_factor(Edit.SATURATION), {"saturation_factor": 0.7}),
    "adjust_sharpness": (_by_factor(Edit.SHARPNESS), {"sharpness_factor": 0.2}),
    "adjust_hue": (_by_factor(Edit.HUE, 0.5), {"hue_factor": -0.2}),
    "autocontrast": (_always(Edit.AUTOCONTRAST), {}),
    "equalize": (_always(Edit.EQUALIZE), {}),
    "rgb_to_grayscale": (_grey, {"num_output_channels": 3}),
    "gaussian_blur": (_blur, {"kernel_size": [3, 5], "sigma": [0.7, 2]}),
    "resized_crop": (
        _resized_crop,
        {"top": 1, "left": 2, "height": 15, "width": 20, "size": (9, 11)}
        | {"interpolation": v1.InterpolationMode.BICUBIC, "antialias": True},
    ),
    "to_tensor": (_to_tensor, {}),
}


def _normalising(original: Callable[..., Any]) -> Callable[..., Any]:
    """The same arithmetic, without a copy of the tensor, and with its constants made once."""

    @functools.lru_cache(64)
    def constants(
        mean: tuple[float, ...], std: tuple[float, ...]
    ) -> tuple[torch.Tensor, ...] | None:
        with torch.inference_mode(False):
            both = torch.tensor([mean, std], dtype=torch.float32, device="cpu")[..., None, None]
        trial = torch.arange(len(mean) * 4, dtype=torch.float32, device="cpu").view(-1, 2, 2)
        is_same = both[1].all() and original(trial, mean, std).equal((trial - both[0]) / both[1])
        return both.unbind() if is_same else None

    @functools.wraps(original)
    def wrapper(tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
        is_usual = type(tensor) is torch.Tensor and _are_per_channel(tensor, mean, std)
        if is_usual and not inplace and (both := constants((*mean,), (*std,))):
            return tensor.sub(both[0]).div_(both[1])
        return original(tensor, mean, std, inplace)

    wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return wrapper


def _are_per_channel(tensor: torch.Tensor, mean: Any, std: Any) -> bool:
    if not (tensor.ndim == 3 and tensor.dtype is torch.float32 and tensor.is_cpu):
        return False
    if not ({type(mean), type(std)} <= {list, tuple} and tensor.is_contiguous()):
        return False
    return len(mean) == len(std) == len(tensor) and {*map(type, (*mean, *std))} == {float}


class _Wrapping(NamedTuple):
    holder: dict[Any, Any]
    key: object
    original: Callable[..., Any]
    wrapper: Callable[..., Any]


def _wrapped(
    original: Callable[..., Any], note: Note, tested: dict[str, Any]
) -> Callable[..., Any]:
    names, agrees = [*tested], functools.cache(lambda: _agrees(original, note, tested))

    @functools.wraps(original)
    def wrapper(*args: Any, **options: Any) -> Any:
        if args and (pending := pending_pixels(args[0])):
            is_usual = len(args) + len(options) == 1 + len(names)
            if is_usual and [*options] == names[len(args) - 1 :] and agrees():
                result = note(pending, *args[1:], *options.values())
                if result is not None:
                    return result
        return original(*args, **options)

    wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return wrapper


def _agrees(original: Callable[..., Any], note: Note, options: dict[str, Any]) -> bool:
    image = Image.fromarray(np.random.default_rng(0).integers(30, 200, (24, 32, 3), np.uint8))
    found: Any = note(pending_pixels(deferred(image, [])), *options.values())
    try:
        expected = original(image, **options)
    except Exception:  # the user's own call will raise it, or has other arguments
        return False
    if type(found) is not type(expected) or np.shape(found) != np.shape(expected):
        return False
    if isinstance(expected, torch.Tensor):
        return torch.equal(found, expected)
    return bool(abs(np.asarray(found, int) - expected).mean() < 0.5)


@functools.cache
def _wrappings() -> list[_Wrapping]:
    registry = getattr(getattr(v2, "_utils", None), "_KERNEL_REGISTRY", {})
    found = []
    for name, (note, tested) in _NOTES.items():
        kernels = registry.get(getattr(v2, name, None), {})
        for holder, key in (vars(v1), name), (kernels, Image.Image):
            if _is_torchvisions(original := holder.get(key)):
                found.append(_Wrapping(holder, key, original, _wrapped(original, note, tested)))
    if _is_torchvisions(v1.normalize):
        found.append(_Wrapping(vars(v1), "normalize", v1.normalize, _normalising(v1.normalize)))
    return found


def _is_torchvisions(fn: Any) -> bool:
    """A function that someone has replaced may draw numbers, or count its calls."""
    return getattr(fn, "__globals__", {}).get("__name__", "").startswith("torchvision.")


class _Noting:
    """The wrappers are in place while any thread is within this."""

    def __init__(self) -> None:
        self._depth, self._lock = 0, threading.RLock()
        release = self._lock.release
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=release, after_in_child=release
        )

    def __enter__(self) -> None:
        with self._lock:
            for holder, key, original, wrapper in () if self._depth else _wrappings():
                if holder[key] is original:
                    holder[key] = wrapper
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._depth -= 1
            for holder, key, original, wrapper in () if self._depth else _wrappings():
                if holder[key] is wrapper:
                    holder[key] = original


noting_functionals = _Noting()
