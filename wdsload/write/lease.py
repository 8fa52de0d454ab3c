"""Let one process at a time do a job, with no more than the files of any storage."""

import json
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress

from wdsload.errors import StorageError
from wdsload.format.checked_json import read_if_there
from wdsload.job.process import name_of, process_name
from wdsload.storage import Store

BEAT_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
SETTLE_SECONDS = 1.0

_VERSION = 1
in_use: "weakref.WeakValueDictionary[str, object]" = weakref.WeakValueDictionary()


class Lease:
    """A lock in a file, which its holder rewrites every few seconds.

    At most one process holds it. It is free again at once when its holder has died on this
    machine, and otherwise when it has been watched for EXPIRY_SECONDS without a change, so clocks
    need not agree. A holder that stood still for so long has lost it, which `is_held` tells.
    """

    def __init__(self, store: Store, url: str, *, is_patient: bool = False) -> None:
        """`is_patient`: nobody waits to see it rewritten, so that is done less often."""
        self._store, self._url = store, url
        self._beat_seconds = EXPIRY_SECONDS / 4 if is_patient else BEAT_SECONDS
        self._token = uuid.uuid4().hex
        self._seen: dict[str, tuple[bytes, float]] = {}
        self._stop = threading.Event()
        self._beater: threading.Thread | None = None

    def acquire(self, unless: Callable[[], bool]) -> bool:
        """Wait for it, but give up as soon as `unless` is true."""
        pause = 0.02
        while not self.try_acquire():
            time.sleep(pause := min(2 * pause, BEAT_SECONDS / 4))
            if unless():
                return False
        return True

    def try_acquire(self) -> bool:
        """Lamport's fast mutual exclusion guards the step from seeing it free to taking it."""
        door, bid = f"{self._url}.door", f"{self._url}.bid"
        if not self._is_free(self._url):
            return False
        in_use[self._token] = self
        self._sign(door)
        if not self._is_free(bid):
            return False
        self._sign(bid)
        if not self._is_mine(door):
            time.sleep(SETTLE_SECONDS)  # until every rival's bid has landed
            if not self._is_mine(bid):
                return False
        if is_free := self._is_free(self._url):
            self._sign(self._url)
            self._stop.clear()
            self._beater = threading.Thread(
                target=_beat,
                args=(weakref.ref(self), self._stop, self._beat_seconds),
                name="wdsload-lease",
                daemon=True,
            )
            self._beater.start()
        with suppress(StorageError):  # without the right to delete, they expire by themselves
            self._store.remove(door)
            self._store.remove(bid)
        return is_free

    def is_held(self) -> bool:
        return self._is_mine(self._url)

    def release(self) -> None:
        self._stop.set()
        if self._beater:
            self._beater.join()
            with suppress(StorageError):  # it expires by itself
                if self.is_held():
                    self._store.remove(f"{self._url}.door")
                    self._store.remove(self._url)
        self._beater = None
        in_use.pop(self._token, None)

    def _sign(self, url: str) -> None:
        record = {"version": _VERSION, "token": self._token, "process": process_name()}
        self._store.write(url, json.dumps(record | {"beat": time.time_ns()}).encode())

    def _is_mine(self, url: str) -> bool:
        return self._token.encode() in (read_if_there(self._store, url) or b"")

    def _is_free(self, url: str) -> bool:
        data = read_if_there(self._store, url)
        if data is None or self._token.encode() in data:
            return True
        lives = is_alive(data)
        before, since = self._seen.setdefault(url, (data, time.monotonic()))
        if data != before:
            self._seen[url] = _, since = data, time.monotonic()
        return time.monotonic() - since > EXPIRY_SECONDS if lives is None else not lives


def is_alive(data: bytes) -> bool | None:
    """Whether the holder that signed so is at work. None if only watching can tell."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        record, own = json.loads(data), process_name()
        place, pid, _ = record["process"].split()
        if record["process"] == own:
            return record["token"] in in_use
        if own.startswith(f"{place} ") and name_of(int(pid)) != record["process"]:
            return False
    return None


def _beat(reference: "weakref.ref[Lease]", stop: threading.Event, seconds: float) -> None:
    while not stop.wait(seconds) and (lease := reference()):
        with suppress(StorageError):
            if not lease.is_held():
                return
            lease._sign(lease._url)
        del lease  # one that its owner has dropped must run out
