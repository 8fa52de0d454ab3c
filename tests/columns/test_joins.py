"""Side tables: every format gives the same columns, and bad ones name their file and row."""

import ast
import gc
import gzip
import json
import pickle
import weakref

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import wdsload
from tests.support.datasets import write
from tests.support.promises import check_promises
from wdsload.columns.arrays import TEXT
from wdsload.columns.join import hash_table
from wdsload.columns.join.in_use import matchers
from wdsload.errors import ChangedError

KEYS = [f"{number:06d}" for number in range(10, 16)]
ROWS = {
    "key": KEYS[::-1],
    "score": [0.5, 0.25, None, 1.0, 0.125, 0.75],
    "votes": [5, 4, 3, 2, 1, 0],
    "ok": [True, False, True, True, False, True],
    "caption": ["a, b", "café", 'a "b"', "007", "two\nlines", "x;y"],
}
EXPECTED = {name: values[::-1] for name, values in ROWS.items()}


def samples():
    return ({"__key__": k, "txt": f"old {k}", "json": {"uid": f"u{k}"}} for k in KEYS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return wdsload.open(write(tmp_path_factory.mktemp("data"), samples(), max_count=4))


def csv_text(**options):
    return pandas.DataFrame(ROWS).to_csv(index=False, **options)


def jsonl_text():
    return "\n".join(json.dumps(row) for row in pa.table(ROWS).to_pylist())


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def columns(pipeline, *names):
    return pipeline.table(*names or ROWS).to_pydict()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", csv_text()),
        ("t.CSV", "\ufeff" + csv_text(lineterminator="\r\n")),
        ("t.csv", "sep=;\n" + csv_text(sep=";", decimal=",").replace("True", "TRUE")),
        (
            "t.csv",
            "Scores of May,,,,\n\n" + csv_text().replace("key,score", "Key,SCORE") + ",,,,\n",
        ),
        ("t.csv", csv_text(quoting=1)),
        ("t.txt", csv_text(sep="\t").encode("utf-16")),
        ("t.tsv.gz", gzip.compress(csv_text(sep="\t").encode())),
        ("t.jsonl", jsonl_text()),
        (
            "t.jsonl",
            "\ufeff" + jsonl_text().replace('"score": null, ', "").replace("\n", "\r\n\r\n"),
        ),
    ],
    ids=range(9),
)
def test_a_text_file_as_people_save_it_gives_the_clean_result(data, tmp_path, name, content):
    assert columns(data.join(saved(tmp_path / name, content))) == EXPECTED


def test_tables_in_memory_globs_and_folders_give_the_same(data, tmp_path, warned):
    table = pa.table(ROWS)
    pq.write_table(table[:2], tmp_path / "a.parquet")
    pq.write_table(
        table[2:].cast(table.schema.set(2, pa.field("votes", "int8"))), tmp_path / "b.parquet"
    )
    frame = pandas.DataFrame(ROWS).astype({"caption": "category"})
    patterns = f"{tmp_path}/*.parquet", f"{tmp_path}/{{a,b}}.parquet"
    for source in table, frame, frame.set_index("key"), tmp_path, *patterns:
        assert columns(data.join(source)) == EXPECTED
    assert not warned()


def test_tables_beside_remote_shards_are_read_without_their_other_columns(s3, tmp_path):
    write(tmp_path, samples(), max_count=4)
    noise = [np.random.default_rng(row).bytes(200_000) for row in range(6)]
    for shard in tmp_path.glob("*.tar"):
        pq.write_table(pa.table(ROWS | {"embedding": noise}), shard.with_suffix(".parquet"))
    data = wdsload.open(s3.upload(tmp_path), storage_options=s3.options)
    assert columns(data.join("{shard}.parquet")) == EXPECTED
    assert data._definition.branches[0].dataset.store.counters()["bytes"] < 200_000
    assert columns(data.join(tmp_path / "{shard}.parquet")) == EXPECTED
    with pytest.raises(FileNotFoundError, match=r"train-00000\d.tar has no table to join"):
        data.join("{shard}.csv")


def test_a_join_may_be_on_any_column_and_on_an_earlier_join(data):
    first = pa.table({"id": [f"u{key}" for key in KEYS], "group": [1, 1, 2, 2, 2, 1]})
    second = pa.table({"group": [2.0, 1.0], "more": [{"name": "two"}, {"name": "one"}]})
    joined = data.join(first, on=("json.uid", "id")).join(second, on="group")
    assert columns(joined.where("more.name = 'two'"), "key") == {"key": KEYS[2:5]}
    assert len(joined.filter(lambda metadata: metadata.group == 1)) == 3
    assert joined.table().column_names[6:] == ["id", "group", "more"]


def test_unmatched_samples_are_null_and_counted_among_those_chosen(data, warned):
    table = pa.table(ROWS)[:4]
    assert columns(data.join(table), "votes") == {"votes": [None, None, 2, 3, 4, 5]}
    (message,) = warned()
    assert "2 of 6 samples" in message and "'000010'" in message
    data.select(range(2, 6)).repeat(2).join(table)
    assert not warned()


def test_a_built_in_name_is_not_replaced_but_a_stored_one_is(data):
    joined = data.join(pa.table({"key": KEYS, "width": [9] * 6, "txt": ["new"] * 6})).select([0])
    expected = {"width": [0], "joined.width": [9], "txt": ["new"]}
    assert columns(joined, *expected) == expected
    assert joined[0]["txt"] == b"old 000010" and joined.attach("txt")[0]["txt"] == "new"


@pytest.mark.parametrize(
    ("content", "call", "expected"),
    [
        ("key,w\n000011,1\n\n000010,2\n000011,3", None, r"row 1 \(line 2\) and .*row 3 \(line 5\)"),
        ("key,w\n10,1\n11,2", None, r"No sample.*'000010', but .*row 1 .* '10'.*leading zeros"),
        ("key,w\n", None, "No sample.*is empty"),
        ("id,w\n000010,1", None, "no column 'key'"),
        ("key,w,w\n000010,1,2", None, "two columns are named 'w'"),
        ("key,w\n000010,1\n000011,1,5", None, "line 3: the row has 3 cells"),
        ('key,w\n000010,"1\n000011,1', None, "line 2: cannot read the row"),
        ("key,w\n000010,caf\xe9".encode("cp1252"), None, "line 2 is not UTF-8"),
        ("key,w\n000010,1\n000011,?", "where", r"'w' is text: .*row 2 \(line 3\) has '\?'"),
        ('key,w\n000010,7\n000011,"1,234"', "where", r"row 2 \(line 3\) has '1,234'"),
        ("key,w\n000010,1\n000011,high", "weighted", r"row 2 \(line 3\): 'w' is 'high'"),
        ("key,w\n000011,-1\n000010,1", "weighted", r"row 1 \(line 2\): 'w' is -1"),
        ("key,w\n000010,1\n000011,", "weighted", r"row 2 \(line 3\): 'w' is null"),
        ("key,w\n000010,1", "weighted", r"sample '000011', which has no row in .*'w' is null"),
        ('{"key": 10, "w": 1}', None, r"row 1 \(line 1\): 'key' is 10, of type int64"),
        ('{"key": "000010", "w": 1}\n{"key": "000011", "w": "x"}', None, r"line 2\): 'w' is 'x'"),
        ('{"key": "000010", "w": 1}\n{"key": ', None, "line 2: a line must be one JSON object"),
    ],
)
def test_a_bad_table_names_its_file_and_row(data, tmp_path, content, call, expected):
    path = saved(tmp_path / ("side.jsonl" if content[0] == "{" else "side.csv"), content)
    with pytest.raises(wdsload.Error, match=expected) as caught:
        joined = data.join(path)
        getattr(joined, call)("w > 0" if call == "where" else "w")
    assert str(path) in str(caught.value)


def test_bad_parquet_files_are_named(data, tmp_path):
    path = tmp_path / "side.parquet"
    pq.write_table(pa.table({"key": range(10, 16), "w": range(6)}), path)
    with pytest.raises(wdsload.DataError, match=r"side.parquet, row 1: 'key' is 10, of type int64"):
        data.join(path)
    pq.write_table(pa.table(ROWS), path)
    joined = data.join(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ChangedError, match="Join it again"):
        joined.table("score")
    with pytest.raises(wdsload.DataError, match=r"side.parquet is no Parquet file, or is damaged"):
        data.join(path)


@pytest.mark.parametrize("cell", ["1.200", "1,200", "1 200", "#DIV/0!", "(3)"])
def test_a_doubtful_number_keeps_its_column_text_and_warns(data, tmp_path, warned, cell):
    path = saved(tmp_path / "t.csv", f"index;w\n0;5\n1;{cell}\n2;7")
    assert columns(data.select([0, 1, 2]).join(path, on="index"), "w") == {"w": ["5", cell, "7"]}
    (message,) = warned()
    assert f"t.csv, row 2 (line 3): 'w' is {cell!r}" in message


def test_forked_workers_of_a_dataloader_attach_values_too(data):
    pipeline = data.join(pa.table(ROWS)).where("votes >= 0").attach("votes", uid="json.uid")
    (batch,) = DataLoader(pipeline, 6, num_workers=1, multiprocessing_context="fork", timeout=120)
    assert (batch["votes"].tolist(), batch["uid"][5]) == (EXPECTED["votes"], "u000015")


def test_ids_stay_text_in_any_csv_column(data, tmp_path):
    path = saved(tmp_path / "t.csv", f"index,id,long\n1,000012,{'9' * 20}\n0,13,1")
    joined = data.select([0, 1]).join(path, on="index")
    assert columns(joined, "id", "long") == {"id": ["13", "000012"], "long": ["1", "9" * 20]}


def test_equal_hashes_do_not_make_a_match(monkeypatch):
    monkeypatch.setattr(hash_table.arrays, "hashes", lambda keys: np.full(len(keys), 2**64 - 1))
    alike = hash_table.Lookup([pa.array(["0000000001", "0000000002", "1000000001"], TEXT)])
    assert alike.find([pa.array(["1000000001", "0000000003"], TEXT)]).tolist() == [
        2,
        hash_table.NONE,
    ]
    theirs = pa.array([*"abcdefghijkl", None, "b"], TEXT)
    found = hash_table.Lookup([theirs]).find([pa.array(["l", "b", "z", None, "a"], TEXT)])
    assert found.tolist() == [11, hash_table.SEVERAL, hash_table.NONE, hash_table.NONE, 0]


def test_a_large_lookup_agrees_with_a_dict():
    noise = np.random.default_rng(0)
    theirs, ours = (
        [f"key/{n}" * (n % 3 + 1) for n in noise.integers(9000, size=5000)] for _ in "ab"
    )
    rows = {}
    for row, key in enumerate(theirs):
        rows[key] = hash_table.SEVERAL if key in rows else row
    found = hash_table.Lookup([pa.array(theirs, TEXT)]).find([pa.array(ours, TEXT)])
    assert found.tolist() == [rows.get(key, hash_table.NONE) for key in ours]


def test_attached_values_reach_samples_batches_and_later_stages(data):
    joined = data.join(pa.table(ROWS))
    before = joined.attach("votes", uid="json.uid", text="caption").decode(text="txt", old="txt")
    after = joined.decode(old="txt").attach("votes", uid="json.uid").attach(text="caption")
    for pipeline in before, after:
        batch = pipeline.transform("text", str.upper).batch(6)[0]
        assert batch["votes"].tolist() == EXPECTED["votes"] and batch["votes"].dtype == torch.int64
        assert batch["text"] == [caption.upper() for caption in EXPECTED["caption"]]
        assert (batch["uid"][0], batch["old"][0]) == ("u000010", "old 000010")
    assert joined.attach("score").batch(6)[0]["score"] == EXPECTED["score"]
    assert joined.map(lambda sample: {}).attach("ok").to_tuple("ok")[0] == (True,)
    assert pickle.loads(pickle.dumps(after))[2] == after[2]
    with pytest.raises(wdsload.UsageError, match=r"attach\(text='caption'\)"):
        joined.attach(txt="caption").decode(text="txt")


def test_each_part_of_a_mix_attaches_its_own_values(data):
    parts = [data.attach(value="index"), data.join(pa.table(ROWS)).attach("ok", value="caption")]
    batch = wdsload.mix(parts).select([7, 1]).batch(2)[0]
    assert (batch["value"], batch["ok"]) == (["two\nlines", 1], [False, None])


def test_the_promises_hold_with_attached_values(data):
    chosen = data.join(pa.table(ROWS)).attach("votes", "caption").repeat(4).shuffle().decode()
    steps = check_promises(lambda size: chosen.map(dict).batch(global_size=size), KEYS * 4)
    captions = dict(zip(KEYS, EXPECTED["caption"], strict=True))
    assert all(row["caption"] == captions[row["__key__"]] for step in steps for row in step)


@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d.where("votes >= 2"),
        lambda d: d.filter(lambda metadata: metadata.votes >= 2),
        lambda d: d.weighted("votes"),
        lambda d: d.balance("votes"),
        lambda d: d.split(by="votes", a=0.5, b=0.5)["a"],
    ],
)
def test_a_state_is_refused_only_if_the_table_changed_the_selection(data, tmp_path, choose):
    def loader(**changes):
        pq.write_table(pa.table(ROWS | changes), tmp_path / "t.parquet")
        chosen = choose(data.join(tmp_path / "t.parquet")).attach("caption")
        return chosen.shuffle().batch(1).load(workers=0)

    first = loader()
    running = iter(first)
    next(running)
    state, rest = first.state_dict(), [batch["__key__"] for batch in running]
    recaptioned = loader(caption=["new"] * 6)
    recaptioned.load_state_dict(state)
    assert [(b["__key__"], b["caption"]) for b in recaptioned] == [(k, ["new"]) for k in rest]
    with pytest.raises(wdsload.StateError):
        loader(votes=[0, 0, 7, 8, 9, 9]).load_state_dict(state)


def test_long_ids_match_exactly_or_are_refused(tmp_path):
    ids = [2**62 + 1, 2**62 + 2, 2**24 + 1]
    rows = ({"__key__": f"k{n}", "json": {"id": n}} for n in ids)
    data, on = wdsload.open(write(tmp_path / "data", rows)), ("json.id", "id")
    (tmp_path / "ids.csv").write_text("id,n\n" + "".join(f"{n},{n % 10}\n" for n in ids[::-1]))
    assert data.join(tmp_path / "ids.csv", on).table("n")[0].to_pylist() == [n % 10 for n in ids]
    with pytest.raises(wdsload.DataError, match=r"row 2: 'id' is .* too large"):
        data.join(pa.table({"id": [2.0**24 + 1, float(ids[0])]}), on)


def other_samples():
    return ({"__key__": key, "txt": "new"} for key in KEYS)


def test_shards_of_one_name_in_two_folders_do_not_share_rows(tmp_path):
    folders = write(tmp_path / "a", samples()), write(tmp_path / "b", other_samples())
    both, table = wdsload.open(folders), pa.table({"shard": ["train-000000.tar"] * 6, **ROWS})
    for folder in tmp_path, *folders:
        pq.write_table(table, folder / "train-000000.parquet")
    with pytest.raises(wdsload.DataError, match=r"a/train.* and .*b/train.*beside its tar"):
        both.join(tmp_path / "{shard}.parquet")
    assert columns(both.join(["{shard}.parquet"]), "votes") == {"votes": EXPECTED["votes"] * 2}
    with pytest.raises(wdsload.DataError, match=r'same row.*on="index"\.'):
        both.join(table, on=("shard", "key"))
    apart = both.select([0, 1, 10, 11]).join(tmp_path / "{shard}.parquet")
    assert columns(apart, "votes") == {"votes": [0, 1, 4, 5]}
    with pytest.raises(wdsload.UsageError, match="a join of its own"):
        both.join(["{shard}.parquet", "{shard}.csv"])


def test_a_repeated_key_is_refused_unless_its_samples_are_copies(data, tmp_path):
    copy, other = write(tmp_path / "copy", samples()), write(tmp_path / "other", other_samples())
    copies = wdsload.open([copy, write(tmp_path / "again", samples(), max_count=2)])
    assert columns(copies.join(ROWS), "votes") == {"votes": EXPECTED["votes"] * 2}
    both = wdsload.open([copy, other])
    with pytest.raises(wdsload.DataError, match=r"copy/.*'0000\d\d' and .*other/.*on=\"index\""):
        both.join(ROWS)
    ids = both.table("index", "key").rename_columns(["index", "id"])
    shared = both.join(ids, on="index").join(ROWS, on=("id", "key"))
    assert columns(shared, "votes") == {"votes": EXPECTED["votes"] * 2}


def test_numbers_as_other_locales_write_them_are_numbers(data, tmp_path):
    rows = ["key;n;x;ids", "000010;1\u00a0400;\u22120,5;12 345", "000011;\u22127;2\u202f000,25;1"]
    (tmp_path / "t.csv").write_text("\n".join(rows), "utf-8")
    expected = {"n": [1400, -7], "x": [-0.5, 2000.25], "ids": ["12 345", "1"]}
    assert columns(data.select([0, 1]).join(tmp_path / "t.csv"), *expected) == expected


@pytest.mark.parametrize("kind", ["uint8", "int16", "int32", "uint32"])
def test_arithmetic_on_narrow_integers_does_not_overflow(data, kind):
    joined = data.join(pa.table({"key": KEYS, "n": np.arange(250, 256, dtype=kind)}))
    assert len(joined.where("n * n * n * n * n > 1e12 AND n - 255 < 0")) == 3


def test_a_column_in_the_wrong_place_gets_advice_that_works(data):
    joined = data.join(pa.table(ROWS))
    with pytest.raises(wdsload.UsageError, match=r"use attach\(text='caption'\)"):
        joined.decode(text="caption")
    assert joined.attach(text="caption")[0]["text"] == EXPECTED["caption"][0]
    with pytest.raises(wdsload.UsageError, match="For several, pass lambda"):
        joined.bucket(("ok", "votes"), 2)
    assert len(joined.bucket(lambda s: (s["ok"], s["votes"]), 2)) == 6


@pytest.mark.parametrize("on", ["key", "index", ("shard", "key")])
def test_ids_that_repeat_in_a_mix_are_refused(data, tmp_path, on):
    table = data.table("index", "shard", "key").append_column("n", [range(6)])
    assert columns(wdsload.mix([data, data]).join(table, on), "n") == {"n": [*range(6)] * 2}
    other = wdsload.open(write(tmp_path, other_samples(), max_count=4))
    with pytest.raises(wdsload.DataError, match="before mixing"):
        wdsload.mix([data, other]).join(table, on)
    assert len(wdsload.mix([data.join(table, on), other.join(table, on)])) == 12


@pytest.mark.parametrize("name", ["key", "Sample id"])
def test_a_list_of_ids_that_chooses_nothing_is_refused(data, tmp_path, name):
    listed = data.join(pa.table({name: KEYS[:2]}), on=("key", name))
    for use in list, lambda d: d.batch(2).load(), lambda d: d[0], lambda d: d.save(tmp_path):
        with pytest.raises(wdsload.UsageError, match="4 of 6 samples have no match") as caught:
            use(listed)
    advised = ast.literal_eval(str(caught.value).rpartition("where")[2])
    assert listed.where(advised).batch(6)[0]["__key__"] == KEYS[:2]
    assert listed.where(advised.replace("NOT ", "")).batch(6)[0]["__key__"] == KEYS[2:]
    assert len(list(data.join({"key": KEYS}))) == 6


def test_some_rows_of_a_data_frame_are_a_list_of_ids_too(data, warned):
    ids = pandas.DataFrame({"key": KEYS}).iloc[[0, 1, 4]]
    assert len(data.join(ids).where("joined.key IS NOT NULL")) == 3 and not warned()


@pytest.mark.parametrize("kind", [list, set, np.array, pandas.Series])
def test_bare_ids_get_advice_that_works(data, kind):
    ids = kind(KEYS[:2])
    with pytest.raises(wdsload.UsageError, match=r"join\({'key': list\(ids\)}\)"):
        data.join(ids)
    assert len(data.join({"key": list(ids)}).where("joined.key IS NOT NULL")) == 2


def test_what_a_join_has_read_is_freed_with_its_pipeline(data):
    table = pa.table({"key": data.table("key")["key"], "n": range(len(data))})
    joined = data.join(table).attach("n")
    assert pickle.loads(pickle.dumps(joined))[1]["n"] == joined[1]["n"] == 1
    matcher = weakref.ref(matchers[joined._definition.branches[0].joins[0]])
    del joined
    gc.collect()
    assert matcher() is None
