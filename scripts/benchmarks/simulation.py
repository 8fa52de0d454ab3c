"""One rank of a huge job: the real open, plan, index lookup and reader, on made-up storage.

The manifest is real. Every shard has the same index, and samples of zeros, which the loader
fetches and checksums as usual but does not decode. Storage answers at once, so a real start also
takes a few round trips. Fetched ranges take no memory here, so they are counted apart.
"""

import contextlib
import importlib
import itertools
import resource
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import xxhash

import wdsload
from benchmarks import processes
from benchmarks.data import Settings
from benchmarks.report import Row, Table
from wdsload.format import index, manifest
from wdsload.format.shard_list import ShardEntry
from wdsload.format.state import state_of
from wdsload.storage import Store
from wdsload.storage.backend import Backend, Fetched, RangeRequest, Stat
from wdsload.storage.local import LocalFiles

URL = "made-up://bucket"
SHARD_SAMPLES = 10_000
IMAGE_BYTES = 110 * 2**10
SAMPLE_BYTES = IMAGE_BYTES + 3 * 512
BATCH = 256


class Rank(NamedTuple):
    folder: Path  # of the manifest
    number: int
    world: int


def shard_template() -> tuple[ShardEntry, bytes]:
    builder = index.IndexBuilder()
    image_sum, label_sum = (xxhash.xxh64_intdigest(bytes(size)) for size in (IMAGE_BYTES, 1))
    for number in range(SHARD_SAMPLES):
        start = number * SAMPLE_BYTES
        label = "cls", start + 512, 1, label_sum, (0, 0, 0)
        image = "jpg", start + 3 * 512, IMAGE_BYTES, image_sum, (500, 375, 1)
        builder.add(b"%010d" % number, [label, image])
    return builder.build("", SHARD_SAMPLES * SAMPLE_BYTES + 1024, b"")


def write_manifest(folder: Path, shard_count: int) -> None:
    entry, _ = shard_template()
    entries = [replace(entry, name=f"train-{number:06d}.tar") for number in range(shard_count)]
    manifest.publish(Store(), str(folder), {"train": entries}, {})


def manifest_folder(settings: Settings, shard_count: int) -> Path:
    folder = settings.work / f"manifest-{shard_count}"
    if not (folder / manifest.MANIFEST_NAME).exists():
        write_manifest(folder, shard_count)
    return folder


class MadeUpFiles(Backend):
    """A storage backend that counts its requests and bytes by kind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entry, self._index = shard_template()
        self._zeros = np.zeros(64 * 2**20, np.uint8)
        self._lock = threading.RLock()
        self.counts: Counter[str] = Counter()

    def _count(self, kind: str, nbytes: int) -> None:
        with self._lock:
            self.counts[f"{kind} requests"] += 1
            self.counts[f"{kind} bytes"] += nbytes

    def _hold(self, nbytes: int) -> None:
        with self._lock:
            self.counts["held"] += nbytes
            self.counts["most held"] = max(self.counts["most held"], self.counts["held"])

    def _path(self, url: str) -> str:
        return f"{self._folder}{url.removeprefix(URL)}"

    def stat(self, url: str) -> Stat:
        self._count("manifest", 0)
        return LocalFiles().stat(self._path(url))

    def open_stream(self, url: str, cancel: Any) -> Any:
        self._count("manifest", LocalFiles().stat(self._path(url)).size)
        return LocalFiles().open_stream(self._path(url), cancel)

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        self._count("manifest", 0)
        found = LocalFiles().list(self._path(folder), recursive)
        return {URL + path.removeprefix(str(self._folder)): stat for path, stat in found.items()}

    def read_range(self, request: RangeRequest) -> Fetched:
        nbytes = request.stop - request.start
        if not request.url.endswith((".tar", index.INDEX_SUFFIX)):
            self._count("selection", nbytes)
            return LocalFiles().read_range(replace(request, url=self._path(request.url)))
        if request.url.endswith(index.INDEX_SUFFIX):
            self._count("index", nbytes)
            return Fetched(self._index[request.start : request.stop], len(self._index))
        self._count("data", nbytes)
        self._hold(nbytes)
        data = self._zeros[:nbytes]
        weakref.finalize(data, self._hold, -nbytes)
        return Fetched(data.data, self._entry.size)


class Start(NamedTuple):
    loader: Any
    batches: Iterator[Any]
    counts: Counter[str]
    memory_before: int
    row: Row


def import_loader() -> None:
    """Before a measurement begins, so that it does not count the imports."""
    for module in "torch", "torchvision", "wdsload.pipeline", "wdsload.loader":
        importlib.import_module(module)


def peak_growth(before: int) -> float:
    if sys.platform == "darwin":
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    # Linux starts ru_maxrss at the parent's peak, which earlier cases may have raised.
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return (int(kibibytes) * 1024 - before) / 2**20


@contextlib.contextmanager
def started(rank: Rank, fields: list[str], state: Any = None, url: str = URL) -> Iterator[Start]:
    """Open the dataset and take the first batch. Imports are not counted."""
    import_loader()
    files = MadeUpFiles(rank.folder)
    before, began, cpu = (
        psutil.Process().memory_info().rss,
        time.perf_counter(),
        time.process_time(),
    )
    with mock.patch.object(Store, "_backend", lambda store, url: files):
        pipeline = wdsload.open(url).shuffle().decode(**{name: (name, bytes) for name in fields})
        with pipeline.batch(BATCH).load(rank=rank.number, world_size=rank.world) as loader:
            if state:
                loader.load_state_dict(state)
            schedule = loader._feed.plan.schedule(loader._position)
            next(schedule.windows(rank.number, rank.world, BATCH))
            planned = time.perf_counter() - began
            with contextlib.closing(iter(loader)) as batches:
                next(batches)
                row = {
                    "step planned s": planned,
                    "first batch s": time.perf_counter() - began,
                    "its CPU s": time.process_time() - cpu,
                    "its index requests": files.counts["index requests"],
                }
                yield Start(loader, batches, files.counts, before, row)


def first_step(rank: Rank, state: Any) -> tuple[Row, Any]:
    """Also returns a state from the middle of the epoch."""
    with started(rank, ["cls"], state) as start:
        row = start.row | {"memory MiB": peak_growth(start.memory_before)}
        steps = len(start.loader) // 2
        middle = start.loader._position.advanced((BATCH * rank.world,), steps, finished=False)
        return row, state_of(middle)


def many_steps(rank: Rank, steps: int) -> Row:
    """Traffic is scaled to an epoch from the last three quarters, once look-ahead has filled."""
    with started(rank, ["cls", "jpg"]) as start:
        settling = steps // 4
        sum(1 for _ in itertools.islice(start.batches, settling))
        before = Counter(dict(start.counts))
        taken = sum(1 for _ in itertools.islice(start.batches, steps - settling))
        counts, scale = Counter(dict(start.counts)), len(start.loader) / taken
        epoch = Counter({name: scale * count for name, count in (counts - before).items()})
        return start.row | {
            "manifest MiB": counts["manifest bytes"] / 2**20,
            "memory MiB": peak_growth(start.memory_before),
            "+ look-ahead MiB": counts["most held"] / 2**20,
            "steps/epoch": len(start.loader),
            "index requests": round(epoch["index requests"]),
            "index MiB": epoch["index bytes"] / 2**20,
            "data requests": round(epoch["data requests"]),
            "data GiB": epoch["data bytes"] / 2**30,
            "/ own share": epoch["data bytes"] / (len(start.loader) * BATCH * SAMPLE_BYTES),
        }


def run_scale(settings: Settings) -> Iterator[Table]:
    shard_count = 100 if settings.quick else 100_000
    folder, rows, middle = manifest_folder(settings, shard_count), [], None
    for step, world in ("first", 64), ("resumed halfway", 64), ("resumed on other ranks", 48):
        with processes.Process() as process:
            row, state = process.call(first_step, Rank(folder, world - 1, world), middle)
        middle = middle or state
        rows.append({"step": step, "ranks": world} | row)
    yield Table(
        f"from open to the labels of a batch of {BATCH}, for {shard_count * SHARD_SAMPLES:,} "
        f"samples in {shard_count:,} shards on made-up storage",
        rows,
    )


def run_planet(settings: Settings) -> Iterator[Table]:
    sizes, world, steps = ([100], 8, 4) if settings.quick else ([50_000, 500_000], 1024, 1200)
    rows = []
    for shard_count in sizes:
        folder = manifest_folder(settings, shard_count)
        for number in [0] if shard_count == sizes[0] else [0, world // 2, world - 1]:
            with processes.Process() as process:
                row = process.call(many_steps, Rank(folder, number, world), steps)
            rows.append({"shards": shard_count, "rank": number} | row)
    yield Table(
        f"{steps:,} steps of single ranks among {world:,}, on made-up storage: {SHARD_SAMPLES:,} "
        f"samples of 110 KiB a shard, batch {BATCH}.\nIndex and data traffic is scaled to an epoch",
        rows,
    )
