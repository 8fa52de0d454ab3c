"""RandAugment for pictures whose label needs all of their ink."""

import math
import random

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_MOST_MAGNITUDE = 30
_OPERATIONS_DRAWN = 2

# RandAugment's operations. Each takes a strength from -1 to 1; a move also takes the canvas's size.
_MOVES = (
    lambda s, w, h: ((1, 0.3 * s, 0), (0, 1, 0)),
    lambda s, w, h: ((1, 0, 0), (0.3 * s, 1, 0)),
    lambda s, w, h: ((1, 0, int(150 / 331 * w * s)), (0, 1, 0)),
    lambda s, w, h: ((1, 0, 0), (0, 1, int(150 / 331 * h * s))),
    lambda s, w, h: _turn(math.radians(30 * s)),
)
_TONES = (
    lambda image, s: image,
    lambda image, s: image,  # saturation, which grey does not have
    lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * s),
    lambda image, s: ImageOps.posterize(image, 8 - round(4 * abs(s))),
    lambda image, s: _solarized(image, int(255 * (1 - abs(s)))),
    lambda image, s: ImageOps.autocontrast(image),
    lambda image, s: ImageOps.equalize(image),
)


def augment_ink(image: Image.Image, magnitude: int) -> Image.Image:
    """Apply two of RandAugment's operations to light ink on black, keeping it on the canvas."""
    move, tones = np.eye(3), []
    for _ in range(_OPERATIONS_DRAWN):
        number = random.randrange(len(_MOVES) + len(_TONES))
        strength = random.choice((-1, 1)) * magnitude / _MOST_MAGNITUDE
        if number < len(_MOVES):
            move = np.array([*_MOVES[number](strength, *image.size), (0, 0, 1)]) @ move
        else:
            tones.append((_TONES[number - len(_MOVES)], strength))
    if (move != np.eye(3)).any():
        image = _moved_within(image, move)
    for tone, strength in tones:
        image = tone(image, strength)
    return image


def _solarized(image: Image.Image, threshold: int) -> Image.Image:
    """Invert the bright levels, but only down to grey: full inversion would erase solid ink."""
    return image.point([v if v < threshold else max(255 - v, 128) for v in range(256)])


def _turn(angle: float) -> tuple[tuple[float, ...], ...]:
    return (math.cos(angle), -math.sin(angle), 0), (math.sin(angle), math.cos(angle), 0)


def _moved_within(image: Image.Image, move: np.ndarray) -> Image.Image:
    """Move the ink about its centre, then shrink it and push it back as far as it must be."""
    if (box := image.getbbox()) is None:
        return image
    canvas, (start, end) = np.array(image.size), np.reshape(box, (2, 2))
    centre, reach = (start + end) / 2, np.abs(move[:2, :2]) @ (end - start) / 2
    scale = min(1, *(canvas / 2 / reach))
    target = np.clip(centre + move[:2, 2], scale * reach, canvas - scale * reach)
    back = np.linalg.inv(scale * move[:2, :2])
    matrix = np.column_stack([back, centre - back @ target]).ravel().tolist()
    # Where the ink shrinks, nearest neighbours would step over thin strokes.
    resampling = Image.Resampling.BILINEAR if scale < 1 else Image.Resampling.NEAREST
    return image.transform(image.size, Image.Transform.AFFINE, matrix, resampling)
