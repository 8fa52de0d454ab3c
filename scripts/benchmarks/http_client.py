"""The client's CPU time for ranges over TLS: a `Store` beside urllib3, in turns, in one run.

Run `python scripts/benchmarks/http_client.py`. The server is another process on loopback.
"""

import multiprocessing
import re
import socketserver
import ssl
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import urllib3

from wdsload.storage import Store

THREADS, ROUNDS = 8, 15
REQUESTS = {4 << 10: 800, 128 << 10: 400, 4 << 20: 32}  # by the size of a range
HEADERS = (  # as many as S3 sends
    "HTTP/1.1 206 Partial Content\r\nx-amz-id-2: {id}\r\nx-amz-request-id: {id}\r\n"
    'Date: {date}\r\nLast-Modified: {date}\r\nETag: "{id}"\r\nAccept-Ranges: bytes\r\n'
    "x-amz-server-side-encryption: AES256\r\nContent-Type: application/x-tar\r\n"
    "Content-Range: bytes 0-{last}/1000000000\r\nContent-Length: {size}\r\nServer: S3\r\n\r\n"
)


def serve_tls(certificate: str, key: str) -> tuple[multiprocessing.process.BaseProcess, str]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    fixed = {"id": "0123456789abcdef" * 2, "date": "Thu, 01 Jan 2026 00:00:00 GMT"}
    answers = {
        size: HEADERS.format(size=size, last=size - 1, **fixed).encode() + bytes(size)
        for size in REQUESTS
    }

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with context.wrap_socket(self.request, server_side=True) as client:
                request = b""
                while more := client.recv(4096):
                    request += more
                    if match := re.search(rb"(?s)bytes=0-(\d+).*\r\n\r\n", request):
                        client.sendall(answers[int(match[1]) + 1])
                        request = b""

    socketserver.ThreadingTCPServer.request_queue_size = 64
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        return process, f"https://127.0.0.1:{server.server_address[1]}/shard.tar"


def cpu_seconds(fetch: Callable[[memoryview], object], size: int) -> float:
    """For one request. Each thread fetches into memory that it has touched before."""

    def work(room: memoryview) -> None:
        for _ in range(REQUESTS[size] // THREADS):
            fetch(room)

    rooms = [memoryview(bytearray(b"x" * size)) for _ in range(THREADS)]
    began = time.process_time()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, rooms))
    return (time.process_time() - began) / REQUESTS[size]


def compare(url: str, certificate: str) -> None:
    store = Store({"verify": certificate})
    pool = urllib3.PoolManager(maxsize=THREADS, ca_certs=certificate, retries=False, timeout=5)

    def ours(room: memoryview) -> None:
        assert len(store.read_range(url, 0, len(room), into=room).data) == len(room)

    def theirs(room: memoryview) -> None:  # its cheapest way: no checks, and no copy into `room`
        answer = pool.request("GET", url, headers={"Range": f"bytes=0-{len(room) - 1}"})
        assert len(answer.data) == len(room)

    for size in REQUESTS:
        rounds = [[cpu_seconds(each, size) for each in (ours, theirs)] for _ in range(ROUNDS + 1)]
        own, other = map(statistics.median, zip(*rounds[1:], strict=True))
        print(
            f"{size >> 10:5} KiB: wdsload {own * 1e6:5.0f} µs ({own / size * 1e9:.2f} s/GB), "
            f"urllib3 {other * 1e6:5.0f} µs ({other / size * 1e9:.2f} s/GB), {other / own:.2f}x"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = f"{folder}/certificate", f"{folder}/key"
        command = "openssl req -x509 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        files = ["-newkey", "rsa:2048", "-keyout", key, "-out", certificate]
        subprocess.run([*command.split(), *files], check=True, capture_output=True)
        server, url = serve_tls(certificate, key)
        try:
            compare(url, certificate)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
