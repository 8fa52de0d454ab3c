"""`together` beside a DataLoader with the usual samplers, and planning 10 million samples."""

import random
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import wdsload
from benchmarks import processes
from benchmarks.contenders import torch_threads
from benchmarks.data import CORES, Settings
from benchmarks.report import LEAD, Row, Table
from benchmarks.simulation import URL, MadeUpFiles, import_loader, manifest_folder, peak_growth
from benchmarks.timing import Turn, medians, timed
from wdsload.storage import Store

SIZE, BATCH, CLASS_SIZE = 224, 24, 12
PLANS = {
    "no groups": lambda data: data,
    "mosaics": lambda data: data.together(4, merge=lambda samples: {}),
    "repeats": lambda data: data.repeat(3).together(3, by="index"),
    "1,000 values": lambda data: data.together(4, by="shard"),
    "a value a sample": lambda data: data.together(4, by="index"),
    "10 windows a sample": lambda data: data.select(slice(len(data) // 10)).expand(ten_windows),
}


def ten_windows(metadata: Any) -> range:
    return range(10)


def cropping(size: int) -> list[Any]:
    from torchvision.transforms import v2

    return [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]


def mosaic(samples: list[dict[str, Any]]) -> dict[str, Any]:
    import torch

    a, b, c, d = (sample["image"] for sample in samples)
    return {"image": torch.cat([torch.cat([a, b], 2), torch.cat([c, d], 2)], 1)}


class Photos:
    """Levels by `decode_image`. A mosaic draws its partners at random, as YOLO's does."""

    def __init__(self, paths: list[Path], is_mosaic: bool) -> None:
        self._paths, self._is_mosaic = paths, is_mosaic
        self._crop, self._flip = cropping(SIZE // 2 if is_mosaic else SIZE)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, number: int) -> dict[str, Any]:
        if self._is_mosaic:
            return mosaic([*map(self._one, [number, *random.choices(range(len(self)), k=3)])])
        return self._one(number)

    def _one(self, number: int) -> dict[str, Any]:
        from torchvision.io import decode_image

        image = self._crop(decode_image(str(self._paths[number]), "RGB"))
        return {"image": self._flip(image.contiguous()), "label": number // CLASS_SIZE}


def theirs(kind: str, paths: list[Path]) -> Iterable[Any]:
    from timm.data.distributed_sampler import RepeatAugSampler
    from torch.utils.data import DataLoader

    count = len(paths)
    sampler: Any = random.sample(range(count), count)
    if kind == "repeats":
        sampler = RepeatAugSampler(paths, 1, 0, selected_round=0, selected_ratio=1 / 3)
    elif kind == "P x K":
        by_class = sorted(range(count), key=lambda n: (n // CLASS_SIZE, random.random()))
        firsts = random.sample(range(0, count, 4), count // 4)
        sampler = [n for first in firsts for n in by_class[first : first + 4]]
    photos: Any = Photos(paths, kind == "mosaics")
    return DataLoader(photos, BATCH, sampler=sampler, num_workers=CORES, persistent_workers=True)


def ours(kind: str, folder: Path) -> Iterable[Any]:
    import torch
    from torchvision.transforms import v2

    steps = cropping(SIZE // 2 if kind == "mosaics" else SIZE)
    steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    data = wdsload.open(folder).shuffle().decode(image="jpg", label="cls")
    data = data.transform("image", v2.Compose(steps))
    if kind == "repeats":
        return data.repeat(3).together(3, by="index").batch(BATCH).load()
    if kind == "mosaics":
        return data.repeat(4).together(4, merge=mosaic).batch(BATCH).load()
    return data.together(4, by="cls").batch(BATCH).load()


def epoch(loader: Iterable[Any]) -> Turn:
    """The peer's workers send levels, which is faster than sending floats."""

    def floats(images: Any) -> Any:
        return images if images.is_floating_point() else images.float().div_(255)

    return timed(lambda: sum(len(floats(batch["image"])) for batch in loader))


def race(kind: str, paths: list[Path], folder: Path, rounds: int) -> Row:
    """Whole epochs in turn, after one of each that is not counted."""
    loaders = {"wdsload": ours(kind, folder), "DataLoader": theirs(kind, paths)}
    ways = {name: partial(epoch, loader) for name, loader in loaders.items()}
    with torch_threads(1):
        medians(ways, 1)
        rates = {name: turn.rate for name, turn in medians(ways, rounds).items()}
    return {"groups": kind, **rates, LEAD: rates["wdsload"] / rates["DataLoader"]}


def planning(kind: str, folder: Path) -> Row:
    import_loader()
    files = MadeUpFiles(folder)
    with mock.patch.object(Store, "_backend", lambda store, url: files):
        data = wdsload.open(URL).decode(label=("cls", bytes))
        data.select([0]).table("key")  # for its imports
        before, times = psutil.Process().memory_info().rss, [time.process_time()]
        batches = PLANS[kind](data).shuffle().batch(global_size=3072)
        times.append(time.process_time())
        with batches.load(workers=0, rank=3, world_size=8) as loader:
            for epoch in range(2):
                loader._feed.plan.step_at(loader._position.at_start(epoch), 0)
                times.append(time.process_time())
        names = "the call CPU s", "first step CPU s", "next epoch CPU s"
        row: Row = {name: times[at + 1] - times[at] for at, name in enumerate(names)}
        return {"pipeline": kind, **row, "peak MiB": peak_growth(before)}


def races(settings: Settings) -> Table:
    count = CLASS_SIZE * (4 if settings.quick else 24 * CORES)
    folder = settings.work / f"groups-{count}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    with wdsload.ShardWriter(folder / "shards", overwrite=True) as writer:
        for number, path in enumerate(paths):
            path.write_bytes(jpeg := settings.jpegs[number % len(settings.jpegs)])
            writer.write({"__key__": path.stem, "jpg": jpeg, "cls": number // CLASS_SIZE})
    with processes.Process() as process:
        kinds = "P x K", "repeats", "mosaics"
        rows = [process.call(race, k, paths, folder / "shards", settings.rounds) for k in kinds]
    return Table(f"rows/s of {SIZE} pixels, in batches of {BATCH}", rows)


def plans(settings: Settings) -> Table:
    shards, rows = 2 if settings.quick else 1000, []
    for kind in PLANS:
        with processes.Process() as process:
            rows.append(process.call(planning, kind, manifest_folder(settings, shards)))
    return Table(f"planning {shards * 10_000:,} samples, as one rank of 8", rows)


def run(settings: Settings) -> Iterator[Table]:
    yield races(settings)
    yield plans(settings)
