"""Kept HTTP connections, with TLS and proxies. One request is one try: nothing here retries.

`http.client` on our own sockets costs less CPU than urllib3 (`scripts/benchmarks/http_client.py`),
and any wait can be cancelled without a thread.
"""

import base64
import collections
import contextlib
import functools
import http.client
import os
import ssl
import string
import urllib.request
import weakref
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

from wdsload.errors import Advice, StorageError, UsageError
from wdsload.storage.backend import Buffer
from wdsload.storage.retry import Fault, Policy, Watch
from wdsload.storage.sockets import WatchedSocket
from wdsload.storage.urls import redact

_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


@functools.lru_cache(maxsize=1024)
def parse(url: str) -> tuple[Origin, SplitResult]:
    with contextlib.suppress(ValueError, KeyError):
        parts = urlsplit(url)
        default_port = _PORTS[parts.scheme]
        if parts.hostname:
            return Origin(parts.scheme, parts.hostname, parts.port or default_port), parts
    raise UsageError(f"{redact(url)} is not a valid address. Write http(s)://host[:port]/path.")


def basic_auth(parts: SplitResult) -> str:
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return "Basic " + base64.b64encode(pair.encode()).decode()


class Answer:
    """A response whose body is still to be read. Closing it frees its connection."""

    def __init__(
        self,
        response: http.client.HTTPResponse,
        socket: WatchedSocket,
        idle: collections.deque[WatchedSocket],
    ) -> None:
        self.status = response.status
        # By names in lower case, as looking one up in the response's own list is slow.
        self.headers = {name.lower(): value for name, value in response.headers.raw_items()}
        self.length = response.length  # None: until the last chunk, or until the server hangs up
        self.ends_by_hanging_up = response.length is None and not response.chunked
        self._response = response
        self._socket = socket
        self._idle: collections.deque[WatchedSocket] | None = idle
        self._intact = True
        socket.is_sized = response.length is not None

    def set_watch(self, watch: Watch) -> None:
        self._socket.watch = watch

    def readinto(self, buffer: memoryview) -> int:
        """Read what has arrived, so that no byte is lost to a later fault. 0 is the end."""
        response = self._response
        self._intact = False
        try:
            if response.chunked:
                data = response.read1(min(len(buffer), 1 << 20))
                buffer[: (count := len(data))] = data
            elif response.length == 0:
                count = 0
            else:
                # HTTPResponse has no readinto1, and its read1 would cost a copy.
                count = response.fp.readinto1(buffer[: response.length])
                if response.length is not None:
                    if not count:
                        raise Fault("the body was cut short")
                    response.length -= count
        except (OSError, http.client.HTTPException) as error:
            raise _as_fault(error) from None
        self._intact = True
        return count

    def read(self, limit: int) -> bytes:
        """Read a small body and close."""
        data, buffer = bytearray(), memoryview(bytearray(1 << 16))
        with contextlib.closing(self):
            while len(data) < limit and (count := self.readinto(buffer)):
                data += buffer[:count]
        return bytes(data)

    def close(self) -> None:
        response, idle, self._idle = self._response, self._idle, None
        if idle is None:
            return
        finished = response.length == 0 or response.isclosed()
        response.close()
        if finished and self._intact and not response.will_close:
            idle.append(self._socket)
        else:
            self._socket.disconnect()


class Connections:
    """Sends requests over kept connections. One is kept only if its last answer was read whole.

    `verify` is a CA bundle's path, an SSL context, or whether to check certificates.
    """

    def __init__(
        self,
        policy: Policy,
        verify: bool | str | ssl.SSLContext = True,
        proxies: dict[str, str] | None = None,
    ) -> None:
        self._policy = policy
        self._verify = verify
        self._chosen_proxies = proxies
        self._proxies: dict[Origin, str | None] = {}
        self._idle: dict[Origin, collections.deque[WatchedSocket]] = {}
        weakref.finalize(self, _disconnect_all, self._idle)

    def request(
        self, method: str, url: str, headers: dict[str, str], body: Buffer | None, watch: Watch
    ) -> Answer:
        origin, parts = parse(url)
        host = parts.netloc.rpartition("@")[2]
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        target = quote(target, safe=string.punctuation, errors="surrogateescape")
        headers = {"Host": host, "User-Agent": "wdsload"} | headers
        proxy = self._proxy_for(origin)
        if proxy and origin.scheme == "http":
            target = f"http://{host}{target}"
            headers |= _proxy_headers(proxy)
        idle = self._idle.setdefault(origin, collections.deque())
        try:
            socket = _take_idle(idle) or self._connect(origin, proxy, watch)
            socket.watch, socket.is_sized = watch, False
            self._policy.count("requests")
            try:
                response = _exchange(socket, method, target, headers, body)
            except BaseException:
                socket.disconnect()
                raise
        except (OSError, http.client.HTTPException) as error:
            raise _as_fault(error) from None
        self._policy.has_answered = True
        return Answer(response, socket, idle)

    def close(self) -> None:
        _disconnect_all(self._idle)

    def _proxy_for(self, origin: Origin) -> str | None:
        if origin not in self._proxies:
            proxies = self._chosen_proxies
            if proxies is None:
                bypass = urllib.request.proxy_bypass(f"{origin.host}:{origin.port}")
                proxies = {} if bypass else urllib.request.getproxies()
            proxy = proxies.get(origin.scheme)
            self._proxies[origin] = proxy if not proxy or "://" in proxy else f"http://{proxy}"
        return self._proxies[origin]

    def _connect(self, origin: Origin, proxy: str | None, watch: Watch) -> WatchedSocket:
        context = self._tls if origin.scheme == "https" else None
        peer = parse(proxy)[0] if proxy else origin
        if proxy and peer.scheme != "http":
            raise UsageError(f"The proxy {redact(proxy)} is not supported. Use an http:// proxy.")
        socket = WatchedSocket(peer.host, peer.port, watch)
        try:
            if context is not None:
                if proxy:
                    _open_tunnel(socket, origin, proxy)
                _start_tls(socket, context, origin)
        except BaseException:
            socket.disconnect()
            raise
        return socket

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        if isinstance(self._verify, ssl.SSLContext):
            return self._verify
        if not isinstance(self._verify, bool):
            path = os.fspath(self._verify)
            try:
                if os.path.isdir(path):
                    return ssl.create_default_context(capath=path)
                return ssl.create_default_context(cafile=path)
            except OSError as error:
                raise UsageError(f"Cannot load the CA bundle {path}: {error.strerror}.") from None
        context = ssl.create_default_context()
        if not self._verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif not context.get_ca_certs():  # as in slim containers and python.org's macOS builds
            with contextlib.suppress(ImportError):
                import certifi

                context.load_verify_locations(certifi.where())
        return context


def _exchange(
    socket: WatchedSocket, method: str, target: str, headers: dict[str, str], body: Buffer | None
) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("")
    connection.sock = socket
    try:
        connection.request(method, target, body, headers)
    except ValueError:  # its text would show the header's value
        raise UsageError(
            "A header or credential holds a line break or a character that HTTP cannot carry.",
            Advice("Check {} and the AWS variables.", "storage_options"),
        ) from None
    except (BrokenPipeError, ConnectionResetError):
        if not body:  # a server may refuse an upload, say why, and hang up before it ends
            raise
    response = http.client.HTTPResponse(socket, method=method)  # type: ignore[arg-type]
    response.begin()
    return response


def _open_tunnel(socket: WatchedSocket, origin: Origin, proxy: str) -> None:
    host = f"[{origin.host}]" if ":" in origin.host else origin.host
    target = f"{host}:{origin.port}"
    response = _exchange(socket, "CONNECT", target, {"Host": target} | _proxy_headers(proxy), None)
    response.close()
    if response.status != 200:
        cause = f"the proxy {redact(proxy)} answered HTTP {response.status} for {target}"
        if response.status >= 500:
            raise Fault(cause)
        raise StorageError(f"Cannot connect: {cause}. Check https_proxy and no_proxy.")


def _start_tls(socket: WatchedSocket, context: ssl.SSLContext, origin: Origin) -> None:
    place = f"{origin.host}:{origin.port}"
    try:
        socket.start_tls(context, origin.host)
    except ssl.SSLCertVerificationError as error:
        raise StorageError(
            f"The certificate of {place} is not trusted: {error.verify_message}. For a private "
            'authority, pass storage_options={"verify": "its-bundle.pem"}.'
        ) from None
    except ssl.SSLError as error:
        if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise StorageError(f"{place} does not speak TLS. Try http:// for it.") from None
        raise


def _proxy_headers(proxy: str) -> dict[str, str]:
    parts = parse(proxy)[1]
    return {"Proxy-Authorization": basic_auth(parts)} if parts.username else {}


def _take_idle(idle: collections.deque[WatchedSocket]) -> WatchedSocket | None:
    with contextlib.suppress(IndexError):
        while not (socket := idle.pop()).is_quiet():
            socket.disconnect()
        return socket
    return None


def _disconnect_all(idle: dict[Origin, collections.deque[WatchedSocket]]) -> None:
    for sockets in list(idle.values()):
        with contextlib.suppress(IndexError):
            while True:
                sockets.pop().disconnect()


def _as_fault(error: OSError | http.client.HTTPException) -> Exception:
    """Name a network error without its text, which may quote the request."""
    if isinstance(error, StorageError):
        return error
    if isinstance(error, http.client.RemoteDisconnected):
        return Fault("the server hung up")
    return Fault(getattr(error, "strerror", None) or type(error).__name__)
