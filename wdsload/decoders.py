"""Decoders to name in `decode`, as in `decode(mask=("mask.png", decoders.mask))`."""

from wdsload.ops.stored import image, mask, raw

__all__ = ["image", "mask", "raw"]
