"""Images a second from local shards, beside the peers."""

from collections.abc import Iterator

from benchmarks.contenders import PEERS
from benchmarks.data import CORES, Settings
from benchmarks.jobs import Job
from benchmarks.race import entrants, race
from benchmarks.recipe_peers import IN_ALBUMENTATIONS, IN_DALI, IN_FFMPEG
from benchmarks.report import Table

_ALL = ["wdsload", *PEERS]
_FOR_ANY_CHAIN = ["wdsload", "webdataset", "torchvision", "spdl+torchvision"]
_TRAIN = "RandomResizedCrop(224), flip and Normalize to float32"
_RECIPE = "crop, flip, {}, Normalize, RandomErasing and a tokenized caption"

# The kind of shards, the contenders, the batch size, and a title for each chain.
RACES = {
    "train": ("photos", _ALL, 64, {"train": _TRAIN}),
    "tiled": ("tiled", _ALL, 64, {"train": f"{_TRAIN}, on JPEGs as --tile-jpeg writes them"}),
    "eval": ("photos", _ALL, 64, {"eval": "Resize(256), CenterCrop(224) and Normalize"}),
    "large": (
        "large",
        ["wdsload", "wdsload scaled (inexact)", *PEERS],
        max(8, CORES),
        {"train": f"{_TRAIN}, on 12-megapixel JPEGs"},
    ),
    "png": ("png", _ALL, 64, {"train": f"{_TRAIN}, on photos as PNG"}),
    "webp": ("webp", _ALL, 64, {"train": f"{_TRAIN}, on photos as lossy WebP"}),
    "tiny": ("tiny", _FOR_ANY_CHAIN, 256, {"tiny": "28x28 grey PNGs to float32"}),
    "lambda": ("photos", _FOR_ANY_CHAIN, 64, {"lambda": f"{_TRAIN}, hidden in a lambda"}),
    "recipe": (
        "photos",
        _FOR_ANY_CHAIN,
        64,
        {"trivial": _RECIPE.format("TrivialAugmentWide"), "jitter": _RECIPE.format("ColorJitter")},
    ),
}

RECIPE_TITLES = {
    "clip": "open_clip's training transform",
    "timm": "timm's training transform, with RandAugment and RandomErasing",
    "timm-eval": "timm's evaluation transform",
    "reference": "torchvision's reference: crop 176, TrivialAugmentWide and RandomErasing",
    "simclr": "SimCLR's: a bicubic crop, ColorJitter, grey, blur and solarize",
    "dino": "DINO's own class, for 2 large and 8 small views",
    "dino-compiled": "DINO's class, in which wdsload has wdsload.compile around each view",
    "convert": 'a Lambda of convert("RGB"), then crop, flip and floats',
    "segmentation": "an image and its mask: crop 512, flip, floats and int64 labels",
}


def describe(job: Job) -> str:
    shards = job.shards
    return (
        f"{shards.count:,} samples, {shards.nbytes / 2**20:,.0f} MiB in {len(shards.tars)} shards, "
        f"batch {job.batch}"
    )


def run(case: str, settings: Settings) -> Iterator[Table]:
    kind, names, batch, titles = RACES[case]
    shards = settings.shards(kind, captions=case == "recipe")
    with entrants(names, settings) as everyone:
        for chain, title in titles.items():
            job = Job(shards, chain, 2 if settings.quick else batch)
            yield Table(f"{title} ({describe(job)})", race(everyone, job, settings))


def run_recipes(names: list[str], settings: Settings) -> Iterator[Table]:
    can_run = {"dali": IN_DALI, "albumentations": IN_ALBUMENTATIONS, "spdl": IN_FFMPEG}
    with entrants([*_FOR_ANY_CHAIN, *can_run], settings) as everyone:
        for name in names:
            is_large = name in ("dino", "dino-compiled", "segmentation")
            batch = 2 if settings.quick else 16 if is_large else 64
            job = Job(settings.shards("photos", masks=name == "segmentation"), name, batch)
            theirs = job.peers_chain
            able = [each for each in everyone if theirs in can_run.get(each.name, [theirs])]
            rows = race(able, job, settings)
            yield Table(f"{RECIPE_TITLES[name]} ({describe(job)})", rows)
