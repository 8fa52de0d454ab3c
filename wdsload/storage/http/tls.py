"""TLS settings, one context for all who ask for the same."""

import contextlib
import os
import ssl

from wdsload.errors import UsageError
from wdsload.storage.process_resources import last_change, shared

Verify = bool | str | ssl.SSLContext  # whether to check certificates, or a CA bundle's path
ClientCert = str | tuple[str, str] | None  # one file, or the certificate's and the key's


def context_for(verify: Verify, client_cert: ClientCert) -> ssl.SSLContext:
    if isinstance(verify, ssl.SSLContext):
        return verify
    bundle = None if isinstance(verify, bool) else os.fspath(verify)
    own = [client_cert] if isinstance(client_cert, str | os.PathLike) else list(client_cert or ())
    files = bundle, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"), *own
    key = "tls", verify, *((path, path and last_change(path)) for path in files)
    return shared(key, lambda: _make(bool(verify) or bundle is not None, bundle, own))


def _make(verify: bool, bundle: str | None, own: list[str]) -> ssl.SSLContext:
    try:
        if bundle and os.path.isdir(bundle):
            context = ssl.create_default_context(capath=bundle)
        else:
            context = ssl.create_default_context(cafile=bundle)
    except OSError as error:
        raise UsageError(f"Cannot load the CA bundle {bundle}: {error.strerror}.") from None
    # Python 3.13 turned this on. It refuses private authorities that botocore and curl accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif not bundle and not context.get_ca_certs():  # as in slim containers, and on macOS
        with contextlib.suppress(ImportError):
            import certifi

            context.load_verify_locations(certifi.where())
    if own:
        try:
            context.load_cert_chain(*own)
        except OSError as error:
            raise UsageError(
                f"Cannot load the client certificate {own[0]}: {error.strerror}. Give client_cert "
                "one PEM file that holds the key too, or a pair of certificate and key."
            ) from None
    return context
