"""Leave a share of the plain JPEGs encoded, for the device to decode a batch at a time.

The CPU kernel draws the others meanwhile, and whatever nvJPEG would get wrong or cannot do (other
formats, CMYK, EXIF rotation, padding). Which side gets an image never depends on timing.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.ops.chunk_values import Series, as_list
from wdsload.ops.vision.chains.recognise import Chain
from wdsload.ops.vision.resampling import render_views
from wdsload.plan.hashing import uniform
from wdsload.read.samples import BadSamples, CodeFailed

_ORIENTATION = 0x112
_BASELINE_FRAME, _EXIF_SEGMENT = 0xC0, 0xE1
_BEFORE_FRAME = frozenset([0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE])  # tables and metadata
_DEVICE_SHARE = 0.6  # an H200's decoder gave 1.5 images for each that 16 cores did
_LONGEST_SIDE = 640  # of a crop: the largest of a batch sets the memory that all take


@dataclass(slots=True)
class Pending:
    view: native.View[int]
    jpeg: bytearray | None = None
    levels: torch.Tensor | None = None  # uint8 [3,H,W], where the CPU drew it


def can_draw(chain: Chain) -> bool:
    is_plain = chain.is_view and chain.is_tensor and chain.channels == 3
    return is_plain and chain.filter in ("bilinear", "bicubic")


def find_decoder() -> Callable[..., Any]:
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f'decoder="nvjpeg" needs torchcodec 0.16 or later ({error}): '
            "pip install 'wdsload[nvjpeg]'"
        ) from error
    return decode_jpeg


def defer(
    data: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    views: np.ndarray,
    render: Callable[[np.ndarray], Series],
) -> list[Pending]:
    """`render(rows)` draws those rows on the CPU."""
    pending = [Pending(native.View(*row)) for row in views.tolist()]
    named = native.View(*views.T)
    right, bottom = named.window_x + named.out_w, named.window_y + named.out_h
    margins = named.window_x, named.window_y, named.resized_w - right, named.resized_h - bottom
    is_inside = (np.min(margins, 0) >= 0) & (named.out_w > 0)
    is_small = np.maximum(named.crop_w, named.crop_h) <= _LONGEST_SIDE
    is_shared = uniform(sizes + named.crop_x, "nvjpeg") < _DEVICE_SHARE
    for row in np.flatnonzero(is_inside & is_small & is_shared).tolist():
        stored = bytearray(data[offsets[row] : offsets[row] + sizes[row]].data)
        pending[row].jpeg = stored if _suits_nvjpeg(stored, pending[row].view) else None
    if rest := [row for row, each in enumerate(pending) if each.jpeg is None]:
        try:
            drawn = as_list(render(np.array(rest)))
        except BadSamples as bad:
            raise BadSamples({rest[row]: cause for row, cause in bad.causes.items()}) from None
        except CodeFailed as failed:
            raise CodeFailed(rest[failed.row], failed.stage, failed.error) from None
        for row, levels in zip(rest, drawn, strict=True):
            pending[row].levels = levels
    return pending


def _suits_nvjpeg(stored: bytearray, view: native.View[int]) -> bool:
    """Opening every file with Pillow would hold the GIL for longer than the GPU takes."""
    at, has_exif = 2, False
    try:
        if stored[:2] != b"\xff\xd8" or native.check_image(stored) != (view.image_w, view.image_h):
            return False
        while stored[at + 1] in _BEFORE_FRAME:
            has_exif |= stored[at + 1] == _EXIF_SEGMENT
            at += 2 + int.from_bytes(stored[at + 2 : at + 4])
        if stored[at + 1] != _BASELINE_FRAME or stored[at + 9] not in (1, 3):
            return False
        return not has_exif or Image.open(io.BytesIO(stored)).getexif().get(_ORIENTATION, 1) == 1
    except Exception:  # the kernel then names the fault
        return False


def draw(pending: list[Pending], keys: list[str], mode: str, device: torch.device) -> torch.Tensor:
    """The batch as uint8 [B,3,H,W] on the device."""
    width, height = pending[0].view.out_w, pending[0].view.out_h
    for key, each in zip(keys, pending, strict=True):
        if (each.view.out_w, each.view.out_h) != (width, height):
            raise UsageError(
                f"Images differ in size within a batch: sample {keys[0]!r} is {width}x{height}, "
                f"but {key!r} is {each.view.out_w}x{each.view.out_h}. Resize or crop them."
            )
    batch = torch.empty((len(pending), 3, height, width), dtype=torch.uint8, device=device)
    if drawn := {row: each.levels for row, each in enumerate(pending) if each.levels is not None}:
        batch[list(drawn)] = torch.stack(list(drawn.values())).to(device)
    if rows := [row for row, each in enumerate(pending) if each.jpeg]:
        files = [torch.frombuffer(pending[row].jpeg, dtype=torch.uint8) for row in rows]
        try:
            decoded = find_decoder()(files, mode="RGB", device=device)
        except RuntimeError as error:
            raise DataError(
                f"nvJPEG failed on the batch from {keys[0]!r} to {keys[-1]!r} ({error}). Load it "
                'with decoder="exact", which names the sample at fault.'
            ) from error
        batch[rows] = render_views(decoded, np.array([pending[row].view for row in rows]), mode)
    return batch
