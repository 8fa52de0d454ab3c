"""The default run of a shuffle. It ignores where the data lies, or ranks could disagree."""

import math
from typing import NamedTuple

import numpy as np

from wdsload.plan.hashing import scramble
from wdsload.plan.order import FULL_SHUFFLE_BYTES, RUN_BYTES
from wdsload.plan.selection import Selection

_REQUEST_BYTES = 64 * 2**10  # part of the order, so it must not follow the reader's own figure
_REQUESTS_A_RUN = RUN_BYTES // _REQUEST_BYTES
_PAIRS = 64
_MEMBER_PAIRS = 512

FEW_STEPS = 8  # so many alike in a row do no harm
MANY_STEPS = 100  # in so many, a class or a part should come
_DRAWS_OF_A_CLASS = math.log(10)  # so many are expected when nine classes in ten come
_DRAWS_OF_A_PART = math.log(100)
_PROBES = 2**14
_MOST_REQUESTS = 4  # times those of the run that the size of the data gives


class RunLimit(NamedTuple):
    """The longest run that keeps batches varied."""

    run: int
    problem: str  # of a longer one
    way_out: str


def run_of_samples(selection: Selection, stored_bytes: int) -> int:
    """`stored_bytes` is the size of the datasets that `selection` is taken from.

    A small selection of a large dataset is not kept in memory, so a full shuffle pays a request
    for each sample. It gets runs where that adds up, and runs would save more than half.
    """
    is_cheap = min(stored_bytes, selection.distinct * _REQUEST_BYTES) <= FULL_SHUFFLE_BYTES
    if selection.run > 1 or is_cheap or selection.count < 2:
        return selection.run
    size = selection.nbytes / selection.distinct
    in_runs = size + np.clip(_gap_bytes(selection, _PAIRS), 0, _REQUEST_BYTES).mean()
    return round(RUN_BYTES / in_runs) if 2 * in_runs < size + _REQUEST_BYTES else 1


def _gap_bytes(selection: Selection, pairs: int) -> np.ndarray:
    """About what is stored between some entries and the next."""
    entries = np.linspace(0, selection.count - 2, pairs).astype(np.int64)
    steps = selection.resolve(entries + 1, 0).number - selection.resolve(entries, 0).number
    return (abs(steps) - 1) * (selection.nbytes / selection.distinct)


def describe(run: int, is_permuted: bool) -> str:
    order = "a full shuffle" if run == 1 else f"runs of {run:,} neighbours"
    return f"{order}, each permuted" if is_permuted else order


def class_limit(name: str, classes: float, lanes: int) -> RunLimit | None:
    """For data in which each of about so many classes outlasts a run."""
    if (run := _longest(lanes / classes, _DRAWS_OF_A_CLASS)) is None:
        return None
    problem = f"{name} is stored by class, so many batches in a row would keep the same few classes"
    return RunLimit(run, problem, "repack it in a random order, as `wdsload pack` does")


def part_limit(selection: Selection, lanes: int) -> RunLimit | None:
    """For the lightest part of a mix that a full shuffle would not leave out for long either."""
    if selection.branches == 1:
        return None
    entries = np.linspace(0, selection.count - 1, _PROBES, endpoint=False).astype(np.int64)
    rows = np.bincount(selection.resolve(entries, 0).branch) * (lanes / _PROBES)
    rows[rows * MANY_STEPS < _DRAWS_OF_A_PART] = np.inf
    if (run := _longest(rows.min(), _DRAWS_OF_A_PART)) is None:
        return None
    problem = f"Pipeline {rows.argmin()} of this mix would be absent from many batches in a row"
    return RunLimit(run, problem, "use wdsload.blend, which holds the weights at every step")


def _longest(rows: float, draws: float) -> int | None:
    """The run at which what has `rows` rows of an average batch is drawn often enough.

    A row draws anew only when its run ends. None if each single batch has the draws.
    """
    return None if rows >= draws else max(int(rows * MANY_STEPS / draws), FEW_STEPS)


def refusal(limit: RunLimit, run: int, selection: Selection) -> str | None:
    """Why `run` cannot be shortened to the limit unasked, if so."""
    # These take a request in any order.
    apart = (_gap_bytes(selection, _PROBES) > _REQUEST_BYTES).mean()
    times = (apart + (1 - apart) / limit.run) / (apart + (1 - apart) / run)
    if times <= _MOST_REQUESTS:
        return None
    return (
        f"{limit.problem}: each row reads a run of {run:,} neighbours before it moves on. Runs of "
        f"{limit.run} would do, but take {times:.1f} times the requests. To accept that, write "
        f"shuffle(seed, run={limit.run}), or pass that run= to wdsload.timm's create_dataset or "
        f"wdsload.open_clip's get_data. Or {limit.way_out}."
    )


def cost_of_gaps(members: np.ndarray, run: int) -> float:
    """What the gaps between these ascending entries add to reading each of them, in entries."""
    if len(members) < 2:
        return 0
    pairs = scramble(np.arange(_MEMBER_PAIRS), 0) % np.uint64(len(members) - 1)
    gaps = members[1:][pairs] - members[pairs] - 1
    costs = np.minimum(gaps * _REQUESTS_A_RUN, min(run, 2**62))  # a state may say any run
    return int(costs.sum()) / _REQUESTS_A_RUN / _MEMBER_PAIRS
