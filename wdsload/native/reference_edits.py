"""Each edit by the library that defines it: the path without the kernel."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from wdsload.native import reference
from wdsload.native.edits import PADDINGS, Edit
from wdsload.native.view import FILTERS

_SIZE_AT = {Edit.AFFINE: 11, Edit.TENSOR_AFFINE: 11, Edit.WINDOW: 3, Edit.RESIZE: 1}


def apply(image: Image.Image, edits: Sequence[Sequence[float]]) -> Image.Image:
    """All edits but erasing, on an RGB image."""
    for kind, *values in edits:
        if rule := _RULES.get(Edit(int(kind))):
            image = rule(image, values)
    return image


def size_after(width: int, height: int, edits: np.ndarray) -> tuple[int, int]:
    if not np.isfinite(edits).all():
        raise ValueError("an edit is unknown, or its values are out of range")
    for edit in edits.tolist():
        if (at := _SIZE_AT.get(Edit(edit[0]))) and edit[at]:
            width, height = map(int, edit[at : at + 2])
    return width, height


def _solarize_add(image: Image.Image, values: list[float]) -> Image.Image:
    levels = np.arange(256)
    table = np.where(levels < values[1], levels + int(values[0]), levels).clip(0, 255)
    return image.point(table.tolist() * 3)


def _hue(image: Image.Image, values: list[float]) -> Image.Image:
    hue, *rest = image.convert("HSV").split()
    turned = hue.point(((np.arange(256) + int(values[0] * 255)) % 256).tolist())
    return Image.merge("HSV", (turned, *rest)).convert("RGB")


def _on_tensor(name: str, image: Image.Image, values: list[float]) -> Image.Image:
    from torchvision.transforms.v2 import functional

    changed = getattr(functional, name)(functional.pil_to_tensor(image), values[0])
    return Image.fromarray(changed.permute(1, 2, 0).numpy())


def _gaussian_blur(image: Image.Image, values: list[float]) -> Image.Image:
    levels = np.asarray(image, np.float32)
    for size, sigma in zip(values[:2], values[2:4], strict=True):
        levels, radius = levels.swapaxes(0, 1), int(size) // 2
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        padded = np.pad(levels, ((radius, radius), (0, 0), (0, 0)), "reflect")
        windows = np.lib.stride_tricks.sliding_window_view(padded, len(weights), axis=0)
        levels = np.einsum("...t,t->...", windows, (weights / weights.sum()).astype(np.float32))
    return Image.fromarray(np.rint(levels).astype(np.uint8))


def _affine(image: Image.Image, values: list[float]) -> Image.Image:
    filter, red, green, blue, width, height = map(int, values[6:])
    size, mode = (width, height) if width else image.size, Image.Resampling[FILTERS[filter].upper()]
    fill = red, green, blue
    return image.transform(size, Image.Transform.AFFINE, values[:6], mode, fillcolor=fill)


def _tensor_affine(image: Image.Image, values: list[float]) -> Image.Image:
    import torch

    filter, *fill, width, height = map(int, values[6:])
    x, y = np.meshgrid(np.arange(width or image.width), np.arange(height or image.height))
    places = np.stack([x + 0.5, y + 0.5, np.ones(x.shape)], -1) @ np.reshape(values[:6], (2, 3)).T
    grid = torch.from_numpy(places * 2 / image.size - 1)[None]
    source = torch.from_numpy(np.array(image.convert("RGBA"), float)).permute(2, 0, 1)[None]
    sampled = torch.nn.functional.grid_sample(source, grid, FILTERS[filter], align_corners=False)
    levels, cover = np.split(sampled[0].permute(1, 2, 0).numpy(), [3], axis=2)
    if fill[0] >= 0:
        levels = (levels - fill) * cover / 255 + fill
    return Image.fromarray(np.rint(levels).astype(np.uint8))


def _window(image: Image.Image, values: list[float]) -> Image.Image:
    left, top, width, height, padding, *fill = map(int, values[:8])
    if PADDINGS[padding] == "constant":
        window = Image.new("RGB", (width, height), tuple(fill))
        window.paste(image, (-left, -top))
        return window
    levels = np.asarray(image)
    for axis, start, count in (0, top, height), (1, left, width):
        side = levels.shape[axis]
        before, after = max(-start, 0), max(start + count - side, 0)
        places = np.pad(np.arange(side), (before, after), PADDINGS[padding])  # type: ignore[call-overload]
        levels = levels.take(places[start + before :][:count], axis)
    return Image.fromarray(levels)


_RULES: dict[Edit, Callable[[Image.Image, list[float]], Image.Image]] = {
    Edit.BRIGHTNESS: lambda image, v: ImageEnhance.Brightness(image).enhance(v[0]),
    Edit.CONTRAST: lambda image, v: ImageEnhance.Contrast(image).enhance(v[0]),
    Edit.SOLARIZE: lambda image, v: ImageOps.solarize(image, int(np.ceil(v[0]))),
    Edit.SOLARIZE_ADD: _solarize_add,
    Edit.POSTERIZE: lambda image, v: image.point(lambda level: level & 0xFF00 >> min(int(v[0]), 8)),
    Edit.INVERT: lambda image, _: ImageOps.invert(image),
    Edit.AUTOCONTRAST: lambda image, _: ImageOps.autocontrast(image),
    Edit.EQUALIZE: lambda image, _: ImageOps.equalize(image),
    Edit.SATURATION: lambda image, v: ImageEnhance.Color(image).enhance(v[0]),
    Edit.HUE: _hue,
    Edit.TENSOR_HUE: partial(_on_tensor, "adjust_hue"),
    Edit.TENSOR_BRIGHTNESS: partial(_on_tensor, "adjust_brightness"),
    Edit.TENSOR_SHARPNESS: partial(_on_tensor, "adjust_sharpness"),
    Edit.TENSOR_CONTRAST: partial(_on_tensor, "adjust_contrast"),
    Edit.TENSOR_SATURATION: partial(_on_tensor, "adjust_saturation"),
    Edit.GREY: lambda image, _: image.convert("L").convert("RGB"),
    Edit.SHARPNESS: lambda image, v: ImageEnhance.Sharpness(image).enhance(v[0]),
    Edit.GAUSSIAN_BLUR: _gaussian_blur,
    Edit.PILLOW_BLUR: lambda image, v: image.filter(ImageFilter.GaussianBlur(v[0])),
    Edit.AFFINE: _affine,
    Edit.TENSOR_AFFINE: _tensor_affine,
    Edit.WINDOW: _window,
    Edit.FLIP: lambda image, v: reference.flip(image, int(v[0]), int(v[1])),
    Edit.RESIZE: lambda image, v: reference.resize(
        image, (int(v[0]), int(v[1])), FILTERS[int(v[2])]
    ),
}
