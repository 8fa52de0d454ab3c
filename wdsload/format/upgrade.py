"""Turn what earlier releases stored into today's form, as plain data.

Where old data must go on behaving as it did, a function here gives the flag that says so.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from wdsload.format.index import INDEX_SUFFIX

Document = dict[str, Any]

_SCATTERED_LOSS = ": its fields lie apart"
_WRITER_RECEIPT = re.compile(r"\.wdsload-(.+)-\d+\.json")
# In the CSV files that a selection of 6625870 joins,
# "NA" was text, "nan" a float and "+4412345678" a number, and "0,5" a fraction in any file.
_FIRST_FORMS = {"GAP": "TEXT", "NAN": "POINT", "PHONE": "LONG_WHOLE"}


def split(stored: Document) -> Document:
    """A split of a manifest, or of a list in an `index_dir`.

    The first release left out samples whose fields lie apart, and said so only in a loss's text.
    """
    lacks_scattered = any(_SCATTERED_LOSS in loss for loss in stored.get("losses", []))
    return {"lacks_scattered": lacks_scattered} | stored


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


def cell_rules_of(join: Mapping[str, Any]) -> Any:
    return join.get("cell_rules", 1)


def defined_columns_of(selection: Mapping[str, Any]) -> Any:
    """A saved selection of version 1 has none."""
    return selection.get("defined", [])


def upgraded_forms(forms: Iterable[str], cell_rules: int) -> list[str]:
    """The forms of cells that give a column the type that `forms` had under these rules."""
    if cell_rules > 1:
        return list(forms)
    return [_FIRST_FORMS.get(form, form) for form in forms if form != "AMONG_COMMAS"]


def steps_of_version_1(
    epoch: int, history: Sequence[tuple[Sequence[int], int]], sizes: Sequence[int], length: int
) -> tuple[int, list[Any]]:
    """A state's `step` and `since`. Version 1 counts no steps, so earlier epochs count as whole.

    `sizes` and `length` are the loader's global batch sizes and the steps of its epoch.
    """
    step = epoch * length + sum(steps for _, steps in history)
    if len(history) > 1:
        last_sizes, last_steps = history[-1]
        return step, [step - last_steps, epoch, history[:-1], last_sizes]
    return step, [0, 0, [], history[0][0] if history else sizes]


def keeps_debts(marks: Mapping[str, str]) -> bool:
    """Whether a change of a blend carries over what is owed. Without the mark, it starts level."""
    return "debts" in marks
