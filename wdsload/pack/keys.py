"""Make the keys of samples from the names of their files."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import xxhash

# With a suffix and a field name, a key still fits the 100 bytes of a plain tar header.
_KEY_LENGTH = 64
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


def safe_keys(names: Sequence[str]) -> list[str]:
    """Give each name a short, dot-free ASCII key that is unique even when case is ignored.

    A name's key does not depend on the order of `names`. Equal names are numbered in turn.
    """
    keys = [_plain_key(name) for name in names]
    uses = Counter(key.lower() for key in keys)
    clashing = [row for row, key in enumerate(keys) if uses[key.lower()] > 1]
    numbers: dict[str, int] = {}
    for row in sorted(clashing, key=names.__getitem__):
        stem = keys[row].lower()
        number = numbers[stem] = numbers.get(stem, 0) + 1
        while f"{stem}-{number}" in uses:
            number = numbers[stem] = number + 1
        keys[row] += f"-{number}"
    return keys


def _plain_key(name: str) -> str:
    letters = name
    if not name.isascii():
        name = unicodedata.normalize("NFC", name)  # macOS stores accents apart
        letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    # A leading "-" reads as an option, and webdataset skips names such as "__x__".
    key = _UNSAFE.sub("_", letters).lstrip("_-")
    if key and len(key) <= _KEY_LENGTH and name.isascii():
        return key
    digest = xxhash.xxh32_hexdigest(name.encode("utf-8", "surrogatepass"))
    return f"{key[-_KEY_LENGTH:].lstrip('_-')}-{digest}".lstrip("-")
