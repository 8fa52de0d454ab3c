"""Every release opens the files and states of format version 1, and continues in the same order.

If a test here fails, mend the code. Never change the fixtures or the expected values.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import wdsload
from wdsload.plan.order import run_length
from wdsload.plan.permutation import Permutation
from wdsload.plan.schedule import Bucket, Schedule

FIXTURES = Path(__file__).parent / "fixtures" / "v1"


@pytest.fixture
def v1(tmp_path):
    """A copy whose indexes are newer than its tars, so that the stored ones are what is read."""
    folder = shutil.copytree(FIXTURES, tmp_path / "v1")
    for index in folder.rglob("*.wdsidx"):
        index.touch()
    return folder


@pytest.fixture
def train(v1):
    return wdsload.open(v1 / "packed")


def resumed(batches, name, rank=0, world_size=1):
    """The keys of each batch that is left after the saved state."""
    state = json.loads((FIXTURES / "states" / f"{name}.json").read_text())
    with batches.load(workers=0, rank=rank, world_size=world_size) as loader:
        loader.load_state_dict(state)
        return [" ".join(batch["__key__"]) for batch in loader]


def test_the_packed_dataset_has_its_splits_and_metadata(v1, train):
    assert [sample["__key__"] for sample in train] == [f"t{n}" for n in range(22)]
    val = wdsload.open(v1 / "packed", split="val")
    assert [sample["__key__"] for sample in val] == ["v0", "v1", "v2"]
    assert train.fields == ("cls", "png", "txt")
    assert train.metadata == val.metadata == {"classes": ["even", "odd"], "note": "größe 1"}


def test_the_packed_dataset_has_its_values(train):
    samples = list(train.decode())
    assert [sample["cls"] for sample in samples] == [0, 1] * 11
    colours = [sample["png"].getcolors() for sample in samples]
    assert colours == [[(24, (10 * n, 100, 200))] for n in range(22)]
    captions = {sample["__key__"]: sample["txt"] for sample in samples if "txt" in sample}
    assert captions == {f"t{n}": f"picture № {n}" for n in (0, 4, 8, 12, 16, 20)}


def test_the_index_has_the_sizes_of_images(train):
    upright = train.filter(lambda m: (m.width, m.height, m.frames) == (4, 6, 1))
    assert " ".join(sample["__key__"] for sample in upright) == "t0 t3 t6 t9 t12 t15 t18 t21"


def test_the_index_has_checksums(v1, train):
    shard = v1 / "packed" / "train-000001.tar"
    shard.write_bytes(shard.read_bytes().replace("№ 12".encode(), "№ 13".encode()))
    with pytest.raises(wdsload.DataError, match=r"'t12'.*checksum"):
        train[12]


def test_a_foreign_tar_opens_by_its_stored_index(v1, tmp_path):
    data = wdsload.open(v1 / "foreign", cache_dir=tmp_path / "cache").decode(n="cls")
    assert list(data) == [{"__key__": f"d/f{n}", "n": 7 * n} for n in range(66)]
    assert not list((tmp_path / "cache").glob("indexes/**/*.wdsidx"))


def test_a_manifest_with_a_shard_table_opens(v1):
    assert json.loads((v1 / "tabled" / "shardindex.json").read_text())["shardlist"] == []
    data = wdsload.open(v1 / "tabled").decode()
    assert list(data) == [{"__key__": f"b{n}", "json": {"n": n}} for n in range(5)]


def test_a_state_that_was_resumed_twice_continues(train):
    runs, name = train.shuffle(seed=7, run=3), "runs"
    assert resumed(runs.batch(2), name) == ["t15 t7", "t3 t21", "t17 t0", "t11 t1", "t20"]
    assert resumed(runs.batch(6), name) == ["t15 t3 t17 t11 t7 t21", "t0 t1 t20"]
    assert resumed(runs.batch(3), name, 0, 2) == ["t15 t3 t17", "t0 t1"]
    assert resumed(runs.batch(3), name, 1, 2) == ["t11 t7 t21", "t20 t0"]


def test_a_finished_state_starts_the_next_epoch(train):
    assert resumed(train.shuffle(seed=7, run=3).batch(11), "finished") == [
        "t17 t19 t9 t20 t0 t6 t11 t13 t15 t1 t3",
        "t18 t8 t10 t21 t5 t7 t12 t14 t16 t2 t4",
    ]


def test_a_bucketed_state_continues(train):
    shuffled = train.shuffle(seed=1)
    as_saved = shuffled.bucket(lambda m: m.width, lambda width: width - 2)
    left = ["t3 t18", "t11 t1 t7 t8", "t4 t10 t5 t17", "t14 t13", "t6 t9"]
    assert resumed(as_saved, "bucketed") == left
    left = ["t3 t6 t18 t9", "t11 t4 t1 t10 t7 t5", "t8 t17 t14 t13"]
    assert resumed(shuffled.bucket(lambda m: m.width, 6), "bucketed") == left


def test_the_state_of_a_mix_continues(v1, train):
    parts = [train.split(seed=5, a=0.5, b=0.5)["a"], wdsload.open(v1 / "packed", split="val")]
    batches = wdsload.mix(parts, [1, 1], size=16).shuffle(seed=2).batch(4)
    assert resumed(batches, "mixed") == ["t15 t17 t16 v1", "v2 t8 v2 v1", "t20 v1 v2 v0"]


def test_the_state_of_an_unshuffled_selection_continues(train):
    chosen = (
        train.filter(lambda m: "txt" in m.fields).select([5, 0, 2]).expand(lambda m: ["a", "b"])
    )
    assert resumed(chosen.repeat(2).batch(5), "chosen") == ["t8 t20 t20 t0 t0", "t8 t8"]


def test_a_streamed_state_continues(v1):
    batches = wdsload.open(v1 / "packed", index=False).shuffle(seed=3).batch(2)
    assert resumed(batches, "streamed", 0, 2) == ["t9 t21", "t16 t10", "t17 t11", "t20"]
    assert resumed(batches, "streamed", 1, 2) == ["t13 t1", "t4 t3", "t15 t0", "t14"]


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (65_536, [10460, 12054, 51341, 58358]),  # the largest that is not a Feistel network
        (65_537, [69, 16211, 60575, 40813]),
        (1_281_167, [522153, 133502, 1279467, 1129024]),
        (5_000_000_000, [1750218062, 1152514612, 1286826972, 3819541223]),
    ],
)
def test_large_permutations_stay_the_same(count, expected):
    positions = np.array([0, 1, count // 2, count - 1])
    assert Permutation(count, 12345).at(positions).tolist() == expected


def test_the_order_of_a_large_dataset_stays_the_same():
    assert run_length(1_281_167, 147 * 10**9) == 18
    schedule = Schedule([Bucket(1_281_167)], [4], seed=0, run=19, epoch=5)
    assert schedule.steps(1000, 1002, 0, 1).entries.reshape(2, 4).tolist() == [
        [1163349, 808782, 665758, 1210227],
        [1163350, 808783, 665759, 1210228],
    ]
