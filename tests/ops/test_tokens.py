import traceback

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


TEXTS = ["b", "a b b a", ""]


@pytest.mark.parametrize("direction", ["left", "right"])
@pytest.mark.parametrize(
    "widths", [{}, {"length": 9}, {"pad_to_multiple_of": 4}, {"length": 9, "pad_to_multiple_of": 4}]
)
def test_a_batch_is_what_the_tokenizer_makes_of_its_texts(data, direction, widths):
    tokenizer = words()
    tokenizer.enable_padding(direction=direction, pad_id=4, **widths)
    tokenizer.enable_truncation(5, direction=direction)
    tokenized = data.tokenize("text", tokenizer, mask="mask")
    batch, expected = tokenized.batch(3)[0], tokenizer.encode_batch(TEXTS)
    assert batch["tokens"].tolist() == [each.ids for each in expected]
    assert batch["mask"].tolist() == [each.attention_mask for each in expected]
    assert tokenized[0]["tokens"].tolist() == [2, 1, 3]


def test_arguments_replace_the_tokenizers_widths_but_not_its_side(data):
    tokenizer = words()
    tokenizer.enable_padding(direction="left", pad_id=4, length=128)
    assert data.tokenize("text", tokenizer, max_length=9).batch(3)[0]["tokens"].shape == (3, 6)
    sample = data.tokenize("text", tokenizer, max_length=5, pad_to_max=True, mask="mask")[0]
    assert (sample["tokens"].tolist(), sample["mask"].tolist()) == (
        [4, 4, 2, 1, 3],
        [0, 0, 1, 1, 1],
    )


def test_a_transformers_tokenizer_keeps_its_sides_and_not_its_last_calls_width(data, tmp_path):
    from transformers import PreTrainedTokenizerFast

    sides = {"padding_side": "left", "truncation_side": "left"}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=words(), pad_token="[PAD]", **sides)
    expected = wrapped(TEXTS, padding=True, truncation=True, max_length=5)["input_ids"]
    wrapped(TEXTS, padding="max_length", max_length=20, pad_to_multiple_of=4)
    wrapped.save_pretrained(tmp_path / "saved")
    for given in wrapped, tmp_path / "saved":
        batch = data.tokenize("text", given, max_length=5).batch(3)[0]
        assert batch["tokens"].tolist() == expected


def test_parts_that_pad_on_different_sides_are_not_mixed(data):
    left = words()
    left.enable_padding(direction="left", pad_id=4)
    with pytest.raises(wdsload.UsageError, match="on different sides"):
        wdsload.mix([data.tokenize("text", left), data.tokenize("text", words())])


def test_a_tokenizer_file_is_utf8_or_refused(data, tmp_path):
    path, text = tmp_path / "tokenizer.json", words().to_str().replace("</s>", "é")
    path.write_text(text, "utf-8-sig")
    assert data.tokenize("text", path)[0]["tokens"].tolist() == [2, 1, 3]
    path.write_text(text, "latin-1")
    with pytest.raises(wdsload.UsageError, match=r"tokenizer\.json.* is not UTF-8"):
        data.tokenize("text", path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.json?sig=HIDDEN", "a?sig=HIDDEN"])
def test_a_url_is_refused_without_its_secrets(data, name):
    url = f"http://me:HIDDEN@127.0.0.1:1/{name}"
    with pytest.raises(wdsload.UsageError, match="takes no URL") as caught:
        data.tokenize("text", url)
    assert "HIDDEN" not in "".join(traceback.format_exception(caught.value))
