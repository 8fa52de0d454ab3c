"""`save`: store which samples a pipeline has and its columns. The document is written last."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from wdsload.columns.join.in_use import refuse_idle_lists
from wdsload.dataset import discover
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format import bitmap_file, manifest
from wdsload.format.file_names import SELECTION_NAME, is_tar_name
from wdsload.plan.bitmap import BitmapBuilder
from wdsload.plan.selection import Selection
from wdsload.select.counts import check_listable
from wdsload.select.reopen import VERSION, SavedSelection
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Defined, Definition, Join
from wdsload.storage import Store, urls
from wdsload.write import journal, published
from wdsload.write.folder import Folder
from wdsload.write.journal import OpenWrite
from wdsload.write.transaction import Change, Transaction

if TYPE_CHECKING:
    import pyarrow

_ENTRIES_AT_ONCE = 2**20


def save(
    definition: Definition, given: str | os.PathLike[str], bitmap: BitmapBuilder | None = None
) -> None:
    """`bitmap` holds the numbers of the definition's samples, if the caller has it already."""
    check_order("save", definition)
    refuse_idle_lists(definition)
    store = definition.branches[0].indexed().store
    folder, files = destination(store, given), dict[str, bytes]()
    document = {"selection_version": VERSION, **_described(definition, files, bitmap)}
    text = json.dumps(document, indent=1) + "\n"
    transaction = Transaction(folder, store.options, OpenWrite("save"))

    def change() -> Change:
        """The files of an earlier selection stay, for the jobs that are reading it."""
        destination(store, folder)
        with contextlib.suppress(DataError):
            file = discover.find_selection(store, folder)
            earlier = file and SavedSelection(store, *file)
            if earlier and earlier.document.get("identity") != document["identity"]:
                logging.getLogger("wdsload").warning(
                    "%s held another selection, which is replaced. States of that one do not fit "
                    "this.",
                    urls.redact(folder),
                )
        return Change(SELECTION_NAME, text.encode(), files)

    with contextlib.closing(transaction):
        transaction.commit(change)


def destination(store: Store, given: str | os.PathLike[str]) -> str:
    """The folder's URL. `open` would not look for a selection in a folder that has shards."""
    folder, *others = urls.expand(given)
    try:
        has_shards = bool(
            manifest.find(store, folder)[0]
            or published.tars_in(store, folder)[0]
            or any(write.first for write in journal.read(Folder(store, folder)))
        )
    except NotFoundError:
        has_shards = False
    if has_shards or others or urls.is_glob(folder) or is_tar_name(folder):
        raise UsageError(
            f"{urls.redact(folder)} holds or names shards. Save a selection in a folder of its own."
        )
    return folder


def check_can_be_saved(definition: Definition) -> None:
    selection, (branch, *others) = definition.selection, definition.branches
    has_variants = selection.count and selection.resolve(np.arange(1), 0).variant is not None
    if others or selection.moves or has_variants or definition.blend or definition.packs:
        raise UsageError(
            "save stores fixed samples of one dataset. Save before mix, blend, balance, weighted, "
            "expand or pack_sequences, and call those after opening it."
        )
    assert branch.opening is not None
    tables = [url for join in branch.joins if isinstance(join.other, tuple) for url in join.other]
    for url in (*branch.opening.urls, branch.opening.index_dir or "", *tables):
        if urls.is_pipe(url) or urls.redact(url) != url:
            raise UsageError(
                f"A selection names its sources, but {urls.redact(url)} is a command or may hold "
                "a secret. Open it by a plain URL, with any credentials in storage_options."
            )


def _described(
    definition: Definition, files: dict[str, bytes], bitmap: BitmapBuilder | None = None
) -> dict[str, Any]:
    check_can_be_saved(definition)
    selection, (branch,) = definition.selection, definition.branches
    dataset, opening = branch.indexed(), branch.opening
    assert opening is not None
    described: dict[str, Any] = {
        "source": opening._asdict()
        | {"shards": dataset.shard_count, "fingerprint": dataset.fingerprint},
        "count": selection.count,
        "identity": f"{selection.identity:016x}",
        "distinct": selection.distinct,
        "nbytes": selection.nbytes,
        "joins": [
            {"on": join.on, "cell_rules": join.cell_rules, **_joined(join, files)}
            for join in branch.joins
        ],
        "defined": [_defined(each, files) for each in branch.defined],
    }
    if not selection.is_ascending:
        check_listable("save, of samples that are out of order or repeated,", selection)
        numbers = selection.resolve(np.arange(selection.count), 0).number
        return described | {"list": _added(files, numbers.astype("<i8").tobytes(), "list")}
    bitmap = bitmap or _bitmap(selection, dataset.count)
    data, checksum = bitmap_file.encode(bitmap)
    file = _added(files, data, "bits") | {"checksum": checksum, "digest": bitmap.digest}
    return described | {"bitmap": file}


def _bitmap(selection: Selection, limit: int) -> BitmapBuilder:
    bitmap = BitmapBuilder(limit)
    for first in range(0, selection.count, _ENTRIES_AT_ONCE):
        entries = np.arange(first, min(first + _ENTRIES_AT_ONCE, selection.count))
        bitmap.add(selection.resolve(entries, 0).number)
    return bitmap.finish()


def _joined(join: Join, files: dict[str, bytes]) -> dict[str, Sequence[str] | dict[str, Any]]:
    if isinstance(join.other, Definition):
        return {"pipeline": _described(join.other, files)}
    if isinstance(join.other, tuple):
        from wdsload.columns.catalog import matcher_of

        with contextlib.suppress(NotFoundError):
            return {"urls": join.other, "columns": matcher_of(join).names}
        return {"urls": join.other}
    return {"table": _added_table(files, join.other)}


def _defined(defined: Defined, files: dict[str, bytes]) -> dict[str, Any]:
    import pyarrow

    numbers = {} if defined.numbers is None else {"index": defined.numbers}
    table = _added_table(files, pyarrow.table({"value": defined.values, **numbers}))
    return {"name": defined.name, "joins": defined.joins, "table": table}


def _added_table(files: dict[str, bytes], table: "pyarrow.Table") -> dict[str, str]:
    import pyarrow.parquet

    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    return _added(files, sink.getvalue().to_pybytes(), "parquet")


def _added(files: dict[str, bytes], data: bytes, extension: str) -> dict[str, str]:
    """Named by content, so that a job which reads an earlier selection is not disturbed."""
    checksum = xxhash.xxh64_hexdigest(data)
    files[f"{checksum}.{extension}"] = data
    return {"file": f"{checksum}.{extension}", "checksum": checksum}
