"""The stages of a pipeline, before they are compiled into operations."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Slot(NamedTuple):
    """A value of the sample: the first of `fields` that is present."""

    name: str
    fields: tuple[str, ...]
    decoder: Callable[[bytes], Any] | None = None  # None: by the field's type
    # If absent: a bad sample; no such value; None; or no item in the list of this name's slots.
    if_absent: Literal["bad", "omitted", "none", "unlisted"] = "bad"
    # What one of `wdsload.decoders` says of an image field.
    role: Literal["upright", "unturned", "mask", "raw"] | None = None
    # Of its random start. Other fields with this view, as a noisy and a clean sound, start with it.
    view: int = 0

    def __str__(self) -> str:
        return f"{self.name!r} from {';'.join(self.fields)}"

    @property
    def names(self) -> tuple[str, ...]:
        """Its own, and those of the values that its decoder adds, such as a clip's times."""
        return self.name, *getattr(self.decoder, "further_names", ())

    @property
    def required(self) -> bool:
        return self.if_absent == "bad"

    @property
    def is_target(self) -> bool:
        """Whether its pixels are numbers, such as classes or depths, and no colours."""
        return self.role in ("mask", "raw")

    def takes(self, field: str) -> bool:
        return any(field in each.fields for each in self.among([field]))

    def among(self, stored: Sequence[str]) -> list["Slot"]:
        """With "txt?" and "*.png" spelt out. A stored field of exactly such a name wins."""
        patterns = [field for field in self.fields if field not in stored]
        names = tuple(f.removesuffix("?") if f in patterns else f for f in self.fields)
        if any("*" in field for field in patterns):
            either = "|".join(".*".join(map(re.escape, name.split("*"))) for name in names)
            found: list[tuple[str, ...]] = [
                (field,) for field in stored if re.fullmatch(either, field)
            ]
            return [self._replace(fields=one, if_absent="unlisted") for one in found or [()]]
        return [self if names == self.fields else self._replace(fields=names, if_absent="none")]


@dataclass(frozen=True)
class Decode:
    slots: tuple[Slot, ...] = ()  # none: every field, under its own name
    handlers: tuple[Callable[[str, bytes], Any], ...] = ()
    allow_pickle: bool = False
    packed_masks: tuple[str, ...] = ()  # the fields that a packer fitted to their upright photos

    @property
    def has_pattern(self) -> bool:
        return any(slot.among(()) != [slot] for slot in self.slots)


@dataclass(frozen=True)
class Apply:
    """A callable on the values `names`, or on the whole sample or batch if that is None."""

    names: tuple[str, ...] | None
    fn: Callable[..., Any]
    threads: bool = False
    record: str | None = None  # the name under which to report what the result shows


def recorded_names(record: str) -> tuple[str, str, str, str]:
    return record, f"{record}_source", f"{record}_flipped", f"{record}_upside_down"


class Padding(NamedTuple):
    """How sequences are filled up to one width."""

    value: int
    is_left: bool = False
    least: int = 0
    multiple: int = 1

    def width(self, longest: int) -> int:
        return -(-max(longest, self.least) // self.multiple) * self.multiple


@dataclass(frozen=True)
class Tokenize:
    name: str
    tokenizer: "Tokenizer"  # a private copy that truncates and never pads
    splits_special: bool  # its `encode_special_tokens`, which a pickle loses
    padding: Padding
    into: str
    mask: str | None
    width: int | None  # pad each sample to this, not only the batch

    @property
    def lengths_name(self) -> str:
        return "lengths" if self.into == "tokens" else f"{self.into}_lengths"

    @property
    def paddings(self) -> dict[str, Padding]:
        masks = {self.mask: self.padding._replace(value=0)} if self.mask else {}
        return {self.into: self.padding} | masks


@dataclass(frozen=True)
class Attach:
    """Values that the feed looks up in columns, and carries along with the samples."""

    names: tuple[str, ...]
    columns: tuple[str, ...]
    joins: int  # how many of the branch's came before it
    defined: int = 0  # and how many of its defined columns


Stage = Decode | Apply | Tokenize | Attach


def slots_of(stages: Sequence[Stage], fields: tuple[str, ...]) -> tuple[Slot, ...]:
    """What these stages need of samples with these fields. Feeds read this, and no more."""
    if not stages or not isinstance(stages[0], Decode):
        return tuple(Slot(field, (field,), bytes, "omitted") for field in fields)
    if not stages[0].slots:
        return tuple(Slot(field, (field,), None, "omitted") for field in fields)
    return tuple(each for slot in stages[0].slots for each in slot.among(fields))


def sameness(value: object) -> Hashable:
    """Equal for stages that say the same, with the very same functions and other objects."""
    if isinstance(value, Stage):
        return type(value).__name__, sameness(tuple(vars(value).values()))
    if isinstance(value, tuple):
        return tuple(map(sameness, value))
    return value if isinstance(value, str | int | None) else (None, id(value))


def is_own_code(fn: object) -> bool:
    """Whether it may do anything, unlike a transform of torchvision's, compiled or not."""
    return type(fn).__module__.partition(".")[0] not in ("torch", "torchvision", "wdsload")


def describe(fn: Any) -> str:
    """A short name for a callable."""
    fn = getattr(fn, "func", fn)
    if isinstance(parts := getattr(fn, "transforms", None), list | tuple):
        return f"{type(fn).__name__}([{', '.join(map(describe, parts))}])"
    return getattr(fn, "__name__", type(fn).__name__)
