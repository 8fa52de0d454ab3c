"""The EMNIST recipe."""

from typing import Any

import torch
from torchvision.transforms import v2

from wdsload.pipeline import Pipeline
from wdsload.recipes._opening import Url, open_source


def emnist(
    url: Url, split: str = "train", *, seed: int = 0, train: bool | None = None, **open_options: Any
) -> Pipeline:
    """Samples of `image` (float32 [1,28,28], 0 to 1), `label` (its id, from 4) and `text`."""
    data, packed = open_source(emnist, url, split, open_options, needs="vocabulary")
    if split == "train" if train is None else train:
        data = data.shuffle(seed=seed)
    return (
        data.decode(image="npy", label="cls", text="cls")
        .transform("image", v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]))
        .transform("text", packed.metadata["vocabulary"].__getitem__, threads=True)
    )
