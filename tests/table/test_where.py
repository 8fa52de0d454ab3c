"""Conditions choose by values, and can do nothing else."""

import sys

import numpy as np
import pytest

import wdsload
from tests.support.datasets import keys, write
from tests.support.packing import run
from wdsload.pack import selecting
from wdsload.plan.bitmap import BLOCK, BitmapBuilder, Kept
from wdsload.plan.selection import Everything, Picked


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    def sample(number, key):
        document = {"score": number / 10, "tags": ["odd"] * (number % 2), "Odd name": number}
        document["score"] = float("nan") if number == 9 else document["score"]
        caption = {"txt": f"it's {number}"} if number else {}
        return {"__key__": key, "cls": number % 3, "json": document, **caption}

    samples = (sample(*pair) for pair in enumerate(keys(10)))
    return wdsload.open(write(tmp_path_factory.mktemp("data"), samples, max_count=4))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("cls = 0", [0, 3, 6, 9]),
        ("CLS = 0 and Index > 3 -- a comment", [6, 9]),
        ("json.score > 0.65", [7, 8]),
        ("json.score IS NULL", [9]),
        ("txt LIKE 'it''s 1%' OR txt IS NULL", [0, 1]),
        ("'txt' NOT IN fields", [0]),
        ("key IN ('s0002', 's0005')", [2, 5]),
        ("shard = 'train-000002.tar'", [8, 9]),
        ("list_contains(json.tags, 'odd') AND cls - 1 = 0", [1, 7]),
        ("len(list_filter(json.tags, lambda tag: tag = 'odd')) > 0 AND index < 4", [1, 3]),
        ("(json->>'score') = '0.2' AND json.score < 1", [2]),
        ('json."Odd name" BETWEEN 4 AND 5', [4, 5]),
        ("year(DATE '2020-01-01') = 2020", list(range(10))),
    ],
)
def test_a_condition_keeps_the_samples_for_which_it_is_true(data, sql, expected):
    chosen = data.where(sql)
    assert len(chosen) == len(expected)
    assert [sample["__key__"] for sample in chosen] == [keys(10)[at] for at in expected]


@pytest.mark.parametrize(
    "sql",
    [
        "key IN (SELECT * FROM read_csv('{folder}/ids.csv'))",
        "EXISTS (FROM read_text('{folder}/ids.csv'))",
        "key IN (FROM '{folder}/ids.csv')",
        "read_text('{folder}/ids.csv') IS NULL",
        "true; COPY (SELECT 1) TO '{folder}/made.csv'",
        "true); ATTACH '{folder}/made.db'; --",
        "true; SELECT 1",
        "true UNION SELECT 3",
        "true LIMIT 2",
        "true ORDER BY key",
        "true USING SAMPLE 2",
        "true\0; SELECT 1",
        "random() < 0.5",
        "now() > DATE '2020-01-01'",
        "getenv('HOME') != ''",
        "row_number() OVER () < 3",
        "cls > avg(cls)",
        "COLUMNS(*) IS NOT NULL",
        "cls = ?",
        "cls >",
        "abs(" * 5000 + "1" + ")" * 5000,
        "",
    ],
    ids=lambda sql: sql[:30].replace("\0", ""),
)
def test_anything_but_a_steady_condition_on_one_sample_is_refused(data, tmp_path, sql):
    (tmp_path / "ids.csv").write_text("key\ns0001\n")
    with pytest.raises(wdsload.UsageError, match="where"):
        data.where(sql.format(folder=tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["ids.csv"]


def test_the_database_itself_cannot_reach_files(tmp_path):
    import duckdb

    from wdsload.table.sql import query

    (tmp_path / "ids.csv").write_text("key\ns0001\n")
    with pytest.raises(duckdb.PermissionException):
        query(f"SELECT * FROM read_csv('{tmp_path}/ids.csv')")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("json.scor > 0", "Did you mean 'json.score'"),
        ('txt = "cat"', "no column 'cat'.*single quotes"),
        ("txt > 3", r"'txt' is text: .*train-000000.tar, sample 's0001' has \"it's 1\""),
        (lambda metadata: True, "use filter"),
    ],
)
def test_a_faulty_condition_names_the_cause(data, sql, expected):
    with pytest.raises(wdsload.UsageError, match=expected):
        data.where(sql)


@pytest.mark.parametrize("share", [0, 0.00005, 0.3, 1])
def test_a_bitmap_is_the_same_selection_as_its_numbers(share):
    noise, parent = np.random.default_rng(0), Everything(5 * BLOCK + 7, 10**9, "data")
    numbers = np.flatnonzero(noise.random(parent.count) < share)
    builder = BitmapBuilder(parent.count)
    for lot in np.array_split(numbers, 11):
        builder.add(lot)
    kept, picked = Kept(parent, builder.finish()), Picked(parent, numbers)
    assert (kept.count, kept.identity, kept.run) == (picked.count, picked.identity, picked.run)
    entries = noise.permutation(len(numbers))
    assert (kept.resolve(entries, 0).number == numbers[entries]).all()


def test_without_duckdb_only_conditions_and_json_ask_for_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wdsload.pack, "selecting", selecting)  # put back after its second import
    monkeypatch.setitem(sys.modules, "duckdb", None)
    for name in "table.sql", "table.conditions", "pack.selecting":
        monkeypatch.delitem(sys.modules, f"wdsload.{name}", raising=False)
    samples = ({"__key__": key, "cls": 1, "json": {"a": 1}} for key in keys(2))
    data, scores = wdsload.open(write(tmp_path / "data", samples)), tmp_path / "scores.csv"
    scores.write_text("key,score\n" + "".join(f"{key},{n}\n" for n, key in enumerate(keys(2))))
    for refused in lambda: data.where("cls = 1"), lambda: data.table("json.a"):
        with pytest.raises(wdsload.UsageError, match=r"need DuckDB\. Run: pip install"):
            refused()
    with pytest.raises(wdsload.UsageError, match="no column 'clss'"):
        data.table("clss")
    kept = data.join(scores).filter(lambda sample: sample["score"] > 0)
    assert kept.table("score", "cls").to_pylist() == [{"score": 1, "cls": 1}]
    command = "select", tmp_path / "data", tmp_path / "kept", "--join", scores
    assert run(*command, "--where", "score > 0") == 2
    assert "need DuckDB" in capsys.readouterr().err
    assert run(*command) == 0
