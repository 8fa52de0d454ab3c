from collections.abc import Sequence
from typing import Any

import numpy as np

_Buffer = bytes | bytearray | memoryview | np.ndarray
# Filter number, channels, planar, fill, fast_scale, three scales, three biases.
_Options = tuple[Any, ...]

LIBJPEG_TURBO: str

class BadImage(Exception): ...

def isa() -> str: ...
def use_isa(name: str, /) -> bool: ...
def borrow_libwebp(path: bytes, /) -> bool: ...
def borrow_libdeflate(path: bytes, /) -> bool: ...
def jpeg_hook_works() -> bool: ...
def gather(
    sources: Sequence[int | _Buffer],
    source: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    checksums: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
    status: np.ndarray,
    /,
) -> None: ...

# None, as a cause or a result, stands for a format that the kernel leaves to Pillow.
def render(
    data: _Buffer,
    offsets: np.ndarray,
    sizes: np.ndarray,
    views: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
    options: _Options,
    /,
) -> dict[int, str | None]: ...
def render_pixels(
    pixels: np.ndarray, view: np.ndarray, out: np.ndarray, options: _Options, /
) -> None: ...
def decode(data: _Buffer, trim: bool, /) -> tuple[int, int, bytes] | None: ...
def check(data: _Buffer, decode: bool, /) -> tuple[int, int] | None: ...
def tile_jpeg(data: _Buffer, interval: int, /) -> bytes | None: ...
