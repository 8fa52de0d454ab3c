"""Turn a table's labels into class ids."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from wdsload.errors import DataError
from wdsload.pack.reports import some

_NUMBER = re.compile(r"-?[0-9]{1,18}(?:\.[0-9]*)?(?:[eE][-+][0-9]{1,2})?")
FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+(?:[eE][-+]?[0-9]+)?")
SEVERAL = re.compile(r"\[?[0-9]+(?:[ ,;|]+[0-9]+)*\]?")
LIST = re.compile(r"""[\[({](['"].*['"],?)?[\])}]""")
# Among numbers these are gaps. Among names they may be classes, as NA is North America.
_GAPS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"})
_NUMBER_GAPS = frozenset({"none", *map(str.lower, _GAPS)})
_TRUTH = {"false": 0, "true": 1}


class ClassIds(NamedTuple):
    """A label with no id is a gap, unless it is among the `odd` ones, which are mistakes."""

    ids: dict[str, int]
    names: list[str]
    odd: Collection[str] = ()


def label_text(cell: Any) -> str | None:
    """One spelling for a label of any format, or None for what is not one value."""
    if isinstance(cell, list | dict):
        return None
    return "" if cell is None else unicodedata.normalize("NFC", str(cell).strip())


def class_ids(
    labels: Counter[str | None], names: Sequence[str] | None, single: bool = False
) -> ClassIds | None:
    """Number the labels, given the rows that have each. None if they are scores or lists.

    Whole numbers are their own ids. Anything else is a name, and names count in sorted order.
    With `single`, each label is known to be one.
    """
    if None in labels:
        return None
    present = {label for label in labels if label and label not in _GAPS}
    values = {label: Decimal(label) for label in present if _NUMBER.fullmatch(label)}
    numbers = {label: int(value) for label, value in values.items() if value == int(value)}
    others = {label for label in present - numbers.keys() if label.lower() not in _NUMBER_GAPS}
    if not others and (numbers or names):
        if names:  # Hugging Face writes -1 for a withheld label
            numbers = {label: number for label, number in numbers.items() if number >= 0}
        return ClassIds(numbers, list(names or ()))
    if others and not numbers and {label.lower() for label in others} <= _TRUTH.keys():
        return ClassIds({label: _TRUTH[label.lower()] for label in others}, [])
    no_names = sum(any(form.fullmatch(n) for form in (FRACTION, SEVERAL, LIST)) for n in others)
    if (others and 2 * no_names >= len(others)) or (not single and combining_separator(present)):
        return None
    numbered_rows, other_rows = (sum(map(labels.__getitem__, own)) for own in (numbers, others))
    if numbers and (len(numbers) >= len(others) or numbered_rows >= 9 * other_rows):
        return ClassIds(numbers, [], others)
    if present and (unclear := sorted(_GAPS.intersection(labels))):
        raise DataError(
            f"The label {unclear[0]!r} may be the name of a class, or stand for no label. If it "
            "is a class, add --classes. If not, empty those cells."
        )
    _refuse_twins(present)
    return as_names(present)


def as_names(labels: Collection[str | None]) -> ClassIds:
    names = sorted(filter(None, labels))
    return ClassIds({name: number for number, name in enumerate(names)}, names)


def combining_separator(labels: set[str]) -> str | None:
    """Its pattern, if cells list several labels, as "scab rust" does beside "scab" and "rust".

    Names such as "hot dog" and "very mild" share words too, but are not built of each other.
    """
    for separator in "[|;]", ",", r"[\s,]":
        sets = {frozenset(filter(None, map(str.strip, re.split(separator, n)))) for n in labels}
        uses = Counter(part for parts in sets for part in parts)
        several = [parts for parts in sets if len(parts) > 1]
        built = sum(
            (separator == "[|;]" and any(uses[part] > 1 for part in parts))
            or all(frozenset([part]) in sets for part in parts)
            for parts in several
        )
        if several and 2 * built >= len(several):
            return separator
        # Tags that never stand alone: a few words make many cells, each another with one more.
        grown = sum(any(parts - {part} in sets for part in parts) for parts in several)
        if len(sets) >= 2 * len(uses) > 0 and 2 * grown >= len(several):
            return separator
    return None


def _refuse_twins(labels: set[str]) -> None:
    """`Cat` beside `cat` is a slip, but `A` beside `a` is an alphabet."""
    spellings = defaultdict(list)
    for label in sorted(labels):
        if len(label) > 1:
            spellings[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(label)
    if twins := [alike for alike in spellings.values() if len(alike) > 1]:
        raise DataError(
            f"These labels look alike: {some(twins)}. Spell each class one way or, if they really "
            "are different classes, add --classes."
        )
