"""The prompts recipe."""

import re
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2

from wdsload.common.arguments import whole
from wdsload.errors import UsageError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.pipeline import Pipeline
from wdsload.recipes._opening import Url, open_source

_INTERPOLATIONS = {
    "nearest": InterpolationMode.NEAREST,
    "linear": InterpolationMode.BILINEAR,
    "bilinear": InterpolationMode.BILINEAR,
    "bicubic": InterpolationMode.BICUBIC,
    "lanczos": InterpolationMode.LANCZOS,
}
_BRACES = re.compile(r"\{\{|\}\}|\{0?\}")


def prompts(
    url: Url,
    split: str = "train",
    *,
    tokenizer: Any = None,
    max_length: int | None = None,
    size: int = 512,
    repeats: int = 100,
    interpolation: str = "bicubic",
    placeholder_token: str = "*",
    center_crop: bool = False,
    seed: int = 0,
    train: bool | None = None,
    **open_options: Any,
) -> Pipeline:
    """Samples of `image` (float32 [3,size,size], -1 to 1), `text` and `negative_text`.

    Training repeats each row, crops at random unless `center_crop`, and mirrors half the time.
    A `tokenizer` adds `tokens`, padded to `max_length` (by default its own limit, or 77).
    """
    size, repeats = whole("size", size, 1), whole("repeats", repeats, 1)
    if not isinstance(interpolation, str) or interpolation not in _INTERPOLATIONS:
        raise UsageError(
            f"interpolation must be one of {', '.join(_INTERPOLATIONS)}, not {interpolation!r}."
        )
    if not isinstance(placeholder_token, str):
        raise UsageError(f"placeholder_token must be a str, not {placeholder_token!r}.")
    data, _ = open_source(prompts, url, split, open_options)
    train = split == "train" if train is None else train
    if train:
        data = data.repeat(repeats).shuffle(seed=seed)
    square = v2.Compose(
        [
            v2.Resize(size, _INTERPOLATIONS[interpolation]),
            v2.RandomCrop(size) if train and not center_crop else v2.CenterCrop(size),
            *([v2.RandomHorizontalFlip()] if train else []),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.5] * 3),
        ]
    )
    image_fields = ";".join(sorted(IMAGE_TYPES.intersection(data.fields)))
    data = (
        data.decode(image=image_fields, text="txt", negative_text="json")
        .transform("image", square)
        .transform("text", partial(_fill, token=placeholder_token), threads=True)
        .transform("negative_text", methodcaller("get", "nprompt", ""), threads=True)
    )
    if tokenizer is None:
        return data
    limit = "model" if max_length is None else max_length
    return data.tokenize("text", tokenizer, max_length=limit, pad_to_max=True)


def _fill(template: str, token: str) -> str:
    return _BRACES.sub(lambda found: {"{{": "{", "}}": "}"}.get(found[0], token), template)
