"""Images a second delivered on a device, and what each loader costs a ResNet-50's training."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.data import Settings
from benchmarks.jobs import SIDE, Job
from benchmarks.race import entrants, race, synchronize
from benchmarks.report import Row, Table
from benchmarks.throughput import describe
from benchmarks.timing import warm_up

_BARE_STEPS = 5


def training_step(job: Job) -> Callable[[Any, Any], None]:
    """It returns when the device is done, as in a loop that logs its loss."""
    import torch
    from torchvision import models

    if str(job.device).startswith("cuda"):
        model = models.resnet50()
    else:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 10, SIDE), torch.nn.Flatten())
    model.to(job.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(images: Any, labels: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        synchronize(job)

    return step


def train(name: str, job: Job, workers: int, seconds: float) -> Row:
    import torch

    step = training_step(job)
    images = torch.randn(job.batch, 3, SIDE, SIDE, device=job.device)
    labels = torch.zeros(job.batch, dtype=torch.int64, device=job.device)
    for _ in range(2):  # the first time warms up
        began = time.perf_counter()
        for _ in range(_BARE_STEPS):
            step(images, labels)
        bare = (time.perf_counter() - began) / _BARE_STEPS

    with CONTENDERS[name].start(job, workers) as feed:
        warm_up(feed, 0)
        for _ in range(feed.burst + 1):  # lets a loader that is fast enough get ahead again
            step(*next(feed.batches))
        began, waited, steps = time.perf_counter(), 0.0, 0
        while not steps or steps % feed.burst or time.perf_counter() - began < seconds:
            asked = time.perf_counter()
            batch = next(feed.batches)
            synchronize(job)
            waited += time.perf_counter() - asked
            step(*batch)
            steps += 1
        elapsed = time.perf_counter() - began
    return {
        "images/s": steps * job.batch / elapsed,
        "step ms": 1000 * elapsed / steps,
        "step ms with no loader": 1000 * bare,
        "waiting %": 100 * waited / elapsed,
        "lost in all %": 100 * (1 - bare * steps / elapsed),
    }


def free_device_memory() -> None:
    import torch

    torch.cuda.empty_cache()


def run(settings: Settings) -> Iterator[Table]:
    """Any device but CUDA only shows that the case runs, so its batches and model are small."""
    device = settings.device or "cuda"
    job = Job(settings.shards("photos"), batch=256, device=device)
    if settings.quick or not device.startswith("cuda"):
        job = replace(job, batch=2)
    with entrants(["wdsload", "wdsload nvjpeg", "webdataset", "dali"], settings) as everyone:
        title = f"the train chain, delivered as float32 on {device} ({describe(job)})"
        yield Table(title, race(everyone, job, settings))
        rows = []
        for each in everyone:
            row = each.call(train, each.name, job, each.workers, 2 * settings.seconds)
            rows.append({"loader": each.name, **(row or {"note": each.problem})})
            each.call(free_device_memory)
        yield Table("training a ResNet-50 (channels_last, bf16 autocast) on those batches", rows)
