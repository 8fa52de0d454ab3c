"""Where an S3 request goes and who signs it: s3fs-style options, then botocore's usual places."""

import functools
import hashlib
import hmac
import os
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from wdsload.common.lazy import lazy
from wdsload.errors import StorageError, UsageError
from wdsload.storage import boto_calls
from wdsload.storage.process_resources import last_change, shared
from wdsload.storage.retry import Fault

_WRITE_OPTIONS = {"ACL", "ServerSideEncryption", "SSEKMSKeyId", "StorageClass"}
CLIENT_OPTIONS = {
    *("endpoint_url", "region_name", "use_ssl", "verify"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
}
# These tune s3fs or botocore, or belong to HTTP, and have no effect here.
_UNUSED = {
    *("default_block_size", "default_cache_type", "default_fill_cache", "max_concurrency"),
    *("cache_regions", "skip_instance_cache", "use_listings_cache", "listings_expiry_time"),
    "headers",
}
_UNUSED_CONFIG = {
    *("connect_timeout", "read_timeout", "retries", "max_pool_connections", "tcp_keepalive"),
    *("request_checksum_calculation", "response_checksum_validation", "parameter_validation"),
    *("user_agent", "user_agent_extra", "user_agent_appid"),
}
_CONFIG = {"signature_version", "s3", "proxies", "region_name", "client_cert", *_UNUSED_CONFIG}
OPTIONS = {
    *("anon", "key", "secret", "token", "username", "password", "profile"),
    *("endpoint_url", "region_name", "use_ssl", "verify", "client_cert", "requester_pays"),
    *("client_kwargs", "config_kwargs", "s3_additional_kwargs"),
}


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


def needs_s3fs(options: dict[str, Any]) -> bool:
    """Whether an option asks for something that only s3fs can do."""
    config = options.get("config_kwargs") or {}
    version = config.get("signature_version")
    return bool(
        options.keys() - OPTIONS - _UNUSED
        or (options.get("client_kwargs") or {}).keys() - CLIENT_OPTIONS
        or (options.get("s3_additional_kwargs") or {}).keys() - _WRITE_OPTIONS
        or config.keys() - _CONFIG
        or (config.get("s3") or {}).keys() - {"addressing_style", "payload_signing_enabled"}
        or (isinstance(version, str) and version not in ("s3v4", "v4"))
    )


def for_s3fs(options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with those that only we take at the top put where s3fs looks for them."""
    options = dict(options)
    client, config = (dict(options.get(f"{kind}_kwargs") or {}) for kind in ("client", "config"))
    for name, place in ("verify", client), ("region_name", client), ("client_cert", config):
        if name in options:
            place[name] = options.pop(name)
    # Some servers send the whole object's checksum with a range.
    config.setdefault("response_checksum_validation", "when_required")
    return options | {"client_kwargs": client, "config_kwargs": config}


def unused(options: dict[str, Any]) -> set[str]:
    return options.keys() & _UNUSED | (options.get("config_kwargs") or {}).keys() & _UNUSED_CONFIG


def account_for(options: dict[str, Any]) -> "Account":
    """One for all stores with these settings, as a botocore session takes 0.1 s and megabytes."""
    names = sorted(name for name in os.environ if name.startswith(("AWS_", "REQUESTS_CA_")))
    files = [
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ]
    settings = options, [(name, os.environ[name]) for name in names], list(map(last_change, files))
    return shared(("aws", repr(settings)), lambda: Account(options))


class Account:
    """The endpoint, region and keys that some options lead to. Safe to share among threads."""

    def __init__(self, options: dict[str, Any]) -> None:
        try:
            import botocore
        except ImportError:
            raise UsageError('s3:// needs an extra. Run: pip install "wdsload[s3]"') from None
        given = {name: value for name, value in options.items() if value is not None}
        self._options = options = (options.get("client_kwargs") or {}) | given
        config = options.get("config_kwargs") or {}
        self._lock = threading.RLock()
        self._session = self._new_session()
        self._credentials: Any = None
        self._clients: dict[tuple[str, bool], tuple[Keys | None, Any]] = {}
        self._addresses: dict[tuple[str, str], str] = {}
        self._given_endpoint = (options.get("endpoint_url") or "").rstrip("/")
        self._anonymous = (
            options.get("anon") or config.get("signature_version") is botocore.UNSIGNED
        )
        s3_config = config.get("s3") or self._session.get_config_variable("s3") or {}
        self._addressing = s3_config.get("addressing_style", "auto")
        self.is_accelerated = str(s3_config.get("use_accelerate_endpoint")).lower() == "true"
        self.proxies = config.get("proxies")
        self.verify: Any = options.get("verify")
        if self.verify is None:
            bundle = self._session.get_config_variable("ca_bundle")
            self.verify = bundle or os.environ.get("REQUESTS_CA_BUNDLE") or True
        self.client_cert = options.get("client_cert") or config.get("client_cert")
        self.default_region: str = (
            options.get("region_name")
            or config.get("region_name")
            or os.environ.get("AWS_REGION")
            or self._session.get_config_variable("region")
            or "us-east-1"
        )

    @lazy
    def endpoint(self) -> str:
        return self._given_endpoint or self.client(
            self.default_region, None
        ).meta.endpoint_url.rstrip("/")

    def bucket_address(self, bucket: str, region: str) -> str:
        given = self._given_endpoint
        if given and "amazonaws.com" not in given and self._addressing != "virtual":
            return f"{given}/{bucket}"  # as botocore would say, whose client takes 0.1 s to make
        if (bucket, region) not in self._addresses:
            address = boto_calls.bucket_address(self.client(region, None), bucket)
            self._addresses[bucket, region] = address
        return self._addresses[bucket, region]

    def client(self, region: str, keys: Keys | None) -> Any:
        """A botocore client, for `boto_calls.call`."""
        with self._lock:
            place = region, keys is None
            if place not in self._clients or self._clients[place][0] != keys:
                self._clients[place] = keys, self._new_client(region, keys)
            return self._clients[place][1]

    def keys(self) -> Keys | None:
        """The current keys, or None for anonymous access. botocore renews those that expire."""
        if self._anonymous:
            return None
        if given := self._given_keys():
            return given
        with self._lock:
            had_credentials = self._credentials is not None
            try:
                self._credentials = self._credentials or self._session.get_credentials()
                frozen = self._credentials and self._credentials.get_frozen_credentials()
            except Exception as error:  # its text may hold a credential process's output
                cause = f"the AWS credentials could not be loaded ({type(error).__name__})"
                if had_credentials:
                    raise Fault(cause) from None
                raise StorageError(
                    f"Cannot use S3: {cause}. Check the AWS variables and profile, or log in again."
                ) from None
        if frozen is None:
            raise StorageError(
                "No AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                'or AWS_PROFILE; for a public bucket pass storage_options={"anon": True}.'
            )
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    def renew(self, refused: Keys) -> bool:
        """Read the credentials again, as after a new login. Returns whether they changed."""
        with self._lock:
            if self.keys() == refused and not self._given_keys():
                self._session, self._credentials = self._new_session(), None
            return self.keys() != refused

    def _given_keys(self) -> Keys | None:
        get = self._options.get
        key = get("key") or get("username") or get("aws_access_key_id")
        secret = get("secret") or get("password") or get("aws_secret_access_key")
        if bool(key) != bool(secret):
            raise UsageError('storage_options needs both "key" and "secret", or neither.')
        return (
            Keys(key, secret, get("token") or get("aws_session_token")) if key and secret else None
        )

    def _new_session(self) -> Any:
        import botocore.exceptions

        try:
            session = boto_calls.new_session(self._options.get("profile"))
            session.get_scoped_config()
        except botocore.exceptions.BotoCoreError as error:
            raise UsageError(f"{error}. Check AWS_PROFILE and the AWS config files.") from None
        return session

    def _new_client(self, region: str, keys: Keys | None) -> Any:
        from botocore import UNSIGNED

        names = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
        config = {
            "signature_version": "s3v4" if keys else UNSIGNED,
            "s3": {"addressing_style": self._addressing},
        }
        try:
            return boto_calls.new_client(
                self._session,
                config,
                region_name=region,
                endpoint_url=self._given_endpoint or None,
                use_ssl=self._options.get("use_ssl", True),
                **dict(zip(names, keys or (), strict=False)),
            )
        except ValueError:
            raise UsageError(
                "The S3 endpoint or region is not valid. AWS_ENDPOINT_URL or endpoint_url must "
                "look like https://host[:port], with no _ in the host, and the region like "
                "us-east-1."
            ) from None


def sign(
    keys: Keys, region: str, method: str, address: str, headers: dict[str, str]
) -> dict[str, str]:
    """A read's `headers` (in lower case) with a Signature Version 4, for a canonical `address`.

    A request through botocore costs several times the CPU of the read itself.
    """
    body_hash = hashlib.sha256().hexdigest()
    parts = urlsplit(address)
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = headers | {"x-amz-content-sha256": body_hash, "x-amz-date": moment}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    signed = sorted((headers | {"host": parts.netloc}).items())
    names = ";".join(name for name, _ in signed)
    lines = "".join(f"{name}:{value}\n" for name, value in signed)
    request = "\n".join([method, parts.path or "/", parts.query, lines, names, body_hash])
    scope = f"{moment[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = hmac.digest(_signing_key(keys.secret_key, scope), text.encode(), "sha256").hex()
    headers["Authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature}"
    )
    return headers


@functools.lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
