"""PIL images that note what is done to them, and get their pixels when those are touched.

Such an image is a `PIL.Image.Image` and no subclass, since torchvision and users' code go by the
exact type. Until it has pixels, attributes of its own hide some of its methods.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, Unpack

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.errors import DataError
from wdsload.native.renditions import Style
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.deferred.methods import NOTED_METHODS

Family = list["weakref.ref[Image.Image]"]  # all images that were made from one


@dataclass
class Habit:
    """Whether the code has asked for several views of one image, and so will again."""

    has_many_views: bool = False


class StoredImage:
    """One file. Its first view decodes only what it shows; more views share one decode."""

    def __init__(self, data: bytes, size: tuple[int, int], field: str, habit: Habit) -> None:
        self.size, self._data, self._field, self._habit = size, data, field, habit
        self._pixels: np.ndarray | None = None
        self._is_read = False
        self.fault: str | None = None
        self.family: Family = []

    def showing(self, look: Look) -> Image.Image:
        return _new_image(Sight(self, look), self.family, {})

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
        make_images(self.family)
        if self.fault:  # also if the user's code caught it
            raise DataError(self.fault)
        self.whole()

    def _failure(self, cause: object) -> DataError:
        self.fault = f"field {self._field!r} cannot be decoded: {cause}"
        return DataError(self.fault)


class Sight(NamedTuple):
    """An image's pixels, in a form that never changes. An array as the origin is RGB."""

    origin: StoredImage | np.ndarray
    look: Look

    @classmethod
    def of(cls, levels: np.ndarray) -> "Sight":
        return cls(levels, Look.whole(levels.shape[1::-1]))

    def render(self, out: np.ndarray, **style: Unpack[Style]) -> None:
        origin, look = self
        style |= {
            "filter": native.FILTERS[look.filter],
            "fill": look.fill,
            "edits": look.edit_table,
        }
        if isinstance(origin, StoredImage):
            origin.render(look.view, out, **style)
        else:
            native.render_pixels(origin, look.view, out, **style)

    def levels(self) -> np.ndarray:
        """[height, width, 3]"""
        if isinstance(self.origin, np.ndarray) and self.look.is_whole:
            return self.origin
        levels = np.empty((*self.look.size[::-1], 3), np.uint8)
        self.render(levels, planar=False)
        return levels


class PendingPixels:
    """Lies where Pillow keeps an image's pixels, and has the methods that hide Pillow's.

    It holds the image's attributes but not the image, so that one which is dropped is never made.
    """

    __slots__ = "_attributes", "_family", "_is_shared", "_watch", "sight"
    readonly = 0  # Pillow asks the pixels

    def __init__(self, image: Image.Image, sight: Sight, family: Family) -> None:
        self.sight, self._family, self._is_shared = sight, family, False
        self._attributes = attributes = vars(image)
        self._watch: object = weakref.ref(image, self._leave)
        family.append(weakref.ref(image))
        for name, method in _METHODS.items():
            attributes[name] = MethodType(method, self)
        attributes["_im"] = self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`Image.im` tests the type of the pixels before it fetches them, even without `load`."""
        self.made()
        return PendingPixels

    @property
    def is_pending(self) -> bool:
        return (pixels := self._attributes["_im"]) is self or pixels is None

    def noted(self, note: Callable[..., Look | None], /, *args: Any, **options: Any) -> Any:
        """A new image with the look that `note` makes of this one's, or None if it makes none."""
        origin, look = self.shared()
        if (changed := note(look, *args, **options)) is None:
            return None
        return self.relative(origin, changed)

    def relative(self, origin: StoredImage | np.ndarray, look: Look) -> Image.Image:
        return _new_image(Sight(origin, look), self._family, self._attributes["info"].copy())

    @property
    def repeats(self) -> bool:
        """Whether a further result would do the edits that an earlier one does."""
        return self._is_shared and bool(self.sight.look.edits)

    def shared(self) -> Sight:
        """For another result to build on. Edits that a second one needs too are done once."""
        if self.repeats:
            self.levels()
        self._is_shared = True
        return self.sight

    def levels(self) -> np.ndarray:
        """They are the image's origin from now on."""
        self.sight = Sight.of(levels := self.sight.levels())
        return levels

    def made(self) -> Image.Image:
        """Give the image its pixels and Pillow's methods. Returns a twin, as it may be gone."""
        if self.is_pending:
            origin, look = self.sight
            whole = origin.whole() if isinstance(origin, StoredImage) and look.is_whole else None
            made = whole or Image.frombytes("RGB", look.size, self.levels().data)  # type: ignore[arg-type]
            self._attributes.update(_im=made.im, _size=made.size)
        self._leave()
        twin = object.__new__(Image.Image)
        twin.__dict__ = self._attributes
        return twin

    def _leave(self, dropped: object = None) -> None:
        """Break the cycles, so that memory is freed at once."""
        attributes, self._watch = self._attributes, None
        for name in _METHODS:
            attributes.pop(name, None)
        if attributes["_im"] is self:
            attributes["_im"] = None


def _noting(name: str, note: Callable[..., Look | None]) -> Callable[..., Any]:
    def method(pending: PendingPixels, /, *args: Any, **options: Any) -> Any:
        image = pending.noted(note, *args, **options) if pending.is_pending else None
        return image or getattr(pending.made(), name)(*args, **options)

    return method


def _load(pending: PendingPixels) -> Any:
    return pending.made().load()


def _tobytes(pending: PendingPixels, /, *args: Any, **options: Any) -> bytes:
    """The way to numpy and torch, which need none of Pillow's own layout."""
    if pending.is_pending and not (args or options):
        return pending.levels().tobytes()
    return pending.made().tobytes(*args, **options)


_METHODS: dict[str, Any] = {name: _noting(name, note) for name, note in NOTED_METHODS.items()}
_METHODS |= {"load": _load, "tobytes": _tobytes}


def _new_image(sight: Sight, family: Family, info: dict[Any, Any]) -> Image.Image:
    image = Image.Image()
    image._mode, image._size, image.info = "RGB", sight.look.size, info
    PendingPixels(image, sight, family)
    return image


def pending_pixels(value: object) -> PendingPixels | None:
    """Those of a deferred image; None for any other value."""
    pixels = value._im if type(value) is Image.Image else None
    return pixels if type(pixels) is PendingPixels else None  # type: ignore[comparison-overlap]


def is_rgb(value: object) -> bool:
    return isinstance(value, Image.Image) and value.mode == "RGB" and min(value.size) > 0


def deferred(value: Any, family: Family) -> Any:
    """For an RGB image that has pixels, a deferred copy in `family`. Any other value as it is."""
    if pending_pixels(value) or not is_rgb(value):
        return value
    return _new_image(Sight.of(np.asarray(value)), family, value.info.copy())


def make_images(family: Family) -> None:
    """Give pixels to those that are still in use."""
    while family:
        if (image := family.pop()()) is not None and "load" in vars(image):
            image.load.__self__.made()  # type: ignore[attr-defined]
