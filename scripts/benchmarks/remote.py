"""Whole epochs from a real S3 server, through a proxy that adds latency and counts traffic.

The server and the proxy run on the same cores as the loaders, and slow both.
"""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks import processes
from benchmarks.contenders import our_loader, webdataset_loader
from benchmarks.costs import cpu_by_part
from benchmarks.data import Settings
from benchmarks.jobs import Job
from benchmarks.race import choose_workers, entrants
from benchmarks.report import Row, Table
from benchmarks.throughput import describe

LATENCIES = 0.0, 0.05


def one_epoch(name: str, job: Job, workers: int) -> Row:
    began, cpu_before = time.perf_counter(), processes.cpu_seconds()
    with cpu_by_part() as parts:
        is_ours = name == "wdsload"
        loader = (
            our_loader(job, workers) if is_ours else webdataset_loader(job, workers, repeat=False)
        )
        arrivals = [(time.perf_counter() - began, len(batch[0])) for batch in loader]
        if is_ours:
            loader.close()
    count = sum(size for _, size in arrivals)
    if count != job.shards.count:
        raise RuntimeError(f"{name} gave {count:,} of {job.shards.count:,} samples")
    row = {
        "images/s": count / arrivals[-1][0],
        "first batch s": arrivals[0][0],
        "CPU ms/image": 1000 * (processes.cpu_seconds() - cpu_before) / count,
    }
    if parts["render"]:
        row["fetch % of decode CPU"] = 100 * parts["wdsload-fetch"] / parts["render"]
    return row


def measure(settings: Settings, s3: Any) -> Table:
    from tests.support.proxy import ProxyProcess

    job = Job(settings.shards("photos"), batch=2 if settings.quick else 64)
    s3.upload(job.shards.folder, f"s3://{job.remote_folder}")
    with (
        ProxyProcess(s3.endpoint, latency=LATENCIES[0]) as near,
        ProxyProcess(s3.endpoint, latency=LATENCIES[1]) as far,
        entrants(["wdsload", "webdataset"], settings) as everyone,
    ):
        runs = []
        for entrant in everyone:
            for proxy in near, far:
                through = replace(job, endpoint=proxy.endpoint)
                choose_workers(entrant, through, settings)
                runs.append((entrant, through, entrant.workers, proxy, []))
        for _ in range(settings.rounds):
            for entrant, through, workers, proxy, epochs in runs:
                before = proxy.totals()
                if row := entrant.call(one_epoch, entrant.name, through, workers):
                    nbytes, requests = (
                        proxy.totals()[n] - before[n] for n in ("bytes", "requests")
                    )
                    row["fetched / dataset"] = nbytes / job.shards.nbytes
                    row["MiB/request"] = nbytes / requests / 2**20
                    epochs.append(row | {"peak MiB": entrant.process.peak >> 20})
    rows: list[Row] = []
    for entrant, _, workers, proxy, epochs in runs:
        row = {"loader": entrant.name, "added ms": round(1000 * LATENCIES[proxy is far])}
        if entrant.problem:
            rows.append(row | {"note": entrant.problem})
            continue
        row["workers"] = workers
        row |= {name: statistics.median(each[name] for each in epochs) for name in epochs[0]}
        if proxy is far:
            row["% of no latency"] = 100 * row["images/s"] / rows[-1]["images/s"]
        rows.append(row)
    return Table(f"the train chain from S3, opening included ({describe(job)})", rows)


def run(settings: Settings) -> Iterator[Table]:
    from tests.support.s3 import S3Server

    with S3Server() as s3:
        yield measure(settings, s3)
