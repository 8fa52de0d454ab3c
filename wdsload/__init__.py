"""Fast, exact, resumable loading of webdataset tar shards.

Names load on first use, so that commands which need no torch start without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wdsload.errors import (
    DataError,
    Error,
    OutageError,
    StageError,
    StateError,
    StorageError,
    UsageError,
    WorkerError,
)

if TYPE_CHECKING:
    from wdsload import decoders, recipes, transforms
    from wdsload.loader import Loader
    from wdsload.ops.decode.video import Video
    from wdsload.ops.vision.compile import compile
    from wdsload.pipeline import Pipeline, blend, mix, open
    from wdsload.write.writer import ShardWriter

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "Error",
    "Loader",
    "OutageError",
    "Pipeline",
    "ShardWriter",
    "StageError",
    "StateError",
    "StorageError",
    "UsageError",
    "Video",
    "WorkerError",
    "blend",
    "compile",
    "decoders",
    "mix",
    "open",
    "recipes",
    "transforms",
]

_HOMES = {
    "Loader": "loader",
    "Pipeline": "pipeline",
    "ShardWriter": "write.writer",
    "Video": "ops.decode.video",
    "blend": "pipeline",
    "compile": "ops.vision.compile",
    "mix": "pipeline",
    "open": "pipeline",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"wdsload.{_HOMES[name]}"), name)
    if name in ("decoders", "recipes", "transforms", "lightning"):
        return importlib.import_module(f"wdsload.{name}")
    raise AttributeError(f"module 'wdsload' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
