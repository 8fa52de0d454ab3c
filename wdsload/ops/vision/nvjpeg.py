"""Leave a share of the plain JPEGs encoded, for the device to decode a chunk at a time.

The CPU kernel draws the others meanwhile, and whatever nvJPEG would get wrong or cannot do. Which
side gets an image depends on its file and its view, never on timing. Only the kernel says that a
file is damaged.
"""

import contextlib
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.native.orientation import orientation
from wdsload.ops.chunk_values import Series, as_list
from wdsload.ops.operation import Chunk
from wdsload.ops.vision.chains.recognise import Chain
from wdsload.ops.vision.resampling import render_views
from wdsload.plan.hashing import uniform
from wdsload.read.samples import BadSamples, CodeFailed

_FRAME, _HUFFMAN, _SCAN, _EXIF, _ADOBE = 0xC0, 0xC4, 0xDA, 0xE1, 0xEE
# A baseline frame, its tables, and metadata.
_BEFORE_SCAN = frozenset([_FRAME, _HUFFMAN, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE])
# Each component's sampling factors in grey, 4:4:4, 4:2:2, 4:4:0 and 4:2:0.
_USUAL_SAMPLING = frozenset(map(bytes.fromhex, ["11", "111111", "211111", "121111", "221111"]))
# torchcodec makes a plain RuntimeError of each: torch's words, the call that failed where torch
# is too old to pass them on, and nvJPEG's status ALLOCATOR_FAILURE.
_OUT_OF_MEMORY = re.compile(r"out of memory|aten::empty|: 5$", re.M)
_DEVICE_SHARE = 0.6  # an H200's decoder gave 1.5 images for each that 16 cores did
_LONGEST_SIDE = 640  # of a crop: the largest of a batch sets the memory that all take


class _FileRefused(Exception):
    """The decoder failed, and not for want of memory."""


@dataclass(slots=True)
class Pending:
    view: native.View[int]
    jpeg: bytearray | None = None
    field: str = ""  # that held `jpeg`
    pixels: torch.Tensor | None = None  # uint8 [3,h,w] on the device, once `jpeg` is decoded
    levels: torch.Tensor | None = None  # uint8 [3,H,W], where the CPU drew it


def can_draw(chain: Chain) -> bool:
    is_plain = chain.is_view and chain.is_tensor and chain.channels == 3
    return is_plain and chain.subject == "image" and chain.filter in ("bilinear", "bicubic")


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
    chunk: Chunk, slot: int, views: np.ndarray, render: Callable[[np.ndarray], Series]
) -> list[Pending]:
    """`render(rows)` draws those rows on the CPU."""
    offsets, sizes = chunk.offsets[slot], chunk.sizes(slot)
    pending = [Pending(native.View(*row)) for row in views.tolist()]
    named = native.View(*views.T)
    right, bottom = named.window_x + named.out_w, named.window_y + named.out_h
    margins = named.window_x, named.window_y, named.resized_w - right, named.resized_h - bottom
    is_inside = (np.min(margins, 0) >= 0) & (named.out_w > 0)
    is_small = np.maximum(named.crop_w, named.crop_h) <= _LONGEST_SIDE
    is_shared = uniform(sizes + named.crop_x, "nvjpeg") < _DEVICE_SHARE
    for row in np.flatnonzero(is_inside & is_small & is_shared).tolist():
        stored = bytearray(chunk.data[offsets[row] : offsets[row] + sizes[row]].data)
        if _suits_nvjpeg(stored, pending[row].view):
            pending[row].jpeg, pending[row].field = stored, chunk.samples.field(row, slot)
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
    at, starts = 2, {}
    try:
        if stored[:2] != b"\xff\xd8" or native.check_image(stored) != (view.image_w, view.image_h):
            return False
        while stored[at] == 0xFF and stored[at + 1] in _BEFORE_SCAN:
            starts[stored[at + 1]] = at
            at += 2 + int.from_bytes(stored[at + 2 : at + 4])
        if stored[at + 1] != _SCAN or _FRAME not in starts or _HUFFMAN not in starts:
            return False
        frame = starts[_FRAME]
        depth, count = stored[frame + 4], stored[frame + 9]
        components = bytes(stored[frame + 10 : frame + 10 + 3 * count])  # name, sampling, table
        is_one_scan = stored[at + 4] == count
        is_rgb = components[::3] == b"RGB" or (
            count == 3 and _ADOBE in starts and stored[starts[_ADOBE] + 15] == 0
        )
    except (DataError, IndexError):  # the kernel then names the fault
        return False
    is_plain = depth == 8 and is_one_scan and not is_rgb and components[1::3] in _USUAL_SAMPLING
    return is_plain and (_EXIF not in starts or orientation(memoryview(stored)) == 1)


def decode(pending: list[Pending], device: torch.device) -> None:
    """Give pixels to those of a chunk's images that were left encoded. Raises BadSamples."""
    files = {row: each.jpeg for row, each in enumerate(pending) if each.jpeg}
    causes = {}
    for row, pixels in zip(files, _accepted([*files.values()], device), strict=True):
        if pixels is None:
            try:
                pixels = torch.from_numpy(native.open_pixels(files[row])).permute(2, 0, 1)
            except DataError as error:
                causes[row] = f"field {pending[row].field!r} cannot be decoded: {error}"
                continue
        pending[row].pixels = pixels.to(device)
    if causes:
        raise BadSamples(causes)


def _accepted(files: list[bytearray], device: torch.device) -> list[torch.Tensor | None]:
    """Each file's pixels, or None if nvJPEG refuses it. One such file fails a whole call."""
    with contextlib.suppress(_FileRefused):
        return [*_call_decoder(files, device)] if files else []
    Image.new("RGB", (64, 64)).save(sound := io.BytesIO(), "JPEG")
    try:
        _call_decoder([bytearray(sound.getvalue())], device)
    except _FileRefused as refused:  # so the files are not at fault
        raise RuntimeError(
            f'nvJPEG can decode nothing on {device} ({refused}). Load with decoder="exact".'
        ) from refused.__cause__
    # Not by halves: each failure costs torchcodec its decoder, which is slow to make again.
    decoded: list[torch.Tensor | None] = [None] * len(files)
    for at, file in enumerate(files):
        with contextlib.suppress(_FileRefused):
            (decoded[at],) = _call_decoder([file], device)
    return decoded


def _call_decoder(files: list[bytearray], device: torch.device) -> list[torch.Tensor]:
    encoded = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
    try:
        return find_decoder()(encoded, mode="RGB", device=device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise torch.OutOfMemoryError(f"CUDA out of memory in nvJPEG: {error}") from error
        raise _FileRefused(error) from error


def draw(pending: list[Pending], keys: list[str], mode: str, device: torch.device) -> torch.Tensor:
    """The batch as uint8 [B,3,H,W] on the device, after `decode`."""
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
    if whole := {row: each.pixels for row, each in enumerate(pending) if each.pixels is not None}:
        views = np.array([pending[row].view for row in whole])
        batch[list(whole)] = render_views(list(whole.values()), views, mode)
    return batch
