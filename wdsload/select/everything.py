"""The selection that a pipeline begins with."""

from wdsload.dataset.dataset import Dataset
from wdsload.dataset.streams import Streams
from wdsload.plan.hashing import derive
from wdsload.plan.selection import Everything, Selection
from wdsload.storage.urls import basename


def everything(dataset: Dataset | Streams) -> Selection:
    if isinstance(dataset, Dataset):
        return Everything(dataset.count, dataset.nbytes, dataset.fingerprint)
    # The contents are unknown, and a moved copy is the same data, so only names can tell.
    fingerprint = derive(*map(basename, dataset.urls), *(dataset.counts or ()))
    return Everything(dataset.total or 0, 0, f"streams {fingerprint}")
