"""Read text files as people save them. An error gives the cause; the caller knows the place."""

import codecs
import difflib
import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.pack.items import read_file
from wdsload.pack.problems import Problems

log = logging.getLogger("wdsload")

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
_MOST_NAMED = 5


class NotUtf8Error(DataError):
    """A text file is in an encoding that it does not announce."""


def read_text(path: Path) -> str:
    return decode_text(read_file(path)[0])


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


def read_document(path: Path) -> str:
    """`read_text` for a file that the whole source depends on. The error names it."""
    if not path.exists():
        raise NotFoundError(f"{path}: there is no such file.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder, but a file is needed here.")
    try:
        return read_text(path)
    except DataError as error:
        raise DataError(f"{path}: {error}.") from error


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


def read_json(path: Path) -> dict[str, Any]:
    """The one object that a file holds."""
    text = read_document(path)
    try:
        document = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise DataError(f"{path} must hold one JSON object, not a {type(document).__name__}.")
    return document


def json_lines(path: Path, problems: Problems) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object. Other lines go to `problems`."""
    for number, line in numbered_lines(read_document(path)):
        try:
            entry = parse_json(line.lstrip("\ufeff"))  # joined files keep their marks
            if not isinstance(entry, dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            problems.add(f"{path}, line {number}", f"a line must be one JSON object: {cause}")
        else:
            yield number, entry


def find_path(written: str, folders: Sequence[Path]) -> Path | None:
    """Find a path that a person wrote, trying a relative one against each folder in turn."""
    typed = os.path.expanduser(written.strip())
    slashed = typed.replace("\\", "/")
    accents = (unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    for spelling in dict.fromkeys((written, typed, slashed, *accents)):
        for folder in folders:
            if spelling and os.path.exists(folder / spelling):
                return folder / spelling
    return None


def extension(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(path)[1][1:].lower()


def report_left_out(place: object, reason: str, names: Sequence[object]) -> None:
    """Count what is no sample and no fault either, so that nothing vanishes unexplained."""
    if names:
        log.warning("%s: left out %s %s: %s", place, f"{len(names):,}", reason, some(names))


def report_empty(what: str, names: Sequence[object], total: int) -> None:
    """An empty caption is allowed, but a model that is trained on it learns no text."""
    if names:
        share = "all" if len(names) == total else f"{len(names):,}"
        log.warning("an empty %s for %s of the images: %s", what, share, some(names))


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


def refuse_all(title: str, faults: Sequence[str]) -> None:
    """Raise one error for all the faults of a file that `--on-error skip` cannot step over."""
    if faults:
        raise DataError(f"{title}, so nothing was written:\n  " + "\n  ".join(faults))
