"""Turn an opened split or selection into the items of a pack."""

import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsload.common.progress import progress_bar
from wdsload.common.text import json_text
from wdsload.dataset.origins import origins_of
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import UsageError
from wdsload.job.cores import usable_cores
from wdsload.pack.items import COLUMNS_FIELD, PORTION_BYTES
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.reports import some
from wdsload.pack.shard_cuts import shuffled
from wdsload.pack.sources.shards.records import RecordFiles, StoredRecords, count_repeats
from wdsload.pack.sources.shards.survey import MARK, SampleStretch, Spooling, survey
from wdsload.pack.stored.byte_log import ByteLog
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.pack.tasks import run_tasks
from wdsload.spec.definition import Definition
from wdsload.storage.backend import REQUEST_BYTES
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

log = logging.getLogger("wdsload")

_MOST_PER_STRETCH = 2**15


class SplitSamples:
    """The samples of one split, with the fields and columns that a selection adds."""

    def __init__(self, definition: Definition, remote: RemoteFiles, options: PackOptions) -> None:
        self._selection, (self._branch,) = definition.selection, definition.branches
        self._remote, self._options = remote, options
        self._dataset = self._branch.indexed()
        self._datasets = [self._dataset, *(other.indexed() for _, other in self._branch.partners)]
        self._first_files = np.cumsum([0, *(each.shard_count for each in self._datasets)])
        self._columns = self._added_columns()
        self._origins: dict[int, dict[str, list[Any]]] = {}
        self._sample_bytes = sum(each.nbytes / max(each.count, 1) for each in self._datasets)
        # A compressed shard is read from a copy that only this machine has.
        has_copies = any(
            each.entry(shard)[0].tar_size is not None
            for each in self._datasets
            for shard in range(each.shard_count)
        )
        self._ray = None if has_copies else options.ray
        is_local = all(each.is_local for each in self._datasets)
        is_small = not is_local and self._sample_bytes < REQUEST_BYTES
        self._spools = is_small or self._ray != options.ray

    def checked(self, records: ByteLog, spool: str, problems: Problems) -> StoredRecords:
        """Adds the records to that log. Bad samples go to `problems`, and "skip" drops them."""
        numbers = self._selection.resolve(np.arange(self._selection.count), 0).number
        numbers = np.sort(numbers)
        while True:
            items, bad = self._surveyed(numbers, records, spool, problems)
            if not bad or self._options.on_error == "raise":
                return items
            numbers = np.delete(numbers, bad)  # which changes the order, and so the spooled files
            spool += "again-"

    def _surveyed(
        self, numbers: np.ndarray, records: ByteLog, spool: str, problems: Problems
    ) -> tuple[StoredRecords, list[int]]:
        count, urls = len(numbers), [""] * int(self._first_files[-1])
        bounds, weights = np.zeros(count + 1, np.int64), np.empty((count, 2), np.uint64)
        hashes, bounds[0] = np.empty(count, np.uint64), records.size
        stretches = self._stretches(numbers, urls, spool)
        done, marks, bad, dotted, dotted_count = 0, 0, list[int](), list[str](), 0
        with progress_bar("checking", count, "sample") as bar:
            for found in run_tasks(survey, stretches, workers=self._options.workers, ray=self._ray):
                own = slice(done, done + len(found.numbers))
                bounds[1:][own], hashes[own] = found.numbers.T[:2]
                weights[own] = found.numbers[:, 2:]
                records.add(found.records)
                for row, (place, cause) in found.bad.items():
                    problems.add(place, cause)
                    bad.append(done + row)
                dotted, dotted_count = dotted or found.dotted, dotted_count + len(found.dotted)
                done, marks = own.stop, max(marks, found.marks)
                bar.update(len(found.numbers))
        repeats, mark = count_repeats(hashes), MARK * (marks + 1)
        weights[:, 1] += repeats * np.uint32(len(mark))
        files = RecordFiles(urls, self._remote, mark)
        items = StoredRecords(records, bounds.cumsum(out=bounds), repeats, weights, files)
        if dotted and not bad:
            log.warning("%s key(s) get '_' for their dots: %s", f"{dotted_count:,}", some(dotted))
        if len(again := np.flatnonzero(repeats)) and not bad:
            log.warning(
                "%s sample(s) have the key of an earlier one, so they are numbered: %s",
                *(f"{len(again):,}", some([items[row].key for row in again[:6]])),
            )
        return items, bad

    def _stretches(
        self, numbers: np.ndarray, urls: list[str], spool: str
    ) -> Iterator[SampleStretch]:
        """Fills in `urls` on the way."""
        size = min(_MOST_PER_STRETCH, math.ceil(2 * PORTION_BYTES / max(self._sample_bytes, 1)))
        size = max(1, min(size, -(-len(numbers) // (self._options.workers or usable_cores()))))
        places = shuffled(len(numbers), self._options.seed).argsort() if self._spools else None
        for start in range(0, len(numbers), size):
            own, spooling = numbers[start : start + size], None
            rows = DatasetReader(self._dataset).rows(own)
            cells, files = rows.cells, rows.shard[:, None].repeat(len(self._branch.fields), 1)
            if self._branch.partners:
                from wdsload.columns.join.added_fields import joined_cells

                cells, where = joined_cells(self._branch, own, rows)
                assert where is not None
                joined = self._first_files[where["source"]] + where["shard"]
                files = np.where(where["source"] > 0, joined, files)
            shards = {file: self._shard(file) for file in np.unique(files).tolist()}
            if places is None:
                for file, (url, _) in shards.items():
                    urls[file] = url
            else:
                spooling = Spooling(f"{spool}{start}", len(urls), places[start : start + size])
                urls.append(spooling.url)
            notes = [*zip(*self._paths(own, rows.shard), self._column_values(own), strict=True)]
            fields = self._branch.fields
            yield SampleStretch(
                rows.keys, fields, cells, files, shards, notes, self._remote, spooling
            )

    def _shard(self, file: int) -> tuple[str, str]:
        at = int(self._first_files.searchsorted(file, "right")) - 1
        shard = DatasetReader(self._datasets[at]).shard(file - self._first_files[at])
        return shard.url, shard.name

    def _paths(self, numbers: np.ndarray, shards: np.ndarray) -> list[list[Any]]:
        """The columns `path` and `start`."""
        dataset, known, wanted = self._dataset, self._origins, np.unique(shards).tolist()
        found = map_threads(
            lambda shard: known[shard] if shard in known else origins_of(dataset, shard),
            wanted,
            1 if dataset.is_local else MAX_REQUESTS,
        )
        self._origins = dict(zip(wanted, found, strict=True))
        blocks = [*map(self._origins.__getitem__, shards.tolist())]
        places = [*zip(blocks, (numbers - dataset.starts[shards]).tolist(), strict=True)]
        return [
            [block[name][row] if name in block else None for block, row in places]
            for name in ("path", "start")
        ]

    def _added_columns(self) -> dict[str, Any]:
        branch = self._branch
        if not branch.defined and not branch.joins:
            return {}
        from wdsload.columns.catalog import Catalog  # which imports pyarrow

        catalog = Catalog(branch)
        names = dict.fromkeys([*catalog.joined_names(), *catalog.defined_names()])
        if names and COLUMNS_FIELD in branch.fields:
            raise UsageError(
                f"The selection's columns ({some([*names])}) would be stored as {COLUMNS_FIELD}, "
                "which its samples have already. Save it without them, and join them afterwards."
            )
        if names:
            log.warning(
                "the selection's columns %s go into the field %s, and are then called as in %s.%s",
                *(some([*names]), COLUMNS_FIELD, COLUMNS_FIELD, next(iter(names))),
            )
        return {name: catalog[name] for name in names}

    def _column_values(self, numbers: np.ndarray) -> Iterator[bytes | None]:
        if not self._columns:
            return itertools.repeat(None, len(numbers))
        rows = zip(*(column.values(numbers) for column in self._columns.values()), strict=True)
        return (json_text(dict(zip(self._columns, row, strict=True))).encode() for row in rows)
