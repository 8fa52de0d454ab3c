import gc
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.support.shards import numbered, opened, samples_of, write_packed
from wdsload.dataset import index_pages, reader
from wdsload.dataset.dataset import Rows
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError, UsageError
from wdsload.format import index, manifest
from wdsload.storage import Store

SAMPLES = [
    (key + "é" * (n // 500), fields | ({"extra": b"x"} if n % 700 == 699 else {}))
    for n, (key, fields) in enumerate(numbered(2500))
]


class CountingStore(Store):
    def __init__(self):
        super().__init__()
        self.ranges = []

    def read_range(self, url, start, stop, **options):
        self.ranges.append((url, stop - start))
        return super().read_range(url, start, stop, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    write_packed(folder, SAMPLES, max_count=650)
    return folder


@pytest.fixture(scope="module")
def remote():
    write_packed("memory://rows", numbered(3000), max_count=1000)
    return "memory://rows"


@pytest.fixture(params=["table", "a few pages"])
def any_memory(request, monkeypatch):
    if request.param != "table":
        monkeypatch.setattr(index_pages, "TABLE_BYTES", 0)
        monkeypatch.setattr(index_pages, "CACHE_BYTES", 60_000)
        monkeypatch.setattr(reader, "LOAD_BYTES", 25_000)


def test_a_dataset_describes_itself(folder, any_memory):
    dataset = opened(folder)
    assert (dataset.count, dataset.shard_count, dataset.is_local) == (2500, 4, True)
    assert dataset.field_counts == {"cls": 2500, "extra": 3, "txt": 2500}
    assert dataset.nbytes == sum(path.stat().st_size for path in folder.glob("*.tar"))
    assert samples_of(dataset) == samples_of(pickle.loads(pickle.dumps(dataset))) == SAMPLES


def test_rows_come_in_any_order_with_repeats_from_any_thread(folder, any_memory):
    dataset, everything = opened(folder), DatasetReader(opened(folder)).rows(np.arange(2500))

    def ask(seed):
        rng = np.random.default_rng(seed)
        numbers = rng.integers(0, rng.integers(1, 2501), rng.choice([0, 1, 5, 300]))
        rows = DatasetReader(dataset).rows(numbers)
        assert rows.key_list() == [SAMPLES[n][0] for n in numbers]
        assert np.array_equal(rows.shard, numbers // 650)
        assert np.array_equal(rows.cells, everything[numbers].cells)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(200)))


def test_rows_can_be_cut_and_joined(folder):
    rows = DatasetReader(opened(folder)).rows(np.arange(10))
    joined = Rows.concat([rows[:2], rows[[9, 9]], rows[np.arange(10) == 4], rows[6::2], rows[[]]])
    assert np.array_equal(joined.cells, rows.cells[[0, 1, 9, 9, 4, 6, 8]])
    assert joined.key_list()[2:5] == ["s00009", "s00009", "s00004"]


@pytest.mark.parametrize("number", [-1, 2500])
def test_a_number_outside_the_dataset_is_refused(folder, number):
    with pytest.raises(IndexError):
        DatasetReader(opened(folder)).rows(np.array([0, number]))


def test_one_reader_fetches_each_index_once_and_leaves_no_thread(remote):
    dataset, threads = opened(remote, CountingStore()), set(threading.enumerate())
    assert (dataset.store.ranges, dataset.is_local) == ([], False)
    for start in range(0, 1000, 100):
        DatasetReader(dataset).rows(np.arange(start, 3000, 1000))
    assert len(dataset.store.ranges) == 3
    assert set(threading.enumerate()) <= threads


def test_one_of_many_readers_fetches_only_its_pages(remote):
    dataset = opened(remote, CountingStore())
    for _ in range(2):
        DatasetReader(dataset).rows(np.arange(1100, 1180), readers=64)
    [(url, size)] = dataset.store.ranges
    assert size == dataset.store.stat(url).size * 2 // 16


def test_recently_used_pages_stay(remote, monkeypatch):
    monkeypatch.setattr(index_pages, "TABLE_BYTES", 0)
    monkeypatch.setattr(index_pages, "CACHE_BYTES", 20_000)
    dataset = opened(remote, CountingStore())
    for page in [*range(1, 15), 1]:
        DatasetReader(dataset).rows(np.array([0, page * 64]))
    assert len(dataset.store.ranges) == 15


def listed_many_times(folder, shards):
    """A manifest that lists one index of 10,000 samples again and again."""
    builder = index.IndexBuilder()
    for number in range(10_000):
        builder.add(b"%d" % number, [(field, number, 1, 0, (0, 0, 0)) for field in ("cls", "jpg")])
    entry, data = builder.build("a.tar", 2**30, b"")
    Store().write(f"{folder}/a.tar.wdsidx", data)
    manifest.publish(Store(), str(folder), {"train": [entry] * shards}, {})
    return folder


@pytest.mark.parametrize("datasets", [1, 100])
def test_memory_follows_the_pages_in_use_and_is_limited_for_the_process(
    tmp_path, monkeypatch, datasets
):
    """Each index unpacks to 97 MB. Alone it is kept whole, and 13 of its 128 shards are used."""
    monkeypatch.setattr(index_pages, "CACHE_BYTES", 2**20)
    gc.collect()
    folder, numbers = listed_many_times(tmp_path, 128), np.arange(7, 1_280_000, 100_000)
    everyone = [opened(folder) for _ in range(datasets)]
    DatasetReader(opened(folder)).rows(numbers)
    before = psutil.Process().memory_info().rss
    for dataset in everyone * 2:
        assert DatasetReader(dataset).rows(numbers).key_list() == ["7"] * 13
    assert psutil.Process().memory_info().rss - before < 30 * 2**20


def test_the_fingerprint_follows_the_content_alone(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "moved")
    write_packed(tmp_path / "other", [*SAMPLES[:-1], ("s", {"cls": b"1"})], max_count=650)
    assert opened(tmp_path / "moved").fingerprint == opened(folder).fingerprint
    assert opened(folder / "*.tar").fingerprint == opened(folder).fingerprint
    assert opened(tmp_path / "other").fingerprint != opened(folder).fingerprint


def test_stored_files_are_read_only_from_the_folder(folder):
    assert b"wids_version" in DatasetReader(opened(folder)).read_file("shardindex.json")
    with pytest.raises(UsageError):
        DatasetReader(opened(folder)).read_file("../other")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"s00003", b"s00004")),
            "checksum",
        ),
        (lambda path: shutil.copy(str(path).replace("000000", "000001"), path), "stale"),
    ],
)
def test_a_bad_index_says_how_to_rebuild_it(tmp_path, damage, cause):
    write_packed(tmp_path, numbered(14), max_count=7)
    damage(tmp_path / "train-000000.tar.wdsidx")
    with pytest.raises(DataError, match=f"train-000000.tar.*{cause}.*`wdsload index {tmp_path}`"):
        DatasetReader(opened(tmp_path)).rows(np.arange(14))
