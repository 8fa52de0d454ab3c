"""All the ranks of a job open a read-only bucket with `index_dir`, on made-up storage.

Each rank is a thread that runs the real code. Every tar is tiny but takes as long to arrive as a
real one, so ranks wait and poll as they would. Requests are counted as S3 would bill them.
"""

import contextlib
import io
import itertools
import logging
import os
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from benchmarks.data import Settings
from benchmarks.report import Row, Table
from wdsload.dataset import stored_list
from wdsload.dataset.indexer import in_index_dir, shared_tasks
from wdsload.dataset.open import open_dataset
from wdsload.errors import NotFoundError
from wdsload.format.tar.ustar import TarBuilder
from wdsload.storage import Store
from wdsload.storage.backend import Backend, Fetched, RangeRequest, Stat

BUCKET, INDEX_DIR = "made-up://theirs/data", "made-up://ours/index"
FILES_A_SHARD = 3  # img2dataset stores a Parquet file and its statistics beside each tar
LISTED_AT_ONCE = 1000
BYTES_A_LISTED_FILE = 250


class MadeUpBuckets(Backend):
    def __init__(self, seconds_a_tar: float) -> None:
        self.counts: Counter[str] = Counter()
        self._seconds = seconds_a_tar
        self._folders: defaultdict[str, dict[str, tuple[bytes, Stat]]] = defaultdict(dict)
        self._versions = itertools.count()
        self._lock = threading.Lock()

    def add_shards(self, count: int) -> None:
        file = io.BytesIO()
        tar = TarBuilder(file.write)
        tar.add("sample", {"cls": b"1"}, {})
        tar.finish("")
        first = len(self._folders[BUCKET]) // FILES_A_SHARD
        for number in range(first, first + count):
            self._put(f"{BUCKET}/{number:05d}.tar", file.getvalue())
            self._put(f"{BUCKET}/{number:05d}.parquet", b"")
            self._put(f"{BUCKET}/{number:05d}_stats.json", b'{"successes": 1}')

    def stat(self, url: str) -> Stat:
        self._count(url, 0)
        return self._get(url)[1]

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        files = {url: stat for url, (_, stat) in self._folders[folder].copy().items()}
        requests = max(-(-len(files) // LISTED_AT_ONCE), 1)
        kind = "listing" if folder == BUCKET else None
        self._count(folder, BYTES_A_LISTED_FILE * len(files), requests, kind)
        return files

    def read_range(self, request: RangeRequest) -> Fetched:
        self._count(request.url, 0)
        data, stat = self._get(request.url)
        self._count(request.url, len(part := data[request.start : request.stop]), 0)
        return Fetched(part, stat.size)

    @contextlib.contextmanager
    def open_stream(self, url: str, cancel: object) -> Iterator[io.BytesIO]:
        kind = "tar" if url.endswith(".tar") else None
        self._count(url, 0, 1, kind)
        data, _ = self._get(url)
        self._count(url, len(data), 0, kind)
        time.sleep(self._seconds if kind else 0)
        yield io.BytesIO(data)

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[io.BytesIO]:
        assert not url.startswith(BUCKET)
        yield (file := io.BytesIO())
        self._count(url, file.tell())
        self._put(url, file.getvalue())

    def write_new(self, url: str, data: bytes) -> bool:
        self._count(url, len(data))
        with self._lock:
            if is_new := url not in self._folders[url.rpartition("/")[0]]:
                self._put(url, data)
        return is_new

    def remove(self, url: str) -> None:
        self._count(url, 0)
        self._folders[url.rpartition("/")[0]].pop(url, None)

    def _put(self, url: str, data: bytes) -> None:
        stat = Stat(len(data), f"{next(self._versions):032x}")
        self._folders[url.rpartition("/")[0]][url] = data, stat

    def _get(self, url: str) -> tuple[bytes, Stat]:
        if found := self._folders[url.rpartition("/")[0]].get(url):
            return found
        raise NotFoundError(url)

    def _count(self, url: str, nbytes: int, requests: int = 1, kind: str | None = None) -> None:
        kind = kind or ("other bucket" if url.startswith(BUCKET) else "index_dir")
        with self._lock:
            self.counts.update({f"{kind} requests": requests, f"{kind} bytes": nbytes})


def run_job(buckets: MadeUpBuckets, ranks: int, refresh: bool) -> Row:
    def open_as_rank(_: int) -> tuple[str, int]:
        dataset = open_dataset(BUCKET, store=Store(), index_dir=INDEX_DIR, refresh=refresh)
        return dataset.fingerprint, dataset.shard_count

    buckets.counts.clear()
    began = time.perf_counter()
    # Threads share what each process has for itself: its first refresh, and its place on a machine.
    turns = defaultdict(lambda: itertools.repeat(began))
    with mock.patch.object(stored_list, "_refreshes", turns), ThreadPoolExecutor(ranks) as pool:
        [(_, shards)] = set(pool.map(open_as_rank, range(ranks)))
    counts = buckets.counts
    return {
        "shards": shards,
        "s": time.perf_counter() - began,
        "listing requests": counts["listing requests"],
        "tars read": counts["tar requests"],
        "other bucket requests": counts["other bucket requests"],
        "index_dir requests": counts["index_dir requests"],
        "index_dir MiB": counts["index_dir bytes"] / 2**20,
    }


def run(settings: Settings) -> Iterator[Table]:
    # Tars of 250 MB, where 8 ranks share 1 GB/s. One thread a rank stands for its 8 connections.
    shards, ranks, seconds = (64, 4, 0.0) if settings.quick else (40_000, 256, 2.0)
    buckets, rows = MadeUpBuckets(seconds), []
    jobs = ("first", shards, False), ("next", 0, False), ("refresh", max(shards // 100, 1), True)
    with (
        contextlib.ExitStack() as stack,
        tempfile.TemporaryDirectory() as cache,
        mock.patch.object(Store, "_backend", lambda store, url: buckets),
        mock.patch.object(Store, "cache_key", lambda store, url: "none"),
        mock.patch.object(in_index_dir, "scanning_threads", lambda shards: 1),
        mock.patch.dict(os.environ, WORLD_SIZE=str(ranks), WDSLOAD_CACHE=cache),
        mock.patch.object(
            shared_tasks, "SHOW_SECONDS", shared_tasks.SHOW_SECONDS * 8
        ),  # as if one in 8 showed it
        mock.patch.object(logging.getLogger("wdsload"), "disabled", True),
    ):
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(0.5)  # or the threads spend their time asking for the GIL
        for name, new, refresh in jobs:
            buckets.add_shards(new)
            rows.append({"job": name} | run_job(buckets, ranks, refresh))
    yield Table(f"{ranks} ranks open a read-only bucket with index_dir, on made-up storage", rows)
