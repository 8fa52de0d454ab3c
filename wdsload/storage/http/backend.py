"""Files on an HTTP server. S3 builds on this."""

import abc
import contextlib
import io
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urljoin

import numpy as np

from wdsload.errors import NotFoundError, StorageError, UsageError
from wdsload.storage.backend import (
    UNKNOWN_SIZE,
    Backend,
    Buffer,
    ByteStream,
    Cancel,
    Fetched,
    Pin,
    RangeRequest,
    Stat,
    Writer,
)
from wdsload.storage.http.connections import Answer, Connections, basic_auth, parse
from wdsload.storage.http.download import Download, RangeIgnored, version_of
from wdsload.storage.http.without_ranges import Spool
from wdsload.storage.process_resources import holding
from wdsload.storage.retry import Attempts, Fault, Policy, QuotaSpent, Watch
from wdsload.storage.urls import redact

OPTIONS = {"headers", "verify", "ssl", "client_cert"}
SUCCESSES = (200, 206, 416)
REDIRECTS = (301, 302, 303, 307, 308)
ERROR_BODY_LIMIT = 1 << 16
_MAX_REDIRECTS = 10
_STREAM_BUFFER = 1 << 18


class RangedFiles(Backend):
    """Reading, for any service that speaks HTTP. A subclass says how to send one request.

    Bytes are returned only from answers whose range, length and version were checked.
    """

    def __init__(self, policy: Policy, connections: Connections) -> None:
        self._policy = policy
        self._connections = connections
        self._spool = Spool()
        self._hosts_with_ranges: set[str] = set()
        self._turns: dict[Pin, threading.Lock] = {}

    @abc.abstractmethod
    def _send(self, method: str, url: str, headers: dict[str, str], watch: Watch) -> Answer:
        """One try. Returns a success or a 416; raises `Fault` if another try may help."""

    def stat(self, url: str) -> Stat:
        attempts = Attempts(self._policy, url)
        return attempts.run(lambda: self._stat_once(url, attempts))

    def read_range(self, request: RangeRequest) -> Fetched:
        host = request.url.split("/", 3)[2]
        attempts = Attempts(self._policy, request.url, request.cancel)
        if host in self._hosts_with_ranges:
            try:
                return self._spool.read(request) or self._fetch(request, attempts, host, True)
            except RangeIgnored:
                self._hosts_with_ranges.discard(host)
        # The answer may be the whole object, so only one thread at a time may ask for it.
        with holding(self._turns.setdefault(request.pin, threading.Lock()), request.cancel):
            if host not in self._hosts_with_ranges:
                return self._spool.read(request) or self._fetch(request, attempts, host, False)
        return self.read_range(request)

    @contextlib.contextmanager
    def open_stream(self, url: str, cancel: Cancel) -> Iterator[ByteStream]:
        with self._download(url, 0, None, Attempts(self._policy, url, cancel), Pin()) as download:
            download.begin()
            yield io.BufferedReader(download, _STREAM_BUFFER)

    def close(self) -> None:
        self._connections.close()

    def _fetch(self, request: RangeRequest, attempts: Attempts, host: str, insist: bool) -> Fetched:
        url, start, stop = request.url, request.start, request.stop
        with self._download(url, start, stop, attempts, request.pin, insist) as download:
            download.begin()
            size = download.object_size
            if download.is_whole and not (start == 0 <= size <= stop):
                return self._spool.add(request, download)
            if download.is_ranged:
                self._hosts_with_ranges.add(host)
            count = max(0, min(stop, size) - start)
            data = (request.into or np.empty(count, np.uint8).data)[:count]
            download.readinto(data)
        fetched = Fetched(data, size)
        request.keep(start, fetched)
        return fetched

    def _download(
        self,
        url: str,
        start: int,
        stop: int | None,
        attempts: Attempts,
        pin: Pin,
        insist: bool = False,
    ) -> Download:
        return Download(
            url,
            start,
            stop,
            get=lambda span, watch: self._send("GET", url, {"Range": span}, watch),
            stat=lambda: self._stat_once(url, attempts),
            attempts=attempts,
            pin=pin,
            insist=insist,
        )

    def _stat_once(self, url: str, attempts: Attempts) -> Stat:
        try:
            with contextlib.closing(self._send("HEAD", url, {}, attempts.watch())) as answer:
                if (length := answer.headers.get("content-length", "")).isdecimal():
                    return Stat(int(length), version_of(answer))
        except StorageError:
            pass  # a signed URL allows only GET, and only a GET's refusal has a body that says why
        first_byte = {"Range": "bytes=0-0"}
        with contextlib.closing(self._send("GET", url, first_byte, attempts.watch())) as answer:
            total = answer.headers.get("content-range", "").rpartition("/")[2]
            if total.isdecimal():
                size = int(total)
                answer.read(1)
            elif answer.status == 200 and answer.length is not None:
                size = answer.length
            else:
                size = 0 if answer.status == 416 else UNKNOWN_SIZE
            return Stat(size, version_of(answer))

    def _follow(
        self,
        answer: Answer,
        method: str,
        address: str,
        public: dict[str, str],
        private: dict[str, str],
        watch: Watch,
        body: Buffer | None = None,
    ) -> Answer:
        """Follow redirects. The `private` headers go only to the origin that was first asked."""
        home, first = parse(address)[0], address
        for _ in range(_MAX_REDIRECTS):
            if answer.status not in REDIRECTS or "location" not in answer.headers:
                return answer
            answer.read(ERROR_BODY_LIMIT)
            address = urljoin(address, answer.headers["location"])
            origin = parse(address)[0]
            upgraded = origin == ("https", home.host, 443) and home.port == 80
            headers = private | public if origin == home or upgraded else public
            answer = self._connections.request(method, address, headers, body, watch)
        answer.close()
        raise StorageError(f"{redact(first)} redirects in a loop. Check the URL.")


class WebFiles(RangedFiles):
    """Read-only HTTP. The user's headers and password go only to the origin that a URL names."""

    def __init__(self, policy: Policy, options: dict[str, Any]) -> None:
        options = options.get("client_kwargs", {}) | options
        verify = options.get("verify", options.get("ssl", True))
        verify, certificate = True if verify is None else verify, options.get("client_cert")
        super().__init__(policy, Connections(policy, verify, client_cert=certificate))
        headers = options.get("headers") or {}
        self._headers = {str(name).title(): str(value) for name, value in headers.items()}

    def stat(self, url: str) -> Stat:
        found = super().stat(url)
        if found.size == UNKNOWN_SIZE:
            with self.open_stream(url, None) as stream:
                return found._replace(size=sum(map(len, iter(lambda: stream.read(1 << 20), b""))))
        return found

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        raise StorageError(
            f"{redact(folder)}: HTTP cannot list a folder. Name a packed folder, "
            "or the shards with braces, as in train-{000000..000099}.tar."
        )

    def create(self, url: str) -> AbstractContextManager[Writer]:
        raise _read_only(url)

    def remove(self, url: str) -> None:
        raise _read_only(url)

    def _send(self, method: str, url: str, headers: dict[str, str], watch: Watch) -> Answer:
        address, private = self._location(url, watch), self._private_headers(url)
        answer = self._connections.request(method, address, private | headers, None, watch)
        self._note(url, answer)
        answer = self._follow(answer, method, address, headers, private, watch)
        if answer.status not in SUCCESSES:
            raise self._refusal(url, answer)
        return answer

    def _location(self, url: str, watch: Watch) -> str:
        """The address to ask for `url`."""
        return url

    def _note(self, url: str, answer: Answer) -> None:
        """Is shown each first answer, before any redirect is followed."""

    def _private_headers(self, url: str) -> dict[str, str]:
        parts = parse(url)[1]
        return self._headers | ({"Authorization": basic_auth(parts)} if parts.username else {})

    def _refusal(self, url: str, answer: Answer) -> Exception:
        """Close an answer that is no success, and say what it means."""
        answer.read(ERROR_BODY_LIMIT)
        status = f"HTTP {answer.status}"
        if fault := passing_fault(answer.status, answer.headers, status):
            return fault
        if answer.status in (404, 410):
            return NotFoundError(f"{redact(url)} does not exist ({status}). Check the URL.")
        if answer.status in (401, 403):
            return StorageError(
                f"{redact(url)}: access is denied ({status}). Renew a signed URL, or send "
                'credentials with storage_options={"headers": {"Authorization": ...}}.'
            )
        return StorageError(f"{redact(url)}: the server refused the request ({status}).")


def passing_fault(status: int, headers: dict[str, str], cause: str) -> Fault | None:
    spent = re.findall(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})", headers.get("ratelimit", ""))
    if status == 429 and spent:  # the header is on every answer, so only r=0 is a cause
        return QuotaSpent(f"{cause}, the quota of requests is spent", pause=max(map(int, spent)))
    if status in (408, 429) or (status >= 500 and status not in (501, 505)):
        pause = headers.get("retry-after", "")
        return Fault(cause, pause=min(int(pause), 30) if pause.isdecimal() else 0)
    return None


def _read_only(url: str) -> UsageError:
    return UsageError(f"{redact(url)}: HTTP is read-only. Write to a folder or to s3://.")
