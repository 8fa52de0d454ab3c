"""Load the C kernel, or remember why it is missing."""

import functools
import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

import PIL

if TYPE_CHECKING:
    from wdsload.native import _kernel as kernel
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
    except ModuleNotFoundError:
        return f"it was not built. For the fast path, {HOW_TO_BUILD}"
    except ImportError as error:
        return f"it does not load ({error}). For the fast path, {HOW_TO_BUILD}"
    return None


def _borrow_libwebp() -> bool:
    try:
        pillow_webp = importlib.import_module("PIL._webp")
    except ImportError:
        return False
    return kernel.borrow_libwebp(os.fsencode(pillow_webp.__file__ or ""))


why_missing = _load()
_formats = ["jpeg", "png", "webp"] if why_missing is None and _borrow_libwebp() else ["jpeg", "png"]


def available() -> bool:
    """Whether the C kernel is in use."""
    return why_missing is None


def describe() -> dict[str, Any]:
    """The instruction set, library versions and formats of the kernel, or why it is missing."""
    built = available()
    return {
        "available": built,
        "why_missing": why_missing,
        "isa": kernel.isa() if built else None,
        "libjpeg_turbo": kernel.LIBJPEG_TURBO if built else None,
        "pillow": PIL.__version__,
        "formats": list(_formats) if built else [],
    }


def warn_if_missing() -> None:
    """Say how to get the fast path, once per process."""
    if not available():
        _warn()


@functools.cache
def _warn() -> None:
    logging.getLogger("wdsload").warning(
        "Images go through Pillow, several times slower than wdsload's C kernel, because %s.",
        why_missing,
    )
