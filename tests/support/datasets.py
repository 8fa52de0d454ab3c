"""Small packed datasets, and the usual transform chains."""

import numpy as np
import torch
from torchvision.transforms import v2

import wdsload
from tests.support.images import encode, picture

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def train_chain(size=16):
    crop = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]
    return v2.Compose([*crop, *TO_FLOAT, v2.Normalize(MEAN, STD)])


def keys(count, prefix="s"):
    return [f"{prefix}{number:04d}" for number in range(count)]


def write(folder, samples, **options):
    with wdsload.ShardWriter(folder, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def write_numbers(folder, count, per_shard=1000, prefix="s"):
    samples = (
        {"__key__": key, "cls": number, "txt": f"text {number}", "npy": np.arange(3) + number}
        for number, key in enumerate(keys(count, prefix))
    )
    return write(folder, samples, max_count=per_shard)


def write_pictures(folder, count=23, per_shard=7):
    """Three shapes of picture; every fourth is a PNG."""
    samples = []
    for number, key in enumerate(keys(count)):
        image = picture(*[(48, 32), (32, 48), (40, 40)][number % 3], seed=number)
        field, data = ("jpg", encode(image)) if number % 4 else ("png", encode(image, "PNG"))
        samples.append({"__key__": key, field: data, "cls": number, "txt": "a b " * (number % 5)})
    return write(folder, samples, max_count=per_shard)


def open_pictures(folder, **options):
    return wdsload.open(folder, **options).decode(image="jpg;png", label="cls", text="txt")


def flip_a_bit(folder, key, field):
    """Damage that field's first byte; returns the shard's name."""
    for shard in sorted(folder.glob("*.tar")):
        data = bytearray(shard.read_bytes())
        if (at := data.find(f"{key}.{field}\0".encode())) >= 0:
            data[at + 512] ^= 1
            shard.write_bytes(data)
            return shard.name
    raise LookupError(key)
