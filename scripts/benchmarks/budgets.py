"""What a process must not run out of: memory, descriptors, and its quota at the Hub."""

import ctypes
import itertools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

import wdsload
from benchmarks import processes
from benchmarks.blends import combined
from benchmarks.contenders import our_loader
from benchmarks.data import Settings
from benchmarks.jobs import Job
from benchmarks.report import Row, Table
from benchmarks.simulation import BATCH, import_loader, peak_growth
from tests.support import budgets
from tests.support.datasets import write_numbers
from tests.support.hub import mock_hub
from tests.support.proxy import ProxyProcess
from tests.support.s3 import S3Server
from wdsload.format import index, manifest
from wdsload.storage import Store

DESCRIPTORS = 256


def breaks(job: Job, count: int) -> Row:
    def resident() -> float:
        return psutil.Process().memory_info().rss / 2**20

    row = {}
    with our_loader(job) as loader, budgets.collector_off():
        row["MiB at first"] = resident()
        for epoch in range(1, count + 1):
            loader.set_epoch(epoch)
            for _ in loader:
                break
            if epoch in (1, 4, count // 4, count // 2, count):
                row[f"MiB after {epoch}"] = resident()
        loader.close()  # frees the batches that are kept for reuse
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        row["after close and malloc_trim"] = resident()
    return row


def four_loaders(make: Callable[..., list[Any]], *arguments: Any) -> Row:
    def watch() -> None:
        while not done.wait(0.005):
            seen.append(process.num_fds())

    process, done = psutil.Process(), threading.Event()
    seen = [process.num_fds()]
    threading.Thread(target=watch, daemon=True).start()
    try:
        with budgets.at_most(DESCRIPTORS):
            began = time.perf_counter()
            loaders = make(*arguments)
            samples = sum(map(len, budgets.side_by_side(loaders)))
    finally:
        done.set()
    row = {"samples": samples, "s": time.perf_counter() - began, "most descriptors": max(seen)}
    return row | {"retries": sum(loader.stats()["retries"] for loader in loaders)}


def link_datasets(folder: Path, count: int, shard_count: int, shard_samples: int) -> None:
    """Every shard and index is a link to one real one, under a name of its own."""
    first = write_numbers(folder / "first", shard_samples, per_shard=shard_samples)
    [stored] = first.glob(f"*{index.INDEX_SUFFIX}")
    entry = index.describe(stored.stem, stored.read_bytes())
    for number in range(count):
        (own := folder / str(number)).mkdir()
        entries = [replace(entry, name=f"train-{n:06d}.tar") for n in range(shard_count)]
        for each, suffix in itertools.product(entries, ["", index.INDEX_SUFFIX]):
            (own / f"{each.name}{suffix}").symlink_to(first / f"{entry.name}{suffix}")
        manifest.publish(Store(), str(own), {"train": entries}, {})


def local_steps(folder: Path, kind: str, count: int, steps: int) -> Row:
    import_loader()
    before, cpu = psutil.Process().memory_info().rss, time.process_time()
    sources = {str(number): wdsload.open(folder / str(number)) for number in range(count)}
    with combined(sources, kind).decode(label="cls").batch(BATCH).load(workers=1) as loader:
        row: Row = {}
        for step, _ in enumerate(loader.steps(steps), 1):
            if step in (min(70, steps), steps):
                row[f"MiB by step {step:,}"] = peak_growth(before)
    return row | {"CPU s": time.process_time() - cpu}


def measure_local(settings: Settings) -> Table:
    count, shards, samples, steps = (3, 2, 100, 2) if settings.quick else (40, 100, 10_000, 4000)
    rows = []
    for kind, sources in ("one dataset", 1), ("mix", count), ("blend", count):
        with tempfile.TemporaryDirectory() as name:
            link_datasets(Path(name), sources, shards * count // sources, samples)
            with processes.Process() as process:
                row = process.call(local_steps, Path(name), kind, sources, steps)
        rows.append({"pipeline": kind} | row)
    title = f"peak memory from open on, for {count} local sources of {shards * samples:,} samples"
    return Table(f"{title}, in steps of {BATCH}", rows)


def measure(settings: Settings, s3: S3Server) -> Iterator[Table]:
    count, datasets, shards = (4, 3, 4) if settings.quick else (100, 200, 2000)
    job = Job(settings.shards("photos"), batch=2 if settings.quick else 64)
    s3.upload(job.shards.folder, f"s3://{job.remote_folder}")
    rows = []
    for place, own in ("S3", replace(job, endpoint=s3.endpoint)), ("disk", job):
        with processes.Process() as process:
            rows.append({"from": place} | process.call(breaks, own, count))
    yield Table("resident memory over breaks from the train chain, with the collector off", rows)

    with tempfile.TemporaryDirectory() as folder, ProxyProcess(s3.endpoint, latency=0.05) as proxy:
        url = s3.upload(write_numbers(Path(folder, "few"), 4, per_shard=2))
        options = s3.options | {"endpoint_url": proxy.endpoint}
        many = write_numbers(Path(folder, "many"), shards, per_shard=1)
        jobs = {
            f"a mix of {datasets} on S3": (budgets.loaders_of_a_mix, url, options, datasets),
            f"{shards:,} local shards": (budgets.local_loaders, many),
        }
        rows = []
        for name, arguments in jobs.items():
            with processes.Process() as process:
                rows.append({"data": name} | process.call(four_loaders, *arguments))
    yield Table(f"four loaders side by side at ulimit -n {DESCRIPTORS}, opening included", rows)


def measure_hub(settings: Settings) -> Table:
    files = {path.name: path.read_bytes() for path in settings.shards("photos").folder.iterdir()}
    tars = [len(data) for name, data in files.items() if name.endswith(".tar")]
    rows: list[Row] = []
    for form in "hf", "https":
        with mock_hub() as hub:
            hub.files |= files
            data = wdsload.open(hub.folder(form), storage_options=hub.options).shuffle()
            with data.decode(image=("jpg", bytes), label="cls").batch(64).load() as loader:
                for _ in loader:
                    pass
                counted, calls = loader.stats()["bytes"], hub.calls
        row = {"URL": f"{form}://", "moved / dataset": calls["bytes"] / sum(tars)}
        row |= {"stats() / moved": counted / calls["bytes"]}
        rows.append(row | {f"{name} calls": calls[name] for name in ("api", "resolver", "cdn")})
    return Table(f"an epoch of {len(tars)} shards, {sum(tars) >> 20} MiB, from a mock Hub", rows)


def run(settings: Settings) -> Iterator[Table]:
    yield measure_local(settings)
    with S3Server() as s3:
        yield from measure(settings, s3)
    yield measure_hub(settings)
