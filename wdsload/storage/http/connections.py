"""Kept HTTP connections, with TLS and proxies. One request is one try: nothing here retries.

`http.client` on our own sockets costs less CPU than urllib3 (`scripts/benchmarks/http_client.py`),
and any wait can be cancelled without a thread.
"""

import atexit
import base64
import contextlib
import errno
import functools
import http.client
import os
import ssl
import string
import urllib.request
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit

from wdsload.common.lazy import lazy
from wdsload.errors import Advice, StorageError, UsageError
from wdsload.storage.backend import Buffer
from wdsload.storage.http import tls
from wdsload.storage.http.sockets import WatchedSocket
from wdsload.storage.process_resources import descriptor_share
from wdsload.storage.retry import Fault, Policy, Watch
from wdsload.storage.urls import redact

_PORTS = {"http": 80, "https": 443}
_MOST_IDLE = 128


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


class _Route(NamedTuple):
    origin: Origin
    proxy: str | None
    context: ssl.SSLContext | None
    process: int


_idle: dict[WatchedSocket, _Route] = {}  # oldest first; whoever pops one owns it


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
        route: _Route,
    ) -> None:
        self.status = response.status
        # By names in lower case, as looking one up in the response's own list is slow.
        self.headers = {name.lower(): value for name, value in response.headers.raw_items()}
        self.length = response.length  # None: until the last chunk, or until the server hangs up
        self.ends_by_hanging_up = response.length is None and not response.chunked
        self._response = response
        self._socket = socket
        self._route: _Route | None = route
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
        response, route, self._route = self._response, self._route, None
        if route is None:
            return
        finished = response.length == 0 or response.isclosed()
        response.close()
        if finished and self._intact and not response.will_close:
            _keep_idle(self._socket, route)
        else:
            self._socket.disconnect()


class Connections:
    """Sends requests over the connections that the process keeps for all stores.

    A connection is kept only if its last answer was read whole, and used again only on its route.
    """

    def __init__(
        self,
        policy: Policy,
        verify: tls.Verify = True,
        proxies: dict[str, str] | None = None,
        client_cert: tls.ClientCert = None,
    ) -> None:
        self._policy = policy
        self._verify, self._proxies, self._client_cert = verify, proxies, client_cert
        self._routes: dict[Origin, _Route] = {}

    def request(
        self, method: str, url: str, headers: dict[str, str], body: Buffer | None, watch: Watch
    ) -> Answer:
        origin, parts = parse(url)
        host = parts.netloc.rpartition("@")[2]
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        target = quote(target, safe=string.punctuation, errors="surrogateescape")
        headers = {"Host": host, "User-Agent": "wdsload"} | headers
        route = self._route_to(origin)
        if route.proxy and origin.scheme == "http":
            target = f"http://{host}{target}"
            headers |= _proxy_headers(route.proxy)
        try:
            socket = _take_idle(route) or _open_route(route, watch)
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
        return Answer(response, socket, route)

    def close(self) -> None:
        routes = list(self._routes.values())
        _disconnect([socket for socket, route in _idle.copy().items() if route in routes])

    def _route_to(self, origin: Origin) -> _Route:
        if origin not in self._routes:
            proxies = self._proxies
            if proxies is None:
                bypass = urllib.request.proxy_bypass(f"{origin.host}:{origin.port}")
                proxies = {} if bypass else urllib.request.getproxies()
            proxy = proxies.get(origin.scheme)
            proxy = proxy if not proxy or "://" in proxy else f"http://{proxy}"
            context = self._tls if origin.scheme == "https" else None
            self._routes[origin] = _Route(origin, proxy, context, os.getpid())
        return self._routes[origin]

    @lazy
    def _tls(self) -> ssl.SSLContext:
        return tls.context_for(self._verify, self._client_cert)


def _open_route(route: _Route, watch: Watch) -> WatchedSocket:
    origin, proxy, context, _ = route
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


def _take_idle(route: _Route) -> WatchedSocket | None:
    for socket, own in reversed(_idle.copy().items()):
        if own == route and _idle.pop(socket, None) is not None:
            if socket.is_quiet():
                return socket
            socket.disconnect()
    return None


def _keep_idle(socket: WatchedSocket, route: _Route) -> None:
    _idle[socket] = route
    if (surplus := len(_idle) - min(descriptor_share() // 2, _MOST_IDLE)) > 0:
        _disconnect(list(_idle.copy())[:surplus])


def _disconnect(sockets: Iterable[WatchedSocket] | None = None) -> None:
    for socket in _idle.copy() if sockets is None else sockets:
        if _idle.pop(socket, None) is not None:
            socket.disconnect()


atexit.register(_disconnect)
os.register_at_fork(after_in_child=_disconnect)


def _as_fault(error: OSError | http.client.HTTPException) -> Exception:
    """Name a network error without its text, which may quote the request."""
    if isinstance(error, StorageError):
        return error
    if isinstance(error, http.client.RemoteDisconnected):
        return Fault("the server hung up")
    if getattr(error, "errno", None) == errno.EMFILE:
        return StorageError("This process has too many open files to connect. Raise `ulimit -n`.")
    if getattr(error, "reason", None) == "TLSV13_ALERT_CERTIFICATE_REQUIRED":
        return StorageError(
            "The server asks for a client certificate.",
            Advice("Give its path as client_cert in {}.", "storage_options"),
        )
    return Fault(getattr(error, "strerror", None) or type(error).__name__)
