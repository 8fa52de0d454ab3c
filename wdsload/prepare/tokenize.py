"""`tokenize`: add the ids of a text, from any of the ways in which a tokenizer may be given."""

import json
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from wdsload.common.arguments import whole
from wdsload.dataset import stored_facts
from wdsload.errors import StorageError, UsageError
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.names import check_name
from wdsload.spec.stages import Padding, Tokenize
from wdsload.storage.urls import redact

log = logging.getLogger("wdsload")

DEFAULT_LIMIT = 77
_NO_LIMIT = 10**6  # transformers marks "none" with a huge number
_SETTINGS = (
    *("pad_token", "model_max_length", "truncation_side", "padding_side"),
    "split_special_tokens",
)

Config = dict[str, Any]  # as in transformers' tokenizer_config.json


def tokenized(
    definition: Definition,
    name: str,
    given: Any,
    max_length: int | str | None,
    into: str,
    pad_to_max: bool,
    mask: str | None,
) -> Definition:
    """The stage has a copy of the tokenizer, with its settings where no argument replaces them."""
    check_order("tokenize", definition)
    check_name("tokenize", name, definition)
    if max_length not in (None, "model"):
        whole("max_length", max_length, 1)
    content, config = _load(given, partial(stored_facts.read_file, definition.branches[0].dataset))
    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except UnicodeError as error:
        raise UsageError(
            f"The tokenizer file {given!r} is not UTF-8 ({error}). Save it as UTF-8, or copy it "
            "again."
        ) from error
    except Exception as error:
        raise UsageError(f"{given!r} is not a tokenizer.json file: {error}") from error
    padding = _padding(tokenizer, config, max_length, pad_to_max)
    if hasattr(given, "backend_tokenizer"):  # it was left there by whatever call came last
        tokenizer.no_truncation()
    truncation = tokenizer.truncation or {}
    own = truncation.get("max_length")
    if max_length == "model":
        declared = config.get("model_max_length") or _NO_LIMIT
        max_length = int(declared) if declared < _NO_LIMIT else own or DEFAULT_LIMIT
    limit = own if max_length is None else int(max_length)
    if pad_to_max and limit is None:
        raise UsageError("pad_to_max needs a max_length.")
    if getattr(tokenizer.model, "dropout", None):
        log.warning("This tokenizer has dropout, which no seed governs, so its tokens vary by run.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = splits_special = bool(config.get("split_special_tokens"))
    if limit is not None:
        if limit < (special := tokenizer.num_special_tokens_to_add(False)):
            raise UsageError(f"max_length={limit} is less than the {special} special tokens.")
        side = config.get("truncation_side") or truncation.get("direction", "right")
        tokenizer.enable_truncation(limit, direction=side)
    width = limit if pad_to_max else None
    stage = Tokenize(name, tokenizer, splits_special, padding, into, mask, width)
    return definition.with_stage(f"tokenize({name!r}, max_length={limit}, into={into!r})", stage)


def _padding(
    tokenizer: Tokenizer, config: Config, max_length: int | str | None, pad_to_max: bool
) -> Padding:
    own = tokenizer.padding or {}
    side = config.get("padding_side") or own.get("direction")
    padding = Padding(_pad_id(tokenizer, config), side == "left")
    # transformers takes widths from each call, and leaves those of the last one in the tokenizer.
    if pad_to_max or config.keys() & {"tokenizer_class", "padding_side"}:
        return padding
    least = own.get("length") if max_length is None else None
    return padding._replace(least=least or 0, multiple=own.get("pad_to_multiple_of") or 1)


def _pad_id(tokenizer: Tokenizer, config: Config) -> int:
    named = config.get("pad_token")
    named = named.get("content") if isinstance(named, dict) else named
    if named is None and tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    ids = (tokenizer.token_to_id(token) for token in (named, "[PAD]", "<pad>") if token)
    return next((found for found in ids if found is not None), 0)


def _load(given: Any, read_stored: Callable[[str], bytes]) -> tuple[bytes, Config]:
    """The tokenizer's JSON, and what is known of its transformers configuration."""
    if isinstance(given, Tokenizer):
        return given.to_str().encode(), {"split_special_tokens": given.encode_special_tokens}
    if hasattr(given, "backend_tokenizer"):
        config = {name: getattr(given, name, None) for name in _SETTINGS}
        return given.backend_tokenizer.to_str().encode(), config
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            "tokenize takes a tokenizers.Tokenizer, its file or hub name, or a transformers "
            f"tokenizer that is backed by one (use_fast=True), not {type(given).__name__}."
        )
    name = os.fspath(given)
    if "://" in name or name.startswith("pipe:"):
        raise UsageError(
            f"tokenize takes no URL, such as {redact(name)}. Download the file, store it with the "
            "dataset, or give its Hugging Face hub name."
        )
    path = Path(name).expanduser()
    if path.is_dir() and (path / "tokenizer.json").is_file():
        return _read_files(path / "tokenizer.json", path / "tokenizer_config.json")
    if path.is_file():
        return _read_files(path, path.with_name("tokenizer_config.json"))
    if name.lower().endswith(".json") or path.is_dir():
        try:
            return read_stored(name), {}
        except (StorageError, UsageError) as error:
            raise UsageError(
                f"There is no tokenizer file {name!r}, here or stored with the dataset."
            ) from error
    return _download(name)


def _read_files(path: Path, config: Path | None) -> tuple[bytes, Config]:
    content = path.read_bytes()
    if config is None or not config.is_file():
        return content, {}
    try:
        return content, dict(json.loads(config.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{config} is not a JSON object ({error}). Mend or remove it.") from error


def _download(name: str) -> tuple[bytes, Config]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(name, "tokenizer.json"))
        try:
            config = Path(hf_hub_download(name, "tokenizer_config.json"))
        except EntryNotFoundError:
            config = None
    except Exception as error:
        raise UsageError(
            f"{name!r} is not a file, and no tokenizer.json could be fetched under that name from "
            f"the Hugging Face hub ({type(error).__name__}). Check the name, or pass a file."
        ) from error
    return _read_files(path, config)
