"""Decode and resize with Pillow: the path without the kernel, and what the kernel must match."""

import contextlib
import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageFile, UnidentifiedImageError

from wdsload.errors import DataError
from wdsload.errors.no_decoder import NoDecoderError
from wdsload.native import raw_pixels, tiff
from wdsload.native.structure import JPEG_START, PNG_START, SIZE_LIMIT, check_size, whole_file
from wdsload.native.view import FLIPPED, MIRRORED

# Not every format that Pillow knows: it decodes EPS by running Ghostscript on the data.
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF"),
    *("AVIF", "JPEG2000", "QOI", "ICO", "PCX", "TGA"),
)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PNG_DEPTH_AT, _PNG_COLOUR_AT = 24, 25
_PNG_GREY, _PNG_RGB = 0, 2


def open_image(data: bytes, upright: bool = True) -> Image.Image:
    with _opened(data) as (image, whole):
        loaded = _load_png(image, whole) if image.format == "PNG" else _load(image, upright)
        flat = flatten(_as_levels(loaded, image))
        turn = _TO_UPRIGHT.get(_orientation(image)) if upright else None
    # Left in place, the orientation would be applied again by the user's own exif_transpose.
    flat.info = {}
    return flat if turn is None else flat.transpose(turn)


def open_stored(data: bytes) -> np.ndarray:
    with _opened(data) as (image, whole):
        raw_pixels.check_one_frame(image)
        turned = _tiff_orientation(image)
        numbers = raw_pixels.samples(image, whole)
    numbers = numbers[
        :: -1 if turned in (3, 4, 7, 8) else 1, :: -1 if turned in (2, 3, 6, 7) else 1
    ]
    return np.ascontiguousarray(numbers.swapaxes(0, 1) if turned >= 5 else numbers)


def open_mask(data: bytes) -> np.ndarray:
    with _opened(data) as (image, whole):
        if image.format != "PNG":  # the kernel reads the first frame of those too
            raw_pixels.check_one_frame(image)
        labels = raw_pixels.samples(image, whole)
        turn = _TO_UPRIGHT.get(_orientation(image))
    if labels.ndim == 3:
        colours = labels[..., : 1 if labels.shape[2] == 2 else 3]
        if (colours != labels[..., :1]).any():
            raise DataError(
                "the mask holds colours, not one integer for each pixel. Decode it with "
                "decoders.raw, and map the colours to classes"
            )
        labels = labels[..., 0]
    if labels.dtype.kind == "f":
        raise DataError("the mask holds floats, not integers. Decode it with decoders.raw")
    labels = labels if labels.dtype == np.uint8 else labels.astype(np.int32)
    return labels if turn is None else np.asarray(Image.fromarray(labels).transpose(turn))


def mask_dtype(data: bytes) -> type[np.integer]:
    with _opened(data) as (image, _):
        return np.int32 if image.mode.startswith("I") else np.uint8


def check_image(data: bytes, decode: bool) -> tuple[int, int]:
    """Numbers that make no picture pass, since they may be read as a mask or raw."""
    late_exif = data.startswith(PNG_START) and b"eXIf" in data
    with _opened(data) as (image, _):
        if decode or late_exif or not data.startswith((JPEG_START, PNG_START)):
            image.load()
        return (image.height, image.width) if _orientation(image) >= 5 else image.size


def trim(image: Image.Image) -> Image.Image:
    box = ImageChops.invert(image).getbbox()
    return image if box is None else image.crop(box)


def resize(image: Image.Image, size: tuple[int, int], filter: str) -> Image.Image:
    if filter.startswith("tensor-nearest"):
        columns, rows = (_picks(*sides, filter) for sides in zip(image.size, size, strict=True))
        return Image.fromarray(np.asarray(image)[rows][:, columns])
    if filter != "area":
        return image.resize(size, Image.Resampling[filter.removeprefix("tensor-").upper()])
    # Pillow's box takes a pixel whole or not at all, which is uneven unless the factor is whole.
    narrowed = _average_rows(np.asarray(image).swapaxes(0, 1), size[0]).swapaxes(0, 1)
    return Image.fromarray(_average_rows(narrowed, size[1]))


def _picks(side: int, count: int, filter: str) -> np.ndarray:
    places = np.arange(count, dtype=np.float32) + np.float32(filter.endswith("exact") / 2)
    return (places * (np.float32(side) / np.float32(count))).astype(int).clip(max=side - 1)


def _average_rows(levels: np.ndarray, count: int) -> np.ndarray:
    """Resize to `count` rows, weighing each row by the share of it that an output covers."""
    step = len(levels) / count
    reach = max(step, 1) / 2
    centres = (np.arange(count)[:, None] + 0.5) * step
    rows = np.floor(centres - reach).astype(int) + np.arange(int(2 * reach) + 2)
    weights = (reach + 0.5 - np.abs(rows + 0.5 - centres)).clip(0, 1)
    weights *= (rows >= 0) & (rows < len(levels))
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    means = np.einsum("ot,ot...->o...", weights, levels[rows.clip(0, len(levels) - 1)])
    return (means + 0.5).astype(np.uint8)


def view_of(
    image: Image.Image, view: Sequence[int], filter: str, fill: int | tuple[int, ...]
) -> Image.Image:
    _, _, x, y, width, height, resized_w, resized_h, left, top, out_w, out_h, flip_x, flip_y = view
    crop = flip(image.crop((x, y, x + width, y + height)), flip_x & MIRRORED, flip_y & MIRRORED)
    resized = resize(crop, (resized_w, resized_h), filter)
    window = Image.new(image.mode, (out_w, out_h), fill)
    window.paste(flip(resized, flip_x & MIRRORED, flip_y & MIRRORED), (-left, -top))
    return flip(window, flip_x & FLIPPED, flip_y & FLIPPED)


def flip(image: Image.Image, across: int, down: int) -> Image.Image:
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if across else image
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if down else image


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[tuple[ImageFile.ImageFile, bytes]]:
    """An image with only its header read, and its file. Any damage is a DataError."""
    try:
        data = tiff.for_pillow(whole_file(data))
        Image.init()
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        check_size(*image.size)
        yield image, data
    except DataError:
        raise
    except UnidentifiedImageError as error:
        tiff.refuse(data)
        raise DataError("the data is not an image, or its header is corrupt") from error
    except Image.DecompressionBombError as error:
        limits = f"{SIZE_LIMIT}, or over Pillow's MAX_IMAGE_PIXELS"
        raise DataError(f"the image is over {limits}") from error
    except Exception as error:  # Pillow's decoders raise many types.
        tiff.refuse_rare_compression(data)
        raise DataError(f"the image is truncated or corrupt: {error}") from error


def _orientation(image: Image.Image) -> int:
    """From EXIF alone: getexif would also believe XMP. Pillow turns a TIFF as it loads it."""
    if not image.info.get("exif"):
        return 1
    try:
        exif = Image.Exif()
        exif.load(image.info["exif"])
        value = exif.get(ExifTags.Base.Orientation)
    except Exception:  # Damaged metadata is no reason to lose the pixels.
        return 1
    return value if isinstance(value, int) and value in _TO_UPRIGHT else 1


def _tiff_orientation(image: Image.Image) -> int:
    """Before it is loaded, which turns it."""
    value = image.getexif().get(ExifTags.Base.Orientation) if image.format == "TIFF" else 1
    return value if isinstance(value, int) and value in _TO_UPRIGHT else 1


def _load(image: Image.Image, upright: bool) -> Image.Image:
    """Load an image. Unless it is wanted upright, turn a TIFF back."""
    turned = _tiff_orientation(image)
    image.load()
    turn = None if upright else _TO_UPRIGHT.get({6: 8, 8: 6}.get(turned, turned))
    return image if turn is None else image.transpose(turn)


def _load_png(image: Image.Image, data: bytes) -> Image.Image:
    """Load a PNG, making up for Pillow's handling of depths other than 8."""
    image.load()
    depth, colour = data[PNG_DEPTH_AT], data[_PNG_COLOUR_AT]
    if colour == _PNG_GREY and depth in (2, 4) and "transparency" in image.info:
        top = (1 << depth) - 1
        image.info["transparency"] = (image.info["transparency"] & top) * (255 // top)
    if depth != 16 or colour == _PNG_GREY:
        return image
    transparent = image.info.get("transparency") if colour == _PNG_RGB else None
    return _from_16_bits(raw_pixels.samples(image, data), transparent)


def _as_levels(loaded: Image.Image, opened: Image.Image) -> Image.Image:
    """Refuses numbers that a picture would clip or round: they have no one black and white."""
    if not (loaded.mode.startswith(("I", "F")) or raw_pixels.is_signed(opened)):
        return loaded
    if not loaded.mode.startswith("I;16"):
        numbers = np.asarray(loaded)
        top = {"I": 65535, "F": 255, "L": 127}[loaded.mode]
        if not np.array_equal(numbers, numbers.clip(0, top).round()):
            held = "floats" if loaded.mode == "F" else "integers below 0 or above 65535"
            field = "tif" if opened.format == "TIFF" else "pfm"
            raise NoDecoderError(
                f"an image of {held}, which an 8-bit picture would lose",
                f'decode(image=("{field}", wdsload.decoders.raw))',
                loaded.size,
            )
    elif raw_pixels.is_inverted(opened):  # Pillow sees to that only up to 8 bits
        return Image.fromarray(~np.asarray(loaded))
    return loaded


def _from_16_bits(samples: np.ndarray, transparent: object) -> Image.Image:
    levels = ((samples.astype(np.int32).clip(0, 65535) + 128) // 257).astype(np.uint8)
    if transparent is not None:
        matches = samples == transparent
        levels[matches.all(axis=2) if samples.ndim == 3 else matches] = 255
    return Image.fromarray(levels)


def flatten(image: Image.Image) -> Image.Image:
    """8-bit RGB, with any transparency on white."""
    if image.mode.startswith("I"):
        image = _from_16_bits(np.asarray(image), image.info.get("transparency"))
    if not image.has_transparency_data:
        return image.convert("RGB")
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(with_alpha, mask=with_alpha)
    return flat
