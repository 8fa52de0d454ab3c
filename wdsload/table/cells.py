"""Give a column of CSV cells its type. Where a guess could change a value, it stays text."""

import pyarrow as pa
import pyarrow.compute as pc

from wdsload.table import arrays

_WITH_COMMA = r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?"
_SMALL_OR_THOUSANDS = r"[-+]?\d+|[-+]?[1-9]\d{0,2}[%s]\d{3}"
_MINUS = "\u2212"
_SPACE = "[\u00a0\u202f]"  # those that spreadsheets put between thousands
_TYPESET = rf"^[-+{_MINUS}]?(\d{{1,3}}({_SPACE}\d{{3}})+|\d+)([.,]\d+)?$"


def typed(cells: pa.Array, has_semicolons: bool = False) -> tuple[pa.Array, int | None]:
    """Whole numbers, fractions or truth values, if every cell that is not empty is one.

    Also gives the row that keeps a column of mostly numbers from being numbers, if there is one.
    """
    trimmed = _plain_numbers(without_blanks(cells))

    def matching(pattern: str) -> pa.Array:
        return pc.match_substring_regex(trimmed, f"^(?:{pattern})$")

    def all_match(pattern: str) -> bool:
        return bool(pc.all(matching(pattern)).as_py())

    if trimmed.null_count == len(trimmed):
        return pa.nulls(len(cells)), None
    if pc.any(pc.match_substring_regex(trimmed, r"^[-+]?0\d")).as_py():  # an id, as 000012 is
        return cells, None
    if pc.all(is_whole := matching(r"[-+]?\d+")).as_py():
        fits = all_match(r"\D?\d{1,18}")
        return pc.utf8_ltrim(trimmed, "+").cast(pa.int64()) if fits else cells, None
    # 1,234 may be a thousand. So may 1.234, in the countries whose files have semicolons.
    if all_match(_SMALL_OR_THOUSANDS % (",." if has_semicolons else ",")):
        return cells, pc.index(is_whole, False).as_py()
    if all_match(arrays.NUMBER):
        return trimmed.cast(pa.float64()), None
    if all_match(_WITH_COMMA):
        return pc.replace_substring(trimmed, ",", ".").cast(pa.float64()), None
    if all_match("(?i)true|false"):
        return trimmed.cast(pa.bool_()), None
    is_number = max(matching(arrays.NUMBER), matching(_WITH_COMMA), key=lambda m: m.true_count)
    is_mostly = is_number.true_count > is_number.false_count
    return cells, pc.index(is_number, False).as_py() if is_mostly else None


def _plain_numbers(cells: pa.Array) -> pa.Array:
    """Without the typographic minus and the spaces between thousands that some locales write."""
    is_typeset = pc.and_not(pc.match_substring_regex(cells, _TYPESET), pc.string_is_ascii(cells))
    if not is_typeset.true_count:
        return cells
    plain = pc.replace_substring(pc.replace_substring_regex(cells, _SPACE, ""), _MINUS, "-")
    return pc.if_else(is_typeset, plain, cells)


def without_blanks(cells: pa.Array) -> pa.Array:
    """Without the spaces around each, and null where nothing is left."""
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)
