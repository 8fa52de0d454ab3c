"""timm's NaFlex resizes, which fill a number of patches, for many images at once."""

from dataclasses import dataclass

import numpy as np

from wdsload.ops.vision.chains.geometry import Draw, Views, random_corner

_PRECISION, _LARGEST_FACTOR = 1e-5, 100.0
_FIRST_ATTEMPT = 200  # past the number that picks the filter


@dataclass(frozen=True)
class ToSequence:
    """The largest size of about the image's shape that has at most `length` whole patches."""

    patch: tuple[int, int]
    length: int
    most_factor: float

    def apply(self, views: Views, draw: Draw) -> None:
        views.resize(self.rounded(views.crop * self.factor(views)))

    def factor(self, views: Views) -> np.ndarray:
        """By timm's own halving, since its last digits decide some sizes."""
        sides, patch = views.crop.astype(float), np.array(self.patch, float)[:, None]
        low = np.full(sides.shape[1], _PRECISION / 10)
        high, gap = np.full_like(low, _LARGEST_FACTOR), _LARGEST_FACTOR
        while gap >= _PRECISION:
            middle, gap = (low + high) / 2, gap / 2
            across, down = np.ceil(sides * middle / patch)
            fits = across * down <= self.length
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return np.minimum(low, self.most_factor)

    def rounded(self, sizes: np.ndarray) -> np.ndarray:
        patch = np.array(self.patch)[:, None]
        return np.ceil(sizes / patch).clip(1) * patch


@dataclass(frozen=True)
class CropToSequence:
    """A random crop, whose ratio is drawn relative to its image's. If none fits, it is whole."""

    resize: ToSequence
    scale: tuple[float, float]
    log_ratio: tuple[float, float]
    attempts: int
    shrinking: tuple[float, float] | None  # a last factor for both sides

    def apply(self, views: Views, draw: Draw) -> None:
        def between(bounds: tuple[float, float], which: int, rows: np.ndarray) -> np.ndarray:
            return bounds[0] + draw(which, rows) * (bounds[1] - bounds[0])

        crop, rows = views.image.copy(), np.arange(views.image.shape[1])
        pending = rows
        for which in range(_FIRST_ATTEMPT, _FIRST_ATTEMPT + 2 * self.attempts, 2):
            image = views.image[:, pending]
            area = image[0] * image[1] * between(self.scale, which, pending)
            ratio = image[0] / image[1] * np.exp(between(self.log_ratio, which + 1, pending))
            size = np.rint(np.sqrt([area * ratio, area / ratio])).astype(np.int64)
            fits = ((size > 0) & (size <= image)).all(0)
            crop[:, pending[fits]] = size[:, fits]
            if not len(pending := pending[~fits]):
                break
        corner = random_corner(views.image - crop, draw)
        views.crop_at, views.crop = views.unflipped(corner, crop), crop
        sizes = crop * self.resize.factor(views)
        if self.shrinking:
            sizes *= between(self.shrinking, 2, rows).clip(0, 1)
        views.resize(self.resize.rounded(sizes))
