"""The operation that tokenizes a chunk's texts."""

import functools
import os
from typing import Any

import numpy as np
import torch
import xxhash

from wdsload.common.recent import Recent
from wdsload.errors import UsageError
from wdsload.ops.chunk_values import Absent, Ragged, Stacked, Values, as_list
from wdsload.ops.collate import padded
from wdsload.ops.operation import Chunk, Operation
from wdsload.read.feed import Explanation
from wdsload.read.samples import BadSamples, CodeFailed
from wdsload.spec.stages import Tokenize

_LONG_TEXT = 2**15  # characters
MAX_CHARACTERS = 2**22
# A text that is cut comes once for each of its packs, and should be tokenized only once.
_cut_texts: Recent[np.ndarray] = Recent(256 * 2**20)


class TokenizeTexts(Operation):
    def __init__(self, stage: Tokenize) -> None:
        self._stage, self._label = stage, f"tokenize({stage.name!r})"
        self.inputs = frozenset([stage.name])
        self.outputs = frozenset([stage.lengths_name, *stage.paddings])
        self._identity = os.urandom(8)

    def run(self, chunk: Chunk, values: Values) -> Values:
        stage = self._stage
        if stage.name not in values:
            absent = UsageError(f"the sample has no {stage.name!r}; it has {sorted(values)}")
            raise CodeFailed(0, self._label, absent)
        texts, (starts, stops, lengths) = as_list(values[stage.name]), chunk.samples.info["part"].T
        if stage.width is None and (is_cut := stops - starts < lengths).any():
            ids = self._encode_once(texts, is_cut)
            values[stage.lengths_name] = Stacked(np.array([*map(len, ids)], np.int64), "number")
            masks = {stage.mask: [*map(torch.ones_like, ids)]} if stage.mask else {}
            return values | {stage.into: ids} | masks
        lists = self._encode(texts)
        values[stage.lengths_name] = Stacked(np.array([*map(len, lists)], np.int64), "number")
        values[stage.into] = self._padded(lists, stage.into)
        if stage.mask:
            values[stage.mask] = self._padded([[1] * len(ids) for ids in lists], stage.mask)
        return values

    def explain(self) -> Explanation:
        return [("stage", f"{self._label}: built-in, a chunk at a time")]

    def _encode_once(self, texts: list[Any], is_cut: np.ndarray) -> list[torch.Tensor]:
        keys: dict[int, tuple[bytes, bytes]] = {}
        known: dict[tuple[bytes, bytes], np.ndarray | None] = {}
        waiting = [*texts]  # with "" for those whose tokens come another way
        for row in (row for row in np.flatnonzero(is_cut).tolist() if type(texts[row]) is str):
            digest = xxhash.xxh3_128_digest(texts[row].encode(errors="surrogatepass"))
            keys[row] = key = self._identity, digest
            is_first = key not in known
            if is_first:
                known[key] = _cut_texts.peek(key)
            if not is_first or known[key] is not None:
                waiting[row] = ""
        arrays = [np.fromiter(ids, np.int64, len(ids)) for ids in self._encode(waiting)]
        for row, key in keys.items():
            if (ids := known[key]) is None:
                known[key] = _cut_texts.get(key, functools.partial(arrays[row].astype, np.uint32))
            else:
                arrays[row] = ids.astype(np.int64)
        return [*map(torch.from_numpy, arrays)]

    def _encode(self, texts: list[Any]) -> list[list[int]]:
        name, tokenizer = self._stage.name, self._stage.tokenizer
        if lacking := [row for row, text in enumerate(texts) if text is Absent]:
            raise BadSamples(dict.fromkeys(lacking, f"it has no {name!r} to tokenize"))
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                wrong = TypeError(f"it needs a str, not {type(text).__name__}; decode it as text")
                raise CodeFailed(row, self._label, wrong)
        # The loader's threads are the parallelism. The library's own pool would outlive the
        # pass, and warn at each fork.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        if self._stage.splits_special and not tokenizer.encode_special_tokens:
            tokenizer.encode_special_tokens = True
        if max(map(len, texts)) > _LONG_TEXT and tokenizer.truncation:
            texts = [self._part_that_counts(row, text) for row, text in enumerate(texts)]
        try:
            return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        except Exception:  # the library raises no narrower type
            causes = {}
            for row, text in enumerate(texts):
                try:
                    tokenizer.encode(text)
                except Exception as error:
                    causes[row] = f"its text {text[:80]!r} cannot be tokenized ({error})"
            if not causes:
                raise
            raise BadSamples(causes) from None

    def _part_that_counts(self, row: int, text: str) -> str:
        """The library tokenizes a whole text before it cuts it, at 75 bytes for each character."""
        tokenizer, size = self._stage.tokenizer, _LONG_TEXT
        cut = tokenizer.truncation or {}
        limit, is_left = cut["max_length"], cut["direction"] == "left"
        while len(text) > size:
            half, part = (text[-n:] if is_left else text[:n] for n in (size // 2, size))
            try:
                few, more = (each.ids for each in tokenizer.encode_batch_fast([half, part]))
            except Exception:  # which is reported when the part is tokenized again
                return part
            if few == more and len(few) == limit:
                return part
            if (size := 2 * size) > MAX_CHARACTERS:
                cause = (
                    f"its text has {len(text):,} characters, and the {limit} tokens to keep do not "
                    f"lie within {MAX_CHARACTERS // 2:,} of them. Shorten it with transform()"
                )
                raise BadSamples({row: cause})
        return text

    def _padded(self, lists: list[list[int]], name: str) -> Ragged | Stacked:
        if (width := self._stage.width) is None:
            return Ragged(lists)
        return Stacked(padded(lists, self._stage.paddings[name], width), "tensor")
