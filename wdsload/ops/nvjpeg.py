"""Leave plain JPEGs encoded, for the device to decode a batch at a time.

What nvJPEG would get wrong or cannot do (other formats, CMYK, EXIF rotation, padding) is drawn by
the CPU kernel as usual.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.feeds.samples import BadSamples, CodeFailed
from wdsload.ops.columns import Column, values
from wdsload.ops.recognise import Chain

_ORIENTATION = 0x112


@dataclass(slots=True)
class Pending:
    view: native.View[int]
    jpeg: bytes | None = None
    levels: Any = None  # uint8 [3,H,W], where the CPU drew it


def can_draw(chain: Chain) -> bool:
    return chain.is_tensor and chain.channels == 3 and chain.filter in ("bilinear", "bicubic")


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
    render: Callable[[np.ndarray], Column],
) -> list[Pending]:
    """`render(rows)` draws those rows on the CPU."""
    pending = []
    for start, size, row in zip(offsets.tolist(), sizes.tolist(), views.tolist(), strict=True):
        stored, view = data[start : start + size].tobytes(), native.View(*row)
        pending.append(Pending(view, stored if _suits_nvjpeg(stored, view) else None))
    if rest := [row for row, each in enumerate(pending) if each.jpeg is None]:
        try:
            drawn = values(render(np.array(rest)))
        except BadSamples as bad:
            raise BadSamples({rest[row]: cause for row, cause in bad.causes.items()}) from None
        except CodeFailed as failed:
            raise CodeFailed(rest[failed.row], failed.stage, failed.error) from None
        for row, levels in zip(rest, drawn, strict=True):
            pending[row].levels = levels
    return pending


def _suits_nvjpeg(stored: bytes, view: native.View[int]) -> bool:
    right, bottom = view.window_x + view.out_w, view.window_y + view.out_h
    margins = view.window_x, view.window_y, view.resized_w - right, view.resized_h - bottom
    is_inside = min(margins) >= 0 and view.out_w > 0
    if not is_inside or not stored.startswith(b"\xff\xd8"):
        return False
    try:
        native.check_image(stored)
        with Image.open(io.BytesIO(stored)) as header:
            is_upright = "exif" not in header.info or header.getexif().get(_ORIENTATION, 1) == 1
            is_plain = header.mode in ("RGB", "L") and "progressive" not in header.info
            return is_upright and is_plain and header.size == (view.image_w, view.image_h)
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
    files = [
        torch.frombuffer(bytearray(each.jpeg), dtype=torch.uint8) for each in pending if each.jpeg
    ]
    try:
        decoded = iter(find_decoder()(files, mode="RGB", device=device) if files else ())
    except RuntimeError as error:
        raise DataError(
            f"nvJPEG failed on the batch from {keys[0]!r} to {keys[-1]!r} ({error}). Load it with "
            'decoder="exact", which names the sample at fault.'
        ) from error
    drawn = [
        _cut(next(decoded), each.view, mode) if each.jpeg else each.levels.to(device).float()
        for each in pending
    ]
    batch = torch.stack(drawn).round_().clamp_(0, 255).to(torch.uint8)
    flips = [(each.view.flip_x, each.view.flip_y) if each.jpeg else (0, 0) for each in pending]
    for axis, wanted in zip((3, 2), zip(*flips, strict=True), strict=True):
        if any(flipped := [flip & native.FLIPPED for flip in wanted]):
            mask = torch.tensor(flipped, dtype=torch.bool).to(device)[:, None, None, None]
            batch = torch.where(mask, batch.flip(axis), batch)
    return batch


def _cut(image: torch.Tensor, view: native.View[int], mode: str) -> torch.Tensor:
    crop = image.narrow(1, view.crop_y, view.crop_h).narrow(2, view.crop_x, view.crop_w).float()
    resized = interpolate(crop[None], (view.resized_h, view.resized_w), mode=mode, antialias=True)
    return resized[0].narrow(1, view.window_y, view.out_h).narrow(2, view.window_x, view.out_w)
