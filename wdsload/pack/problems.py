"""Collect what is wrong with a source, so that the user can mend it all in one go."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from wdsload.errors import DataError

log = logging.getLogger("wdsload")

# What differs between two samples with one cause: quoted values, paths and numbers.
_PARTICULARS = re.compile(
    r"""((?<!\w)'[^']*'|"[^"]*"|\[.*\]|(?<!\S)\S*(?:/|\.\w)\S*\w|\b\d(?:[\w,]*\w)?)"""
)
_EXAMPLES = 5


class _Problem(NamedTuple):
    origin: str
    cause: str
    kind: str
    cure: str


class Problems:
    """The bad samples found so far. Each is named with its cause, and no cause is said twice."""

    def __init__(self) -> None:
        self._found: list[_Problem] = []

    def __len__(self) -> int:
        return len(self._found)

    def add(self, origin: object, cause: object, *, kind: str = "", cure: str = "") -> None:
        """`kind` is the cause in words that fit every sample that has it.

        `cure` is an option that makes such samples good, so that no file needs mending.
        """
        place, why = (str(text).replace("\n", "\\n") for text in (origin, cause))
        self._found.append(_Problem(place, why, kind, cure))

    def settle(self, on_error: str, good: int = 0) -> None:
        """Raise one error for all the problems or, with "skip", log them. `good` samples remain."""
        found, self._found = self._found, []
        if not found:
            return
        by_cause = defaultdict(list)
        for problem in found:
            by_cause[problem.kind or _PARTICULARS.sub("", problem.cause), problem.cure].append(
                problem
            )
        bad = len({problem.origin for problem in found})
        samples = f"{bad:,} bad sample{'s' if bad > 1 else ''}"
        cures = "".join(dict.fromkeys(f"{cure}. " for _, cure in by_cause if cure))
        if on_error == "skip":
            for alike in by_cause.values():
                log.warning("skipped %s", _described(alike, len(alike)))
            log.warning("%s", f"left out {samples}. {cures}".strip(". "))
            return
        lines = [
            _described(alike, _EXAMPLES if cure else len(alike))
            for (_, cure), alike in by_cause.items()
        ]
        raise DataError(
            f"{samples}, so nothing was written:\n"
            + "".join(f"  {line}\n" for line in lines)
            + (cures + _other_ways(found, bad, good)).strip()
        )


def refuse_all(title: str, faults: Sequence[str]) -> None:
    """Raise one error for all the faults of a file that `--on-error skip` cannot step over."""
    if faults:
        raise DataError(f"{title}, so nothing was written:\n  " + "\n  ".join(faults))


def _other_ways(found: list[_Problem], bad: int, good: int) -> str:
    """Leaving samples out is advised only where little would be lost."""
    curable = sum(bool(problem.cure) for problem in found)
    if curable * 10 > good:
        return "Mend the others." if curable < len(found) else ""
    if bad > good:
        loss = f" --on-error skip would keep only {good:,} of the {good + bad:,} samples."
        return "Mend them." + (loss if good else "")
    return (
        f"{'Or m' if curable else 'M'}end or remove them, or leave them out with --on-error skip."
    )


def _described(alike: list[_Problem], most: int) -> str:
    """The cause once, and under it each sample with what is particular to it."""
    first = alike[0]
    if len(alike) == 1:
        return f"{first.origin}: {first.cause}"
    heading, lines = first.kind, [problem.origin for problem in alike[:most]]
    if not heading:
        pieces = [_PARTICULARS.split(problem.cause) for problem in alike]
        varies = [len(set(column)) > 1 for column in zip(*pieces, strict=False)]
        heading = "".join("…" if v else piece for v, piece in zip(varies, pieces[0], strict=False))
        for row, own in enumerate(pieces[:most] if any(varies) else ()):
            lines[row] += f" ({', '.join(p for v, p in zip(varies, own, strict=False) if v)})"
    if len(alike) > most:
        lines.append(f"and {len(alike) - most:,} more")
    return "\n    ".join([f"{len(alike):,} samples: {heading}:", *lines])
