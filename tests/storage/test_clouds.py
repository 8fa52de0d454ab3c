"""gcsfs and adlfs themselves, against mocks of Google Cloud Storage and Azure."""

import collections
import json
import os
import types
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import wdsload
from tests.support.scripted import ranged, scripted_server
from tests.support.shards import members_of, numbered, tar_bytes
from wdsload.errors import ChangedError, OutageError, StorageError
from wdsload.storage import Store

# Read on import. Otherwise gcsfs asks Google, not the mock, what kind each bucket is.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
DATE = "Thu, 01 Jan 2026 10:00:00 GMT"


@pytest.fixture
def cloud():
    objects = {
        "d/a.tar": tar_bytes(members_of(numbered(10))),
        "d/old/b.tar": tar_bytes(members_of(numbered(7, 10))),
    }
    return types.SimpleNamespace(objects=objects, calls=collections.Counter(), version=1, denied=())


@pytest.fixture
def google(cloud, monkeypatch):
    pytest.importorskip("gcsfs")

    def describe(name):
        version, size = str(cloud.version), str(len(cloud.objects[name]))
        return {"name": name, "bucket": "box", "size": size, "generation": version, "etag": version}

    def answer(request):
        url = urlsplit(request.path)
        query, name = parse_qs(url.query), unquote(url.path.partition("/o/")[2])
        kind = "list" if not name else "data" if "alt" in query else "info"
        cloud.calls[kind] += 1
        is_there = name in cloud.objects and query.get("generation") in (None, [str(cloud.version)])
        if kind in cloud.denied or ("list" in cloud.denied and not is_there):
            return 403, {}, b'{"error": {"code": 403, "message": "no access"}}'
        if kind == "list":
            names = [
                name for name in cloud.objects if name.startswith(query.get("prefix", [""])[0])
            ]
            return 200, {}, json.dumps({"items": list(map(describe, names))}).encode()
        if not is_there:
            return 404, {}, b"{}"
        if kind == "data":
            return ranged(request, cloud.objects[name])
        return 200, {}, json.dumps(describe(name)).encode()

    with scripted_server(answer) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
        cloud.options = {"token": "anon", "endpoint_url": server.endpoint, "project": "p"}
        cloud.folder = "gs://box/d"
        yield cloud


@pytest.fixture
def azure(cloud):
    pytest.importorskip("adlfs")

    def answer(request):
        url = urlsplit(request.path)
        query, name = parse_qs(url.query), unquote(url.path).partition("/box")[2].lstrip("/")
        kind = "list" if "comp" in query else "data" if request.command == "GET" else "info"
        cloud.calls[kind] += 1
        if kind in cloud.denied:
            return 403, {"x-ms-error-code": "AuthorizationPermissionMismatch"}, b""
        if kind == "list":
            blobs = "".join(
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
                f"<Etag>{cloud.version}</Etag><Content-Length>{len(data)}</Content-Length>"
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                for name, data in cloud.objects.items()
                if name.startswith(query.get("prefix", [""])[0])
            )
            page = f'<EnumerationResults ContainerName="box"><Blobs>{blobs}</Blobs>'
            page += "</EnumerationResults>"
            return 200, {"Content-Type": "application/xml"}, page.encode()
        if name not in cloud.objects:
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        headers = {
            "ETag": f'"{cloud.version}"',
            "Last-Modified": DATE,
            "x-ms-blob-type": "BlockBlob",
        }
        return ranged(request, cloud.objects[name], **headers)

    with scripted_server(answer) as server:
        cloud.options = {"connection_string": f"BlobEndpoint={server.endpoint}/me", "anon": True}
        cloud.folder = "az://box/d"
        yield cloud


@pytest.fixture(params=["google", "azure"])
def service(request):
    return request.getfixturevalue(request.param)


def test_a_folder_leaves_out_its_subfolders_as_on_disk(service):
    data = wdsload.open(service.folder, storage_options=service.options)
    keys = [key for batch in data.batch(4).load(workers=0) for key in batch["__key__"]]
    assert keys == [key for key, _ in numbered(10)]
    assert len(Store(service.options).list(service.folder, recursive=True)) == 2


def test_a_range_costs_one_call(service):
    store, url = Store(service.options), f"{service.folder}/a.tar"
    store.read_range(url, 0, 10, identity="a")
    requests, before = store.counters()["requests"], service.calls.copy()
    for start in range(10):
        got = store.read_range(url, start, start + 600, identity="a").data
        assert got == service.objects["d/a.tar"][start : start + 600]
    calls = service.calls - before
    assert calls["data"] == store.counters()["requests"] - requests == 10 and not calls["info"]
    assert calls["list"] <= 1  # gcsfs may still be sending one for the first range


def test_a_shard_that_is_replaced_during_an_epoch_is_named(service):
    data = wdsload.open(service.folder, storage_options=service.options).decode(text="txt")
    list(data.batch(4).load(workers=0))
    service.objects["d/a.tar"], service.version = service.objects["d/a.tar"][::-1], 2
    with pytest.raises(wdsload.DataError, match=r"a\.tar, sample .* checksum.* replaced"):
        list(data.batch(4).load(workers=0))


def test_without_checksums_a_replaced_object_is_never_read(service):
    store, url = Store(service.options), f"{service.folder}/a.tar"
    store.read_range(url, 0, 10)
    service.version = 2
    with pytest.raises(ChangedError):
        store.read_range(url, 0, 10)


@pytest.mark.timeout(60)
def test_a_refusal_is_not_an_outage(service):
    service.denied = "list", "info", "data"
    with pytest.raises(StorageError, match="access is denied") as caught:
        wdsload.open(service.folder, storage_options=service.options)
    assert not isinstance(caught.value, OutageError)


@pytest.mark.timeout(60)
def test_a_shard_that_may_be_read_but_not_listed_opens(service):
    service.denied = ["list"]
    assert len(wdsload.open(f"{service.folder}/a.tar", storage_options=service.options)) == 10
