"""Seed the generators that the user's code holds, and those of the libraries that it may use."""

import functools
import itertools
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
from wdsload.ops.user_code.seeding import global_generators, running
from wdsload.ops.user_code.snapshots import OwnAttributes
from wdsload.plan.hashing import derive

Result = TypeVar("Result")
_NUMPYS = np.random.Generator, np.random.BitGenerator, np.random.RandomState
_KINDS = random.Random, torch.Generator, *_NUMPYS


class _Handle(NamedTuple):
    """One generator, of any kind."""

    generator: object
    seed: Callable[[int], object]
    save: Callable[[], Any]
    restore: Callable[[Any], object]


Seeders = list[list[_Handle]]  # the generators of one stream start equal


class _Seeding:
    """Seeds further generators for one chunk's samples, which take turns in each operation.

    The held ones start from the sample's own seed and go on from one operation to the next. So
    equal ones draw alike wherever they are used, and one that is used twice does not repeat itself.
    """

    def __init__(self, streams: Seeders, libraries: dict[str, _Handle | None]) -> None:
        self._global = [(derive(name), each) for name, each in libraries.items() if each]
        self._held = [(derive(str(at)), each) for at, own in enumerate(streams) for each in own]
        self._left: defaultdict[int, dict[int, list[Any]]] = defaultdict(dict)  # by sample and seed
        self._turn: tuple[int, int] | None = None

    def run(self, work: Callable[[], Result], is_seeded: bool = True) -> Result:
        """The generators are restored afterwards."""
        saved = [(handle, handle.save()) for _, handle in (*self._global, *self._held)]
        outer = running.further, running.seed_further
        running.further = {id(handle.generator) for handle, _ in saved}
        running.seed_further = self._begin if is_seeded else None
        try:
            result = work()
            self._end()
            return result
        finally:
            running.further, running.seed_further = outer
            for handle, state in saved:
                handle.restore(state)

    def _begin(self, seed: int, sample: int) -> None:
        self._end()
        self._turn = seed, sample
        for key, handle in self._global:
            handle.seed(seed ^ key)
        # A chunk may hold a sample twice, so this operation too may have left states.
        earlier = [*itertools.takewhile(seed.__ne__, self._left[sample])]
        for at, (key, handle) in enumerate(self._held):
            if earlier:
                handle.restore(self._left[sample][earlier[-1]][at])
            else:
                handle.seed(sample ^ key)

    def _end(self) -> None:
        if self._turn:
            seed, sample = self._turn
            self._left[sample][seed] = [handle.save() for _, handle in self._held]


class _FirstSeeding(_Seeding):
    """Those of a process's first chunk, which show what the code sets up at its first call."""

    def __init__(self, find: Callable[[], Seeders], libraries: dict[str, _Handle | None]) -> None:
        self._find, self.searches = find, [find()]  # and one after each turn of the first sample
        super().__init__(self.searches[0], libraries)
        self._drawn_first: set[int] = set()
        self._drawn_later: set[int] = set()

    @property
    def has_drawn_once(self) -> bool:
        """Whether some held generator served the first sample and no other."""
        return bool(self._drawn_first - self._drawn_later)

    def _begin(self, seed: int, sample: int) -> None:
        super()._begin(seed, sample)
        self._states = [_comparable(handle) for _, handle in self._held]

    def _end(self) -> None:
        super()._end()
        if self._turn:
            is_first = self._turn[1] == next(iter(self._left))
            pairs = enumerate(zip(self._held, self._states, strict=True))
            drawn = {at for at, ((_, handle), state) in pairs if _comparable(handle) != state}
            (self._drawn_first if is_first else self._drawn_later).update(drawn)
            if is_first:
                self.searches.append(self._find())


class HeldGenerators:
    """Those of some callables, found in the process that runs them.

    Each has a stream of its own, by its place in the search. Those that start equal share one, so
    two transforms that were seeded alike, for an image and its mask, still draw alike.
    """

    def __init__(self, code: Sequence[object]) -> None:
        self._code = code
        self._streams: Seeders | None = None  # known once the code has run

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldGenerators, (self._code,)

    def run(self, work: Callable[[], Result]) -> Result:
        """Do `work` while `seed_generators` reaches these too, and then restore them.

        It is done again if the code imported a library, whose generator was then not seeded.
        """
        libraries = _libraries()
        if self._streams is None:
            result = self._run_first(work, libraries)
        else:
            result = _Seeding(self._streams, libraries).run(work)
        if len(loaded := _libraries()) > len(libraries):
            return _Seeding(self._streams or [], loaded).run(work)
        return result

    def _run_first(
        self, work: Callable[[], Result], libraries: dict[str, _Handle | None]
    ) -> Result:
        """Also done again if the code set itself up in a way that would differ among workers."""
        first = _FirstSeeding(self._find, libraries)
        attributes = OwnAttributes(self._code if first.searches[0] else ())
        result = first.run(work)
        streams = self._streams = self._find()
        # A constant, such as a permutation, must come from the generator as the user seeded it.
        if first.has_drawn_once and attributes.were_filled():
            attributes.put_back()
            _Seeding(first.searches[0], libraries).run(work, is_seeded=False)
            streams = self._streams = self._find()
            return _Seeding(streams, libraries).run(work)
        # A new generator was not seeded. That cannot be mended if each sample replaces it.
        found, lasting = [*map(_ids, first.searches)], _ids(streams)
        is_new = lasting > found[0] and all(each <= lasting for each in found)
        return _Seeding(streams, libraries).run(work) if is_new else result

    def _find(self) -> Seeders:
        held = list(held_by(*self._code))
        kinds = {kind for kind in {*map(type, held)} if issubclass(kind, _KINDS)}
        roles = library_patches.albumentations_roles(held)
        found = (_handle(each) for each in held if type(each) in kinds)
        handles = {id(each.generator): each for each in found if each}
        streams: defaultdict[tuple[object, object], list[_Handle]] = defaultdict(list)
        for key, handle in handles.items():
            streams[roles.get(key), _comparable(handle)].append(handle)
        # Albumentations has two for each transform. Unless paired, the global ones serve for them.
        return [each for (role, _), each in streams.items() if not role or len(each) > 1]


def _comparable(handle: _Handle) -> object:
    """The state, without the seed that numpy keeps for `spawn`."""
    is_bits = isinstance(handle.generator, np.random.BitGenerator)
    state = handle.generator.state if is_bits else handle.save()  # type: ignore[attr-defined]
    if isinstance(state, tuple):
        return state
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def _ids(streams: Seeders) -> set[int]:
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
    if isinstance(value, np.random.BitGenerator) and type(value) is not np.random.MT19937:
        # Its pickled state has the seed for `spawn` too.
        new, restore = type(value), value.__setstate__  # type: ignore[attr-defined]
        return _Handle(
            value, lambda seed: restore(new(seed).__getstate__()), value.__getstate__, restore
        )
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
