"""Tell whether data is stored by class. Equal labels have equal checksums, so no sample is read."""

from collections.abc import Sequence

import numpy as np

from wdsload.dataset.dataset import Dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.runs import RunLimit, class_limit
from wdsload.plan.selection import Selection
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

# These decide the order.
_GLANCES, _NEIGHBOURS = 4, 16
_PAIRS = 256

_MANY_READERS = 2**20  # so that only the needed pages of a remote index are fetched


def limit_of_classes(
    selection: Selection, datasets: Sequence[Dataset], run: int, lanes: int
) -> RunLimit | None:
    """None unless a class of `cls` outlasts a run. It follows from the data and `lanes` alone."""
    labelled = [dataset for dataset in datasets if "cls" in dataset.fields]
    if not labelled or selection.count <= max(run, _NEIGHBOURS):
        return None
    # A glance settles it for data in a random order, which must start at once.
    near = _labels(selection, datasets, _GLANCES, np.arange(_NEIGHBOURS))
    if (near[:, 1:] == near[:, :-1]).mean(1).max() < 0.8:
        return None
    pairs = _labels(selection, datasets, _PAIRS, np.array([0, run // 2]))
    alike = np.count_nonzero(pairs[:, 0] == pairs[:, 1])
    counts = np.unique(pairs, return_counts=True)[1]
    strangers = (counts * (counts - 1)).sum() - 2 * alike
    by_chance = max(strangers, 1) / (pairs.size * (pairs.size - 2))
    if alike / _PAIRS <= (1 + by_chance) / 2:
        return None
    return class_limit(labelled[0].name if len(datasets) == 1 else "This mix", 1 / by_chance, lanes)


def _labels(
    selection: Selection, datasets: Sequence[Dataset], places: int, offsets: np.ndarray
) -> np.ndarray:
    """[places, offsets]: a hash of the label at these offsets from some fixed places."""
    room = np.uint64(selection.count - int(offsets[-1]))
    firsts = (scramble(np.arange(places), derive("classes")) % room).astype(np.int64)
    found = selection.resolve((firsts[:, None] + offsets).ravel(), 0)
    labels = np.arange(len(found.number), dtype=np.uint64)  # no label is like no other

    def look_up(branch: int) -> None:
        if "cls" in (dataset := datasets[branch]).fields:
            own = np.flatnonzero(found.branch == branch)
            rows = DatasetReader(dataset).rows(found.number[own], readers=_MANY_READERS)
            cells = rows.cells[:, dataset.fields.index("cls")]
            labels[own] = np.where(cells["size"] >= 0, cells["checksum"], labels[own])

    map_threads(look_up, np.unique(found.branch).tolist(), MAX_REQUESTS)
    return labels.reshape(places, -1)
