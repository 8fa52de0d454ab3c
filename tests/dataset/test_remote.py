import gzip
import itertools

import numpy as np
import pytest

import wdsload
from tests.support.shards import (
    members_of,
    numbered,
    opened,
    read_all,
    tar_bytes,
    write_packed,
    write_tars,
)
from wdsload.dataset.index import index_dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import ChangedError, DataError, NotFoundError, UsageError
from wdsload.storage import Store
from wdsload.storage.http import download


def test_a_packed_dataset_opens_with_one_request_over_s3_and_http(s3):
    url = s3.url()
    samples = write_packed(url, numbered(200), max_count=70, storage_options=s3.options)
    for place, store in ((url, Store(s3.options)), (s3.http_url(url), Store())):
        assert opened(place, store).count == 200
        assert store.counters()["requests"] == 1
        assert read_all(place, store) == read_all(f"{place}/train-{{000000..000002}}.tar", store)
        assert read_all(place, store) == samples


def test_the_disk_cache_holds_index_pages(s3, tmp_path):
    url = s3.url()
    write_packed(url, numbered(600), storage_options=s3.options)
    for requests in (2, 1):
        store = Store(s3.options, cache_dir=tmp_path)
        rows = DatasetReader(opened(url, store)).rows(np.array([599, 0]), readers=64)
        assert (rows.key_list(), store.counters()["requests"]) == (["s00599", "s00000"], requests)


def test_foreign_shards_are_read_once_until_they_change(s3, tmp_path):
    samples = write_tars(tmp_path, [3, 4])
    (tmp_path / "z.tgz").write_bytes(gzip.compress(tar_bytes(members_of(numbered(1)))))
    url = s3.upload(tmp_path)
    assert read_all(url, Store(s3.options)) == samples + numbered(1)
    store = Store(s3.options)
    assert opened(url, store).count == 8
    assert store.counters()["bytes"] < 5000
    store.write(f"{url}/part-000.tar", tar_bytes(members_of(numbered(3, 70))))
    assert read_all(f"{url}/part-*", store) == numbered(3, 70) + samples[3:]
    assert read_all(s3.http_url(url) + "/part-001.tar") == samples[3:]


def test_many_named_shards_are_listed_rather_than_asked_for(s3, tmp_path):
    write_tars(tmp_path, [1] * 70)
    pattern = s3.upload(tmp_path) + "/part-{000..069}.tar"
    opened(pattern, Store(s3.options))
    store = Store(s3.options)
    assert (opened(pattern, store).count, store.counters()["requests"]) == (70, 1)
    store.write(pattern.replace("part-{000..069}.tar", "sizes.json"), b'{"part-000.tar": 2}')
    with pytest.raises(DataError, match="says 2"):
        opened(pattern, store)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_replaced_object_of_the_same_size_makes_the_index_stale(s3, tmp_path, elsewhere):
    samples = write_tars(tmp_path / "data", [3, 4])
    url, store = s3.upload(tmp_path / "data"), Store(s3.options)
    out = str(tmp_path / "out") if elsewhere else url
    index_dataset(url, out=out, store=store)
    assert read_all(out, store) == samples
    assert not opened(out, store).is_local
    store.write(f"{url}/part-001.tar", store.read(f"{url}/part-001.tar").replace(b"xt 6", b"XT 6"))
    with pytest.raises(ChangedError, match="s00006"):
        opened(out, store)
    assert index_dataset(out, store=store).scanned == 1
    assert read_all(out, store)[6][1]["txt"].startswith(b"teXT")


def test_a_shard_without_an_extension_is_told_from_a_folder(s3):
    url, store = s3.url(), Store(s3.options)
    store.write(f"{url}/shard", tar_bytes(members_of(numbered(2))))
    assert read_all(f"{url}/shard", store) == read_all(s3.http_url(url) + "/shard") == numbered(2)


def test_a_folder_without_a_dataset_is_explained(s3):
    url, store = s3.url(), Store(s3.options)
    with pytest.raises(NotFoundError, match="no tar shards"):
        opened(url, store)
    with pytest.raises(NotFoundError, match="cannot be listed"):
        opened(s3.http_url(url))
    store.write(f"{url}/wdsload.unfinished", b"")
    with pytest.raises(DataError, match="unfinished"):
        opened(url, store)


def test_the_same_bytes_under_another_etag_are_the_same_shard(s3, monkeypatch):
    url, store = s3.url(), Store(s3.options)
    samples = write_packed(url, numbered(14), storage_options=s3.options)
    etags = itertools.count()
    monkeypatch.setattr(download, "version_of", lambda answer: f"mirror {next(etags)}")
    data = wdsload.open(url, storage_options=s3.options)
    assert [data[n]["txt"] for n in range(14)] == [fields["txt"] for _, fields in samples]
    shard = f"{url}/train-000000.tar"
    store.write(shard, store.read(shard).replace(b"text 6", b"edit 6"))
    with pytest.raises(DataError, match=r"s00006.*checksum"):
        data[6]


def test_a_saved_selection_is_found_in_a_bucket_and_on_the_web(s3, tmp_path):
    write_packed(tmp_path / "data", numbered(5))
    url, options = s3.url(), {"storage_options": s3.options}
    wdsload.open(tmp_path / "data", **options).select([1, 3]).save(url)
    assert len(wdsload.open(url, **options)) == len(wdsload.open(s3.http_url(url))) == 2
    with pytest.raises(NotFoundError, match="is a saved selection"):
        wdsload.open([url, tmp_path / "data"], **options)
    with pytest.raises(UsageError, match="Leave out split, group and index_dir"):
        wdsload.open(url, index_dir=tmp_path / "mine", **options)
