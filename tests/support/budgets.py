"""Jobs that strain a process's descriptors and memory, for the tests and the benchmark."""

import contextlib
import gc
import resource

import psutil

import wdsload


@contextlib.contextmanager
def at_most(descriptors):
    """What earlier tests have left open does not count."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    left_open = max(psutil.Process().num_fds() - 20, 0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors + left_open, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def loaders_of_a_mix(url, options, datasets):
    parts = [wdsload.open(url, storage_options=options).decode(n="cls") for _ in range(datasets)]
    mixed = wdsload.mix(parts).shuffle(run=2).batch(100)
    return [mixed.load(workers=2) for _ in range(4)]


def local_loaders(folder):
    data = wdsload.open(folder).decode(n="cls")
    return [data.shuffle(seed, run=2).batch(250).load(workers=4) for seed in range(4)]


def side_by_side(loaders):
    """The sorted numbers that each loader gives."""
    steps = [[batch["n"].tolist() for batch in step] for step in zip(*loaders, strict=True)]
    return [sorted(n for batch in own for n in batch) for own in zip(*steps, strict=True)]
