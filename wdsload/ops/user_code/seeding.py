"""Give user code reproducible random numbers without disturbing the user's own."""

import random
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from wdsload.plan.hashing import derive


class _Running(threading.local):
    """What is known of the user's code while it works on one sample or batch."""

    seed: int | None = None  # None: no such code is running in this thread
    reads = 0  # of other pipelines, by this call
    own: dict[int, object]  # the transforms that this call has seeded itself
    further: Container[int] = ()  # the ids of the generators that are seeded beside the global ones
    seed_further: Callable[[int, int], None] | None = None


running = _Running()


def global_generators() -> tuple[Any, Any, Any]:
    """Python's, numpy's bit generator, and torch's."""
    return random.random.__self__, np.random.get_bit_generator(), torch.default_generator  # type: ignore[attr-defined]


def seed_generators(seed: int, sample: int | None = None) -> None:
    """`sample` is the sample's own seed, if `seed` is for one of its operations."""
    random.seed(seed)
    # numpy and torch would make the same Mersenne Twister from the same 32 bits.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    if running.seed_further:
        running.seed_further(seed, seed if sample is None else sample)
    running.seed, running.reads, running.own = seed, 0, {}


def salt_of_nested_read() -> int | None:
    """For a sample that seeded code reads: new each time, and drawn from no generator."""
    if running.seed is None:
        return None
    running.reads += 1
    return derive("nested", running.seed, running.reads)


@contextmanager
def like_a_worker() -> Iterator[None]:
    """Run user code in this thread as a worker process would, then restore the generators."""
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    threads, outer = torch.get_num_threads(), vars(running).copy()
    torch.set_num_threads(1)  # sums round differently when split among threads
    vars(running).clear()
    try:
        yield
    finally:
        vars(running).clear()
        vars(running).update(outer)
        torch.set_num_threads(threads)
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])
