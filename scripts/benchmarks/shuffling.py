"""What the default shuffle gives up against a full one, and what it costs against plain runs.

The data is the worst case: small samples, stored class after class. A sticky shuffle should train
as well as the default, and fetch next to nothing again into a cache of a rank's share.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import wdsload
from benchmarks.data import Settings
from benchmarks.report import Row, Table

CLASSES, FEATURES, NOISE = 1000, 64, 1.35
SAMPLE_BYTES, BATCH, EPOCHS = 3000, 128, 2
WORLD, CACHED_SHARES = 4, 1.1


def drawn(labels: np.ndarray, seed: int) -> np.ndarray:
    centres = np.random.default_rng(0).standard_normal((CLASSES, FEATURES), np.float32)
    noise = np.random.default_rng(seed).standard_normal((len(labels), FEATURES), np.float32)
    return centres[labels] + NOISE * noise


def write_sorted(settings: Settings) -> Path:
    labels = np.arange(CLASSES).repeat(1 if settings.quick else 100)
    folder = settings.work / f"sorted-{len(labels)}"
    if not (folder / "shardindex.json").exists():
        filling = bytes(SAMPLE_BYTES - 4 * FEATURES)
        with wdsload.ShardWriter(folder, max_count=10_000, overwrite=True) as writer:
            for number, features in enumerate(drawn(labels, 1)):
                stored = features.tobytes() + filling
                writer.write(
                    {"__key__": f"{number:06d}", "bin": stored, "cls": int(labels[number])}
                )
    return folder


def accuracy(data: wdsload.Pipeline, features: np.ndarray, seed: int) -> float:
    """Of a small network on fresh samples. The features are looked up, to spare reading them."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.Adam(network.parameters(), 0.001, fused=True)
    with data.decode(label="cls").batch(BATCH).load(workers=0) as loader:
        for batch in loader.steps(EPOCHS * len(loader)):
            inputs = torch.from_numpy(features[[*map(int, batch["__key__"])]])
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs), batch["label"]).backward()
            optimizer.step()
    labels = np.arange(CLASSES).repeat(10)
    with torch.no_grad():
        guesses = network(torch.from_numpy(drawn(labels, 2))).argmax(1).numpy()
    return float((guesses == labels).mean())


def one_epoch(data: wdsload.Pipeline, batch: int) -> Row:
    began, cpu = time.perf_counter(), time.process_time()
    with data.decode(stored="bin", label="cls").batch(batch).load() as loader:
        count = sum(len(each["label"]) for each in loader)
        seconds, stats = time.perf_counter() - began, loader.stats()
    return {
        "samples/s": count / seconds,
        "CPU µs/sample": 1e6 * (time.process_time() - cpu) / count,
        "requests": stats["requests"],
        "MiB": stats["bytes"] / 2**20,
    }


def cached_epochs(url: str, options: dict[str, Any], order: dict[str, Any], share: float) -> Row:
    """Each epoch opens the data afresh, so that only the disk cache can spare a request."""
    row: Row = {}
    with tempfile.TemporaryDirectory() as cache:
        size = int(CACHED_SHARES * share)
        for epoch in range(3):
            data = wdsload.open(url, storage_options=options, cache_dir=cache, cache_size=size)
            batches = data.shuffle(**order).batch(global_size=BATCH)
            with batches.load(rank=1, world_size=WORLD) as loader:
                loader.set_epoch(epoch)
                for _ in loader:
                    pass
                row[f"epoch {epoch}"] = 100 * loader.stats()["bytes"] / share
    return row


def measure(settings: Settings, s3: Any) -> Iterator[Table]:
    from tests.support.proxy import ProxyProcess

    folder = write_sorted(settings)
    local = wdsload.open(folder)
    with local.shuffle().batch(BATCH).load() as loader:
        orders: dict[str, dict[str, Any]] = {
            "default": {},
            "sticky": {"sticky": True},
            "runs in stored order": {"run": loader.state_dict()["run"]},
            "full": {"run": 1},
        }
    features = drawn(np.arange(CLASSES).repeat(len(local) // CLASSES), 1)
    rows: list[Row] = []
    for name, order in orders.items():
        seeds = range(settings.rounds)
        scores = [accuracy(local.shuffle(seed, **order), features, seed) for seed in seeds]
        rows.append({"order": name, "accuracy": statistics.mean(scores), "worst": min(scores)})
    title = f"{len(local):,} samples of 3 KB sorted into {CLASSES:,} classes"
    yield Table(f"{title}, {EPOCHS} epochs at batch {BATCH}", rows)

    del orders["full"]
    url = s3.upload(folder)
    with ProxyProcess(s3.endpoint, latency=0.05) as proxy:
        options = s3.options | {"endpoint_url": proxy.endpoint}
        places = {"S3 + 50 ms": wdsload.open(url, storage_options=options)}
        places["disk"] = local
        epochs: dict[tuple[str, int, str], list[Row]] = {}
        for seed in range(settings.rounds):
            for place, batch in ("S3 + 50 ms", BATCH), ("S3 + 50 ms", 1024), ("disk", BATCH):
                for name, order in orders.items():
                    row = one_epoch(places[place].shuffle(seed, **order), batch)
                    epochs.setdefault((place, batch, name), []).append(row)
    rows = [
        dict(zip(("from", "batch", "order"), labels, strict=True))
        | {name: statistics.median(each[name] for each in own) for name in own[0]}
        for labels, own in epochs.items()
    ]
    yield Table("an epoch of the same data", rows)

    share = sum(tar.stat().st_size for tar in folder.glob("*.tar")) / WORLD
    rows = [
        {"order": name} | cached_epochs(url, s3.options, orders[name], share)
        for name in ("default", "sticky")
    ]
    title = (
        f"% of its share that a rank of {WORLD} fetches, with a cache of {CACHED_SHARES} times that"
    )
    yield Table(title, rows)


def run(settings: Settings) -> Iterator[Table]:
    from tests.support.s3 import S3Server

    with S3Server() as s3:
        yield from measure(settings, s3)
