"""The names by which tars and saved selections are known in a folder."""

import re

from wdsload.storage import urls

SELECTION_NAME = "selection.json"
SELECTION_PARTS = "selection.parts"  # the folder of an unfinished `wdsload select`

_TAR_NAME = re.compile(r"[^.].*\.(tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz|zst))", re.IGNORECASE | re.S)
_NUMBERED = re.compile(r"[^.]*\d\.t.*", re.IGNORECASE)
_COUNTED = re.compile(r"([^.]*[^.\d])?0\d{2,}\.t.*", re.IGNORECASE)


def is_tar_name(url: str) -> bool:
    return bool(_TAR_NAME.fullmatch(urls.basename(url)))


def is_numbered_tar(name: str) -> bool:
    """As shards are. An archive such as backup.tar is no shard."""
    return bool(_NUMBERED.fullmatch(name))


def is_surely_a_shard(name: str) -> bool:
    """Its number is padded with zeros. train2017.tar may be someone's only copy of an archive."""
    return is_tar_name(name) and bool(_COUNTED.fullmatch(name))
