"""Load the C kernel, or remember why it is missing."""

import contextlib
import functools
import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

import PIL

if TYPE_CHECKING:
    import wdsload.native._kernel as kernel
else:
    kernel = None

HOW_TO_BUILD = (
    "install a C compiler and libjpeg-turbo's headers (Debian: apt install gcc libjpeg-dev), "
    "then install wdsload again with pip's --no-cache-dir --force-reinstall --no-deps"
)


def _load() -> str | None:
    """Import the kernel. Returns why that failed, with the way out."""
    global kernel
    if os.environ.get("WDSLOAD_NO_KERNEL", "0") not in ("", "0"):
        return "WDSLOAD_NO_KERNEL is set. For the fast path, unset it"
    try:
        kernel = importlib.import_module("wdsload.native._kernel")
        kernel.follow_pillow(tuple(map(int, PIL.__version__.split(".")[:2])) >= (13, 1))
    except ModuleNotFoundError:
        return f"it was not built. For the fast path, {HOW_TO_BUILD}"
    except (ImportError, AttributeError) as error:  # the second, if it is from an older checkout
        return f"it does not load ({error}). For the fast path, {HOW_TO_BUILD}"
    return None


def _borrow_libraries() -> list[str]:
    """Let the kernel use libraries that other packages bring. Returns the formats it can decode."""
    formats = ["jpeg"]
    for format, module, borrow in (
        ("png", "deflate._deflate", kernel.borrow_libdeflate),
        ("webp", "PIL._webp", kernel.borrow_libwebp),
    ):
        with contextlib.suppress(ImportError):
            if borrow(os.fsencode(importlib.import_module(module).__file__ or "")):
                formats.append(format)
    return formats


why_missing = _load()
_formats = [] if why_missing else _borrow_libraries()


def available() -> bool:
    """Whether the C kernel is in use."""
    return why_missing is None


def describe() -> dict[str, Any]:
    """The instruction set, library versions and formats of the kernel, or why it is missing.

    `jpeg_huffman` says whose decoder reads JPEGs, and `why_slower` what a built kernel lacks.
    """
    built = available()
    return {
        "available": built,
        "why_missing": why_missing,
        "why_slower": _why_slower() if built else None,
        "isa": kernel.isa() if built else None,
        "libjpeg_turbo": kernel.LIBJPEG_TURBO if built else None,
        "jpeg_huffman": ("wdsload" if kernel.jpeg_hook_works() else "libjpeg") if built else None,
        "pillow": PIL.__version__,
        "formats": list(_formats) if built else [],
    }


def _why_slower() -> str | None:
    if not kernel.jpeg_hook_works():
        return (
            "JPEGs go through libjpeg's slower Huffman decoder, because ours failed its self-test "
            "with this libjpeg. For the fast path, build wdsload with libjpeg-turbo 2.1 to 3.2"
        )
    if "png" not in _formats:
        return (
            "PNGs go through Pillow, because the package deflate is missing or hides libdeflate. "
            "For the fast path, run pip install --force-reinstall deflate==0.9.0"
        )
    return None


def warn_if_missing() -> None:
    """Say how to get the fast path, once per process."""
    if not available():
        slower = "Images go through Pillow, several times slower than wdsload's C kernel"
        _warn(f"{slower}, because {why_missing}.")
    elif cause := _why_slower():
        _warn(f"{cause}.")


@functools.cache
def _warn(message: str) -> None:
    logging.getLogger("wdsload").warning(message)
