"""JSON objects that only wdsload writes and reads. A checksum spares checking each value."""

import json
from typing import Any

import xxhash

from wdsload.errors import NotFoundError
from wdsload.storage import Store

_MARK = b'{"checksum": "'
_HEAD = len(_MARK) + 19


def parse_stored(data: bytes) -> Any:
    """Raises ValueError, also for text that is not Unicode."""
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def seal(document: dict[str, Any]) -> bytes:
    rest = json.dumps(document).encode()[1:]
    return _head(rest) + rest


def is_sealed(data: bytes) -> bool:
    return data.startswith(_MARK)


def unseal(data: bytes) -> dict[str, Any]:
    """Raises ValueError if it is damaged. Files of older releases have no checksum."""
    if is_sealed(data) and data[:_HEAD] != _head(data[_HEAD:]):
        raise ValueError("it fails its checksum")
    if not isinstance(document := parse_stored(data), dict):
        raise ValueError("it is not a JSON object")
    document.pop("checksum", None)
    return document


def read_if_there(store: Store, url: str) -> bytes | None:
    try:
        return store.read(url)
    except NotFoundError:
        return None


def read_if_whole(store: Store, url: str) -> dict[str, Any] | None:
    """For work that can be done again, so that a damaged file is as good as none."""
    data = read_if_there(store, url)
    try:
        return None if data is None else unseal(data)
    except ValueError:
        return None


def _head(rest: bytes) -> bytes:
    return b'%s%016x", ' % (_MARK, xxhash.xxh3_64_intdigest(rest))
