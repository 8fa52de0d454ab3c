"""Let botocore write, sign and parse an S3 request, and send it ourselves.

So it has the deadlines, counters, proxies and TLS settings of any other request.
"""

import functools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

Reply = tuple[int, dict[str, str], bytes]  # the status, the headers and the body
Send = Callable[[Any], Reply]  # takes botocore's prepared request

_send: ContextVar[Send | None] = ContextVar("send", default=None)


def new_client(session: Any, config: dict[str, Any], **arguments: Any) -> Any:
    from botocore.auth import AUTH_TYPE_MAPS, S3SigV4Auth
    from botocore.config import Config

    config = config | {"retries": {"mode": "standard", "total_max_attempts": 1}}
    if "request_checksum_calculation" in Config.OPTION_DEFAULTS:  # many servers refuse the default
        config["request_checksum_calculation"] = "when_required"
    client = session.create_client("s3", config=Config(**config), **arguments)
    client.meta.events.register("before-send.s3", _reply)
    for listing in "ListObjectsV2", "ListMultipartUploads":
        client.meta.events.register(f"before-sign.s3.{listing}", _end_with_slash)
    if config["signature_version"] == "s3v4":
        # With awscrt installed, botocore would take a signer that copies each body.
        AUTH_TYPE_MAPS["s3v4-python"] = S3SigV4Auth
        client.meta.events.register_first("choose-signer.s3", lambda **_: "s3v4-python")
    for part in "auth", "endpoint", "parsers":
        logging.getLogger(f"botocore.{part}").addFilter(_is_of_another_client)
    return client


def new_session(profile: str | None) -> Any:
    import botocore.session

    session = botocore.session.Session(profile=profile)
    session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
    # No date is used, and parsing them would take most of a listing's time.
    parsers = session.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=lambda text: text)
    return session


def call(client: Any, operation: str, parameters: dict[str, Any], send: Send) -> dict[str, Any]:
    """One try."""
    token = _send.set(send)
    try:
        return getattr(client, operation)(**parameters)
    finally:
        _send.reset(token)


def bucket_address(client: Any, bucket: str) -> str:
    """Where botocore would send a request for the bucket. Nothing is sent."""
    addresses = []

    def note(request: Any) -> Reply:
        addresses.append(request.url)
        return 200, {}, b""

    call(client, "head_bucket", {"Bucket": bucket}, note)
    return addresses[0].rstrip("/")


def _end_with_slash(request: Any, **_: Any) -> None:
    """Every server takes `/bucket/` for the bucket, but not every one takes `/bucket`."""
    address, mark, query = request.url.partition("?")
    request.url = f"{address.rstrip('/')}/{mark}{query}"


def _reply(request: Any, **_: Any) -> Any:
    from botocore.awsrequest import AWSResponse

    send = _send.get()
    assert send is not None
    status, headers, body = send(request)
    return AWSResponse(request.url, status, headers, SimpleNamespace(stream=lambda: [body]))


def _is_of_another_client(record: logging.LogRecord) -> bool:
    """botocore's debug lines quote the session token."""
    return _send.get() is None


@functools.cache
def _loader(search_path: str | None) -> Any:
    """S3's description takes 0.1 s to read, so all sessions and forked processes share it."""
    from botocore.loaders import create_loader

    return create_loader(search_path)
