"""The formulas recipe."""

from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from tokenizers import Tokenizer
from torchvision.transforms import v2

from wdsload import native
from wdsload.common.arguments import whole
from wdsload.pipeline import Pipeline
from wdsload.recipes._augment_ink import augment_ink
from wdsload.recipes._opening import Url, open_source, parsed_file
from wdsload.transforms import fit_and_center


def formulas(
    url: Url,
    split: str = "train",
    *,
    width: int = 1024,
    height: int = 128,
    trim: bool | None = None,
    random_magnitude: int = 5,
    seed: int = 0,
    train: bool | None = None,
    **open_options: Any,
) -> Pipeline:
    """Samples of `image` (float32 [1,height,width], light on black), `text` and its BPE tokens.

    `trim` first crops to the ink; it is on by default for the im2latex and pix2tex layouts.
    `random_magnitude`, 0 (off) to 30, is the strength of the augmentation in training.
    """
    width, height = whole("width", width, 1), whole("height", height, 1)
    random_magnitude = whole("random_magnitude", random_magnitude, 0, 30)
    data, packed = open_source(formulas, url, split, open_options, needs="layout")
    tokenizer = parsed_file(packed, "tokenizer.json", Tokenizer.from_str)
    train = split == "train" if train is None else train
    trim = packed.metadata["layout"] != "pairs" if trim is None else trim
    augment = train and random_magnitude > 0
    strength = random_magnitude / 10

    if train:
        data = data.shuffle(seed=seed)
    data = data.decode(image=("png", native.open_trimmed) if trim else "png", text="txt")
    if augment:
        jitter = v2.ColorJitter(strength, strength, strength, min(0.5, strength))
        data = data.transform("image", jitter)
    data = data.transform("image", partial(_on_black_canvas, size=(width, height)), threads=True)
    if augment:
        data = data.transform("image", partial(augment_ink, magnitude=random_magnitude))
    data = data.transform("image", _to_floats, threads=True)
    return data.tokenize("text", tokenizer, mask="attention_mask")


def _on_black_canvas(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return ImageOps.invert(fit_and_center(image, size, fill=255, grey=True))


def _to_floats(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.asarray(image)[None] / np.float32(255))
