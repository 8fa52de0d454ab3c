"""Decode images to the integers that they store, undoing what Pillow does for display."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin
from torchvision import tv_tensors

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.native import reference

_TO_STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
_PNG_DEPTH_AT, _PNG_COLOUR_AT = 24, 25
_PNG_GREY, _PNG_GREY_ALPHA = 0, 4
_TIFF_WHITE_IS_ZERO, _TIFF_PREMULTIPLIED, _TIFF_SIGNED = 0, 1, 2


def raw(data: bytes) -> np.ndarray:
    """The pixels as stored, [H,W] or [H,W,C]: not turned, composited or scaled.

    A palette image gives its indices. Raises DataError for what Pillow cannot read truly.
    """
    with reference._opened(data) as (opened, data):
        if (read := _READERS.get(opened.format)) is None:
            raise _untrue(f"a {opened.format} file")
        if opened.format != "MPO" and (frames := getattr(opened, "n_frames", 1)) > 1:
            raise _untrue(f"a {opened.format} file of {frames} frames")
        pixels = read(opened, data)
    return np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))


def mask(data: bytes) -> tv_tensors.Mask:
    """The stored integers of a grey or palette image, [H,W]: uint8 up to 8 bits, else int32."""
    labels = raw(data)
    if labels.ndim != 2 or labels.dtype.kind == "f":
        has = f"{labels.shape[2]} channels" if labels.ndim == 3 else "floats"
        raise DataError(
            f"a mask has one integer for each pixel, but this image has {has}. Decode it with "
            "decoders.raw, and turn that into labels in transform()"
        )
    if labels.dtype != np.uint8:  # torch can do little with its wider unsigned types
        labels = labels.astype(np.int64 if labels.dtype == np.uint32 else np.int32)
    return tv_tensors.Mask(labels)


def image(upright: bool = True) -> Callable[[bytes], Image.Image]:
    """The default decoder of images, for a field of any name. `upright=False` ignores EXIF."""
    if not isinstance(upright, bool):
        raise UsageError('Call decoders.image, as in ("jpg", decoders.image(upright=False)).')
    return ImageDecoder(upright)


@dataclass(frozen=True)
class ImageDecoder:
    upright: bool

    def __call__(self, data: bytes) -> Image.Image:
        decoded = native.open_image(data)
        turn = None if self.upright else _TO_STORED.get(_orientation(data))
        return decoded if turn is None else decoded.transpose(turn)


def _orientation(data: bytes) -> int:
    with reference._opened(data) as (opened, data):
        if opened.format == "TIFF":
            return opened.getexif().get(ExifTags.Base.Orientation, 1)
        if opened.format == "PNG" and (b"eXIf" in data or b"exif\0" in data):
            opened.load()  # the chunk may follow the pixels
        return reference._orientation(opened)


def _untrue(what: str) -> DataError:
    return DataError(
        f"Pillow cannot give all the stored values of {what}. Store it as PNG or npy, or give "
        "decode a function of your own for its bytes"
    )


def _levels(opened: Image.Image, bits: int = 8) -> np.ndarray:
    """Pillow stretches grey of 1, 2 or 4 bits over 0 to 255."""
    if opened.mode == "1":
        return np.array(opened.convert("L")) // 255
    levels = np.array(opened)
    return levels // (255 // (2**bits - 1)) if opened.mode == "L" and bits < 8 else levels


def _as_read(opened: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    return _levels(opened)


def _png(opened: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    bits, colour = data[_PNG_DEPTH_AT], data[_PNG_COLOUR_AT]
    if bits < 16 or colour == _PNG_GREY:
        return _levels(opened, bits)
    if colour == _PNG_GREY_ALPHA:
        return reference._unpack_png(data, "RGBA").view(">u2")
    low = reference._unpack_png(data, f"{opened.mode};16L")
    return np.asarray(opened).astype(np.uint16) << 8 | low


def _bmp(opened: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    if str(opened.tile[0].args[0]).startswith("BGR;1"):  # type: ignore[index]
        raise _untrue("a BMP of 16 bits a pixel")
    return _levels(opened)


def _netpbm(opened: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    if opened.mode == "1":  # the file has 1 for black
        return 1 - _levels(opened)
    tile = opened.tile[0]
    if opened.mode == "F":
        return np.array(opened)
    shown = 65535 if opened.mode == "I" else 255
    top = shown if tile.codec_name == "raw" else int(tile.args[-1])  # type: ignore[index]
    if top > shown:
        raise _untrue("a PPM of more than 8 bits a channel")
    return np.rint(np.array(opened) * (top / shown)).astype(np.min_scalar_type(shown))


def _tiff(opened: ImageFile.ImageFile, data: bytes) -> np.ndarray:
    assert isinstance(opened, TiffImagePlugin.TiffImageFile)
    tags = opened.tag_v2
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    channels = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if channels != len(opened.getbands()) or (channels > 1 and bits != 8):
        raise _untrue(f"a TIFF with {channels} channels of {bits} bits")
    if _TIFF_PREMULTIPLIED in tags.get(TiffImagePlugin.EXTRASAMPLES, ()):
        raise _untrue("a TIFF with premultiplied alpha")
    is_signed = _TIFF_SIGNED in tags.get(TiffImagePlugin.SAMPLEFORMAT, ())
    is_inverted = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 0) == _TIFF_WHITE_IS_ZERO
    turn = _TO_STORED.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
    levels = _levels(opened if turn is None else opened.transpose(turn), bits)
    if is_inverted and opened.mode in ("1", "L"):
        levels = 2**bits - 1 - levels
    if levels.dtype.kind != "f" and bits == 8 * levels.itemsize:
        levels = levels.view(levels.dtype.str.replace(levels.dtype.kind, "ui"[is_signed]))
    return levels


_READERS: dict[str | None, Callable[[ImageFile.ImageFile, bytes], np.ndarray]] = {
    "PNG": _png,
    "TIFF": _tiff,
    "BMP": _bmp,
    "PPM": _netpbm,
    **dict.fromkeys(["JPEG", "MPO", "WEBP", "GIF", "QOI"], _as_read),
}
