"""The kohya recipe. Its batches are planned from the index alone; no media is read for that."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import wdsload
from wdsload.ops.video import FRAMES_TYPE, Video
from wdsload.pack.kohya import EXTENSIONS
from wdsload.pack.kohya_rules import Settings
from wdsload.pipeline import Pipeline
from wdsload.recipes._common import Url, open_source
from wdsload.table.metadata import Metadata
from wdsload.transforms import cover_and_crop

_to_bucket = partial(cover_and_crop, scale=1 / 127.5, bias=-1.0)


class Clip(NamedTuple):
    """One sample of a record. The clips of a batch differ only in `start`."""

    dataset: int
    size: tuple[int, int]
    length: int
    start: int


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
    float32 from -1 to 1; `control` where its dataset has them; and with a `tokenizer`, `tokens`.
    """
    data, packed = open_source(kohya, url, split, open_options, needs="datasets")
    train = split == "train" if train is None else train
    datasets = [Settings(**fields) for fields in packed.metadata["datasets"]]
    parts = []
    for number, settings in enumerate(datasets):
        part = data.expand(partial(_clips, number, settings))
        if not len(part):
            continue
        types = (*EXTENSIONS[settings.kind], FRAMES_TYPE)
        fields: dict[str, Any] = {settings.kind: (";".join(types), bytes)}
        if settings.has_control:
            fields["control"] = (";".join(f"control.{name}" for name in types), bytes)
        part = part.repeat(settings.num_repeats if train else 1).decode(text="txt", **fields)
        parts.append(part.map(partial(_cut, settings), threads=True))

    data = wdsload.mix(parts)
    if train:
        data = data.shuffle(seed)
    if tokenizer is not None:
        data = data.tokenize("text", tokenizer, max_length=max_length)
    return data.bucket(_bucket, partial(_batch_size, datasets), drop_last=drop_last)


def _bucket(record: Metadata) -> Clip:
    return record.variant._replace(start=0)


def _batch_size(datasets: list[Settings], bucket: Clip) -> int:
    return datasets[bucket.dataset].batch_size


def _clips(dataset: int, settings: Settings, record: Metadata) -> list[Clip]:
    if not record.key.startswith(f"{dataset}_"):
        return []
    size = settings.bucket_for(record.width, record.height)
    windows = settings.windows(record.frames) if settings.kind == "video" else [(0, 1)]
    return [Clip(dataset, size, length, start) for start, length in windows]


def _cut(settings: Settings, sample: dict[str, Any]) -> dict[str, Any]:
    clip = sample["__variant__"]
    cut = {"__key__": sample["__key__"], "text": sample["text"]}
    for name in (settings.kind, "control") if settings.has_control else (settings.kind,):
        if settings.kind == "image":
            cut[name] = torch.from_numpy(_to_bucket(sample[name], clip.size))
        else:
            cut[name] = _window(Video(sample[name]), clip, settings)
    if settings.kind == "video":
        cut["__key__"] += f"_{clip.start:05d}-{clip.length:03d}"
        cut["frame_start"] = clip.start
    return cut


def _window(video: Video, clip: Clip, settings: Settings) -> torch.Tensor:
    numbers = settings.frame_numbers(clip.start, clip.length, len(video))
    frames = np.empty((clip.length, 3, clip.size[1], clip.size[0]), np.float32)
    for frame, out in zip(video.frames(numbers, cover=clip.size), frames, strict=True):
        _to_bucket(frame, clip.size, out=out)
    return torch.from_numpy(frames).transpose(0, 1)
