"""Parts of S3 that SeaweedFS lacks, on mocks that follow Amazon's documentation."""

import base64
import hashlib
import socket
import ssl
import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest

import wdsload
from tests.support.scripted import ranged, scripted_server
from tests.support.shards import members_of, numbered, tar_bytes
from wdsload.errors import StorageError, UsageError
from wdsload.storage import Store
from wdsload.storage import s3 as s3_module

HELLO = 200, {}, b"hello"


def refusal(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code></Error>".encode()


def store_at(server, **options):
    return Store({"endpoint_url": server.endpoint, "key": "a", "secret": "b"} | options)


@pytest.mark.parametrize("size", [0, 5, 25])
def test_writes_to_a_bucket_with_object_lock(size, monkeypatch):
    def answer(request):
        if request.command == "POST":
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        if (
            request.headers["Content-MD5"]
            != base64.b64encode(hashlib.md5(request.body).digest()).decode()
        ):
            return refusal(400, "InvalidRequest")
        stored.append(request.body)
        return 200, {"ETag": '"e"'}, b""

    monkeypatch.setattr(s3_module, "PART_SIZE", 10)
    stored = []
    with scripted_server(answer) as server:
        store_at(server).write("s3://bucket/a", bytes(range(size)))
    assert stored and b"".join(stored) == bytes(range(size))


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (307, "TemporaryRedirect")]
)
def test_a_redirect_without_a_region_is_settled_by_asking_the_bucket(status, code):
    def answer(request):
        if "/eu-west-3/" in request.headers["Authorization"]:
            return HELLO
        region = {"x-amz-bucket-region": "eu-west-3"} if request.path == "/bucket" else {}
        return refusal(status, code, **region)

    with scripted_server(answer) as server:
        store = store_at(server)
        assert store.read("s3://bucket/a") == store.read("s3://bucket/b") == b"hello"
    assert len(server.seen) == 5  # botocore repeats its question in the right region


@pytest.mark.parametrize(
    ("host", "query", "is_signed"),
    [("127.0.0.1", "", True), ("127.0.0.1", "?X-Amz-Signature=1", False), ("localhost", "", False)],
)
def test_a_temporary_redirect_is_signed_anew_only_for_the_same_service(host, query, is_signed):
    with scripted_server(lambda request: HELLO) as home:
        moved = refusal(
            307, "TemporaryRedirect", Location=f"http://{host}:{home.server_port}/b/a{query}"
        )
        with scripted_server(lambda request: moved) as server:
            assert store_at(server, token="session").read("s3://bucket/a") == b"hello"
    (seen,) = home.seen
    assert ("Authorization" in seen) == ("x-amz-security-token" in seen) == is_signed


@pytest.mark.parametrize("options", [{}, {"version_aware": False}], ids=["own", "s3fs"])
def test_an_archived_object_is_named(options):
    def answer(request):
        return HELLO if request.command == "HEAD" else refusal(403, "InvalidObjectState")

    with scripted_server(answer) as server, pytest.raises(StorageError, match="is archived"):
        store_at(server, **options).read("s3://bucket/a")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """An authority without keyUsage, as most guides make one, and a certificate that it signed."""
    folder = tmp_path_factory.mktemp("keys")
    (folder / "names").write_text("subjectAltName=IP:127.0.0.1\n")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for command in (
        f"req -x509 {new_key} -keyout ca.key -out ca -subj /CN=ca",
        f"req {new_key} -keyout key -out request -subj /CN=server",
        "x509 -req -in request -CA ca -CAkey ca.key -set_serial 1 -extfile names -out certificate",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def tls(keys):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys / "certificate", keys / "key")
    return context


def test_a_private_authority_is_taken_from_the_variable_though_python_is_strict(
    keys, tls, monkeypatch
):
    def as_from_python_3_13(**arguments):
        context = lenient(**arguments)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    lenient = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(keys / "ca"))
    with scripted_server(lambda request: HELLO, tls) as server:
        assert store_at(server).read("s3://bucket/a") == b"hello"


def test_a_client_certificate_is_shown_and_not_lent_to_another_store(keys, tls):
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(keys / "ca")
    pair, trusting = (str(keys / "certificate"), str(keys / "key")), {"verify": str(keys / "ca")}
    with scripted_server(lambda request: HELLO, tls) as server:
        for options in {"config_kwargs": {"client_cert": pair}}, {"client_cert": pair}:
            assert store_at(server, **trusting, **options).read("s3://bucket/a") == b"hello"
        assert Store(trusting | {"client_cert": pair}).read(f"{server.endpoint}/a") == b"hello"
        with pytest.raises(StorageError):
            store_at(server, **trusting, deadline=0.3).read("s3://bucket/a")
        with pytest.raises(UsageError, match="client certificate"):
            store_at(server, **trusting, client_cert=pair[0]).read("s3://bucket/a")


@pytest.mark.parametrize(
    ("bucket", "host", "scope"),
    [
        (
            "arn:aws:s3:eu-west-3:123456789012:accesspoint/point",
            "point-123456789012.",
            "/eu-west-3/s3/",
        ),
        ("fast--use1-az4--x-s3", "fast--use1-az4--x-s3.", "/s3express/"),
    ],
)
def test_access_points_and_express_buckets_go_through_s3fs(bucket, host, scope, monkeypatch):
    """Their names go into the host's, so the mock stands in as a proxy for `*.localhost`."""

    def answer(request):
        url = urlsplit(request.path)
        if url.query.startswith("session"):
            keys = "<SessionToken>t</SessionToken><SecretAccessKey>s</SecretAccessKey>"
            keys += "<AccessKeyId>k</AccessKeyId><Expiration>2099-01-01T00:00:00Z</Expiration>"
            return 200, {}, f"<Result><Credentials>{keys}</Credentials></Result>".encode()
        if url.path == "/d/a.tar":
            return ranged(request, shard, ETag='"e"')
        return (200, {}, b"<Result/>") if url.path == "/" else refusal(404, "NoSuchKey")

    shard = tar_bytes(members_of(numbered(3)))
    with scripted_server(answer) as server:
        options = {
            "endpoint_url": f"http://localhost:{server.server_port}",
            "config_kwargs": {"proxies": {"http": server.endpoint}},
            **{"key": "a", "secret": "b", "region_name": "us-east-1", "deadline": 5},
        }
        data = wdsload.open(f"s3://{bucket}/d/a.tar", storage_options=options).decode(n="cls")
        assert next(iter(data.batch(3).load(workers=0)))["n"].tolist() == [0, 1, 2]
    assert all(s["Host"].startswith(host) and scope in s["Authorization"] for s in server.seen)


MULTI_REGION = "s3://arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap"


@pytest.fixture
def multi_region(monkeypatch):
    """Botocore takes no endpoint for one, so each signed request is turned to the local server."""
    from aiobotocore.httpsession import AIOHTTPSession

    async def send(session, request, send=AIOHTTPSession.send):
        seen.append((request.url, request.headers["Authorization"]))
        url = urlsplit(request.url)
        request.url = url._replace(scheme="http", netloc=urlsplit(server.endpoint).netloc).geturl()
        return await send(session, request)

    def look_up(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    def answer(request):
        url = urlsplit(request.path)
        if url.path in shards:
            return ranged(request, shards[url.path], ETag='"e"')
        if url.path != "/":
            return refusal(404, "NoSuchKey")
        entries = (
            f'<Contents><Key>{path[1:]}</Key><Size>{len(data)}</Size><ETag>"e"</ETag></Contents>'
            for path, data in shards.items()
            if path[1:].startswith(parse_qs(url.query)["prefix"][0])
        )
        return 200, {}, f"<Result>{''.join(entries)}</Result>".encode()

    seen, shards = [], {f"/d/{n}.tar": tar_bytes(members_of(numbered(2, 2 * n))) for n in (0, 1)}
    monkeypatch.setattr(AIOHTTPSession, "send", send)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with scripted_server(answer) as server:
        yield {"key": "a", "secret": "b", "deadline": 5, "config_kwargs": {"proxies": {}}}, seen


@pytest.mark.parametrize(
    "path", ["d", "d/{0..1}.tar", "d/*.tar", f"d/0.tar::{MULTI_REGION}/d/1.tar"]
)
def test_a_multi_region_access_point_is_signed_for_all_regions(multi_region, path, warned):
    pytest.importorskip("awscrt")
    options, seen = multi_region
    options["endpoint_url"] = "http://127.0.0.1"
    data = wdsload.open(f"{MULTI_REGION}/{path}", storage_options=options).decode(n="cls")
    assert next(iter(data.batch(4).load(workers=0)))["n"].tolist() == [0, 1, 2, 3]
    for url, signature in seen:
        assert url.startswith("https://mfzwi23gnjvgw.mrap.accesspoint.s3-global.")
        assert "AWS4-ECDSA-P256-SHA256" in str(signature)
    assert sum("not endpoint_url" in line for line in warned()) == 1


def test_a_multi_region_access_point_names_the_package_that_it_lacks(multi_region, monkeypatch):
    monkeypatch.setattr("botocore.regions.HAS_CRT", False)
    monkeypatch.setattr("botocore.regions.AUTH_TYPE_MAPS", {})
    with pytest.raises(UsageError, match=r"mrap/d.*pip install botocore\[crt\]"):
        wdsload.open(f"{MULTI_REGION}/d", storage_options=multi_region[0])


def test_an_option_that_only_botocore_has_takes_effect():
    with scripted_server(lambda request: HELLO) as server:
        store_at(server, config_kwargs={"signature_version": "s3"}).stat("s3://bucket/a")
    assert server.seen[0]["Authorization"].startswith("AWS a:")


def test_an_option_without_effect_is_named_once(caplog):
    with scripted_server(lambda request: HELLO) as server:
        store = store_at(server, default_block_size=1, config_kwargs={"read_timeout": 9})
        assert store.read("s3://bucket/a") == store.read("s3://bucket/b")
        assert caplog.text.count("default_block_size, read_timeout") == 1
        caplog.clear()
        store_at(server).read(f"{server.endpoint}/a")
        assert not caplog.text
        Store({"client_kwargs": {"cookies": {}}}).read(f"{server.endpoint}/a")
        assert "no effect on http:// URLs: cookies" in caplog.text


def test_writes_and_listings_follow_a_bucket_to_its_region_at_amazon():
    """The mock stands in as a proxy, so no name is looked up."""

    def answer(request):
        asked.append((request.command, urlsplit(request.path).netloc))
        if "/eu-west-3/s3/" in request.headers["Authorization"]:
            return 200, {}, b"" if request.command == "PUT" else b"<Result/>"
        return refusal(301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-3"})

    asked, home = [], "bucket.s3.eu-west-3.amazonaws.com"
    with scripted_server(answer) as server:
        proxied = {"use_ssl": False, "config_kwargs": {"proxies": {"http": server.endpoint}}}
        store = Store({"key": "a", "secret": "b", "region_name": "us-west-2"} | proxied)
        store.write("s3://bucket/a", b"hello")
        assert store.list("s3://bucket") == {} and store.read("s3://bucket/a")
    first = "PUT", "bucket.s3.us-west-2.amazonaws.com"
    assert asked == [first, ("PUT", home), ("GET", home), ("GET", home)]
    assert store.counters()["requests"] == 4


def test_options_reach_every_request_and_the_token_reaches_no_log(monkeypatch, caplog):
    def answer(request):
        return 200, {"ETag": '"e"'}, b"<Result><UploadId>1</UploadId></Result>"

    caplog.set_level("DEBUG")
    monkeypatch.setattr(s3_module, "PART_SIZE", 10)
    with scripted_server(answer) as server:
        cold = {"StorageClass": "GLACIER"}
        store = store_at(server, token="hush", requester_pays=True, s3_additional_kwargs=cold)
        store.write("s3://bucket/small", bytes(5))
        store.write("s3://bucket/large", bytes(15))
        assert not store.list("s3://bucket") and not list(store.partial_files("s3://bucket"))
        store.read("s3://bucket/small")
        store.remove("s3://bucket/small")
    assert [seen["x-amz-storage-class"] for seen in server.seen[:2]] == ["GLACIER"] * 2
    assert {(s["x-amz-request-payer"], s["x-amz-security-token"]) for s in server.seen} == {
        ("requester", "hush")
    }
    assert "hush" not in caplog.text


@pytest.mark.parametrize("body", [b"", b"<Result><Contents>", b"<Error><Code>X</Code></Error>"])
def test_a_listing_that_is_not_whole_is_asked_for_again(body):
    bodies = [body, b"<Result><Contents><Key>a</Key><Size>1</Size></Contents></Result>"]
    with scripted_server(lambda request: (200, {}, bodies.pop(0))) as server:
        assert list(store_at(server).list("s3://bucket")) == ["s3://bucket/a"]


def test_an_upload_that_is_handed_to_another_host_goes_there_without_the_keys():
    with scripted_server(lambda request: (200, {}, b"")) as home:
        moved = 307, {"Location": f"http://localhost:{home.server_port}/a"}, b""
        with scripted_server(lambda request: moved) as server:
            store_at(server).write("s3://bucket/a", b"hello")
    assert [(seen["Content-Length"], seen["Authorization"]) for seen in home.seen] == [("5", None)]
