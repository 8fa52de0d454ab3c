"""Check that the values which one draw serves lie on one canvas."""

import itertools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from wdsload.errors import DataError
from wdsload.errors.no_decoder import INTACT

Size = tuple[int, int]  # width and height
_SHORTEST_SIDE = 16  # of an array that is taken for a picture; a camera's matrix is square too


def size_of(value: object, is_picture: bool = False) -> Size | None:
    """None for a value that does not say that it is a picture, such as a plain tensor."""
    if is_picture and isinstance(value, np.ndarray):
        return value.shape[1], value.shape[0]
    if isinstance(value, Image.Image):
        return value.size
    if isinstance(value, tv_tensors.Image | tv_tensors.Mask | tv_tensors.Video):
        return value.shape[-1], value.shape[-2]
    if isinstance(value, tv_tensors.TVTensor) and hasattr(value, "canvas_size"):
        return int(value.canvas_size[1]), int(value.canvas_size[0])
    return None


def sizes_on_canvas(values: Mapping[str, Any], pictures: Container[str]) -> dict[str, Size | None]:
    """Also of the arrays that have a picture's shape at another scale, or on its side."""
    sizes = {name: size_of(value, name in pictures) for name, value in values.items()}
    if canvas := next(filter(None, sizes.values()), None):
        sizes |= {name: _alike(values[name], canvas) for name, size in sizes.items() if not size}
    return sizes


def _alike(value: Any, canvas: Size) -> Size | None:
    if not isinstance(value, np.ndarray | torch.Tensor) or value.ndim not in (2, 3):
        return None
    sizes = [(int(width), int(height)) for height, width in itertools.pairwise(value.shape)]
    if canvas in sizes:
        return canvas
    short, long = sorted(canvas)
    is_scaled = (size for size in sizes if abs(min(size) - max(size) * short / long) < 1)
    return next((size for size in is_scaled if min(size) >= _SHORTEST_SIDE), None)


def check_upright(sizes: Mapping[str, Size | None], targets: Container[str]) -> None:
    """The user's code may take values of any sizes, but no target is its image on its side."""
    for target in filter(targets.__contains__, sizes):
        for name, size in sizes.items():
            if size and name not in targets and size[::-1] == sizes[target]:
                check_equal({name: size, target: sizes[target]})


def check_equal(sizes: Mapping[str, Size | None]) -> None:
    known = {name: size for name, size in sizes.items() if size is not None}
    if len(distinct := set(known.values())) < 2:
        return
    listed = ", ".join(f"{name!r} is {width}x{height}" for name, (width, height) in known.items())
    advice = (
        "Give them one size first, leave out of the call a value that is no picture, or use a "
        "function of your own if they are meant to differ"
    )
    (width, height), (large_w, large_h) = min(distinct), max(distinct)
    if (scale := large_w // max(width, 1)) > 1 and large_h // scale == height:
        advice = (
            f"One is {scale} times the other, so no one box in pixels fits both. If that is meant, "
            f"as in super-resolution, {INTACT}: give transform a function of your own, which "
            f"crops the small one at (x, y) and the large one at ({scale} * x, {scale} * y). "
            "Otherwise give them one size first"
        )
    if len({frozenset(size) for size in distinct}) == 1:
        advice = (
            "One is the other on its side: each file is turned upright by its own EXIF tag, and "
            "masks rarely have one. If the targets were drawn on the pixels as stored, decode the "
            "image with decoders.image(upright=False)"
        )
    raise DataError(f"the values of one transform differ in size: {listed}. {advice}")
