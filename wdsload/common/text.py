"""Text and JSON from the bytes of a file that a person saved."""

import codecs
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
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
    text = text.lstrip("\ufeff").replace("\r\n", "\n")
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


def json_objects(name: object, text: str, report: Report) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object. Other lines go to `report`."""
    for number, line in numbered_lines(text):
        try:
            entry = parse_json(line.lstrip("\ufeff"))  # joined files keep their marks
            if not isinstance(entry, dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            report(f"{name}, line {number}", f"a line must be one JSON object: {cause}")
        else:
            yield number, entry


def json_records(name: object, text: str, report: Report) -> Iterator[tuple[int, dict[str, Any]]]:
    """`json_objects`, for a table that may also be written as one list of them."""
    if not re.match(r"\s*\[\s*[]{]", text):
        yield from json_objects(name, text, report)
        return
    try:
        entries = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is not valid JSON: {error}.") from error
    line, counted, at = 1, 0, text.index("[") + 1
    for entry in entries:
        at = _after_space(text, at)
        line, counted = line + text.count("\n", counted, at), at
        if isinstance(entry, dict):
            yield line, entry
        else:
            report(f"{name}, line {line}", "each item of the list must be a JSON object")
        at = _after_space(text, _JSON.raw_decode(text, at)[1]) + 1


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
