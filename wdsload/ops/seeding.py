"""Give user code reproducible random numbers without disturbing the user's own."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    random.seed(seed)
    # numpy and torch would make the same Mersenne Twister from the same 32 bits.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


@contextmanager
def like_a_worker() -> Iterator[None]:
    """Run user code in this thread as a worker process would, then restore the generators."""
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # sums round differently when split among threads
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])
