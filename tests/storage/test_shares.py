"""With a sticky shuffle, a node's cache needs room for its own share alone."""

import contextlib

import pyarrow as pa
import pytest

import wdsload
from tests.support import datasets
from wdsload.plan import order, runs

COUNT = 4003
HALF, REST = range(COUNT // 2), range(COUNT // 2, COUNT)
LENGTHS = pa.table({"key": datasets.keys(COUNT), "n": [1 + n * 5 % 9 for n in range(COUNT)]})


@pytest.fixture(scope="module")
def remote(tmp_path_factory, s3):
    """The URL, and the bytes of its tars."""
    samples = (
        {"__key__": key, "bin": bytes(3000 + number * 7 % 4000)}
        for number, key in enumerate(datasets.keys(COUNT))
    )
    folder = datasets.write(tmp_path_factory.mktemp("shares"), samples, max_count=1100)
    return s3.upload(folder), sum(tar.stat().st_size for tar in folder.glob("*.tar"))


def parity(metadata):
    return int(metadata.key[1:]) * 5 % 7 % 2


def sticky(data, epoch):
    return data.shuffle(sticky=True).batch(16)


CASES = {
    "a rank": (sticky, 4, [1]),
    "a node of two ranks": (sticky, 8, [2, 3]),
    "runs": (lambda data, _: data.shuffle(run=7, sticky=True).batch(16), 4, [1]),
    "permuted runs": (sticky, 4, [3]),
    "drop_last": (lambda data, _: data.shuffle(sticky=True).batch(8, drop_last=True), 4, [0]),
    "other batch sizes": (lambda data, at: data.shuffle(sticky=True).batch(50 - 9 * at), 4, [2]),
    "a selection": (lambda data, at: sticky(data.filter(parity), at), 4, [1]),
    "a mix": (
        lambda data, at: sticky(wdsload.mix([data.select(HALF), data.select(REST)]), at),
        4,
        [1],
    ),
    "packs": (lambda data, at: sticky(data.join(LENGTHS).pack_sequences("n", 14), at), 4, [1]),
    "repeat": (lambda data, at: sticky(data.repeat(2), at), 4, [1]),
    "buckets": (lambda data, _: data.shuffle(sticky=True).bucket(parity, 16), 4, [1]),
}


@pytest.fixture
def fetched(remote, proxy, tmp_path):
    """What a node fetches in each of three epochs, as a part of its share. Each opens afresh."""
    url, nbytes = remote
    options = proxy.options | {"stall_timeout": 30}

    def epochs(batched, world, ranks):
        share, parts = nbytes * len(ranks) / world, []
        cache = {"cache_dir": tmp_path, "cache_size": int(1.1 * share)}
        for epoch in range(3):
            proxy.log.clear()
            with contextlib.ExitStack() as stack:
                loaders = []
                for rank in ranks:
                    batches = batched(wdsload.open(url, storage_options=options, **cache), epoch)
                    loader = batches.load(workers=1, rank=rank, world_size=world)
                    loaders.append(stack.enter_context(loader))
                    loader.set_epoch(epoch)
                assert sum(1 for _ in zip(*loaders, strict=True)) == len(loader)
            parts.append(proxy.totals()["bytes"] / share)
        return parts

    return epochs


@pytest.mark.parametrize("case", CASES)
def test_later_epochs_come_from_the_cache(fetched, case, monkeypatch):
    if case == "permuted runs":  # as of large data
        for module in order, runs:
            monkeypatch.setattr(module, "FULL_SHUFFLE_BYTES", 0)
    first, *later = fetched(*CASES[case])
    assert 0.4 < first < 1.1
    assert max(later) < 0.03


def test_without_sticky_they_do_not(fetched):
    assert min(fetched(lambda data, _: data.shuffle(run=50).batch(16), 4, [1])) > 0.5
