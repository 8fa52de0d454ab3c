import json

import pytest

from tests.support.packing import read_samples
from tests.support.raw_sources import (
    counts,
    pack,
    refusal,
    texts,
    write,
    write_image,
    write_prompts,
)

TABLE = 'image,prompt,nprompt\na.png,"café, ""red""\nhat",NA\nb.png,007,\na.png,,null\n'
ROWS = [("a.png", "", "null"), ("a.png", 'café, "red"\nhat', "NA"), ("b.png", "007", "")]


@pytest.fixture
def table(tmp_path):
    write_image(tmp_path / "in" / "a.png")
    write_image(tmp_path / "in" / "b.png")
    return lambda content: write(tmp_path / "in" / "data.csv", content)


def rows(out):
    found = [*read_samples(out).values(), *read_samples(out, "val").values()]
    details = [(json.loads(row["json"]), row["txt"].decode()) for row in found]
    return sorted((more["source"], prompt, more["nprompt"]) for more, prompt in details)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.encode("utf-16"),
        TABLE.rstrip(),
        TABLE.replace("nprompt", "Negative_Prompt"),
        TABLE.replace("image,prompt", "IMAGE ,Prompt"),
        "My prompts; March,,\n\n" + TABLE,
        TABLE.replace("b.png", "\n,,\n  \nb.png") + "\n\n",
        TABLE.replace("007,", "007").replace("null", "null,,"),
        "sep=;\n" + TABLE.replace(",", ";").replace("café;", "café,"),
        TABLE.replace(",", "\t").replace("café\t", "café,"),
        TABLE.replace(",", ", ").replace("café, ", "café,"),
        ',nprompt,seed,prompt,image\n0,NA,1,"café, ""red""\nhat",a.png\n'
        "1,,2,007,b.png\n2,null,,,a.png",
    ],
)
def test_tables_as_people_save_them(tmp_path, table, content):
    assert rows(pack("prompts", table(content), tmp_path / "out")) == ROWS


@pytest.mark.parametrize(
    ("count", "flags", "val"),
    [(12, [], 2), (2, [], 1), (20, ["--val-max", 3], 3), (10, ["--val-max", 9], 2)],
)
def test_split_counts(tmp_path, count, flags, val):
    out = pack("prompts", write_prompts(tmp_path / "in", count), tmp_path / "out", *flags)
    assert counts(out) == {"train": count - val, "val": val}
    assert len(texts(out) | texts(out, "val")) == count


def test_the_split_follows_the_seed_and_not_the_row_order(tmp_path):
    source = write_prompts(tmp_path / "in", 30)
    first = read_samples(pack("prompts", source, tmp_path / "a"), "val")
    assert read_samples(pack("prompts", source, tmp_path / "b", "--seed", 1), "val") != first
    header, *lines = source.read_text().splitlines()
    write(source, "\n".join([header, *reversed(lines)]))
    assert read_samples(pack("prompts", source, tmp_path / "c"), "val") == first


@pytest.mark.parametrize(("images", "val"), [(10, 6), (2, 15)])
def test_the_rows_of_one_image_stay_in_one_split(tmp_path, images, val):
    source = write_prompts(tmp_path / "in", images)
    write(source, "image,prompt\n" + "".join(f"{n % images}.png,{n}\n" for n in range(30)))
    out = pack("prompts", source, tmp_path / "out")
    assert (len(read_samples(out)), len(read_samples(out, "val"))) == (30 - val, val)
    assert not texts(out).keys() & texts(out, "val").keys()


def test_with_one_image_it_is_prompts_that_are_held_out(tmp_path, table):
    source = table("image,prompt\n" + "".join(f"a.png,{n}\n" for n in range(10)))
    out = pack("prompts", source, tmp_path / "out")
    assert (len(read_samples(out)), len(read_samples(out, "val"))) == (8, 2)


def test_a_val_max_that_fits_no_image_is_refused(tmp_path, table, capsys):
    source = table("image,prompt\n" + "a.png,1\nb.png,2\n" * 3)
    said = refusal(capsys, "prompts", source, tmp_path / "out", "--val-max", 2)
    assert "Give --val-max 3" in said
    assert len(read_samples(pack("prompts", source, tmp_path / "out", "--val-max", 3), "val")) == 3


def test_only_x_skips_a_row_and_its_image_is_not_read(tmp_path, table, capsys):
    content = "image,prompt,Skip\ngone.png,1, X \ngone.png,2,x\na.png,3,yes\nb.png,4,\n"
    assert rows(pack("prompts", table(content), tmp_path / "out")) == [
        ("a.png", "3", ""),
        ("b.png", "4", ""),
    ]
    assert "left out 2 row(s) marked x" in capsys.readouterr().err


def test_paths_may_be_absolute_or_written_on_windows(tmp_path, table):
    far = write_image(tmp_path / "far.JPG")
    write_image(tmp_path / "in" / "sub" / "c.png")
    out = pack("prompts", table(f"image,prompt\n{far},1\nsub\\c.png,2\n"), tmp_path / "out")
    assert rows(out) == [(str(far), "1", ""), ("sub\\c.png", "2", "")]
    assert far.read_bytes() in [
        r.get("jpg") for s in ("train", "val") for r in read_samples(out, s).values()
    ]


def test_bad_rows_are_named_by_line_all_together(tmp_path, table, capsys):
    write(tmp_path / "in" / "junk.png", "junk")
    lines = ["image,prompt", 'a.png,"two\nlines"', "gone.png,1", "junk.png,2", "a.png,red, blue"]
    source = table("\n".join([*lines, ",3", "a.png", 'a.png,"open', "b.png,fine"]))
    said = refusal(capsys, "prompts", source, tmp_path / "out")
    for part in (
        "6 bad samples",
        "line 4, image gone.png",
        "line 5, image junk.png",
        "line 6: the row has 3 cells",
        "line 7: the 'image' cell is empty",
        "line 8: the row ends before",
        "line 9: cannot read the row",
    ):
        assert part in said
    out = pack("prompts", source, tmp_path / "out", "--on-error", "skip")
    assert rows(out) == [("a.png", "two\nlines", ""), ("b.png", "fine", "")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("Title\nfile;prompt\na.png;1\n", "line 2: there is no column 'image'"),
        ("image,prompt,Prompt\n", "two columns"),
        ("image,prompt\na.png,1\n", "at least 2"),
        (TABLE.encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_faulty_tables(tmp_path, table, capsys, content, cause):
    said = refusal(capsys, "prompts", table(content), tmp_path / "out")
    assert cause in said
    assert "data.csv" in said


def test_val_max_is_at_least_one(tmp_path, table, capsys):
    assert "--val-max" in refusal(capsys, "prompts", table(TABLE), tmp_path / "out", "--val-max", 0)


@pytest.mark.parametrize(
    ("column", "meant"), [("n_prompt", "nprompt"), ("skipped", "skip"), ("seed", None)]
)
def test_a_column_that_resembles_an_optional_one_is_pointed_out(tmp_path, capsys, column, meant):
    write_image(tmp_path / "a.png")
    write_image(tmp_path / "b.png")
    table = write(tmp_path / "a.csv", f"image,prompt,{column}\na.png,a,x\nb.png,b,x\n")
    pack("prompts", table, tmp_path / "out")
    said = capsys.readouterr().err
    assert f"Did you mean {meant!r}?" in said if meant else not said


def test_a_path_is_found_however_its_accents_are_stored(tmp_path):
    write_image(tmp_path / "e\u0301.png")
    write_image(tmp_path / "\u00fc.png")
    table = write(tmp_path / "a.csv", "image,prompt\n\u00e9.png,a\nu\u0308.png,b\n")
    assert counts(pack("prompts", table, tmp_path / "out")) == {"train": 1, "val": 1}


@pytest.mark.parametrize(("second", "share"), [(" ", "all"), ("a cat", "1")])
def test_empty_prompts_are_packed_with_a_warning(tmp_path, table, capsys, second, share):
    pack("prompts", table(f"image,prompt\na.png,\nb.png,{second}\n"), tmp_path / "out")
    said = capsys.readouterr().err
    assert "an empty 'prompt' cell" in said and f"for {share} of the images: a.png" in said
