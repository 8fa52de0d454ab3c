"""When to try again, how long to wait, and when to give up.

There is one deadline: the time that an operation may go without real progress. Dropping a slow
connection is cheap, since a download resumes where it stopped. So the first try is impatient, and
each later one asks less, until a link that is merely slow gets through.
"""

import logging
import math
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from wdsload.errors import OutageError, StorageError, UsageError
from wdsload.storage.backend import Cancel
from wdsload.storage.urls import redact

DEADLINE = 120.0
STALL_TIMEOUT = 5.0
FIRST_CONTACT_DEADLINE = 2.0
POLL = 0.1  # seconds between looks at a cancel event

# For each try that was too slow: a multiple of the stall timeout, and the bytes a second asked for.
_PATIENCE = ((1, 50_000), (2, 6_000), (4, 1_000))
_SLOWEST_RATE = _PATIENCE[-1][1]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_WARN_AFTER = 10.0
_LONGEST_QUOTA_WAIT = 1800.0  # for one operation; the Hub's quotas last five minutes

_jitter = random.SystemRandom()  # leaves the user's generator alone
log = logging.getLogger("wdsload")
T = TypeVar("T")


class Fault(Exception):
    """A failure that may pass. Its text holds no secret."""

    def __init__(self, cause: str, *, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class TooSlow(Fault):
    """A stall or a trickle."""


class Unreachable(Fault):
    """Nothing listens at the address, or the name does not resolve."""


class QuotaSpent(Fault):
    """The server will answer again in `pause` seconds. That wait is no lack of progress."""


class Cancelled(StorageError):
    """The caller no longer wants the answer."""


class Policy:
    """A store's time limits, and its tally of network traffic."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.deadline = _seconds(options, "deadline", DEADLINE)
        self.stall_timeout = _seconds(options, "stall_timeout", STALL_TIMEOUT)
        self.has_answered = False  # until then, an unreachable address is more likely a typo
        self._lock = threading.Lock()
        self._counters = {"bytes": 0, "requests": 0, "retries": 0}
        self._warned_at = -math.inf

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counters[name] += amount

    def counters(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counters)

    def warn_now_and_then(self, message: str, *values: object) -> None:
        with self._lock:
            if time.monotonic() - self._warned_at < 3 * _WARN_AFTER:
                return
            self._warned_at = time.monotonic()
        log.warning(message, *values)


class Watch:
    """Ends one try that is cancelled, or whose bytes move too slowly."""

    def __init__(self, seconds: float, rate: float, cancel: Cancel) -> None:
        self._seconds = seconds
        self._quota = seconds * rate
        self._cancel = cancel
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + self._seconds
        self._moved = 0

    def advance(self, count: int) -> None:
        self._moved += count
        if self._moved >= self._quota:
            self.restart()

    def check(self) -> None:
        check_cancel(self._cancel)
        if time.monotonic() > self._due:
            what = f"only {self._moved:,} bytes" if self._moved else "no answer"
            raise TooSlow(f"{what} in {self._seconds:.2g} s")


class Attempts:
    """The tries of one operation."""

    def __init__(self, policy: Policy, url: str, cancel: Cancel = None) -> None:
        self.policy = policy
        self.cancel = cancel
        self._url = url
        self._slow_tries = 0
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()
        self._failures = 0
        self._quota_wait = 0.0
        self._gained = 0

    def gained(self, count: int) -> None:
        """Note bytes that are kept. Enough of them start the deadline anew."""
        self._gained += count
        if self._gained >= _SLOWEST_RATE * max(1.0, time.monotonic() - self._since):
            self.restart()

    def watch(self, *, patient: bool = False) -> Watch:
        """Limits for the next try. Be `patient` with one that could not resume."""
        multiple, rate = _PATIENCE[-1 if patient else min(self._slow_tries, len(_PATIENCE) - 1)]
        if patient:
            multiple *= 1 + self._slow_tries
        left = self._since + self.policy.deadline - time.monotonic()
        return Watch(min(self.policy.stall_timeout * multiple, max(left, 0.5)), rate, self.cancel)

    def run(self, action: Callable[[], T]) -> T:
        while True:
            check_cancel(self.cancel)
            try:
                return action()
            except Fault as caught:
                # Its frames would keep this one, and so the caller's buffer, in a cycle.
                fault, caught.__context__ = caught.with_traceback(None), None
            if isinstance(fault, QuotaSpent):
                self._await_quota(fault)
            else:
                self._recover(fault)

    def _await_quota(self, fault: QuotaSpent) -> None:
        pause = fault.pause + _jitter.uniform(0.5, 1)  # the header gives whole seconds
        self._quota_wait += pause
        if self._quota_wait > _LONGEST_QUOTA_WAIT:
            raise OutageError(
                f"{redact(self._url)}: {fault}, and waiting would take more than "
                f"{_LONGEST_QUOTA_WAIT:g} s. Resume later, or log in for a larger quota."
            )
        self.policy.warn_now_and_then("%s: %s. Waiting %.0f s.", redact(self._url), fault, pause)
        self.policy.count("retries")
        (self.cancel or threading.Event()).wait(pause)
        self._since += pause

    def _recover(self, fault: Fault) -> None:
        policy, waited = self.policy, time.monotonic() - self._since
        self._failures += 1
        self._slow_tries += isinstance(fault, TooSlow)
        deadline = policy.deadline
        if isinstance(fault, Unreachable) and not policy.has_answered:
            deadline = min(deadline, FIRST_CONTACT_DEADLINE)
            if waited >= deadline:
                raise OutageError(
                    f"Cannot reach {redact(self._url)}: {fault}. "
                    "Check the address, and that the server is running."
                )
        if waited >= deadline:
            raise OutageError(
                f"{redact(self._url)}: storage kept failing past the deadline of {deadline:g} s "
                f"({self._failures} tries; the last: {fault}). Resume when it is back, or wait "
                'longer with storage_options={"deadline": seconds} or WDSLOAD_DEADLINE.'
            )
        if waited >= _WARN_AFTER:
            policy.warn_now_and_then(
                "%s keeps failing (%s). Trying for up to %g s.", redact(self._url), fault, deadline
            )
        log.debug("%s: %s; trying again", redact(self._url), fault)
        policy.count("retries")
        backoff = min(_FIRST_PAUSE * 2 ** min(self._failures - 1, 10), _LONGEST_PAUSE)
        pause = min(max(backoff * _jitter.uniform(0.5, 1), fault.pause), deadline - waited)
        (self.cancel or threading.Event()).wait(pause)


def check_cancel(cancel: Cancel) -> None:
    if cancel is not None and cancel.is_set():
        raise Cancelled("The read was cancelled.")


def _seconds(options: dict[str, Any], name: str, default: float) -> float:
    variable = f"WDSLOAD_{name.upper()}"
    value = options.get(name, os.environ.get(variable) or default)
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        setting = f"storage_options[{name!r}]" if name in options else variable
        raise UsageError(f"{setting} must be a positive number of seconds, not {value!r}.")
    return seconds
