"""Images a second from local shards, beside the peers."""

from collections.abc import Iterator

from benchmarks.contenders import PEERS
from benchmarks.data import CORES, Settings
from benchmarks.jobs import Job
from benchmarks.race import entrants, race
from benchmarks.report import Table

_ALL, _PAIR = ["wdsload", *PEERS], ["wdsload", "webdataset"]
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
    "tiny": ("tiny", _PAIR, 256, {"tiny": "28x28 grey PNGs to float32"}),
    "lambda": ("photos", _PAIR, 64, {"lambda": f"{_TRAIN}, hidden in a lambda"}),
    "recipe": (
        "photos",
        _PAIR,
        64,
        {"trivial": _RECIPE.format("TrivialAugmentWide"), "jitter": _RECIPE.format("ColorJitter")},
    ),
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
