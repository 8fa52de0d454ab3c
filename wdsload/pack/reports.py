"""Warn of what a source leaves out, so that nothing vanishes unexplained."""

import difflib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

log = logging.getLogger("wdsload")

_MOST_NAMED = 5


def report_left_out(place: object, reason: str, names: Sequence[object]) -> None:
    """Count what is no sample and no fault either."""
    if names:
        log.warning("%s: left out %s %s: %s", place, f"{len(names):,}", reason, some(names))


def report_empty(what: str, names: Sequence[object], total: int, whose: str = "images") -> None:
    """An empty caption is allowed, but a model that is trained on it learns no text."""
    if names:
        share = "all" if len(names) == total else f"{len(names):,}"
        log.warning("an empty %s for %s of the %s: %s", what, share, whose, some(names))


def some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:_MOST_NAMED])) + (", ..." if len(names) > _MOST_NAMED else "")


def report_ignored(folder: object, reason: str, files: Sequence[Path]) -> None:
    """Count, by extension, the files in a source's folder that it has no use for."""
    if files:
        kinds = Counter(path.suffix.lower() or "without extension" for path in files)
        shown = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(_MOST_NAMED))
        log.warning("%s: ignored %s file(s) %s: %s", folder, f"{len(files):,}", reason, shown)


def report_misspelt(place: object, names: Iterable[str], optional: Sequence[str]) -> None:
    """Other columns and keys are allowed, but one that looks like a missing one is a slip."""
    given = dict.fromkeys(names)
    others = [name for name in given if name not in optional]
    for wanted in optional:
        if wanted not in given and (near := difflib.get_close_matches(wanted, others, 1)):
            log.warning("%s: %r is ignored. Did you mean %r?", place, near[0], wanted)
