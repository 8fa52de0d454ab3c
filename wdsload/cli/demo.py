"""`wdsload demo`: draw, pack and learn a small set of shapes, with nothing to download."""

import argparse
import contextlib
import math
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageDraw

from wdsload.cli import arguments
from wdsload.cli.terminal import say, say_json
from wdsload.common.progress import progress_bar
from wdsload.errors import UsageError
from wdsload.pack.flags import at_least
from wdsload.pack.options import PackOptions
from wdsload.pack.sources.folder.source import pack_folder

if TYPE_CHECKING:  # they import torch
    from wdsload.loader import Loader

HELP = "Draw a small labelled set of images, pack it, and train a small network on it."
EXAMPLE = """
    wdsload demo
    wdsload demo --keep demo && wdsload preview demo/shards -o sheet.png
"""

# The distances of each shape's corners from its centre, in turn around it.
_SHAPES = {"circle": [1.0] * 32, "square": [1.0] * 4, "star": [1.0, 0.4] * 5, "triangle": [1.0] * 3}
_PER_CLASS = {"train": 600, "val": 100}
_DRAWN_SIDE = 64
_SEEN_SIDE = 32
_BATCH = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=at_least(1), default=4, metavar="N", help="default: 4")
    parser.add_argument("--keep", metavar="DIR", help="keep the images and shards in a new folder")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    tell = (lambda line: None) if args.json else say
    with contextlib.ExitStack() as stack:
        if args.keep is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wdsload-demo-")))
        else:
            folder = _new_folder(args.keep)
        draw_shapes(folder / "images")
        counts = pack_folder(folder / "images", folder / "shards", PackOptions())
        tell(
            f"Packed {counts['train']:,} training and {counts['val']:,} held-out JPEGs "
            f"of {len(_SHAPES)} shapes: {', '.join(_SHAPES)}."
        )
        report = _train(str(folder / "shards"), args.epochs, tell)
    if args.json:
        say_json({"splits": counts, **report})
        return
    say(f"Held-out accuracy: {report['accuracy']:.1%} (chance is {report['chance']:.0%}).")
    say(
        f"Throughput: {report['training_images_per_second']:,.0f} images/s while training, "
        f"{report['loader_images_per_second']:,.0f} images/s from the loader alone."
    )
    say("Next, with your own images: wdsload pack folder SRC OUT")


def _new_folder(name: str) -> Path:
    folder = Path(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"--keep {name}: this folder is not empty. Name a new one.")
    except OSError as error:
        raise UsageError(f"--keep {name}: {error.strerror}. Name a new folder.") from error
    return folder


def draw_shapes(folder: Path) -> None:
    """Write `folder/split/class/n.jpg`. Colour, size, place and angle say nothing of the class."""
    chance = random.Random(0)
    with progress_bar("drawing", len(_SHAPES) * sum(_PER_CLASS.values()), "image") as bar:
        for split, count in _PER_CLASS.items():
            for shape, corners in _SHAPES.items():
                (folder / split / shape).mkdir(parents=True)
                for number in range(count):
                    _draw(corners, chance).save(folder / split / shape / f"{number:04d}.jpg")
                    bar.update()


def _draw(corners: list[float], chance: random.Random) -> Image.Image:
    paper = tuple(chance.randrange(0, 100) for _ in range(3))
    ink = tuple(chance.randrange(140, 256) for _ in range(3))
    radius = chance.uniform(0.25, 0.4) * _DRAWN_SIDE
    x, y = (chance.uniform(radius, _DRAWN_SIDE - radius) for _ in range(2))
    start = chance.uniform(0, math.tau)
    outline = []
    for number, reach in enumerate(corners):
        angle = start + math.tau * number / len(corners)
        outline.append((x + reach * radius * math.cos(angle), y + reach * radius * math.sin(angle)))
    image = Image.new("RGB", (_DRAWN_SIDE, _DRAWN_SIDE), paper)
    ImageDraw.Draw(image).polygon(outline, fill=ink)
    return image


def _loader(shards: str, split: str) -> "Loader":
    import torch
    from torchvision.transforms import v2

    from wdsload.pipeline import open as open_shards

    pipeline = open_shards(shards, split=split)
    geometry = [v2.Resize(_SEEN_SIDE)]
    if split == "train":
        pipeline = pipeline.shuffle(seed=0)
        geometry = [v2.RandomResizedCrop(_SEEN_SIDE, scale=(0.8, 1)), v2.RandomHorizontalFlip()]
    to_floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return (
        pipeline.decode(image="jpg", label="cls")
        .transform("image", v2.Compose([*geometry, *to_floats, v2.Normalize([0.4] * 3, [0.3] * 3)]))
        .batch(_BATCH)
        .load(rank=0, world_size=1)
    )


def _network() -> Any:
    from torch import nn

    layers: list[nn.Module] = []
    for inputs, outputs in (3, 8), (8, 16), (16, 32):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(_SHAPES))]
    return nn.Sequential(*layers, *head)


def _train(shards: str, epochs: int, tell: Callable[..., object]) -> dict[str, float]:
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)  # a network this small gains nothing from more
    network = _network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters())
    with _loader(shards, "train") as train, _loader(shards, "val") as val:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs * len(train))
        seconds = 0.0
        for epoch in range(epochs):
            train.set_epoch(epoch)
            network.train()
            losses = []
            started = time.perf_counter()
            for batch in train:
                loss = torch.nn.functional.cross_entropy(network(batch["image"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                losses.append(loss.item())
            seconds += time.perf_counter() - started

            network.eval()
            with torch.no_grad():
                hits = [network(batch["image"]).argmax(1) == batch["label"] for batch in val]
            accuracy = torch.cat(hits).float().mean().item()
            mean_loss = sum(losses) / len(losses)
            tell(f"epoch {epoch + 1}/{epochs}: loss {mean_loss:.3f}, held-out {accuracy:.1%}")

        started = time.perf_counter()
        images = sum(len(batch["label"]) for batch in train)
        loader_rate = images / (time.perf_counter() - started)
    return {
        "accuracy": accuracy,
        "chance": 1 / len(_SHAPES),
        "training_images_per_second": epochs * images / seconds,
        "loader_images_per_second": loader_rate,
    }
