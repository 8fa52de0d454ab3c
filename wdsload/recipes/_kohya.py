"""The kohya recipe. Its batches follow from the index alone; no media is read for that."""

import json
import random
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from wdsload import native
from wdsload.columns.metadata import Metadata
from wdsload.ops.decode.video import BriefVideo
from wdsload.pack.sources.kohya.rules import CONTROL_SIZES_FILE, STEP, Augmentation, Settings, Size
from wdsload.pipeline import Pipeline, mix
from wdsload.recipes._captions import caption_for
from wdsload.recipes._opening import Url, open_source, parsed_file
from wdsload.transforms import cover_and_crop, covering_size, covering_view

_SCALE, _BIAS = 1 / 127.5, -1.0
_to_bucket = partial(cover_and_crop, scale=_SCALE, bias=_BIAS)


class Clip(NamedTuple):
    """One sample of a record. A saved state's fingerprint covers these four fields."""

    dataset: int
    size: Size
    length: int
    start: int


class KohyaBucket(NamedTuple):
    """What the samples of a batch share. Sizes are (width, height)."""

    dataset: int
    size: Size
    length: int
    controls: tuple[Size, ...]


def kohya(
    url: Url,
    split: str = "train",
    *,
    tokenizer: Any = None,
    max_length: int | None = None,
    drop_last: bool = False,
    seed: int = 0,
    train: bool | None = None,
    **open_options: Any,
) -> Pipeline:
    """Batches of one dataset, one bucket and one clip length, in the config's batch sizes.

    A batch has `text`, and `image` [B,3,H,W] or else `video` [B,3,T,H,W] with `frame_start`, as
    float32 from -1 to 1; `control`, `control_1` and so on where its samples have them; and with
    a `tokenizer`, `tokens`. Images come with SDXL's `original_size` and `crop_top_left`.
    """
    data, packed = open_source(kohya, url, split, open_options, needs="datasets")
    train = split == "train" if train is None else train
    datasets = [Settings(**fields) for fields in packed.metadata["datasets"]]
    control_sizes = {}
    if CONTROL_SIZES_FILE in packed.metadata.get("files", ()):
        control_sizes = parsed_file(packed, CONTROL_SIZES_FILE, lambda t: json.loads(t)["sizes"])
    parts = [data.expand(partial(_clips, number, own)) for number, own in enumerate(datasets)]
    repeated = [
        part.repeat(settings.num_repeats if train else 1)
        for part, settings in zip(parts, datasets, strict=True)
    ]
    if train:
        repeated = _with_regularisation_balanced(repeated, datasets)
    ready = []
    for part, settings in zip(repeated, datasets, strict=True):
        if len(part):
            rules = Augmentation(**settings.augmentation)
            cut = partial(_cut, settings, rules, train)
            ready.append(part.map(cut, threads=not (train and rules.is_random)))

    data = mix(ready)
    if train:
        data = data.shuffle(seed=seed)
    if tokenizer is not None:
        data = data.tokenize("text", tokenizer, max_length=max_length)
    sizes = {_config_number(datasets, at): own.batch_size for at, own in enumerate(datasets)}
    bucket = partial(_bucket, datasets, control_sizes)
    return data.bucket(bucket, partial(_batch_size, sizes), drop_last=drop_last)


def _with_regularisation_balanced(
    parts: list[Pipeline], datasets: list[Settings]
) -> list[Pipeline]:
    """In each of sd-scripts' datasets, the `is_reg` images come as often as all the others."""
    balanced = list(parts)
    for dataset in {settings.subset_of for settings in datasets if settings.is_reg}:
        subsets = [at for at, settings in enumerate(datasets) if settings.subset_of == dataset]
        regularising = [at for at in subsets if datasets[at].is_reg and len(parts[at])]
        wanted = sum(len(parts[at]) for at in subsets if not datasets[at].is_reg)
        held = sum(len(parts[at]) for at in regularising)
        for at in regularising if wanted else ():
            share = wanted * len(parts[at]) // held
            wanted, held = wanted - share, held - len(parts[at])
            balanced[at] = parts[at].repeat(-(-share // len(parts[at]))).select(range(share))
    return balanced


def _config_number(datasets: list[Settings], number: int) -> int:
    subset_of = datasets[number].subset_of
    return number if subset_of is None else subset_of


def _bucket(
    datasets: list[Settings], control_sizes: Mapping[str, list[Size]], record: Metadata
) -> KohyaBucket:
    clip = record.variant
    alike = [clip.size for field in record.fields if field.startswith("control")]
    controls = tuple((width, height) for width, height in control_sizes.get(record.key, alike))
    return KohyaBucket(_config_number(datasets, clip.dataset), clip.size, clip.length, controls)


def _batch_size(sizes: dict[int, int], bucket: KohyaBucket) -> int:
    return sizes[bucket.dataset]


def _clips(dataset: int, settings: Settings, record: Metadata) -> list[Clip]:
    if not record.key.startswith(f"{dataset}_"):
        return []
    size = settings.bucket_for(record.width, record.height)
    windows = settings.windows(record.frames) if settings.kind == "video" else [(0, 1)]
    return [Clip(dataset, size, length, start) for start, length in windows]


def _cut(
    settings: Settings, rules: Augmentation, train: bool, sample: dict[str, Any]
) -> dict[str, Any]:
    clip = sample["__variant__"]
    cut: dict[str, Any] = {
        name: sample[name] for name in ("__key__", "__bucket__") if name in sample
    }
    cut["text"] = sample["txt"].decode()
    media = {
        field.partition(".")[0] if "." in field else settings.kind: data
        for field, data in sample.items()
        if field not in ("txt", "json") and not field.startswith("__")
    }
    if settings.kind == "video":
        cut["__key__"] += f"_{clip.start:05d}-{clip.length:03d}"
        cut["frame_start"] = clip.start
        return cut | {name: _window(data, clip, settings) for name, data in media.items()}
    if settings.subset_of is not None:
        cut |= {"text": caption_for(cut["text"], rules, train), "is_reg": settings.is_reg}
    place = (random.random(), random.random()) if train and rules.random_crop else None
    flip = train and rules.flip_aug and random.random() < 0.5
    cut |= _conditioning(media["image"], clip.size, place, flip)
    for name, data in media.items():
        if name != "image" and settings.sizes_controls_apart:
            pixels = _control_apart(data, settings)
        else:
            pixels = _crop_at(data, clip.size, place) if place else _to_bucket(data, clip.size)
        cut[name] = torch.from_numpy(pixels[..., ::-1].copy() if flip else pixels)
    return cut


def _corner(covering: Size, size: Size, place: tuple[float, float] | None) -> tuple[int, int]:
    """`place` gives the left and top edge as shares of the room that there is; None, the centre."""
    across, down = covering[0] - size[0], covering[1] - size[1]
    if place is None:
        return across // 2, down // 2
    return int(place[0] * (across + 1)), int(place[1] * (down + 1))


def _conditioning(
    data: bytes, size: Size, place: tuple[float, float] | None, flip: bool
) -> dict[str, torch.Tensor]:
    """What SDXL is told of an image. A flipped one's corner is that in the flipped whole."""
    width, height = native.check_image(data, decode=False)
    covering = covering_size(width, height, size)
    left, top = _corner(covering, size, place)
    corner = top, covering[0] - size[0] - left if flip else left
    return {"original_size": torch.tensor([height, width]), "crop_top_left": torch.tensor(corner)}


def _crop_at(data: bytes, size: Size, place: tuple[float, float]) -> np.ndarray:
    width, height = covering_size(*native.check_image(data, decode=False), size)
    left, top = _corner((width, height), size, place)
    return _to_bucket(data, (width, height))[:, top : top + size[1], left : left + size[0]]


def _control_apart(data: bytes, settings: Settings) -> np.ndarray:
    width, height = native.check_image(data, decode=False)
    size = settings.control_size(width, height)
    if not settings.no_resize_control or size != (width - width % STEP, height - height % STEP):
        return _to_bucket(data, size)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    return _to_bucket(data, (width, height))[:, top : top + size[1], left : left + size[0]]


def _window(data: bytes, clip: Clip, settings: Settings) -> torch.Tensor:
    def covering(size: Size) -> native.Rendition:
        view, filter = covering_view(*size, clip.size)
        out = np.empty((clip.length, 3, clip.size[1], clip.size[0]), np.float32)
        return native.rendition(view, out, [0], filter=filter, scale=_SCALE, bias=_BIAS)

    video = BriefVideo(data)
    numbers = settings.frame_numbers(clip.start, clip.length, len(video))
    return torch.from_numpy(video.render(numbers, covering)).transpose(0, 1)
