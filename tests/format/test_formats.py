"""The index and the manifest: version 1 stays readable, and damage is never misread."""

import hashlib
import json
import random
import tracemalloc

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shards import mutate, numbered, opened, read_all, samples_of, write_packed
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError, Error
from wdsload.format import index, manifest
from wdsload.format.shard_list import ShardEntry
from wdsload.storage import Store


def edit_manifest(folder, edit):
    document = json.loads((folder / "shardindex.json").read_text())
    edit(document)
    (folder / "shardindex.json").write_text(json.dumps(document))


def test_version_1_has_not_changed(tmp_path, monkeypatch):
    """If this fails, old datasets may no longer open: add a version instead."""
    monkeypatch.setattr(manifest, "MAX_INLINE_SHARDS", 1)
    write_packed(tmp_path, numbered(100), max_count=70, metadata={"classes": ["a"]})
    write_packed(tmp_path, numbered(3), split="val")
    digests = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:12] for path in tmp_path.iterdir()
    }
    assert digests == {
        "39f10a17a295cbe9.shardlist.json": "540b62eabbf8",
        "39f10a17a295cbe9.wdstab": "10bf807fba19",
        "shardindex.json": "3ea8c35cde66",
        "train-000000.tar": "c331c2bcc6d3",
        "train-000000.tar.wdsidx": "d005b5e0e91f",
        "train-000001.tar": "d9340e963f73",
        "train-000001.tar.wdsidx": "969f03b8594f",
        "val-000000.tar": "761c69ff8b13",
        "val-000000.tar.wdsidx": "7ec1a718026c",
    }


sizes = st.sampled_from([0, 1, 255, 256, 2**16, 2**32, 2**40])
media = st.tuples(*[st.sampled_from([0, 28, 70_000])] * 3)
cells = st.dictionaries(
    st.sampled_from(["", "a", "b.é"]),
    st.tuples(sizes, sizes, st.integers(0, 2**64 - 1), media),
    min_size=1,
)
keys = st.binary(min_size=1, max_size=30).map(lambda key: key.replace(b"\0", b"0"))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(distinct=st.lists(st.tuples(keys, cells), max_size=4), repeats=st.sampled_from([1, 32, 65]))
def test_an_index_gives_back_its_rows(distinct, repeats):
    builder, rows = index.IndexBuilder(), distinct * repeats
    for key, row in rows:
        builder.add(key, [(field, *cell) for field, cell in row.items()])
    entry, data = builder.build("shard.tar", 2**41, b"")
    fields, read_keys, read_cells = index.read_index(data)
    assert (entry.count, entry.index_size) == (len(rows), len(data))
    assert read_keys.tolist() == [key for key, _ in rows]
    assert [
        {f: (*c[:3], c[3:]) for f, c in zip(fields, row, strict=True) if c[1] >= 0}
        for row in read_cells.tolist()
    ] == [row for _, row in rows]


def test_any_change_to_an_index_is_noticed(tmp_path):
    write_packed(tmp_path, numbered(150))
    rng, data = random.Random(0), (tmp_path / "train-000000.tar.wdsidx").read_bytes()
    page = len(data) // 3
    swapped = data[page : 2 * page] + data[:page] + data[2 * page :]
    for changed in {swapped, data[:page], *(mutate(data, rng) for _ in range(1000))} - {data}:
        with pytest.raises(DataError):
            index.read_index(changed)


def test_a_false_index_with_good_checksums_stays_inside_its_shard(tmp_path):
    write_packed(tmp_path, numbered(5))
    rng, data = random.Random(0), (tmp_path / "train-000000.tar.wdsidx").read_bytes()
    for _ in range(3000):
        body = mutate(data[:-8], rng)
        changed = body + xxhash.xxh64_intdigest(body).to_bytes(8, "little")
        try:
            _, _, read = index.read_index(changed)
        except DataError:
            continue
        assert len(read) == 5
        assert (read["offset"] + read["size"]).max() <= index.read_header(changed).shard_size


def test_newer_versions_are_refused(tmp_path):
    write_packed(tmp_path, numbered(5))
    path = tmp_path / "train-000000.tar.wdsidx"
    path.write_bytes(b"WDSIDX\2\0" + path.read_bytes()[8:])
    with pytest.raises(DataError, match="version 2"):
        read_all(tmp_path)
    edit_manifest(tmp_path, lambda document: document.update(wdsload_version=2))
    for use in (opened, lambda folder: write_packed(folder, [], split="val")):
        with pytest.raises(DataError, match=r"version 2.*Upgrade"):
            use(tmp_path)


def test_the_manifest_is_a_wids_index_of_the_default_split(tmp_path):
    write_packed(tmp_path, numbered(2), split="test")
    write_packed(tmp_path, numbered(5), max_count=3)
    document = json.loads((tmp_path / "shardindex.json").read_text())
    assert (document["__kind__"], document["wids_version"]) == ("wids-shard-index-v1", 1)
    assert [(s["url"], s["nsamples"], s["filesize"]) for s in document["shardlist"]] == [
        (name, count, (tmp_path / name).stat().st_size)
        for name, count in [("train-000000.tar", 3), ("train-000001.tar", 2)]
    ]


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("prefix", ["", "simplecache::"])
def test_a_manifest_never_runs_a_command(tmp_path, ours, prefix):
    write_packed(tmp_path, numbered(2))

    def edit(document):
        document["shardlist"][0]["url"] = f"{prefix}pipe:touch {tmp_path}/ran"
        if not ours:
            del document["wdsload_version"]

    edit_manifest(tmp_path, edit)
    with pytest.raises(DataError, match="names a command"):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_overwriting_removes_no_file_outside_the_folder(tmp_path):
    folder = tmp_path / "data"
    write_packed(folder, numbered(2))
    (tmp_path / "precious.tar").touch()
    edit_manifest(folder, lambda document: document["shardlist"][0].update(url="../precious.tar"))
    write_packed(folder, numbered(1), overwrite=True)
    assert (tmp_path / "precious.tar").exists()


def test_a_manifest_with_wrong_values_gives_an_error_or_the_right_samples(tmp_path):
    samples = write_packed(tmp_path, numbered(5), max_count=3)
    path, rng = tmp_path / "shardindex.json", random.Random(0)
    original = path.read_bytes()
    wrong = [None, -1, 0, 1, 2**31, 2**70, 1.5, True, "", "x", "\ud800", [], [[]], {}, {"a": None}]

    def change_a_value():
        document = node = json.loads(original)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or not node[key] or rng.random() < 0.2:
                node[key] = rng.choice(wrong)
                return json.dumps(document).encode()
            node = node[key]

    for number in range(800):
        path.write_bytes(change_a_value() if number % 2 else mutate(original, rng))
        try:
            assert samples_of(opened(path)) == samples
        except Error:
            continue


@pytest.mark.parametrize("text", ["", "[1]", "[" * 100_000, '{"wdsload_version": 1'], ids=len)
def test_a_damaged_manifest_is_not_passed_over(tmp_path, text):
    write_packed(tmp_path, numbered(2))
    (tmp_path / "shardindex.json").write_text(text)
    with pytest.raises(DataError, match=r"shardindex\.json cannot be used"):
        opened(tmp_path)


def test_a_manifest_is_read_as_unicode_or_refused(tmp_path):
    write_packed(tmp_path, numbered(2), metadata={"classes": ["кошка"]})
    path = tmp_path / "shardindex.json"
    text = json.dumps(json.loads(path.read_text()), ensure_ascii=False, indent=1)
    path.write_bytes(text.encode("cp1251"))
    with pytest.raises(DataError, match=r"shardindex\.json.*line \d+ is not UTF-8"):
        opened(tmp_path)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert opened(tmp_path).metadata == {"classes": ["кошка"]}


def test_a_long_shard_list_moves_to_a_verified_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_INLINE_SHARDS", 2)
    write_packed(tmp_path, numbered(9), max_count=2)
    samples = write_packed(tmp_path, numbered(7), max_count=2, overwrite=True)
    [table] = tmp_path.glob("*.wdstab")
    assert read_all(tmp_path) == samples

    as_wids = json.loads((tmp_path / "shardindex.json").read_text())
    del as_wids["wdsload_version"]
    (tmp_path / "wids.json").write_text(json.dumps(as_wids))
    assert read_all(tmp_path / "wids.json") == samples

    table.write_bytes(table.read_bytes()[:-1] + b"x")
    with pytest.raises(DataError, match="fails its checksum"):
        opened(tmp_path)


def test_a_billion_samples_open_in_little_memory(tmp_path):
    write_packed(tmp_path, numbered(1))
    builder = index.IndexBuilder()
    for number in range(30_000):
        builder.add(b"%d" % number, [("jpg", number, 1, 0, (0, 0, 0))])
    entry, data = builder.build("", 2**30, b"")
    (tmp_path / "33333.tar.wdsidx").write_bytes(data)
    entries = [ShardEntry(**vars(entry) | {"name": f"{n}.tar"}) for n in range(33_334)]
    manifest.publish(Store(), str(tmp_path), {"train": entries}, {})
    tracemalloc.start()
    try:
        dataset = opened(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 120 * len(entries)
    finally:
        tracemalloc.stop()
    assert DatasetReader(dataset).rows(np.array([10**9])).key_list() == ["10000"]
