"""Which entries are segments of one file."""

import numpy as np
import pyarrow.compute as pc

from wdsload.columns.arrays import hashes
from wdsload.columns.builtin import BuiltInColumn
from wdsload.format.origins import SEGMENT_MARK, SEGMENT_SECONDS
from wdsload.spec.definition import Definition


def file_numbers(definition: Definition) -> np.ndarray:
    """For each entry, a number from 0 that only the segments of its file share.

    The keys tell, since they outlast a rewrite of the shards and no join can hide them.
    """
    count = definition.selection.count
    found = definition.selection.resolve(np.arange(count), 0)
    files = np.arange(count, dtype=np.uint64)
    for at, branch in enumerate(definition.branches):
        own = np.flatnonzero(found.branch == at)
        if len(own) and SEGMENT_SECONDS in branch.indexed().metadata:
            keys = BuiltInColumn("key", branch.indexed()).take(found.number[own])
            files[own] = hashes(pc.replace_substring_regex(keys, rf"{SEGMENT_MARK}\d+$", ""))
    return np.unique(files, return_inverse=True)[1]
