"""The checks that every recipe starts with."""

import contextlib
import difflib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format.manifest import MANIFEST_NAME
from wdsload.pipeline import Pipeline
from wdsload.pipeline import open as open_shards
from wdsload.storage import urls

T = TypeVar("T")
Url = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_OPEN_OPTIONS = ("storage_options", "cache_dir", "cache_size", "on_error")


def parsed_file(packed: Pipeline, name: str, parse: Callable[[str], T]) -> T:
    """A file that the packer stored beside the shards."""
    data = packed.read_file(name)
    try:
        return parse(data.decode())
    except Exception as error:  # tokenizers raises no narrower kind
        raise DataError(
            f"The dataset's {name} is damaged ({error!r:.200}). Copy it again, or pack again."
        ) from error


def open_source(
    recipe: Any, url: Url, split: str, options: dict[str, Any], *, needs: str | None = None
) -> tuple[Pipeline, Pipeline]:
    """Open `url`, and the packed dataset whose metadata has what the recipe `needs`.

    The two differ where `url` names tars: their manifest lies in the folder that holds them.
    """
    source = recipe.__name__
    for name in options.keys() - _OPEN_OPTIONS:
        known = [*recipe.__kwdefaults__, *_OPEN_OPTIONS]
        nearest = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {', '.join(known)}."
        raise UsageError(f"recipes.{source} has no option {name!r}. {advice}")
    data = packed = open_shards(url, split=split, **options)
    if needs and not data.metadata:
        with contextlib.suppress(NotFoundError):
            manifest = urls.join(urls.parent(urls.expand(url)[0]), MANIFEST_NAME)
            packed = open_shards(manifest, split=split, **options)
    packed_as = packed.metadata.get("source", source)
    if packed_as != source:
        raise UsageError(
            f"recipes.{source} loads what `wdsload pack {source}` wrote, "
            f"but this dataset was packed as {packed_as}."
        )
    if needs and needs not in packed.metadata:
        raise UsageError(
            f"recipes.{source} needs {needs!r} from the dataset's {MANIFEST_NAME}. "
            f"Give it the folder that `wdsload pack {source}` wrote."
        )
    return data, packed
