"""A chain: what some transforms do to an image or a mask, as steps that the kernel can run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from wdsload.native import Edit
from wdsload.ops.vision.chains.drawing import Dice, Drawing, Finish, Step, Stream
from wdsload.ops.vision.chains.framing import Frame
from wdsload.ops.vision.chains.layouts import Layout
from wdsload.ops.vision.chains.steps import FixedEdit

Transform = Callable[..., object]


class Refusal(Exception):
    """Why a transform cannot be added to a chain."""


class Link(NamedTuple):
    step: Step
    stream: Stream  # names its random numbers
    is_in_view: bool


@dataclass(frozen=True)
class Chain:
    """Steps on 8-bit levels, then one affine map of the levels. It never changes.

    The random numbers of a step depend on the sample's seed and the step's stream alone. So a
    later step leaves an earlier one's draws as they are, and an image and its mask draw alike.
    """

    name: str = ""
    subject: Literal["image", "mask", "array", "clip"] = "image"  # an array is only converted
    taken: tuple[Transform, ...] = ()
    links: tuple[Link, ...] = ()
    finish: Finish = field(default_factory=Finish)
    shared_stream: Stream | None = None  # of the next step, if other values take it too
    geometry: tuple[Stream, ...] = ()  # the streams of the steps that move pixels
    may_turn_over: bool = False
    is_nested: bool = False  # whether the next step is within another
    is_normalised: bool = False
    is_erased: bool = False
    has_noise: bool = False
    is_warped: bool = False
    owes_grey: bool = False  # the kernel makes one channel last, so earlier edits must ask
    level_links: int = 0  # how many links come before the first transform that erases
    multiples: tuple[int, int] = (1, 1)  # of which each width and height is one
    layout: Layout | None = None  # of the batch, if that is more than the stacked results

    @property
    def is_tensor(self) -> bool:
        return self.finish.is_tensor

    @property
    def channels(self) -> int:
        return self.finish.channels

    @property
    def is_float(self) -> bool:
        return "float" in self.finish.dtype

    @property
    def scale(self) -> np.ndarray | None:
        return np.array(self.finish.scale) if self.is_float else None

    @property
    def bias(self) -> np.ndarray | None:
        return np.array(self.finish.bias) if self.is_float else None

    @property
    def is_view(self) -> bool:
        """Whether it needs no edits."""
        return all(link.is_in_view for link in self.links)

    @property
    def filter(self) -> str:
        """That of the view's resize."""
        names = [name for frame in self._view_frames() for name in frame.filters]
        return " or ".join(names) or "bilinear"

    def finished(self, **changes: object) -> "Chain":
        return replace(self, finish=replace(self.finish, **changes))  # type: ignore[arg-type]

    @property
    def next_stream(self) -> Stream:
        return self.shared_stream or (self.name, len(self.links))

    def moved_by(self, step: Step) -> "Chain":
        multiples = self.multiples if isinstance(step, Frame) and step.is_flip else (1, 1)
        moves = *self.geometry, self.next_stream
        return replace(self.then(step), geometry=moves, multiples=multiples)

    def then(self, step: Step) -> "Chain":
        if self.is_erased:
            raise Refusal("the kernel erases last")
        may_join = self.is_view and not self.is_nested
        if may_join and isinstance(step, Frame) and step.fits_view(self._view_frames()):
            return self.linked(step, is_in_view=True)
        if self.subject == "mask":
            raise Refusal("the kernel resizes a mask once, and then crops or pads it once")
        if self.owes_grey:
            return replace(self, owes_grey=False).linked(FixedEdit(Edit.GREY)).linked(step)
        return self.linked(step)

    def linked(self, step: Step, is_in_view: bool = False) -> "Chain":
        return replace(self, links=(*self.links, Link(step, self.next_stream, is_in_view)))

    def draw(self, sizes: np.ndarray, seeds: np.ndarray) -> Drawing:
        drawing, rows = Drawing(sizes, self.finish), np.arange(len(seeds))
        for step, stream, is_in_view in self.links:
            if is_in_view and isinstance(step, Frame):
                step.apply_to_view(drawing, Dice(seeds, rows, stream))
            else:
                step.apply(drawing, Dice(seeds, rows, stream))
        return drawing

    def halves(self) -> tuple["Chain", "Chain"]:
        """One that makes uint8 tensors, and one that takes those and erases and finishes them."""
        at = self.level_links if self.is_erased else len(self.links)
        plain = Finish(self.channels, is_tensor=True)
        first = replace(self, links=self.links[:at], finish=plain, is_erased=False, layout=None)
        return first, replace(self, links=self.links[at:])

    def finishes_like(self, other: "Chain | None") -> bool:
        def traits(chain: "Chain") -> tuple[object, ...]:
            finish = replace(chain.finish, is_image=False)
            return chain.subject, finish, chain.filter, chain.is_view, chain.is_erased

        return other is not None and traits(self) == traits(other)

    def _view_frames(self) -> list[Frame]:
        return [step for step, _, within in self.links if within and isinstance(step, Frame)]
