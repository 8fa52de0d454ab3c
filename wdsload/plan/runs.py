"""The default run of a shuffle. It ignores where the data lies, or ranks could disagree."""

import numpy as np

from wdsload.plan.hashing import scramble
from wdsload.plan.order import FULL_SHUFFLE_BYTES, RUN_BYTES
from wdsload.plan.selection import Selection

_REQUEST_BYTES = 64 * 2**10  # part of the order, so it must not follow the reader's own figure
_REQUESTS_A_RUN = RUN_BYTES // _REQUEST_BYTES
_PAIRS = 64
_MEMBER_PAIRS = 512


def run_of_samples(selection: Selection, stored_bytes: int) -> int:
    """`stored_bytes` is the size of the datasets that `selection` is taken from.

    A small selection of a large dataset is not kept in memory, so a full shuffle pays a request
    for each sample. It gets runs where that adds up, and runs would save more than half.
    """
    is_cheap = min(stored_bytes, selection.distinct * _REQUEST_BYTES) <= FULL_SHUFFLE_BYTES
    if selection.run > 1 or is_cheap or selection.count < 2:
        return selection.run
    size = selection.nbytes / selection.distinct
    entries = np.linspace(0, selection.count - 2, _PAIRS).astype(np.int64)
    steps = selection.resolve(entries + 1, 0).number - selection.resolve(entries, 0).number
    in_runs = size + np.clip((abs(steps) - 1) * size, 0, _REQUEST_BYTES).mean()
    return round(RUN_BYTES / in_runs) if 2 * in_runs < size + _REQUEST_BYTES else 1


def cost_of_gaps(members: np.ndarray, run: int) -> float:
    """What the gaps between these ascending entries add to reading each of them, in entries."""
    if len(members) < 2:
        return 0
    pairs = scramble(np.arange(_MEMBER_PAIRS), 0) % np.uint64(len(members) - 1)
    gaps = members[1:][pairs] - members[pairs] - 1
    costs = np.minimum(gaps * _REQUESTS_A_RUN, min(run, 2**62))  # a state may say any run
    return int(costs.sum()) / _REQUESTS_A_RUN / _MEMBER_PAIRS
