"""Every error that wdsload raises. A message gives the place, the cause and the way out."""

import logging
from typing import NamedTuple

from wdsload.errors.redaction import scrub, scrub_record

logging.getLogger("wdsload").addFilter(scrub_record)  # warnings show no more than errors do


class Advice(NamedTuple):
    """A way out that names an option, which Python code and the command line spell differently."""

    text: str  # with {} in the option's place
    option: str  # as Python names it
    value: str | None = None

    def spelt(self, option: str) -> str:
        return self.text.replace("{}", option)

    def __str__(self) -> str:
        return self.spelt(f'{self.option}="{self.value}"' if self.value else f"{self.option}=")


class Error(Exception):
    """The base of all wdsload errors. Its text is `problem`, followed by any `advice`."""

    problem = ""
    advice: Advice | None = None

    def __init__(self, problem: object = "", advice: Advice | None = None) -> None:
        self.problem, self.advice = scrub(str(problem)), advice
        super().__init__(self.problem if advice is None else f"{self.problem} {advice}")


class UsageError(Error, ValueError):
    """A wrong argument, stages in an impossible order, or a missing extra."""


class DataError(Error):
    """A shard, index, manifest, sample or source file is damaged or not what it should be.

    `shard` and `key` say where. Each is None if the fault is not one shard's, or one sample's.
    """

    shard: str | None = None
    key: str | None = None

    def __init__(
        self,
        problem: object = "",
        advice: Advice | None = None,
        *,
        shard: str | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(problem, advice)
        self.shard, self.key = shard, key


class ChangedError(DataError):
    """A shard is no longer the one that was indexed or first read."""


class StorageError(Error, OSError):
    """Storage refused a request or could not be reached."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file, folder or bucket does not exist."""


class OutageError(StorageError):
    """Storage kept failing until the deadline. Never skipped as bad data."""


class StateError(Error, ValueError):
    """A saved state does not fit this loader, or the ranks of a job disagree."""


class StageError(Error):
    """The user's own code raised. The original exception is the cause."""


class StallError(Error, TimeoutError):
    """No batch came within the loader's `timeout`."""


class WorkerError(Error):
    """A worker process died."""
