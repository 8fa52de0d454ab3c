"""Find the objects that a user's function holds, without running any of its code."""

import functools
import itertools
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

_SEEDED_ALREADY = "albumentations", "wdsload"
_MOST_OBJECTS, _MOST_ITEMS = 2000, 100


def held_by(root: object) -> Iterator[object]:
    """The objects that a callable can reach, nearest first."""
    pending, seen = deque([] if is_opaque(type(root)) else [root]), {id(root): root}
    while pending and len(seen) < _MOST_OBJECTS:
        yield (value := pending.popleft())
        for part in _parts(value):
            if id(part) not in seen and not is_opaque(type(part)):
                pending.append(seen.setdefault(id(part), part))


def is_opaque(kind: type) -> bool:
    """Plain values hold nothing. A proxy would run code, and may raise, even for `isinstance`."""
    if issubclass(kind, (int, float, str, bytes, *weakref.ProxyTypes)):
        return True
    for base in kind.__mro__[:-1]:
        own = vars(base)
        is_lazy = isinstance(own.get("__getattribute__"), types.FunctionType)
        if is_lazy or "__class__" in own or isinstance(own.get("__dict__"), property):
            return True
    return False


def _parts(value: object) -> Iterable[object]:
    kind = type(value)
    if isinstance(value, types.FunctionType):
        return () if is_library(value) else _parts_of_function(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return value.__self__, getattr(value, "__func__", None)
    if isinstance(value, dict):  # a subclass's own methods may load what they list
        return [*itertools.islice(dict.values(value), _MOST_ITEMS)]
    if isinstance(value, list):
        return list.__getitem__(value, slice(_MOST_ITEMS))
    if isinstance(value, tuple):
        return tuple.__getitem__(value, slice(_MOST_ITEMS))
    if isinstance(value, type | types.ModuleType) or not kind.__dictoffset__:
        return ()
    own: Mapping[str, object] = object.__getattribute__(value, "__dict__")
    if str(kind.__module__).partition(".")[0] in _SEEDED_ALREADY:
        return [own.get("transforms")]
    return [*own.values(), *(each for base in kind.__mro__[:-1] for each in _members(base))]


def _members(kind: type) -> list[object]:
    """Those that may hold something. Indexing a pipeline asks each time, so torch's are spared."""
    if str(kind.__module__).partition(".")[0] in ("torch", "torchvision"):
        return []
    return [*filter(_may_hold, vars(kind).values())]


def _may_hold(member: object) -> bool:
    is_method = type(member) is types.FunctionType and not is_library(member)
    return is_method or is_own_generator(member)


def _parts_of_function(fn: types.FunctionType) -> Iterator[object]:
    yield from (fn.__defaults__, fn.__kwdefaults__)
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    codes = [fn.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        for found in map(fn.__globals__.get, code.co_names):
            is_module = issubclass(type(found), types.ModuleType)
            yield from map(vars(found).get, code.co_names) if is_module else [found]


def is_library(fn: types.FunctionType) -> bool:
    package = (fn.__module__ or "").partition(".")[0]
    is_installed = "-packages" in fn.__code__.co_filename
    return is_installed or package in sys.stdlib_module_names or package in _SEEDED_ALREADY


def is_own_generator(value: object) -> bool:
    """Whether it makes random numbers, and is none of the global generators."""
    if (torch := sys.modules.get("torch")) and type(value) is torch.Generator:
        return value is not torch.default_generator
    kinds = random.Random, np.random.Generator, np.random.RandomState
    shared = (getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))
    return issubclass(type(value), kinds) and not any(value is each for each in shared)
