"""`pipeline["key"]` and `"key" in pipeline`."""

import io
import pickle
import shutil
import tarfile

import pyarrow as pa
import pytest
import torch

import wdsload
from tests.support.datasets import (
    flip_a_bit,
    keys,
    train_chain,
    write,
    write_numbers,
    write_pictures,
)
from wdsload import DataError, UsageError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return wdsload.open(write_numbers(tmp_path_factory.mktemp("other"), 9, 4, prefix="other"))


def noise(sample):
    return sample | {"noise": torch.rand(()).item()}


KINDS = {
    "stored": lambda data, other: data,
    "shuffled": lambda data, other: data.shuffle(3),
    "in runs": lambda data, other: data.shuffle(3, run=4),
    "chosen": lambda data, other: data.select([20, 3, 3, 9]).shuffle(1),
    "empty": lambda data, other: data.select([]).shuffle(1),
    "repeated": lambda data, other: data.where("cls < 9").repeat(3).shuffle(1),
    "expanded": lambda data, other: data.select(slice(5)).expand(lambda _: [0, 1]).shuffle(1),
    "mixed": lambda data, other: wdsload.mix([other, data], [1, 1], size=48).shuffle(2),
    "twice": lambda data, other: wdsload.mix([data.select([1, 2]), data.select([2, 3])]),
    "joined": lambda data, other: data.join(pa.table({"key": keys(23), "n": range(23)})).attach(
        "n"
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_gives_what_its_first_position_gives(folder, other, kind):
    data = KINDS[kind](wdsload.open(folder), other).map(noise)
    firsts = {sample["__key__"]: sample for sample in reversed(list(data))}
    for key in *keys(23), *keys(9, "other"), "", "s", "s0001\0", "s0001" * 9:
        assert (key in data) == (key in firsts)
        if key in firsts:
            assert data[key] == firsts[key]
        else:
            with pytest.raises(KeyError, match="has no sample"):
                data[key]


THINNED = {
    "mix": lambda data, other: wdsload.mix([other, data.select(slice(2, 20))], [1, 1], size=8),
    "unused part": lambda data, other: wdsload.mix([other, data], [1, 0], size=4).repeat(2),
    "balance": lambda data, other: data.where("cls < 9").balance("cls", size=3),
    "weighted": lambda data, other: wdsload.mix([data.weighted("cls", size=9), other]),
}


@pytest.mark.parametrize("kind", THINNED)
def test_a_key_is_found_if_any_epoch_has_it(folder, other, kind):
    data = THINNED[kind](wdsload.open(folder), other).shuffle(1)
    batches = data.batch(len(data))
    epochs = [batch["__key__"] for batch in batches.load(workers=0).steps(60)]
    seen = set().union(*epochs)
    assert seen > set(epochs[0])
    for key in *keys(23), *keys(9, "other"):
        assert (key in data) == (key in batches) == (key in seen)
    assert {data[key]["__key__"] for key in seen} == seen


def test_augmentation_is_the_same_also_from_s3(folder, s3):
    url = s3.upload(folder)
    data = wdsload.open(url, storage_options=s3.options).shuffle(5)
    data = data.decode(image="jpg;png").transform("image", train_chain())
    assert torch.equal(data[data[7]["__key__"]]["image"], data[7]["image"])


def test_a_dataloader_takes_keys_and_so_does_a_copy(other):
    wanted = ["other0007", "other0002"]
    (batch,) = torch.utils.data.DataLoader(other.decode(n="cls"), 2, sampler=wanted)
    assert batch["n"].tolist() == [7, 2]
    assert pickle.loads(pickle.dumps(other))[wanted[0]] == other[7]


def test_a_missing_key_says_what_keys_look_like(other):
    with pytest.raises(KeyError, match=r"^This.*without an extension.*path =.*like 'other0000'"):
        other["other0001.txt"]
    with pytest.raises(KeyError, match=r"no shard 'x\.tar'"):
        other["x.tar", "other0001"]
    with pytest.raises(KeyError, match="one by one"):
        other[["other0000", "other0001"]]
    with pytest.raises(TypeError, match="takes a key"):
        assert 3 in other


def test_a_shared_key_needs_its_shard_but_a_copy_does_not(tmp_path):
    a, b = (write(tmp_path / n, [{"__key__": "größe", "txt": n}]) for n in "ab")
    data = wdsload.mix([wdsload.open(a), wdsload.open(b)])
    assert "größe" in data and ("b/train-000000.tar", "größe") in data
    with pytest.raises(UsageError, match="fits several samples") as refusal:
        data["größe"]
    way_out = str(refusal.value).partition("as in ")[2].rstrip(".")
    assert eval(way_out, {"pipeline": data})["txt"] == b"a"
    assert data["b/train-000000.tar", "größe"]["txt"] == b"b"
    copies = wdsload.mix([wdsload.open(a), wdsload.open(shutil.copytree(a, tmp_path / "copy"))])
    assert copies["größe"]["txt"] == b"a"


def test_a_key_that_one_shard_has_twice_is_refused(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number, key in enumerate("aba"):
            member = tarfile.TarInfo(f"{key}.cls")
            member.size = 1
            tar.addfile(member, io.BytesIO(b"%d" % number))
    data = wdsload.open(tmp_path / "a.tar")
    with pytest.raises(UsageError, match=r"select\(\[row\]\)"):
        data["a.tar", "a"]
    assert data.select([2])[0]["cls"] == data.select([2])["a"]["cls"] == b"2"


def test_where_a_position_is_no_sample_only_in_works(other):
    data = other.select(slice(8)).shuffle(0)
    for call, made in {
        "batch": data.batch(2),
        "bucket": data.bucket("cls", 2),
        "pack_sequences": data.pack_sequences("cls", 20),
        "together": data.together(2),
        "blend": wdsload.blend({"a": data}, {"a": 1}),
    }.items():
        assert [key in made for key in keys(9, "other")] == [True] * 8 + [False]
        with pytest.raises(UsageError, match=f"before .*{call}"):
            made["other0003"]


def test_keys_need_an_index(folder):
    data = wdsload.open(folder, index=False)
    for ask in data.__contains__, data.__getitem__:
        with pytest.raises(UsageError, match="needs an index"):
            ask("s0001")


def test_no_other_sample_stands_in_for_a_key(tmp_path):
    flip_a_bit(write_numbers(tmp_path, 20), "s0003", "txt")
    data = wdsload.open(tmp_path, on_error="skip")
    with pytest.raises(DataError, match=r"s0003.*checksum") as error:
        data["s0003"]
    assert error.value.key == "s0003" and data["s0004"]["cls"] == b"4"
