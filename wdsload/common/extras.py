"""Check that an optional package is there, in a version whose internals we know."""

import importlib.metadata
import re

from wdsload.errors import UsageError


def require(package: str, oldest: str, below: str, user: str) -> None:
    install = f"Run: pip install '{package}>={oldest},<{below}'"
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError(f"{user} needs {package}. {install}") from error
    if not _numbers(oldest) <= _numbers(found) < _numbers(below):
        raise UsageError(
            f"{user} works with {package} from {oldest} and below {below}, but {found} is "
            f"installed. {install}"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
