"""Find dates that are text, in a form whose letters do not sort as the days do."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays

_EXAMINED = 1000
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    rf"^\s*(\d\d?[-/.]\d\d?[-/.](\d\d|\d{{4}})|\d{{4}}[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ]{_MONTH}[- ]\d+|{_MONTH} \d\d?, \d{{4}})($|[ T,])"
)
_YEAR_FIRST = r"^\d{4}[/.]\d\d[/.]\d\d"


def misleading_date(texts: pa.Array, meets_iso_date: bool) -> int | None:
    """The row of one, if most of the texts are dates.

    Those like 2024/03/01 sort well among themselves, but not beside a literal '2024-03-01'.
    """
    is_iso, is_filled = _kinds(texts)
    if not len(others := np.flatnonzero(is_filled & ~is_iso)):
        return None
    rows = others[:: len(others) // _EXAMINED + 1]
    is_date = arrays.is_true(pc.match_substring_regex(examined := texts.take(rows), _DATE))
    if 2 * (is_iso.sum() + is_date.mean() * len(others)) <= is_filled.sum():
        return None
    if not meets_iso_date and not is_iso.any():
        is_date = is_date & ~arrays.is_true(pc.match_substring_regex(examined, _YEAR_FIRST))
    return int(rows[is_date][0]) if is_date.any() else None


def _kinds(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Which have the shape of 2024-03-01, and which are not empty. A regex would be slow."""
    texts = texts.fill_null("").cast(arrays.TEXT)
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    lengths = np.diff(bounds)
    is_iso = lengths >= 10
    if is_iso.any():
        letters = np.frombuffer(data, np.uint8)
        for at, low, high in (4, "-", "-"), (7, "-", "-"), (9, "0", "9"):
            found = letters.take(bounds[:-1] + at, mode="clip")
            is_iso &= (found >= ord(low)) & (found <= ord(high))
    return is_iso, lengths > 0
