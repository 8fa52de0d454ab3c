"""Compiled transforms that Python code calls, one sample at a time, as it would the originals.

The first call in a chunk draws for all its samples, so the later ones only look their row up.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision.transforms import v2

from wdsload.ops import targets
from wdsload.ops.chains.chain import Chain, Refusal, Transform
from wdsload.ops.chains.drawing import Drawing
from wdsload.ops.deferred import DeferredImage, Look, Source
from wdsload.ops.outputs import as_result, numpy_type, style_of
from wdsload.ops.recognise import extended, flatten, jointly_extended
from wdsload.plan.hashing import derive, scramble
from wdsload.spec.stages import Apply

_MOST_SHARED_SIZES = 4


@dataclass
class Turn:
    """The sample that a thread's Python code is at, within its chunk."""

    seeds: np.ndarray
    sizes: np.ndarray  # [2, n]: of each sample's image as the code gets it
    is_eager: bool  # whether the code tells a subclass from an Image, and so must get none
    stage: Apply
    row: int = 0
    torch_seed: int = 0
    calls: int = 0
    is_python: bool = False  # whether the rest of this sample runs the originals
    sources: list[Source] = field(default_factory=list)
    _drawn: dict[object, dict[object, tuple[Drawing, list[Look]]]] = field(default_factory=dict)

    def begin(self, row: int, sources: list[Source]) -> None:
        self.row, self.sources, self.calls, self.is_python = row, sources, 0, False
        self.torch_seed = torch.default_generator.initial_seed()

    def draw(
        self, chain: Chain, size: tuple[int, int], uses_view: bool
    ) -> tuple[Drawing, int, Look]:
        """For the current call: a drawing, the sample's row in it, and that row's look.

        The first few other sizes are taken for ones that many samples have. After those, the code
        is one that gives each image a size of its own.
        """
        is_own = size == tuple(self.sizes[:, self.row].tolist())
        drawn, key = self._drawn.setdefault((id(chain), self.calls, uses_view), {}), is_own or size
        if key not in drawn:
            seeds = scramble(self.seeds, derive("stand-in", self.calls))
            sizes = self.sizes if is_own else np.repeat(np.array(size)[:, None], len(seeds), 1)
            if not is_own and len(drawn) >= _MOST_SHARED_SIZES:
                drawing = chain.draw(sizes[:, :1], seeds[[self.row]], uses_view=uses_view)
                return drawing, 0, Look.of_rows(drawing)[0]
            drawing = chain.draw(sizes, seeds, uses_view=uses_view)
            drawn[key] = drawing, Look.of_rows(drawing)
        drawing, looks = drawn[key]
        return drawing, self.row, looks[self.row]


class _Current(threading.local):
    turn: Turn | None = None


current = _Current()


def compiling_turn() -> Turn | None:
    """Code that seeds torch itself expects the originals' numbers, as to pair image and mask."""
    turn = current.turn
    is_off = turn is None or turn.is_python
    return None if is_off or torch.default_generator.initial_seed() != turn.torch_seed else turn  # type: ignore[union-attr]


def _in_order(parts: Sequence[Transform], inputs: tuple[Any, ...]) -> Any:
    for part in parts:
        result: Any = part(*inputs)
        inputs = result if len(inputs) > 1 else (result,)
    return result


def is_rgb(value: object) -> bool:
    return isinstance(value, Image.Image) and value.mode == "RGB" and min(value.size) > 0


@dataclass(frozen=True)
class Segment:
    """Neighbouring transforms as one chain. What is not an RGB PIL image gets the originals."""

    chain: Chain
    is_joint: bool

    def __call__(self, *inputs: Any) -> Any:
        result = None
        if turn := compiling_turn():
            turn.calls += 1
            if self.is_joint:
                result = self._on_several(turn, inputs)
            elif is_rgb(inputs[0]):
                result = self.on_image(turn, inputs[0])
        return _in_order(self.chain.taken, inputs) if result is None else result

    def on_image(self, turn: Turn, given: Image.Image) -> object:
        """None where the originals must run, to raise their own error."""
        chain, image = self.chain, DeferredImage.of(given)
        is_whole = image._look.is_whole
        drawing, row, look = turn.draw(chain, image.size, is_whole)
        if row in drawing.too_small or row in drawing.too_large:
            return None
        image = image._showing(look if is_whole else image._look.then(look.edits, look.size))
        if chain.is_tensor or chain.channels == 1 or chain.is_erased or turn.is_eager:
            out = np.empty(chain.channels * image.width * image.height, numpy_type(chain.finish))
            image._render(out, **style_of(chain.finish))
            return as_result(out, image.size, chain.finish)
        turn.sources.append(image._source)
        return image

    def _on_several(self, turn: Turn, inputs: tuple[Any, ...]) -> object:
        leaves, shape = tree_flatten(inputs if len(inputs) > 1 else inputs[0])
        images = [leaf for leaf in leaves if is_rgb(leaf)]
        others = [leaf for leaf in leaves if not is_rgb(leaf)]
        if not images or not targets.can_follow(others, images):
            return None
        moves, row, _ = turn.draw(self.chain, images[0].size, uses_view=False)
        if row in moves.too_small or row in moves.too_large:
            return None
        results = [
            self.on_image(turn, leaf)
            if is_rgb(leaf)
            else targets.follow(leaf, moves.moves, row, self.chain.taken)
            for leaf in leaves
        ]
        return tree_unflatten(results, shape)


def segments(transforms: Sequence[Transform], is_joint: bool) -> list[Transform]:
    """The transforms, with each run that a chain can take as a `Segment`."""
    parts: list[Transform] = []
    for at, fn in enumerate(transforms):
        last = parts[-1].chain if parts and isinstance(parts[-1], Segment) else None
        if last and (longer := _tried(last, fn, is_joint)):
            parts[-1] = Segment(longer, is_joint)
        elif last and last.is_tensor:
            return [*parts, *transforms[at:]]
        else:
            first = _tried(Chain(), fn, is_joint)
            parts.append(Segment(first, is_joint) if first else fn)
    return parts


def _tried(chain: Chain, fn: Transform, is_joint: bool) -> Chain | None:
    try:
        if not is_joint:
            return extended(chain, fn)
        (longer,) = jointly_extended([chain], fn, (len(chain.taken),), has_others=True)
    except Refusal:
        return None
    is_late = len(longer.links) > len(chain.links) and any(map(targets.converts, chain.taken))
    return None if is_late else longer


class StandIn:
    """Takes a transform's place in the user's code.

    Code that looks at its attributes may also change them, so it gets the originals from then on.
    """

    __slots__ = "_for_one", "_for_several", "_original"
    _original: Transform
    _for_one: list[Transform]
    _for_several: list[Transform] | None

    def __init__(
        self, original: Transform, for_one: list[Transform], for_several: list[Transform] | None
    ) -> None:
        for name, value in zip(StandIn.__slots__, (for_one, for_several, original), strict=True):
            object.__setattr__(self, name, value)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        is_one = len(inputs) == 1 and not isinstance(inputs[0], dict | list | tuple)
        parts = self._for_one if is_one else self._for_several
        if options or not inputs or not parts or not compiling_turn():
            return self._original(*inputs, **options)
        return _in_order(parts, inputs)

    def _seen(self) -> Any:
        if current.turn is not None:
            current.turn.is_python = True
        return self._original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._seen(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._seen(), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _in_order, ([_itself], (self._seen(),))

    def __repr__(self) -> str:
        return repr(self._original)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)


def stand_in(original: Transform, within: Callable[[Transform], Transform]) -> StandIn:
    """`within` compiles what the other transforms of a Compose hold."""

    def parts(is_joint: bool) -> list[Transform]:
        found = segments(flatten(original, is_joint=is_joint), is_joint)
        return [p if isinstance(p, Segment) or p is original else within(p) for p in found]

    return StandIn(
        original, parts(False), parts(True) if isinstance(original, v2.Transform) else None
    )


def _itself(value: object) -> object:
    return value


def segments_of(held: StandIn, is_joint: bool) -> list[Segment]:
    parts = (is_joint and held._for_several) or held._for_one
    return [part for part in parts if isinstance(part, Segment)]
