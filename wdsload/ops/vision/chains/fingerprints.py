"""Fingerprint each function and table that a library's transform may use.

The search starts at the live object and follows the names in each function's source, so it meets a
monkeypatch as it meets a new release. It runs none of that code, and stops where another package,
such as torch or Pillow, begins.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Set
from enum import Enum
from typing import Any, NamedTuple

import torch
import xxhash
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from wdsload.ops.vision.chains.outlines import outline_of

_LIBRARIES = "torchvision", "timm", "open_clip"
_KERNELS = getattr(getattr(functional, "_utils", None), "_KERNEL_REGISTRY", {})
_COMPILED_TYPES = Image.Image, torch.Tensor, tv_tensors.Image, tv_tensors.Mask
# The first is followed an entry at a time. The others tell what else is installed.
_PASSED_OVER = "_KERNEL_REGISTRY", "PILLOW_VERSION_STRING", "_PIL_VER", "accimage"
_OF_A_FUNCTION = "__code__", "__defaults__", "__kwdefaults__"
_ABSENT = object()


class Reached(NamedTuple):
    name: str  # by which it is reached
    fingerprint: str
    value: object


class Reach:
    """What a call may use: of a class's instance, of a function, or of a tuple's functions."""

    def __init__(self, name: str, root: object) -> None:
        self.pieces: list[Reached] = []
        kind = root if isinstance(root, type) else object
        self._bases = [base for base in kind.__mro__ if base not in torch.nn.Module.__mro__]
        self._reads: list[tuple[Callable[..., object], tuple[object, ...], object]] = []
        waiting = (self._members("__call__") or self._members("forward") or [(name, root)])[:1]
        seen = set()
        for name, value in waiting:
            if (name, id(value)) not in seen:
                seen.add((name, id(value)))
                functions: list[types.FunctionType] = []
                text = ascii(self._described(value, functions))
                self.pieces.append(Reached(name, xxhash.xxh3_64_hexdigest(text.encode()), value))
                waiting += [used for fn in functions for used in self._used_by(fn)]

    def is_current(self) -> bool:
        """Whether nothing was patched since. It is quick enough for each `data[i]`."""
        return all(get(*place) is value for get, place, value in self._reads)

    def _read(self, get: Callable[..., object], *place: object) -> Any:
        self._reads.append((get, place, value := get(*place)))
        return value

    def _members(self, name: str) -> list[tuple[str, object]]:
        """The one that counts, and then those that it overrides."""
        found = [(base, self._read(vars(base).get, name, _ABSENT)) for base in self._bases]
        return [(f"{base.__name__}.{name}", each) for base, each in found if each is not _ABSENT]

    def _used_by(self, fn: types.FunctionType) -> Iterator[tuple[str, object]]:
        for name, *attributes in outline_of(fn.__code__).names:
            if name in ("self", "cls", "super") and attributes:
                yield from self._members(attributes[0])[: None if name == "super" else 1]
            elif name in fn.__globals__:
                value = self._read(fn.__globals__.get, name)
                while attributes and _is_namespace(value):
                    value = self._read(getattr, value, name := attributes.pop(0), None)
                if name not in _PASSED_OVER:
                    yield name, value
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            yield getattr(cell.cell_contents, "__name__", name), cell.cell_contents
        for taken in _COMPILED_TYPES if fn in _KERNELS else ():
            if kernel := self._read(_KERNELS[fn].get, taken):
                yield f"{fn.__name__}[{taken.__name__}]", kernel

    def _described(self, value: Any, functions: list[types.FunctionType]) -> object:
        """Plain data that stands for a value. The libraries' functions in it go to `functions`."""
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, int | float | str | None):
            return value
        if (parts := self._parts(value)) is not None:
            described = [self._described(each, functions) for each in parts]
            return sorted(described, key=ascii) if isinstance(value, Set) else described
        package = package_of(value)
        if package == "wdsload" and hasattr(value, "__wrapped__"):  # for deferred images
            return self._described(value.__wrapped__, functions)
        if package in _LIBRARIES and isinstance(value, types.FunctionType):
            functions.append(value)
            code, *defaults = (self._read(getattr, value, name) for name in _OF_A_FUNCTION)
            return outline_of(code).digest, self._described(tuple(defaults), functions)
        return package, getattr(value, "__name__", None)

    def _parts(self, value: Any) -> Iterable[object] | None:
        """Of a table, or of what wraps a function."""
        if isinstance(value, dict | list | set):
            self._read(len, value)
        if isinstance(value, dict):
            return [(key, self._read(value.get, key)) for key in value]
        if isinstance(value, list):
            return [self._read(value.__getitem__, at) for at in range(len(value))]
        if isinstance(value, tuple | Set):
            return value
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        return [value.__wrapped__] if hasattr(type(value), "cache_info") else None


def package_of(value: object) -> str:
    """A function's globals tell, since a wrapper copies `__module__`."""
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__", "")
    elif isinstance(value, types.ModuleType):
        module = value.__name__
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    package = module.partition(".")[0]
    return "python" if package in sys.stdlib_module_names else package


def _is_namespace(value: object) -> bool:
    return isinstance(value, types.ModuleType | type) and package_of(value) in _LIBRARIES
