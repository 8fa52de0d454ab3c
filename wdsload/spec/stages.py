"""What a pipeline was asked to do, before it is compiled into a program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from wdsload.ops.tokens import Tokenize


class Slot(NamedTuple):
    """A value of the sample: the first of `fields` that is present."""

    name: str
    fields: tuple[str, ...]
    decoder: Callable[[bytes], Any] | None = None  # None: by the field's type
    required: bool = True


@dataclass(frozen=True)
class Decode:
    slots: tuple[Slot, ...] = ()  # none: every field, under its own name
    handlers: tuple[Callable[[str, bytes], Any], ...] = ()
    allow_pickle: bool = False


@dataclass(frozen=True)
class Apply:
    """A callable on the value `name`, or on the whole sample or batch if that is None."""

    name: str | None
    fn: Callable[[Any], Any]
    threads: bool = False


if TYPE_CHECKING:
    Stage = Decode | Apply | Tokenize


def describe(fn: Any) -> str:
    """A short name for a callable."""
    fn = getattr(fn, "func", fn)
    if isinstance(parts := getattr(fn, "transforms", None), list | tuple):
        return f"{type(fn).__name__}([{', '.join(map(describe, parts))}])"
    return getattr(fn, "__name__", type(fn).__name__)
