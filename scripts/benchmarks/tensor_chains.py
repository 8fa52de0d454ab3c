"""Each job's work on uint8 tensors, with torchvision's decoder and its v2 transforms.

The decoder gives channels-last pixels, which resize fastest. Batches are wanted as planes, so
each view is made contiguous once it is small. Floats come last, in the main process.
"""

from collections.abc import Callable
from typing import Any

from benchmarks import jobs
from benchmarks.jobs import SIDE, Job
from benchmarks.recipes import (
    BLUR_TAPS,
    DINO_VIEWS,
    JITTER,
    MEAN,
    SEGMENTATION_AREA,
    SEGMENTATION_SIDE,
    STD,
)


def _views(chain: str) -> list[list[Any]]:
    import torch
    from torchvision.transforms import InterpolationMode, v2

    linear, cubic = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
    planes, flip = torch.Tensor.contiguous, v2.RandomHorizontalFlip()

    def cropped(side: int = SIDE, area: Any = (0.08, 1), mode: Any = linear) -> list[Any]:
        return [v2.RandomResizedCrop(side, area, interpolation=mode), planes]

    def distorted(side: int, area: Any, blur: float, solarize: float) -> list[Any]:
        return [
            *cropped(side, area, cubic),
            flip,
            v2.RandomApply([v2.ColorJitter(*JITTER)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(BLUR_TAPS)], blur),
            *[v2.RandomSolarize(128, solarize)] * (solarize > 0),
        ]

    if chain == "dino":
        return [distorted(*view) for view in DINO_VIEWS]
    trivial = v2.TrivialAugmentWide
    # timm draws two operations and applies each half of the time, at 9 tenths of its range.
    operation = v2.RandomApply([v2.RandAugment(1, 27, interpolation=linear)], 0.5)
    steps = {
        "tiny": [],
        "eval": [v2.Resize(256), v2.CenterCrop(SIDE), planes],
        "timm-eval": [v2.Resize(256, cubic), v2.CenterCrop(SIDE), planes],
        "clip": cropped(SIDE, (0.9, 1), cubic),
        "timm": [*cropped(mode=cubic), flip, operation, operation],
        "reference": [*cropped(176), flip, trivial(interpolation=linear)],
        "trivial": [*cropped(), flip, trivial()],
        "jitter": [*cropped(), flip, v2.ColorJitter(0.4, 0.4, 0.4)],
        "simclr": distorted(SIDE, (0.08, 1), 0.5, 0.2),
        "segmentation": [v2.RandomResizedCrop(SEGMENTATION_SIDE, SEGMENTATION_AREA)],
        **dict.fromkeys(["train", "lambda", "convert"], (*cropped(), flip)),
    }
    return [steps[chain]]


def sample_maker(job: Job) -> Callable[..., Any]:
    """Makes uint8 pixels, a label and maybe tokens of a sample's stored fields."""
    import torch
    from torchvision import tv_tensors
    from torchvision.io import decode_image

    views = _views(job.peers_chain)
    tokenize = jobs.caption_tokens() if job.has_captions else None

    def decoded(data: Any, mode: str) -> Any:
        return decode_image(torch.frombuffer(data, dtype=torch.uint8), mode)

    def through(steps: list[Any], value: Any) -> Any:
        for step in steps:
            value = step(value)
        return value

    def with_mask(data: Any, mask: Any) -> Any:
        pair = decoded(data, "RGB"), tv_tensors.Mask(decoded(mask, "UNCHANGED")[0])
        pair = [each.as_subclass(torch.Tensor).contiguous() for each in through(views[0], pair)]
        return [each.flip(-1) for each in pair] if torch.rand(1) < 0.5 else pair

    def with_label(data: Any, label: Any, *captions: Any) -> Any:
        image = decoded(data, "GRAY" if job.chain == "tiny" else "RGB")
        made = [through(steps, image) for steps in views]
        tokens = [tokenize(str(caption, "utf-8")) for caption in captions]
        return made if len(made) > 1 else made[0], int(bytes(label)), *tokens

    return with_label if job.target == "cls" else with_mask


def batch_finisher(chain: str) -> Callable[[Any], Any]:
    """Turns a collated batch's levels into floats, and erases in those."""
    import torch
    from torchvision.transforms import v2

    mean, std = 255 * torch.tensor([MEAN, STD])[..., None, None]
    scale = 1 / std
    erasing = {"timm": (0.25, "random"), "reference": (0.1, 0)}
    erasing |= dict.fromkeys(["trivial", "jitter"], (0.25, 0))
    chance, value = erasing.get(chain, (0, 0))
    erase = v2.RandomErasing(chance, value=value, inplace=True)

    def floats(levels: Any) -> Any:
        if chain == "tiny":
            return levels.float().div_(255)
        images = torch.empty(levels.shape)
        # One image, or one frame of a clip, stays in the cache.
        for image, own in zip(images.flatten(0, -4), levels.flatten(0, -4), strict=True):
            image.copy_(own).sub_(mean).mul_(scale)
            if chance:
                erase(image)
        return images

    def finish(batch: Any) -> Any:
        levels, labels, *tokens = batch
        images = [*map(floats, levels)] if isinstance(levels, list) else floats(levels)
        return images, labels.long(), *tokens

    return finish
