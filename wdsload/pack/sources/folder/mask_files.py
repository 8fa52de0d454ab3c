"""Check a mask's file against its photo, and store it as a PNG that fits the upright photo."""

import functools
import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.errors import DataError
from wdsload.native import raw_pixels
from wdsload.native.orientation import orientation, turned
from wdsload.pack.checking import measure
from wdsload.pack.drawn_on import Way, settle

_PNG_MODES = ("1", "L", "LA", "P", "I;16", "I;16B", "RGB", "RGBA")


def possible_turns(
    data: bytes, photo: bytes, size: tuple[int, int], decode: bool
) -> tuple[int, bool, bool]:
    """The photo's orientation, and whether the mask fits it as stored and upright (at `size`)."""
    own = measure("png", data, decode=decode or not data.startswith(b"\x89PNG"))[:2]
    as_png(data)
    turn = orientation(photo)
    if turn != 1 and orientation(data) != 1:  # each is upright by its own tag
        turn = 1
    fits_stored, fits_upright = own == (size[::-1] if turn >= 5 else size), own == size
    if not (fits_stored or fits_upright):
        hint = ". It may have been drawn before an EXIF tag was applied" * (own == size[::-1])
        raise DataError(f"it is {own[0]}x{own[1]}, but the image is {size[0]}x{size[1]}{hint}")
    if turn != 1 and fits_stored:
        as_png(data, turn)
    return turn, fits_stored, fits_upright


def settled_turns(possible: np.ndarray, names: Sequence[str], given: Way | None) -> np.ndarray:
    """The orientation by which to turn each mask, from rows of `possible_turns`."""
    turns, stored, upright = possible[:, 0], possible[:, 1] > 0, possible[:, 2] > 0
    shown: list[Way] = ["stored" if each else "upright" for each in {*stored[stored != upright]}]
    unclear = [names[at] for at in np.flatnonzero((turns != 1) & stored & upright).tolist()]
    is_stored = settle(given, shown, unclear, "masks") == "stored"
    return np.where(stored & (is_stored | ~upright), turns, 1)


@functools.cache
def converter(turn: int) -> Callable[[bytes], bytes]:
    """Its name tells the turn, so that a continued pack keeps no shard made with another."""
    convert = functools.partial(as_png, turn=turn)
    vars(convert)["__qualname__"] = "as_png" if turn == 1 else f"as_png turned {turn}"
    return convert


def as_png(data: bytes, turn: int = 1) -> bytes:
    """A PNG that needs no turn keeps its bytes. Any other keeps its values and its palette."""
    if data.startswith(b"\x89PNG") and turn == 1:
        return data
    with Image.open(io.BytesIO(data)) as image:
        if image.mode not in _PNG_MODES:
            raise DataError(f"a PNG cannot hold its values (Pillow's mode {image.mode})")
        if turn == 1:
            mask = raw_pixels.for_saving(image, data)
            mask.save(file := io.BytesIO(), "PNG", exif=image.getexif())
        else:
            turned(_with_stored_values(image, data), turn).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _with_stored_values(image: Image.Image, data: bytes) -> Image.Image:
    """Pillow scales the levels of some depths, and a palette's indices it keeps."""
    if image.mode == "P":
        return raw_pixels.with_whole_palette(image)
    values = native.open_stored(data)
    if values.ndim == 3 and values.dtype != np.uint8:
        raise DataError("it has several channels of 16 bits, so it cannot be turned upright")
    return Image.fromarray(values)
