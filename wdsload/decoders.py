"""Decoders to name in `decode`, as in `decode(mask=("mask.png", decoders.mask))`."""

from wdsload.ops.audio import audio
from wdsload.ops.stored import image, mask, raw

__all__ = ["audio", "image", "mask", "raw"]
