"""Any other fsspec URL, with our checks, retries and atomic writes around its file system.

A call into the file system cannot be interrupted, so stalls are left to its own timeouts.
"""

import contextlib
import io
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import fsspec

from wdsload.errors import Advice, Error, NotFoundError, StorageError, UsageError
from wdsload.storage import urls
from wdsload.storage.backend import (
    Backend,
    ByteStream,
    Cancel,
    Fetched,
    Pin,
    RangeRequest,
    Stat,
    Writer,
)
from wdsload.storage.retry import Attempts, Fault, Policy, Unreachable

_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "updated", "created"),
)
_STREAM_BUFFER = 4 << 20
T = TypeVar("T")


class FsspecFiles(Backend):
    """An fsspec file system. Its errors come out as ours, without the secrets in their text."""

    def __init__(self, policy: Policy, options: dict[str, Any]) -> None:
        self._policy = policy
        self._options = options

    def endpoint(self) -> str:
        """The settings that may choose a server, to tell equal paths on two servers apart."""
        variables = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "AZURE_"))}
        return " ".join(sorted(_places(self._options) + _places(variables)))

    def stat(self, url: str) -> Stat:
        return self._call(url, _stat)

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        def once(system: Any, path: str) -> dict[str, Stat]:
            system.invalidate_cache()
            entries = system.find(path, maxdepth=None if recursive else 1, detail=True)
            prefix = path.strip("/") + "/" if path.strip("/") else ""
            return {
                urls.join(folder, name.lstrip("/").removeprefix(prefix)): _describe(entry)
                for name, entry in entries.items()
                if entry["type"] != "directory" and name.lstrip("/").startswith(prefix)
            }

        return self._call(folder, once)

    def read_range(self, request: RangeRequest) -> Fetched:
        fetched = self._read(request.url, request.start, request.stop, request.pin, request.cancel)
        request.keep(request.start, fetched)
        return fetched

    @contextlib.contextmanager
    def open_stream(self, url: str, cancel: Cancel) -> Iterator[ByteStream]:
        pin = Pin()
        pin.check(url, self._call(url, _stat, cancel))
        ranges = _Ranges(lambda start, stop: self._read(url, start, stop, pin, cancel))
        yield io.BufferedReader(ranges, _STREAM_BUFFER)

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Writer]:
        def publish(system: Any, path: str) -> None:
            folder = path.rpartition("/")[0]
            partial = f"{folder}/.wdsload-{uuid.uuid4().hex}.partial"
            with contextlib.suppress(
                FileExistsError, PermissionError
            ):  # a bucket, not ours to make
                system.makedirs(folder, exist_ok=True)
            try:
                system.put_file(staged.name, partial)
                system.mv(partial, path)
            except BaseException:
                with contextlib.suppress(Exception):
                    system.rm_file(partial)
                raise

        # Staged on disk, so that a failed upload can start again.
        with tempfile.NamedTemporaryFile(prefix="wdsload-") as staged:
            yield staged
            staged.flush()
            self._call(url, publish)

    def remove(self, url: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._call(url, lambda system, path: system.rm(path))

    def _read(self, url: str, start: int, stop: int, pin: Pin, cancel: Cancel) -> Fetched:
        def once(system: Any, path: str) -> Fetched:
            if pin.stat is None:
                pin.check(url, _stat(system, path))
            assert pin.stat is not None
            size = pin.stat.size
            count = max(0, min(stop, size) - start)
            try:
                data = system.cat_file(path, start=start, end=start + count) if count else b""
            finally:  # afterwards, so that bytes of a newer version are never returned
                pin.check(url, _stat(system, path))
            self._policy.count("bytes", len(data))
            if len(data) == size != count:  # the range was ignored
                data = data[start : start + count]
            if len(data) != count:
                raise Fault(f"{len(data)} bytes came in place of {count}")
            return Fetched(data, size)

        return self._call(url, once, cancel)

    def _call(self, url: str, action: Callable[[Any, str], T], cancel: Cancel = None) -> T:
        def once() -> T:
            self._policy.count("requests")
            try:
                result = action(*fsspec.core.url_to_fs(url, **self._options))
            except (Error, Fault):
                raise
            except Exception as error:
                failure = self._explain(url, error)
            else:
                self._policy.has_answered = True
                return result
            raise failure  # out here, so that the original and its secrets are not chained

        return Attempts(self._policy, url, cancel).run(once)

    def _explain(self, url: str, error: Exception) -> Exception:
        name, cause = urls.redact(url), f"{type(error).__name__}: {self._scrub(url, str(error))}"
        if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | KeyError):
            return NotFoundError(f"{name} does not exist. Check the URL.")
        if isinstance(error, ImportError):
            return UsageError(f"{name} needs a package that is not installed ({cause}).")
        if isinstance(error, ValueError | TypeError | NotImplementedError):
            return UsageError(
                f"{name}: {cause}.", Advice("Check the URL and {}.", "storage_options")
            )
        if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
            return StorageError(f"{name}: access is denied ({cause}). Check the credentials.")
        # File systems have no common errors. One that has never worked is likely set up wrongly.
        return Unreachable(cause)

    def _scrub(self, url: str, text: str) -> str:
        hidden = re.findall(r"://[^/:@]*:([^@]+)@", url) + re.findall(r"[?&][^=&]*=([^&]+)", url)
        hidden += _strings(self._options)
        hidden += [v for k, v in os.environ.items() if re.search("SECRET|TOKEN|PASSWORD|KEY", k)]
        text = re.sub(r"\w+://[^\s'\"]+", lambda match: urls.redact(match[0]), text)
        for secret in sorted(hidden, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return text[:300]


class _Ranges(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], Fetched]) -> None:
        self._read = read
        self._position = 0
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._ended:
            return 0
        data, size = self._read(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        self._ended = self._position >= size
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_STREAM_BUFFER), b""))


def _stat(system: Any, path: str) -> Stat:
    system.invalidate_cache(path)
    entry = system.info(path)
    if entry["type"] == "directory":
        raise IsADirectoryError
    return _describe(entry)


def _describe(entry: dict[str, Any]) -> Stat:
    version = next((entry[name] for name in _VERSION_FIELDS if entry.get(name)), "")
    if hasattr(version, "timestamp"):  # a listing may give as a number what info gives as a date
        version = version.timestamp()
    return Stat(int(entry["size"]), str(version).strip('"'))


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [text for inner in value.values() for text in _strings(inner)]
    return [value] if isinstance(value, str) else []


def _places(settings: dict[str, Any]) -> list[str]:
    places = []
    for name, value in settings.items():
        if isinstance(value, dict):
            places += _places(value)
        elif re.search("endpoint|host|port$|account_name", name, re.IGNORECASE):
            places.append(f"{name}={value}")
    return places
