"""What two workers gain for code whose results are megabytes, beside a DataLoader's gain."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import wdsload
from benchmarks.contenders import endless, torch_threads
from benchmarks.data import Settings
from benchmarks.jobs import Feed
from benchmarks.report import LEAD, Row, Table
from benchmarks.timing import Turn, medians, timed_feed

WORKERS, BATCH = 2, 16
_WARM_BATCHES = 150  # results of unequal sizes take so long to touch all of their reused memory


def _noise(*shape: int) -> Any:
    """Cheap code: a nanosecond or two for each value."""
    import torch

    return torch.rand(shape)


def _views(_: Any) -> Any:
    return [_noise(3, side, side) for side in [224] * 2 + [96] * 8]


def _patches(_: Any) -> Any:
    count = int(np.random.randint(100, 800))
    return {"pixel_values": _noise(count, 1176), "grid": np.array([1, count, 1])}


def _arrays(_: Any) -> Any:
    return _noise(384, 384, 3).numpy(), _noise(384, 384).numpy()


def _stacked(samples: list[Any]) -> Any:
    from torch.utils.data import default_collate

    return default_collate(samples)


def _joined(samples: list[Any]) -> Any:
    import torch

    return torch.cat([sample["x"]["pixel_values"] for sample in samples])


class Result(NamedTuple):
    make: Callable[[Any], Any]
    ours: Callable[[list[Any]], Any] | None  # the collate function
    theirs: Callable[[list[Any]], Any]
    batch: int = BATCH


# Where wdsload leaves lists, a DataLoader stacks if it can, which is its quickest way.
RESULTS = {
    "one tensor": Result(lambda _: _noise(3, 416, 416), None, _stacked),
    "one tensor, batches of 64": Result(lambda _: _noise(3, 416, 416), None, _stacked, 64),
    "a list of ten views": Result(_views, None, _stacked),
    "a tuple of arrays": Result(_arrays, None, _stacked),
    "a dict of unequal shapes": Result(_patches, None, list),
    "ten views, default_collate": Result(_views, _stacked, _stacked),
    "unequal shapes, torch.cat": Result(_patches, _joined, _joined),
}


def _ours(data: Any, result: Result, workers: int) -> Any:
    return (
        data.transform("x", result.make)
        .batch(result.batch, collate=result.ours)
        .load(workers=workers)
    )


def _theirs(data: Any, result: Result, workers: int) -> Any:
    import torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(data)

        def __getitem__(self, number: int) -> Any:
            return {"x": result.make(number)}

    options = {"collate_fn": result.theirs, "num_workers": workers}
    return torch.utils.data.DataLoader(Samples(), result.batch, **options)


def _turn(make: Callable[..., Any], result: Result, workers: int, settings: Settings) -> Turn:
    data = wdsload.open(settings.shards("tiny").folder).decode(x="cls")
    ahead = 0 if settings.quick else _WARM_BATCHES * BATCH // result.batch + 4
    with contextlib.closing(endless(make(data, result, workers))) as batches:
        return timed_feed(Feed(batches, ahead, WORKERS), settings.seconds, lambda _: result.batch)


def _race(name: str, settings: Settings) -> Row:
    result = RESULTS[name]._replace(batch=2) if settings.quick else RESULTS[name]
    ways = {
        (make, workers): partial(_turn, make, result, workers, settings)
        for make in (_ours, _theirs)
        for workers in (0, WORKERS)
    }
    alone, ours, plain, theirs = medians(ways, settings.rounds).values()
    return {
        "result": name,
        "workers=0": alone.rate,
        f"workers={WORKERS}": ours.rate,
        "gain": ours.rate / alone.rate,
        "CPU ms, 0": alone.cpu_ms,
        f"CPU ms, {WORKERS}": ours.cpu_ms,
        "DataLoader, 0": plain.rate,
        f"DataLoader, {WORKERS}": theirs.rate,
        LEAD: ours.rate / max(plain.rate, theirs.rate),
    }


def run(settings: Settings) -> Iterator[Table]:
    with torch_threads(1):  # as in a worker
        rows = [_race(name, settings) for name in [*RESULTS][: 2 if settings.quick else None]]
    yield Table("samples/s of code that makes about 2 MB of random floats for each", rows)
