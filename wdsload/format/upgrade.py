"""Turn what earlier releases stored into today's form, as plain data.

Where old data must go on behaving as it did, a function here gives the flag that says so.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from wdsload.format.checked_json import is_sealed, unseal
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


def journal(
    data: bytes, names: Callable[[], Collection[str] | None], read: Callable[[str], bytes | None]
) -> Document:
    """`names` and `read` give the files of the journal's folder."""
    document = unseal(data) if data else {}
    if not is_journal_1(data):
        return document
    return {"version": 2, "writes": _writes_of_journal_1(document, names() or (), read)}


def is_journal_1(data: bytes) -> bool:
    """A ShardWriter left it empty, and a pack wrote no checksum."""
    return not is_sealed(data)


def _writes_of_journal_1(
    document: Document, names: Collection[str], read: Callable[[str], bytes | None]
) -> list[Document]:
    """A pack listed its own files; a ShardWriter left a receipt."""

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


def state_marks(state: Mapping[str, Any], sizes: Sequence[int], length: int) -> dict[str, str]:
    """The `step` and `since` that version 1 lacks. Its earlier epochs count as whole.

    `sizes` and `length` are the loader's global batch sizes and the steps of its epoch.
    """
    if state["version"] > 1:
        return {}
    epoch, history = state["epoch"], state["history"]
    step = epoch * length + sum(steps for _, steps in history)
    since = [0, 0, [], history[0][0] if history else sizes]
    if len(history) > 1:
        last_sizes, last_steps = history[-1]
        since = [step - last_steps, epoch, history[:-1], last_sizes]
    return {"order": "runs", "step": str(step), "since": json.dumps(since, default=int)}


def keeps_debts(marks: Mapping[str, str]) -> bool:
    """Whether a change of a blend carries over what is owed. Without the mark, it starts level."""
    return "debts" in marks
