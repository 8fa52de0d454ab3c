"""Let one process at a time do a job, with no more than the files of any storage."""

import json
import random
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress

import xxhash

from wdsload.errors import StorageError
from wdsload.format.checked_json import read_if_there
from wdsload.job.process import name_of, process_name
from wdsload.storage import Store, urls

EXPIRY_SECONDS = 30.0
SETTLE_SECONDS = 1.0

_VERSION = 1
_LONGEST_PAUSE = 10.0
in_use: "weakref.WeakValueDictionary[str, object]" = weakref.WeakValueDictionary()


class Lease:
    """A lock in a file, which its holder rewrites every few seconds.

    At most one process holds it. It is free again at once when its holder has died on this
    machine, and otherwise when it has been watched for EXPIRY_SECONDS without a change, so clocks
    need not agree. A holder that stood still for so long has lost it, which `is_held` tells.
    """

    def __init__(self, store: Store, url: str) -> None:
        self._store, self._url = store, url
        self._door, self._bid = f"{url}.door", f"{url}.bid"
        self._token = uuid.uuid4().hex
        self._seen: dict[str, tuple[bytes, float]] = {}
        self._stop = threading.Event()
        self._beater: threading.Thread | None = None
        self._is_conditional = False

    def once(self, is_needed: Callable[[], bool], action: Callable[[], object]) -> None:
        """Return when `action` is no longer needed, or this process has done it as the holder."""
        try:
            if is_needed() and self.acquire(is_needed) and is_needed():
                action()
        finally:
            self.release()

    def acquire(self, is_needed: Callable[[], bool] = lambda: True) -> bool:
        """Wait for it, which takes only reads, for as long as it is needed."""
        since = time.monotonic()
        while not self.try_acquire(is_needed):
            pause(since)
            if not is_needed():
                return False
        return True

    def try_acquire(self, is_needed: Callable[[], bool] = lambda: True) -> bool:
        url = self._url
        if not self._is_free(url, found := self._read(url)):
            return False
        self._is_conditional = self._store.has_conditional_writes(urls.parent(url))
        if not is_needed():  # asked last, or those who waited would each take it in vain
            return False
        in_use[self._token] = self
        if not (self._take(url, found) if self._is_conditional else self._take_by_door()):
            return False
        self._stop.clear()
        arguments = weakref.ref(self), self._stop
        self._beater = threading.Thread(
            target=_beat, args=arguments, name="wdsload-lease", daemon=True
        )
        self._beater.start()
        return True

    def is_held(self) -> bool:
        return self._is_mine(self._url)

    def release(self) -> None:
        self._stop.set()
        if self._beater:
            self._beater.join()
            with suppress(StorageError):  # it expires by itself
                if self.is_held():
                    door = [] if self._is_conditional else [self._door]
                    self._store.remove_all([*door, self._url])
        self._beater = None
        in_use.pop(self._token, None)

    def _take(self, url: str, found: bytes | None) -> bool:
        """Of all who found a dead holder's file, the one who takes its heir's name replaces it."""
        if found is None:
            self._store.write_new(url, self._record())
            if url == self._url:
                self._await_bidder()
            return self._is_mine(url)  # a write that was sent twice is refused the second time
        heir = f"{self._url}.{xxhash.xxh3_64_hexdigest(found)}.heir"
        if not (self._is_free(heir, rival := self._read(heir)) and self._take(heir, rival)):
            return False
        is_taken = self._read(url) == found
        if is_taken and url == self._url:
            is_taken = self._take_by_door()  # a rival without conditional writes knows no heir
        elif is_taken:
            self._sign(url)
        with suppress(StorageError):
            self._store.remove(heir)
        return is_taken

    def _await_bidder(self) -> None:
        """A rival at the door may have found the lock free, and be about to write over it.

        It bids before it looks, and we write before we look, so one of us sees the other.
        """
        since = time.monotonic()
        while not self._is_free(self._bid, self._read(self._bid)) and self.is_held():
            if time.monotonic() - since > EXPIRY_SECONDS / 2:  # before our own signature expires
                with suppress(StorageError):
                    self._store.remove(self._bid)
                return
            pause(since)

    def _take_by_door(self) -> bool:
        """Without conditional writes, Lamport's fast mutual exclusion guards the step."""
        url, door, bid = self._url, self._door, self._bid
        if not self._is_free(bid, self._read(bid)):  # so that a crowd only reads
            return False
        self._sign(door)
        if not self._is_free(bid, self._read(bid)):
            return False
        self._sign(bid)
        if not self._is_mine(door):
            time.sleep(SETTLE_SECONDS)  # until every rival's bid has landed
            if not self._is_mine(bid):
                return False
        if is_free := self._is_free(url, self._read(url)):
            self._sign(url)
        with suppress(StorageError):  # without the right to delete, they expire by themselves
            self._store.remove_all([door, bid])
        return is_free

    def _record(self) -> bytes:
        record = {"version": _VERSION, "token": self._token, "process": process_name()}
        return json.dumps(record | {"beat": time.time_ns()}).encode()

    def _sign(self, url: str) -> None:
        self._store.write(url, self._record())

    def _read(self, url: str) -> bytes | None:
        return read_if_there(self._store, url)

    def _is_mine(self, url: str) -> bool:
        return self._token.encode() in (self._read(url) or b"")

    def _is_free(self, url: str, data: bytes | None) -> bool:
        if data is None or self._token.encode() in data:
            return True
        lives = is_alive(data)
        before, since = self._seen.setdefault(url, (data, time.monotonic()))
        if data != before:
            self._seen[url] = _, since = data, time.monotonic()
        return time.monotonic() - since > EXPIRY_SECONDS if lives is None else not lives


def pause(since: float) -> None:
    """Sleep for about a fifth of the time waited so far, so that waiting costs few requests."""
    seconds = min(max((time.monotonic() - since) / 5, 0.05), _LONGEST_PAUSE)
    time.sleep(seconds * random.SystemRandom().uniform(0.5, 1))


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


def _beat(reference: "weakref.ref[Lease]", stop: threading.Event) -> None:
    while not stop.wait(EXPIRY_SECONDS / 4) and (lease := reference()):
        with suppress(StorageError):
            if not lease.is_held():
                return
            lease._sign(lease._url)
        del lease  # one that its owner has dropped must run out
