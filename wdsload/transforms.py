"""Image and text transforms that torchvision lacks. Sizes are (width, height).

None draws random numbers and all are thread-safe, so they may run with `threads=True`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import probe
from wdsload.native.reference import flatten

if TYPE_CHECKING:
    from tokenizers import Tokenizer

__all__ = ["character_tokenizer", "concatenate", "cover_and_crop", "fit_and_center"]


def fit_and_center(
    image: Image.Image, size: tuple[int, int], *, fill: int = 0, grey: bool = False
) -> Image.Image:
    """Resize (bilinear) so that all of the image fits `size`, and centre it on the level `fill`."""
    width, height = size
    fitted_width, fitted_height = height * image.width // image.height, height
    if fitted_width > width:
        fitted_width, fitted_height = width, width * height // fitted_width
    fitted = max(fitted_width, 1), max(fitted_height, 1)
    left, top = (width - fitted[0]) // 2, (height - fitted[1]) // 2
    view = native.resized_view(image.size, fitted, (-left, -top), size)
    out = np.empty((height, width) if grey else (height, width, 3), np.uint8)
    native.render_pixels(
        _pixels(image), view, out, channels=1 if grey else 3, planar=False, fill=fill
    )
    return Image.fromarray(out)


def cover_and_crop(
    image: bytes | Image.Image | np.ndarray,
    size: tuple[int, int],
    *,
    scale: float = 1 / 255,
    bias: float = 0.0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Resize so that the image just covers `size`, and cut out the centre.

    Enlarging is by Lanczos, shrinking by area. `image` is a file's bytes (fastest), a PIL image
    or a uint8 array [H,W,3]. The result is float32 [3,H,W] of `level * scale + bias`.
    """
    if out is None:
        out = np.empty((3, size[1], size[0]), np.float32)
    if isinstance(image, Image.Image | np.ndarray):
        pixels = _pixels(image)
        view, resampling = covering_view(pixels.shape[1], pixels.shape[0], size)
        native.render_pixels(pixels, view, out, filter=resampling, scale=scale, bias=bias)
        return out
    width, height, _ = probe("jpg", image)  # any image format: the content decides
    if not width:
        return cover_and_crop(native.open_image(image), size, scale=scale, bias=bias, out=out)
    view, resampling = covering_view(width, height, size)
    start, length = np.array([0]), np.array([len(image)])
    failures = native.render(
        image,
        start,
        length,
        np.array([view]),
        out,
        start,
        filter=resampling,
        scale=scale,
        bias=bias,
    )
    if failures:
        raise DataError(failures[0])
    return out


def covering_size(width: int, height: int, size: tuple[int, int]) -> tuple[int, int]:
    """The least size of this shape that covers `size`, with sides rounded half up."""
    # The factor is wanted / had. Integers keep a side that lands on a half from rounding down.
    wanted, had = (size[0], width) if size[0] * height >= size[1] * width else (size[1], height)
    return (2 * width * wanted + had) // (2 * had), (2 * height * wanted + had) // (2 * had)


def covering_view(width: int, height: int, size: tuple[int, int]) -> tuple[native.View[int], str]:
    resized = covering_size(width, height, size)
    left, top = (resized[0] - size[0]) // 2, (resized[1] - size[1]) // 2
    view = native.resized_view((width, height), resized, (left, top), size)
    return view, "lanczos" if size[0] > width or size[1] > height else "area"


def _pixels(image: Image.Image | np.ndarray) -> np.ndarray:
    if isinstance(image, Image.Image) and (
        image.mode not in ("RGB", "L") or image.has_transparency_data
    ):
        image = flatten(image)
    return np.asarray(image)


def character_tokenizer(
    vocabulary: Sequence[str],
    *,
    start: str | None = None,
    end: str | None = None,
    pad: str | None = None,
    unknown: str | None = None,
) -> "Tokenizer":
    """A tokenizer that gives each character its position in `vocabulary`.

    `start`, `end`, `pad` and `unknown` name symbols of the vocabulary. Without `unknown`, a
    character outside the vocabulary is an error.
    """
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

    ids = {symbol: at for at, symbol in reversed(list(enumerate(vocabulary)))}
    for symbol in start, end, pad, unknown:
        if symbol is not None and symbol not in ids:
            raise UsageError(f"{symbol!r} is not in the vocabulary.")
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=unknown or "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    # Templates give spaces and colons a meaning, so the two symbols go by plain names there.
    marks = {name: symbol for name, symbol in (("start", start), ("end", end)) if symbol}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("start", "$A", "end") if piece == "$A" or piece in marks],
        special_tokens=[
            {"id": name, "ids": [ids[symbol]], "tokens": [symbol]} for name, symbol in marks.items()
        ],
    )
    if pad is not None:
        tokenizer.enable_padding(pad_id=ids[pad], pad_token=pad)
    return tokenizer


def concatenate(
    *names: str, pad: Mapping[str, float] | None = None
) -> Callable[[list[dict[str, Any]]], dict[str, Any]]:
    """A `merge` for `pack_sequences`: join these values along their first axis, and pad them.

    `pad` has each name's padding: by default 0, and -100 for "labels", which each document's first
    label becomes too. It adds "position_ids" and "cu_seqlens". Other values become lists.
    """
    from wdsload.common.concatenation import Concatenation

    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError('concatenate takes names, as in concatenate("input_ids", "labels").')
    pad = {} if pad is None else pad
    if not isinstance(pad, Mapping) or not all(
        name in names and isinstance(value, int | float | np.number) for name, value in pad.items()
    ):
        raise UsageError(f"pad maps some of {list(names)} to numbers, unlike {pad!r}.")
    return Concatenation(names, pad)
