import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import wdsload
from tests.support import datasets


def words():
    vocabulary = {"a": 0, "b": 1, "<s>": 2, "</s>": 3, "[PAD]": 4}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    return tokenizer


@pytest.fixture
def data(tmp_path):
    texts = enumerate(["b", "a b b a", "", "c"])
    folder = datasets.write(tmp_path / "d", [{"__key__": str(n), "txt": text} for n, text in texts])
    return wdsload.open(folder).decode(text="txt")


def test_tokens_are_padded_to_the_longest_and_keep_their_end(data):
    tokenizer = words()
    batch = data.tokenize("text", tokenizer, max_length=4, mask="mask").batch(3)[0]
    assert batch["tokens"].tolist() == [[2, 1, 3, 4], [2, 0, 1, 3], [2, 3, 4, 4]]
    assert batch["lengths"].tolist() == batch["mask"].sum(1).tolist() == [3, 4, 2]
    assert batch["text"] == ["b", "a b b a", ""]
    assert tokenizer.truncation is None


def test_a_later_map_sees_unpadded_tokens(data):
    cut = data.tokenize("text", words(), into="ids").transform("ids", lambda ids: ids[1:])
    batch = next(iter(cut.select([0, 2]).batch(2).load(workers=1)))
    assert batch["ids"].tolist() == [[1, 3], [3, 4]] and batch["ids_lengths"].tolist() == [3, 2]


def test_every_way_to_give_a_tokenizer_agrees(data, tmp_path):
    from transformers import PreTrainedTokenizerFast

    words().save(str(tmp_path / "d" / "stored.json"))
    wrapped = PreTrainedTokenizerFast(tokenizer_object=words(), pad_token="[PAD]")
    for given in words(), tmp_path / "d" / "stored.json", "stored.json", wrapped:
        sample = data.tokenize("text", given, max_length="model", pad_to_max=True)[0]
        assert sample["tokens"].tolist() == [2, 1, 3] + [4] * 74


def test_faults_are_named(data):
    with pytest.raises(wdsload.DataError, match="sample '3': its text 'c' cannot be tokenized"):
        list(data.tokenize("text", words()))
    with pytest.raises(wdsload.UsageError, match="no tokenizer file"):
        data.tokenize("text", "absent.json")
    with pytest.raises(wdsload.UsageError, match="2 special tokens"):
        data.tokenize("text", words(), max_length=1)
    with pytest.raises(wdsload.StageError, match="needs a str, not int"):
        data.transform("text", len).tokenize("text", words())[0]
