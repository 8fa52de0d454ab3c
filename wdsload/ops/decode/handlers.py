"""Take webdataset's decoders as they are given, but keep them from unpickling unasked."""

import copy
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from wdsload.errors import UsageError
from wdsload.format.media_headers import field_type

PICKLE_TYPES = frozenset({"pkl", "pickle", "pyd", "pth"})
_WEBDATASET = "webdataset.autodecode"
_UNPICKLERS = "torch_loads", "unpickle_loads"


def is_pickle(field: str) -> bool:
    while field.endswith(".gz"):
        field = field.removesuffix(".gz")
    return field_type(field) in PICKLE_TYPES


def is_decoder(given: Any) -> bool:
    """Whether it is a `webdataset.Decoder`. Whoever has one has imported webdataset."""
    return _WEBDATASET in sys.modules and isinstance(given, sys.modules[_WEBDATASET].Decoder)


def check_no_unpickler(given: Any) -> None:
    """Refuse webdataset's unpicklers, also where `handle_extension` ties them to another type."""
    inner = given.keywords.get("f", given.func) if isinstance(given, partial) else given
    name = getattr(inner, "__name__", None)
    if getattr(inner, "__module__", None) == _WEBDATASET and name in _UNPICKLERS:
        raise UsageError(
            f"webdataset's {name} unpickles, which runs code from the shard. If you trust the "
            "data, give it to decode(..., allow_pickle=True)."
        )


def without_pickles(decoder: Any) -> Any:
    """A copy of a `Decoder` that leaves pickles as bytes, also those that a handler uncovers."""
    guarded = copy.copy(decoder)
    guarded.handlers = []
    for handler in decoder.handlers:
        check_no_unpickler(handler)
        guarded.handlers += [_keep_pickle, handler]
    return guarded


def _keep_pickle(key: str, data: bytes) -> bytes | None:
    return data if field_type(key) in PICKLE_TYPES else None


@dataclass(frozen=True)
class WholeDecoder:
    """A `Decoder` as a handler. It has the last word on each field, as it has in webdataset."""

    decoder: Any

    def __call__(self, key: str, data: bytes) -> Any:
        field, only = key.removeprefix("."), self.decoder.only
        return self.decoder.decode1(field, data) if only is None or field in only else data
