"""`wdsload bench`: how fast does this data load, and what holds it back?

The loader runs up to three times, each with one more part: reading, then decoding, then the
user's code. The parts overlap in time, so the slowest one sets the pace.
"""

import argparse
import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsload import native
from wdsload.cli import arguments, conditions, pipelines
from wdsload.cli.terminal import byte_size, counted, say, say_json, say_table
from wdsload.common.progress import progress_bar
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.discover import describe
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError
from wdsload.job.cores import usable_cores
from wdsload.pack.flags import at_least
from wdsload.select.open import open_definition
from wdsload.storage import Store

if TYPE_CHECKING:  # they import torch
    from wdsload.loader import Loader
    from wdsload.pipeline import Pipeline

HELP = "Measure loading on your data, and say whether storage, decoding or your code limits it."
EXAMPLE = """
    wdsload bench shards
    wdsload bench s3://my-bucket/data --transform train.py:augment
    wdsload bench shards --pipeline train.py:make_pipeline --workers 8 --json
"""

# A part is the limit when the parts after it keep at least this share of its speed.
_KEPT_SHARE = 0.6
_LARGE_PIXELS = 2_000_000
_TINY_BYTES = 8 << 10
_SIZED_SAMPLES = 64


@dataclasses.dataclass
class Timing:
    samples_per_second: float
    samples: int
    first_batch_seconds: float
    stats: dict[str, Any]
    explain: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pipelines.add_arguments(parser)
    parser.add_argument(
        "--batch-size", type=at_least(1), default=64, metavar="N", help="default: 64"
    )
    parser.add_argument("--workers", type=at_least(0), metavar="N", help="default: one per core")
    parser.add_argument(
        "--seconds", type=_duration, default=3.0, metavar="S", help="for each part (default: 3)"
    )
    parser.add_argument("--device", help="where the batches go, such as cuda")
    parser.add_argument("--cache-dir", metavar="DIR", help="keep remote bytes in this folder")
    arguments.add_json(parser)


def _duration(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def run(args: argparse.Namespace) -> None:
    has_user_code = pipelines.is_chosen(args)
    store = Store(args.storage_options, cache_dir=args.cache_dir)
    tolerated = conditions.tolerated(args)
    definition = open_definition(args.url, store, split=args.split, tolerated=tolerated)
    dataset, selection = definition.branches[0].indexed(), definition.selection
    if not selection.count:
        raise DataError(f"{describe(args.url)} has no samples to load.")
    shuffled = pipelines.shuffled(args)
    parts = {"storage": ("read the bytes", shuffled, None)}
    if pipelines.image_fields(dataset):
        side = min(224, int(_typical_pixels(dataset) ** 0.5) or 224)  # small images stay small
        decoded = pipelines.with_images(shuffled, dataset, pipelines.usual_chain(side))
        parts["decode"] = f"+ decode, crop to {side}, normalise", decoded, args.device
    else:
        parts["decode"] = "+ decode", shuffled.decode(), args.device
    if has_user_code:
        name = args.transform or args.pipeline or "the recipe"
        parts["user code"] = f"with {name}", pipelines.chosen(args, dataset), args.device

    timings = {}
    with progress_bar("measuring", len(parts), "part") as bar:
        for number, (part, (_, pipeline, device)) in enumerate(parts.items()):
            timings[part] = _time(pipeline, args, device, first_epoch=1000 * number)
            bar.update()
    limit = limiting_part({part: timing.samples_per_second for part, timing in timings.items()})
    report: dict[str, Any] = {
        "url": describe(args.url),
        "samples_per_second": timings[list(parts)[-1]].samples_per_second,
        "bytes_per_second": timings["storage"].samples_per_second * dataset.nbytes / dataset.count,
        "limit": limit,
        "advice": list(_advice(limit, dataset, timings, args)),
        "parts": {part: dataclasses.asdict(timing) for part, timing in timings.items()},
    }
    if args.json:
        say_json(report)
        return

    say(f"{report['url']}: {counted(selection.count, 'sample')}, {byte_size(selection.nbytes)}")
    table = [("part", "", "samples/s", "first batch")]
    for part, timing in timings.items():
        rate, wait = f"{timing.samples_per_second:,.0f}", f"{timing.first_batch_seconds:.2f} s"
        table.append((part, parts[part][0], rate, wait))
    say_table(table, "<<>>")
    say()
    for line in timings[list(parts)[-1]].explain.splitlines():
        say(line)
    say()
    say(f"Storage gives {byte_size(report['bytes_per_second'])}/s. The limit is {limit}.")
    for line in report["advice"]:
        say(f"  - {line}")


def limiting_part(rates: dict[str, float]) -> str:
    """The first part whose speed the whole pipeline comes close to."""
    whole = list(rates.values())[-1]
    return next(part for part, rate in rates.items() if whole >= _KEPT_SHARE * rate)


def _time(
    pipeline: "Pipeline", args: argparse.Namespace, device: str | None, first_epoch: int
) -> Timing:
    """Each part has epochs of its own, so that it does not find the last one's bytes cached."""
    batches = pipelines.batched(pipeline, args.batch_size)
    opened = time.perf_counter()
    with batches.load(workers=args.workers, device=device, rank=0, world_size=1) as loader:
        loader._feed.refusals.clear()  # nothing is trained, so any run will do
        counts = _batch_sizes(loader, first_epoch)
        next(counts)
        first_batch_seconds = time.perf_counter() - opened
        # Batches that were made during the wait for the first would flatter the rate.
        warm_at = time.perf_counter() + args.seconds / 4
        while time.perf_counter() < warm_at:
            next(counts)
        times = [time.perf_counter()]
        sizes: list[int] = []
        while not sizes or times[-1] - times[0] < args.seconds:
            sizes.append(next(counts))
            times.append(time.perf_counter())
        # Small batches come in bursts; starting at a long wait leaves out those already made.
        first = max(range(len(sizes) // 2 + 1), key=lambda at: times[at + 1] - times[at])
        samples = sum(sizes[first:])
        rate = samples / (times[-1] - times[first])
        return Timing(rate, samples, first_batch_seconds, loader.stats(), loader.explain())


def _batch_sizes(loader: "Loader", first_epoch: int) -> Iterator[int]:
    for epoch in itertools.count(first_epoch):
        loader.set_epoch(epoch)
        for batch in loader:
            if isinstance(batch, Mapping):
                batch = batch.get("__key__") or next(iter(batch.values()))
            elif isinstance(batch, tuple):
                batch = batch[0]
            yield len(batch)


def _typical_pixels(dataset: Dataset) -> float:
    cells = DatasetReader(dataset).rows(np.arange(min(dataset.count, _SIZED_SAMPLES))).cells
    return float(np.median((cells["width"].astype(np.int64) * cells["height"]).max(axis=1)))


def _advice(
    limit: str, dataset: Dataset, timings: dict[str, Timing], args: argparse.Namespace
) -> Iterator[str]:
    cores = usable_cores()
    if limit == "storage":
        yield from _storage_advice(dataset, timings["storage"], args)
    elif args.workers is not None and args.workers < cores:
        yield f"Use more workers: this ran with {args.workers}, and there are {cores} cores."
    else:
        yield f"This is work for the CPU, so it speeds up with more cores than these {cores}."
    if limit == "decode":
        yield from _decode_advice(dataset)
    if limit == "user code":
        yield (
            "Keep torchvision's crop, resize and flip first in the transform: there they run in "
            "C and decode only the crop, and your own steps get a small image."
        )
        yield "Do per-pixel work on whole batches, after batch() or on the GPU."
        yield "Pass threads=True for a function that is thread-safe and draws no random numbers."
    if timings["storage"].samples > dataset.count:
        yield "The data was read more than once, so storage may have been timed from a cache."


def _storage_advice(dataset: Dataset, timing: Timing, args: argparse.Namespace) -> Iterator[str]:
    if dataset.nbytes / dataset.count < _TINY_BYTES:
        yield "The samples are tiny, so most of the cost is per batch. Larger batches are faster."
    if dataset.is_local:
        yield "If the shards are on a network or spinning disk, copy them to a local SSD."
    else:
        if retries := timing.stats.get("retries"):
            yield f"{retries:,} requests had to be repeated: the server is failing or throttling."
        if args.cache_dir is None:
            yield "Pass cache_dir= to wdsload.open, so that later epochs read from a local disk."
        yield "Run in the bucket's region, and raise load(lookahead=) to keep more requests going."
    if _typical_pixels(dataset) > _LARGE_PIXELS:
        yield "The images are large. Scale them down before packing, to move fewer bytes."


def _decode_advice(dataset: Dataset) -> Iterator[str]:
    if not (fields := pipelines.image_fields(dataset)):
        yield "Name only the fields that you need in decode(): the others are then not decoded."
        return
    if not native.available():
        yield "The C kernel is not in use, and is several times faster: see `wdsload doctor`."
    if (pixels := _typical_pixels(dataset)) > _LARGE_PIXELS:
        yield f"The images are {pixels / 1e6:.0f} megapixels. Scale them down before packing."
    if pixels < 224**2:
        return
    if max(fields, key=dataset.field_counts.__getitem__) not in ("jpg", "jpeg"):
        yield "Store photos as JPEG: only the part of a JPEG under the crop is decoded."
    else:
        yield "If you have not yet, pack with --tile-jpeg: crops decode faster, to the same pixels."
