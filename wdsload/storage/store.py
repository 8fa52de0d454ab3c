"""One door to every kind of storage."""

import glob
import os
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from wdsload.errors import DataError
from wdsload.storage import urls
from wdsload.storage.backend import Buffer, Cancel, Fetched, Reader, Stat, Writer
from wdsload.storage.local import LocalFiles


class Store:
    def __init__(
        self,
        options: dict[str, Any] | None = None,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        self.options = dict(options or {})
        self.cache_dir = None if cache_dir is None else os.path.abspath(cache_dir)
        self._local = LocalFiles()

    def counters(self) -> dict[str, int]:
        return {"bytes": 0, "requests": 0, "retries": 0}

    def cache_key(self, url: str) -> str:
        import hashlib

        return hashlib.sha256(os.fsencode(url)).hexdigest()[:32]

    def stat(self, url: str) -> Stat:
        return self._local.stat(url)

    def list(self, folder: str, *, recursive: bool = False) -> dict[str, Stat]:
        return dict(sorted(self._local.list(folder, recursive).items()))

    def glob(self, pattern: str) -> dict[str, Stat]:
        paths = sorted(glob.glob(urls.local_path(pattern) or "", recursive=True))
        return {path: self.stat(path) for path in paths if os.path.isfile(path)}

    def read(self, url: str, *, limit: int | None = None) -> bytes:
        with self.open_stream(url) as stream:
            data = stream.read(-1 if limit is None else limit + 1)
        if limit is not None and len(data) > limit:
            raise DataError(f"{urls.redact(url)} is larger than the limit of {limit:,} bytes.")
        return data

    def read_range(
        self,
        url: str,
        start: int,
        stop: int,
        *,
        identity: str | None = None,
        needed: np.ndarray | None = None,
        refresh: bool = False,
        cancel: Cancel = None,
    ) -> Fetched:
        return self._local.read_range(url, start, stop, cancel)

    def open_stream(self, url: str, *, cancel: Cancel = None) -> AbstractContextManager[Reader]:
        return self._local.open_stream(url, cancel)

    def write(self, url: str, data: Buffer) -> None:
        with self.create(url) as file:
            file.write(data)

    def create(self, url: str) -> AbstractContextManager[Writer]:
        return self._local.create(url)

    def remove(self, url: str) -> None:
        self._local.remove(url)

    def close(self) -> None:
        pass
