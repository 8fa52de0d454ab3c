"""Damage to the cache's copy of a compressed shard is not the shard's fault."""

import gzip

import pytest

import wdsload
from tests.support import datasets


@pytest.mark.parametrize("reader", ["local", "remote", "column"])
def test_a_damaged_copy_is_unpacked_again(request, tmp_path, reader):
    packed = datasets.write_numbers(tmp_path / "packed", 20, 20)
    shard = tmp_path / "a.tar.gz"
    shard.write_bytes(gzip.compress((packed / "train-000000.tar").read_bytes()))
    urls, options = [str(shard)], {"cache_dir": tmp_path / "cache"}
    if reader == "remote":
        s3 = request.getfixturevalue("s3")
        urls.append(s3.upload(packed))
        options["storage_options"] = s3.options
    assert len(wdsload.open(urls, **options)[0]) > 1
    (copy,) = tmp_path.glob("cache/unpacked/*")
    sound = copy.read_bytes()
    copy.write_bytes(bytes(len(sound)))

    data = wdsload.open(urls, **options)
    if reader == "column":
        labels = data.table("cls")["cls"].to_pylist()
    else:
        batches = data.decode(n="cls").batch(2).load(workers=2)
        labels = [n for batch in batches for n in batch["n"].tolist()]
    assert labels == [*range(20)] * len(urls)
    assert copy.read_bytes() == sound
