"""HTTP, TLS and proxies."""

import select
import socket
import ssl
import subprocess
import threading

import pytest

from tests.support.proxy import FaultProxy
from tests.support.scripted import scripted_server
from wdsload.errors import NotFoundError, StorageError, UsageError
from wdsload.storage import Store


@pytest.fixture
def secure(s3, tmp_path):
    """The S3 server behind TLS, with a certificate that signs itself."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), *names.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with FaultProxy(s3.endpoint, tls=context) as proxy:
        proxy.certificate = str(certificate)
        proxy.options = s3.options | {"endpoint_url": proxy.endpoint}
        yield proxy


def test_reads_over_plain_http(s3, url, data):
    store, address = Store(), s3.http_url(url)
    assert store.stat(address).size == len(data)
    assert store.read_range(address, 5, 2**40) == (data[5:], len(data))
    assert store.read_range(address, len(data), 2**40) == (b"", len(data))
    with pytest.raises(NotFoundError):
        store.stat(address + "x")
    with pytest.raises(StorageError, match="cannot list"):
        store.glob(address + "*")
    with pytest.raises(UsageError, match="read-only"):
        store.write(address, b"")


def test_reads_a_signed_url_and_caches_it_under_one_name(s3, url, data):
    store, client = Store(), s3.client()
    where = {"Bucket": "my-bucket", "Key": url.removeprefix("s3://my-bucket/")}
    first, second = (client.generate_presigned_url("get_object", where, age) for age in (60, 900))
    assert store.stat(first).size == len(data)
    assert store.read_range(first, 5, 50).data == data[5:50]
    assert store.cache_key(first) == store.cache_key(second) != store.cache_key(first + "&id=2")


def test_credentials_follow_a_redirect_only_on_the_same_origin():
    with scripted_server(lambda request: (200, {}, b"hello")) as other:
        moves = {"/a": "/b", "/b": f"{other.endpoint}/c", "/loop": "/loop"}
        with scripted_server(lambda request: (302, {"Location": moves[request.path]}, b"")) as home:
            store = Store({"headers": {"X-Key": "secret"}})
            assert store.read(home.endpoint.replace("//", "//me:pw@") + "/a") == b"hello"
            sent = [(seen["X-Key"], seen["Authorization"]) for seen in home.seen + other.seen]
            assert sent == [("secret", "Basic bWU6cHc=")] * 2 + [(None, None)]
            with pytest.raises(StorageError, match="loop"):
                store.read(f"{home.endpoint}/loop")


@pytest.mark.parametrize(
    "answer",
    [
        (200, {"Content-Range": "bytes 2-4/10"}, b"234"),
        (206, {"Content-Range": "bytes 2-9/10"}, b"23456789"),
        (200, {"Content-Length": None}, b"0123456789"),
        (
            200,
            {"Content-Length": None, "Transfer-Encoding": "chunked"},
            b"3\r\n012\r\n7\r\n3456789\r\n0\r\n\r\n",
        ),
    ],
)
def test_understands_odd_but_honest_answers(answer):
    with scripted_server(lambda request: answer) as server:
        assert Store().read_range(f"{server.endpoint}/a", 2, 5) == (b"234", 10)


@pytest.mark.parametrize(
    "answer",
    [
        (206, {}, b"234"),
        (206, {"Content-Range": "bytes 2-4/10"}, b"23"),
        (206, {"Content-Range": "bytes 2-4/3"}, b"234"),
        (429, {"Retry-After": "900"}, b""),
    ],
)
def test_never_returns_the_bytes_of_a_doubtful_answer(answer):
    with scripted_server(lambda request: answer) as server, pytest.raises(StorageError):
        Store({"deadline": 0.2}).read_range(f"{server.endpoint}/a", 2, 5)


def test_reads_and_writes_over_tls_through_faults(s3, secure, data, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", secure.certificate)
    store = Store(secure.options | {"stall_timeout": 0.5})
    store.write(url := s3.url(), data)
    secure.script("cut", "stall", "reset", "short")
    assert store.read(url) == data
    secure.script("stall", "trickle")
    received = store.counters()["bytes"]
    assert store.read_range(url, 0, 900_000).data == data[:900_000]
    assert store.counters()["bytes"] - received == 900_000


@pytest.mark.parametrize("fault", ["stall", "trickle"])
def test_cancel_ends_a_wait_over_tls(secure, url, fault):
    options = {"verify": secure.certificate, "stall_timeout": 900, "deadline": 900}
    secure.outage(fault=fault)
    threading.Timer(0.3, (cancel := threading.Event()).set).start()
    with pytest.raises(StorageError, match="cancelled"):
        Store(secure.options | options).read_range(url, 0, 500_000, cancel=cancel)


def test_an_untrusted_certificate_is_refused_without_retries(s3, secure, url, data):
    with pytest.raises(StorageError, match=r"certificate.*not trusted"):
        Store(secure.options).read(url)
    assert Store(secure.options | {"client_kwargs": {"verify": False}}).read(url) == data
    with pytest.raises(StorageError, match="does not speak TLS"):
        Store(s3.options | {"endpoint_url": s3.endpoint.replace("http", "https")}).read(url)


def test_http_goes_through_the_environments_proxy(monkeypatch):
    with scripted_server(lambda request: (200, {}, request.path.encode())) as server:
        monkeypatch.setenv("http_proxy", server.endpoint.replace("//", "//me:pw@"))
        assert Store().read(f"{server.endpoint}/a") == f"{server.endpoint}/a".encode()
        assert server.seen[0]["Proxy-Authorization"] == "Basic bWU6cHc="
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert Store().read(f"{server.endpoint}/a") == b"/a"


def test_https_tunnels_through_the_environments_proxy(secure, url, data, monkeypatch):
    def tunnel(request):
        with socket.create_connection(request.path.split(":")) as far:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {far: request.connection, request.connection: far}
            while chunk := (ready := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[ready].sendall(chunk)

    with scripted_server(tunnel) as server:
        monkeypatch.setenv("https_proxy", server.endpoint)
        store = Store(secure.options | {"verify": secure.certificate})
        assert store.read(url) == store.read(url) == data
        store.close()
    assert len(server.seen) == 1  # and so the connection was kept
