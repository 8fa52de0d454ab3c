"""How many entries a choice may have."""

import logging

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.selection import Selection
from wdsload.spec.definition import Definition

log = logging.getLogger("wdsload")

MAX_LISTED_ENTRIES = 2**28
MAX_ENTRIES = 2**62


def check_listable(verb: str, selection: Selection) -> None:
    if selection.count > MAX_LISTED_ENTRIES:
        raise UsageError(
            f"{verb} keeps a number for each entry, and {selection.count:,} are more than "
            f"its limit of {MAX_LISTED_ENTRIES:,}. Keep fewer first, with where or "
            "select(range(...)); those have no limit, and neither has split(by=...)."
        )


def weighed_size(definition: Definition, verb: str, size: int | None) -> int:
    check_listable(verb, definition.selection)
    if not definition.selection.count:
        raise UsageError(f"{verb} needs samples, but this pipeline is empty.")
    # Beyond this, float64 could no longer tell which entry is whose.
    return definition.selection.count if size is None else arguments.whole("size", size, 0, 2**40)


def warn_if_empty(call: str, chosen: Selection, parent: Selection) -> None:
    """For commands, in which no loader follows that would refuse."""
    if parent.count and not chosen.count:
        log.warning("%s keeps none of the %s samples.", call, f"{parent.count:,}")
