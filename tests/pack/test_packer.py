import json
import os
import shutil
import signal
import tracemalloc
from collections.abc import Sequence

import numpy as np
import pytest

from tests.support.packing import contents, make_photos, make_tree, picture, read_samples, run
from wdsload.errors import DataError, UsageError, WorkerError
from wdsload.pack.checking import check_media
from wdsload.pack.items import Item, source_at
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.tasks import run_tasks
from wdsload.write.writer import ShardWriter


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Numbers(Sequence):
    def __init__(self, count, size=1):
        self.length, self.size = count, size

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        number = range(self.length)[number]
        return Item(f"n{number}", {"cls": number, "bin": bytes(self.size)}, "made up")


def identities(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def unnumbered(folder):
    """Its files, as if its one shard had the number 0."""
    [name] = (path.name for path in folder.glob("train-*.tar"))
    return {
        file.replace(name, "train-000000.tar"): data.replace(name.encode(), b"train-000000.tar")
        for file, data in contents(folder).items()
    }


def test_the_bytes_depend_on_neither_workers_nor_place_nor_time(photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved", copy_function=shutil.copyfile)
    for name, src, workers in ("a", photos, 0), ("b", photos, 3), ("c", moved, 2):
        assert (
            run("pack", "folder", src, tmp_path / name, "--workers", workers, "--max-count", 5) == 0
        )
    assert len(contents(tmp_path / "a")) == 8
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


def test_samples_are_shuffled_across_shards_by_the_seed(tmp_path):
    orders = []
    for seed in 0, 1:
        options = PackOptions(seed=seed, max_count=50)
        pack({"train": Numbers(200)}, tmp_path / str(seed), options, metadata={})
        orders.append([int(s["cls"]) for s in read_samples(tmp_path / str(seed)).values()])
        assert sorted(orders[-1]) == list(range(200))
        assert {number // 50 for number in orders[-1][:50]} == {0, 1, 2, 3}
    assert orders[0] != orders[1]


@pytest.mark.parametrize(
    ("max_bytes", "counts"), [(7168, [3, 3, 1]), (7167, [2, 2, 2, 1]), (1, [1] * 7)]
)
def test_a_shard_is_as_full_as_max_bytes_allows(out, max_bytes, counts):
    pack({"train": Numbers(7)}, out, PackOptions(max_bytes=max_bytes), metadata={})
    shards = json.loads((out / "shardindex.json").read_text())["shardlist"]
    assert [shard["nsamples"] for shard in shards] == counts


def test_every_kind_of_value_is_stored_and_empty_splits_are_not(photos, out):
    array = np.asfortranarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    fields = {"jpg": photos / "cat/000.jpg", "txt": "é", "cls": 3, "json": {"a": 1}, "npy": array}
    splits = {"train": [Item("k", fields, "here")], "val": []}
    assert pack(splits, out, PackOptions(), metadata={}, files={"vocab.json": b"{}"}) == {
        "train": 1
    }
    sample = read_samples(out)["k"]
    assert sample.pop("npy").endswith(array.tobytes("F"))
    image = fields["jpg"].read_bytes()
    assert sample == {"jpg": image, "txt": "é".encode(), "cls": b"3", "json": b'{"a": 1}'}
    assert (out / "vocab.json").read_bytes() == b"{}"
    with pytest.raises(DataError, match="no samples"):
        pack({"train": []}, out, PackOptions(), metadata={})


def test_memory_holds_one_shard_of_a_lazy_source(out):
    tracemalloc.start()
    pack({"train": Numbers(400, 100_000)}, out, PackOptions(workers=0, max_count=10), metadata={})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_check_media_measures_the_good_and_reports_the_bad(tmp_path):
    make_tree(tmp_path, {"a.png": picture(kind="PNG", size=(5, 7)), "b.png": "text"})
    items = [
        Item("a", {"png": tmp_path / "a.png", "control.jpg": picture(), "txt": "a"}, "line 1"),
        Item("b", {"png": tmp_path / "a.png", "control.png": tmp_path / "b.png"}, "line 2"),
        Item("c", {"png": tmp_path / "c.png"}, "line 3"),
    ]
    problems = Problems()
    (good,) = check_media(items, problems, PackOptions(workers=2))
    assert good.media == {"png": (5, 7, 1), "control.jpg": (24, 16, 1)}
    with pytest.raises(DataError, match=r"(?s)2 bad samples.*line 2: .*b\.png.*line 3: .*No such"):
        problems.settle("raise")


def test_a_file_that_changes_after_its_check_is_not_packed(photos, out):
    seen = source_at(photos / "cat/000.jpg")
    (photos / "cat/000.jpg").write_bytes(b"other")
    with pytest.raises(DataError, match=r"000\.jpg: it changed while packing"):
        pack({"train": [Item("k", {"jpg": seen}, "here")]}, out, PackOptions(), metadata={})
    assert not (out / "shardindex.json").exists()


def test_repeating_a_finished_pack_changes_nothing(photos, out):
    assert run("pack", "folder", photos, out, "--max-count", 5) == 0
    before = identities(out)
    os.utime(photos / "cat/000.jpg")
    assert run("pack", "folder", photos, out, "--max-count", 5) == 0
    assert identities(out) == before


@pytest.mark.parametrize("change", ["seed", "caption", "class name", "more", "lost shard"])
def test_another_dataset_of_ours_is_replaced_only_on_request(photos, out, tmp_path, capsys, change):
    assert run("pack", "folder", photos, out) == 0
    flags = ["--seed", 1] if change == "seed" else []
    if change == "caption":
        (photos / "cat/000.txt").write_text("A photo of cat/000")
    elif change == "class name":
        (photos / "fox").mkdir()
    elif change == "more":
        make_tree(photos, ["cat/new.jpg"])
    elif change == "lost shard":
        (out / "train-000000.tar").unlink()
    before = identities(out)
    assert run("pack", "folder", photos, out, *flags) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert identities(out) == before
    assert run("pack", "folder", photos, out, *flags, "--overwrite") == 0
    assert run("pack", "folder", photos, tmp_path / "fresh", *flags) == 0
    assert unnumbered(out) == unnumbered(tmp_path / "fresh")
    assert run("pack", "folder", photos, out, *flags) == 0


def test_overwrite_removes_the_old_dataset_and_nothing_else(out, tmp_path):
    splits = {"train": Numbers(9), "val": Numbers(2)}
    pack(splits, out, PackOptions(max_count=2), metadata={}, files={"tokenizer.json": b"{}"})
    mine = {"README.md": b"1", "backup-2024.tar": b"2", ".hidden": b"3"}
    make_tree(out, mine | {"sub/train-000000.tar": b"4"})
    for folder in out, tmp_path / "fresh":
        pack({"train": Numbers(3)}, folder, PackOptions(overwrite=True), metadata={})
    assert unnumbered(out) == unnumbered(tmp_path / "fresh") | mine
    assert (out / "sub/train-000000.tar").exists()


@pytest.mark.parametrize(
    "foreign",
    [
        ["train-000000.tar"],
        ["00000.tar", "00000_stats.json", "00000.parquet", "sizes.json"],
        ["part0.tar.gz", "shardindex.json"],
        ["wdsload.unfinished", "val-000000.tar"],
    ],
)
def test_a_foreign_dataset_is_replaced_only_on_request(photos, out, foreign):
    mine = {"notes.txt": b"mine", "tools-1.2.tar.gz": b"mine"}
    make_tree(out, dict.fromkeys(foreign, b"{}") | mine)
    before = contents(out)
    assert run("pack", "folder", photos, out) == 2
    assert contents(out) == before
    assert run("pack", "folder", photos, out, "--overwrite") == 0
    ours = {"train-000000.tar", "train-000000.tar.wdsidx", "shardindex.json", "wdsload.origins"}
    assert unnumbered(out).keys() == ours | mine.keys()
    assert len(read_samples(out)) == 12


def test_a_shardwriters_dataset_is_another_dataset(photos, out):
    with ShardWriter(out, split="val") as writer:
        writer.write({"__key__": "a", "cls": 1})
    assert run("pack", "folder", photos, out) == 2
    assert list(read_samples(out, "val")) == ["a"]


@pytest.mark.parametrize("ending", ["tgz", "txz", "tar.zst"])
def test_compressed_shards_are_another_dataset(photos, out, ending):
    out.mkdir(exist_ok=True)
    (out / f"00000.{ending}").write_bytes(b"theirs")
    assert run("pack", "folder", photos, out) == 2
    assert [path.read_bytes() for path in out.glob("0*")] == [b"theirs"]


def test_overwrite_keeps_archives_that_only_end_in_a_number(photos, out):
    out.mkdir(exist_ok=True)
    archives = {"train2017.tar.zst", "2024.tar", "images_001.tar.gz", "n01440764.tar"}
    for name in archives | {"00000.tar", "old-000.tgz", "old-099.tgz", "old-100.tgz"}:
        (out / name).write_bytes(b"theirs")
    assert run("pack", "folder", photos, out, "--overwrite") == 0
    assert {path.name for path in out.glob("*.t*") if path.read_bytes() == b"theirs"} == archives


def test_a_users_file_is_not_replaced_by_a_stored_one(out):
    make_tree(out, {"tokenizer.json": "mine"})
    with pytest.raises(UsageError, match=r"tokenizer\.json"):
        pack({"train": Numbers(1)}, out, PackOptions(), metadata={}, files={"tokenizer.json": b""})


@pytest.mark.parametrize(
    "place", ["-", "pipe:cat", "https://127.0.0.1/x", "cat/000.jpg", "a-%06d.tar"]
)
def test_a_place_that_cannot_hold_a_dataset_is_refused(photos, place, monkeypatch):
    monkeypatch.chdir(photos)
    assert run("pack", "folder", photos, place) == 2


def test_a_file_system_that_lives_in_this_process_can_be_packed_to(photos, tmp_path):
    import fsspec

    url = f"memory://{tmp_path.name}"
    assert run("pack", "folder", photos, url, "--max-count", 5, "--workers", 2) == 0
    assert len(fsspec.filesystem("memory").ls(url)) == 8


def _process_id(_):
    return os.getpid()


def _die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_tasks_run_in_other_processes_and_come_back_in_order():
    assert list(run_tasks(abs, range(-50, 0), workers=3)) == list(range(50, 0, -1))
    assert os.getpid() not in set(run_tasks(_process_id, range(4), workers=2))


def test_a_killed_worker_raises():
    with pytest.raises(WorkerError, match="again to continue"):
        list(run_tasks(_die, range(4), workers=2))
