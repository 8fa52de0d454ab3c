"""Built-in and stored columns, as `table` and the functions of `filter` see them."""

import io
import json
import pickle
import shutil
import subprocess
import sys
import wave

import numpy as np
import pytest

import wdsload
from tests.support.datasets import flip_a_bit, keys, write, write_numbers, write_pictures
from wdsload.columns import column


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


@pytest.mark.parametrize("count", [4, 200])
def test_a_json_object_keeps_only_its_own_keys(tmp_path, count):
    documents = [{"tags": {f"t{n}": n}, "mixed": [0.5, True]} for n in range(count)]
    data = wdsload.open(write_documents(tmp_path, [*documents, {}], 150))
    expected = [*(document["tags"] for document in documents), None]
    assert values(data, "json.tags") == [s["t"] for s in data.attach(t="json.tags")] == expected
    assert repr(data.attach(m="json.mixed")[0]["m"]) == "[0.5, True]"
    assert len(data.filter(lambda metadata: "t1" in metadata.get("json.tags", ()))) == 1
    for sql in "json.tags.t1 = 1", "json.tags['t1'] > 0", "'t1' IN json_keys(json.tags)":
        assert values(data.where(sql), "index") == [1]
    assert len(data.where("json.tags IS NULL")) == 1


def test_a_condition_sees_objects_with_optional_keys(tmp_path):
    documents = [{"boxes": [{"name": "cat"}, {"name": "dog", "area": 9}]}, {"boxes": []}, {}]
    data = wdsload.open(write_documents(tmp_path, documents, 1))
    sql = "len(list_filter(json.boxes, box -> box.name = 'dog' AND box.area > 5)) > 0"
    assert values(data.where(sql), "index") == [0]
    assert values(data, "json.boxes") == [document.get("boxes") for document in documents]


def test_large_whole_numbers_in_json_are_exact_or_refused(tmp_path):
    documents = [{"id": 2**64 - 1, "n": 2**60 + 1}, {"id": -1, "n": 0.5}]
    data = wdsload.open(write_documents(tmp_path / "apart", documents, 1))
    assert values(data, "json.id") == [2**64 - 1, -1]
    assert len(data.where(f"json.id = {2**64 - 2}")) == 0
    ids = data.join({"id": np.array([2**64 - 2, 2**64 - 1], "u8"), "w": [1, 2]}, ("json.id", "id"))
    assert values(ids, "w") == [2, None]
    for each in data, wdsload.open(write_documents(tmp_path / "together", documents)):
        with pytest.raises(wdsload.DataError, match=r"sample 's000\d': 'json.n' is"):
            each.table("json.n")


def caught(metadata):
    try:
        return metadata["punsafe"] < 0.5
    except KeyError:
        return True


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    documents = [{"punsafe": number % 2} for number in range(4)]
    return wdsload.open(write_documents(tmp_path_factory.mktemp("rated"), documents))


@pytest.mark.parametrize(
    "asks",
    [
        lambda m: m.get("punsafe", 0) < 0.5,
        lambda m: "punsafe" not in m,
        lambda m: getattr(m, "punsafe", 0) < 0.5,
        lambda m: m.pop("punsafe", 0) < 0.5,
        lambda m: m.setdefault("punsafe", 0) < 0.5,
        lambda m: not m.keys() & {"punsafe"},
        lambda m: m.copy().get("punsafe") is None,
        caught,
    ],
)
def test_a_function_that_asks_for_an_unknown_name_is_refused(rated, asks):
    for use in rated.filter, lambda f: rated.bucket(f, 2), lambda f: rated.expand(lambda m: [f(m)]):
        with pytest.raises(wdsload.UsageError, match=r"Did you mean 'json.punsafe'"):
            use(asks)


def test_a_default_serves_nulls_and_the_parts_of_a_mix_that_lack_the_column(rated, tmp_path):
    def is_safe(m):
        assert list(m.keys()) == ["key", "width", "height", "frames", "fields", "variant"]
        assert pickle.loads(pickle.dumps(m)) == dict(m) == {**m}
        return m.get("json.punsafe", 0) < 0.5

    unrated = wdsload.open(write_numbers(tmp_path, 3))
    assert len(wdsload.mix([unrated, rated]).filter(is_safe)) == 5
    with pytest.raises(AttributeError, match="has no column"):
        rated.filter(lambda m: m.punsafe)


@pytest.mark.parametrize("frames", [8000, 80_000])
def test_the_duration_of_a_changed_shard_is_refused_and_not_cached(tmp_path, frames):
    def written(name, rate):
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, rate, 0, "NONE", ""))
            sound.writeframes(bytes(2 * frames))
        samples = ({"__key__": key, "wav": file.getvalue()} for key in keys(2))
        return write(tmp_path / name, samples) / "train-000000.tar"

    def durations(**options):
        column._recent.clear()
        return values(wdsload.open(shard.parent, cache_dir=tmp_path, **options), "duration")

    shard = written("data", 8000)
    shutil.copy(written("other", 1000), shard)
    with pytest.raises(wdsload.DataError, match=r"sample 's0000'.*damaged or changed"):
        durations()
    assert durations(on_error="skip") == [0, 0]
    shutil.copy(written("again", 8000), shard)
    assert durations() == [frames / 8000] * 2
