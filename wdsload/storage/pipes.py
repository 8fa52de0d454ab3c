"""A command's output (`pipe:COMMAND`) or standard input (`-`) as a stream."""

import contextlib
import io
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from wdsload.errors import OutageError, StorageError
from wdsload.storage.backend import ByteStream, Cancel
from wdsload.storage.http.sockets import wait_for
from wdsload.storage.retry import POLL, Policy, check_cancel
from wdsload.storage.urls import redact

_BUFFER = 1 << 16


@contextlib.contextmanager
def open_pipe(url: str, policy: Policy, cancel: Cancel) -> Iterator[ByteStream]:
    if url == "-":
        yield io.BufferedReader(_Output(url, sys.stdin.fileno(), None, policy, cancel), _BUFFER)
        return
    policy.count("requests")
    with subprocess.Popen(
        url.removeprefix("pipe:"),
        shell=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        process_group=0,  # so that a whole pipeline can be stopped
    ) as process:
        assert process.stdout is not None
        output = _Output(url, process.stdout.fileno(), process, policy, cancel)
        try:
            yield io.BufferedReader(output, _BUFFER)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


class _Output(io.RawIOBase):
    def __init__(
        self,
        url: str,
        descriptor: int,
        process: subprocess.Popen[bytes] | None,
        policy: Policy,
        cancel: Cancel,
    ) -> None:
        self._url, self._descriptor, self._process = url, descriptor, process
        self._policy, self._cancel = policy, cancel

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        since = time.monotonic()
        check_cancel(self._cancel)
        while not wait_for(self._descriptor, select.POLLIN, POLL):
            self._check_wait(since)
        count = os.readv(self._descriptor, [buffer])
        self._policy.count("bytes", count)
        if not count and self._process is not None:
            self._check_exit(self._process, since)
        return count

    def _check_exit(self, process: subprocess.Popen[bytes], since: float) -> None:
        while process.returncode is None:
            try:
                process.wait(POLL)
            except subprocess.TimeoutExpired:
                self._check_wait(since)
        if process.returncode:
            raise StorageError(
                f"{redact(self._url)} failed with exit status {process.returncode}, so its output "
                "may be incomplete. Run the command by hand to see why."
            )

    def _check_wait(self, since: float) -> None:
        check_cancel(self._cancel)
        if time.monotonic() - since > self._policy.deadline:
            raise OutageError(
                f"{redact(self._url)} gave no output for {self._policy.deadline:g} s. To wait "
                'longer, set storage_options={"deadline": seconds} or WDSLOAD_DEADLINE.'
            )
