"""Collect what is wrong with a source, so that the user can mend it all in one go."""

import logging

from wdsload.errors import DataError

log = logging.getLogger("wdsload")


class Problems:
    """The bad samples found so far, each with its place and cause."""

    def __init__(self) -> None:
        self._found: list[tuple[str, str]] = []

    def __len__(self) -> int:
        return len(self._found)

    def add(self, origin: object, cause: object) -> None:
        self._found.append((str(origin), str(cause)))

    def settle(self, on_error: str) -> None:
        """Raise one error that lists every problem or, with "skip", log each and their count."""
        found, self._found = self._found, []
        if not found:
            return
        lines = [f"{origin}: {cause}".replace("\n", "\\n") for origin, cause in found]
        count = len({origin for origin, _ in found})
        samples = f"{count:,} bad sample{'s' if count > 1 else ''}"
        if on_error != "skip":
            raise DataError(
                f"{samples}, so nothing was written:\n"
                + "".join(f"  {line}\n" for line in lines)
                + "Mend or remove them, or leave them out with --on-error skip."
            )
        for line in lines:
            log.warning("skipped %s", line)
        log.warning("left out %s", samples)
