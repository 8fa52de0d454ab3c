"""Copy a user's function or object, with stand-ins in place of the transforms that it holds.

Only what leads to a transform is copied. The rest stays shared, and the original is not changed.
"""

import dis
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from PIL import Image
from torchvision.transforms import v2

from wdsload.ops.chains.chain import Transform
from wdsload.ops.processors import processor_stand_in
from wdsload.ops.recognise import flatten, is_library_transform
from wdsload.ops.standins import StandIn, stand_in
from wdsload.spec.holdings import held_by, is_library, is_opaque

_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 2000, 100, 16
_SEEDING = {"seed", "manual_seed", "set_seed", "seed_everything", "fork_rng"}
_SEEDING |= {"set_rng_state", "set_state", "setstate"}
_CALLED = {"__call__", "forward", "transform", "make_params"}  # by Python, torch and v2
_IS_HEAP_TYPE, _IS_IMMUTABLE = 1 << 9, 1 << 8


class Rewriter:
    """Each object is copied once, so what the original shares, the copy shares too."""

    def __init__(self) -> None:
        self.stand_ins: list[StandIn] = []
        self.copied_types: set[type] = set()
        self._done: dict[int, tuple[object, object]] = {}
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        if value is None or is_opaque(type(value)):
            return value
        if id(value) not in self._done:
            if len(self._done) > _MOST_OBJECTS or self._depth > _DEEPEST:
                return value
            self._done[id(value)] = value, value  # which a cycle finds
            self._depth += 1
            self._done[id(value)] = value, self._rewritten(value)
            self._depth -= 1
        return self._done[id(value)][1]

    def _changed(self, members: Mapping[Any, object]) -> dict[Any, object]:
        if len(members) > _MOST_ITEMS:
            return {}
        found = {key: self(member) for key, member in members.items()}
        return {key: new for key, new in found.items() if new is not members[key]}

    def _rewritten(self, value: Any) -> object:
        kind = type(value)
        if kind in (list, tuple):
            changed = len(value) <= _MOST_ITEMS and self._changed(dict(enumerate(value)))
            return kind(changed.get(at, v) for at, v in enumerate(value)) if changed else value
        if kind is dict:
            return value | changed if (changed := self._changed(value)) else value
        if kind is functools.partial:
            parts = value.func, value.args, value.keywords
            new = self(parts)
            return value if new is parts else functools.partial(new[0], *new[1], **new[2])
        if kind is types.MethodType:
            owner = self(value.__self__)
            is_kept = owner is value.__self__ or issubclass(type(owner), StandIn)
            return value if is_kept else types.MethodType(value.__func__, owner)
        if kind is types.FunctionType:
            return value if is_library(value) else self._function(value)
        if not _is_plain_class(kind):
            return value
        # A Sequential stays one, since code indexes it; its parts get stand-ins of their own.
        is_compose = callable(value) and not hasattr(kind, "__len__") and flatten(value) != [value]
        if is_compose or is_library_transform(value):
            found: StandIn | None = stand_in(value, self)
        else:
            found = processor_stand_in(value)
        if found is not None:
            self.stand_ins.append(found)
            return found
        own = object.__getattribute__(value, "__dict__")
        if not (changed := self._changed(own)):
            return value
        copied = object.__new__(kind)
        object.__getattribute__(copied, "__dict__").update(own | changed)
        self.copied_types.add(kind)
        return copied

    def _function(self, fn: types.FunctionType) -> types.FunctionType:
        codes = list(_codes(fn.__code__))
        names = {name for code in codes for name in code.co_names if name in fn.__globals__}
        in_globals = self._changed({name: fn.__globals__[name] for name in sorted(names)})
        in_cells = self._changed(dict(_contents(fn.__closure__ or ())))
        defaults = fn.__defaults__, fn.__kwdefaults__
        new_defaults = self(defaults)
        if not (in_globals or in_cells or new_defaults is not defaults) or _rebinds(codes):
            return fn
        cells = tuple(
            types.CellType(in_cells[at]) if at in in_cells else cell
            for at, cell in enumerate(fn.__closure__ or ())
        )
        scope = _Globals(fn.__globals__, in_globals) if in_globals else fn.__globals__
        copied = types.FunctionType(fn.__code__, scope, fn.__name__, new_defaults[0], cells)
        copied.__kwdefaults__, copied.__dict__ = new_defaults[1], fn.__dict__
        return copied


class _Globals(dict[str, object]):
    """A module's globals as they are at each look-up, but for the transforms."""

    def __init__(self, live: dict[str, object], replaced: dict[str, object]) -> None:
        super().__init__({name: live[name] for name in live if name.startswith("__")} | replaced)
        self._live = live

    def __missing__(self, name: str) -> object:
        return self._live[name]


def _is_plain_class(kind: type) -> bool:
    """Whether an instance is nothing but its `__dict__`, so that a copy of that is one too."""
    return bool(kind.__dictoffset__) and all(
        base.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE) == _IS_HEAP_TYPE
        and not vars(base).get("__slots__")
        and "__del__" not in vars(base)
        and not base.__module__.startswith(("wdsload.", "logging"))
        for base in kind.__mro__[:-1]
    )


def _contents(cells: Iterable[types.CellType]) -> Iterator[tuple[int, object]]:
    for at, cell in enumerate(cells):
        try:
            yield at, cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _rebinds(codes: list[types.CodeType]) -> bool:
    """Whether it assigns to globals or to its closure, which a copy would do to its own."""
    return any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
        or each.argval in ("globals", "eval", "exec")
        or (each.opname == "STORE_DEREF" and each.argval in codes[0].co_freevars)
        for code in codes
        for each in dis.get_instructions(code)
    )


def needs_originals(fns: Iterable[Transform], kinds: Iterable[type]) -> bool:
    """Whether the code could tell a copy with stand-ins, given the `kinds` that were copied.

    It may seed or rewind a generator, as to give a mask its image's crop. Or it assigns attributes,
    which whatever holds the original, or has compiled it, would not see.
    """
    held = [each for fn in fns for each in held_by(fn)]
    own = [each for each in held if type(each) is types.FunctionType and not is_library(each)]
    bases = {base for kind in kinds for base in kind.__mro__ if base.__module__[:6] != "torch."}
    own += [m for base in bases for m in vars(base).values() if type(m) is types.FunctionType]
    if any(_SEEDING.intersection(code.co_names) for fn in own for code in _codes(fn.__code__)):
        return True
    bound = {each.__name__ for each in held if type(each) is types.MethodType}
    steps = (each for code in _reached(own, bound) for each in dis.get_instructions(code))
    return any(each.opname in ("STORE_ATTR", "DELETE_ATTR") for each in steps)


def _reached(fns: list[types.FunctionType], bound: set[str]) -> list[types.CodeType]:
    """The code that a call may run. A method that nothing names, such as `set_epoch`, is none."""
    methods: dict[str, list[types.CodeType]] = {}
    codes: list[types.CodeType] = []
    for fn in fns:
        is_method = not f".<locals>.{fn.__qualname__}".endswith(f".<locals>.{fn.__name__}")
        (methods.setdefault(fn.__name__, []) if is_method else codes).extend(_codes(fn.__code__))
    methods.pop("__init__", None)
    codes += [code for name in _CALLED | bound for code in methods.pop(name, ())]
    for code in codes:
        codes += [inner for name in code.co_names for inner in methods.pop(name, ())]
    return codes


def tells_subclasses(fns: Iterable[Transform]) -> bool:
    """Whether a v2 transform there looks its fill up by an image's exact type."""
    held = (each for fn in fns for each in held_by(fn) if issubclass(type(each), v2.Transform))
    return any(Image.Image in vars(each).get("_fill", ()) for each in held)
