"""One door to every kind of storage."""

import glob
import hashlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from wdsload.errors import (
    ChangedError,
    DataError,
    NotFoundError,
    OutageError,
    StorageError,
    UsageError,
)
from wdsload.storage import urls
from wdsload.storage.backend import (
    Backend,
    Buffer,
    ByteStream,
    Cancel,
    Fetched,
    PartialFile,
    Pin,
    RangeRequest,
    Stat,
    Writer,
    start_of,
    trial_name,
)
from wdsload.storage.cache.ranges import DEFAULT_SIZE, DiskCache, parse_size
from wdsload.storage.cache.space import FilesInUse, space_of
from wdsload.storage.local import LocalFiles
from wdsload.storage.process_resources import holding, request_slots
from wdsload.storage.retry import Policy

_MOST_PINS = 2**15
_REPEATS = 4
_TRIAL_WRITES = 3  # one more than it takes, as a writer that tidies the folder may remove the file
_TRIAL_FAILURES = 2  # as one may pass
_OWN_OPTIONS = ("deadline", "stall_timeout")
_SIGNATURE_FIELD = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|key-pair-id|policy|expires"
    r"|signature|sig|s[etpvr]|sk[a-z]+|spr|.*token",
    re.IGNORECASE,
)
_PROTOCOLS = ("s3", "s3a", "http", "https", "hf")

log = logging.getLogger("wdsload")
T = TypeVar("T")


class Store:
    """Reads and writes by URL. Safe to share among threads, to pickle and to fork.

    A read gives the bytes asked for, of one version, or raises. A write shows whole or not at all.

    `options` are fsspec's storage options, and also `deadline` and `stall_timeout` in seconds.
    With `cache_dir`, remote ranges are kept there, up to `cache_size` (bytes, or like "10GB").
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"storage_options must be a dict, not {type(options).__name__}.")
        self.options = dict(options or {})
        self.cache_size = DEFAULT_SIZE if cache_size is None else parse_size(cache_size)
        self.cache_dir = None if cache_dir is None else _cache_folder(cache_dir)
        self._pins: dict[str, dict[str | None, Pin]] = {}  # by URL, then identity
        self.commits: dict[str, str] = {}  # of the Hub's branches, as first seen
        self._by_process = {os.getpid(): _Clients(self, has_answered=False)}

    def __repr__(self) -> str:
        return f"Store(cache_dir={self.cache_dir!r})"

    def __getstate__(self) -> dict[str, Any]:
        has_answered = self._clients.policy.has_answered
        return self.__dict__ | {"_pins": {}, "_by_process": {}, "has_answered": has_answered}

    def __setstate__(self, state: dict[str, Any]) -> None:
        has_answered = state.pop("has_answered")
        self.__dict__.update(state)
        self._by_process = {os.getpid(): _Clients(self, has_answered)}

    def counters(self) -> dict[str, int]:
        """This process's bytes received, requests and retries. Cache hits do not count."""
        return self._clients.policy.counters()

    @property
    def cache_folder(self) -> Path:
        """Where indexes and unpacked shards are kept, also without a `cache_dir`."""
        chosen = self.cache_dir or os.environ.get("WDSLOAD_CACHE") or "~/.cache/wdsload"
        return Path(os.path.abspath(os.path.expanduser(chosen)))

    @property
    def in_use(self) -> FilesInUse:
        """The files in `cache_folder` that this store needs."""
        folder, known = str(self.cache_folder), self._clients.in_use
        if folder not in known:
            known.setdefault(folder, FilesInUse(space_of(folder, self.cache_size)))
        return known[folder]

    def cache_key(self, url: str) -> str:
        """A file name that stands for `url` at its endpoint, however the URL is signed."""
        place = url
        if urls.is_http(url):
            fields = url.partition("?")[2].split("&")
            kept = [f for f in fields if not _SIGNATURE_FIELD.fullmatch(f.partition("=")[0])]
            place = f"{urls.redact(url)}?{'&'.join(kept)}"
        elif urls.scheme(url) not in ("file", "pipe"):
            place = f"{self._clients.backend(url).endpoint()} {url}"
        return hashlib.sha256(os.fsencode(place)).hexdigest()[:32]

    def stat(self, url: str) -> Stat:
        with self._slot(url):
            return self._backend(url).stat(url)

    def list(self, folder: str, *, recursive: bool = False) -> dict[str, Stat]:
        """The files in `folder`, sorted. A missing prefix in a bucket is just empty."""
        with self._slot(folder):
            return dict(sorted(self._backend(folder).list(folder, recursive).items()))

    def glob(self, pattern: str) -> dict[str, Stat]:
        """The files that match, sorted. `*` stays in one folder, `**` crosses them."""
        folder, depth = pattern, 0
        while urls.is_glob(folder):
            folder, depth = urls.parent(folder), depth + 1
        if not depth:
            return {pattern: self.stat(pattern)}
        if (local := urls.local_path(folder)) is not None:
            if not os.path.isdir(local or "."):
                return self.list(folder)  # for its error
            rest = pattern[len(folder) :].lstrip("/")
            names = sorted(glob.glob(rest, root_dir=local or None, recursive=True))
            paths = [os.path.join(local, name) for name in names]
            return {path: self.stat(path) for path in paths if os.path.isfile(path)}
        from fsspec.utils import glob_translate

        matches = re.compile(glob_translate(pattern)).match
        wants_hidden = urls.basename(pattern).startswith(".")
        return {
            url: found
            for url, found in self.list(folder, recursive=depth > 1 or "**" in pattern).items()
            if matches(url) and (wants_hidden or not urls.basename(url).startswith("."))
        }

    def read(self, url: str, *, limit: int | None = None) -> bytes:
        """A whole small object, never from the cache. Its writer may replace it meanwhile."""
        data = self.read_start(url, None if limit is None else limit + 1)
        if limit is not None and len(data) > limit:
            raise DataError(
                f"{urls.redact(url)} is larger than the limit of {limit:,} bytes for such "
                "a file. Check that the URL names the right one."
            )
        return data

    def read_start(self, url: str, most: int | None) -> bytes:
        """As `read`, but only the first bytes."""
        if urls.is_pipe(url):
            with self.open_stream(url) as stream:
                return start_of(stream, most)
        with self._slot(url):
            return _again_after(ChangedError, lambda: self._backend(url).read(url, most))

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
        into: memoryview | None = None,
    ) -> Fetched:
        """Bytes `start` to `stop`, short only where the object ends first.

        The first answer pins a remote object's version, and another raises `ChangedError`.
        identity: a digest of the content. Without one, nothing is cached.
        needed: the [k, 2] absolute spans that the caller will look at. Others may be anything.
        refresh: drop what is cached of this range, as after a bad checksum.
        cancel: when set, raise `StorageError` within about 0.1 s.
        into: `stop - start` bytes that the result may use, as fresh pages cost more than fetching.
        """
        start, stop = int(start), int(stop)
        if start < 0:
            raise UsageError(f"{urls.redact(url)}: a range cannot start at byte {start}.")
        backend = self._backend(url)
        if stop <= start:
            return Fetched(b"", backend.stat(url).size)
        is_local = isinstance(backend, LocalFiles)
        pin = Pin() if is_local else self._pin(url, identity)
        request = RangeRequest(url, start, stop, pin, refresh, cancel, into, bool(identity))
        cache = self._clients.cache if identity and not is_local else None
        with self._slot(url, cancel):
            if cache is None:
                return backend.read_range(request)
            key = hashlib.sha256(f"{self.cache_key(url)} {identity}".encode()).hexdigest()[:32]
            return cache.read_through(key, backend, request, needed)

    def pinned(self, url: str) -> Stat | None:
        """The version that `read_range` has seen of a remote object, if it had no `identity`."""
        return self._pin(url, None).stat

    def open_stream(self, url: str, *, cancel: Cancel = None) -> AbstractContextManager[ByteStream]:
        """A sequential reader that resumes after faults. Also takes `pipe:COMMAND` and `-`."""
        if urls.is_pipe(url):
            from wdsload.storage.pipes import open_pipe

            return _entered(lambda: open_pipe(url, self._clients.policy, cancel))
        return _entered(lambda: self._backend(url).open_stream(url, cancel))

    def write(self, url: str, data: Buffer) -> None:
        def once() -> None:
            with self.create(url) as file:
                file.write(data)

        _again_after(NotFoundError, once)  # a writer that tidies the folder took the partial file

    def write_new(self, url: str, data: bytes) -> bool:
        """Write unless the file exists, in one step. Only for where `has_conditional_writes`."""
        return _again_after(NotFoundError, lambda: self._backend(url).write_new(url, data))

    def has_conditional_writes(self, folder: str) -> bool:
        """Whether `write_new` has been seen to spare a file. Some servers ignore the condition."""
        seen = self._clients.conditional
        if folder not in seen:
            trial, made, failed, is_spared = urls.join(folder, trial_name()), 0, 0, False
            while not is_spared and made < _TRIAL_WRITES and failed < _TRIAL_FAILURES:
                try:
                    is_spared = not self.write_new(trial, b"?")
                    made += 1
                except OutageError:
                    raise
                except (StorageError, UsageError):  # if no write is allowed, the next will say so
                    failed += 1
            seen[folder] = is_spared
            with suppress(StorageError):
                self.remove_all([trial] * bool(made))
        return seen[folder]

    @contextmanager
    def create(self, url: str) -> Iterator[Writer]:
        """A writer. Nothing appears under `url` unless the `with` block ends without an error."""
        with _entered(lambda: self._backend(url).create(url)) as writer:
            yield writer
        self._pins.pop(url, None)

    def remove(self, url: str) -> None:
        """Remove a file, if it exists."""
        self._backend(url).remove(url)
        self._pins.pop(url, None)

    def remove_all(self, files: Sequence[str]) -> None:
        """Remove files of one folder, side by side or in one request."""
        if files:
            self._backend(files[0]).remove_all(files)
        for url in files:
            self._pins.pop(url, None)

    def partial_files(self, folder: str) -> Iterable[PartialFile]:
        return self._backend(folder).partial_files(folder)

    def close(self) -> None:
        """Drop idle connections. The store stays usable."""
        self._clients.close()

    @property
    def _clients(self) -> "_Clients":
        """A forked child must use neither its parent's sockets nor its locks."""
        process = os.getpid()
        if process not in self._by_process:
            has_answered = any(c.policy.has_answered for c in list(self._by_process.values()))
            self._by_process.setdefault(process, _Clients(self, has_answered))
        return self._by_process[process]

    def _slot(self, url: str, cancel: Cancel = None) -> AbstractContextManager[None]:
        is_remote = urls.scheme(url) not in ("file", "local", "pipe")
        return holding(self._clients.slots, cancel) if is_remote else nullcontext()

    def _pin(self, url: str, identity: str | None) -> Pin:
        if len(self._pins) >= _MOST_PINS:  # checksums still guard the objects that are forgotten
            self._pins = dict(list(self._pins.copy().items())[_MOST_PINS // 2 :])
        return self._pins.setdefault(url, {}).setdefault(identity, Pin(identity is not None))

    def _backend(self, url: str) -> Backend:
        if urls.is_pipe(url):
            raise UsageError(
                f"{urls.redact(url)} is a pipe, which can only be read from start to end. "
                "Name a file, a folder or a URL."
            )
        return self._clients.backend(url)


class _Clients:
    """One process's backends, each built and imported when first used."""

    def __init__(self, store: Store, has_answered: bool) -> None:
        self.policy = Policy(store.options)
        self.policy.has_answered = has_answered
        self.cache = DiskCache(store.cache_dir, store.cache_size) if store.cache_dir else None
        self.in_use: dict[str, FilesInUse] = {}  # by folder
        self.conditional: dict[str, bool] = {}  # by folder
        self._commits = store.commits
        self.slots = request_slots()
        self._options = {k: v for k, v in store.options.items() if k not in _OWN_OPTIONS}
        self._backends: dict[str, Backend] = {"file": LocalFiles(), "local": LocalFiles()}
        self._lock = threading.Lock()

    def backend(self, url: str) -> Backend:
        service = urls.service(url)
        if service not in self._backends:
            with self._lock:
                if service not in self._backends:
                    self._backends[service] = self._build(service, urls.scheme(url))
        return self._backends[service]

    def close(self) -> None:
        for backend in list(self._backends.values()):
            backend.close()

    def _build(self, service: str, scheme: str) -> Backend:
        import fsspec.config

        from wdsload.storage import aws, filesystems, hub, s3
        from wdsload.storage.http import backend as web

        # As in fsspec, options may be grouped by protocol, and have defaults in its config.
        common = {k: v for k, v in self._options.items() if k not in _PROTOCOLS}
        options = fsspec.config.conf.get(scheme, {}) | common | self._options.get(scheme, {})
        given = (options.get("client_kwargs") or {}) | options
        if scheme in ("http", "https"):
            # One dict may serve a list of URLs, so what S3 takes is no mistake here.
            _warn_unused(scheme, given.keys() - web.OPTIONS - aws.OPTIONS - aws.CLIENT_OPTIONS)
            if service.endswith(" resolver"):
                return hub.ResolvedFiles(self.policy, options, self._commits)
            return web.WebFiles(self.policy, options)
        if service == "hf repository":
            _warn_unused(scheme, options.keys() - web.OPTIONS - aws.OPTIONS - hub.OPTIONS)
            return hub.RepositoryFiles(self.policy, options, self._commits)
        if scheme in ("s3", "s3a"):
            if service == scheme and not aws.needs_s3fs(options):
                account = aws.account_for(options)
                if not account.is_accelerated:
                    _warn_unused(scheme, aws.unused(options))
                    return s3.S3Files(self.policy, account, options)
            if service.endswith(" multi-region") and given.get("endpoint_url"):
                log.warning("A multi-region access point has its own address, not endpoint_url.")
            return filesystems.FsspecFiles(self.policy, aws.for_s3fs(options))
        if scheme in ("gs", "gcs"):
            return filesystems.GoogleFiles(self.policy, self._options)
        return filesystems.FsspecFiles(self.policy, self._options)


def _again_after(kind: type[Exception], action: Callable[[], T]) -> T:
    for _ in range(_REPEATS):
        with suppress(kind):
            return action()
    return action()


def _warn_unused(scheme: str, names: set[str]) -> None:
    if names:
        log.warning(
            "These storage_options have no effect on %s:// URLs: %s. wdsload chooses its own "
            'buffers, connections and retries; set "deadline" and "stall_timeout" for those, and '
            '"headers", "verify" and "client_cert" for HTTP.',
            *(scheme, ", ".join(sorted(names))),
        )


@contextmanager
def _entered(
    make: Callable[[], AbstractContextManager[T]],
    is_exiting: Callable[[], bool] = sys.is_finalizing,
) -> Iterator[T]:
    """A `with` that is left open until the interpreter exits cleans up as far as it still can."""
    is_finished = False
    try:
        with make() as value:
            yield value
            is_finished = True
    except Exception:
        if is_finished or not is_exiting():  # by then, any module's names may be None
            raise


def _cache_folder(cache_dir: str | os.PathLike[str]) -> str:
    path = urls.local_path(os.fspath(cache_dir))
    if not path or os.path.isfile(path):
        shown = urls.redact(os.fspath(cache_dir))
        raise UsageError(f"cache_dir must be a local folder, not {shown!r}.")
    return os.path.abspath(os.path.expanduser(path))
