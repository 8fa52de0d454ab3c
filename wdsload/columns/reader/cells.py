"""Give a column of CSV cells its type. Where a guess could change a value, it stays text.

The type follows from the forms that the cells take. Those of several files add up, so a column
has one type in all of them, however they are divided.
"""

import enum
import logging

import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays


class Forms(enum.Flag):
    WHOLE = enum.auto()
    LONG_WHOLE = enum.auto()  # a float would round it
    POINT = enum.auto()
    POINT_OR_THOUSANDS = enum.auto()
    COMMA = enum.auto()
    COMMA_OR_THOUSANDS = enum.auto()
    TRUTH = enum.auto()
    NAN = enum.auto()
    GAP = enum.auto()
    PHONE = enum.auto()
    ID = enum.auto()  # digits that no number would give back
    TEXT = enum.auto()
    # These say where the cells stand.
    AMONG_COMMAS = enum.auto()
    AMONG_SEMICOLONS = enum.auto()


NO_FORMS = Forms(0)

_SHORT = r"(0|[1-9]\d{0,14}|[1-8]\d{15})"
_EXPONENT = r"([eE](-\d+|\+?0*([12]?\d?\d|30[0-8])))?"
_GAP = "(?i:na|n/a|#n/a|<na>|nan|null|none)"  # how spreadsheets, pandas and R write no value
# A cell has the first form that fits it.
_PATTERNS = {
    Forms.WHOLE: rf"-?{_SHORT}|\+(0|[1-9]\d{{0,5}})",
    Forms.POINT_OR_THOUSANDS: r"[-+]?[1-9]\d{0,2}\.\d{3}",
    Forms.POINT: rf"[-+]?(({_SHORT}\.\d*|\.\d+){_EXPONENT}|(?i:inf|infinity))",
    Forms.PHONE: r"\+[1-9]\d{6,17}",
    Forms.LONG_WHOLE: r"-?[1-9]\d{0,17}",
    Forms.COMMA_OR_THOUSANDS: r"[-+]?[1-9]\d{0,2},\d{3}",
    Forms.COMMA: rf"[-+]?{_SHORT},\d+{_EXPONENT}",
    Forms.TRUTH: "(?i:true|false)",
    Forms.NAN: "[-+]?(?i:nan)",
    Forms.GAP: _GAP,
    Forms.POINT | Forms.WHOLE: f"[-+]?{_SHORT}{_EXPONENT}",  # such as 1e5
    Forms.ID: r"[-+]?\d+",
}
_SEPARATED = {",": Forms.AMONG_COMMAS, ";": Forms.AMONG_SEMICOLONS}
_GLANCED_AT = 64
_MINUS = "\u2212"
_SPACE = "[\u00a0\u202f]"  # those that spreadsheets put between thousands
_TYPESET = rf"[-+{_MINUS}]?(\d{{1,3}}({_SPACE}\d{{3}})+|\d+)([.,]\d+)?"


def forms_of(cells: pa.Array, separator: str | None = None) -> Forms:
    if len(cells) > _GLANCED_AT and Forms.TEXT in forms_of(cells[:_GLANCED_AT]):
        return Forms.TEXT
    found, left = _SEPARATED.get(separator or "", NO_FORMS), _tidied(cells).drop_null()
    for form, pattern in _PATTERNS.items():
        if len(left) and (fits := _matching(left, pattern)).true_count:
            found, left = found | form, left.filter(pc.invert(fits))
    return found | Forms.TEXT if len(left) else found


def type_of(forms: Forms) -> pa.DataType:
    held = forms & ~(Forms.AMONG_COMMAS | Forms.AMONG_SEMICOLONS)
    if not (values := held & ~(Forms.GAP | Forms.NAN)):
        return arrays.TEXT if Forms.GAP in held else pa.null()
    if values in Forms.WHOLE | Forms.LONG_WHOLE:
        return pa.int64()
    if values in Forms.WHOLE | Forms.POINT | Forms.POINT_OR_THOUSANDS:
        # 1.234 may be a thousand, in the countries whose files have semicolons.
        is_sure = Forms.POINT in values or Forms.AMONG_SEMICOLONS not in forms
        return pa.float64() if is_sure else arrays.TEXT
    if values in Forms.WHOLE | Forms.COMMA | Forms.COMMA_OR_THOUSANDS:
        # 1,234 may be a thousand anywhere. Where commas separate, "3,10" may be a list.
        is_sure = Forms.COMMA in values and Forms.AMONG_COMMAS not in forms
        return pa.float64() if is_sure else arrays.TEXT
    return pa.bool_() if values == Forms.TRUTH else arrays.TEXT


def typed(cells: pa.Array, forms: Forms) -> pa.Array:
    """`forms` are those of the whole column, of which these cells may be a part."""
    if (kind := type_of(forms)) == arrays.TEXT:
        return cells
    if kind == pa.null():
        return pa.nulls(len(cells))
    cells = _tidied(cells)
    if forms & (Forms.GAP | Forms.NAN):
        cells = pc.if_else(_matching(cells, f"[-+]?{_GAP}"), None, cells)
    if forms & Forms.COMMA:
        cells = pc.replace_substring(cells, ",", ".")
    return pc.ascii_ltrim(cells, "+").cast(kind)


def note_odd_cell(name: str, cells: pa.Array, place: arrays.Place) -> bool:
    """Say which cell keeps a column of mostly numbers text, if one does."""
    tidied = _tidied(cells)
    numerals = _matching(tidied, f"{arrays.NUMBER}|[-+]?[\\d,]+")
    if numerals.true_count < max(numerals.false_count, 1):
        return False
    is_plain = pc.or_(_matching(tidied, rf"[-+]?\d+|{_GAP}"), _matching(tidied, arrays.NUMBER))
    row = pc.index(is_plain, False).as_py()
    if row < 0 and Forms.ID not in forms_of(cells):
        row = pc.index(_matching(tidied, rf"[-+]?\d{{1,15}}|{_GAP}"), False).as_py()
    if row >= 0:
        logging.getLogger("wdsload").warning(
            "%s: %r is %s, so that column stays text. For numbers, write each like 1234.5, with no "
            "unit or separator of thousands, and leave a cell empty where there is none.",
            *(place(row), name, arrays.shown(cells[row].as_py())),
        )
    return row >= 0


def without_blanks(cells: pa.Array) -> pa.Array:
    """Without the spaces around each, and null where nothing is left."""
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _tidied(cells: pa.Array) -> pa.Array:
    """Also without the typographic minus and the spaces between thousands of some locales."""
    cells = without_blanks(cells)
    if not pc.string_is_ascii(cells).false_count:
        return cells
    plain = pc.replace_substring(pc.replace_substring_regex(cells, _SPACE, ""), _MINUS, "-")
    return pc.if_else(_matching(cells, _TYPESET), plain, cells)


def _matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")
