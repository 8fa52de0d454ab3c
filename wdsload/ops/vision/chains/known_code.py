"""Tell whether a library's transform still does what its rule was written for, in any version.

Random draws cannot be told from a few trials, so code is judged by its source: known_code.txt lists
the fingerprints that were compared with the rules. Only v2's `resize`, which draws nothing and is
tuned in every other release, may prove itself by its results instead.
"""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from wdsload.ops.vision.chains.chain import Refusal
from wdsload.ops.vision.chains.fingerprints import Reach, Reached, package_of
from wdsload.ops.vision.chains.rules import mask_filter

LIST = Path(__file__).with_name("known_code.txt")
# `size` and `max_size`, and the width and height that they make of 90 by 61 pixels.
_TRIED_SIZES = {((7, 11), None): (11, 7), ((70,), None): (103, 70), ((40,), 50): (50, 33)}


class ChangedCode(Refusal):
    """The transform has a rule, but its library's code is not what the rule follows."""

    def __init__(self, transform: str, cause: str) -> None:
        super().__init__(cause)
        self.transform = transform

    def tell(self) -> None:
        _warn_once(self.transform, str(self))


@functools.cache
def _warn_once(transform: str, cause: str) -> None:
    logging.getLogger("wdsload").warning(
        "%s and the transforms after it run as Python, as %s. The results are right, but come "
        "more slowly, and any random ones from other draws. If you did not patch that code, "
        "upgrade wdsload or go back to the library's earlier release.",
        transform,
        cause,
    )


def check_source(name: str, root: Any) -> None:
    """`root` is a transform's class, its function, or a tuple of functions."""
    reach, changed = _judged(name, root)
    if not reach.is_current():
        _judged.cache_clear()
        reach, changed = _judged(name, root)
    if changed:
        raise ChangedCode(name, f"{changed} differs from the code that wdsload knows")


@functools.lru_cache(256)
def _judged(name: str, root: Any) -> tuple[Reach, str | None]:
    reach = Reach(name, root)
    return reach, next((each.name for each in unknown_pieces(reach) if not _is_proven(each)), None)


def unknown_pieces(reach: Reach) -> list[Reached]:
    return [piece for piece in reach.pieces if line_of(piece) not in _known()]


def line_of(piece: Reached) -> str:
    return f"{piece.name} {piece.fingerprint}"


@functools.cache
def _known() -> frozenset[str]:
    return frozenset(LIST.read_text("utf-8").splitlines())


def _is_proven(piece: Reached) -> bool:
    """A patch is not, since it may draw numbers or count its calls."""
    if callable(piece.value) and package_of(piece.value) not in ("torchvision", "torch"):
        return False
    resizing = frozenset(map(line_of, Reach("resize", functional.resize).pieces))
    return line_of(piece) in resizing and _resizes_as_ever(resizing)


@functools.cache
def _resizes_as_ever(code: frozenset[str]) -> bool:
    """`code` is the key of the cache."""
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (61, 90, 3), np.uint8))
    planes = functional.pil_to_tensor(image)
    try:
        for (size, most), made in _TRIED_SIZES.items():
            for value, mode, expected in _resizings(image, planes, made):
                found = functional.resize(value, size, InterpolationMode(mode), most)
                ours, theirs = (np.asarray(each).astype(float) for each in (expected, found))
                if ours.shape != theirs.shape or abs(ours - theirs).max() > 2:
                    return False
    except Exception:  # the user's own call will raise it
        return False
    return True


def _resizings(
    image: Image.Image, planes: torch.Tensor, size: tuple[int, int]
) -> Iterator[tuple[object, str, object]]:
    """Inputs and interpolations, with the results that the kernel gives."""

    def picked(mode: str) -> torch.Tensor:
        return torch.nn.functional.interpolate(planes[None], size[::-1], mode=mode)[0]

    for mode in "nearest", "bilinear", "bicubic", "lanczos", "box":
        yield image, mode, image.resize(size, Image.Resampling[mode.upper()])
    for mode in "bilinear", "bicubic":
        smooth = functional.pil_to_tensor(image.resize(size, Image.Resampling[mode.upper()]))
        for tensor in planes, planes.float(), tv_tensors.Image(planes):
            yield tensor, mode, smooth
    for mode in "nearest", "nearest-exact":
        yield planes, mode, picked(mode)
    for mode in "nearest", "nearest-exact", "bilinear":
        yield tv_tensors.Mask(planes), mode, picked(mask_filter([mode]))
