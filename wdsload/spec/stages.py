"""The stages of a pipeline, before they are compiled into operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Slot(NamedTuple):
    """A value of the sample: the first of `fields` that is present."""

    name: str
    fields: tuple[str, ...]
    decoder: Callable[[bytes], Any] | None = None  # None: by the field's type
    required: bool = True

    def __str__(self) -> str:
        return f"{self.name!r} from {';'.join(self.fields)}"


@dataclass(frozen=True)
class Decode:
    slots: tuple[Slot, ...] = ()  # none: every field, under its own name
    handlers: tuple[Callable[[str, bytes], Any], ...] = ()
    allow_pickle: bool = False


@dataclass(frozen=True)
class Apply:
    """A callable on the values `names`, or on the whole sample or batch if that is None."""

    names: tuple[str, ...] | None
    fn: Callable[..., Any]
    threads: bool = False


@dataclass(frozen=True)
class Tokenize:
    name: str
    tokenizer: "Tokenizer"  # a private copy that truncates and never pads
    splits_special: bool  # its `encode_special_tokens`, which a pickle loses
    pad_id: int
    into: str
    mask: str | None
    width: int | None  # pad to this, not to the batch's longest

    @property
    def lengths_name(self) -> str:
        return "lengths" if self.into == "tokens" else f"{self.into}_lengths"

    @property
    def pad_ids(self) -> dict[str, int]:
        return {self.into: self.pad_id} | ({self.mask: 0} if self.mask else {})


Stage = Decode | Apply | Tokenize


def slots_of(stages: Sequence[Stage], fields: tuple[str, ...]) -> tuple[Slot, ...]:
    """What these stages need of samples with these fields. Feeds read this, and no more."""
    if not stages or not isinstance(stages[0], Decode):
        return tuple(Slot(field, (field,), bytes, required=False) for field in fields)
    return stages[0].slots or tuple(Slot(field, (field,), required=False) for field in fields)


def describe(fn: Any) -> str:
    """A short name for a callable."""
    fn = getattr(fn, "func", fn)
    if isinstance(parts := getattr(fn, "transforms", None), list | tuple):
        return f"{type(fn).__name__}([{', '.join(map(describe, parts))}])"
    return getattr(fn, "__name__", type(fn).__name__)
