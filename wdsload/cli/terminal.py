"""Print text that came from a dataset without letting it control the terminal."""

import json
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of emoji and of Persian


def printable(text: str, *, keep_lines: bool = False) -> str:
    """`text` with control characters, and bytes that are not UTF-8, spelt out as escapes."""
    if text.isprintable():
        return text
    kept = _JOINERS + "\n" * keep_lines
    return "".join(
        c if c.isprintable() or c in kept or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
        for c in text
    )


def say(line: str = "") -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def say_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def say_table(rows: Sequence[Sequence[str]], align: str, indent: str = "  ") -> None:
    """Print columns. `align` has a "<" or ">" for each."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, align, widths, strict=False)
        say(indent + "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: float) -> str:
    if count < 1000:
        return f"{count:.0f} B"
    for unit in "kB", "MB", "GB", "TB", "PB":
        count /= 1000
        if count < 999.95 or unit == "PB":
            break
    return f"{count:.1f} {unit}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
