"""The names by which tars and saved selections are known in a folder."""

import re

from wdsload.storage import urls

SELECTION_NAME = "selection.json"
SELECTION_PARTS = "selection.parts"  # the folder of an unfinished `wdsload select`

_TAR_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))", re.IGNORECASE | re.S)
_NUMBERED = re.compile(r"[^.]*\d\.t.*", re.IGNORECASE)
_NUMBER = re.compile(r"\d+(?=\.)")


def is_tar_name(url: str) -> bool:
    return bool(_TAR_NAME.fullmatch(urls.basename(url)))


def is_numbered_tar(name: str) -> bool:
    """As shards are. An archive such as backup.tar is no shard."""
    return bool(_NUMBERED.fullmatch(name))


def series_of_shards(names: set[str]) -> set[str]:
    """The tars that count from 0. train2017.tar may be someone's only copy of an archive."""
    tars = filter(is_numbered_tar, filter(is_tar_name, names))
    return {tar for tar in tars if _NUMBER.sub(lambda n: "0" * len(n[0]), tar, 1) in names}
