"""Hugging Face's image processors and timm's NaFlex, beside the same in a DataLoader."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from PIL import Image

import wdsload
from benchmarks.contenders import CONTENDERS, endless, from_dataloader
from benchmarks.data import Settings
from benchmarks.jobs import Feed, Job
from benchmarks.race import entrants, race
from benchmarks.report import Table
from benchmarks.throughput import describe

NAFLEX_LENGTH = 576  # timm's default
# Each class's name and the settings of its model's base release.
PROCESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen2-VL": ("Qwen2VL", {}),
    "SigLIP 2": ("Siglip2", {}),
    "SigLIP": ("Siglip", {}),
    "DINOv2": ("Bit", {"size": {"shortest_edge": 256}}),
}


def transform_of(name: str, backend: str = "") -> Any:
    if name == "naflex":
        from timm.data import create_transform

        options = {"naflex": True, "patchify": True, "max_seq_len": NAFLEX_LENGTH}
        return create_transform(is_training=True, interpolation="bicubic", **options)
    import transformers

    kind, options = PROCESSORS[name]
    return getattr(transformers, f"{kind}ImageProcessor{backend}")(**options)


@contextlib.contextmanager
def ours(job: Job, workers: int) -> Iterator[Feed]:
    data = wdsload.open(job.shards.folder).shuffle().decode(image=job.shards.field, label="cls")
    data = data.transform("image", wdsload.compile(transform_of(job.chain)))
    with data.batch(job.batch).to_tuple("image", "label").load(workers=workers) as loader:
        yield Feed(endless(loader), ahead=2 + 3 * workers)


def _by_pillow(data: bytes) -> Any:
    return Image.open(io.BytesIO(data)).convert("RGB")


def _by_torchvision(data: bytes) -> Any:
    import torch
    from torchvision.io import decode_image

    return decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode="RGB")


def _concatenated(samples: list[Any]) -> Any:
    """Straight into shared memory, as torch's own collate stacks."""
    import torch

    rows, labels = zip(*samples, strict=True)
    batch = {}
    for key, first in rows[0].items():
        parts = [row[key] for row in rows]
        memory = first._typed_storage()._new_shared(sum(part.numel() for part in parts))
        batch[key] = torch.cat(parts, out=first.new(memory).view(-1, *first.shape[1:]))
    return batch, labels


def _processed(processor: Any, samples: list[Any]) -> Any:
    images, labels = zip(*samples, strict=True)
    return dict(processor(list(images), return_tensors="pt")), labels


def in_dataloader(
    backend: str, decode: Callable[[bytes], Any], job: Job, workers: int, by_batch: bool = False
) -> contextlib.AbstractContextManager[Feed]:
    """`by_batch` calls the processor in `collate_fn`, and not for each image."""
    import torch
    import webdataset as wds

    transform, collate = transform_of(job.chain, backend), _concatenated
    if job.chain == "naflex":
        from timm.data.naflex_dataset import NaFlexCollator

        collate = NaFlexCollator(NAFLEX_LENGTH)
    elif by_batch:
        transform, collate = (lambda image: image), partial(_processed, transform)
    else:
        transform = partial(transform, return_tensors="pt")
    samples = wds.WebDataset(job.shards.tars, shardshuffle=len(job.shards.tars))
    samples = samples.shuffle(job.shuffle_buffer).to_tuple(job.shards.field, "cls")
    samples = samples.map_tuple(lambda data: transform(decode(data)), int).repeat()
    loader = torch.utils.data.DataLoader(
        samples, job.batch, num_workers=workers, collate_fn=collate
    )
    return from_dataloader(loader, workers)


_PEERS = {
    "DataLoader, Pillow": partial(in_dataloader, "Pil", _by_pillow),
    "DataLoader, torchvision": partial(in_dataloader, "", _by_torchvision),
    "DataLoader, torchvision, by batch": partial(in_dataloader, "", _by_torchvision, by_batch=True),
}
CONTENDERS["wdsload.compile"] = CONTENDERS["wdsload"]._replace(start=ours)
CONTENDERS |= {name: CONTENDERS["webdataset"]._replace(start=way) for name, way in _PEERS.items()}


def run(names: list[str], settings: Settings) -> Iterator[Table]:
    peers = [*_PEERS][:1] if names == ["naflex"] else _PEERS  # it takes no uint8 tensor
    with entrants(["wdsload.compile", *peers], settings) as everyone:
        for name in names:
            job = Job(settings.shards("photos"), name, 2 if settings.quick else 32)
            title = f"{name}'s image processor"
            if name == "naflex":
                title = f"timm's NaFlex training transform, to {NAFLEX_LENGTH} patches"
            yield Table(f"{title} ({describe(job)})", race(everyone, job, settings))
