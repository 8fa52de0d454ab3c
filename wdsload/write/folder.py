"""The folder that a write goes to, also in a bucket that the writer may not list."""

import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from wdsload.errors import NotFoundError, OutageError, StorageError, UsageError
from wdsload.format import manifest
from wdsload.format.checked_json import read_if_there
from wdsload.storage import Stat, Store, urls
from wdsload.storage.backend import trial_name
from wdsload.storage.local import flush_to_disk
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

Result = TypeVar("Result")


class Folder:
    """Files by their names."""

    def __init__(self, store: Store, url: str) -> None:
        self.store, self.url = store, url

    def __str__(self) -> str:
        return urls.redact(self.url)

    def url_of(self, name: str) -> str:
        return urls.join(self.url, name)

    def has(self, name: str) -> bool:
        return manifest.exists(self.store, self.url_of(name))

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """Of those that exist."""

        def size(name: str) -> int | None:
            with suppress(NotFoundError):
                return self.store.stat(self.url_of(name)).size
            return None

        return {name: n for name, n in self.each(size, names).items() if n is not None}

    def each(self, ask: Callable[[str], Result], names: Iterable[str]) -> dict[str, Result]:
        """Remote files are asked about side by side."""
        names, threads = list(names), 1 if urls.local_path(self.url) else MAX_REQUESTS
        return dict(zip(names, map_threads(ask, names, threads), strict=True))

    def read(self, name: str) -> bytes | None:
        return read_if_there(self.store, self.url_of(name))

    def write(self, name: str, data: bytes) -> None:
        self.store.write(self.url_of(name), data)

    def remove(self, names: Iterable[str]) -> None:
        self.store.remove_all([self.url_of(name) for name in names])

    def require_replacing(self) -> None:
        """A transaction ends by replacing a file. Where none can be, no work should begin."""
        place = self.url
        while (path := urls.local_path(place)) and not os.path.lexists(path):
            place = os.path.dirname(path)  # so that the folder is not made yet
        self.store.write(trial := urls.join(place, trial_name()), b"1")
        try:
            self.store.write(trial, b"2")
        except OutageError:
            raise
        except StorageError as error:
            raise StorageError(
                f"{self} does not let a file be replaced, so nothing could be published there. "
                f"Allow overwriting and deleting in it, or write elsewhere. {error}"
            ) from error
        finally:
            with suppress(StorageError):
                self.store.remove(trial)

    def names(self) -> set[str] | None:
        """None where listing is not allowed."""
        try:
            return set(map(urls.basename, self.store.list(self.url)))
        except NotFoundError:
            return set()
        except OutageError:
            raise
        except StorageError:
            return None

    def manifest(self) -> manifest.Manifest | None:
        return manifest.find(self.store, self.url)[0]

    def flush(self, names: Iterable[str]) -> None:
        """Have local files, and their names, outlast a loss of power."""
        if path := urls.local_path(self.url):
            for name in (*names, "."):
                flush_to_disk(os.path.join(path, name))


class WriterStore(Store):
    """A bucket that may not be listed answers "forbidden" for a missing file. This store knows."""

    _may_read = False

    def read(self, url: str, *, limit: int | None = None) -> bytes:
        return self._unless_hidden(url, lambda: Store.read(self, url, limit=limit))

    def stat(self, url: str) -> Stat:
        return self._unless_hidden(url, lambda: Store.stat(self, url))

    def _unless_hidden(self, url: str, ask: Callable[[], Result]) -> Result:
        try:
            return ask()
        except (NotFoundError, OutageError):
            raise
        except StorageError as error:
            if urls.local_path(url):
                raise
            if not self._may_read:  # or a dataset that we may not see would be overwritten
                self.write(probe := urls.join(urls.parent(url), f".wdsload-{uuid.uuid4()}"), b"?")
                try:
                    self._may_read = Store.read(self, probe) == b"?"
                finally:
                    self.remove(probe)
            try:
                Store.stat(self, url)
            except OutageError:
                raise
            except StorageError:
                raise NotFoundError(f"{urls.redact(url)} does not exist.") from error
        return ask()  # it has just appeared, or the refusal has another cause


def one_folder(folder: str | os.PathLike[str]) -> str:
    """The absolute URL of a folder to write to."""
    first, *others = urls.expand(folder)
    if others or urls.is_pipe(first) or "%0" in urls.basename(first) or first.endswith(".tar"):
        raise UsageError(
            f"{urls.redact(os.fspath(folder))} is not one folder. Give the folder alone: the "
            "files in it are named for you."
        )
    return first
