"""A huge or deep value costs one sample, not the job."""

import pytest

import wdsload
from tests.support import datasets
from wdsload.ops import tokens


@pytest.mark.parametrize("workers", [0, 1])
def test_json_nested_too_deep_is_one_bad_sample(tmp_path, workers):
    files = [b"[" * n + b"]" * n for n in (1, 256, 257, 600, 5000)] + [b'"%s"' % (b"[" * 600)]
    folder = datasets.write(tmp_path, ({"__key__": str(n), "json": f} for n, f in enumerate(files)))
    data = wdsload.open(folder, on_error="skip").decode(x="json").map(lambda sample: sample)
    (batch,) = data.batch(6).load(workers=workers)
    assert batch["__valid__"].tolist() == [True, True, False, False, False, True]


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_the_end_of_a_long_text_that_is_kept_is_tokenized(tmp_path, side, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.setattr(tokens, "MAX_CHARACTERS", 2**18)
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "bb": 2, "c": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(4, direction=side)
    gap = " " * 70_000
    texts = ["a bb " * 60_000 + "c", f"a{gap}bb a c a bb{gap}c", "a" + " " * 300_000 + "c"]
    folder = datasets.write(tmp_path, ({"__key__": str(n), "txt": t} for n, t in enumerate(texts)))
    data = wdsload.open(folder).decode(text="txt").tokenize("text", tokenizer)
    for at in 0, 1:
        assert data[at]["tokens"].tolist() == tokenizer.encode(texts[at]).ids
    with pytest.raises(wdsload.DataError, match=r"sample '2': its text has 300,002 characters"):
        data[2]
