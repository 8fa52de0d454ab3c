"""The decoders of images that `wdsload.decoders` offers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image
from torchvision import tv_tensors

from wdsload import native
from wdsload.errors import UsageError


def raw(data: bytes) -> np.ndarray:
    """The pixels as stored, [H,W] or [H,W,C]: not turned, composited or scaled.

    A palette image gives its indices. Raises DataError for what Pillow cannot read truly.
    """
    return native.open_stored(data)


def mask(data: bytes) -> tv_tensors.Mask:
    """The stored integers of a grey or palette image, [H,W]: uint8 up to 8 bits, else int32."""
    return tv_tensors.Mask(native.open_mask(data))


raw.slot_role, mask.slot_role = "raw", "mask"  # type: ignore[attr-defined]


def image(upright: bool = True) -> Callable[[bytes], Image.Image]:
    """The default decoder of images, for a field of any name. `upright=False` ignores EXIF."""
    if not isinstance(upright, bool):
        raise UsageError('Call decoders.image, as in ("jpg", decoders.image(upright=False)).')
    return ImageDecoder(upright)


@dataclass(frozen=True)
class ImageDecoder:
    upright: bool

    @property
    def slot_role(self) -> str:
        return "upright" if self.upright else "unturned"

    def __call__(self, data: bytes) -> Image.Image:
        return native.open_image(data, upright=self.upright)
