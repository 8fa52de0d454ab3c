"""Give user code reproducible random numbers without disturbing the user's own."""

import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from wdsload.plan.hashing import derive

Seeder = Callable[[int], object]


@dataclass
class SeededCall:
    """The user's code, at work on one sample or batch."""

    seed: int
    reads: int = 0  # of other pipelines
    own: dict[int, object] = field(default_factory=dict)  # transforms that it has seeded itself


class _Running(threading.local):
    call: SeededCall | None = None
    # Further generators by their ids, each with the name of its stream.
    seeders: Mapping[int, tuple[str, Seeder]] = MappingProxyType({})


running = _Running()


def global_generators() -> tuple[Any, Any, Any]:
    """Python's, numpy's bit generator, and torch's."""
    return random.random.__self__, np.random.get_bit_generator(), torch.default_generator  # type: ignore[attr-defined]


def seed_generators(seed: int) -> None:
    random.seed(seed)
    # numpy and torch would make the same Mersenne Twister from the same 32 bits.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    for stream, seeder in running.seeders.values():
        seeder(derive(seed, stream))
    running.call = SeededCall(seed)


def salt_of_nested_read() -> int | None:
    """For a sample that seeded code reads: new each time, and drawn from no generator."""
    if (call := running.call) is None:
        return None
    call.reads += 1
    return derive("nested", call.seed, call.reads)


@contextmanager
def like_a_worker() -> Iterator[None]:
    """Run user code in this thread as a worker process would, then restore the generators."""
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    threads, outer = torch.get_num_threads(), (running.call, running.seeders)
    torch.set_num_threads(1)  # sums round differently when split among threads
    running.call, running.seeders = None, {}
    try:
        yield
    finally:
        running.call, running.seeders = outer
        torch.set_num_threads(threads)
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])
