"""Columns of shards that img2dataset and clip-retrieval wrote."""

import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsload


@pytest.fixture(scope="module")
def pool(shared_data):
    return shared_data / "tars" / "img2dataset"


@pytest.fixture(scope="module")
def documents(pool):
    found = []
    for path in sorted(pool.glob("*.tar")):
        with tarfile.open(path) as tar:
            found += [json.load(tar.extractfile(m)) for m in tar if m.name.endswith(".json")]
    return found


def keys(pipeline):
    return [sample["__key__"] for sample in pipeline]


def test_samples_are_kept_by_a_parquet_column_a_json_path_or_a_caption(pool, documents, warned):
    listed = sum(pq.read_metadata(path).num_rows for path in pool.glob("*.parquet"))
    assert listed > len(documents), "the tables also list failed downloads"
    wide = [each["key"] for each in documents if each["original_width"] > each["original_height"]]
    assert 0 < len(wide) < len(documents)
    data = wdsload.open(pool)
    for table in "{shard}.parquet", f"{pool}/*.parquet":
        assert keys(data.join(table).where("original_width > original_height")) == wide
    assert keys(data.where("json.original_width > json.original_height")) == wide
    frogs = [each["key"] for each in documents if "frog" in each["caption"]]
    assert keys(data.where("txt LIKE '%frog%'")) == frogs != []
    assert not warned()


def test_a_list_of_ids_is_kept(pool, documents, tmp_path):
    wanted, data = [each["key"] for each in documents[1::3]], wdsload.open(pool)
    (tmp_path / "ids.csv").write_text("\n".join(["key", *reversed(wanted)]))
    assert keys(data.join(tmp_path / "ids.csv").where("joined.key IS NOT NULL")) == wanted
    hashes = pa.table({"hash": [each["sha256"] for each in documents[1::3]]})
    assert keys(data.join(hashes, on=("json.sha256", "hash")).where("hash IS NOT NULL")) == wanted


def test_captions_are_swapped_in_from_another_file(pool, documents, tmp_path):
    rows = [{"url": each["url"], "better": f"really {each['caption']}"} for each in documents]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, reversed(rows))))
    data = wdsload.open(pool).join("{shard}.parquet").join(tmp_path / "new.jsonl", on="url")
    batch = data.decode(image="jpg").attach(text="better").batch(100)[0]
    assert batch["text"] == [row["better"] for row in rows]


def test_copies_share_a_row_and_index_or_shard_tells_them_apart(shared_data, warned):
    data = wdsload.open(shared_data / "tars" / "clip_retrieval")
    table = data.table("index", "shard", "key").append_column("score", [range(len(data))])
    distinct = sorted(set(keys(data)))
    scores = data.join(pa.table({"key": distinct, "score": range(len(distinct))})).table("score")
    assert scores[0].to_pylist() == [*map(distinct.index, keys(data))]
    with pytest.raises(wdsload.DataError, match=r"row 1 and .* both have key '123_456'"):
        data.join(table)
    for on in "index", ("shard", "key"):
        assert data.join(table, on=on).table("score")[0].to_pylist() == list(range(len(data)))
    assert len(data.where("key = '123_456' AND shard = 'image3.tar'")) == 1
    assert not warned()
