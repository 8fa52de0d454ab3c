"""Ask storage for something that may be missing or forbidden."""

from collections.abc import Iterator
from contextlib import contextmanager

from wdsload.errors import OutageError, StorageError


@contextmanager
def unless_refused() -> Iterator[None]:
    """Go on after "missing" or "forbidden", which buckets and signed URLs do not tell apart.

    An outage is no answer, and is raised.
    """
    try:
        yield
    except OutageError:
        raise
    except StorageError:
        pass
