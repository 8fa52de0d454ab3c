"""What `train.py` learns from each source: batched pipelines, and a model that fits them."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

import wdsload
from scripts import models
from wdsload.cli import main as wdsload_command
from wdsload.dataset.discover import find_shards
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.storage import Store

# Each source's real sample, and the flags that pack it.
SAMPLES = {
    "folder": ["photos"],
    "captcha": ["captcha", "--alphabet=auto"],
    "emnist": ["emnist/mnist"],
    "formulas": ["formulas/im2latex"],
    "kohya": ["kohya/musubi_images.toml"],
    "prompts": ["prompts/vangogh_prompts.csv"],
}
_RECIPE_OPTIONS: dict[str, dict[str, Any]] = {"prompts": {"size": 64, "repeats": 1}}
_SIDE = 32


class Task(NamedTuple):
    train: wdsload.Pipeline
    evaluation: wdsload.Pipeline
    evaluated_split: str
    model: nn.Module


def make_task(source: str, url: str, global_size: int, seed: int) -> Task:
    splits = find_shards(Store(), url).split_names
    held_out = next((name for name in ("val", "test") if name in splits), None)
    torch.manual_seed(seed)
    if source == "folder":
        train, evaluation = _folder(url, held_out, seed)
        model: nn.Module = PhotoClassifier(len(train.metadata["classes"]))
        held_out = held_out or "a tenth of train"
    else:
        recipe, options = getattr(wdsload.recipes, source), _RECIPE_OPTIONS.get(source, {})
        train = recipe(url, seed=seed, **options)
        evaluation = recipe(url, held_out or "train", train=False, **options)
        model = models.build(source, train)
    if source != "kohya":  # whose config gives the batch sizes
        train, evaluation = (each.batch(global_size=global_size) for each in (train, evaluation))
    return Task(train, evaluation, held_out or "train (nothing is held out)", model)


def _folder(url: str, held_out: str | None, seed: int) -> tuple[wdsload.Pipeline, wdsload.Pipeline]:
    train = wdsload.open(url)
    if "classes" not in train.metadata:
        raise wdsload.UsageError("This dataset has no classes. Pack a folder of class folders.")
    if held_out:
        evaluation = wdsload.open(url, split=held_out)
    else:
        train, evaluation = train.split(train=0.9, val=0.1).values()

    def decoded(data: wdsload.Pipeline, *crop: Any) -> wdsload.Pipeline:
        floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])
        images = ";".join(sorted(IMAGE_TYPES.intersection(data.fields)))
        return data.decode(image=images, label="cls").transform(
            "image", v2.Compose([*crop, *floats])
        )

    return (
        decoded(
            train.shuffle(seed=seed),
            v2.RandomResizedCrop(_SIDE, (0.6, 1)),
            v2.RandomHorizontalFlip(),
        ),
        decoded(evaluation, v2.Resize(_SIDE), v2.CenterCrop(_SIDE)),
    )


class PhotoClassifier(nn.Module):
    """Like the models in `models.py`: one loss per row, which depends on that row alone."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in (3, 16), (16, 32), (32, 64):
            layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(1, after), nn.GELU()]
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.logits = nn.Sequential(*layers, *pooling, nn.Linear(64, classes))

    def forward(self, batch: models.Batch) -> Tensor:
        return F.cross_entropy(self.logits(batch["image"]), batch["label"], reduction="none")

    def predict(self, batch: models.Batch) -> Tensor:
        return self.logits(batch["image"]).argmax(1)


def pack_sample(source: str, samples: Path, folder: Path) -> str:
    """Pack the real sample of `source` inside `folder`, and return the dataset's path."""
    name, *flags = SAMPLES[source]
    src, out = samples / name, str(folder / "shards")
    if not src.exists():
        raise wdsload.UsageError(f"There is no sample at {src}. Give the URL of a packed dataset.")
    if source == "prompts":
        src = _with_photos(src, samples / "photos", folder / "prompts.csv")
    if wdsload_command(["pack", source, str(src), out, "--workers=1", *flags]):
        raise wdsload.DataError(f"{src} could not be packed. Give the URL of a packed dataset.")
    return out


def _with_photos(prompts: Path, photos: Path, out: Path) -> Path:
    """The sample's prompts name no images, so each row gets one of the photos."""
    with prompts.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    paths = sorted(photos.resolve().glob("*/*"))
    with out.open("w", newline="", encoding="utf-8") as file:
        paired = [[*row, path] for row, path in zip(rows, paths, strict=False)]
        csv.writer(file).writerows([[*header, "image"], *paired])
    return out
