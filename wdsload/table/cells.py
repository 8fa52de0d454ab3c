"""Give a column of CSV cells its type. Where a guess could change a value, it stays text."""

import pyarrow as pa
import pyarrow.compute as pc

from wdsload.table import arrays


def typed(cells: pa.Array) -> pa.Array:
    """Whole numbers, fractions or truth values, if every cell that is not empty is one."""
    trimmed = without_blanks(cells)

    def all_match(pattern: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(trimmed, f"^(?:{pattern})$")).as_py())

    if trimmed.null_count == len(trimmed):
        return pa.nulls(len(cells))
    if pc.any(pc.match_substring_regex(trimmed, r"^[-+]?0\d")).as_py():  # an id, as 000012 is
        return cells
    if all_match(r"[-+]?\d+"):
        return pc.utf8_ltrim(trimmed, "+").cast(pa.int64()) if all_match(r"\D?\d{1,18}") else cells
    if all_match(arrays.NUMBER):
        return trimmed.cast(pa.float64())
    # 0,5 has a decimal comma, but 1,234 may be a thousand.
    if all_match(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?") and not all_match(
        r"\D?[1-9]\d{0,2}(,\d{3})?|0"
    ):
        return pc.replace_substring(trimmed, ",", ".").cast(pa.float64())
    if all_match("(?i)true|false"):
        return trimmed.cast(pa.bool_())
    return cells


def without_blanks(cells: pa.Array) -> pa.Array:
    """Without the spaces around each, and null where nothing is left."""
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)
