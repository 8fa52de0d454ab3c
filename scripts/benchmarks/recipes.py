"""The augmentation recipes that people train with, written as their libraries' users write them."""

import random
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageFilter, ImageOps

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JITTER = 0.4, 0.4, 0.2, 0.1
BLUR_TAPS = 9
SEGMENTATION_SIDE, SEGMENTATION_AREA = 512, (0.25, 1.0)
# Each view's side, its share of the area, and how often it is blurred and solarized.
DINO_VIEWS = [(224, (0.4, 1), 1, 0), (224, (0.4, 1), 0.1, 0.2), *[(96, (0.05, 0.4), 0.5, 0)] * 8]


def timm_train() -> Any:
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(224, is_training=True, interpolation="bicubic", **options)


def timm_eval() -> Any:
    from timm.data import create_transform

    return create_transform(224, interpolation="bicubic")


def clip() -> Any:
    from open_clip import image_transform

    return image_transform(224, is_train=True)


def reference() -> Any:
    import torch
    from torchvision import transforms as v1

    return v1.Compose(
        [
            v1.RandomResizedCrop(176),
            v1.RandomHorizontalFlip(),
            v1.TrivialAugmentWide(interpolation=v1.InterpolationMode.BILINEAR),
            v1.PILToTensor(),
            v1.ConvertImageDtype(torch.float32),
            v1.Normalize(MEAN, STD),
            v1.RandomErasing(0.1),
        ]
    )


def _distorted(side: int, area: tuple[float, float], *last: Any) -> Any:
    from torchvision import transforms as v1

    return v1.Compose(
        [
            v1.RandomResizedCrop(side, area, interpolation=v1.InterpolationMode.BICUBIC),
            v1.RandomHorizontalFlip(),
            v1.RandomApply([v1.ColorJitter(*JITTER)], p=0.8),
            v1.RandomGrayscale(0.2),
            *last,
            v1.ToTensor(),
            v1.Normalize(MEAN, STD),
        ]
    )


def simclr() -> Any:
    from torchvision import transforms as v1

    blur = v1.RandomApply([v1.GaussianBlur(BLUR_TAPS)], p=0.5)
    return _distorted(224, (0.08, 1), blur, v1.RandomSolarize(128, 0.2))


class Sometimes:
    """As in DINO's code, the blur and the solarization are the user's own, on Pillow."""

    def __init__(self, probability: float, change: Callable[[Image.Image], Image.Image]) -> None:
        self.probability, self.change = probability, change

    def __call__(self, image: Image.Image) -> Image.Image:
        return self.change(image) if random.random() < self.probability else image


def _blurred(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class MultiCrop:
    def __init__(self) -> None:
        made = {
            view: _distorted(
                *view[:2], Sometimes(view[2], _blurred), Sometimes(view[3], ImageOps.solarize)
            )
            for view in set(DINO_VIEWS)
        }
        self.chains = [made[view] for view in DINO_VIEWS]

    def __call__(self, image: Image.Image) -> list[Any]:
        return [chain(image) for chain in self.chains]


def compiled_multi_crop() -> MultiCrop:
    import wdsload

    crops = MultiCrop()
    crops.chains = [*map(wdsload.compile, crops.chains)]
    return crops


def convert() -> Any:
    from torchvision import transforms as v1

    crop = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip()]
    finish = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    return v1.Compose([v1.Lambda(lambda image: image.convert("RGB")), *crop, *finish])


def segmentation() -> Any:
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    types = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}
    return v2.Compose(
        [
            v2.RandomResizedCrop(SEGMENTATION_SIDE, SEGMENTATION_AREA),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(types, scale=True),
            v2.Normalize(MEAN, STD),
            v2.ToPureTensor(),
        ]
    )


RECIPES: dict[str, Callable[[], Any]] = {
    "timm": timm_train,
    "timm-eval": timm_eval,
    "clip": clip,
    "reference": reference,
    "simclr": simclr,
    "dino": MultiCrop,
    "dino-compiled": compiled_multi_crop,
    "convert": convert,
    "segmentation": segmentation,
}
