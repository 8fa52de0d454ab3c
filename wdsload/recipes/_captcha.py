"""The captcha recipe."""

from typing import Any

import torch
from torchvision.transforms import v2

from wdsload.common.arguments import whole
from wdsload.pipeline import Pipeline
from wdsload.recipes._opening import Url, open_source
from wdsload.transforms import character_tokenizer

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def captcha(
    url: Url,
    split: str = "train",
    *,
    width: int = 300,
    height: int = 80,
    seed: int = 0,
    train: bool | None = None,
    **open_options: Any,
) -> Pipeline:
    """Samples of `image` (float32 [3,height,width], normalised), `text`, `tokens` and `lengths`.

    Tokens are `<s>`, an id per character and `</s>`, padded with 0.
    """
    width, height = whole("width", width, 1), whole("height", height, 1)
    data, packed = open_source(captcha, url, split, open_options, needs="vocabulary")
    if split == "train" if train is None else train:
        data = data.shuffle(seed=seed)
    stretch = v2.Compose(
        [
            v2.Resize((height, width)),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    tokenizer = character_tokenizer(packed.metadata["vocabulary"], start="<s>", end="</s>", pad=" ")
    return (
        data.decode(image="png;jpg;jpeg", text="txt")
        .transform("image", stretch)
        .tokenize("text", tokenizer)
    )
