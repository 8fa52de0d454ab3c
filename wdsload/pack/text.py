"""Read text files as people save them. An error gives the cause; the caller knows the place."""

import difflib
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from wdsload.common.text import decode_text, json_objects, parse_json
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.pack.items import read_file
from wdsload.pack.problems import Problems

log = logging.getLogger("wdsload")

_MOST_NAMED = 5


def read_text(path: Path) -> str:
    return decode_text(read_file(path)[0])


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
    return json_objects(path, read_document(path), problems.add)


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
