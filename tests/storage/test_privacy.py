"""A cache is its user's alone, unless somebody made its folder beforehand."""

import gzip
import os
import shutil
import stat

import pytest

import wdsload
from tests.support.shards import members_of, numbered, tar_bytes, write_packed
from wdsload.storage import Store


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSLOAD_CACHE", str(tmp_path / "above/cache"))
    before = os.umask(0o002)
    yield tmp_path / "above/cache"
    os.umask(before)


def unpacked(folder, cache):
    (folder / "a.tgz").write_bytes(gzip.compress(tar_bytes(members_of(numbered(3)))))
    list(wdsload.open(folder / "a.tgz"))


def columns(folder, cache):
    write_packed(folder, numbered(3))
    len(wdsload.open(folder).where("txt LIKE 't%'"))


def ranges(folder, cache):
    Store().write("memory://privacy/a", b"data")
    Store(cache_dir=cache).read_range("memory://privacy/a", 0, 4, identity="a")


def rights(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("fill", [unpacked, columns, ranges])
def test_a_new_cache_is_private_also_after_it_was_deleted(tmp_path_factory, cache, fill):
    for _ in range(2):
        fill(tmp_path_factory.mktemp("data"), cache)
        assert any(cache.glob(f"{fill.__name__}*/*"))
        assert (rights(cache), rights(cache.parent)) == (0o700, 0o775)
        shutil.rmtree(cache)


@pytest.mark.parametrize("fill", [unpacked, columns, ranges])
def test_a_folder_that_was_made_for_a_group_stays_open_to_it(tmp_path_factory, cache, fill):
    cache.mkdir(parents=True)
    cache.chmod(0o2770)
    fill(tmp_path_factory.mktemp("data"), cache)
    assert rights(cache) == 0o2770
    assert {rights(path) & 0o060 for path in cache.rglob("*")} == {0o060}
