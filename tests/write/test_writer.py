import io
import json
import subprocess
import tarfile

import numpy as np
import pytest
from PIL import Image

import wdsload
from tests.support.shards import (
    numbered,
    opened,
    read_all,
    read_with_webdataset,
    write_packed,
    write_tars,
)
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError, StorageError, UsageError
from wdsload.format.tar import ustar
from wdsload.write.encoding import encode_value
from wdsload.write.writer import ShardWriter

AWKWARD = [
    ("plain", {"cls": b"1", "empty.txt": b""}),
    ("földer.v1/ключ 猫", {"mask.png": b"not an image", "_note": b"x" * 512}),
    ("x" * 96, {"cls": b"2", "json": b"{}"}),
    ("deep/" * 150 + "name", {"bin": bytes(2000)}),
    ("./dotted/start", {"cls": b"3"}),
    ("plain", {"cls": b"4"}),
]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_webdataset_gnu_tar_and_wdsload_read_back_what_was_written(tmp_path):
    write_packed(tmp_path, AWKWARD, max_count=4)
    shards = sorted(tmp_path.glob("*.tar"))
    assert [shard.name for shard in shards] == ["train-000000.tar", "train-000001.tar"]
    assert read_all(tmp_path) == read_with_webdataset(shards) == AWKWARD
    listing = subprocess.run(["tar", "xOf", shards[0]], capture_output=True, check=True)
    assert listing.stderr == b""
    assert listing.stdout == b"".join(f[name] for _, f in AWKWARD[:4] for name in sorted(f))


def test_headers_are_plain_and_the_index_is_small(tmp_path):
    write_packed(tmp_path, [(f"{n:012d}", {"cls": b"1", "png": bytes(600)}) for n in range(1000)])
    size = (tmp_path / "train-000000.tar").stat().st_size
    assert size == 1000 * 2560 + 1024
    assert (tmp_path / "train-000000.tar.wdsidx").stat().st_size < 0.03 * size


@pytest.mark.parametrize("length", [99, 100, 101, *range(985, 994)])
def test_tarfile_reads_any_name_length_and_size(length):
    name, size = "n" * length, 9 * 2**30
    with tarfile.open(fileobj=io.BytesIO(ustar.member_header(name.encode(), size))) as tar:
        assert (tar.firstmember.name, tar.firstmember.size) == (name, size)


def test_the_same_samples_give_the_same_bytes(tmp_path):
    for folder in ("one", "two"):
        write_packed(tmp_path / folder, numbered(200), max_count=70, metadata={"a": [1]})
    assert files(tmp_path / "one") == files(tmp_path / "two")


def test_shards_stay_under_max_bytes_unless_one_sample_is_larger(tmp_path):
    samples = [*numbered(9), ("big", {"bin": bytes(20_000)}), *numbered(9, 9)]
    write_packed(tmp_path, samples, max_bytes=1e4)
    dataset = opened(tmp_path)
    shards = [DatasetReader(dataset).shard(n) for n in range(dataset.shard_count)]
    assert all(shard.size <= 10_000 or shard.count == 1 for shard in shards)
    assert read_all(tmp_path) == samples


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"__key__": "a.b", "cls": 1}, "has a dot"),
        ({"__key__": "first", "cls": 1}, "in a row"),
        ({"__key__": 7, "cls": 1}, "non-empty str"),
        ({"__key__": "", "cls": 1}, "non-empty str"),
        ({"cls": 1}, "__key__"),
        ({"__key__": "a"}, "no fields"),
        *[
            ({"__key__": k, "cls": 1}, "cannot name")
            for k in ("../a", "/a", "a/", "__x__/a", "a\0")
        ],
        *[({"__key__": "a", f: b""}, "read back") for f in ("JPG", "a/b", "", "__x__")],
        ({"__key__": "k" * 1025, "cls": 1}, "1,024 bytes"),
        ({"__key__": "a", "f" * 256: b""}, "255 bytes"),
        ({"__key__": "a", **{f"f{n}": b"" for n in range(1025)}}, "1,024 different"),
        ({"__key__": "a", "cls": 1.5}, "one integer"),
        ({"__key__": "a", "jpg": "photo.jpg"}, "pathlib"),
        ({"__key__": "a", "pkl": {"a": 1}}, "give bytes"),
        ({"__key__": "a", "npy": np.array([{}])}, "pickle"),
        ({"__key__": "a", "png": np.zeros((3, 8, 8), np.uint8)}, "HxW"),
    ],
)
@pytest.mark.parametrize("max_count", [1, 10])
def test_a_sample_that_would_not_read_back_is_refused_and_leaves_no_trace(
    tmp_path, sample, cause, max_count
):
    with ShardWriter(tmp_path, max_count=max_count) as writer:
        writer.write({"__key__": "first", "cls": 1})
        with pytest.raises(UsageError, match=cause):
            writer.write(sample)
        with pytest.raises(UsageError, match="in a row"):
            writer.write({"__key__": "first", "txt": "again"})
    assert read_all(tmp_path) == [("first", {"cls": b"1"})]
    assert len(list(tmp_path.iterdir())) == 3


def test_values_are_encoded_as_webdataset_decodes_them():
    import torch
    from webdataset.autodecode import Decoder, imagehandler

    pixels = np.arange(8 * 6 * 3, dtype=np.uint8).reshape(8, 6, 3)
    values = {
        "cls": np.int64(3),
        "id": torch.tensor(4),
        "txt": "猫",
        "txt.gz": "packed",
        "json": {"a": np.arange(2), "b": "é"},
        "npy": pixels,
        "npz": {"a": pixels},
        "png": pixels,
        "a.png": Image.fromarray(pixels),
        "b.png": pixels / 255,
    }
    read = Decoder([imagehandler("rgb8")])({f: encode_value(f, v) for f, v in values.items()})
    assert [read[f] for f in ("cls", "id", "txt", "txt.gz")] == [3, 4, "猫", "packed"]
    assert read["json"] == {"a": [0, 1], "b": "é"}
    for array in (read["npy"], read["npz"]["a"], read["png"], read["a.png"], read["b.png"]):
        assert np.array_equal(array, pixels)


def test_a_second_writer_adds_a_split_even_at_the_same_time(tmp_path):
    with ShardWriter(tmp_path, metadata={"a": 1}) as writer:
        writer.write({"__key__": "k", "cls": 1, "__url__": "from webdataset"})
        validation = write_packed(tmp_path, numbered(3), split="val", metadata={"b": 2})
    dataset = opened(tmp_path)
    assert (dataset.splits, dataset.metadata) == (["train", "val"], {"a": 1, "b": 2})
    assert read_all(tmp_path) == [("k", {"cls": b"1"})]
    assert read_all(tmp_path, split="val") == validation


def test_a_split_is_replaced_only_with_overwrite(tmp_path):
    write_packed(tmp_path, numbered(9), max_count=2)
    validation = write_packed(tmp_path, numbered(2), split="val")
    with pytest.raises(UsageError, match="overwrite=True"):
        ShardWriter(tmp_path)
    samples = write_packed(tmp_path, numbered(3, 50), overwrite=True)
    assert (read_all(tmp_path), read_all(tmp_path, split="val")) == (samples, validation)
    assert len(list(tmp_path.iterdir())) == 5


def fail_after(count, folder, **options):
    def samples():
        yield from numbered(count, 100)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_packed(folder, samples(), max_count=4, **options)


def test_an_exception_publishes_nothing_and_the_next_run_succeeds(tmp_path):
    fail_after(10, tmp_path)
    with pytest.raises(DataError, match="unfinished"):
        opened(tmp_path)
    assert write_packed(tmp_path, numbered(3)) == read_all(tmp_path)


def test_a_failed_overwrite_leaves_the_old_split_as_it_was(tmp_path):
    samples = write_packed(tmp_path, numbered(10), max_count=4)
    before = files(tmp_path)
    fail_after(6, tmp_path, overwrite=True)
    assert (read_all(tmp_path), files(tmp_path)) == (samples, before)


def test_a_split_can_be_rewritten_from_itself(tmp_path):
    samples = write_packed(tmp_path, numbered(10), max_count=4)
    with ShardWriter(tmp_path, overwrite=True, max_count=2) as writer:
        for sample in wdsload.open(tmp_path).select(range(1, 10)):
            writer.write(sample)
            assert read_all(tmp_path / "*.tar") == samples
    assert read_all(tmp_path) == read_all(tmp_path / "*.tar") == samples[1:]
    assert min(tmp_path.glob("*.tar")).name == "train-000003.tar"


def test_tars_under_the_splits_name_are_replaced_though_no_manifest_lists_them(tmp_path):
    samples = write_tars(tmp_path, [2, 2], "train-{:06d}.tar")
    with pytest.raises(UsageError, match="overwrite=True"):
        ShardWriter(tmp_path)
    with ShardWriter(tmp_path, overwrite=True, max_count=1) as writer:
        for sample in wdsload.open(tmp_path).select([3, 0]):
            writer.write(sample)
            assert read_all(tmp_path) == samples
    assert read_all(tmp_path / "*.tar") == [samples[3], samples[0]]


def test_too_many_field_names_are_refused_at_the_sample_that_brings_them(tmp_path):
    write_packed(tmp_path, [("a", {f"f{n}": b"" for n in range(1023)})])
    with ShardWriter(tmp_path, append=True, max_count=1) as writer:
        writer.write({"__key__": "b", "last": b""})
        with pytest.raises(UsageError, match=r"'c'.*1,024 different"):
            writer.write({"__key__": "c", "over": b""})
    assert opened(tmp_path).count == 2


def test_nothing_is_published_after_a_storage_error_that_the_caller_swallowed(tmp_path):
    (tmp_path / "train-000001.tar").mkdir()
    writer = ShardWriter(tmp_path, max_count=1)
    with pytest.raises(StorageError):
        for key, fields in numbered(3):
            writer.write({"__key__": key, **fields})
    with pytest.raises(UsageError, match="nothing is published"):
        writer.close()
    assert not (tmp_path / "shardindex.json").exists()


def test_no_samples_make_an_empty_dataset(tmp_path):
    write_packed(tmp_path / "new", [])
    assert read_all(tmp_path / "new") == []
    assert json.loads((tmp_path / "new/shardindex.json").read_text())["shardlist"] == []


@pytest.mark.parametrize(
    "options",
    [
        *({"split": "../up"}, {"max_count": 0}, {"max_bytes": "1GB"}),
        *({"metadata": {"a": object()}}, {"overwrite": True, "append": True}),
        *({"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}),
    ],
)
def test_arguments_are_checked_at_once(tmp_path, options):
    with pytest.raises(UsageError):
        ShardWriter(tmp_path, **options)


def test_a_webdataset_name_pattern_is_not_taken_for_a_folder(tmp_path):
    with pytest.raises(UsageError, match="folder"):
        ShardWriter(tmp_path / "shard-%06d.tar")


def test_any_file_system_can_be_written():
    assert write_packed("memory://written", numbered(5), max_count=2) == read_all(
        "memory://written"
    )
