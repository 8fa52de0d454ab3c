"""Objects in S3 or a compatible service.

Reads are our own signed requests, for speed. botocore lists, uploads, deletes and finds regions.
"""

import base64
import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin

from wdsload.errors import Advice, NotFoundError, StorageError, UsageError
from wdsload.storage import aws, boto_calls
from wdsload.storage.backend import Buffer, PartialFile, Stat, Writer
from wdsload.storage.http.backend import ERROR_BODY_LIMIT, REDIRECTS, RangedFiles, passing_fault
from wdsload.storage.http.connections import Answer, Connections, parse
from wdsload.storage.retry import Attempts, Fault, Policy, Watch
from wdsload.storage.urls import redact

PART_SIZE = 32 << 20

_RESULT = re.compile(rb"(?:\xef\xbb\xbf)?(?:<[?!][^>]*>\s*)*<(?:[\w:]*(?:Result|Response)|Error)\b")
_DOCUMENT_LIMIT = 16 << 20
_ABORT_SECONDS = 2.0
_PASSING = {
    *("RequestTimeout", "SlowDown", "InternalError", "IncompleteBody"),
    *("OperationAborted", "ConditionalRequestConflict"),
}
_ACTIONS = {"list": "read and list", "delete": "delete from"}
_NO_CHECKSUM = {"InvalidRequest", "MissingContentMD5"}
_WRONG_REGION = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_BAD_KEYS = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch"),
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired"),
}


class _Refusal(NamedTuple):
    status: int
    headers: dict[str, str]
    code: str
    region: str = ""


class S3Files(RangedFiles):
    """Signs each try anew, in the bucket's own region. No message quotes a credential."""

    def __init__(self, policy: Policy, account: aws.Account, options: dict[str, Any]) -> None:
        connections = Connections(policy, account.verify, account.proxies, account.client_cert)
        super().__init__(policy, connections)
        self._account = account
        self._wants_md5: set[str] = set()  # as buckets with Object Lock do; it costs 2 s a GB
        self._regions: dict[str, str] = {}
        self._asked_for_region: set[str] = set()
        self._requester_pays = bool(options.get("requester_pays"))
        self._write_options = options.get("s3_additional_kwargs") or {}

    def endpoint(self) -> str:
        return self._account.endpoint

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        prefix, found = _prefix(folder), {}
        query = {"Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
        while True:
            page = self.call("list_objects_v2", folder, **query)
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):  # a console's marker for a folder
                    url = f"{folder.rstrip('/')}/{entry['Key'].removeprefix(prefix)}"
                    found[url] = Stat(entry["Size"], entry.get("ETag", "").strip('"'))
            if not page.get("IsTruncated"):
                return found
            token = page.get("NextContinuationToken", "")
            if token in ("", query.get("ContinuationToken")):
                raise StorageError(
                    f"{redact(folder)}: the server cannot continue its listing. "
                    "Name the shards with braces, as in train-{000000..000099}.tar."
                )
            query["ContinuationToken"] = token

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Writer]:
        upload = _Upload(self, url, self._write_options)
        try:
            yield upload
            upload.finish()
        except BaseException:
            upload.abort()
            raise

    def write_new(self, url: str, data: bytes) -> bool:
        try:
            self.call("put_object", url, Body=data, IfNoneMatch="*", **self._write_options)
        except FileExistsError:
            return False
        return True

    def remove(self, url: str) -> None:
        with contextlib.suppress(NotFoundError):
            self.call("delete_object", url)

    def partial_files(self, folder: str) -> Iterator[PartialFile]:
        """Multipart uploads, which no listing of objects shows, but which are paid for."""
        query = {"Prefix": (prefix := _prefix(folder))}
        while True:
            page = self.call("list_multipart_uploads", folder, **query)
            for upload in page.get("Uploads", ()):
                key = upload["Key"]
                if key.startswith(prefix) and "/" not in (name := key.removeprefix(prefix)):
                    url = f"{folder.rstrip('/')}/{name}"
                    discard = functools.partial(self.abandon, url, upload["UploadId"])
                    yield PartialFile(name, False, discard)
            markers = {
                name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")
            }
            if not page.get("IsTruncated") or query | markers == query:
                return
            query |= markers

    def call(self, operation: str, url: str, **parameters: Any) -> dict[str, Any]:
        """Try one of botocore's operations until it succeeds."""
        if "Prefix" not in parameters:
            parameters["Key"] = _key(url)
        attempts = Attempts(self._policy, url)
        patient = bool(parameters.get("Body") or parameters.get("MultipartUpload"))
        return attempts.run(
            lambda: self._call_once(operation, url, parameters, attempts.watch(patient=patient))
        )

    def abandon(self, url: str, upload_id: str) -> None:
        """Free an upload's parts. One short try, since no data depends on it."""
        upload = {"Key": _key(url), "UploadId": upload_id}
        with contextlib.suppress(StorageError, Fault):
            self._call_once("abort_multipart_upload", url, upload, Watch(_ABORT_SECONDS, 1, None))

    def _call_once(
        self, operation: str, url: str, parameters: dict[str, Any], watch: Watch
    ) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        bucket, body = _split(url)[0], parameters.get("Body")
        parameters = parameters | {"Bucket": bucket}
        if self._requester_pays and operation != "head_bucket":
            parameters["RequestPayer"] = "requester"
        for _ in range(3):  # at most one checksum and one renewal of the keys
            if body is not None and bucket in self._wants_md5:
                digest = hashlib.md5(body, usedforsecurity=False).digest()
                parameters["ContentMD5"] = base64.b64encode(digest).decode()
            keys = self._account.keys()
            client = self._account.client(self._region(bucket), keys)
            send = functools.partial(self._send_for_botocore, bucket, watch)
            try:
                return boto_calls.call(client, operation, parameters, send)
            except ClientError as error:
                said, code = error.response["ResponseMetadata"], error.response["Error"].get("Code")
                refusal = _Refusal(said["HTTPStatusCode"], said["HTTPHeaders"], _plain(code))
            except ResponseParserError:
                raise Fault("the answer was not a whole XML document") from None
            except (BotoCoreError, UnicodeError) as error:
                raise UsageError(
                    f"{redact(url)}: S3 takes no such request ({type(error).__name__}).",
                    Advice("Check the URL and {}.", "storage_options"),
                ) from None
            if body is not None and refusal.code in _NO_CHECKSUM and "ContentMD5" not in parameters:
                self._wants_md5.add(bucket)
            elif not self._renews(keys, refusal):
                break
        if refusal.status == 412 and "IfNoneMatch" in parameters:
            raise FileExistsError
        raise self._explain(_ACTIONS.get(operation.partition("_")[0], "write to"), url, refusal)

    def _send_for_botocore(self, bucket: str, watch: Watch, request: Any) -> boto_calls.Reply:
        method, address, body = request.method, request.url, request.body
        headers = {name.title(): os.fsdecode(value) for name, value in request.headers.items()}
        origin, parts = parse(address)
        default_port = ":443" if origin.scheme == "https" else ":80"
        headers["Host"] = (
            parts.netloc.rpartition("@")[2].lower().removesuffix(default_port)
        )  # as signed
        watch.restart()
        answer = self._connections.request(method, address, headers, body, watch)
        home = answer.headers.get("x-amz-bucket-region", "") if answer.status >= 300 else ""
        if method == "HEAD" and answer.status in REDIRECTS and not home:
            answer.close()
            return 400, {}, b""  # botocore would ask the bucket for its region without end
        if not self._note_region(bucket, home) and _hands_on(address, answer):
            answer = self._follow(answer, method, address, {}, {}, watch, body)
        document = answer.read(_DOCUMENT_LIMIT).lstrip()
        if answer.status < 300 and method in ("GET", "POST"):
            is_page = not document.startswith(b"<?xml") or b"<html" in document[:512]
            if is_page and "html" in answer.headers.get("content-type", ""):
                raise StorageError(
                    f"{redact(self.endpoint())} answered with a web page, so it is not an S3 "
                    "endpoint. Check its port."
                )
            if not _RESULT.match(document):  # botocore would take it for an empty one
                raise Fault("the answer was not a whole XML document")
        return answer.status, answer.headers, document

    def _send(self, method: str, url: str, headers: dict[str, str], watch: Watch) -> Answer:
        """A read. Its Range is left unsigned, so that a cache on the way may change it."""
        bucket, moved_to = _split(url)[0], None
        target = "/" + quote(_key(url), errors="surrogateescape")
        payer = {"x-amz-request-payer": "requester"} if self._requester_pays else {}
        for _ in range(4):  # at most one new region, redirect and renewal of the keys
            region, keys = self._region(bucket), self._account.keys()
            address = moved_to or self._account.bucket_address(bucket, region) + target
            signed = aws.sign(keys, region, method, address, payer) if keys else payer
            watch.restart()
            answer = self._connections.request(method, address, signed | headers, None, watch)
            if answer.status < 300 or answer.status == 416:
                return answer
            refusal = _refusal_in(answer)
            is_misdirected = answer.status in REDIRECTS or refusal.code in _WRONG_REGION
            self._note_region(bucket, refusal.region)
            if is_misdirected and not refusal.region:
                self._ask_for_region(url, watch)
            if self._region(bucket) != region:
                moved_to = None
            elif location := _redirect(address, answer):
                if not (moved_to or _hands_on(address, answer)):
                    moved_to = location
                    continue
                answer = self._follow(answer, method, address, headers, {}, watch)
                if answer.status < 300 or answer.status == 416:
                    return answer
                refusal = _refusal_in(answer)
                break
            elif not self._renews(keys, refusal):
                break
        raise self._explain("read and list", url, refusal)

    def _region(self, bucket: str) -> str:
        return self._regions.get(bucket, self._account.default_region)

    def _note_region(self, bucket: str, home: str) -> bool:
        """Whether it is news that the bucket lies there."""
        if is_new := home != self._region(bucket) and bool(re.fullmatch(r"[a-z0-9-]+", home)):
            self._regions[bucket] = home
        return is_new

    def _ask_for_region(self, url: str, watch: Watch) -> None:
        """A HEAD of the bucket names its region, even when it is refused."""
        if (bucket := _split(url)[0]) not in self._asked_for_region:
            with contextlib.suppress(StorageError):
                self._call_once("head_bucket", url, {}, watch)
            self._asked_for_region.add(bucket)

    def _renews(self, keys: aws.Keys | None, refusal: _Refusal) -> bool:
        return keys is not None and refusal.code in _BAD_KEYS and self._account.renew(keys)

    def _explain(self, action: str, url: str, refusal: _Refusal) -> Exception:
        """The server's own message is left out, since it may quote the credentials."""
        name, server, code = redact(url), redact(self.endpoint()), refusal.code
        status = f"HTTP {refusal.status} {code}".strip()
        if fault := passing_fault(refusal.status, refusal.headers, f"{status} from {server}"):
            return fault
        if code in _PASSING:
            return Fault(f"{status} from {server}")
        if code == "NoSuchBucket":
            return NotFoundError(
                f"{name}: the bucket {_split(url)[0]!r} does not exist at {server}. "
                "Check its name and the endpoint (AWS_ENDPOINT_URL)."
            )
        if refusal.status == 404:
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
        if refusal.status in (401, 403):
            return StorageError(
                f"{name}: access is denied by {server} ({status}). "
                f"Use credentials that may {action} this bucket."
            )
        return StorageError(
            f"{name}: {server} refused the request ({status}). Check the URL and the endpoint."
        )


class _Upload:
    """One PUT for a small object, parts for a large one. Neither shows until it is complete."""

    def __init__(self, files: S3Files, url: str, options: dict[str, str]) -> None:
        self._files, self._url, self._options = files, url, options
        self._pending = bytearray()
        self._id = ""
        self._parts: list[dict[str, Any]] = []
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
        if not self._id:
            self._files.call("put_object", self._url, Body=self._pending, **self._options)
            return
        self._send_part()
        upload = {"UploadId": self._id, "MultipartUpload": {"Parts": self._parts}}
        try:
            self._files.call("complete_multipart_upload", self._url, **upload)
        except NotFoundError:  # an earlier try may have succeeded, and its answer been lost
            found = self._files.stat(self._url)
            if found.size != self._size or not found.version.endswith(f"-{len(self._parts)}"):
                raise

    def abort(self) -> None:
        if self._id:
            self._files.abandon(self._url, self._id)

    def _send_part(self) -> None:
        call, url, number = self._files.call, self._url, len(self._parts) + 1
        self._id = self._id or call("create_multipart_upload", url, **self._options)["UploadId"]
        sent = call("upload_part", url, UploadId=self._id, PartNumber=number, Body=self._pending)
        self._parts.append({"PartNumber": number, "ETag": sent.get("ETag", "")})
        self._pending = bytearray()


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise UsageError(
            f"{redact(url)} does not start with a bucket's name. Write s3://bucket/path.",
            Advice("Give credentials in {} or the AWS variables.", "storage_options"),
        )
    return bucket, key


def _key(url: str) -> str:
    if not (key := _split(url)[1]):
        raise NotFoundError(f"{redact(url)} is a bucket, not a file.")
    return key


def _prefix(folder: str) -> str:
    path = _split(folder)[1].rstrip("/")
    return path and f"{path}/"


def _redirect(address: str, answer: Answer) -> str | None:
    location = urljoin(address, answer.headers.get("location", ""))
    return location if answer.status in REDIRECTS and location != address else None


def _hands_on(address: str, answer: Answer) -> bool:
    """Whether it redirects to a signed URL or to another service, which must not get our keys."""
    if (location := _redirect(address, answer)) is None:
        return False
    here, there = parse(address)[0], parse(location)[0]
    at_amazon = all(re.search(r"\.amazonaws\.com(\.cn)?$", each.host) for each in (here, there))
    is_same = there.scheme in (here.scheme, "https") and (here.host == there.host or at_amazon)
    return "signature=" in location.lower() or not is_same


def _refusal_in(answer: Answer) -> _Refusal:
    body = os.fsdecode(answer.read(ERROR_BODY_LIMIT))
    said = dict(re.findall(r"<(Code|Region)>([^<]*)<", body))
    region = answer.headers.get("x-amz-bucket-region") or said.get("Region", "")
    return _Refusal(answer.status, answer.headers, _plain(said.get("Code")), region)


def _plain(code: str | None) -> str:
    """An error's code, if it is one that can be shown."""
    return code if code and re.fullmatch(r"[A-Za-z][A-Za-z0-9.]{0,63}", code) else ""
