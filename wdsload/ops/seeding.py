"""Give user code reproducible random numbers without disturbing the user's own."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

_ALBUMENTATIONS = (
    ("albumentations.core.transforms_interface", "BasicTransform"),
    ("albumentations.core.composition", "BaseCompose"),
)


class _Sample(threading.local):
    """`own` exists while a thread runs seeded code: the transforms that it has seeded itself."""

    own: dict[int, object] | None = None


_sample = _Sample()
_adopted: set[type] = set()


def seed_generators(seed: int) -> None:
    random.seed(seed)
    # numpy and torch would make the same Mersenne Twister from the same 32 bits.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
    _sample.own = {}


@contextmanager
def like_a_worker() -> Iterator[None]:
    """Run user code in this thread as a worker process would, then restore the generators."""
    saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # sums round differently when split among threads
    try:
        yield
    finally:
        _sample.own = None
        torch.set_num_threads(threads)
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        torch.set_rng_state(saved[2])


def adopt_libraries() -> bool:
    """Make Albumentations draw from the global generators in seeded code. True if that is new.

    Each of its transforms has generators of its own, which every worker would copy. Changing the
    classes reaches them wherever the user's function keeps or makes them.
    """
    loaded = {getattr(sys.modules.get(module), name, None) for module, name in _ALBUMENTATIONS}
    new = [kind for kind in loaded - _adopted if kind and hasattr(kind, "set_random_state")]
    for kind in new:
        kind.py_random = _SharedWhileSeeded("py_random", lambda: random.random.__self__)  # type: ignore[attr-defined]
        kind.random_generator = _SharedWhileSeeded(
            "random_generator",
            lambda: np.random.Generator(np.random.get_bit_generator()),  # type: ignore[attr-defined]
        )
        _adopted.add(kind)
    return bool(new)


class _SharedWhileSeeded:
    """An attribute that is the transform's own, except in seeded code that has not set it."""

    def __init__(self, name: str, shared: Callable[[], object]) -> None:
        self._name, self._shared = name, shared

    def __get__(self, transform: object, kind: type | None = None) -> object:
        if transform is None:
            return self
        if _sample.own is not None and id(transform) not in _sample.own:
            return self._shared()
        if self._name not in vars(transform):
            raise AttributeError(self._name)
        return vars(transform)[self._name]

    def __set__(self, transform: object, generator: object) -> None:
        vars(transform)[self._name] = generator
        is_by_seed = sys._getframe(1).f_code.co_name == "set_random_seed"
        is_unseeded = is_by_seed and getattr(transform, "seed", None) is None
        if _sample.own is not None and not is_unseeded:
            _sample.own[id(transform)] = transform
