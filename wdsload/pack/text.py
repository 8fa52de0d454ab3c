"""Read text files as people save them. An error gives the cause; the caller knows the place."""

import codecs
import difflib
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.pack.items import read_file

log = logging.getLogger("wdsload")

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
_MOST_NAMED = 10


def read_text(path: Path, *, fallback: str | None = None) -> str:
    return decode_text(read_file(path)[0], fallback=fallback)


def decode_text(data: bytes, *, fallback: str | None = None) -> str:
    """Decode UTF-8, or what a byte-order mark announces, or else `fallback`. Lines end in LF."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if fallback is None or encoding != "UTF-8":
            line = data.count(b"\n", 0, error.start) + 1
            raise DataError(
                f"line {line} is not {encoding} (byte 0x{data[error.start]:02x}). "
                "Save the file as UTF-8"
            ) from error
        text = data.removeprefix(codecs.BOM_UTF8).decode(fallback)
    if "\0" in text:
        raise DataError("it holds NUL bytes, as binary files and UTF-16 do. Save it as UTF-8 text")
    text = text.lstrip("\ufeff").replace("\r\n", "\n")
    # Where LF is in use a lone CR is content: im2latex has some inside its formulas.
    return text if "\n" in text else text.replace("\r", "\n")


def read_document(path: Path, *, fallback: str | None = None) -> str:
    """`read_text` for a file that the whole source depends on. The error names it."""
    if not path.exists():
        raise NotFoundError(f"{path}: there is no such file.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder, but a file is needed here.")
    try:
        return read_text(path, fallback=fallback)
    except DataError as error:
        raise DataError(f"{path}: {error}.") from error


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers from 1."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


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
        shown = ", ".join(str(name) for name in names[:_MOST_NAMED])
        more = ", ..." if len(names) > _MOST_NAMED else ""
        log.warning("%s: left out %s %s: %s%s", place, f"{len(names):,}", reason, shown, more)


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
