"""What one rank fetches of a thinned dataset, beside the least that its selection allows.

The plan, the indexes and the reader are real. Storage is made up: every shard is the same one,
of zeros. `python -m tests.support.thinned` prints the manual's table.
"""

import collections
import dataclasses
import tempfile
import threading
from unittest import mock

import numpy as np
import xxhash

import wdsload
from wdsload.dataset.ranges import MAX_PIECE_BYTES
from wdsload.format import index, manifest
from wdsload.storage import Fetched, Store
from wdsload.storage.backend import REQUEST_BYTES
from wdsload.storage.local import LocalFiles

URL = "made-up://bucket"
WORLD, BATCH, BUCKETS = 8, 32, 20


class MadeUpDataset(LocalFiles):
    """Serves the manifest from `folder`, and counts ranges."""

    def __init__(self, folder, sample_bytes, shards, shard_bytes=100_000_000):
        self.folder, self.stride = folder, sample_bytes
        self.per_shard = shard_bytes // sample_bytes
        self.count = shards * self.per_shard
        builder, size = index.IndexBuilder(), sample_bytes - 512
        checksum = xxhash.xxh64_intdigest(bytes(size))
        for number in range(self.per_shard):
            field = "bin", number * sample_bytes + 512, size, checksum, (0, 0, 0)
            builder.add(b"%07d" % number, [field])
        self.entry, self.index = builder.build("", self.per_shard * sample_bytes + 1024, b"")
        entries = [dataclasses.replace(self.entry, name=f"{n:05}.tar") for n in range(shards)]
        manifest.publish(Store(), str(folder), {"train": entries}, {})
        self.zeros, self.lock = memoryview(bytes(2 * MAX_PIECE_BYTES)), threading.Lock()
        self.counts = collections.Counter()

    def _path(self, url):
        return f"{self.folder}{url.removeprefix(URL)}"

    def stat(self, url):
        return super().stat(self._path(url))

    def open_stream(self, url, cancel):
        return super().open_stream(self._path(url), cancel)

    def list(self, folder, recursive):
        raise wdsload.StorageError("It cannot be listed.")

    def read_range(self, request):
        size, is_index = request.stop - request.start, request.url.endswith(index.INDEX_SUFFIX)
        with self.lock:
            self.counts.update({"requests": 1, "bytes": size, "index requests": is_index})
        if is_index:
            return Fetched(self.index[request.start : request.stop], len(self.index))
        return Fetched(self.zeros[:size], self.entry.size)

    def least_cost(self, numbers):
        """Of these samples and their index pages, for one reader who takes them in stored order."""
        pages = np.unique(
            numbers // self.per_shard * 2**32 + numbers % self.per_shard // index.PAGE_ROWS
        )
        page_bytes = len(self.index) // index.page_count(self.per_shard)
        return _least_cost(numbers, self.stride) + _least_cost(pages, page_bytes)

    def traffic(self, choose, rank=3, **options):
        """`choose` makes a batched pipeline. Also counts the `samples` that the rank gets."""
        with mock.patch.object(Store, "_backend", lambda store, url: self):
            self.counts.clear()
            pipeline = choose(wdsload.open(URL).decode(data=("bin", bytes)))
            with pipeline.load(workers=0, rank=rank, world_size=WORLD, **options) as loader:
                self.counts["samples"] = sum(len(batch["__key__"]) for batch in loader)
        return self.counts | {
            "cost": self.counts["bytes"] + REQUEST_BYTES * self.counts["requests"]
        }


def _least_cost(numbers, size):
    gaps = np.minimum((np.diff(numbers) - 1) * size, REQUEST_BYTES)
    return (len(numbers) * size + gaps.sum()) * (1 + REQUEST_BYTES / MAX_PIECE_BYTES)


def scattered(dataset, share):
    return np.flatnonzero(np.random.default_rng(0).random(dataset.count) < share)


def selected(dataset, numbers, run=None):
    counts = dataset.traffic(lambda data: data.select(numbers).shuffle(run=run).batch(BATCH))
    return counts, dataset.least_cost(np.asarray(numbers)) / WORLD


def bucketed(dataset, **options):
    names = iter(np.random.default_rng(0).integers(BUCKETS, size=dataset.count).tolist())
    counts = dataset.traffic(
        lambda data: data.shuffle().bucket(lambda _: next(names), BATCH), **options
    )
    indexes = dataset.count // dataset.per_shard * len(dataset.index)  # every rank reads them all
    return counts, _least_cost(np.arange(dataset.count), dataset.stride) / WORLD + indexes


def main():
    for sample_bytes in 2048, 100 * 1024:
        with tempfile.TemporaryDirectory() as folder:
            dataset = MadeUpDataset(folder, sample_bytes, shards=20)
            cases = {
                "everything": lambda d: selected(d, range(d.count)),
                "a random half": lambda d: selected(d, scattered(d, 0.5)),
                "a random 10%": lambda d: selected(d, scattered(d, 0.1)),
                "a random 1%": lambda d: selected(d, scattered(d, 0.01)),
                "the first 10%": lambda d: selected(d, range(d.count // 10)),
                f"{BUCKETS} buckets": bucketed,
            }
            for name, case in cases.items():
                counts, least = case(dataset)
                print(
                    f"{sample_bytes >> 10:3} KiB, {name:14} {counts['samples']:7,} samples, "
                    f"{counts['requests']:6,} requests ({counts['index requests']:3,} of indexes), "
                    f"{counts['bytes'] / (counts['samples'] * sample_bytes):5.2f}x their bytes, "
                    f"{counts['cost'] / least:5.2f}x the least cost"
                )


if __name__ == "__main__":
    main()
