import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.support.packing import read_samples
from tests.support.raw_sources import (
    counts,
    pack,
    refusal,
    texts,
    write,
    write_formulas,
    write_image,
)
from wdsload.errors import DataError
from wdsload.pack.sources.formulas.source import extract_equation
from wdsload.pack.sources.formulas.tokenizers import train_tokenizer


@pytest.mark.parametrize(
    ("document", "equation"),
    [
        (r"\begin{document}\[  a +   b^2 \]\end{document}", "a + b^2"),
        ("\\[\n a\t\tB\n  c \n\\]", "a\t\tB\n c"),
        (r"\[a\] and \[b\]", r"a\] and \[b"),
    ],
)
def test_the_equation(document, equation):
    assert extract_equation(document) == equation


@pytest.mark.parametrize("document", ["$a$", r"\[ a", r"\] a \[", "\\[ \n \\]"])
def test_documents_without_an_equation(document):
    with pytest.raises(DataError):
        extract_equation(document)


def test_a_record_keeps_both_files_unchanged(tmp_path):
    image = write_image(tmp_path / "in" / "eq.1.PNG")
    document = write(tmp_path / "in" / "eq.1.TeX", "\ufeff\\[ a\r\nb \\]\r\n")
    for other in "eq.1.aux", "lone.tex", "._eq.png":
        write(tmp_path / "in" / other, "junk")
    [record] = read_samples(pack("formulas", tmp_path / "in", tmp_path / "out")).values()
    assert json.loads(record.pop("json")) == {"source": "eq.1.PNG"}
    assert record == {"png": image.read_bytes(), "tex": document.read_bytes(), "txt": b"a\nb"}


@pytest.mark.parametrize(
    ("count", "expected"), [(50, {"train": 46, "val": 2, "test": 2}), (19, {"train": 19})]
)
def test_split_counts(tmp_path, count, expected):
    out = pack("formulas", write_formulas(tmp_path / "in", count), tmp_path / "out")
    assert counts(out) == expected
    assert len(texts(out) | texts(out, "val") | texts(out, "test")) == count


def test_the_tokenizer_learns_from_train_alone(tmp_path):
    source = write_formulas(tmp_path / "in", 20)
    for number in range(20):
        write(source / f"f{number}.tex", f"\\[ {chr(65 + number)} \\]")
    out = pack("formulas", source, tmp_path / "out", "--tokenizer", "whitespace")
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    assert [tokenizer.id_to_token(n) for n in range(5)] == [
        *("[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]")
    ]
    [held_out] = texts(out, "val").values()
    short, long = tokenizer.encode_batch([held_out, " ".join([*texts(out).values()] * 100)])
    assert short.ids[:4] == [1, 0, 2, 3]
    assert len(long.ids) == 1802
    assert 0 not in long.ids
    saved = json.loads((out / "tokenizer.json").read_text())
    assert (saved["model"]["type"], saved["pre_tokenizer"]["type"]) == ("BPE", "Whitespace")
    assert saved["normalizer"] is None
    assert texts(pack("formulas", source, tmp_path / "b", "--seed", 1), "val") != texts(out, "val")


@pytest.mark.parametrize("limit", [25, 28])
def test_the_vocabulary_keeps_to_its_limit_and_is_repeatable(limit):
    equations = [r"\alpha + \beta = \gamma_{ij}", r"\frac{\alpha}{\beta}"]
    saved = train_tokenizer(equations, limit, "whitespace")
    assert Tokenizer.from_str(saved.decode()).get_vocab_size() == limit
    assert train_tokenizer(equations, limit, "whitespace") == saved


def test_the_vocab_size_option(tmp_path, capsys):
    source = write_formulas(tmp_path / "in", 19)
    flags = "--tokenizer", "whitespace", "--vocab-size"
    assert "at least --vocab-size 19" in refusal(
        capsys, "formulas", source, tmp_path / "out", *flags, 8
    )
    out = pack("formulas", source, tmp_path / "out", *flags, 19)
    assert Tokenizer.from_file(str(out / "tokenizer.json")).get_vocab_size() == 19


def test_bad_pairs_are_reported_together(tmp_path, capsys):
    source = write_formulas(tmp_path / "in", 6)
    (source / "f0.tex").unlink()
    write(source / "f1.tex", "no equation")
    write(source / "f2.tex", b"\n\\[ \xe9 \\]")
    write(source / "f3.png", "junk")
    said = refusal(capsys, "formulas", source, tmp_path / "out")
    for part in "4 bad samples", "no f0.tex", "f1.tex", "f2.tex: line 2 is not UTF-8", "f3.png":
        assert part in said
    assert counts(pack("formulas", source, tmp_path / "out", "--on-error", "skip")) == {"train": 2}


@pytest.mark.parametrize(("prefix", "images"), [("", "images"), ("im2latex_", "formula_images")])
def test_im2latex_keeps_its_splits_and_only_lf_ends_a_formula(tmp_path, prefix, images):
    source = tmp_path / "in"
    write(source / f"{prefix}formulas.lst", b" a  \\[b\\]\r\n\nc\rd\x0c\x85\xe9\ne\n")
    write(source / f"{prefix}train.lst", "\ufeff0 aa basic\r\n\r\n")
    write(source / f"{prefix}validate.lst", "3\tbb\tbasic")
    write(source / f"{prefix}test.lst", "2 cc basic\n")
    for name in "aa", "bb", "cc":
        write_image(source / images / f"{name}.png")
    out = pack("formulas", source, tmp_path / "out")
    assert texts(out) == {f"{images}/aa.png": "a \\[b\\]"}
    assert texts(out, "val") == {f"{images}/bb.png": "e"}
    assert texts(out, "test") == {f"{images}/cc.png": "c\rd\x0c\x85é"}
    assert read_samples(out)["aa"].keys() == {"png", "txt", "json"}


def test_im2latex_faults_are_named_by_line(tmp_path, capsys):
    source = tmp_path / "in"
    write(source / "formulas.lst", "a\n\nb\n")
    write(source / "train.lst", "0 aa basic\n9 bb basic\n2 gone basic\n1 cc basic\nnonsense\n")
    write(source / "test.lst", "2 aa basic\n")
    for name in "aa", "bb", "cc", "spare":
        write_image(source / "images" / f"{name}.png")
    said = refusal(capsys, "formulas", source, tmp_path / "out")
    for part in (
        "train.lst, line 2: it needs formula 9",
        "train.lst, line 3: there is no such image",
        "train.lst, line 4: formula 1",
        "train.lst, line 5: expected",
        "test.lst, line 1: image aa is already listed",
        "1 image(s) that no list names: spare.png",
    ):
        assert part in said


def test_pix2tex_matches_by_number(tmp_path, capsys):
    source = tmp_path / "in"
    write(source / "math.txt", "\ufeff" + "".join(f"x  {n}\r\n" for n in range(11)))
    for name in "0000000", "2", "10":
        write_image(source / "images" / f"{name}.png")
    assert texts(pack("formulas", source, tmp_path / "out")) == {
        "images/0000000.png": "x 0",
        "images/2.png": "x 2",
        "images/10.png": "x 10",
    }
    assert "left out 8 formula(s) without an image: line 2" in capsys.readouterr().err
    write_image(source / "images" / "11.png")
    write_image(source / "images" / "cover.png")
    said = refusal(capsys, "formulas", source, tmp_path / "again")
    assert "11.png: it needs formula 11, but math.txt has 11 lines" in said
    assert "cover.png" in said


def test_a_folder_in_no_layout_is_told_the_three(tmp_path, capsys):
    write(tmp_path / "lone.tex", r"\[a\]")
    said = refusal(capsys, "formulas", tmp_path, tmp_path / "out")
    assert all(part in said for part in ("name.tex", "im2latex", "pix2tex"))


@pytest.mark.parametrize(
    "folders", [("train", "val", "test"), ("images/Train", "images/valid", "test")]
)
def test_pix2tex_keeps_the_splits_of_its_folders(tmp_path, capsys, folders):
    source = tmp_path / "in"
    write(source / "math.txt", "a\nb\nc\n")
    for number, folder in enumerate(folders):
        write_image(source / folder / f"{number:07d}.png")
    out = pack("formulas", source, tmp_path / "out")
    found = [list(texts(out, split).values()) for split in ("train", "val", "test")]
    assert found == [["a"], ["b"], ["c"]]
    assert "warning" not in capsys.readouterr().err
    write_image(source / "test" / "0.png")
    said = refusal(capsys, "formulas", source, tmp_path / "leaky")
    assert "1 formula(s) are in several splits: 0.png" in said


def test_pix2tex_images_beside_split_folders_are_refused(tmp_path, capsys):
    write(tmp_path / "math.txt", "a\nb\n")
    write_image(tmp_path / "images" / "0.png")
    write_image(tmp_path / "val" / "1.png")
    assert "both images/ and val/" in refusal(capsys, "formulas", tmp_path, tmp_path / "out")


EQUATIONS = [r"\alpha + \pi e", r"\frac{\alpha}{\pie} [PAD] [PAD]"]
LOSSLESS = Tokenizer.from_str(train_tokenizer(EQUATIONS, 30000, "lossless").decode())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text())
@example(" [PAD][CLS] \\pi e\t\n\\pie  ∂ ")
def test_the_lossless_tokenizer_gives_any_text_back(text):
    encoded, _ = LOSSLESS.encode_batch([text, text + " and some padding"])
    assert LOSSLESS.decode(encoded.ids) == text
    assert (encoded.ids[0], encoded.ids[-1], 0 in encoded.ids) == (1, 3, False)


def test_the_lossless_tokenizer_is_the_default_and_keeps_the_special_ids(tmp_path, capsys):
    source = write_formulas(tmp_path / "in", 1)
    write(source / "f0.tex", r"\[\alpha + \pi e\]")
    out = pack("formulas", source, tmp_path / "out")
    encoded = Tokenizer.from_file(str(out / "tokenizer.json")).encode(r"\alpha")
    assert (encoded.tokens, encoded.ids[::2]) == (["[CLS]", r"\alpha", "[SEP]"], [1, 2])
    assert train_tokenizer(EQUATIONS, 270, "lossless") == train_tokenizer(
        EQUATIONS, 270, "lossless"
    )
    flags = "--vocab-size", 260
    assert "at least 261" in refusal(capsys, "formulas", source, tmp_path / "small", *flags)
