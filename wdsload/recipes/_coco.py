"""The COCO recipe."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsload import decoders
from wdsload.common.arguments import function, whole
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.pack.sources.coco.annotations import box_of, check_annotation, is_crowd, mask_of
from wdsload.pipeline import Pipeline
from wdsload.prepare.labels import COCO_TARGET
from wdsload.recipes._opening import Url, open_source

Target = dict[str, Any]
Transform = Callable[[Any, Target], tuple[Any, Target]]


def coco(
    url: Url,
    split: str = "train",
    *,
    size: int = 640,
    transform: Transform | None = None,
    masks: bool = True,
    crowd: bool = False,
    seed: int = 0,
    train: bool | None = None,
    **open_options: Any,
) -> Pipeline:
    """Samples of `image` and `target`, a dict of `boxes`, `labels` and `masks`, as in torchvision.

    `transform(image, target)` returns both. By default the image is fitted into the top left of a
    float32 square of `size`, from 0 to 1, and mirrored half the time in training. Objects that
    leave the picture are dropped, and so are crowds unless `crowd` is set.
    """
    size = whole("size", size, 1)
    data, _ = open_source(coco, url, split, open_options)
    crowd = crowd or data.metadata.get("iscrowd") == "objects"
    stored_labels = [COCO_TARGET] if transform is None else []  # the user's own may renumber
    train = split == "train" if train is None else train
    if transform is None:
        flip = [v2.RandomHorizontalFlip()] if train else []
        transform = partial(_fit, size, v2.Compose([v2.Resize(None, max_size=size), *flip]))
    function("transform", transform)
    if train:
        data = data.shuffle(seed=seed)
    image_fields = ";".join(sorted(IMAGE_TYPES.intersection(data.fields)))
    data = data.decode(image=(image_fields, bytes), entry=("json", json.loads))
    make = partial(_sample, transform, masks, crowd)
    vars(make)["stored_labels"] = stored_labels
    return data.map(make)


def _sample(
    transform: Transform, masks: bool, crowd: bool, sample: dict[str, Any]
) -> dict[str, Any]:
    entry = sample.pop("entry")
    image = decoders.image(upright=not entry.get("ignore_exif"))(sample["image"])
    width, height = image.size
    objects = [each for each in entry["annotations"] if crowd or not is_crowd(each)]
    for each in objects:
        check_annotation(each, width, height)
    corners = torch.tensor([box_of(each, width, height) for each in objects], dtype=torch.float32)
    boxes = tv_tensors.BoundingBoxes(
        corners.view(-1, 4), format="XYXY", canvas_size=(height, width)
    )
    target = {
        "boxes": v2.functional.clamp_bounding_boxes(boxes),
        "labels": torch.tensor([each["category_id"] for each in objects], dtype=torch.int64),
    }
    if masks:
        layers = np.empty((len(objects), height, width), np.uint8)
        for each, layer in zip(objects, layers, strict=True):
            layer[:] = mask_of(each, width, height)
        target["masks"] = tv_tensors.Mask(layers)
    sample["image"], target = transform(image, target)
    # An object that shrinks below a pixel is still in the picture.
    _, visible = v2.functional.sanitize_bounding_boxes(target["boxes"], min_size=1e-3, min_area=0)
    for name in target.keys() & {"boxes", "labels", "masks"}:
        target[name] = target[name].as_subclass(torch.Tensor)[visible]
    source_size = tuple(entry.get("source_size", (height, width)))  # as before --short-side
    return sample | {"target": target | {"image_id": entry["id"], "source_size": source_size}}


def _fit(size: int, resize: Transform, image: Image.Image, target: Target) -> tuple[Any, Target]:
    image, target = resize(image, target)
    image, target = v2.Pad([0, 0, size - image.width, size - image.height])(image, target)
    return v2.functional.pil_to_tensor(image) / 255, target
