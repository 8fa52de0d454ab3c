"""Run tasks on Ray, which runs a task again when its worker or node dies."""

import contextlib
import logging
import os
import re
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from wdsload.errors import Error, UsageError, WorkerError

_VERSIONS = "ray>=2.45,<3"  # as in pyproject.toml
_RETRIES = 5
_CONNECT_SECONDS = 10
_LOCAL_OBJECT_STORE_BYTES = 256 << 20  # only tasks pass through it; shards do not
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# Workers must reach the same storage as the same user. These travel inside each task, since a
# runtime environment would show them on the cluster's dashboard.
_STORAGE_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_EC2_METADATA_DISABLED",
    "HF_TOKEN",
    "HF_ENDPOINT",
)


def run_on_ray(
    function: Callable[[Any], Any], tasks: Iterable[Any], address: str, workers: int | None
) -> Generator[Any, None, None]:
    ray = connect(address, workers)
    remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_call)
    variables = {name: os.environ[name] for name in _STORAGE_VARIABLES if name in os.environ}
    in_order: deque[Any] = deque()
    running: list[Any] = []
    limit = 0
    try:
        for task in tasks:
            in_order.append(remote.remote(variables, function, task))
            running.append(in_order[-1])
            if len(running) >= limit:  # asked anew, since a cluster may grow
                limit = workers or 2 * max(1, int(ray.cluster_resources().get("CPU", 0)))
            if len(running) >= limit:
                running = ray.wait(running)[1]
            while in_order and in_order[0] not in running:
                yield _result(ray, in_order.popleft())
        while in_order:
            yield _result(ray, in_order[0])
            in_order.popleft()
    finally:
        for reference in in_order:
            ray.cancel(reference, force=True)


def _call(variables: dict[str, str], function: Callable[[Any], Any], task: Any) -> Any:
    os.environ.update(variables)
    try:
        return function(task)
    except Error as error:
        return _Failure(error)  # if raised, Ray would put its traceback into the message


class _Failure:
    def __init__(self, error: Error) -> None:
        self.error = error


def _result(ray: Any, reference: Any) -> Any:
    try:
        result = ray.get(reference)
    except ray.exceptions.RayError as error:
        raise WorkerError(
            f"a task failed on Ray: {error}\nEvery node needs this version of wdsload, and any "
            "local source at the same path. Run the command again to continue."
        ) from error
    if isinstance(result, _Failure):
        raise result.error
    return result


def connect(address: str, workers: int | None = None) -> Any:
    """Return the `ray` module, connected for the rest of this process."""
    try:
        import ray
    except ImportError as error:
        raise UsageError("--ray needs Ray: pip install 'wdsload[ray]'.") from error
    if ray.is_initialized():
        return ray
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    settings: dict[str, Any] = {"logging_level": logging.ERROR}
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        if address == "local":
            stack.enter_context(private_node())
            settings |= {
                "num_cpus": workers or None,
                "num_gpus": 0,
                "resources": {"TPU": 0},  # finding a TPU would query Google's metadata server
                "include_dashboard": False,
                "object_store_memory": _LOCAL_OBJECT_STORE_BYTES,
            }
        elif address != "auto" and _reachable_host(address) in _LOOPBACK:
            stack.enter_context(private_node())
        try:
            ray.init(address, **settings)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise WorkerError(f"cannot use Ray at {address!r}: {error}") from error
    return ray


@contextlib.contextmanager
def private_node() -> Iterator[None]:
    """Keep a Ray node that starts meanwhile on loopback, and away from other addresses.

    Ray has no public setting for either. It swaps 127.0.0.1 for the address that routes to a
    public DNS server, unless clusters are switched off. And with the dashboard and usage reports
    both off it still starts the dashboard's process, which queries cloud metadata servers.
    """
    import ray

    unknown = UsageError(
        f"wdsload cannot keep Ray {ray.__version__} on this machine's loopback address. Run "
        f"pip install '{_VERSIONS}', or leave out --ray, which uses every core here."
    )
    if not (2, 45) <= tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < (3, 0):
        raise unknown
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
        try:
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.enter_context(
                patch("ray._private.services.start_api_server", return_value=("", None))
            )
        except (AttributeError, ImportError) as error:
            raise unknown from error
        yield


def _reachable_host(address: str) -> str:
    """Fail now on a wrong address, which Ray would keep trying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or (10001 if parts.scheme == "ray" else None)
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(
            f"--ray {address}: expected HOST:PORT, ray://HOST:PORT, 'auto' or 'local'. "
            "To give no address, put --ray last."
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise WorkerError(
            f"no Ray cluster answers at {host}:{port} ({error.strerror or error}). "
            "Check the address, or give none to start Ray on this machine."
        ) from error
    return host
