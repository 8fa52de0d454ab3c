"""What to make of each image of a batch, and where to put it."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from wdsload.errors import UsageError
from wdsload.native.edits import EDIT_LENGTH
from wdsload.native.patches import WHOLE, Patches
from wdsload.native.view import FILTERS, View

PerChannel = float | Sequence[float] | np.ndarray | None


class Style(TypedDict, total=False):
    """How views become values. Each key's default is in its comment."""

    filter: str | np.ndarray  # "bilinear"; or each image's place in FILTERS
    edits: np.ndarray | None  # None; or `Edits.table`
    channels: int  # 3; or 1 for grey
    planar: bool  # True for CHW, False for HWC
    scale: PerChannel  # 1; floats are `level * scale + bias`
    bias: PerChannel  # 0
    fill: int  # 0; the level of a view's window outside the image
    fast_scale: bool  # False; True lets a JPEG that shrinks a lot be decoded at a reduced size
    patches: Patches  # WHOLE


class Options(NamedTuple):
    """In the order in which binding.c parses them."""

    channels: int
    planar: bool
    fill: int
    fast_scale: bool
    is_mask: bool
    scale: Sequence[float]
    bias: Sequence[float]
    patches: Patches


class Rendition(NamedTuple):
    """One result for each image. Made by `rendition`, its arrays are as the kernel reads them."""

    views: np.ndarray
    filters: np.ndarray
    edits: np.ndarray
    out: np.ndarray
    out_offsets: np.ndarray
    options: Options

    def of_row(self, row: int) -> "Rendition":
        one = slice(row, row + 1)
        views, filters, edits, out, starts, options = self
        return Rendition(views[one], filters[one], edits[one], out, starts[one], options)


def rendition(
    views: ArrayLike, out: np.ndarray, out_offsets: ArrayLike, **style: Unpack[Style]
) -> Rendition:
    """`View` i and its edits go to `out.flat[out_offsets[i]:]`.

    `out` is contiguous: uint8 for levels, or float32, float16 or, for the bits of bfloat16, uint16.
    """
    if not Style.__optional_keys__.issuperset(style):
        raise TypeError(f"Rendering has no option {min(style.keys() - Style.__optional_keys__)}.")
    views = np.ascontiguousarray(views, np.int32).reshape(-1, len(View._fields))
    filter, edits = style.get("filter", "bilinear"), style.get("edits")
    if isinstance(filter, str) and filter not in FILTERS:
        raise UsageError(f"The filter must be one of {', '.join(FILTERS)}, not {filter!r}.")
    filters = np.empty(len(views), np.int32)
    filters[...] = FILTERS.index(filter) if isinstance(filter, str) else filter
    edits = np.empty((len(views), 0, EDIT_LENGTH)) if edits is None else edits
    if edits.ndim != 3 or edits.shape[::2] != (len(views), EDIT_LENGTH):
        raise UsageError(f"Expected edits for {len(views)} images, not a shape of {edits.shape}.")
    channels, fill = style.get("channels", 3), style.get("fill", 0)
    if channels not in (1, 3) or not 0 <= fill <= 255:
        raise UsageError(f"Expected 1 or 3 channels and a fill of 0-255, not {channels}, {fill}.")
    planar, fast_scale = style.get("planar", True), style.get("fast_scale", False)
    factors = _three(style.get("scale"), 1.0), _three(style.get("bias"), 0.0)
    patches = style.get("patches", WHOLE)
    options = Options(channels, planar, fill, fast_scale, False, *factors, patches)
    edits, starts = np.ascontiguousarray(edits, float), np.ascontiguousarray(out_offsets, np.int64)
    return Rendition(views, filters, edits, out, starts, options)


def _three(values: PerChannel, default: float) -> Sequence[float]:
    if values is None:
        return (default,) * 3
    if type(values) is tuple and len(values) == 3:
        return values
    if isinstance(values, int | float):
        return (values,) * 3
    numbers = np.asarray(values).ravel().tolist()
    if len(numbers) not in (1, 3):
        raise UsageError(f"scale and bias take one number or three, not {len(numbers)}.")
    return tuple(numbers * (3 // len(numbers)))
