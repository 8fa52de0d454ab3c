"""Tell whether the user's objects have changed: all that code holds, or some attributes alone."""

import dataclasses
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from wdsload.ops.user_code.held_objects import UNSEEN, held_by, is_library, search

_MOST_ARRAY_BYTES = 2**28  # hashing more takes longer than starting workers
_HOOKS = "_forward_hooks", "_forward_pre_hooks"  # of a Module's many empty dicts


class Snapshot:
    """What some callables hold at one moment, to tell later whether any of it was changed."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots
        self._found = self._now()  # which also keeps their ids from being used again
        self._marks = _marks(self._found)

    def has_changed(self) -> bool:
        """As far as it can be compared."""
        return self._marks != _marks(self._now())

    def may_have_changed(self) -> bool:
        return any(content is UNSEEN for _, content in self._marks) or self.has_changed()

    def _now(self) -> list[tuple[object, list[object]]]:
        return list(search(self._roots, is_thorough=True))


def _marks(found: list[tuple[object, list[object]]]) -> list[tuple[list[int], object]]:
    return [([*map(id, parts)], _content(value)) for value, parts in found]


def _content(value: Any) -> object:
    """An array's hash, or UNSEEN if there is too much to compare."""
    if issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ())):
        try:
            value = value.detach().numpy()
        except (TypeError, RuntimeError):  # not in this memory, or of a type that numpy lacks
            return UNSEEN
    if issubclass(type(value), np.ndarray) and (value.flags.writeable or value.flags.owndata):
        is_small = value.nbytes <= _MOST_ARRAY_BYTES
        return xxhash.xxh3_64_intdigest(np.ndarray.tobytes(value)) if is_small else UNSEEN
    return UNSEEN if value is UNSEEN else None


class AttributeSnapshot:
    """The attributes of some transforms when they were read, to tell when they must be again.

    It looks one level deep, and so is quick enough for each call.
    """

    def __init__(self, transforms: Sequence[object]) -> None:
        self._holders: list[Any] = [vars(fn) for fn in transforms]
        for name, value in [item for holder in self._holders for item in holder.items()]:
            if isinstance(value, list) or (isinstance(value, dict) and (value or name in _HOOKS)):
                self._holders.append(value)
            elif dataclasses.is_dataclass(value):  # a processor's size
                self._holders.append(vars(value))
        self._values = self._now()

    def have_changed(self) -> bool:
        now = self._now()
        return len(now) != len(self._values) or not all(map(operator.is_, now, self._values))

    def _now(self) -> list[object]:
        values: list[object] = []
        for holder in self._holders:
            values += holder.values() if isinstance(holder, dict) else holder
        return values


class OwnAttributes:
    """Those of the instances of the user's classes that some callables hold, at one moment."""

    def __init__(self, roots: Iterable[object]) -> None:
        own = (each for each in held_by(*roots) if not is_library(type(each)))
        holders = (vars(each) for each in own if type(each).__dictoffset__)
        self._saved = [(holder, holder.copy()) for holder in holders if type(holder) is dict]

    def were_filled(self) -> bool:
        """Whether one that was None or absent has a value."""
        pairs = ((old.get(name), now[name]) for now, old in self._saved for name in now)
        return any(before is None and after is not None for before, after in pairs)

    def put_back(self) -> None:
        for now, old in self._saved:
            for name in now.keys() - old.keys():
                del now[name]
            now.update(old)
