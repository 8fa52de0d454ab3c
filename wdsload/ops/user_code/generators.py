"""Seed the generators that the user's code holds, and those of the libraries that it may use."""

import functools
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from wdsload.ops.user_code import library_patches
from wdsload.ops.user_code.held_objects import held_by
from wdsload.ops.user_code.seeding import Seeder, global_generators, running
from wdsload.plan.hashing import derive

Result = TypeVar("Result")
_NUMPYS = np.random.Generator, np.random.BitGenerator, np.random.RandomState
_KINDS = random.Random, torch.Generator, *_NUMPYS


class _Handle(NamedTuple):
    """One generator, of any kind."""

    generator: object
    seed: Seeder
    save: Callable[[], Any]
    restore: Callable[[Any], object]


class HeldGenerators:
    """Those of some callables, found in the process that runs them.

    Each has a stream of its own, by its place in the search. Those that start equal share one, so
    two transforms that were seeded alike, for an image and its mask, still draw alike.
    """

    def __init__(self, code: Sequence[object]) -> None:
        self._code = code
        self._streams: list[list[_Handle]] | None = None
        self.has_run = False  # if so, the code has made what it makes at its first call

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldGenerators, (self._code,)

    def run(self, work: Callable[[], Result]) -> Result:
        """Do `work` while `seed_generators` reaches these too, and then restore them.

        Code may make a generator or import a library at its first call. Its first samples were
        then not seeded, so they are made again.
        """
        libraries = _libraries()
        streams = self._streams = self._find() if self._streams is None else self._streams
        result = self._seeded(work, streams, libraries)
        is_new = False
        if not self.has_run:
            self._streams, self.has_run = self._find(), True
            is_new = not _ids(self._streams) <= _ids(streams)
        if len(loaded := _libraries()) > len(libraries) or is_new:
            return self._seeded(work, self._streams, loaded)
        return result

    def _seeded(
        self,
        work: Callable[[], Result],
        streams: list[list[_Handle]],
        libraries: dict[str, _Handle | None],
    ) -> Result:
        handles = [(name, handle) for name, handle in libraries.items() if handle]
        handles += [(str(at), handle) for at, stream in enumerate(streams) for handle in stream]
        saved = [(handle, handle.save()) for _, handle in handles]
        outer = running.seeders
        running.seeders = {id(each.generator): (derive(at), each.seed) for at, each in handles}
        try:
            return work()
        finally:
            running.seeders = outer
            for handle, state in saved:
                handle.restore(state)

    def _find(self) -> list[list[_Handle]]:
        held = list(held_by(*self._code))
        kinds = {kind for kind in {*map(type, held)} if issubclass(kind, _KINDS)}
        roles = library_patches.albumentations_roles(held)
        found = (_handle(each) for each in held if type(each) in kinds)
        handles = {id(each.generator): each for each in found if each}
        streams: defaultdict[tuple[object, object], list[_Handle]] = defaultdict(list)
        for key, handle in handles.items():
            streams[roles.get(key), _comparable(handle.save())].append(handle)
        # Albumentations has two for each transform. Unless paired, the global ones serve for them.
        return [each for (role, _), each in streams.items() if not role or len(each) > 1]


def _comparable(state: Any) -> object:
    if isinstance(state, tuple):
        return state
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def _ids(streams: list[list[_Handle]]) -> set[int]:
    return {id(handle.generator) for stream in streams for handle in stream}


def _handle(value: Any) -> _Handle | None:
    """None for what cannot be seeded, or is one of the three global ones."""
    if isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, np.random.Generator):
        value = value.bit_generator
    if any(value is each for each in (*global_generators(), np.random.rand.__self__)):  # type: ignore[attr-defined]
        return None
    if isinstance(value, random.Random):
        return _Handle(value, value.seed, value.getstate, value.setstate)
    if isinstance(value, torch.Generator):
        handle = _Handle(value, value.manual_seed, value.get_state, value.set_state)
        return handle if value.device.type == "cpu" else None
    # A RandomState shares the state of the bit generator that it is made of.
    legacy: Any = (
        value if isinstance(value, np.random.RandomState) else np.random.RandomState(value)
    )
    save, kind = functools.partial(legacy.get_state, legacy=False), type(legacy._bit_generator)
    if kind is np.random.MT19937:  # making a new one takes twenty times as long
        return _Handle(value, lambda seed: legacy.seed(seed >> 32), save, legacy.set_state)
    return _Handle(value, lambda seed: legacy.set_state(kind(seed).state), save, legacy.set_state)


def _libraries() -> dict[str, _Handle | None]:
    """The libraries that are imported, each with its global generator if it has one."""
    found: dict[str, _Handle | None] = {}
    if hasattr(cv2 := sys.modules.get("cv2"), "setRNGSeed"):
        found["opencv"] = _opencv(cv2)
    if imgaug := sys.modules.get("imgaug.random"):
        found["imgaug"] = _handle(imgaug.get_global_rng().generator)
    if randomizable := library_patches.adopt_monai():
        found["monai"] = _handle(randomizable.R)
    if library_patches.adopt_albumentations():
        found["albumentations"] = None
    return found


def _opencv(cv2: Any) -> _Handle:
    """Its state cannot be read. So the user's goes on from a seed that is drawn from it."""
    return _Handle(
        cv2,
        lambda seed: cv2.setRNGSeed(seed >> 33),
        lambda: cv2.randu(np.zeros((1, 1), np.int32), 1, 2**31 - 1).item(),
        cv2.setRNGSeed,
    )
