"""A PIL image that notes crops, resizes and flips, and gets its pixels when they are touched."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsIndex, Unpack

import numpy as np
from PIL import Image, ImageFilter

from wdsload import native
from wdsload.errors import DataError
from wdsload.native import FLIPPED, MIRRORED, Edit
from wdsload.native.renditions import Style
from wdsload.ops.chains.drawing import Drawing

_NO_EDITS = np.zeros((0, native.EDIT_LENGTH))
_FILTERS = {Image.Resampling[name.upper()]: at for at, name in enumerate(native.FILTERS[:5])}
_FLIPS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (1, 0),
    Image.Transpose.FLIP_TOP_BOTTOM: (0, 1),
    Image.Transpose.ROTATE_180: (1, 1),
}
_MOST_PIXELS = 2**26  # past this, Pillow has warnings of its own to give
_FARTHEST = 2**21  # of a crop's corner, within what the kernel's edits take
_LARGEST_BLUR = 50  # wider, the kernel's 15-bit weights are too coarse


@dataclass
class Habit:
    """Whether the code has asked for several views of one image, and so will again."""

    has_many_views: bool = False


class Source:
    """One stored image. Its first view decodes only what it shows; more views share one decode."""

    def __init__(
        self, stored: bytes | np.ndarray, size: tuple[int, int], field: str, habit: Habit
    ) -> None:
        """`stored` is a file's bytes, or RGB pixels that nobody changes."""
        self.size, self._field, self._habit = size, field, habit
        self._data = stored if isinstance(stored, bytes) else b""
        self._pixels = None if isinstance(stored, bytes) else stored
        self._is_read = self._pixels is not None
        self.fault: str | None = None
        self.images: list[weakref.ref[Image.Image]] = []

    def render(self, view: native.View[int], out: np.ndarray, **style: Unpack[Style]) -> None:
        if self._pixels is None and (self._is_read or self._habit.has_many_views):
            self._habit.has_many_views = True
            try:
                self._pixels = native.open_pixels(self._data, self.size)
            except DataError as error:
                if self._is_read:  # else the verdict would depend on the samples before this one
                    raise self._failure(error) from None
        self._is_read = True
        if self._pixels is not None:
            native.render_pixels(self._pixels, view, out, **style)
        elif failed := native.render(self._data, [0], [len(self._data)], view, out, [0], **style):
            raise self._failure(failed[0])

    def whole(self) -> Image.Image | None:
        """As Pillow holds it, where that is the first and so perhaps the only need."""
        if self._is_read:
            return None
        self._is_read = True
        try:
            return native.open_image(self._data)
        except DataError as error:
            raise self._failure(error) from None

    def settle(self) -> None:
        """Make the images that are still in use, and raise DataError if the file is damaged."""
        while self.images:
            reference = self.images.pop()
            if (image := reference()) is not None:
                if type(image) is DeferredImage:
                    image.load()
                for name in "_source", "_look", "_levels":
                    delattr(image, name)
        if self.fault:  # also if the user's code caught it
            raise DataError(self.fault)
        self.whole()

    def _failure(self, cause: object) -> DataError:
        self.fault = f"field {self._field!r} cannot be decoded: {cause}"
        return DataError(self.fault)


class Look(NamedTuple):
    """What an image shows of its source."""

    view: native.View[int]
    size: tuple[int, int]
    filter: int = native.FILTERS.index("bilinear")
    fill: int = 0
    edits: np.ndarray = _NO_EDITS

    @classmethod
    def whole(cls, size: tuple[int, int]) -> "Look":
        return cls(native.resized_view(size, size), size)

    @classmethod
    def of_rows(cls, drawing: Drawing) -> list["Look"]:
        views, table = drawing.views.table().tolist(), drawing.edits.table
        counts = np.count_nonzero(table[:, :, 0], axis=1).tolist()
        rows = zip(views, *drawing.size.tolist(), drawing.filters.tolist(), counts, strict=True)
        return [
            cls(native.View(*view), (width, height), filter, drawing.fill, table[row, :count])
            for row, (view, width, height, filter, count) in enumerate(rows)
        ]

    @property
    def is_whole(self) -> bool:
        return not len(self.edits) and self.view == native.resized_view(self.size, self.size)

    @property
    def is_crop(self) -> bool:
        """Whether it is a box of the source as it is, apart from flips."""
        view = self.view
        is_kept = view[4:6] == view[6:8] == view[10:12] and view[8:10] == (0, 0)
        return is_kept and not len(self.edits)

    def then(self, edits: np.ndarray, size: tuple[int, int]) -> "Look":
        return self._replace(size=size, edits=np.concatenate([self.edits, edits]))

    def edited(self, kind: Edit, *values: float, size: tuple[int, int] | None = None) -> "Look":
        edit = np.zeros((1, native.EDIT_LENGTH))
        edit[0, : 1 + len(values)] = kind, *values
        return self.then(edit, size or self.size)

    def cropped(self, left: int, top: int, width: int, height: int) -> "Look":
        view, size = self.view, (width, height)
        right, bottom = view.out_w - left - width, view.out_h - top - height
        if len(self.edits) or min(left, top, right, bottom) < 0:
            return self.edited(Edit.WINDOW, left, top, *size, size=size)
        x, y = right if view.flip_x & FLIPPED else left, bottom if view.flip_y & FLIPPED else top
        if self.is_crop:
            parts = (view.crop_x + x, view.crop_y + y, *size, *size, 0, 0)
        else:
            parts = (*view[2:8], view.window_x + x, view.window_y + y)
        return self._replace(view=native.View(*view[:2], *parts, *size, *view[12:]), size=size)

    def resized(self, size: tuple[int, int], filter: int) -> "Look":
        if not self.is_crop:
            return self.edited(Edit.RESIZE, *size, filter, size=size)
        flips = (FLIPPED | MIRRORED if flip & FLIPPED else 0 for flip in self.view[12:])
        return Look(native.View(*self.view[:6], *size, 0, 0, *size, *flips), size, filter)

    def flipped(self, across: int, down: int) -> "Look":
        if len(self.edits):
            return self.edited(Edit.FLIP, across, down)
        flips = self.view.flip_x ^ across * FLIPPED, self.view.flip_y ^ down * FLIPPED
        return self._replace(view=native.View(*self.view[:12], *flips))


class DeferredImage(Image.Image):
    """An RGB image without pixels as yet. Whatever touches them turns it into a plain `Image`.

    So every method that is not overridden here is Pillow's own, on real pixels.
    """

    def __init__(self, source: Source, look: Look) -> None:
        super().__init__()
        self._mode, self._size = "RGB", look.size
        self._source, self._look = source, look
        self._levels: bytes | None = None
        source.images.append(weakref.ref(self))

    @staticmethod
    def of(image: Image.Image) -> "DeferredImage":
        """An RGB image as it is now."""
        if isinstance(image, DeferredImage):
            return image
        source = Source(np.asarray(image), image.size, "", Habit())
        deferred = DeferredImage(source, Look.whole(image.size))
        deferred.info = image.info.copy()
        return deferred

    def _showing(self, look: Look) -> "DeferredImage":
        image = DeferredImage(self._source, look)
        image.info = self.info.copy()
        return image

    def _render(self, out: np.ndarray, **style: Unpack[Style]) -> None:
        view, _, filter, fill, edits = self._look
        style |= {"filter": native.FILTERS[filter], "fill": fill, "edits": edits[None]}
        self._source.render(view, out, **style)

    def load(self) -> Any:
        whole = self._source.whole() if self._look.is_whole else None
        made = whole or Image.frombytes("RGB", self.size, self._levels or _packed(self).data)  # type: ignore[arg-type]
        self.im, self._size = made.im, made.size
        return self.load()

    @property
    def im(self) -> Any:
        self.load()
        return self.im

    @im.setter
    def im(self, pixels: Any) -> None:
        self._im, self.__class__ = pixels, Image.Image  # type: ignore[assignment]

    def close(self) -> None:
        self.im = None
        self.close()

    def __eq__(self, other: object) -> bool:
        self.load()
        return self == other

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)

    def tobytes(self, encoder_name: str = "raw", *args: Any) -> bytes:
        """The way to numpy and torch, which need none of Pillow's own layout."""
        if encoder_name != "raw" or args:
            return Image.Image.tobytes(self, encoder_name, *args)
        self._levels = self._levels or _packed(self).tobytes()
        return self._levels

    def copy(self) -> Image.Image:
        return DeferredImage._showing(self, self._look)

    __copy__ = copy

    def convert(self, mode: str | None = None, *args: Any, **options: Any) -> Image.Image:
        if mode == "RGB" and not (args or options):
            return self.copy()
        return Image.Image.convert(self, mode, *args, **options)

    def crop(self, box: Any = None) -> Image.Image:
        if isinstance(box, tuple | list) and len(box) == 4 and all(map(_is_modest, box)):
            left, top, right, bottom = (round(each) for each in box)
            if _is_size(right - left, bottom - top):
                return DeferredImage._showing(
                    self, self._look.cropped(left, top, right - left, bottom - top)
                )
        return Image.Image.crop(self, box)

    def resize(
        self, size: Any, resample: Any = None, box: Any = None, reducing_gap: float | None = None
    ) -> Image.Image:
        chosen = Image.Resampling.BICUBIC if resample is None else resample
        is_plain = box is None and reducing_gap is None and isinstance(chosen, int)
        if is_plain and chosen in _FILTERS and isinstance(size, tuple | list) and _is_size(*size):
            wanted = int(size[0]), int(size[1])
            if wanted == self.size:
                return self.copy()
            return DeferredImage._showing(self, self._look.resized(wanted, _FILTERS[chosen]))
        return Image.Image.resize(self, size, resample, box, reducing_gap)

    def transpose(self, method: Image.Transpose) -> Image.Image:
        if isinstance(method, int) and method in _FLIPS:
            return DeferredImage._showing(self, self._look.flipped(*_FLIPS[method]))
        return Image.Image.transpose(self, method)

    def filter(self, filter: Any) -> Image.Image:
        radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
        if isinstance(radius, int | float) and 0 < radius < _LARGEST_BLUR:
            return DeferredImage._showing(self, self._look.edited(Edit.PILLOW_BLUR, radius))
        return Image.Image.filter(self, filter)


def _packed(image: DeferredImage) -> np.ndarray:
    levels = np.empty((image.height, image.width, 3), np.uint8)
    DeferredImage._render(image, levels, planar=False)  # another thread may have made it plain
    return levels


def _is_modest(number: object) -> bool:
    return isinstance(number, int | float | np.integer) and abs(float(number)) < _FARTHEST


def _is_size(*sides: object) -> bool:
    whole = [int(side) for side in sides if isinstance(side, int | np.integer)]
    is_pair = len(whole) == len(sides) == 2 and all(0 < side < 2**16 for side in whole)
    return is_pair and whole[0] * whole[1] <= _MOST_PIXELS
