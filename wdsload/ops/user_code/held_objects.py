"""Find the objects that a user's code holds, without running any of it.

The search is bounded. It goes through narrow places first, so large data cannot use it up.
"""

import dis
import functools
import gc
import heapq
import itertools
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply, Decode

_MOST_OBJECTS = 4000
_MOST_ITEMS, _ITEMS_OF_DATA = 1000, 16  # a longer container is data, of which a few items tell
UNSEEN = object()  # stands for what the search left out
_CONTAINERS = dict, list, tuple, set, frozenset, deque
_PLAIN = int, float, str, bytes, types.NoneType, types.CodeType, types.FrameType
_LEAVES = types.ModuleType, random.Random, np.ndarray, np.generic
_SELF_CONTAINED = "wdsload.pipeline", "wdsload.loader", "logging", "numpy.random"
# Their instances are searched. Their code keeps no generator but those that `seeding` knows.
_LIBRARIES = sys.stdlib_module_names | {
    *("albucore", "albumentations", "cv2", "imgaug", "monai", "numpy", "PIL", "scipy", "timm"),
    *("torch", "torchvision", "transformers", "wdsload", "webdataset"),
}


class StandIn:
    """A proxy of ours, which the search looks through."""

    __slots__ = ("_original",)
    _original: Any


def code_of(definition: Definition) -> list[object]:
    """The callables that run on a pipeline's samples and batches."""
    mergings = [branch.merging for branch in definition.branches if branch.merging]
    batchings = [definition.batching] if definition.batching else []
    code: list[object] = []
    parts: list[Any] = [*definition.branches, *mergings, *batchings]
    for stage in (each for part in parts for each in part.stages):
        if isinstance(stage, Decode):
            code += [*stage.handlers, *(slot.decoder for slot in stage.slots)]
        elif isinstance(stage, Apply):
            code.append(stage.fn)
    return [*code, *(each.merge for each in mergings), *(each.collate for each in batchings)]


def held_by(*roots: object) -> Iterator[object]:
    """The objects that some callables can reach, themselves included, in a repeatable order."""
    return (value for value, _ in search(roots, is_thorough=False) if value is not UNSEEN)


def search(roots: Iterable[object], is_thorough: bool) -> Iterator[tuple[object, list[object]]]:
    """Each object with its parts. An object's turn comes by how many others share its way.

    A thorough search, for comparing, lists all items of plain data, and only the globals in use.
    """
    seen = {id(root): root for root in roots if not _is_opaque(type(root))}  # type: ignore[arg-type]
    turns = itertools.count()
    pending = [(1, next(turns), root) for root in seen.values()]
    for _ in range(_MOST_OBJECTS + len(seen)):
        if not pending:
            return
        width, _, value = heapq.heappop(pending)
        yield value, (parts := _parts(value, is_thorough))
        if kinds := {*itertools.filterfalse(_is_opaque, {*map(type, parts)})}:
            new = {id(each): each for each in parts if type(each) in kinds and id(each) not in seen}
            seen |= new
            for part in new.values():
                heapq.heappush(pending, (width * len(new), next(turns), part))
    yield UNSEEN, []


@functools.lru_cache(1024)
def _is_opaque(kind: type) -> bool:
    """Plain values hold nothing. A proxy would run code, and may raise, even for `isinstance`."""
    if issubclass(kind, (*_PLAIN, *weakref.ProxyTypes)):
        return True
    for base in () if issubclass(kind, StandIn) else kind.__mro__[:-1]:
        own = vars(base)
        is_lazy = isinstance(own.get("__getattribute__"), types.FunctionType)
        if is_lazy or "__class__" in own or isinstance(own.get("__dict__"), property):
            return True
    return False


def _parts(value: Any, is_thorough: bool) -> list[object]:
    kind = type(value)
    if kind in _CONTAINERS:
        return _items(value, kind, is_thorough)
    if issubclass(kind, StandIn):
        return [value._original]
    if kind is types.FunctionType:
        return _parts_of_function(value, is_thorough)
    if isinstance(value, type):
        return [] if is_library(value) else [*vars(value).values(), *value.__bases__]
    if isinstance(value, _LEAVES) or str(kind.__module__).startswith(_SELF_CONTAINED):
        return []
    own = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    base = next((each for each in _CONTAINERS if isinstance(value, each)), None)
    # The collector knows of slots, and of what partials, methods, caches and iterators refer to.
    others = _items(value, base, is_thorough) if base else gc.get_referents(value)[:_MOST_ITEMS]
    return [*_items(own, dict, is_thorough), *(each for each in others if each is not own), kind]


def _items(container: Any, base: Any, is_thorough: bool) -> list[object]:
    """By the base's methods, since a subclass's own may load what they list."""
    is_short = base.__len__(container) <= _MOST_ITEMS
    if is_short or is_thorough:
        every = [*base.__iter__(container), *(dict.values(container) if base is dict else ())]
        if is_short or all(map(_is_opaque, {*map(type, every)})):
            return every
    items = dict.values(container) if base is dict else base.__iter__(container)
    return [UNSEEN, *itertools.islice(items, _ITEMS_OF_DATA)]


def _parts_of_function(fn: types.FunctionType, is_thorough: bool) -> list[object]:
    """A library's wrapper, such as `no_grad`, has the user's function in its closure."""
    parts = gc.get_referents(*fn.__closure__ or ())
    if is_library(fn):
        return parts
    parts += [fn.__defaults__, fn.__kwdefaults__, *vars(fn).values()]
    codes = [fn.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    used = [name for code in codes for name in _globals_of(code)] if is_thorough else names
    parts += [fn.__globals__[name] for name in used if name in fn.__globals__]
    parts += [sys.modules[name] for name in names if name in sys.modules]  # for its own imports
    modules = set()
    for part in parts:  # which grows, to follow `package.module.name`
        if type(part) is types.ModuleType and part not in modules:
            modules.add(part)
            if not _is_of_library(vars(part).get("__name__")):
                parts += [vars(part)[name] for name in names if name in vars(part)]
    return parts


@functools.lru_cache(1024)
def _globals_of(code: types.CodeType) -> list[str]:
    """`co_names` has those of attributes too: `self.step` is no use of a global `step`."""
    loads = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
    return [each.argval for each in dis.get_instructions(code) if each.opname in loads]


def is_library(code: types.FunctionType | type) -> bool:
    """Whether a function or class is of a package that is known, wherever that is installed."""
    is_function = isinstance(code, types.FunctionType)
    return _is_of_library(code.__globals__.get("__name__") if is_function else code.__module__)  # type: ignore[union-attr]


def _is_of_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
