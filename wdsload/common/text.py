"""Text and JSON from the bytes of a file that a person saved."""

import codecs
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from wdsload.errors import DataError

Report = Callable[[str, str], None]  # takes the place and the cause of a bad line

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
PIECE_BYTES = 1 << 20  # of a text that is read in pieces
_SPACE = re.compile(r"\s*")


class NotUtf8Error(DataError):
    """A text file is in an encoding that it does not announce."""


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or what a byte-order mark announces. Nothing is guessed. Lines end in LF."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise (NotUtf8Error if encoding == "UTF-8" else DataError)(
            f"line {line} is not {encoding} (byte 0x{data[error.start]:02x}). "
            "Save the file as UTF-8"
        ) from error
    if "\0" in text:
        raise DataError("it holds NUL bytes, as binary files and UTF-16 do. Save it as UTF-8 text")
    text = text.lstrip("\ufeff")
    if "\r" not in text:  # far quicker to tell than that it has no pair
        return text
    text = text.replace("\r\n", "\n")
    # Where LF is in use a lone CR is content: im2latex has some inside its formulas.
    return text if "\n" in text else text.replace("\r", "\n")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers from 1."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def parse_json(text: str) -> Any:
    """`json.loads`, except that a key given twice is an error and not a silent overwrite."""
    return _JSON.decode(text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {twice!r} is given twice")
    return table


_JSON = json.JSONDecoder(object_pairs_hook=_unique)


def json_objects(
    name: object, text: str, report: Report, above: int = 0
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object, counting the lines `above` the text. Others go to `report`."""
    for own, line in numbered_lines(text):
        number = above + own
        try:
            entry = parse_json(line.lstrip("\ufeff"))  # joined files keep their marks
            if not isinstance(entry, dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            report(f"{name}, line {number}", f"a line must be one JSON object: {cause}")
        else:
            yield number, entry


def json_records(
    name: object, pieces: Iterable[str], report: Report
) -> Iterator[tuple[int, dict[str, Any]]]:
    """`json_objects`, for a table that may also be one list of them. Its text comes in pieces."""
    pieces = iter(pieces)
    text = "".join(itertools.islice(pieces, 2))
    if re.match(r"\s*\[\s*[]{]", text):
        yield from _list_items(name, text, pieces, report)
        return
    if re.match(r'\s*\{ *\n\s+"', text):
        raise DataError(
            f"{name} has an object that spans several lines. A table is one list of objects, as in "
            "[{...}, {...}], or has one object on each line. Save its rows so."
        )
    above = 0
    for piece in pieces:
        whole, end, text = (text + piece).rpartition("\n")
        yield from json_objects(name, whole, report, above)
        above += whole.count("\n") + len(end)
    yield from json_objects(name, text, report, above)


def _list_items(
    name: object, text: str, pieces: Iterator[str], report: Report
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Only the item at hand is held as Python's objects."""
    at = text.index("[") + 1
    line, mark = 1 + text.count("\n", 0, at), ","  # the line of `at`, and what stands before it
    if text.startswith("]", end := _after_space(text, at)):
        at, mark = end + 1, "]"
    while mark == ",":
        try:
            start = _after_space(text, at)
            entry, end = _JSON.raw_decode(text, start)
            end = _after_space(text, end)
            if text[end : end + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except (ValueError, RecursionError) as error:
            # Doubling keeps a long item from being parsed again for each piece.
            more = "".join(itertools.islice(pieces, 1 + (len(text) - at) // PIECE_BYTES))
            if more and not _is_final(error, text):
                text, at = text[at:] + more, 0
                continue
            line += text.count("\n", at, getattr(error, "pos", start))
            cause = getattr(error, "msg", error)
            raise DataError(f"{name} is not valid JSON: {cause}: line {line}.") from error
        line += text.count("\n", at, start)
        if isinstance(entry, dict):
            yield line, entry
        else:
            report(f"{name}, line {line}", "each item of the list must be a JSON object")
        line, at, mark = line + text.count("\n", start, end), end + 1, text[end]
    if any(piece.strip() for piece in itertools.chain([text[at:]], pieces)):
        raise DataError(f"{name} is not valid JSON: text follows its list, after line {line}.")


def _is_final(error: Exception, text: str) -> bool:
    """Whether more text could not mend it."""
    if not isinstance(error, json.JSONDecodeError):
        return True
    return error.pos < len(text) - 16 and not error.msg.startswith("Unterminated")


def _after_space(text: str, at: int) -> int:
    return match.end() if (match := _SPACE.match(text, at)) else at


def _spelt(value: object) -> str:
    if isinstance(value, Decimal):
        raise TypeError("it is no text")
    return str(value)


_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_spelt).encode


def json_text(value: Any) -> str:
    """Strict JSON, in which a decimal keeps all its digits and NaN is null."""
    try:
        return _to_json(value)
    except (TypeError, ValueError):
        pass
    if isinstance(value, dict):
        pairs = (f"{_to_json(str(key))}: {json_text(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(json_text, value))}]"
    if isinstance(value, float):  # JSON has no word for infinity, but this reads back as it
        return "null" if math.isnan(value) else "1e999" if value > 0 else "-1e999"
    return f"{value:f}"


def leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    """The values in a JSON document, each with the name of its column."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from leaves(f"{name}.{key}", inner)
    else:
        yield name, value
