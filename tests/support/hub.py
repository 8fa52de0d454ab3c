"""The Hugging Face Hub, as a mock of its API, its resolver and its CDN."""

import collections
import contextlib
import json
import os
import threading
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.scripted import ranged, scripted_server

FIRST, SECOND = "a" * 40, "b" * 40
PAGE = 3  # entries of a listing


class Hub:
    def __init__(self):
        self.commits = {FIRST: {}}
        self.branches = {"main": FIRST}
        self.calls = collections.Counter()
        self.signature = "1"  # the one that the CDN accepts
        self.refusal = lambda request: None
        self.lock = threading.Lock()

    def count(self, name, amount=1):
        with self.lock:
            self.calls[name] += amount

    def answer(self, request):
        url = urlsplit(request.path)
        self.count("api" if url.path.startswith("/api/") else "resolver")
        if refusal := self.refusal(request):
            return refusal
        *_, rest = url.path.partition("/datasets/me/set/")
        if not rest:
            return 401, {}, b""
        action, revision, path = map(unquote, [*rest.split("/", 2), ""][:3])
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "revision":
            return 200, {}, json.dumps({"sha": commit}).encode()
        if action == "tree":
            return self.tree(url, self.commits[commit], f"{path}/".lstrip("/"))
        if path not in self.commits[commit]:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        address = f"{self.cdn.endpoint}/{commit}/{rest.split('/', 2)[2]}?Signature={self.signature}"
        return 302, {"Location": address, "X-Repo-Commit": commit}, b""

    def tree(self, url, files, prefix):
        query = parse_qs(url.query)
        names = [name for name in sorted(files) if name.startswith(prefix)]
        if not names:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        names = [name for name in names if "recursive" in query or "/" not in name[len(prefix) :]]
        entries = [{"type": "directory", "path": f"{prefix}sub", "size": 0, "oid": "0"}]
        entries += [
            {"type": "file", "path": name, "size": len(files[name]), "oid": str(hash(files[name]))}
            for name in names
        ]
        start = int(query.get("cursor", [0])[-1])
        following = f'<{self.endpoint}{url.path}?{url.query}&cursor={start + PAGE}>; rel="next"'
        link = following if start + PAGE < len(entries) else None
        return 200, {"Link": link}, json.dumps(entries[start : start + PAGE]).encode()

    def serve(self, request):
        url = urlsplit(request.path)
        if url.query != f"Signature={self.signature}":
            return 403, {}, b""
        _, commit, path = unquote(url.path).split("/", 2)
        data = self.commits[commit][path]
        answer = ranged(request, data, ETag=f'"{hash(data)}"')
        self.count("cdn")
        self.count("bytes", len(answer[2]) * (request.command == "GET"))
        return answer

    def folder(self, form):
        if form == "hf":
            return "hf://datasets/me/set"
        return f"{self.endpoint}/datasets/me/set/resolve/main"


@contextlib.contextmanager
def mock_hub():
    hub = Hub()
    with scripted_server(hub.answer) as hub.server, scripted_server(hub.serve) as hub.cdn:
        hub.endpoint, hub.files = hub.server.endpoint, hub.commits[FIRST]
        hub.options = {"token": False}
        with mock.patch.dict(os.environ, HF_ENDPOINT=hub.endpoint, HF_HUB_DISABLE_TELEMETRY="1"):
            yield hub
