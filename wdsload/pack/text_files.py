"""Read text files as people save them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wdsload.common.text import decode_text, json_records, parse_json
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.pack.files import read_file
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.storage import Store, urls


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
    return _one_object(path, read_document(path))


def read_json_at(place: str, options: PackOptions) -> dict[str, Any]:
    """As `read_json`, of a path or a URL."""
    if (path := urls.local_path(place)) is not None:
        return read_json(Path(path))
    with contextlib.closing(Store(options.storage_options)) as store:
        data = store.read(place)
    try:
        text = decode_text(data)
    except DataError as error:
        raise DataError(f"{urls.redact(place)}: {error}.") from error
    return _one_object(urls.redact(place), text)


def _one_object(path: object, text: str) -> dict[str, Any]:
    try:
        document = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise DataError(f"{path} must hold one JSON object, not a {type(document).__name__}.")
    return document


def json_lines(path: Path, problems: Problems) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line, also from one list of them. Other lines go to `problems`."""
    return json_records(path, [read_document(path)], problems.add)
