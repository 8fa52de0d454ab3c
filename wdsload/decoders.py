"""Decoders to name in `decode`, as in `decode(mask=("mask.png", decoders.mask))`."""

from wdsload.ops.decode.audio import audio
from wdsload.ops.decode.clips import clip
from wdsload.ops.decode.images import image, mask, raw

__all__ = ["audio", "clip", "image", "mask", "raw"]
