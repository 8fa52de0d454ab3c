"""How a tar member's name gives a sample's key and a field, by webdataset's convention."""

import re

# webdataset adds these to each sample that it reads. They are never data.
ADDED_FIELDS = frozenset({"__key__", "__url__", "__local_path__"})

_METADATA = re.compile(r"__[^/]*__($|/)")


def split_name(name: str) -> tuple[str, str] | None:
    """The key and the field, or None for a member that belongs to no sample."""
    start = name.rfind("/") + 1
    dot = name.find(".", start)
    if dot <= start or (name.startswith("__") and _METADATA.match(name)):
        return None
    field = name[dot + 1 :].lower()
    return None if field in ADDED_FIELDS else (name[:dot], field)
