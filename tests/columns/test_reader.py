"""`join` and `pack table` read a table one way: exact values, and one type over all its files."""

import csv
import gzip
import io
import json
import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsload
from tests.support.datasets import write
from tests.support.packing import make_tree, picture
from tests.support.raw_sources import counts, pack, refusal

KEYS = ["a", "b", "c"]
TEXT = object()  # the cells stay as they are written
COLUMNS = {
    "whole": (["1", " -2", "+3"], [1, -2, 3]),
    "gaps": (["1", "NA", "#N/A"], [1, None, None]),
    "truth": (["True", "null", "FALSE"], [True, None, False]),
    "fractions": ([".5", "1e5", "nan"], [0.5, 1e5, None]),
    "infinite": (["inf", "-Infinity", "2"], [math.inf, -math.inf, 2.0]),
    "comma": (["0,5", "1,250", "2"], [0.5, 1.25, 2.0]),
    "typeset": (["\u22121.5", "2\u00a0000", ""], [-1.5, 2000.0, None]),
    "long": ([str(2**59 + 1), "2", "3"], [2**59 + 1, 2, 3]),
    "empty": (["", " ", ""], [None] * 3),
    "words": (["None", "none", "NA"], TEXT),
    "zeros": (["12", "13", "007"], TEXT),
    "longer": (["1", "2", "9" * 20], TEXT),
    "rounded": (["0.5", "1", str(2**53 + 1)], TEXT),
    "overflow": (["1e5", "2", "12e345"], TEXT),
    "phone": (["+4930123456", "1", "2"], TEXT),
    "thousands": (["3", "4", "1.200"], TEXT),
    "both": (["0,5", "1", "2.5"], TEXT),
}
VALUES = {name: cells if typed is TEXT else typed for name, (cells, typed) in COLUMNS.items()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    samples = ({"__key__": key, "txt": key} for key in KEYS)
    return wdsload.open(write(tmp_path_factory.mktemp("data"), samples, max_count=2))


@pytest.fixture
def source(tmp_path):
    return make_tree(tmp_path / "in", [f"{key}.jpg" for key in KEYS])


def joined(data, table, names):
    samples = list(data.join(table).attach(*names))
    return {name: [sample[name] for sample in samples] for name in names}


def packed(table, out, names, splits=("train",)):
    pack("table", table, out, "--image", "{key}.jpg")
    rows = [json.loads(s["json"]) for split in splits for s in wdsload.open(out, split=split)]
    rows.sort(key=lambda row: row["key"])
    return {name: [row[name] for row in rows] for name in names}


def csv_text(rows, separator=";"):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def test_a_column_has_the_same_values_however_its_rows_are_divided(data, source, tmp_path):
    header, rows = ["key", *COLUMNS], [*zip(KEYS, *(c for c, _ in COLUMNS.values()), strict=True)]
    parts = {"all": rows, "train-000000": rows[:2], "train-000001": rows[2:]}
    for name, own in parts.items():
        (tmp_path / f"{name}.csv").write_text(csv_text([header, *own]), "utf-8")
    for name in "all.csv", "train-*.csv", "{shard}.csv":
        assert repr(joined(data, tmp_path / name, VALUES)) == repr(VALUES)
    (source / "train.csv").write_text(csv_text([header, *rows[:2]]), "utf-8")
    (source / "test.csv").write_text(csv_text([header, *rows[2:]]), "utf-8")
    assert repr(packed(source, tmp_path / "out", VALUES, ("train", "test"))) == repr(VALUES)
    assert len(wdsload.open(tmp_path / "out", split="train").where("json.infinite > 1e300")) == 1


def test_between_commas_a_comma_in_a_cell_may_be_a_list(data, tmp_path, warned):
    (tmp_path / "t.csv").write_text('key,tags\na,"3,10"\nb,4\nc,"1,2"\n')
    assert joined(data, tmp_path / "t.csv", ["tags"]) == {"tags": ["3,10", "4", "1,2"]}
    assert "row 1 (line 2): 'tags' is '3,10'" in warned()[0]


def test_shards_tables_of_other_types_are_refused(data, tmp_path):
    pq.write_table(pa.table({"key": KEYS[:2], "site": ["007", "8"]}), tmp_path / "train-000000.pq")
    pq.write_table(pa.table({"key": KEYS[2:], "site": [9]}), tmp_path / "train-000001.pq")
    with pytest.raises(wdsload.DataError, match=r"row 1: 'site' is 9, but elsewhere .* text"):
        joined(data, tmp_path / "{shard}.pq", ["site"])


@pytest.mark.parametrize(
    ("captions", "is_quoted"),
    [
        (['"We sail', "a gull", 'at dawn."'], False),
        (['"Stop" he said', '"Go"', 'a 5" nail'], False),
        (['"We sail', "two\nlines", "a\tb"], True),
        (["def f():\n\treturn", "plain", "end\n"], True),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_a_tsv_loses_no_row_quoted_or_not(data, source, tmp_path, captions, is_quoted, step):
    rows = [row[::step] for row in [("key", "note"), *zip(KEYS, captions, strict=True)]]
    text = csv_text(rows, "\t") if is_quoted else "\n".join(map("\t".join, rows))
    (table := source / "t.tsv").write_text(text)
    expected = {"note": captions}
    assert joined(data, table, expected) == packed(table, tmp_path / "out", expected) == expected


def test_a_tsv_that_is_quoted_only_in_part_is_refused(data, source, tmp_path, capsys):
    (table := source / "t.tsv").write_text('key\tnote\na\t"a ""b"""\nb\t"We sail\nc\tat dawn."\n')
    with pytest.raises(wdsload.DataError, match=r"line 3: .*closes only in a later row"):
        data.join(table)
    assert "line 3" in refusal(capsys, "table", table, tmp_path / "out", "--image", "{key}.jpg")
    table.write_text(table.read_text().replace("key\tnote", '"key"\t"note"'))
    assert data.join(table).table("note")["note"][1].as_py() == "We sail\nc\tat dawn."


OBJECTS = {"n": [2**63, None, 3], "tags": [{"x": 1}, {"y": [2]}, None]}
RECORDS = [{"key": k, "n": n, "tags": t} for k, n, t in zip(KEYS, *OBJECTS.values(), strict=True)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", json.dumps(RECORDS, indent=1).encode()),
        ("t.json", "\n".join(map(json.dumps, RECORDS)).encode()),
        ("t.jsonl.gz", gzip.compress("\n".join(map(json.dumps, RECORDS)).encode())),
    ],
    ids=range(3),
)
def test_json_is_a_list_or_lines(data, source, tmp_path, name, content):
    (table := source / name).write_bytes(content)
    assert joined(data, table, OBJECTS) == packed(table, tmp_path / "out", OBJECTS) == OBJECTS
    assert data.join(table).where("tags.x = 1").table("key")[0].to_pylist() == ["a"]


def test_the_odd_value_in_a_json_list_is_named_with_its_line(data, tmp_path):
    records = [{"key": key, "n": n} for key, n in zip(KEYS, [1, "n/a", 2], strict=True)]
    (tmp_path / "t.json").write_text(json.dumps(records, indent=1))
    with pytest.raises(wdsload.DataError, match=r"row 2 \(line 6\): 'n' is 'n/a'"):
        data.join(tmp_path / "t.json")


def test_csv_files_joined_end_to_end_keep_their_types(data, tmp_path):
    (tmp_path / "t.csv").write_text("key,n\na,1\nkey,n\nb,2\nc,3\n")
    assert joined(data, tmp_path / "t.csv", ["n"]) == {"n": [1, 2, 3]}


def test_partitions_are_columns_and_decimals_are_numbers(data, tmp_path):
    folders = {
        "kind": ["train", "a/b c", None],
        "year": [2024, 2023, 2024],
        "site": ["1", "2", "03"],
    }
    prices = [Decimal(text) for text in ("0.57", "4.35", "-1.00")]
    table = pa.table({"key": KEYS, "image": [picture()] * 3, "price": prices, **folders})
    pq.write_to_dataset(table, root := tmp_path / "run=1" / "t", partition_cols=list(folders))
    expected = folders | {"price": [0.57, 4.35, -1.0]}
    for given in root, f"{root}/*/*/*/*.parquet":
        assert joined(data, given, expected) == expected
        assert "run" not in data.join(given).table().column_names
    rows = [json.loads(s["json"]) for s in wdsload.open(pack("table", root, tmp_path / "out"))]
    rows.sort(key=lambda row: row["key"])
    assert {name: [row[name] for row in rows] for name in expected} == expected


@pytest.mark.parametrize("name", ["split", "stage"])
def test_partitions_by_split_stay_apart(tmp_path, name):
    table = pa.table(
        {"image": [*map(picture, range(3))], name: ["train", "test", "train"], "n": KEYS}
    )
    pq.write_to_dataset(table, tmp_path / "t", partition_cols=[name, "n"])
    assert counts(pack("table", tmp_path / "t", tmp_path / "out")) == {"train": 2, "test": 1}


def test_json_of_mixed_shapes_is_not_taken_for_its_text(data, tmp_path):
    rows = ({"key": key, "v": v} for key, v in zip(KEYS, [[1, "a"], "xy", []], strict=True))
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mixed = data.join(tmp_path / "t.jsonl")
    for condition in "len(v) > 0", "v LIKE 'x%'":
        with pytest.raises(wdsload.UsageError, match="would look at the JSON text of v"):
            mixed.where(condition)
    for condition, key in ("json_array_length(v) > 0", "a"), ("(v->>'$') LIKE 'x%'", "b"):
        assert mixed.where(condition).table("key")["key"].to_pylist() == [key]
