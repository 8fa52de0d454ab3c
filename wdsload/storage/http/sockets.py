"""A socket for `http.client` whose every wait can be cancelled and is checked for progress."""

import contextlib
import errno
import io
import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable
from typing import Any

from wdsload.storage.backend import Buffer
from wdsload.storage.retry import POLL, Unreachable, Watch

_BUFFER = 8192


class WatchedSocket:
    """Set `watch` before each request, and `is_sized` while a body of known length is read."""

    def __init__(self, host: str, port: int, watch: Watch) -> None:
        self.watch = watch
        self.is_sized = False
        self._socket = _connect(host, port, watch)

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._socket.settimeout(POLL)
        self._socket = secure = context.wrap_socket(
            self._socket, server_hostname=host, do_handshake_on_connect=False
        )
        while True:
            try:
                return secure.do_handshake()
            except TimeoutError:
                self.watch.check()

    def sendall(self, data: Buffer) -> None:
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.send(rest[: 1 << 18])
            except (TimeoutError, BlockingIOError):
                self.watch.check()
            else:
                self.watch.advance(count)
                rest = rest[count:]

    def receive(self, buffer: memoryview) -> int:
        # A read larger than the reader's own buffer asks for exactly what is still to come. Waiting
        # for all of it here spares a trip through every layer for each packet or TLS record.
        is_exact = self.is_sized and len(buffer) > _BUFFER
        while True:
            try:
                if is_exact and isinstance(self._socket, ssl.SSLSocket):
                    count = _read_records(self._socket, buffer)
                else:
                    count = self._socket.recv_into(buffer, 0, socket.MSG_WAITALL * is_exact)
            except (TimeoutError, BlockingIOError):
                self.watch.check()
            else:
                self.watch.advance(count)
                if count:
                    self.watch.check()
                return count

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Incoming(self), _BUFFER)

    def is_quiet(self) -> bool:
        """Between requests, anything to read means that the server has hung up."""
        return not wait_for(self._socket.fileno(), select.POLLIN, 0)

    def close(self) -> None:
        """Does nothing: `http.client` calls it while a last body is still to be read."""

    def disconnect(self) -> None:
        self._socket.close()


class _Incoming(io.RawIOBase):
    def __init__(self, watched: WatchedSocket) -> None:
        self._watched = watched

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._watched.receive(buffer)


def _read_records(secure: ssl.SSLSocket, buffer: memoryview) -> int:
    """Fill `buffer` as MSG_WAITALL would: for up to `POLL` seconds, and until the first error."""
    due, size = time.monotonic() + POLL, len(buffer)
    read: Callable[..., int] = secure.read  # type: ignore[assignment]  # a count, given a buffer
    count = more = read(size, buffer)
    with contextlib.suppress(OSError):  # the next read meets it again
        while more and count < size and time.monotonic() < due:
            count += (more := read(size - count, buffer[count:]))
    return count


def wait_for(descriptor: int, event: int, seconds: float) -> bool:
    poller = select.poll()  # select() fails on descriptors above 1023
    poller.register(descriptor, event)
    return bool(poller.poll(seconds * 1000))


def _connect(host: str, port: int, watch: Watch) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise Unreachable(f"the name {host} does not resolve") from None
    watch.restart()
    cause = None
    for position, (family, kind, protocol, _, address) in enumerate(addresses, 1):
        try:
            connection = socket.socket(family, kind, protocol)
            _await_connection(connection, address, watch, last=position == len(addresses))
        except OSError as error:
            if error.errno in (None, errno.EMFILE):  # cancelled, or no fault of the address
                raise
            cause = error.strerror
        else:
            return connection
    raise Unreachable(f"connecting to {host}:{port} failed: {cause}")


def _await_connection(connection: socket.socket, address: Any, watch: Watch, *, last: bool) -> None:
    try:
        connection.setblocking(False)
        code = connection.connect_ex(address)
        polls = 0
        while code == errno.EINPROGRESS:
            if wait_for(connection.fileno(), select.POLLOUT, POLL):
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            elif not last and (polls := polls + 1) * POLL > 2:  # as when IPv6 is not routed
                code = errno.ETIMEDOUT
            else:
                watch.check()
        if code:
            raise OSError(code, os.strerror(code))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(True)  # with the kernel's timeouts: Python's defeat MSG_WAITALL
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(POLL * 1e6)))
    except BaseException:
        connection.close()
        raise
