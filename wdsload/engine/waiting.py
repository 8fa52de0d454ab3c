"""Never wait in silence."""

import logging
import time
from collections.abc import Callable

from wdsload.errors import StallError

FIRST_NOTICE_SECONDS = 30.0


class Wait:
    """One wait of the caller. It is logged after a while, and again each time that it doubles."""

    def __init__(self, timeout: float | None, awaited: Callable[[], str]) -> None:
        self._timeout, self._awaited = timeout, awaited
        self._began, self._next_notice = time.perf_counter(), FIRST_NOTICE_SECONDS

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def is_over(self) -> bool:
        return self._timeout is not None and self.seconds >= self._timeout

    def tell(self) -> None:
        if (seconds := self.seconds) >= self._next_notice:
            self._next_notice = 2 * seconds
            logging.getLogger("wdsload").warning(
                "The loader has waited %.0f s for %s.", seconds, self._awaited()
            )

    def check(self) -> None:
        if self.is_over:
            raise StallError(
                f"The loader has waited timeout={self._timeout:g} s for {self._awaited()}. If "
                "that is only slow, raise the timeout. The loader's state still resumes."
            )
        self.tell()
