"""Turn a table's labels into class ids."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from wdsload.pack.table_files import MISSING
from wdsload.pack.text import some

log = logging.getLogger("wdsload")

_WHOLE = re.compile(r"(-?[0-9]{1,18})(?:\.0*)?")
_FRACTION = re.compile(r"-?[0-9]*[.,][0-9]+(?:e[-+]?[0-9]+)?")
_SEVERAL = re.compile(r"\[?[0-9]+(?:[ ,;|]+[0-9]+)*\]?")
_GAPS = frozenset({"NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"})
_TRUTH = {"false": 0, "true": 1}


def label_text(cell: Any) -> str | None:
    """One spelling for a label of any format, or None for what is not one value."""
    if isinstance(cell, list | dict):
        return None
    return "" if cell is None else unicodedata.normalize("NFC", str(cell).strip())


def class_ids(
    labels: set[str | None], names: Sequence[str] | None
) -> tuple[dict[str, int], list[str]] | None:
    """The id of each label and the names of the classes, or None if the labels are no classes.

    Whole numbers are their own ids. Anything else is a name, and names count in sorted order.
    """
    if None in labels:
        return None
    present = {label for label in labels if label}
    numbers = {label: int(match[1]) for label in present if (match := _WHOLE.fullmatch(label))}
    others = {label.lower() for label in present - numbers.keys()} - MISSING
    if not others and (numbers or names):
        if names:  # Hugging Face writes -1 for a withheld label
            numbers = {label: number for label, number in numbers.items() if number >= 0}
        return numbers, list(names or ())
    if others and all(map(_FRACTION.fullmatch, others)):
        return None
    if others and not numbers and others <= _TRUTH.keys():
        return {label: _TRUTH[label.lower()] for label in present if label.lower() in _TRUTH}, []
    classes = sorted(present)
    if others and all(map(_SEVERAL.fullmatch, others)):
        log.warning(
            "labels such as %r look like several numbers, but each is one class here. To keep them "
            "apart, read that column from json: leave out --label",
            min(others),
        )
    elif len(numbers) > len(others):
        odd = some([label for label in classes if label not in numbers])
        log.warning("not all labels are numbers (%s), so all count as names, in sorted order", odd)
    elif gaps := [label for label in classes if label in _GAPS]:
        log.warning("%s counts as a class. Where there is no label, leave the cell empty", gaps[0])
    spellings = defaultdict(list)
    for label in classes:
        spellings[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(label)
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        log.warning("these labels look alike, but each is a class of its own: %s", some(alike))
    return {name: number for number, name in enumerate(classes)}, classes
