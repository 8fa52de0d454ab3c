"""A seeded fault proxy to put in front of a real S3 or HTTP server.

In a test: `with FaultProxy(s3.endpoint, rate=0.1) as proxy`, then use `proxy.endpoint`.
In a benchmark, `ProxyProcess` keeps the proxy's CPU time out of the measured process.
By hand: `python -m tests.support.proxy http://127.0.0.1:8333 --latency 0.05`.
"""

import argparse
import collections
import contextlib
import dataclasses
import http.client
import http.server
import json
import random
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

FAULTS = (
    "500",
    "503",  # SlowDown
    "reset",  # before any answer
    "cut",  # a reset halfway through the body
    "short",  # half the body, no Content-Length, and a clean close
    "narrow",  # half the range, honestly labelled
    "shifted",  # another offset, honestly labelled
    "silent",  # no answer
    "stall",  # half the body, then silence
    "trickle",
    "whole",  # Range ignored
)
# Only a checksum reveals "garbled": bytes from another offset under the right headers.
# "lost" carries the request out and drops the answer.
EXTRA_FAULTS = ("garbled", "lost")

_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "content-length", "expect"}


@dataclasses.dataclass
class Request:
    method: str
    path: str
    range: tuple[int, int | None] | None  # start and stop, as asked
    fault: str | None
    status: int = 0
    bytes: int = 0  # of the body, sent to the client
    query: str = ""


class FaultProxy:
    """Every argument but `upstream` and `seed` is an attribute that may be changed at any time.

    rate: the share of requests that get one of `faults`. only: a regular expression that limits
    faults to some paths. latency: seconds added to each request. bandwidth: bytes a second,
    shared by all connections. tls: a server-side `ssl.SSLContext`.
    """

    def __init__(
        self,
        upstream,
        *,
        seed=0,
        rate=0.0,
        faults=FAULTS,
        only="",
        latency=0.0,
        bandwidth=None,
        ignore_range=False,
        tls=None,
    ):
        self.upstream = urlsplit(upstream).netloc
        self.rate, self.faults, self.only = rate, faults, only
        self.latency, self.bandwidth, self.ignore_range = latency, bandwidth, ignore_range
        self.tls = tls
        self.log = []
        self.stopping = threading.Event()
        self._seed = seed
        self._lock = threading.Lock()
        self._script = collections.deque()
        self._tries = collections.Counter()
        self._outage = (0.0, None)
        self._link_free_at = 0.0

    def __enter__(self):
        self._server = _Server(self)
        scheme = "https" if self.tls else "http"
        self.endpoint = f"{scheme}://127.0.0.1:{self._server.server_address[1]}"
        self._thread = threading.Thread(
            target=self._server.serve_forever, args=(0.02,), name="proxy", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()
        for client in list(self._server.clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    def script(self, *faults):
        """Give the next requests these faults, in order. None lets one pass."""
        self._script.extend(faults)

    def outage(self, seconds=float("inf"), fault="reset"):
        """Fail every request from now on. `outage(0)` ends it."""
        self._outage = (time.monotonic() + seconds, fault)

    def reads(self, suffix=".tar"):
        return [r for r in self.log if r.method == "GET" and r.path.endswith(suffix)]

    def totals(self):
        return {
            "requests": len(self.log),
            "bytes": sum(request.bytes for request in self.log),
            "faults": sum(request.fault is not None for request in self.log),
        }

    def admit(self, method, path, span):
        with self._lock:
            request = Request(method, path, span, self._choose_fault(method, path, span))
            self.log.append(request)
        return request

    def pace(self, size):
        with self._lock:
            now = time.monotonic()
            self._link_free_at = max(self._link_free_at, now) + size / self.bandwidth
            delay = self._link_free_at - now
        self.stopping.wait(delay)

    def _choose_fault(self, method, path, span):
        if not re.search(self.only, path):
            return None
        if time.monotonic() < self._outage[0]:
            return self._outage[1]
        if self._script:
            return self._script.popleft()
        if not self.rate:
            return None
        # Drawn from the request itself, so that the order of threads does not matter.
        name = (method, path.rpartition("/")[2], span)
        self._tries[name] += 1
        draw = random.Random(f"{self._seed} {name} {self._tries[name]}")
        return draw.choice(self.faults) if draw.random() < self.rate else None


class _Server(socketserver.TCPServer):
    request_queue_size = 256

    def __init__(self, proxy):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proxy = proxy
        self.clients = set()

    def process_request(self, client, address):
        threading.Thread(
            target=self._serve, args=(client, address), name="proxy", daemon=True
        ).start()

    def _serve(self, client, address):
        with contextlib.suppress(OSError, http.client.HTTPException):
            if self.proxy.tls:
                client = self.proxy.tls.wrap_socket(client, server_side=True)
            self.clients.add(client)
            self.finish_request(client, address)
        self.clients.discard(client)
        client.close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.proxy = self.server.proxy
        self.buffer = memoryview(bytearray(1 << 20))
        self.upstream = http.client.HTTPConnection(self.proxy.upstream, timeout=60)
        with contextlib.closing(self.upstream):
            super().handle()

    def log_message(self, *arguments):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        span = None
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            span = (int(match[1]), int(match[2]) + 1 if match[2] else None)
        request = self.proxy.admit(self.command, urlsplit(self.path).path, span)
        request.query = urlsplit(self.path).query
        if self.proxy.latency:
            time.sleep(self.proxy.latency)
        if request.fault in ("500", "503"):
            self._refuse(request)
        elif request.fault == "reset":
            self._reset()
        elif request.fault == "silent":
            self._hang()
        else:
            self._answer(request, self._forward(request, body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _forward(self, request, body):
        # Host stays as it is, because the signature covers it.
        headers = {k.title(): v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS}
        if request.range:
            start, stop = request.range
            if self.proxy.ignore_range or request.fault == "whole":
                del headers["Range"]
            elif request.fault == "shifted":
                shift = -1 if start else 1
                headers["Range"] = (
                    f"bytes={start + shift}-{max(1, stop - 1 + shift) if stop else ''}"
                )
            elif request.fault == "narrow":
                headers["Range"] = f"bytes={start}-{(start + (stop or start + 200) - 1) // 2}"
        try:
            self.upstream.request(self.command, self.path, body or None, headers)
            return self.upstream.getresponse()
        except ConnectionError:  # the server dropped an idle connection
            self.upstream.close()
            self.upstream.request(self.command, self.path, body or None, headers)
            return self.upstream.getresponse()

    def _answer(self, request, answer):
        fault, request.status = request.fault, answer.status
        if fault == "lost":
            answer.read()
            return self._reset()
        body = answer.read() if fault or answer.length is None else None
        length = answer.length if body is None else len(body)
        if self.command == "HEAD":
            length = answer.getheader("Content-Length", 0)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        if fault == "short":
            self.send_header("Connection", "close")
        else:
            self.send_header("Content-Length", length)
        self.end_headers()
        if body is None:
            while count := answer.readinto(self.buffer):
                self._send(request, self.buffer[:count])
            answer.close()
        elif fault == "trickle":
            for position in range(len(body)):
                self._send(request, body[position : position + 1])
                if self.proxy.stopping.wait(0.05):
                    return self._reset()
        elif fault in ("cut", "short", "stall"):
            self._send(request, body[: len(body) // 2])
            if fault != "short":
                self._reset() if fault == "cut" else self._hang()
        else:
            self._send(request, body[1:] + body[:1] if fault == "garbled" else body)

    def _send(self, request, data):
        step = 2048 if self.proxy.bandwidth else 1 << 18
        for position in range(0, len(data), step):
            piece = data[position : position + step]
            if self.proxy.bandwidth:
                self.proxy.pace(len(piece))
            request.bytes += len(piece)
            self.wfile.write(piece)

    def _refuse(self, request):
        request.status = int(request.fault)
        code = "SlowDown" if request.status == 503 else "InternalError"
        body = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>".encode()
        self.send_response_only(request.status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def _hang(self):
        self.connection.recv(1)  # returns when the client gives up
        self.close_connection = True


class ProxyProcess:
    """A `FaultProxy` in a process of its own, with `endpoint` and `totals()`."""

    def __init__(self, upstream, *, seed=0, rate=0.0, latency=0.0):
        self._arguments = [upstream, f"--seed={seed}", f"--rate={rate}", f"--latency={latency}"]

    def __enter__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__, *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.endpoint = self.process.stdout.readline().strip()
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate()

    def totals(self):
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(
        description="Prints its endpoint, then its totals for each line of input, until input ends."
    )
    parser.add_argument("upstream")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rate", type=float, default=0.0, help="share of requests that fail")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds added to a request")
    parser.add_argument("--ignore-range", action="store_true")
    with FaultProxy(**vars(parser.parse_args())) as proxy:
        print(proxy.endpoint, flush=True)
        for _ in sys.stdin:
            print(json.dumps(proxy.totals()), flush=True)


if __name__ == "__main__":
    main()
