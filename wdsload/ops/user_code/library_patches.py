"""Make Albumentations and MONAI draw from the global generators where they would from entropy.

That reaches transforms which the user's function makes as it runs. Outside seeded code, the
classes act as they always do.
"""

import functools
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsload.ops.user_code.seeding import global_generators, running

_ALBUMENTATIONS = (
    ("albumentations.core.transforms_interface", "BasicTransform"),
    ("albumentations.core.composition", "BaseCompose"),
)
_ATTRIBUTES = "py_random", "random_generator"
_PYTHONS = global_generators()[0]
_wrapped = functools.lru_cache(1)(np.random.Generator)
_adopted: set[type] = set()


def adopt_monai() -> Any:
    """Its base class of random transforms, if that is imported."""
    kind: Any = getattr(sys.modules.get("monai.transforms.transform"), "Randomizable", None)
    if kind is not None and kind not in _adopted:
        original = kind.set_random_state

        @functools.wraps(original)
        def set_random_state(self: object, seed: object = None, state: object = None) -> object:
            if running.seed is not None and seed is None and state is None:
                seed = int(np.random.randint(2**31))
            return original(self, seed, state)

        kind.set_random_state = set_random_state
        _adopted.add(kind)
    return kind


def adopt_albumentations() -> tuple[type, ...]:
    """Its base classes, if they are imported and their transforms have generators."""
    loaded = (getattr(sys.modules.get(module), name, None) for module, name in _ALBUMENTATIONS)
    kinds: tuple[Any, ...] = tuple(kind for kind in loaded if hasattr(kind, "set_random_state"))
    for kind in {*kinds} - _adopted:
        for name in _ATTRIBUTES:
            setattr(kind, name, _GlobalWhileSeeded(name))
        kind.set_random_seed = _noting_no_seed(kind.set_random_seed)
        _adopted.add(kind)
    return kinds


def albumentations_roles(held: Sequence[object]) -> dict[int, tuple[type, int]]:
    """By a generator's id: its transform's class, and how many such precede it in their Compose.

    A Compose gives its seed to all its transforms, which must not draw alike for that reason.
    """
    kinds, roles = adopt_albumentations(), dict[int, tuple[type, int]]()
    present = {kind for kind in {*map(type, held)} if issubclass(kind, kinds)}
    for outer in (each for each in held if type(each) in present):
        parts, counts = [outer], Counter[type]()
        for part in (each for each in parts if isinstance(each, kinds)):
            role, counts[type(part)] = (type(part), counts[type(part)]), counts[type(part)] + 1
            for name in _ATTRIBUTES:
                roles.setdefault(_identity(vars(part).get(name)), role)
            parts += vars(part).get("transforms", ())
    return roles


def _identity(generator: object) -> int:
    return id(getattr(generator, "bit_generator", generator))


def _noting_no_seed(original: Any) -> Any:
    @functools.wraps(original)
    def set_random_seed(self: object, seed: int | None) -> None:
        original(self, seed)
        if running.seed is not None and seed is None:
            running.own.pop(id(self), None)

    return set_random_seed


class _GlobalWhileSeeded:
    """A transform's own generator, except in seeded code if nothing has seeded that one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, transform: object, kind: type | None = None) -> object:
        if transform is None:
            return self
        if (own := vars(transform).get(self._name)) is None:
            raise AttributeError(self._name)
        if running.seed is None or id(transform) in running.own:
            return own
        if self._name == "py_random":
            return own if id(own) in running.further else _PYTHONS
        is_seeded = _identity(own) in running.further
        return own if is_seeded else _wrapped(np.random.get_bit_generator())  # type: ignore[attr-defined]

    def __set__(self, transform: object, generator: object) -> None:
        vars(transform)[self._name] = generator
        if running.seed is not None:
            running.own[id(transform)] = transform
