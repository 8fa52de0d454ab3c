"""A bucket in memory that speaks S3 or Google's JSON API, with their conditions and rate limit."""

import collections
import contextlib
import json
import os
import threading
import time
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.scripted import ranged, scripted_server

# Read on import. Otherwise gcsfs asks Google, not the mock, what kind each bucket is.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


class Bucket:
    """`conditions` are "kept", "ignored" or "refused". A key takes a write each `seconds`."""

    def __init__(self, conditions, seconds):
        self.objects, self.written, self.requests = {}, {}, collections.Counter()
        self.conditions, self.seconds, self.may_replace = conditions, seconds, True
        self._lock = threading.Lock()

    def _put(self, name, data, only_new):
        self.requests["write", name] += 1
        if only_new and self.conditions == "refused":
            return 501
        if name in self.objects and only_new and self.conditions == "kept":
            return 412
        if name in self.objects and not self.may_replace:
            return 403
        if name in self.written and time.monotonic() - self.written[name] < self.seconds:
            self.requests["too soon", name] += 1
            return 429
        self.objects[name], self.written[name] = data, time.monotonic()
        return 200

    def count(self, kind):
        return sum(count for (each, _), count in self.requests.items() if each == kind)

    def _other(self, request, name):
        self.requests[request.command, name] += 1
        if request.command == "DELETE":
            self.objects.pop(name, None)
            return 204, {}, b""
        return ranged(request, self.objects[name]) if name in self.objects else (404, {}, b"")

    def _inside(self, query):
        prefix = query.get("prefix", "")
        self.requests["list", prefix] += 1
        names = [name for name in sorted(self.objects) if name.startswith(prefix)]
        return [
            name for name in names if "delimiter" not in query or "/" not in name[len(prefix) :]
        ]

    def s3(self, request):
        url = urlsplit(request.path)
        name, query = unquote(url.path).removeprefix("/box/"), dict(parse_qsl(url.query, True))
        with self._lock:
            if "uploads" in query:
                return 200, {}, b"<ListMultipartUploadsResult/>"
            if "list-type" in query:
                rows = "".join(
                    f"<Contents><Key>{key}</Key><Size>{len(self.objects[key])}</Size></Contents>"
                    for key in self._inside(query)
                )
                return 200, {}, f"<ListBucketResult>{rows}</ListBucketResult>".encode()
            if request.command == "PUT":
                return self._put(name, request.body, "If-None-Match" in request.headers), {}, b""
            return self._other(request, name)

    def gs(self, request):
        def described(name):
            size, generation = len(self.objects[name]), int(self.written[name] * 1e6)
            return {"name": name, "bucket": "box", "size": str(size), "generation": str(generation)}

        def answer(status, name):
            document = described(name) if status == 200 else {"error": {"code": status}}
            return status, {}, json.dumps(document).encode()

        url = urlsplit(request.path)
        name, _, target = map(unquote, url.path.partition("/o/")[2].partition("/moveTo/o/"))
        query = dict(parse_qsl(url.query))
        with self._lock:
            if url.path.startswith("/upload"):
                _, head, data = request.body.rpartition(b"\n--")[0].split(b"\n\n", 2)
                name = json.loads(head.partition(b"\n")[0])["name"]
                return answer(self._put(name, data, query.get("ifGenerationMatch") == "0"), name)
            if not name:
                items = [described(each) for each in self._inside(query)]
                return 200, {}, json.dumps({"items": items}).encode()
            if target and name in self.objects:
                if (status := self._put(target, self.objects[name], False)) == 200:
                    del self.objects[name]
                return answer(status, target)
            if request.command == "GET" and "alt" not in query and name in self.objects:
                return answer(200, name)
            return self._other(request, name)


@contextlib.contextmanager
def mock_bucket(scheme="s3", conditions="kept", seconds=0):
    bucket = Bucket(conditions, seconds)
    with (
        scripted_server(getattr(bucket, scheme)) as server,
        mock.patch.dict(os.environ, STORAGE_EMULATOR_HOST=server.endpoint),
    ):
        login = {"key": "a", "secret": "b"} if scheme == "s3" else {"token": "anon", "project": "p"}
        bucket.url, bucket.options = f"{scheme}://box", login | {"endpoint_url": server.endpoint}
        bucket.seen = server.seen
        yield bucket
