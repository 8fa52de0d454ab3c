"""Read a span of one object over HTTP, checking each answer and resuming after each fault."""

import io
import re
from collections.abc import Callable
from typing import Any

from wdsload.storage.backend import UNKNOWN_SIZE, Pin, Stat
from wdsload.storage.http.connections import Answer
from wdsload.storage.retry import Attempts, Fault, Watch

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")


class RangeIgnored(Exception):
    """The server has begun to send whole objects."""


def version_of(answer: Answer) -> str:
    tag = answer.headers.get("etag")
    return tag.removeprefix("W/").strip('"') if tag else answer.headers.get("last-modified", "")


class Download(io.RawIOBase):
    """Bytes `start` to `stop` of an object, or to its end where that comes first.

    `get` sends one GET with a Range header, and `stat` finds the object's size another way.
    With `insist`, whole objects are refused: twice as a fault, then with `RangeIgnored`.
    """

    def __init__(
        self,
        url: str,
        start: int,
        stop: int | None,
        *,
        get: Callable[[str, Watch], Answer],
        stat: Callable[[], Stat],
        attempts: Attempts,
        pin: Pin,
        insist: bool = False,
    ) -> None:
        self.position = start
        self.object_size = UNKNOWN_SIZE
        self.is_whole = False  # the last answer ignored the range
        self.is_ranged = False  # the last answer kept to it
        self._url, self._start, self._stop = url, start, stop
        self._get, self._stat, self._attempts, self._pin = get, stat, attempts, pin
        self._refusals_left = 2 if insist else None
        self._answer: Answer | None = None
        self._answer_position = 0
        self._answer_stop: int | None = None

    def begin(self) -> None:
        """Get the first answer's headers, and with them `object_size`."""
        self._attempts.run(self._request)

    def widen(self) -> None:
        """Take the whole object, since the server is sending it anyway."""
        self.position, self._start, self._stop = 0, 0, None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer`, unless the span ends first."""
        view, start = memoryview(buffer), self.position
        if start > self._start:  # the time between reads is the caller's, not the server's
            self._attempts.restart()
        if self._answer is not None:
            self._answer.set_watch(self._attempts.watch(patient=self.is_whole))
        self._attempts.run(lambda: self._fill(view, start))
        return self.position - start

    def close(self) -> None:
        self._drop_answer()
        super().close()

    def _end(self) -> int | None:
        if self.object_size == UNKNOWN_SIZE:
            return self._stop
        return self.object_size if self._stop is None else min(self._stop, self.object_size)

    def _fill(self, view: memoryview, start: int) -> None:
        try:
            while rest := view[self.position - start :]:
                end = self._end()
                if end is not None and self.position >= end:
                    break
                if self._answer is None:
                    self._request()
                else:
                    self._receive(
                        self._answer, rest if end is None else rest[: end - self.position]
                    )
        except BaseException:
            self._drop_answer()
            raise

    def _receive(self, answer: Answer, view: memoryview) -> None:
        seen_before = self.position - self._answer_position
        if seen_before:  # a server without ranges starts again from the first byte
            view = memoryview(bytearray(min(seen_before, 1 << 18)))
        elif self._answer_stop is not None:
            view = view[: self._answer_stop - self.position]
        count = answer.readinto(view)
        self._attempts.policy.count("bytes", count)
        self._answer_position += count
        if count and not seen_before:
            self.position += count
            self._attempts.gained(count)
        if self._answer_position == self._answer_stop:
            self._drop_answer()
        elif not count:
            self._drop_answer()
            self._end_unsized_body(answer)

    def _end_unsized_body(self, answer: Answer) -> None:
        if self._answer_stop is not None or self._answer_position < self.position:
            raise Fault("the body was cut short")
        if answer.ends_by_hanging_up and self._stat().size > self.position:
            raise Fault("the body was cut short")
        self.object_size = self.position

    def _request(self) -> None:
        # Asking for a range even of a whole object makes the server state the full size.
        last = "" if self._stop is None else self._stop - 1
        watch = self._attempts.watch(patient=self.is_whole)
        self._answer = answer = self._get(f"bytes={self.position}-{last}", watch)
        try:
            if answer.status == 416:
                self._drop_answer()
                self._accept_past_the_end()
            elif answer.status == 206 or "content-range" in answer.headers:
                self._accept_range(answer)
            else:
                self._accept_whole(answer)
        except BaseException:
            self._drop_answer()
            raise

    def _accept_past_the_end(self) -> None:
        found = self._stat()
        self._pin.check(self._url, found)
        if found.size > self.position:
            raise Fault("a range inside the object was refused")
        self.object_size = max(found.size, 0)

    def _accept_range(self, answer: Answer) -> None:
        match = _CONTENT_RANGE.fullmatch(answer.headers.get("content-range", "").strip())
        if match is None:
            if answer.length == 0:  # how some servers send an empty object
                self._drop_answer()
                return self._accept_past_the_end()
            raise Fault("a partial answer had no valid Content-Range")
        start, stop = int(match[1]), int(match[2]) + 1
        size = self._stat().size if match[3] == "*" else int(match[3])
        self._accept_version(answer, size)
        if size <= self.position:  # some servers send an empty range in place of a 416
            self._drop_answer()
            return self._accept_past_the_end()
        if start != self.position or not start < stop <= size:
            raise Fault(f"bytes {start} to {stop} came in place of those from {self.position}")
        if answer.length not in (None, stop - start):
            raise Fault(f"a range of {stop - start} bytes came with a length of {answer.length}")
        self._answer_position, self._answer_stop = start, stop
        self.is_whole, self.is_ranged = False, True

    def _accept_whole(self, answer: Answer) -> None:
        size = answer.length
        if size is None and self._pin.stat is not None:
            size = self._pin.stat.size
        self._accept_version(answer, UNKNOWN_SIZE if size is None else size)
        self._answer_position = 0
        self._answer_stop = None if self.object_size == UNKNOWN_SIZE else self.object_size
        self.is_ranged = False
        asked_for_all = self.position == 0 and self._end() in (None, self._answer_stop)
        if self._refusals_left is not None and not asked_for_all:
            if not self._refusals_left:
                raise RangeIgnored
            self._refusals_left -= 1
            raise Fault("the whole object came in place of a range")
        self.is_whole = True
        answer.set_watch(self._attempts.watch(patient=True))

    def _accept_version(self, answer: Answer, size: int) -> None:
        self._pin.check(self._url, Stat(size, version_of(answer)))
        if self._pin.stat is not None and self._pin.stat.size not in (size, UNKNOWN_SIZE):
            raise Fault("one version of the object came with two sizes")
        self.object_size = size

    def _drop_answer(self) -> None:
        if self._answer is not None:
            self._answer.close()
            self._answer = None
