"""From entries to rows of the indexes: which samples they are, and where their bytes lie."""

import threading

import numpy as np

from wdsload.columns.join.added_fields import joined_cells
from wdsload.common.lazy import lazy
from wdsload.dataset.reader import DatasetReader
from wdsload.plan.schedule import rows_by_epoch
from wdsload.plan.selection import Resolved, scattered
from wdsload.read.exclusions import Barriers, is_among
from wdsload.read.joined_fields import Attacher, branches_to_read, field_rows
from wdsload.read.local import shard_ids
from wdsload.read.samples import INFO, Samples, fill_slots, scatter
from wdsload.spec.definition import Definition
from wdsload.spec.stages import slots_of
from wdsload.storage.parallel import MAX_REQUESTS, map_threads


class IndexLookup:
    """One definition's indexes, as one of `world` ranks reads them."""

    def __init__(self, definition: Definition, world: int) -> None:
        branches = definition.branches
        self._definition, self._world = definition, world
        self.datasets = [branch.indexed() for branch in branches]
        self.readers = [DatasetReader(dataset) for dataset in self.datasets]
        self.fields = tuple(branch.fields for branch in branches)
        self._slots = [slots_of(branch.stages, branch.fields) for branch in branches]
        self.branches = branches_to_read(branches)
        self.is_joined = len(self.branches) > len(branches)
        self.is_local = all(branch.indexed().is_local for branch in self.branches)
        self._attacher = Attacher(branches)

    def samples(
        self, entries: np.ndarray, epoch: int, later: np.ndarray | int, cancel: threading.Event
    ) -> Samples:
        """Each entry's sample in the epoch `epoch + later`."""
        found = self._resolve(entries, epoch, later)
        if len(self.datasets) == 1:
            samples = self.of_branch(0, found.number, cancel)
        else:

            def part(branch: int) -> tuple[np.ndarray, Samples]:
                rows = np.flatnonzero(found.branch == branch)
                return rows, self.of_branch(branch, found.number[rows], cancel)

            threads = 1 if self.is_local else MAX_REQUESTS
            parts = map_threads(part, np.unique(found.branch).tolist(), threads)
            samples = scatter(parts, len(entries))
        samples.info["entry"], samples.info["epoch"] = entries, later
        samples.variants = found.variant
        samples.attached = self._attacher.values(found.branch, found.number)
        return samples

    def _resolve(self, entries: np.ndarray, epoch: int, epochs: np.ndarray | int) -> Resolved:
        selection = self._definition.selection
        # Buckets were filled with the samples of epoch 0.
        if not selection.moves or self._definition.buckets is not None:
            return selection.resolve(entries, 0)
        by_epoch = rows_by_epoch(epochs)
        parts = ((rows, selection.resolve(entries[rows], epoch + at)) for at, rows in by_epoch)
        return scattered(parts, len(entries))

    def of_branch(self, branch: int, numbers: np.ndarray, cancel: threading.Event) -> Samples:
        samples = self._every_field(branch, numbers, cancel)
        samples.cells, chosen = fill_slots(self._slots[branch], self.fields[branch], samples.cells)
        samples.chosen = chosen
        if samples.origins is not None:
            samples.origins = np.take_along_axis(samples.origins, chosen, 1)
        if excluded := self._definition.excluded:
            samples.info["excluded"] = is_among(numbers, excluded[branch])
            samples.cells["size"][samples.info["excluded"]] = -1
        return samples

    def _every_field(
        self, branch: int, numbers: np.ndarray, cancel: threading.Event | None
    ) -> Samples:
        """With a slot for each of the branch's fields."""
        rows = self.readers[branch].rows(numbers, readers=self._world, cancel=cancel)
        info = np.zeros(len(numbers), INFO)
        info["branch"], info["number"] = branch, numbers
        info["shard"], info["piece"] = rows.shard, -1
        cells, origins = joined_cells(self.branches[branch], numbers, rows, self._world)
        chosen = np.broadcast_to(np.arange(cells.shape[1]), cells.shape)
        return Samples(info, rows.keys, cells, chosen, None, self.fields, origins=origins)

    @lazy
    def barriers(self) -> Barriers | None:
        """At every field of the excluded samples, in joined shards too."""
        places = []
        for branch, numbers in enumerate(self._definition.excluded):
            if len(numbers):
                samples = self._every_field(branch, numbers, None)
                fields = field_rows(samples, *np.nonzero(samples.cells["size"] > 0))
                places.append([shard_ids(fields), fields.cells["offset"][:, 0]])
        return Barriers(*np.concatenate(places, axis=1)) if places else None

    def stored_fields(self, samples: Samples, row: int) -> list[str]:
        branch, numbers = self.branches[samples.info["branch"][row]], samples.info["number"][[row]]
        cells, _ = joined_cells(branch, numbers, DatasetReader(branch.indexed()).rows(numbers))
        return [branch.fields[at] for at in np.flatnonzero(cells["size"][0] >= 0)]
