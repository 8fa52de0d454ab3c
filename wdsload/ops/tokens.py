"""The tokenize stage, and the ways a tokenizer may be given."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from wdsload.errors import StorageError, UsageError
from wdsload.feeds.samples import BadSamples, CodeFailed
from wdsload.ops.columns import Absent, Columns, Ragged, Stacked, values

DEFAULT_LIMIT = 77
_NO_LIMIT = 10**6  # transformers marks "none" with a huge number


@dataclass(frozen=True)
class Tokenize:
    name: str
    tokenizer: Tokenizer  # a private copy that truncates and never pads
    pad_id: int
    into: str
    mask: str | None
    width: int | None  # pad to this, not to the batch's longest

    @property
    def lengths_name(self) -> str:
        return "lengths" if self.into == "tokens" else f"{self.into}_lengths"

    @property
    def pad_ids(self) -> dict[str, int]:
        return {self.into: self.pad_id} | ({self.mask: 0} if self.mask else {})

    def run(self, columns: Columns) -> None:
        lists = self._encode(values(columns[self.name]))
        columns[self.lengths_name] = Stacked(np.array([*map(len, lists)], np.int64), "number")
        columns[self.into] = self._padded(lists, self.pad_id)
        if self.mask:
            columns[self.mask] = self._padded([[1] * len(ids) for ids in lists], 0)

    def _encode(self, texts: list[Any]) -> list[list[int]]:
        if lacking := [row for row, text in enumerate(texts) if text is Absent]:
            raise BadSamples(dict.fromkeys(lacking, f"it has no {self.name!r} to tokenize"))
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                wrong = TypeError(f"it needs a str, not {type(text).__name__}; decode it as text")
                raise CodeFailed(row, f"tokenize({self.name!r})", wrong)
        # The loader's threads are the parallelism. The library's own pool would outlive the
        # pass, and warn at each fork.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        except Exception:  # the library raises no narrower type
            causes = {}
            for row, text in enumerate(texts):
                try:
                    self.tokenizer.encode(text)
                except Exception as error:
                    causes[row] = f"its text {text[:80]!r} cannot be tokenized ({error})"
            if not causes:
                raise
            raise BadSamples(causes) from None

    def _padded(self, lists: list[list[int]], pad_id: int) -> Ragged | Stacked:
        if self.width is None:
            return Ragged(lists)
        rows = [ids + [pad_id] * (self.width - len(ids)) for ids in lists]
        return Stacked(np.array(rows, np.int64), "tensor")


def prepare(
    given: Any, max_length: int | str | None, read_stored: Callable[[str], bytes]
) -> tuple[Tokenizer, int, int | None]:
    """A private copy of the tokenizer, its pad id, and the length that it truncates to."""
    text, config = _load(given, read_stored)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:
        raise UsageError(f"{given!r} is not a tokenizer.json file: {error}") from error
    pad_id = _pad_id(tokenizer, config)
    own = tokenizer.truncation["max_length"] if tokenizer.truncation else None
    if hasattr(given, "backend_tokenizer"):
        own = None  # left there by whatever call came last
    if max_length == "model":
        declared = config.get("model_max_length") or _NO_LIMIT
        max_length = int(declared) if declared < _NO_LIMIT else own or DEFAULT_LIMIT
    limit = own if max_length is None else int(max_length)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if limit is not None:
        if limit < (special := tokenizer.num_special_tokens_to_add(False)):
            raise UsageError(f"max_length={limit} is less than the {special} special tokens.")
        tokenizer.enable_truncation(limit)
    return tokenizer, pad_id, limit


def _pad_id(tokenizer: Tokenizer, config: dict[str, Any]) -> int:
    named = config.get("pad_token")
    named = named.get("content") if isinstance(named, dict) else named
    if named is None and tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    ids = (tokenizer.token_to_id(token) for token in (named, "[PAD]", "<pad>") if token)
    return next((found for found in ids if found is not None), 0)


def _load(given: Any, read_stored: Callable[[str], bytes]) -> tuple[str, dict[str, Any]]:
    """The tokenizer's JSON, and what is known of its transformers configuration."""
    if isinstance(given, Tokenizer):
        return given.to_str(), {}
    if hasattr(given, "backend_tokenizer"):
        config = {"pad_token": given.pad_token, "model_max_length": given.model_max_length}
        return given.backend_tokenizer.to_str(), config
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            "tokenize takes a tokenizers.Tokenizer, its file or hub name, or a transformers "
            f"tokenizer that is backed by one (use_fast=True), not {type(given).__name__}."
        )
    name = os.fspath(given)
    path = Path(name).expanduser()
    if path.is_dir() and (path / "tokenizer.json").is_file():
        return _read_files(path / "tokenizer.json", path / "tokenizer_config.json")
    if path.is_file():
        return _read_files(path, path.with_name("tokenizer_config.json"))
    if name.lower().endswith(".json") or path.is_dir():
        try:
            return read_stored(name).decode("utf-8-sig", errors="replace"), {}
        except (StorageError, UsageError) as error:
            raise UsageError(
                f"There is no tokenizer file {name!r}, here or stored with the dataset."
            ) from error
    return _download(name)


def _read_files(path: Path, config: Path | None) -> tuple[str, dict[str, Any]]:
    text = path.read_text("utf-8-sig", errors="replace")
    if config is None or not config.is_file():
        return text, {}
    try:
        return text, dict(json.loads(config.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{config} is not a JSON object ({error}). Mend or remove it.") from error


def _download(name: str) -> tuple[str, dict[str, Any]]:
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
