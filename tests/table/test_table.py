"""Built-in and stored columns, as `table` and the functions of `filter` see them."""

import json
import subprocess
import sys

import numpy as np
import pytest

import wdsload
from tests.support.datasets import flip_a_bit, keys, write, write_numbers, write_pictures
from wdsload.table import column


def values(pipeline, name):
    return pipeline.table(name)[name].to_pylist()


def write_documents(folder, documents, per_shard=2):
    pairs = zip(keys(len(documents)), documents, strict=True)
    texts = [(key, d if isinstance(d, bytes) else json.dumps(d).encode()) for key, d in pairs]
    return write(folder, ({"__key__": k, "json": t} for k, t in texts), max_count=per_shard)


def test_a_table_has_a_row_for_each_entry_in_stored_order(tmp_path):
    data = wdsload.open(write_pictures(tmp_path))
    table = data.select([20, 4, 4, 9]).shuffle().table("key", "index", "shard", "width", "cls")
    assert table.to_pydict() == {
        "key": ["s0020", "s0004", "s0004", "s0009"],
        "index": [20, 4, 4, 9],
        "shard": [f"train-00000{number}.tar" for number in (2, 0, 0, 1)],
        "width": [40, 32, 32, 48],
        "cls": [20, 4, 4, 9],
    }
    assert values(data, "txt") == [sample["txt"].decode() for sample in data]
    assert values(data, "fields")[:2] == [["cls", "png", "txt"], ["cls", "jpg", "txt"]]
    assert data.table().column_names == ["key", "shard", "index", "width", "height", "frames"]
    assert data.select([]).table("key", "cls").num_rows == 0


def test_a_mix_has_the_columns_of_its_parts(tmp_path):
    a, b = (wdsload.open(write_numbers(tmp_path / name, 3, prefix=name)) for name in "ab")
    mixed = wdsload.mix([a, b]).select([4, 0, 5, 1])
    assert values(mixed, "key") == ["b0001", "a0000", "b0002", "a0001"]


def test_json_paths_have_one_type_over_all_shards(tmp_path):
    documents = [{"a": 1, "b": {"c": [5, 6]}}, {"a": 2}, {}, {"a": None}, {"a": 0.5, "d.e": "x"}]
    data = wdsload.open(write_documents(tmp_path, documents))
    assert values(data, "json.a") == [1.0, 2.0, None, None, 0.5]
    assert values(data, "json.b.c") == [[5, 6], None, None, None, None]
    assert values(data, "json.b.c.1")[0] == 6
    assert values(data, "json.d.e")[4] == "x"
    assert len(data.filter(lambda metadata: metadata.json.get("a") == 2)) == 1


@pytest.mark.parametrize("per_shard", [2, 10])
@pytest.mark.parametrize("odd", ["high", True])
def test_a_value_of_another_type_names_its_sample(tmp_path, per_shard, odd):
    data = wdsload.open(write_documents(tmp_path, [{"a": 0.5}, {"a": 1}, {"a": odd}], per_shard))
    with pytest.raises(wdsload.DataError, match=rf"\.tar, sample 's0002': 'json.a' is {odd!r}"):
        data.table("json.a")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("widht", "Did you mean 'width'"),
        ("json.similarty", "Did you mean 'json.similarity'"),
        ("similarity", "Did you mean 'json.similarity'"),
        ("npy", "is not a column"),
    ],
)
def test_an_unknown_column_names_the_nearest(tmp_path, name, expected):
    sample = {"__key__": "a", "json": {"similarity": 1}, "npy": np.arange(2)}
    with pytest.raises(wdsload.UsageError, match=expected):
        wdsload.open(write(tmp_path, [sample])).table(name)


@pytest.mark.parametrize("text", [b'{"a": ', b'{"a": 1,}', b'{"a": "\xff"}', b""])
def test_a_bad_document_raises_or_is_null_as_advised(tmp_path, caplog, text):
    write_documents(tmp_path, [{"a": 1, "b": ", ]"}, text, b'\xef\xbb\xbf{"a": 3}'])
    with pytest.raises(wdsload.DataError, match=r"sample 's0001'.*on_error=\"skip\""):
        wdsload.open(tmp_path).table("json.a")
    assert values(wdsload.open(tmp_path, on_error="skip"), "json.a") == [1, None, 3]
    assert caplog.text.count("s0001") == 1


def test_a_damaged_field_names_its_sample(tmp_path):
    samples = ({"__key__": key, "txt": f"only here {key}"} for key in keys(3))
    shard = flip_a_bit(write(tmp_path, samples), "s0001", "txt")
    with pytest.raises(wdsload.DataError, match=rf"{shard}, sample 's0001'.*checksum"):
        wdsload.open(tmp_path).table("txt")


def test_a_remote_field_is_read_once_and_without_the_images(s3, tmp_path):
    noise = np.random.default_rng(0)
    samples = [{"__key__": k, "bin": noise.bytes(50_000), "cls": n} for n, k in enumerate(keys(30))]
    url = write(s3.url(), samples, max_count=8, storage_options=s3.options)
    for most_bytes in (20_000, 0):
        column._recent.clear()
        data = wdsload.open(url, storage_options=s3.options, cache_dir=tmp_path)
        data.table("key")
        store = data._definition.branches[0].dataset.store
        before = store.counters()["bytes"]
        assert values(data, "cls") == list(range(30))
        assert store.counters()["bytes"] - before <= most_bytes


def test_a_damaged_cache_is_made_again(tmp_path):
    data = wdsload.open(write_numbers(tmp_path / "data", 5), cache_dir=tmp_path / "cache")
    expected = values(data, "txt")
    (cached,) = (tmp_path / "cache" / "columns").iterdir()
    cached.write_bytes(cached.read_bytes().replace(b"text", b"tixt"))
    assert values(data, "txt") == expected


def test_opening_and_filtering_load_no_table_library(tmp_path):
    code = (
        "import sys, wdsload; wdsload.open(sys.argv[1]).filter(lambda m: m.key).split(a=1);"
        "assert not {'pyarrow', 'duckdb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write_numbers(tmp_path, 3)], check=True)
