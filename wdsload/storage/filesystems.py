"""Any other fsspec URL, with our checks, retries and atomic writes around its file system.

A call into the file system cannot be interrupted, so stalls are left to its own timeouts.
"""

import contextlib
import glob
import inspect
import io
import os
import re
import tempfile
import weakref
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
    partial_name,
)
from wdsload.storage.retry import Attempts, Fault, Policy, Unreachable

_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "updated", "created"),
)
_LOGIN_ERRORS = {"DefaultCredentialsError", "NoCredentialsError", "ClientAuthenticationError"}
_STREAM_BUFFER = 4 << 20
T = TypeVar("T")


class FsspecFiles(Backend):
    """An fsspec file system. Its errors come out as ours, without the secrets in their text."""

    def __init__(self, policy: Policy, options: dict[str, Any]) -> None:
        self._policy = policy
        self._options = options
        self._generations = weakref.WeakKeyDictionary[Pin, dict[str, str]]()

    def endpoint(self) -> str:
        """The settings that may choose a server, to tell equal paths on two servers apart."""
        variables = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "AZURE_"))}
        return " ".join(sorted(_places(self._options) + _places(variables)))

    def stat(self, url: str) -> Stat:
        return _describe(self._call(url, _entry))

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        def once(system: Any, path: str) -> dict[str, Stat]:
            system.invalidate_cache()
            entries = system.find(path, maxdepth=None if recursive else 1, detail=True)
            prefix = path.strip("/") + "/" if path.strip("/") else ""
            names = {
                name.lstrip("/").removeprefix(prefix): name
                for name in entries
                if name.lstrip("/").startswith(prefix) and entries[name]["type"] != "directory"
            }
            return {
                urls.join(folder, inside): _describe(entries[name])
                for inside, name in names.items()
                if recursive or "/" not in inside  # adlfs ignores maxdepth
            }

        return self._call(folder, once)

    def read_range(self, request: RangeRequest) -> Fetched:
        url, start, stop = request.url, request.start, request.stop
        is_checked = request.is_checked and not request.refresh
        fetched = self._read(url, start, stop, request.pin, request.cancel, is_checked)
        request.keep(start, fetched)
        return fetched

    @contextlib.contextmanager
    def open_stream(self, url: str, cancel: Cancel) -> Iterator[ByteStream]:
        pin = Pin()
        self._call(url, lambda system, path: self._check(url, system, path, pin), cancel)
        ranges = _Ranges(lambda start, stop: self._read(url, start, stop, pin, cancel, False))
        yield io.BufferedReader(ranges, _STREAM_BUFFER)

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Writer]:
        # Staged on disk, so that a failed upload can start again.
        with tempfile.NamedTemporaryFile(prefix="wdsload-") as staged:
            yield staged
            staged.flush()
            self._call(url, lambda system, path: self._publish(system, path, url, staged.name))

    def remove(self, url: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._call(url, self._remove)

    def _publish(self, system: Any, path: str, url: str, staged: str) -> None:
        folder = path.rpartition("/")[0]
        partial = f"{folder}/{partial_name(url)}"
        with contextlib.suppress(FileExistsError, PermissionError):  # a bucket, not ours to make
            system.makedirs(folder, exist_ok=True)
        try:
            system.put_file(staged, partial)
            self._move(system, partial, path)
        except BaseException:
            with contextlib.suppress(Exception):
                system.rm_file(partial)
            raise

    def _move(self, system: Any, path: str, to: str) -> None:
        """fsspec's own `mv` and `rm` take a name with `*`, `?` or `[` for a pattern."""
        if glob.has_magic(path):
            with contextlib.suppress(NotImplementedError):  # then it has an `mv` of its own
                system.cp_file(path, to)
                return system.rm_file(path)
        return system.mv(path, to)

    def _remove(self, system: Any, path: str) -> None:
        (system.rm_file if glob.has_magic(path) else system.rm)(path)

    def _read(
        self, url: str, start: int, stop: int, pin: Pin, cancel: Cancel, is_checked: bool
    ) -> Fetched:
        """With `is_checked`, the caller's checksums tell if the object has been replaced."""

        def once(system: Any, path: str) -> Fetched:
            if pin.stat is None:
                self._policy.count("requests")
                self._check(url, system, path, pin)
            assert pin.stat is not None
            size = pin.stat.size
            count = max(0, min(stop, size) - start)
            options = self._generations.get(pin, {})
            is_safe, data = is_checked or bool(options), None
            if urls.scheme(url) == "hf":
                options = {"cache_type": "none"}  # or it reads 5 MiB more
            try:
                end = start + count
                data = system.cat_file(path, start=start, end=end, **options) if count else b""
            finally:  # afterwards, so that bytes of a newer version are never returned
                if data is None or len(data) != count or not is_safe:
                    self._policy.count("requests")
                    self._check(url, system, path, pin)
            self._policy.count("bytes", len(data))
            if len(data) == size != count:  # the range was ignored
                data = data[start : start + count]
            if len(data) != count:
                raise Fault(f"{len(data)} bytes came in place of {count}")
            return Fetched(data, size)

        return self._call(url, once, cancel)

    def _check(self, url: str, system: Any, path: str, pin: Pin) -> None:
        entry = _entry(system, path)
        pin.check(url, _describe(entry))
        # Google serves one generation by name, but older releases of gcsfs cannot ask for it.
        is_google = urls.scheme(url) in ("gs", "gcs") and "generation" in entry
        if is_google and "generation" in inspect.signature(system.url).parameters:
            self._generations[pin] = {"generation": entry["generation"]}

    def _call(self, url: str, action: Callable[[Any, str], T], cancel: Cancel = None) -> T:
        def once() -> T:
            self._policy.count("requests")
            try:
                result = action(*self._resolve(url))
            except (Error, Fault):
                raise
            except Exception as error:
                failure = self._explain(url, error)
            else:
                self._policy.has_answered = True
                return result
            raise failure  # out here, so that the original and its secrets are not chained

        return Attempts(self._policy, url, cancel).run(once)

    def _resolve(self, url: str) -> tuple[Any, str]:
        if urls.service(url).endswith(" multi-region"):  # fsspec would cut its ARN at the "::"
            return fsspec.filesystem("s3", **self._options), url.partition("://")[2].rstrip("/")
        return fsspec.core.url_to_fs(url, **self._options)

    def _explain(self, url: str, error: Exception) -> Exception:
        name, cause = urls.redact(url), f"{type(error).__name__}: {self._scrub(url, str(error))}"
        if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | KeyError):
            return NotFoundError(f"{name} does not exist. Check the URL.")
        if isinstance(error, ImportError) or type(error).__name__ == "MissingDependencyException":
            return UsageError(f"{name} needs a package that is not installed ({cause}).")
        if isinstance(error, ValueError | TypeError | NotImplementedError):
            return UsageError(
                f"{name}: {cause}.", Advice("Check the URL and {}.", "storage_options")
            )
        status = _status(error)
        if "InvalidObjectState" in str(error.__cause__) or "BlobArchived" in str(error):
            return StorageError(f"{name} is archived. Restore it, and try again when that is done.")
        if status in (401, 403):
            return StorageError(f"{name}: access is denied ({cause}). Check the credentials.")
        if status in (404, 410):
            return NotFoundError(f"{name} does not exist. Check the URL.")
        if status == 400:
            return StorageError(f"{name}: the server refused the request ({cause}). Check the URL.")
        if status is not None:
            return Fault(cause)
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


class GoogleFiles(FsspecFiles):
    """Google Cloud Storage, without the requests by which fsspec asks if a name is a folder."""

    def read(self, url: str, most: int | None) -> bytes:
        """One request, so it has one generation."""

        def once(system: Any, path: str) -> bytes:
            try:
                data = system.cat_file(path, start=None if most is None else 0, end=most)
            except Exception as error:
                if _status(error) != 416:  # an empty object has no range
                    raise
                return b""
            self._policy.count("bytes", len(data))
            return data[:most]

        return self._call(url, once)

    def write_new(self, url: str, data: bytes) -> bool:
        def once(system: Any, path: str) -> bool:
            with contextlib.suppress(FileExistsError):
                system.pipe_file(path, data, mode="create")  # ifGenerationMatch=0
                return True
            return False

        return self._call(url, once)

    def _move(self, system: Any, path: str, to: str) -> None:
        getattr(system, "mv_file", system.mv)(path, to)

    def _remove(self, system: Any, path: str) -> None:
        system.rm_file(path)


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


def _entry(system: Any, path: str) -> dict[str, Any]:
    system.invalidate_cache(path)
    entry = system.info(path)
    if entry["type"] == "directory":
        raise IsADirectoryError
    return entry


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error, wherever its library puts it."""
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # as gcsfs does
        return 403
    if type(error).__name__ in _LOGIN_ERRORS:
        return 401
    response = getattr(error, "response", None)
    places = (error, "status"), (error, "status_code"), (error, "code"), (response, "status_code")
    found = (getattr(owner, name, None) for owner, name in places)
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)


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
