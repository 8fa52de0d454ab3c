"""Make a saved selection in independent tasks, whose results are kept until all are done."""

import contextlib
import functools
import io
import itertools
import logging
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from wdsload.columns.catalog import matcher_of
from wdsload.columns.entries import ENTRIES_AT_ONCE
from wdsload.columns.join.in_use import refuse_idle_lists
from wdsload.columns.join.join import unchecked_join
from wdsload.columns.join.tally import Tally, report
from wdsload.columns.reader.tables import table_files
from wdsload.common.progress import progress_bar
from wdsload.dataset.listing import request_threads
from wdsload.errors import ChangedError, NotFoundError, StorageError
from wdsload.format.file_names import SELECTION_PARTS
from wdsload.pack.tasks import run_tasks
from wdsload.plan.bitmap import BitmapBuilder, Kept
from wdsload.plan.hashing import derive
from wdsload.plan.selection import Everything
from wdsload.select import save
from wdsload.select.counts import warn_if_empty
from wdsload.select.open import open_definition
from wdsload.select.reopen import VERSION
from wdsload.select.table_or_shards import table_or_dataset
from wdsload.spec.definition import Definition
from wdsload.storage import Store, urls
from wdsload.storage.parallel import map_threads
from wdsload.write.folder import Folder

_MOST_TASKS = 4096
TaskResult = dict[str, np.ndarray]


@dataclass(frozen=True)
class SelectRequest:
    """All that a worker needs to build the same joins and conditions."""

    urls: tuple[str, ...]
    split: str | None
    joins: tuple[tuple[str, tuple[tuple[str, str], ...]], ...]  # each table, and its `on`
    conditions: tuple[str, ...]
    tolerated: float | None
    storage_options: Mapping[str, Any] | None = field(compare=False, repr=False)
    run: bytes = field(default_factory=lambda: os.urandom(8), repr=False)  # workers outlive a run


class _SelectState:
    def __init__(self, request: SelectRequest) -> None:
        self.store = Store(request.storage_options)
        definition = open_definition(
            request.urls, self.store, split=request.split, tolerated=request.tolerated
        )
        branches, earlier = definition.branches, len(definition.branches[0].joins)
        for table, on in request.joins:
            source = table_or_dataset(table, branches[0])
            branches = unchecked_join(branches, source, dict(on))
        self.definition = definition = replace(definition, branches=branches)
        self.dataset, self.joins = branches[0].indexed(), branches[0].joins
        self.tallies = [Tally(join) for join in self.joins[earlier:]]
        self.conditions = []
        for text in request.conditions:
            from wdsload.select.where import Condition  # which needs DuckDB

            self.conditions.append(Condition(definition, text))
        sources = []
        for join in self.joins:
            if isinstance(join.other, Definition):
                sources.append(join.other.selection.identity)
            elif isinstance(join.other, tuple) and not matcher_of(join).is_per_shard:
                with contextlib.suppress(NotFoundError):  # an error only if a column needs it
                    sources.append(self.versions(table_files(self.store, join.other)))
        self.identity = derive(VERSION, definition.selection.identity, repr(request), *sources)

    def versions(self, files: list[str]) -> int:
        return derive(*map(str, map_threads(self.store.stat, files, request_threads(files))))


@functools.lru_cache(maxsize=1)
def _prepared(request: SelectRequest) -> _SelectState:
    """Once in each process. Forked workers inherit it, with the tables that it has read."""
    return _SelectState(request)


class _SelectTask(NamedTuple):
    request: SelectRequest
    identity: int
    entries: range
    url: str  # of its result
    was_done: bool


def select(
    request: SelectRequest, out: str, workers: int | None, ray: str | None
) -> tuple[int, int]:
    """Returns how many samples were kept, and out of how many."""
    prepared = _prepared(request)
    store, definition = prepared.store, prepared.definition
    save.check_can_be_saved(definition)
    out = save.destination(store, out)
    Folder(store, out).require_replacing()
    folder, parent = urls.join(out, SELECTION_PARTS), definition.selection
    stored, tasks = _listed(store, folder), []
    for stretch in _stretches(definition):
        url = urls.join(folder, f"{prepared.identity:016x}-{stretch.start}-{stretch.stop}.npz")
        tasks.append(_SelectTask(request, prepared.identity, stretch, url, url in stored))
    if done := sum(task.was_done for task in tasks):
        logging.getLogger("wdsload").info("continuing: %d of %d parts exist", done, len(tasks))

    kept = BitmapBuilder(parent.count)
    # The first runs here, so that a mistake shows at once.
    parts = itertools.chain(
        map(_run, tasks[:1]), run_tasks(_run, tasks[1:], workers=workers, ray=ray)
    )
    with progress_bar("selecting", parent.count, "sample") as bar:
        for task, part in zip(tasks, parts, strict=True):
            entries = np.arange(task.entries.start, task.entries.stop)
            kept.add(entries[part["kept"]])
            numbers = parent.resolve(entries, 0).number
            for at, tally in enumerate(prepared.tallies):
                tally.add(numbers, part[f"rows{at}"])
            bar.update(len(entries))
    for tally in prepared.tallies:
        report(definition, [tally])
    refuse_idle_lists(definition)
    chosen = Kept(parent, kept.finish()) if request.conditions else parent
    warn_if_empty("--where", chosen, parent)
    numbered = kept if request.conditions and isinstance(parent, Everything) else None
    save.save(replace(definition, selection=chosen), out, numbered)
    try:
        _remove_parts(store, folder)
    except StorageError as error:
        logging.getLogger("wdsload").warning(
            "The selection is saved, but its parts stay: %s", error
        )
    return chosen.count, parent.count


def _stretches(definition: Definition) -> list[range]:
    """Of entries: a shard each, or a few where there are very many."""
    count, starts = definition.selection.count, definition.branches[0].indexed().starts
    firsts = starts[:: len(starts) // _MOST_TASKS + 1].tolist()
    if not isinstance(definition.selection, Everything):
        firsts = [*range(0, count, ENTRIES_AT_ONCE)]
    return [range(*pair) for pair in itertools.pairwise(sorted({*firsts, count}))]


def _run(task: _SelectTask) -> TaskResult:
    prepared = _prepared(task.request)
    if prepared.identity != task.identity:
        raise ChangedError(
            f"{prepared.dataset.name} or a joined table has changed, or is another on this "
            "machine. Run the command again."
        )
    entries = np.arange(task.entries.start, task.entries.stop)
    numbers = prepared.definition.selection.resolve(entries, 0).number
    shards = np.unique(prepared.dataset.starts.searchsorted(numbers, "right") - 1).tolist()
    beside = [each for each in map(matcher_of, prepared.joins) if each.is_per_shard]
    version = 0
    with contextlib.suppress(NotFoundError):  # the join itself says it better
        version = prepared.versions([each.table_url(shard) for each in beside for shard in shards])
    if task.was_done and (part := _load(prepared.store, task.url)) and part["version"] == version:
        return part

    part = {f"rows{at}": tally.evidence(numbers) for at, tally in enumerate(prepared.tallies)}
    part |= {"version": np.array(version, np.uint64), "kept": np.zeros(len(entries), bool)}
    for first in range(0, len(entries), ENTRIES_AT_ONCE):
        left = entries[first : first + ENTRIES_AT_ONCE]
        for condition in prepared.conditions:
            left = condition.holds(left) if len(left) else left
        part["kept"][left - task.entries.start] = True
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, values in part.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)
    prepared.store.write(task.url, file.getvalue())
    return part


def _load(store: Store, url: str) -> TaskResult | None:
    try:
        with np.load(io.BytesIO(store.read(url)), allow_pickle=False) as archive:
            return dict(archive)
    except (NotFoundError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return None


def _listed(store: Store, folder: str) -> set[str]:
    try:
        return set(store.list(folder))
    except NotFoundError:
        return set()


def _remove_parts(store: Store, folder: str) -> None:
    parts = [url for url in _listed(store, folder) if url.endswith((".npz", ".partial"))]
    map_threads(store.remove, parts, request_threads([folder]))
    if path := urls.local_path(folder):
        with contextlib.suppress(OSError):
            os.rmdir(path)
