"""Blends of many sources beside one dataset, a far step of a run, and packing sequences.

The storage is that of `simulation`, with 50 ms added to each request.
"""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import wdsload
from benchmarks import processes
from benchmarks.data import Settings
from benchmarks.report import Row, Table
from benchmarks.simulation import (
    BATCH,
    URL,
    MadeUpFiles,
    import_loader,
    manifest_folder,
    peak_growth,
)
from wdsload.plan.packs import Packs
from wdsload.storage import Store
from wdsload.storage.backend import Fetched, RangeRequest

LATENCY, FAR_STEP, LIMIT = 0.05, 41_203, 4096


class FarFiles(MadeUpFiles):
    """The same dataset under any number, and slow to answer."""

    def _path(self, url: str) -> str:
        return super()._path(re.sub(f"^{URL}/[0-9]+", URL, url))

    def read_range(self, request: RangeRequest) -> Fetched:
        time.sleep(LATENCY)
        return super().read_range(request)


def combined(sources: dict[str, "wdsload.Pipeline"], kind: str) -> "wdsload.Pipeline":
    if kind == "blend":
        return wdsload.blend(sources, dict.fromkeys(sources, 1))
    return (wdsload.mix([*sources.values()]) if kind == "mix" else sources["0"]).shuffle()


def first_steps(folder: Path, kind: str, count: int, steps: int) -> Row:
    """Times are from `load` on, since the caller opens the sources one after another."""
    import_loader()
    files, before = FarFiles(folder), psutil.Process().memory_info().rss
    with mock.patch.object(Store, "_backend", lambda store, url: files):
        sources = {str(number): wdsload.open(f"{URL}/{number}") for number in range(count)}
        began, cpu = time.perf_counter(), time.process_time()
        data = combined(sources, kind).decode(image=("jpg", bytes))
        with data.batch(BATCH).load(workers=1) as loader:
            arrivals = [time.perf_counter() - began for _ in loader.steps(steps)]
            row: Row = {"first batch s": arrivals[0], "last batch s": arrivals[-1]}
            row |= {"CPU s": time.process_time() - cpu, "memory MiB": peak_growth(before)}
            row |= {
                f"{what} requests": files.counts[f"{what} requests"] for what in ("index", "data")
            }
            began = time.perf_counter()
            loader.batch_at(FAR_STEP)
            return row | {f"step {FAR_STEP:,} s": time.perf_counter() - began}


def packing(count: int, sigma: float) -> Row:
    lengths = np.random.default_rng(0).lognormal(np.log(300), sigma, count).round().clip(1, LIMIT)
    cpu = time.process_time()
    packs = Packs(lengths, LIMIT)
    filled = 100 * float(lengths.sum()) / (packs.count * LIMIT)
    return {"sigma": sigma, "% filled": filled, "CPU s": time.process_time() - cpu}


def many_sources(settings: Settings, steps: int) -> Table:
    count, shards = (3, 2) if settings.quick else (200, 128)
    rows = []
    for kind, sources in ("one dataset", 1), ("mix", count), ("blend", count):
        folder = manifest_folder(settings, shards * count // sources)
        with processes.Process() as process:
            rows.append(
                {"pipeline": kind} | process.call(first_steps, folder, kind, sources, steps)
            )
    return Table(f"{steps} steps of {BATCH} from {count} sources of {shards} shards", rows)


def run(settings: Settings) -> Iterator[Table]:
    for steps in [2] if settings.quick else [70, 400]:
        yield many_sources(settings, steps)
    count = 1000 if settings.quick else 1_000_000
    rows = [packing(count, sigma) for sigma in (0.5, 1.0, 1.5)]
    yield Table(f"{count:,} log-normal lengths with a median of 300, in packs of {LIMIT:,}", rows)
