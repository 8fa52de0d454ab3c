"""The numbers that an image file stores, undoing what Pillow does to them for display."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

from wdsload.errors import DataError
from wdsload.errors.no_decoder import INTACT
from wdsload.native import tiff

PNG_DEPTH_AT, _PNG_COLOUR_AT = 24, 25
_PNG_GREY, _PNG_GREY_ALPHA = 0, 4
_TIFF_WHITE_IS_ZERO, _TIFF_PREMULTIPLIED, _TIFF_SIGNED = 0, 1, 2


def samples(opened: Image.Image, data: bytes) -> np.ndarray:
    """[H,W] or [H,W,C], or a DataError where Pillow cannot give them. A TIFF comes upright."""
    if (read := _READERS.get(opened.format)) is None:
        raise _untrue(f"a {opened.format} file")
    numbers = read(opened, data)
    return np.ascontiguousarray(numbers, numbers.dtype.newbyteorder("="))


def for_saving(opened: Image.Image, data: bytes) -> Image.Image:
    """An image that keeps a mask's numbers when Pillow saves it."""
    if opened.mode == "P" or opened.format not in _READERS:
        return with_whole_palette(opened)
    numbers = samples(opened, data)
    return opened if np.array_equal(numbers, np.asarray(opened)) else Image.fromarray(numbers)


def with_whole_palette(image: Image.Image) -> Image.Image:
    """Pillow saves as few bits as the palette needs, which would wrap an index past its end."""
    if image.mode != "P":
        return image
    colours, mode = image.getpalette(None) or [], image.palette.mode if image.palette else "RGB"
    lacking = int(np.asarray(image).max(initial=0)) + 1 - len(colours) // len(mode)
    if lacking > 0:
        image = image.copy()
        image.putpalette(colours + [0, 0, 0, 255][: len(mode)] * lacking, mode)
    return image


def check_one_frame(opened: Image.Image) -> None:
    """A TIFF's pages are counted as it is opened."""
    if opened.format not in ("MPO", "TIFF") and (frames := getattr(opened, "n_frames", 1)) > 1:
        raise _untrue(f"a {opened.format} file of {frames} frames")


def is_deep(image: Any, data: bytes) -> bool:
    """Whether the file has over 8 bits a channel, which Pillow's mode need not show."""
    if image.format == "TIFF":
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
    if image.format == "PNG":
        return data[PNG_DEPTH_AT] > 8
    if image.format == "PPM":
        return isinstance(top := image.tile[0].args[-1], int) and top > 255
    if image.format == "AVIF":
        return bool(data[data.find(b"av1C") + 6] & 0x40)
    if image.format == "JPEG2000":
        return data[data.find(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7
    return False


def is_signed(opened: Image.Image) -> bool:
    return _TIFF_SIGNED in getattr(opened, "tag_v2", {}).get(TiffImagePlugin.SAMPLEFORMAT, ())


def is_inverted(opened: Image.Image) -> bool:
    tags = getattr(opened, "tag_v2", {})
    return tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO


def _untrue(what: str) -> DataError:
    return DataError(
        f"{INTACT}, but Pillow cannot give all the stored values of {what}. Store it as PNG or "
        "npy, or give decode a function of your own for its bytes"
    )


def _levels(opened: Image.Image, bits: int = 8) -> np.ndarray:
    """Pillow stretches grey of 1, 2 or 4 bits over 0 to 255."""
    if opened.mode == "1":
        return np.array(opened.convert("L")) // 255
    levels = np.array(opened)
    return levels // (255 // (2**bits - 1)) if opened.mode == "L" and bits < 8 else levels


def _as_read(opened: Image.Image, data: bytes) -> np.ndarray:
    return _levels(opened)


def _png(opened: Image.Image, data: bytes) -> np.ndarray:
    bits, colour = data[PNG_DEPTH_AT], data[_PNG_COLOUR_AT]
    if bits < 16 or colour == _PNG_GREY:
        return _levels(opened, bits)
    if colour == _PNG_GREY_ALPHA:
        return _unpack_png(data, "RGBA").view(">u2")
    low = _unpack_png(data, f"{opened.mode};16L")
    return np.asarray(opened).astype(np.uint16) << 8 | low


def _unpack_png(data: bytes, raw_mode: str) -> np.ndarray:
    image = Image.open(io.BytesIO(data), formats=["PNG"])
    (tile,) = image.tile
    interlacing = tile.args[1:] if isinstance(tile.args, tuple) else ()
    image.tile = [tile._replace(args=(raw_mode, *interlacing))]
    return np.array(image)


def _bmp(opened: Image.Image, data: bytes) -> np.ndarray:
    assert isinstance(opened, ImageFile.ImageFile)
    codec, _, _, args = opened.tile[0]
    raw_mode = str(args[0])  # type: ignore[index]
    if raw_mode.startswith("BGR;1"):
        raise _untrue("a BMP of 16 bits a pixel")
    return _levels(opened, 4 if (codec, raw_mode) == ("raw", "L;4") else 8)


def _netpbm(opened: Image.Image, data: bytes) -> np.ndarray:
    if opened.mode == "1":  # the file has 1 for black
        return 1 - _levels(opened)
    assert isinstance(opened, ImageFile.ImageFile)
    tile = opened.tile[0]
    if opened.mode == "F":
        return np.array(opened)
    shown = 65535 if opened.mode == "I" else 255
    top = shown if tile.codec_name == "raw" else int(tile.args[-1])  # type: ignore[index]
    if top > shown:
        raise _untrue("a PPM of more than 8 bits a channel")
    return np.rint(np.array(opened) * (top / shown)).astype(np.min_scalar_type(shown))


def _tiff(opened: Image.Image, data: bytes) -> np.ndarray:
    assert isinstance(opened, TiffImagePlugin.TiffImageFile)
    tags = opened.tag_v2
    bits = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    channels = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    is_premultiplied = _TIFF_PREMULTIPLIED in tags.get(TiffImagePlugin.EXTRASAMPLES, ())
    if channels != len(opened.getbands()) or (channels > 1 and bits != 8) or is_premultiplied:
        tiff.refuse(data)
    is_untagged = TiffImagePlugin.PHOTOMETRIC_INTERPRETATION not in tags  # Pillow inverts it too
    levels = _levels(opened, bits)
    if (is_inverted(opened) or is_untagged) and opened.mode in ("1", "L"):
        levels = 2**bits - 1 - levels
    if levels.dtype.kind != "f" and bits == 8 * levels.itemsize:
        levels = levels.view(levels.dtype.str.replace(levels.dtype.kind, "ui"[is_signed(opened)]))
    return levels


_READERS: dict[str | None, Callable[[Image.Image, bytes], np.ndarray]] = {
    "PNG": _png,
    "TIFF": _tiff,
    "BMP": _bmp,
    "PPM": _netpbm,
    **dict.fromkeys(["JPEG", "MPO", "WEBP", "GIF", "QOI"], _as_read),
}
