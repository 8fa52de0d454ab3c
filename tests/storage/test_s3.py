"""Credentials, endpoints and refusals."""

import logging
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.s3 import KEY, SECRET, free_ports
from tests.support.scripted import scripted_server
from wdsload.errors import Error, NotFoundError, StorageError, UsageError
from wdsload.storage import Store, aws


def refusal(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code></Error>".encode()


def test_reads_with_the_usual_variables(s3, url, data, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    assert Store().read(url) == data


def test_reads_with_a_profile(s3, url, data, tmp_path):
    (tmp_path / "aws-config").write_text(
        f"[profile lab]\nendpoint_url={s3.endpoint}\n"
        f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    )
    store = Store({"profile": "lab"})
    assert aws.Account(store.options).endpoint == s3.endpoint
    assert store.read(url) == data
    with pytest.raises(UsageError, match="nobody"):
        Store({"profile": "nobody", "endpoint_url": s3.endpoint}).read(url)


def test_takes_options_as_s3fs_does(s3, url, data):
    client = {"endpoint_url": s3.endpoint, "aws_access_key_id": KEY}
    assert Store({"client_kwargs": client, "secret": SECRET}).read(url) == data
    assert Store({"s3": s3.options}).read(url) == data
    assert Store(s3.options | {"version_aware": False}).read_range(url, 3, 9).data == data[3:9]
    with pytest.raises(UsageError, match="secrett"):
        Store(s3.options | {"secrett": "x"}).read(url)


def test_reads_a_public_object_without_keys(s3, url):
    Store(s3.options).write("s3://my-bucket/public/a", b"hello")
    store = Store({"anon": True, "endpoint_url": s3.endpoint})
    assert store.read("s3://my-bucket/public/a") == b"hello"
    with pytest.raises(StorageError, match="denied"):
        store.read(url)


def test_lists_past_a_thousand_keys(s3):
    store, folder = Store(s3.options), s3.url()
    urls = [f"{folder}/{number:04}.tar" for number in range(1206)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda url: store.write(url, b""), urls))
    assert list(store.list(folder)) == list(store.glob(f"{folder}/*.tar")) == urls


@pytest.mark.parametrize("action", ["stat", "read", "list"])
def test_a_missing_bucket_is_named_without_retries(s3, action):
    store = Store(s3.options)
    with pytest.raises(NotFoundError, match="bucket 'no-such-bucket' does not exist"):
        getattr(store, action)("s3://no-such-bucket/a")
    assert store.counters()["retries"] == 0


@pytest.mark.parametrize("wrong", [{"key": "WRONG-VALUE"}, {"secret": "WRONG-VALUE"}])
def test_bad_credentials_are_named_without_retries(s3, url, data, wrong):
    store = Store(s3.options | wrong)
    for action in (store.stat, store.read, store.list, lambda url: store.write(url, data * 20)):
        with pytest.raises(StorageError, match="refused the credentials"):
            action(url)
    assert store.counters()["retries"] == 0


def test_missing_credentials_are_named(s3, url):
    with pytest.raises(StorageError, match=r"No AWS credentials.*anon"):
        Store({"endpoint_url": s3.endpoint}).read(url)


def test_a_missing_extra_is_named(s3, url, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(UsageError, match=r"wdsload\[s3\]"):
        Store(s3.options).read(url)


def test_an_endpoint_that_never_answered_does_not_get_the_whole_deadline():
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(StorageError, match=r"Cannot reach.*127\.0\.0\.1.*refused"):
        Store({"endpoint_url": endpoint, "anon": True, "deadline": 900}).read("s3://bucket/a")


def test_an_endpoint_that_once_answered_gets_the_whole_deadline():
    with scripted_server(lambda request: (200, {}, b"x")) as server:
        store = Store({"endpoint_url": server.endpoint, "anon": True, "deadline": 0.3})
        store.read("s3://bucket/a")
    with pytest.raises(StorageError, match="past the deadline"):
        store.read("s3://bucket/a")


def test_a_web_page_is_not_taken_for_a_listing():
    page = (200, {"Content-Type": "text/html"}, b"<html><p>Log in</html>")
    with scripted_server(lambda request: page) as server, pytest.raises(Error, match="web page"):
        Store({"endpoint_url": server.endpoint, "anon": True}).list("s3://bucket")


def test_a_page_that_calls_itself_xml_is_no_empty_listing():
    listing = (
        b"<ListBucketResult><Contents><Key>a</Key><Size>1</Size></Contents></ListBucketResult>"
    )
    answers = iter([b"<html><body>busy</body></html>", listing])
    with scripted_server(lambda request: (200, {}, next(answers))) as server:
        store = Store({"endpoint_url": server.endpoint, "anon": True})
        assert list(store.list("s3://bucket")) == ["s3://bucket/a"]


def test_no_secret_reaches_a_log_an_error_or_a_cache_name(proxy, url, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    store = Store(proxy.options, cache_dir=tmp_path)
    store.read_range(url, 0, 10, identity="a")
    shown = [repr(store), *map(str, tmp_path.rglob("*"))]
    proxy.outage(fault="503")
    host = proxy.endpoint.removeprefix("http://")
    for options, target in [
        ({"token": f"token-{SECRET}"}, url),
        ({"token": f"{SECRET}\nx"}, url),
        ({}, f"s3://{KEY}:{SECRET}@my-bucket/a"),
        ({"headers": {"Authorization": SECRET}}, f"http://me:{SECRET}@{host}/a?sig={SECRET}"),
        ({}, f"http://me:{SECRET}@127.0.0.1:port/a"),
        ({}, f"pipe:false --password {SECRET}"),
    ]:
        with pytest.raises(Error) as caught:
            Store(store.options | {"deadline": 0.3} | options).read(target)
        shown += traceback.format_exception(caught.value)
    assert SECRET not in " ".join([*shown, caplog.text])


@pytest.mark.parametrize("status", [301, 400])
def test_follows_a_bucket_to_its_region(status):
    def answer(request):
        if "/eu-west-3/s3/" in request.headers["Authorization"]:
            return 200, {}, b"hello"
        return refusal(status, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-3"})

    with scripted_server(answer) as server:
        store = Store({"endpoint_url": server.endpoint, "key": "a", "secret": "b"})
        assert store.read("s3://bucket/a") == store.read("s3://bucket/b") == b"hello"
    assert len(server.seen) == 3


def test_expired_credentials_are_read_again(tmp_path):
    def log_in(token):
        (tmp_path / "aws-credentials").write_text(
            f"[default]\naws_access_key_id=a\naws_secret_access_key=b\naws_session_token={token}\n"
        )

    def answer(request):
        fresh = request.headers["x-amz-security-token"] == valid
        return (200, {}, b"hello") if fresh else refusal(400, "ExpiredToken")

    with scripted_server(answer) as server:
        store = Store({"endpoint_url": server.endpoint})
        for valid in ("first", "second"):
            log_in(valid)
            assert store.read("s3://bucket/a") == b"hello"
        valid = "third"
        with pytest.raises(StorageError, match="ExpiredToken"):
            store.read("s3://bucket/a")


@pytest.mark.parametrize(
    ("bucket", "region", "address"),
    [
        ("data", "eu-west-3", "https://data.s3.eu-west-3.amazonaws.com"),
        ("my.data", "eu-west-3", "https://s3.eu-west-3.amazonaws.com/my.data"),
        ("data", "cn-north-1", "https://data.s3.cn-north-1.amazonaws.com.cn"),
    ],
)
def test_works_out_amazons_addresses_offline(bucket, region, address):
    assert aws.Account({"anon": True}).bucket_address(bucket, region) == address


def test_signs_as_botocore_does():
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    keys, address = aws.Keys("a", "b", "c"), "https://127.0.0.1:9/b/%C3%A9%20k"
    ours = aws.sign(keys, "eu-west-3", "GET", address, {"x-amz-request-payer": "requester"})
    signature = ours.pop("Authorization").rpartition("=")[2]
    request = AWSRequest("GET", address, ours)
    request.context["timestamp"] = ours["x-amz-date"]
    signer = S3SigV4Auth(Credentials(*keys), "s3", "eu-west-3")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert signature == signer.signature(text, request)
