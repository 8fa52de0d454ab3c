"""Stand in for the kernel's rendering, with the same checks of the arguments."""

import functools
import statistics
from collections.abc import Sequence

import numpy as np
from PIL import Image

from wdsload.native import reference, reference_edits
from wdsload.native.edits import Edit
from wdsload.native.renditions import Rendition
from wdsload.native.view import FILTERS, View, misfit

_BFLOAT16 = np.uint16
_TYPES = (np.uint8, np.float32, np.float16, _BFLOAT16)
_QUANTILES = 4096


def leave_all(
    data: bytes | bytearray | memoryview | np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    renditions: Sequence[Rendition],
    /,
) -> dict[int, str | None]:
    """Leave every image to Pillow."""
    length = len(np.frombuffer(data, np.uint8))
    for offset, size in zip(offsets, sizes, strict=True):
        if size > 0 and not 0 <= offset <= length - size:
            raise ValueError("an image lies outside the data")
    for wanted in renditions:
        _check(wanted, len(offsets))
    return dict.fromkeys(range(len(offsets)))


def arrays(pixels: np.ndarray, wanted: Rendition, /) -> None:
    _check(wanted, len(pixels))
    channels, planar, fill, *_, scale, bias, patches = wanted.options
    for row, each in enumerate(pixels):
        view, edits = View(*wanted.views[row].tolist()), wanted.edits[row].tolist()
        if cause := misfit(each.shape[1], each.shape[0], view):
            raise ValueError(cause)
        image = Image.fromarray(each[..., 0] if each.shape[2] == 1 else each).convert("RGB")
        image = reference.view_of(image, view, FILTERS[wanted.filters[row]], (fill,) * 3)
        image = reference_edits.apply(image, edits)
        values = np.atleast_3d(np.array(image.convert("L") if channels == 1 else image))
        if wanted.out.dtype != np.uint8:
            factors = np.array([scale, bias], np.float32)[:, :channels]
            values = values * factors[0] + factors[1]
        for kind, *numbers in edits:
            if kind in (Edit.ERASE, Edit.NOISE):
                _erase(values, kind == Edit.NOISE, numbers)
        if wanted.out.dtype == _BFLOAT16:
            bits = values.view(np.uint32)
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        values = patches.cut(values)
        _store(np.moveaxis(values, -1, 1) if planar else values, wanted, row)


def mask(labels: np.ndarray, wanted: Rendition) -> str | None:
    """Write a rendition of one row. Returns the cause if that fails."""
    image, view = Image.fromarray(labels.astype(np.int32)), wanted.views[0].tolist()
    shown = reference.view_of(image, view, FILTERS[wanted.filters[0]], wanted.options.fill)
    values = np.asarray(shown)
    if wanted.out.dtype == np.uint8 and labels.dtype != np.uint8:
        return "the mask has more than 8 bits"
    _store(values, wanted, 0)
    return None


def _store(values: np.ndarray, wanted: Rendition, row: int) -> None:
    place = wanted.out.reshape(-1)[wanted.out_offsets[row] :][: values.size]
    place.reshape(values.shape)[:] = values


def _check(wanted: Rendition, count: int) -> None:
    out, options = wanted.out, wanted.options
    if not (options.is_mask or out.dtype in _TYPES) or not out.flags.c_contiguous:
        raise ValueError("out must be contiguous, and uint8, float32, float16 or uint16")
    if not len(wanted.views) == len(wanted.out_offsets) == count:
        raise ValueError("the arrays differ in length")
    if not np.isin(wanted.filters, range(len(FILTERS))).all():
        raise ValueError("a filter is unknown")
    for row, start in enumerate(wanted.out_offsets.tolist()):
        view = View(*wanted.views[row].tolist())
        width, height = reference_edits.size_after(view.out_w, view.out_h, wanted.edits[row])
        room = (out.size - start) // options.channels
        if min(start, width, height) < 0 or not options.patches.fit(width, height, room):
            raise ValueError("a view does not fit the output")


def _erase(values: np.ndarray, is_noise: bool, numbers: list[float]) -> None:
    left, top, width, height = map(int, numbers[:4])
    box = values[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if is_noise:
        shape = box.shape[2], *box.shape[:2]
        new = _noise(int(numbers[4]), box.size).reshape(shape).transpose(1, 2, 0)
    else:
        new = np.array(numbers[4 : 4 + box.shape[2]], np.float32)
    box[:] = new.clip(0, 255) if values.dtype == np.uint8 else new


def _noise(seed: int, count: int) -> np.ndarray:
    """As in output.c: each hash picks two quantiles of a normal distribution to add up."""
    bits = _scramble(np.arange(count, dtype=np.uint32) + _scramble(np.array([seed]).astype("u4")))
    return _quantiles()[bits % _QUANTILES] + _quantiles()[(bits >> 16) % _QUANTILES]


def _scramble(bits: np.ndarray) -> np.ndarray:
    for factor in 0x9E3779B1, 0x85EBCA77:
        bits = (bits ^ bits >> 16) * np.uint32(factor)
    return bits ^ bits >> 16


@functools.cache
def _quantiles() -> np.ndarray:
    half = statistics.NormalDist(0, 0.5**0.5)
    return np.array([half.inv_cdf((i + 0.5) / _QUANTILES) for i in range(_QUANTILES)], np.float32)
