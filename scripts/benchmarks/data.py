"""Shards to measure on: a few distinct images, repeated under new keys."""

import io
import itertools
import os
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

import wdsload
from wdsload import native
from wdsload.job.job import Job

CORES = Job.cores()
WORDS = "a photo of the small large red green old dog bird car on in near grass road water".split()  # noqa: SIM905


class Shards(NamedTuple):
    folder: Path
    field: str
    count: int
    tars: list[str]

    @property
    def nbytes(self) -> int:
        return sum(map(os.path.getsize, self.tars))


@dataclass
class Settings:
    work: Path
    photos: Path | None = None
    seconds: float = 3
    rounds: int = 5
    peers: list[str] | None = None
    device: str | None = None
    quick: bool = False  # the least work that shows whether a case runs

    @cached_property
    def jpegs(self) -> list[bytes]:
        if self.photos is None:
            pictures = (made_up_photo(seed) for seed in range(8 if self.quick else 128))
            return [encoded(picture, "JPEG", quality=92) for picture in pictures]
        paths = [p for p in self.photos.rglob("[!.]*") if p.suffix.lower() in (".jpg", ".jpeg")]
        if not paths:
            raise SystemExit(f"{self.photos} holds no JPEG files.")
        chosen = random.Random(0).sample(sorted(paths), min(len(paths), 8 if self.quick else 4096))
        return [path.read_bytes() for path in chosen]

    def shards(self, kind: str, *, captions: bool = False, masks: bool = False) -> Shards:
        """Written once for each work folder. Labels are one digit, which DALI can parse."""
        field, per_core, make = KINDS[kind]
        count = 32 if self.quick else per_core * min(max(CORES, 4), 16)
        shard_count = 4 if self.quick else 4 * max(CORES, 2)
        source = zlib.crc32(b"".join(self.jpegs))
        name = f"{kind}{'-captioned' * captions}{'-masked' * masks}"
        name += f"-{count}-{shard_count}-{source:08x}"
        folder, chance = self.work / name, random.Random(0)
        if not (folder / "shardindex.json").exists():
            images = make([*filter(is_upright, self.jpegs)] if masks else self.jpegs)
            labels = [regions(*opened([data])) for data in images[:count]] if masks else []
            per_shard = -(-count // shard_count)
            with wdsload.ShardWriter(folder, max_count=per_shard, overwrite=True) as writer:
                for number, image in zip(range(count), itertools.cycle(images)):
                    sample = {"__key__": f"{number:07d}", field: image, "cls": number % 10}
                    if masks:
                        sample["mask.png"] = labels[number % len(labels)]
                    if captions:
                        sample["txt"] = " ".join(chance.choices(WORDS, k=chance.randint(5, 30)))
                    writer.write(sample)
        return Shards(folder, field, count, sorted(map(str, folder.glob("*.tar"))))


def encoded(image: Image.Image, format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def made_up_photo(seed: int) -> Image.Image:
    """Detail at every scale, in about as many pixels and bytes as an ImageNet photo has."""
    chance = np.random.default_rng(seed)
    size = [(500, 375), (500, 333), (375, 500), (640, 480)][seed % 4]
    levels = np.full((size[1], size[0], 3), 128.0)
    for step, strength, bands in (64, 45, 3), (16, 22, 3), (4, 16, 1), (1, 12, 1):
        noise = chance.standard_normal((bands, size[1] // step, size[0] // step), np.float32)
        planes = [Image.fromarray(plane).resize(size, Image.BICUBIC) for plane in noise]
        levels += strength * np.dstack(planes)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def opened(jpegs: list[bytes]) -> list[Image.Image]:
    return [Image.open(io.BytesIO(data)).convert("RGB") for data in jpegs]


def mosaics(jpegs: list[bytes]) -> list[bytes]:
    """12 megapixels of photos side by side, since an enlarged photo has too little detail."""
    tiles = itertools.cycle([image.resize((500, 375)) for image in opened(jpegs[:256])])
    large = []
    for _ in jpegs[:4]:
        canvas = Image.new("RGB", (4000, 3000))
        for corner in itertools.product(range(0, 4000, 500), range(0, 3000, 375)):
            canvas.paste(next(tiles), corner)
        large.append(encoded(canvas, "JPEG", quality=90))
    return large


def is_upright(jpeg: bytes) -> bool:
    """The peers disagree on EXIF, so a mask can fit a turned photo for only some of them."""
    return Image.open(io.BytesIO(jpeg)).getexif().get(ExifTags.Base.Orientation, 1) == 1


def regions(image: Image.Image) -> bytes:
    """A mask with outlines that follow the photo's large shapes."""
    smooth = image.convert("L").resize((12, 9)).resize(image.size, Image.BICUBIC)
    return encoded(Image.fromarray(np.asarray(smooth) // 40), "PNG")


def thumbnails(jpegs: list[bytes]) -> list[bytes]:
    return [encoded(image.convert("L").resize((28, 28)), "PNG") for image in opened(jpegs[:256])]


# The field, samples for each core, and how to make the distinct images from the photos.
KINDS: dict[str, tuple[str, int, Callable[[list[bytes]], list[bytes]]]] = {
    "photos": ("jpg", 2048, list),
    "tiled": ("jpg", 2048, lambda jpegs: [native.tile_jpeg(data) for data in jpegs]),
    "large": ("jpg", 64, mosaics),
    "png": ("png", 512, lambda jpegs: [encoded(image, "PNG") for image in opened(jpegs[:64])]),
    "webp": ("webp", 512, lambda jpegs: [encoded(image, "WEBP") for image in opened(jpegs[:64])]),
    "tiny": ("png", 16384, thumbnails),
}
