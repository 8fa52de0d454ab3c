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
    view: list[int]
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
    for start, size, view in zip(offsets.tolist(), sizes.tolist(), views.tolist(), strict=True):
        stored = data[start : start + size].tobytes()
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


def _suits_nvjpeg(stored: bytes, view: list[int]) -> bool:
    resized_w, resized_h, x, y, w, h = view[6:12]
    is_inside = min(x, y, w - 1, resized_w - x - w, resized_h - y - h) >= 0
    if not is_inside or not stored.startswith(b"\xff\xd8"):
        return False
    try:
        native.check_image(stored)
        with Image.open(io.BytesIO(stored)) as header:
            is_upright = "exif" not in header.info or header.getexif().get(_ORIENTATION, 1) == 1
            is_plain = header.mode in ("RGB", "L") and "progressive" not in header.info
            return is_upright and is_plain and header.size == tuple(view[:2])
    except Exception:  # the kernel then names the fault
        return False


def draw(pending: list[Pending], keys: list[str], mode: str, device: torch.device) -> torch.Tensor:
    """The batch as uint8 [B,3,H,W] on the device."""
    width, height = pending[0].view[10:12]
    for key, each in zip(keys, pending, strict=True):
        if each.view[10:12] != [width, height]:
            raise UsageError(
                f"Images differ in size within a batch: sample {keys[0]!r} is {width}x{height}, "
                f"but {key!r} is {each.view[10]}x{each.view[11]}. Resize or crop to one size."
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
    flips = [each.view[12:] if each.jpeg else [0, 0] for each in pending]
    for axis, wanted in zip((3, 2), zip(*flips, strict=True), strict=True):
        if any(wanted):
            mask = torch.tensor(wanted, dtype=torch.bool).to(device)[:, None, None, None]
            batch = torch.where(mask, batch.flip(axis), batch)
    return batch


def _cut(image: torch.Tensor, view: list[int], mode: str) -> torch.Tensor:
    crop_x, crop_y, crop_w, crop_h, resized_w, resized_h, x, y, w, h = view[2:12]
    crop = image[None, :, crop_y : crop_y + crop_h, crop_x : crop_x + crop_w].float()
    resized = interpolate(crop, (resized_h, resized_w), mode=mode, antialias=True)
    return resized[0, :, y : y + h, x : x + w]
