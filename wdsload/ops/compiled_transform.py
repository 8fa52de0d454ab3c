"""`wdsload.compile`: a transform that uses the kernel wherever it is called.

Its random parts are the transform's own, run on a deferred image. So it draws the same numbers for
an image as for a mask or a tensor, which the kernel could not take.
"""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torchvision import transforms as v1

from wdsload.common import arguments
from wdsload.ops.chains.chain import Transform
from wdsload.ops.deferred import Family, deferred, is_rgb, make_images
from wdsload.ops.functionals import noting_functionals
from wdsload.ops.fused import Fused, Settings, fused
from wdsload.ops.processors import CompiledProcessor, is_processor
from wdsload.ops.recognise import Wrapper, flatten, is_library_transform, parts_within


def compile(transform: Callable[..., Any]) -> Callable[..., Any]:
    """A picklable callable that does what a transform or Hugging Face image processor does.

    It uses the C kernel as far as it can, within wdsload or outside. Called by your code, it draws
    from torch's global generator; given straight to `transform`, from the entry's seed.
    """
    arguments.function("The argument of compile", transform)
    if isinstance(transform, CompiledTransform | CompiledProcessor):
        return transform
    return (CompiledProcessor if is_processor(transform) else CompiledTransform)(transform)


class _Part(NamedTuple):
    fn: Transform
    defers: bool  # whether it is known to treat a copy of its image like the image


class CompiledTransform(Wrapper):
    def __init__(self, transform: Transform) -> None:
        self.transforms = (transform,)
        self._plans: dict[bool, tuple[Settings, list[_Part]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledTransform, self.transforms

    def __repr__(self) -> str:
        return f"wdsload.compile({self.transforms[0]!r})"

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if options or not inputs:
            return self.transforms[0](*inputs, **options)
        is_joint = len(inputs) > 1 or isinstance(inputs[0], dict | list | tuple)
        family: Family = []
        with noting_functionals:
            for fn, defers in self._parts(is_joint):
                if defers:
                    inputs = _deferred_all(inputs, family, is_joint)
                result: Any = fn(*inputs)
                inputs = result if len(inputs) > 1 else (result,)
            make_images(family)
        return result

    def _parts(self, is_joint: bool) -> list[_Part]:
        settings, parts = self._plans.get(is_joint, (None, []))
        if settings is None or settings.have_changed():
            (transform,) = self.transforms
            fns = fused(flatten(transform, is_joint=is_joint), is_joint) or [transform]
            parts = [_Part(_by_torch(fn), _is_known(fn)) for fn in fns]
            read = [each for fn in fns if isinstance(fn, Fused) for each in fn.transforms]
            read += [each for each in parts_within(transform) if flatten(each) != [each]]
            self._plans[is_joint] = Settings(read), parts
        return parts


def _deferred_all(inputs: tuple[Any, ...], family: Family, is_joint: bool) -> tuple[Any, ...]:
    def defer(value: Any) -> Any:
        return deferred(value, family) if is_rgb(value) else value

    return tree_map(defer, inputs) if is_joint else (defer(inputs[0]),)


def _is_known(fn: Transform) -> bool:
    return all(map(is_library_transform, parts_within(fn)))


def _by_torch(fn: Transform) -> Transform:
    """timm, open_clip and two of v1's containers draw from Python's and numpy's generators."""
    for kind in map(type, parts_within(fn)):
        is_foreign = kind.__module__.startswith(("timm.", "open_clip."))
        if is_foreign or kind in (v1.RandomChoice, v1.RandomOrder):
            return functools.partial(_seeded_by_torch, fn)
    return fn


def _seeded_by_torch(fn: Transform, *inputs: Any) -> Any:
    saved, seed = (random.getstate(), np.random.get_state()), int(torch.randint(2**32, ()))
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    try:
        return fn(*inputs)
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
