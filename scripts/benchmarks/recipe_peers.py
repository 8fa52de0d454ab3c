"""The recipes in DALI's, Albumentations' and FFmpeg's operations, where those can do the work."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.jobs import SIDE
from benchmarks.recipes import (
    BLUR_TAPS,
    DINO_VIEWS,
    JITTER,
    MEAN,
    SEGMENTATION_AREA,
    SEGMENTATION_SIDE,
    STD,
)

# Neither has timm's RandAugment with erasing by noise, and only DALI has TrivialAugmentWide.
IN_ALBUMENTATIONS = "timm-eval", "clip", "simclr", "dino", "convert", "segmentation"
IN_DALI = (*IN_ALBUMENTATIONS, "reference")
IN_FFMPEG = "timm-eval", "clip", "convert"
_CROPS = {"clip": (0.9, 1.0), "simclr": (0.08, 1.0), "convert": (0.08, 1.0)}


def dali_graph(recipe: str, data: Any, mask: Any) -> list[Any]:
    """The outputs of one sample: its views, or its image and its mask. It needs conditionals."""
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

    is_linear = recipe in ("convert", "reference", "segmentation")
    resizing = {"interp_type": types.INTERP_LINEAR if is_linear else types.INTERP_CUBIC}

    def finished(image: Any, mirror: Any = 0) -> Any:
        mean, std = ([255 * each for each in part] for part in (MEAN, STD))
        return fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=mirror)

    def sometimes(probability: float) -> Any:
        return fn.random.coin_flip(probability=probability, dtype=types.BOOL)

    def distorted(image: Any, blur: float, solarize: float, taps: int = 0) -> Any:
        if sometimes(0.8):
            b, c, s = [fn.random.uniform(range=[1 - each, 1 + each]) for each in JITTER[:3]]
            hue = fn.random.uniform(range=[-360 * JITTER[3], 360 * JITTER[3]])
            image = fn.color_twist(image, brightness=b, contrast=c, saturation=s, hue=hue)
        if sometimes(0.2):
            image = fn.saturation(image, saturation=0)
        if sometimes(blur):
            sigma = fn.random.uniform(range=[0.1, 2])
            image = fn.gaussian_blur(image, sigma=sigma, window_size=taps)
        if solarize > 0:  # noqa: SIM102 (this one is decided once, the next for each image)
            if sometimes(solarize):
                table = [level if level < 128 else 255 - level for level in range(256)]
                image = fn.lookup_table(image, keys=[*range(256)], values=table, dtype=types.UINT8)
        return finished(image, fn.random.coin_flip())

    if recipe == "timm-eval":
        sizes = {"resize_shorter": 256, "crop": (224, 224)}  # it resizes only what it keeps
        return [finished(fn.resize_crop_mirror(fn.decoders.image(data), **sizes, **resizing))]
    if recipe == "dino":
        whole, views = fn.decoders.image(data), []
        for side, area, blur, solarize in DINO_VIEWS:
            view = fn.random_resized_crop(whole, size=side, random_area=area, **resizing)
            views.append(distorted(view, blur, solarize))
        return views
    if recipe == "segmentation":
        shape, size = fn.peek_image_shape(data), [SEGMENTATION_SIDE] * 2
        box = fn.random_crop_generator(shape, random_area=SEGMENTATION_AREA)
        mirror, slicing = fn.random.coin_flip(), {"axes": [0, 1]}
        image = fn.decoders.image_slice(data, *box, **slicing)
        labels = fn.decoders.image_slice(mask, *box, output_type=types.GRAY, **slicing)
        labels = fn.flip(
            fn.resize(labels, size=size, interp_type=types.INTERP_NN), horizontal=mirror
        )
        image = finished(fn.resize(image, size=size, **resizing), mirror)
        return [image, fn.cast(fn.reshape(labels, shape=size, layout=""), dtype=types.INT64)]
    side = 176 if recipe == "reference" else 224
    image = fn.decoders.image_random_crop(data, random_area=_CROPS.get(recipe, (0.08, 1.0)))
    image = fn.resize(image, size=[side, side], **resizing)
    if recipe == "simclr":
        return [distorted(image, 0.5, 0.2, BLUR_TAPS)]
    if recipe != "reference":
        return [finished(image, 0 if recipe == "clip" else fn.random.coin_flip())]
    image = finished(trivial_augment_wide(image, fill_value=0), fn.random.coin_flip())
    if sometimes(0.1):
        anchor, shape = (fn.random.uniform(range=r, shape=2) for r in ([0, 0.5], [0.15, 0.6]))
        image = fn.erase(image, anchor=anchor, shape=shape, axes=[1, 2], normalized=True)
    return [image]


def albumentations_chain(recipe: str) -> Callable[..., Any]:
    """Of the stored bytes. It shrinks by area, OpenCV's only resizing that does not alias."""
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)  # as its documentation advises in DataLoader workers
    recipe = "convert" if recipe == "train" else recipe
    is_linear = recipe in ("convert", "eval", "segmentation")
    mode = cv2.INTER_LINEAR if is_linear else cv2.INTER_CUBIC
    resizing = {"interpolation": mode, "area_for_downscale": "image"}

    def chain(*steps: Any) -> Any:
        return A.Compose([*steps, A.Normalize(MEAN, STD), A.ToTensorV2()])

    def cropped(side: int, area: tuple[float, float]) -> list[Any]:
        return [A.RandomResizedCrop((side, side), area, **resizing), A.HorizontalFlip()]

    def distorted(side: int, area: Any, blur: float, solarize: float, taps: int = 0) -> Any:
        return chain(
            *cropped(side, area),
            A.ColorJitter(*JITTER, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur((taps, taps), (0.1, 2), p=blur),
            A.Solarize(p=solarize),
        )

    chains = {
        "eval": lambda: [chain(A.SmallestMaxSize(256, **resizing), A.CenterCrop(224, 224))],
        "clip": lambda: [chain(cropped(224, _CROPS["clip"])[0])],
        "simclr": lambda: [distorted(224, _CROPS["simclr"], 0.5, 0.2, BLUR_TAPS)],
        "dino": lambda: [distorted(*view) for view in DINO_VIEWS],
        "convert": lambda: [chain(*cropped(224, _CROPS["convert"]))],
        "segmentation": lambda: [chain(*cropped(SEGMENTATION_SIDE, SEGMENTATION_AREA))],
    }[recipe.removeprefix("timm-")]()

    def prepare(sample: tuple[bytes, bytes]) -> Any:
        image = cv2.imdecode(np.frombuffer(sample[0], np.uint8), cv2.IMREAD_COLOR_RGB)
        if recipe == "segmentation":
            mask = cv2.imdecode(np.frombuffer(sample[1], np.uint8), cv2.IMREAD_UNCHANGED)
            both = chains[0](image=image, mask=mask)
            return both["image"], both["mask"].long()
        views = [each(image=image)["image"] for each in chains]
        return views if recipe == "dino" else views[0], int(sample[1])

    return prepare


def ffmpeg_filters(chain: str) -> Callable[[int, int], str]:
    """Describes the filters for an image of a width and a height."""
    import torch
    from torchvision.transforms import RandomResizedCrop

    flags = "flags=bicubic" if chain in ("clip", "timm-eval") else "flags=bilinear"

    def central(width: int, height: int) -> str:
        width, height = (256 * side // min(width, height) for side in (width, height))
        corner = f"{round((width - SIDE) / 2)}:{round((height - SIDE) / 2)}"
        return f"scale={width}:{height}:{flags},format=rgb24,crop={SIDE}:{SIDE}:{corner}"

    def at_random(width: int, height: int) -> str:
        shape, area = torch.empty(3, height, width, device="meta"), _CROPS.get(chain, (0.08, 1))
        top, left, height, width = RandomResizedCrop.get_params(shape, area, (3 / 4, 4 / 3))
        flip = ",hflip" if chain != "clip" and random.random() < 0.5 else ""
        return f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:{flags},format=rgb24{flip}"

    return central if chain.endswith("eval") else at_random
