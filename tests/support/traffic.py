"""What one rank fetches of a remote dataset, beside the least that its selection allows.

The storage is an fsspec file system that serves one real shard under many names.
`python -m tests.support.traffic` prints the manual's table.
"""

import collections
import json
import tempfile
import threading
from pathlib import Path

import fsspec
import numpy as np

import wdsload
from tests.support import datasets

WORLD, BATCH, BUCKETS = 8, 32, 20
# The manual's figures: a request's price, the longest range, and the rows of an index page.
REQUEST_BYTES, MAX_PIECE_BYTES, PAGE_ROWS = 64 * 2**10, 4 * 2**20, 64


class MadeUpFiles(fsspec.AbstractFileSystem):
    protocol, cachable = "made-up", False

    def __init__(self, dataset, **options):
        super().__init__(**options)
        self._dataset = dataset

    def info(self, path, **_):
        return {"name": path, "size": len(self._dataset.file(path)), "type": "file"}

    def ls(self, path, **_):
        raise PermissionError(path)

    def cat_file(self, path, start=None, end=None, **_):
        data = self._dataset.file(path)[start:end]
        self._dataset.note(path, len(data))
        return data


fsspec.register_implementation(MadeUpFiles.protocol, MadeUpFiles, clobber=True)


class MadeUpDataset:
    def __init__(self, folder, sample_bytes, shards, shard_bytes=100_000_000):
        self.stride, self.per_shard = sample_bytes, shard_bytes // sample_bytes
        self.count = shards * self.per_shard
        data = bytes(sample_bytes - 512)
        samples = ({"__key__": f"{n:07d}", "bin": data} for n in range(self.per_shard))
        folder = datasets.write(Path(folder), samples, max_count=self.per_shard)
        (tar,) = folder.glob("*.tar")
        self._tar, self.index = tar.read_bytes(), Path(f"{tar}.wdsidx").read_bytes()
        assert len(self._tar) // self.per_shard // 512 * 512 == self.stride

        manifest = json.loads((folder / "shardindex.json").read_text())
        (entry,) = manifest["shardlist"]
        manifest["shardlist"] = [entry | {"url": f"{n:05}.tar"} for n in range(shards)]
        manifest["splits"]["train"] |= {"nsamples": self.count, "fields": {"bin": self.count}}
        self._manifest = json.dumps(manifest).encode()
        self._counts, self._lock = collections.Counter(), threading.Lock()

    def file(self, path):
        files = {".tar": self._tar, ".wdsidx": self.index, "/shardindex.json": self._manifest}
        for ending, data in files.items():
            if path.endswith(ending):
                return data
        raise FileNotFoundError(path)

    def note(self, path, size):
        if not path.endswith(".json"):
            with self._lock:
                is_index = path.endswith(".wdsidx")
                self._counts.update({"requests": 1, "bytes": size, "index requests": is_index})

    def least_cost(self, numbers):
        """Of these samples and their index pages, for one reader who takes them in stored order."""
        pages = np.unique(numbers // self.per_shard * 2**32 + numbers % self.per_shard // PAGE_ROWS)
        page_bytes = len(self.index) // -(-self.per_shard // PAGE_ROWS)
        return _least_cost(numbers, self.stride) + _least_cost(pages, page_bytes)

    def open(self):
        """Starts the counts afresh."""
        self._counts.clear()
        data = wdsload.open("made-up://bucket", storage_options={"dataset": self})
        return data.decode(data=("bin", bytes))

    def traffic(self, batches, rank=3, **options):
        """The counts since `open`, after an epoch, with the `samples` that the rank got."""
        with batches.load(workers=0, rank=rank, world_size=WORLD, **options) as loader:
            samples = sum(len(batch["__key__"]) for batch in loader)
        cost = self._counts["bytes"] + REQUEST_BYTES * self._counts["requests"]
        return {**self._counts, "samples": samples, "cost": cost}


def _least_cost(numbers, size):
    gaps = np.minimum((np.diff(numbers) - 1) * size, REQUEST_BYTES)
    return (len(numbers) * size + gaps.sum()) * (1 + REQUEST_BYTES / MAX_PIECE_BYTES)


def scattered(dataset, share):
    return np.flatnonzero(np.random.default_rng(0).random(dataset.count) < share)


def selected(dataset, numbers, run=None):
    counts = dataset.traffic(dataset.open().select(numbers).shuffle(run=run).batch(BATCH))
    return counts, dataset.least_cost(np.asarray(numbers)) / WORLD


def in_buckets(dataset):
    names = iter(np.random.default_rng(0).integers(BUCKETS, size=dataset.count).tolist())
    return dataset.open().shuffle().bucket(lambda _: next(names), BATCH)


def bucketed(dataset, **options):
    counts = dataset.traffic(in_buckets(dataset), **options)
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
