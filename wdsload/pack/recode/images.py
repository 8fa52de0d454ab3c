"""Shrink an image, a mask or an array. Each keeps its format and its EXIF orientation."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageChops, TiffImagePlugin

from wdsload import native
from wdsload.errors import DataError
from wdsload.errors.no_decoder import NoDecoderError
from wdsload.native import raw_pixels, tiff
from wdsload.native.orientation import orientation, turned
from wdsload.native.structure import JPEG_START

Size = tuple[int, int]

LOSS = "which shrinking would not keep"  # ends the cause where the file is intact

_QUALITY = 95
_UNDOING = {6: 8, 8: 6}  # every other orientation undoes itself
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF", "AVIF", "JPEG2000")
_LOSSY = ("JPEG", "MPO", "AVIF")


def shrunk_size(size: Size, short_side: int) -> Size:
    scale = short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def shrunk_picture(data: bytes, size: Size, wanted: Size) -> bytes:
    """Both sizes are upright. The error gives the cause alone."""
    turn = orientation(data)
    with _opened(data) as image:
        if data.startswith(JPEG_START):
            small = _rendered(data, size, wanted, 1 if image.mode == "L" else 3)
            small = small if turn == 1 else turned(small, _UNDOING.get(turn, turn))
        else:
            small = _smooth(image).resize(
                _as_decoded(image, wanted, turn), Image.Resampling.BICUBIC
            )
        return _saved(small, image, turn, lossless=_is_lossless(image, data))


def shrunk_mask(data: bytes, wanted: Size) -> bytes:
    """Each pixel takes the nearest one's value, so no label or depth is made up."""
    turn = orientation(data)
    with _opened(data) as image:
        stored = _as_decoded(image, wanted, turn)
        values = image if image.mode == "1" else raw_pixels.for_saving(image, data)
        if raw_pixels.is_inverted(image) and image.mode == "L":  # saving inverts it again
            values = ImageChops.invert(values)
        return _saved(values.resize(stored, Image.Resampling.NEAREST), image, turn, lossless=True)


def holds(data: bytes) -> str:
    """ "picture" if it is lossy, "values" if it has one channel, and else "" for either."""
    with _opened(data) as image:
        if not _is_lossless(image, data):
            return "picture"
        return "values" if len(image.getbands()) == 1 else ""


def shrunk_array(data: bytes, size: Size, wanted: Size) -> bytes | None:
    """By nearest pixel. None unless it is one plane of `size`, such as depth or labels."""
    try:
        values = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, EOFError):
        return None
    if values.ndim < 2:
        return data
    for axis in range(values.ndim - 1):
        if values.shape[axis : axis + 2] == size[::-1] and values.size == size[0] * size[1]:
            rows, columns = nearest(size[1], wanted[1]), nearest(size[0], wanted[0])
            np.save(file := io.BytesIO(), values.take(rows, axis).take(columns, axis + 1))
            return file.getvalue()
    return None


def nearest(length: int, wanted: int) -> np.ndarray:
    """The pixel under the middle of each new one."""
    return (2 * np.arange(wanted) + 1) * length // (2 * wanted)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Only an image whose frames, bands and depth Pillow can write again."""
    Image.init()
    try:
        data = tiff.for_pillow(data)
        with Image.open(
            io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN]
        ) as image:
            if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
                raise _would_lose("it has several frames")
            if image.format == "TIFF" and not _is_kept_as_tiff(image):
                raise _would_lose(f"it is a TIFF with {tiff.bands_of(data)}")
            if not image.mode.startswith(("I", "F")) and raw_pixels.is_deep(image, data):
                raise _would_lose("it has more than 8 bits a channel")
            yield image
    except NoDecoderError as error:
        raise _would_lose(f"it is {error.what}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        try:
            native.check_image(data)
        except NoDecoderError as intact:
            raise _would_lose(f"it is {intact.what}") from error
        raise DataError(f"Pillow cannot shrink it: {error}") from error


def _would_lose(cause: str) -> DataError:
    return DataError(f"{cause}, {LOSS}")


def _is_kept_as_tiff(image: Any) -> bool:
    bits = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    if image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > len(image.getbands()):
        return False
    if image.mode == "I" or raw_pixels.is_signed(image):  # which Pillow writes as int32
        return bits == 32 and raw_pixels.is_signed(image)
    if image.mode.startswith(("I", "F")):
        return bits >= 16 and not raw_pixels.is_inverted(image)
    return bits <= 8


def _rendered(data: bytes, size: Size, wanted: Size, channels: int) -> Image.Image:
    pixels = np.empty((wanted[1], wanted[0], channels), np.uint8)
    view = native.resized_view(size, wanted)
    style: Any = {"filter": "bicubic", "channels": channels, "planar": False, "fast_scale": True}
    for cause in native.render(data, [0], [len(data)], view, pixels, [0], **style).values():
        raise DataError(cause)
    return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)


def _smooth(image: Image.Image) -> Image.Image:
    """In a mode whose values may be averaged."""
    if image.mode in ("P", "PA") or (image.mode in ("L", "RGB") and image.has_transparency_data):
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
    if image.mode == "I;16B":
        return Image.fromarray(np.asarray(image).astype(np.uint16))
    return image.convert("L") if image.mode == "1" else image


def _is_lossless(image: Image.Image, data: bytes) -> bool:
    if image.format == "WEBP":
        return data[12:16] == b"VP8L" or (data[12:16] == b"VP8X" and b"VP8L" in data)
    return image.format not in _LOSSY


def _as_decoded(image: Image.Image, upright: Size, turn: int) -> Size:
    """Pillow turns a TIFF upright as it reads it."""
    return upright[::-1] if turn >= 5 and image.format != "TIFF" else upright


def _saved(small: Image.Image, old: Image.Image, turn: int, *, lossless: bool) -> bytes:
    kind = "JPEG" if old.format == "MPO" else old.format
    options: dict[str, Any] = {
        "icc_profile": None if old.mode == "CMYK" else old.info.get("icc_profile")
    }
    if kind == "TIFF":
        options["compression"] = "tiff_adobe_deflate"
        if raw_pixels.is_inverted(old):
            options["tiffinfo"] = {TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 0}
    elif turn != 1:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = turn
    if not lossless:
        options["quality"] = _QUALITY
    elif kind == "GIF":
        options["optimize"] = False  # or Pillow numbers the palette anew
    elif kind == "WEBP":
        options |= {"lossless": True, "exact": True}
    small.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
