"""Train the BPE tokenizer that is stored with a set of formulas."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wdsload.errors import UsageError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from tokenizers.pre_tokenizers import PreTokenizer

SPECIAL_TOKENS = ("[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]")
LEAST_VOCAB_SIZE = {"whitespace": len(SPECIAL_TOKENS) + 1, "lossless": len(SPECIAL_TOKENS) + 256}

# No token reaches across a command, a word or a symbol, and so none can spell a special token.
_PIECE = r" ?\\?[A-Za-z]+| ?\\?\S"


def train_tokenizer(equations: Sequence[str], vocab_size: int, kind: str) -> bytes:
    """Return the JSON of a BPE tokenizer with at most `vocab_size` ids."""
    from tokenizers import processors

    tokenizer = (_lossless if kind == "lossless" else _by_whitespace)(equations, vocab_size)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer.enable_padding(pad_id=3, pad_token="[PAD]")
    return tokenizer.to_str().encode()


def _by_whitespace(equations: Sequence[str], vocab_size: int) -> "Tokenizer":
    from tokenizers import pre_tokenizers

    uses = Counter("".join("".join(equations).split()))
    if (least := len(uses) + len(SPECIAL_TOKENS)) > vocab_size:
        raise UsageError(
            f"--vocab-size {vocab_size} has no room for all {len(uses)} characters of the "
            f"formulas. Give at least --vocab-size {least}."
        )
    return _trained(equations, pre_tokenizers.Whitespace(), min(vocab_size, uses.total() + least))


def _lossless(equations: Sequence[str], vocab_size: int) -> "Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_PIECE), "isolated"), as_bytes])
    most = sum(len(equation.encode()) for equation in equations) + LEAST_VOCAB_SIZE["lossless"]
    alphabet = as_bytes.alphabet()
    trained = _trained(equations, pieces, min(vocab_size, most), initial_alphabet=alphabet)
    # An added token is looked for in the text, where "[PAD]" would then be lost. So the special
    # tokens stay in the vocabulary alone, and the decoder drops them.
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(trained.to_str()) | {"added_tokens": []}))
    special = Regex(rf"\A(?:{'|'.join(map(re.escape, SPECIAL_TOKENS))})\z")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(special, ""), decoders.ByteLevel()])
    return tokenizer


def _trained(
    equations: Sequence[str], pieces: "PreTokenizer", size: int, **options: Any
) -> "Tokenizer":
    from tokenizers import Tokenizer, models, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pieces
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=list(SPECIAL_TOKENS), show_progress=False, **options
    )
    tokenizer.train_from_iterator(equations, trainer)
    return tokenizer
