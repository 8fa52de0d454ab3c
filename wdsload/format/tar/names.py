"""How a tar member's name gives a sample's key and a field."""

import re

from wdsload.errors import UsageError

# webdataset adds these to each sample that it reads. They are never data.
ADDED_FIELDS = frozenset({"__key__", "__url__", "__local_path__"})

GROUPS = ("first_dot", "last_dot", "folder")  # where a key ends; the first is webdataset's rule

_METADATA = re.compile(r"__[^/]*__($|/)")


def check_group(group: object) -> None:
    if group is not None and group not in GROUPS:
        raise UsageError(f'group is "first_dot", "last_dot" or "folder", not {group!r}.')


def stored_group(group: str | None) -> str | None:
    """webdataset's rule goes without saying in manifests and indexes."""
    return None if group == GROUPS[0] else group


def split_name(name: str, group: str | None = None) -> tuple[str, str] | None:
    """The key and the field, or None for a member that belongs to no sample."""
    start = name.rfind("/") + 1
    if name[start : start + 1] in (".", "") or (name.startswith("__") and _METADATA.match(name)):
        return None
    if group == "folder":
        end = start - 1 if name[:start].strip("./") else -1
    else:
        end = name.rfind(".", start) if group == "last_dot" else name.find(".", start)
    field = name[end + 1 :].lower()
    return None if end < 0 or field in ADDED_FIELDS else (name[:end], field)
