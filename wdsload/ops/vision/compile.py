"""`wdsload.compile`: a transform that uses the kernel wherever it is called.

It draws the transform's own numbers, and notes their work on a deferred image. So it draws the same
for an image as for a mask or a tensor, which the kernel could not take.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torchvision import transforms as v1

from wdsload.common import arguments
from wdsload.ops.user_code.snapshots import AttributeSnapshot
from wdsload.ops.vision.chains.chain import Transform
from wdsload.ops.vision.chains.recognise import Wrapper, flatten, is_library_transform, parts_within
from wdsload.ops.vision.deferred.functionals import noting_functionals
from wdsload.ops.vision.deferred.image import Family, deferred, make_images
from wdsload.ops.vision.deferred.shortcuts import Shortened, shortcut_of
from wdsload.ops.vision.fused import Fused, fused
from wdsload.ops.vision.processors import CompiledProcessor, is_processor


def compile(transform: Callable[..., Any]) -> Callable[..., Any]:
    """A picklable callable that does what a transform or Hugging Face image processor does.

    It uses the C kernel as far as it can, within wdsload or outside. Called by your code, it draws
    from torch's global generator; given straight to `transform`, from the entry's seed.
    """
    arguments.function("The argument of compile", transform)
    if isinstance(transform, CompiledTransform | CompiledProcessor):
        return transform
    return (CompiledProcessor if is_processor(transform) else CompiledTransform)(transform)


class _Parts:
    """A transform's parts as they are called, for one value or for several."""

    def __init__(self, transform: Transform, is_joint: bool) -> None:
        self._is_joint = is_joint
        parts = fused(flatten(transform, is_joint=is_joint), is_joint)
        # Only a part that is known may get a copy in place of the caller's image.
        self._parts: list[tuple[Transform, bool]] = []
        for is_short, run in itertools.groupby(parts, lambda fn: bool(shortcut_of(fn))):
            if is_short and not is_joint:
                self._parts.append((Shortened([*run]), True))
            else:
                self._parts += [(fn, is_library_transform(fn)) for fn in run]
        self.draws_elsewhere = any(_draws_elsewhere(p) for fn in parts for p in parts_within(fn))
        read = [each for fn in parts if isinstance(fn, Fused) for each in fn.transforms]
        read += [each for each in parts_within(transform) if flatten(each) != [each]]
        self.settings = AttributeSnapshot(read)

    def run(self, inputs: Any) -> Any:
        family: Family = []
        defer = partial(deferred, family=family)
        is_several = len(inputs) > 1
        with noting_functionals:
            for fn, is_known in self._parts:
                if is_known:
                    inputs = tree_map(defer, inputs) if self._is_joint else (defer(inputs[0]),)
                inputs = fn(*inputs) if is_several else (fn(*inputs),)
        make_images(family)
        return inputs if is_several else inputs[0]


class CompiledTransform(Wrapper):
    def __init__(self, transform: Transform) -> None:
        self.transforms = (transform,)
        self._parts: dict[bool, _Parts] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledTransform, self.transforms

    def __repr__(self) -> str:
        return f"wdsload.compile({self.transforms[0]!r})"

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if options or not inputs:
            return self.transforms[0](*inputs, **options)
        is_joint = len(inputs) > 1 or isinstance(inputs[0], dict | list | tuple)
        parts = self._parts.get(is_joint)
        if parts is None or parts.settings.have_changed():
            parts = self._parts[is_joint] = _Parts(self.transforms[0], is_joint)
        with _seeded_by_torch() if parts.draws_elsewhere else nullcontext():
            return parts.run(inputs)


def _draws_elsewhere(fn: Transform) -> bool:
    """timm, open_clip and two of v1's containers draw from Python's and numpy's generators."""
    is_foreign = type(fn).__module__.startswith(("timm.", "open_clip."))
    return is_foreign or type(fn) in (v1.RandomChoice, v1.RandomOrder)


@contextmanager
def _seeded_by_torch() -> Iterator[None]:
    saved = random.getstate(), np.random.get_state()
    random.seed(int(torch.randint(2**62, ())))
    np.random.seed(random.getrandbits(32))
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
