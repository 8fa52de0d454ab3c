"""Objects in S3 or a compatible service."""

import base64
import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote_plus, urljoin
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from wdsload.errors import Advice, NotFoundError, StorageError, UsageError
from wdsload.storage import aws
from wdsload.storage.backend import Buffer, PartialFile, Stat, Writer
from wdsload.storage.http.backend import ERROR_BODY_LIMIT, REDIRECTS, RangedFiles, passing_fault
from wdsload.storage.http.connections import Answer, Connections, parse
from wdsload.storage.retry import Attempts, Fault, Policy, Watch
from wdsload.storage.urls import redact

PART_SIZE = 32 << 20

_DOCUMENT_LIMIT = 16 << 20
_ABORT_SECONDS = 2.0
_PASSING = {"RequestTimeout", "SlowDown", "InternalError", "IncompleteBody", "OperationAborted"}
_NO_CHECKSUM = {"InvalidRequest", "MissingContentMD5"}
_BAD_KEYS = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch"),
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired"),
}


class S3Files(RangedFiles):
    """Signs each try anew, in the bucket's own region. No message quotes a credential."""

    def __init__(self, policy: Policy, account: aws.Account, options: dict[str, Any]) -> None:
        connections = Connections(policy, account.verify, account.proxies, account.client_cert)
        super().__init__(policy, connections)
        self._account = account
        self._regionless: set[str] = set()
        self._wants_md5: set[str] = set()  # as buckets with Object Lock do; it costs 2 s a GB
        self._regions: dict[str, str] = {}
        self._payer = {"x-amz-request-payer": "requester"} if options.get("requester_pays") else {}
        extra = options.get("s3_additional_kwargs") or {}
        self._write_headers = {aws.WRITE_HEADERS[name]: value for name, value in extra.items()}

    def endpoint(self) -> str:
        return self._account.endpoint(self._account.default_region)

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        prefix = _split(folder)[1].rstrip("/")
        prefix += "/" if prefix else ""
        query = {"list-type": "2", "prefix": prefix, "encoding-type": "url"}
        if not recursive:
            query["delimiter"] = "/"
        found = {}
        while True:
            page, _ = self.exchange("GET", folder, query)
            for entry in page.iterfind("{*}Contents"):
                key = _text(entry, "Key")
                if _text(page, "EncodingType") == "url":
                    key = unquote_plus(key, errors="surrogateescape")
                if not key.endswith("/"):  # a console's marker for a folder
                    url = f"{folder.rstrip('/')}/{key.removeprefix(prefix)}"
                    found[url] = Stat(int(_text(entry, "Size")), _text(entry, "ETag").strip('"'))
            if _text(page, "IsTruncated") != "true":
                return found
            token = _text(page, "NextContinuationToken")
            if token in ("", query.get("continuation-token")):
                raise StorageError(
                    f"{redact(folder)}: the server cannot continue its listing. "
                    "Name the shards with braces, as in train-{000000..000099}.tar."
                )
            query["continuation-token"] = token

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Writer]:
        upload = _Upload(self, url, self._write_headers)
        try:
            yield upload
            upload.finish()
        except BaseException:
            upload.abort()
            raise

    def remove(self, url: str) -> None:
        with contextlib.suppress(NotFoundError):
            self.exchange("DELETE", url)

    def partial_files(self, folder: str) -> Iterator[PartialFile]:
        """Multipart uploads, which no listing of objects shows, but which are paid for."""
        prefix = f"{_split(folder)[1].rstrip('/')}/".lstrip("/")
        query = {"uploads": "", "prefix": prefix}
        while True:
            page, _ = self.exchange("GET", folder, query)
            for upload in page.iterfind("{*}Upload"):
                key = _text(upload, "Key")
                if key.startswith(prefix) and "/" not in (name := key.removeprefix(prefix)):
                    url, which = f"{folder.rstrip('/')}/{name}", _text(upload, "UploadId")
                    discard = functools.partial(self.abandon, url, {"uploadId": which})
                    yield PartialFile(name, False, discard)
            following = query | {
                "key-marker": _text(page, "NextKeyMarker"),
                "upload-id-marker": _text(page, "NextUploadIdMarker"),
            }
            if _text(page, "IsTruncated") != "true" or following == query:
                return
            query = following

    def exchange(
        self,
        method: str,
        url: str,
        query: dict[str, str] | None = None,
        body: Buffer | None = None,
        headers: dict[str, str] | None = None,
    ) -> tuple[ElementTree.Element, str]:
        """Send a request until it succeeds, and return the answer's XML and ETag."""
        attempts = Attempts(self._policy, url)

        def once() -> tuple[ElementTree.Element, str]:
            watch = attempts.watch(patient=bool(body))
            answer = self._send(method, url, headers or {}, watch, query, body)
            document = _parse(answer.read(_DOCUMENT_LIMIT))
            if method in ("GET", "POST") and document.tag in ("Error", "html"):
                if "html" in answer.headers.get("content-type", ""):
                    raise StorageError(
                        f"{redact(self.endpoint())} answered with a web page, so it is not an S3 "
                        "endpoint. Check its port."
                    )
                # S3 may fail after it has sent status 200.
                raise Fault(_code(document) or "the answer was not a whole XML document")
            return document, answer.headers.get("etag", "")

        return attempts.run(once)

    def abandon(self, url: str, upload: dict[str, str]) -> None:
        """Free an upload's parts. One short try, since no data depends on it."""
        with contextlib.suppress(StorageError, Fault):
            self._send("DELETE", url, {}, Watch(_ABORT_SECONDS, 1, None), upload).close()

    def _send(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        watch: Watch,
        query: dict[str, str] | None = None,
        body: Buffer | None = None,
    ) -> Answer:
        bucket, key = _split(url)
        if query and "prefix" in query:  # a listing
            key = ""
        elif not key:
            raise NotFoundError(f"{redact(url)} is a bucket, not a file.")
        target = f"/{_quote(key, '/')}"
        if query:
            target += "?" + "&".join(f"{k}={_quote(v)}" for k, v in sorted(query.items()))
        # Range is left unsigned, so that a cache on the way may change it.
        public = {name: value for name, value in headers.items() if name == "Range"}
        amazon = {name: value for name, value in headers.items() if name != "Range"} | self._payer
        body_hash = hashlib.sha256(body or b"").hexdigest()
        moved_to = None
        for _ in range(5):  # at most one new region, redirect, checksum and renewal of the keys
            region = self._regions.get(bucket, self._account.default_region)
            address = moved_to or self._account.bucket_address(bucket, region) + target
            is_upload = method == "PUT" and body is not None
            if is_upload and bucket in self._wants_md5:
                digest = hashlib.md5(body or b"", usedforsecurity=False).digest()
                amazon["content-md5"] = base64.b64encode(digest).decode()
            keys = self._account.keys()
            signed = aws.sign(keys, region, method, address, amazon, body_hash) if keys else amazon
            watch.restart()
            answer = self._connections.request(method, address, signed | public, body, watch)
            if answer.status < 300 or answer.status == 416:
                return answer
            error = _parse(answer.read(ERROR_BODY_LIMIT))
            home = answer.headers.get("x-amz-bucket-region") or _text(error, "Region")
            if answer.status in REDIRECTS and not home:
                home = self._ask_for_region(bucket, region, watch)
            location = urljoin(address, answer.headers.get("location", ""))
            if home != region and re.fullmatch(r"[a-z0-9-]+", home):
                self._regions[bucket], moved_to = home, None
            elif answer.status in REDIRECTS and location != address:
                is_presigned = "signature=" in location.lower()
                if not (moved_to or is_presigned) and _is_same_service(address, location):
                    moved_to = location
                    continue
                answer = self._follow(answer, method, address, public, {}, watch, body)
                if answer.status < 300 or answer.status == 416:
                    return answer
                error = _parse(answer.read(ERROR_BODY_LIMIT))
                break
            elif keys and _code(error) in _BAD_KEYS:
                if not self._account.renew(keys):
                    break
            elif is_upload and _code(error) in _NO_CHECKSUM and "content-md5" not in amazon:
                self._wants_md5.add(bucket)
            else:
                break
        raise self._explain(method, url, answer, _code(error))

    def _ask_for_region(self, bucket: str, region: str, watch: Watch) -> str:
        """A HEAD of the bucket names its region, even when it is refused."""
        if bucket not in self._regionless:
            address = self._account.bucket_address(bucket, region)
            keys, empty = self._account.keys(), hashlib.sha256().hexdigest()
            headers = aws.sign(keys, region, "HEAD", address, {}, empty) if keys else {}
            answer = self._connections.request("HEAD", address, headers, None, watch)
            answer.close()
            if home := answer.headers.get("x-amz-bucket-region"):
                return home
            self._regionless.add(bucket)
        return ""

    def _explain(self, method: str, url: str, answer: Answer, code: str) -> Exception:
        """The server's own message is left out, since it may quote the credentials."""
        name, server = redact(url), redact(self.endpoint())
        status = f"HTTP {answer.status} {code}".strip()
        if fault := passing_fault(answer, f"{status} from {server}"):
            return fault
        if code in _PASSING:
            return Fault(f"{status} from {server}")
        if code == "NoSuchBucket":
            return NotFoundError(
                f"{name}: the bucket {_split(url)[0]!r} does not exist at {server}. "
                "Check its name and the endpoint (AWS_ENDPOINT_URL)."
            )
        if answer.status == 404:
            return NotFoundError(f"{name} does not exist at {server} ({status}). Check the URL.")
        if code in _BAD_KEYS:
            return StorageError(
                f"{name}: {server} refused the credentials ({status}).",
                Advice(
                    "Check or renew AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, the profile, "
                    "or {}.",
                    "storage_options",
                ),
            )
        if code == "InvalidObjectState":
            return StorageError(
                f"{name} is archived ({status}), as in Glacier. Restore it with "
                "`aws s3api restore-object`, and try again when that has finished."
            )
        if code == "RequestTimeTooSkewed":
            return StorageError(f"{name}: {server} says that this machine's clock is off. Set it.")
        if answer.status in (401, 403):
            action = "read and list" if method in ("GET", "HEAD") else "write to"
            action = "delete from" if method == "DELETE" else action
            return StorageError(
                f"{name}: access is denied by {server} ({status}). "
                f"Use credentials that may {action} this bucket."
            )
        return StorageError(
            f"{name}: {server} refused the request ({status}). Check the URL and the endpoint."
        )


class _Upload:
    """One PUT for a small object, parts for a large one. Neither shows until it is complete."""

    def __init__(self, files: S3Files, url: str, headers: dict[str, str]) -> None:
        self._files, self._url, self._headers = files, url, headers
        self._pending = bytearray()
        self._upload: dict[str, str] = {}
        self._tags: list[str] = []
        self._size = 0

    def write(self, data: Buffer, /) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while len(self._pending) + len(rest) > PART_SIZE:
            room = PART_SIZE - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]
            self._send_part()
        self._pending += rest
        self._size += size
        return size

    def finish(self) -> None:
        if not self._upload:
            self._files.exchange("PUT", self._url, None, self._pending, self._headers)
            return
        self._send_part()
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(tag)}</ETag></Part>"
            for number, tag in enumerate(self._tags, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        try:
            self._files.exchange("POST", self._url, self._upload, body)
        except NotFoundError:  # an earlier try may have succeeded, and its answer been lost
            found = self._files.stat(self._url)
            if found.size != self._size or not found.version.endswith(f"-{len(self._tags)}"):
                raise

    def abort(self) -> None:
        if self._upload:
            self._files.abandon(self._url, self._upload)

    def _send_part(self) -> None:
        if not self._upload:
            started, _ = self._files.exchange(
                "POST", self._url, {"uploads": ""}, b"", self._headers
            )
            self._upload = {"uploadId": _text(started, "UploadId")}
        query = self._upload | {"partNumber": str(len(self._tags) + 1)}
        self._tags.append(self._files.exchange("PUT", self._url, query, self._pending)[1])
        self._pending = bytearray()


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise UsageError(
            f"{redact(url)} does not start with a bucket's name. Write s3://bucket/path.",
            Advice("Give credentials in {} or the AWS variables.", "storage_options"),
        )
    return bucket, key


def _is_same_service(address: str, other: str) -> bool:
    """Whether a request for `address` may be signed anew for `other`, with its session token."""
    here, there = parse(address)[0], parse(other)[0]
    at_amazon = all(re.search(r"\.amazonaws\.com(\.cn)?$", each.host) for each in (here, there))
    return there.scheme in (here.scheme, "https") and (here.host == there.host or at_amazon)


def _quote(text: str, safe: str = "") -> str:
    return quote(text, safe=safe, errors="surrogateescape")


def _parse(data: bytes) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(data.lstrip())
    except ElementTree.ParseError:
        return ElementTree.Element("Error")


def _text(element: ElementTree.Element, name: str) -> str:
    return element.findtext("{*}" + name) or ""


def _code(error: ElementTree.Element) -> str:
    code = _text(error, "Code")
    return code if re.fullmatch(r"[A-Za-z0-9.]{1,64}", code) else ""
