"""What two workers gain for code whose results are megabytes, beside a DataLoader's gain."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import wdsload
from benchmarks.contenders import endless
from benchmarks.data import Settings
from benchmarks.processes import cpu_seconds
from benchmarks.report import Table

WORKERS, BATCH = 2, 16
_WARM_BATCHES = 24  # more than a loader holds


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


def _turn(loader: Any, batch: int, settings: Settings) -> tuple[float, float]:
    """Samples a second, and CPU ms a sample. As in a loop, a batch is held until the next."""
    batches, held = endless(loader), deque[Any](maxlen=1)
    for _ in range(1 if settings.quick else _WARM_BATCHES * BATCH // batch + 4):
        held.append(next(batches))
    began, cpu_before, count = time.perf_counter(), cpu_seconds(), 0
    while not count or time.perf_counter() - began < settings.seconds:
        for _ in range(1 if settings.quick else WORKERS):
            held.append(next(batches))
            count += batch
    figures = count / (time.perf_counter() - began), 1000 * (cpu_seconds() - cpu_before) / count
    batches.close()
    return figures


def run(settings: Settings) -> Iterator[Table]:
    import torch

    data, rows = wdsload.open(settings.shards("tiny").folder).decode(x="cls"), []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    for name, result in [*RESULTS.items()][: 2 if settings.quick else None]:
        result = result._replace(batch=2) if settings.quick else result
        entrants = [(make, workers) for make in (_ours, _theirs) for workers in (0, WORKERS)]
        turns = [
            [
                _turn(make(data, result, workers), result.batch, settings)
                for make, workers in entrants
            ]
            for _ in range(settings.rounds)
        ]
        alone, ours, plain, theirs = (
            [*map(statistics.median, zip(*own, strict=True))] for own in zip(*turns, strict=True)
        )
        rows.append(
            {
                "result": name,
                "workers=0": alone[0],
                f"workers={WORKERS}": ours[0],
                "gain": ours[0] / alone[0],
                "CPU ms, 0": alone[1],
                f"CPU ms, {WORKERS}": ours[1],
                "DataLoader, 0": plain[0],
                f"DataLoader, {WORKERS}": theirs[0],
                "wdsload's lead": ours[0] / max(plain[0], theirs[0]),
            }
        )
    torch.set_num_threads(threads)
    yield Table("samples/s of code that makes about 2 MB of random floats for each", rows)
