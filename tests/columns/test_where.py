"""Conditions choose by values, and can do nothing else."""

import datetime
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import wdsload
from tests.support.datasets import keys, write
from tests.support.packing import run
from wdsload.cli import select_tasks
from wdsload.plan.bitmap import STRIP, BitmapBuilder, Kept
from wdsload.plan.selection import Everything, Picked

ODD = [1, 3, 5, 7, 9]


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
        ("len(list_filter(json.tags, tag -> tag = 'odd' AND index > 6)) > 0", [7, 9]),
        ("list_transform(json.tags, (key, n) -> n + cls) = [1]", [3, 9]),
        ("list_reduce([cls, index], (a, b) -> a + b) = 2", [1]),
        ("len([tag FOR tag IN json.tags IF tag = 'odd']) = 1 AND len(json->'tags') > 2", ODD),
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

    from wdsload.columns.sql.database import query

    (tmp_path / "ids.csv").write_text("key\ns0001\n")
    with pytest.raises(duckdb.PermissionException):
        query(f"SELECT * FROM read_csv('{tmp_path}/ids.csv')")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("json.scor > 0", "Did you mean 'json.score'"),
        ('txt = "cat"', "no column 'cat'.*single quotes"),
        ("txt > 3", r"'txt' is text: .*train-000000.tar, sample 's0001' has \"it's 1\""),
        ("cls = 'cat'", r"'cls' is int64: .*train-000000.tar, sample 's0000' has 0"),
        (lambda metadata: True, "use filter"),
    ],
)
def test_a_faulty_condition_names_the_cause(data, sql, expected):
    with pytest.raises(wdsload.UsageError, match=expected):
        data.where(sql)


@pytest.fixture(scope="module")
def coded(data):
    table = {
        "key": keys(10),
        "code": [f"{number:03d}" for number in range(10)],
        "codes": [[f"{number:03d}"] for number in range(10)],
        "day": [datetime.date(2020, 1, 1 + number) for number in range(10)],
        "ok": [number == 3 for number in range(10)],
        "nothing": [None] * 10,
    }
    return data.join(pa.table(table))


@pytest.mark.parametrize(
    "sql",
    [
        "code = 3",
        "3.0 != code",
        "code IN ('001', 3)",
        "code NOT IN (1, 3)",
        "3 IN (index, code)",
        "code BETWEEN 1 AND 3",
        "code < 3",
        "(code, index) = (3, 3)",
        "(index, code) IN ((1, 1), (3, 3))",
        "code = index + 1",
        "code IS NOT DISTINCT FROM cls",
        "CASE code WHEN 3 THEN true END",
        "nullif(code, 3) IS NULL",
        "index > 99 AND (code = -3)::INTEGER = 1",
    ],
)
def test_text_is_not_compared_with_a_number(coded, sql):
    expected = r"text with a number. 'code' is text: the given table, row 1 has '000'.*TRY_CAST"
    with pytest.raises(wdsload.UsageError, match=expected):
        coded.where(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "code = '003'",
        "(code, index) IN (('003', 3), ('004', 5))",
        "CAST(code AS INTEGER) = 3 AND TRY_CAST(code AS DOUBLE) IN (3, 4)",
        "code IN ('003', NULL) OR code = nothing",
        "day > '2020-01-03' AND day IN ('2020-01-04') AND index = '3'",
        "ok = 1 AND ok = 'true'",
        "code[2:3] = 3",
        "code[2:3] > 2 AND code[2:3] < 3.5",
        "(json->>'Odd name') = 3 AND (json->>'score') = 0.3",
        "index = 3 AND (json->>'score') != 0 AND (json->'score') > 0",
        "len(list_filter(codes, x -> x = 3)) > 0",
    ],
)
def test_casts_and_literals_work_and_computed_text_is_compared_as_a_number(coded, sql):
    assert coded.where(sql).table("index")[0].to_pylist() == [3]


def test_a_lambda_of_any_function_neither_trips_nor_hides_the_check(coded):
    pytest.importorskip("duckdb", minversion="2", reason="invoke came with DuckDB 2")
    assert len(coded.where("invoke(lambda code: code = 3, index)")) == 1
    with pytest.raises(wdsload.UsageError, match="text with a number"):
        coded.where("invoke(lambda n: n > 0, index) AND code = 3")


def dated(data, form):
    days = [datetime.date(2024, 1 + number, 28 - number).strftime(form) for number in range(10)]
    return data.join({"key": keys(10), "day": days})


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%d.%m.%y", "%Y/%m/%d", "%d-%b-%Y", "%Y-%-m-%d"])
def test_dates_are_not_compared_letter_by_letter(data, form):
    joined = dated(data, form)
    for sql in "day > '2024-03-01'", "day != '2024-01-28'", "trim(day) <= '2024-03-01'":
        with pytest.raises(wdsload.UsageError, match=r"letter by letter: .*row 1 .*strptime"):
            joined.where(sql)
    parsed = f"strptime(day, '{form}')"
    assert len(joined.where(f"{parsed} > '2024-03-01' OR day = 'none'")) == 8
    assert len(joined.where(f"strftime({parsed}, '%Y-%m-%d') > '2024-03-01'")) == 8


def test_dates_whose_letters_sort_rightly_are_compared(data):
    assert len(dated(data, "%Y-%m-%d").where("day > '2024-03-01'")) == 8
    assert len(dated(data, "%Y/%m/%d").where("day > '2024/03/01'")) == 8
    with pytest.raises(wdsload.UsageError, match="row 10 has '1/2/2020'"):
        days = ["2024-01-01"] * 9 + ["1/2/2020"]
        data.join({"key": keys(10), "day": days}).where("day > '2024-03-01'")


@pytest.fixture(scope="module")
def measured(data):
    nan = float("nan")
    table = {
        "key": keys(4),
        "likes": [9, 1, 0, 0],
        "views": [10, 10, 0, 5],
        "scores": [[1.0], [nan], [0.1, nan], None],
        "boxes": [[{"area": 1.0}], [{"area": nan}], [], None],
        "price": pa.array(map(Decimal, ["0.30", "0.57", "4.35", "1.10"]), pa.decimal128(5, 2)),
        "id": pa.array([Decimal(2**70 + n) for n in range(4)], pa.decimal128(38, 0)),
        "written": ["1", "nan", "0", "0"],
    }
    return data.select(range(4)).join(pa.table(table))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("likes / views > 0.5", [0]),
        ("NOT likes / views > 0.5", [1, 3]),
        ("width / height > 1.5", []),
        ("greatest(likes / views, 0) * 2 > 1", [0]),
        ("coalesce(likes / views, 7) = 7", [2]),
        ("isnan(likes / views) AND NOT isfinite(likes / views) AND likes / views IS NULL", [2]),
        ("sqrt(likes - 1) >= 0", [0, 1]),
        ("least(9, " * 20 + "likes / views" + ")" * 20 + " > 0.5", [0, 2]),
        ("len(list_filter([likes], x -> x / views > 0.5)) > 0", [0]),
        ("list_max(list_transform([likes], x -> x / views)) > 0.5", [0]),
        ("list_max(scores) > 0.5", [0]),
        ("isnan(scores[1]) AND scores IS NOT NULL", [1]),
        ("boxes[1].area > 0", [0]),
        ("CAST(written AS DOUBLE) > 0", [0]),
        ("price <= 0.57", [0, 1]),
        ("price = 4.35 OR price * 3 = 3.3", [2, 3]),
        (f"id = {2**70 + 1}", [1]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_nan_is_null_and_decimals_are_exact(measured, sql, expected):
    assert measured.where(sql).table("index")[0].to_pylist() == expected


def test_python_gets_a_decimal_as_the_number_that_it_would_write(measured):
    assert len(measured.filter(lambda metadata: metadata.price <= 0.57)) == 2
    assert measured.attach("price", "id")[1]["id"] == 2**70 + 1
    assert measured.attach("price").batch(4)[0]["price"].tolist() == pytest.approx(
        [0.3, 0.57, 4.35, 1.1]
    )
    assert measured.table("price")[0][1].as_py() == Decimal("0.57")


def test_an_error_does_not_pass_a_sample_s_escapes_to_the_terminal(data):
    with pytest.raises(wdsload.UsageError, match="x1b") as caught:
        data.join({"key": keys(10), "t": ["\x1b[2J"] * 10}).where("CAST(t AS INT) > 1")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("share", [0, 0.00005, 0.3, 1])
def test_a_bitmap_is_the_same_selection_as_its_numbers(share):
    noise, parent = np.random.default_rng(0), Everything(5 * STRIP + 7, 10**9, "data")
    numbers = np.flatnonzero(noise.random(parent.count) < share)
    builder = BitmapBuilder(parent.count)
    for lot in np.array_split(numbers, 11):
        builder.add(lot)
    kept, picked = Kept(parent, builder.finish()), Picked(parent, numbers)
    assert (kept.count, kept.identity, kept.run) == (picked.count, picked.identity, picked.run)
    entries = noise.permutation(len(numbers))
    assert (kept.resolve(entries, 0).number == numbers[entries]).all()


def test_without_duckdb_only_conditions_and_json_ask_for_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wdsload.cli, "select_tasks", select_tasks)  # put back after its re-import
    monkeypatch.setitem(sys.modules, "duckdb", None)
    for name in (
        "columns.sql.database",
        "columns.sql.expression",
        "select.where",
        "cli.select_tasks",
    ):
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


@pytest.mark.parametrize("times", [0, 2, STRIP // 2, STRIP // 2 + 1])
def test_filter_lists_no_numbers_but_is_the_selection_that_select_makes(data, monkeypatch, times):
    monkeypatch.setattr("wdsload.select.counts.MAX_LISTED_ENTRIES", 1)
    many = wdsload.mix([data.select([0]).repeat(times), data.select([1]).repeat(times)])
    kept = many.filter(lambda metadata: metadata.cls == 1)._definition.selection
    listed = many.select(np.arange(times, 2 * times))._definition.selection
    assert (kept.count, kept.identity) == (times, listed.identity)


@pytest.mark.parametrize(
    ("habit", "advice", "sql", "count"),
    [
        ("min(cls, index) > 1", r"least\(a, b\)", "least(cls, index) > 1", 3),
        ("(cls = 0) & (index > 3)", "AND, OR and NOT", "cls = 0 AND index > 3", 2),
        ("(cls < 1) | (index > 8)", "AND, OR and NOT", "cls < 1 OR index > 8", 4),
        ("txt == None", "IS NULL", "txt IS NULL", 1),
        ("txt is not None", "IS NOT NULL", "txt IS NOT NULL", 9),
        ("txt.upper() LIKE 'IT%'", r"as lower\(txt\)", "upper(txt) LIKE 'IT%'", 9),
    ],
)
def test_habits_from_python_get_advice_that_works(data, habit, advice, sql, count):
    with pytest.raises(wdsload.UsageError, match=advice):
        data.where(habit)
    assert len(data.where(sql)) == count
