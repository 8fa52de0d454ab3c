"""Turn a journal of version 1 into today's."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from wdsload.format.index import INDEX_SUFFIX

_WRITER_RECEIPT = re.compile(r"\.wdsload-(.+)-\d+\.json")


def writes_of_journal_1(
    document: dict[str, Any], names: Collection[str], read: Callable[[str], bytes | None]
) -> list[dict[str, Any]]:
    """`names` are the folder's files. A pack listed its own; a ShardWriter left a receipt."""

    def with_files(writer: str, made: list[str], **more: Any) -> dict[str, Any]:
        # Such a write vouched for a tar only by the index that it put beside it.
        tars = [name for name in made if name + INDEX_SUFFIX in names]
        files = {name for name in made if not name.endswith(".tar")}
        files |= {each for n in tars for each in (n, n + INDEX_SUFFIX, f".wdsload-{n}.receipt")}
        return {"writer": writer, "id": "", "began": 0, "files": sorted(files), **more}

    if "pack" in document:
        return [with_files("pack", document["pack"])]
    writes = []
    for name in sorted(names):
        if (match := _WRITER_RECEIPT.fullmatch(name)) and (data := read(name)):
            shard = re.compile(rf"{re.escape(match[1])}-(?:rank\d{{5,}}-)?(\d{{6,}})\.tar")
            first = int(json.loads(data)["first"])
            made = [n for n in names if (found := shard.fullmatch(n)) and int(found[1]) >= first]
            writes.append(with_files("ShardWriter", made, split=match[1], id=name))
    return writes
