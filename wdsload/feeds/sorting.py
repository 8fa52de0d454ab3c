"""Notice data that is stored by class in stretches too long for the default shuffle."""

import logging

import numpy as np

from wdsload.feeds.samples import Samples

ENOUGH_ROWS = 256


def warn_if_sorted(samples: Samples, branch: int, name: str, run: int) -> None:
    """Equal labels have equal checksums, so the index tells, and no sample is read."""
    if run <= 1 or "cls" not in samples.fields[branch]:
        return
    own = samples[samples.info["branch"] == branch]
    is_label = (own.chosen == samples.fields[branch].index("cls")) & (own.cells["size"] >= 0)
    rows, slots = is_label.nonzero()
    numbers, firsts = np.unique(own.info["number"][rows], return_index=True)
    labels = own.cells["checksum"][rows, slots][firsts]
    distances = np.diff(numbers)
    is_near = distances < 2 * run
    if np.count_nonzero(is_near) < ENOUGH_ROWS // 4:
        return
    changes = np.count_nonzero(labels[1:][is_near] != labels[:-1][is_near])
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    by_chance = (1 - (shares**2).sum()) * np.count_nonzero(is_near)
    if changes * run < distances[is_near].sum() and by_chance > 4 * changes + 8:
        logging.getLogger("wdsload").warning(
            "%s is stored by class, and a class outlasts the %d neighbours that shuffle() moves "
            "together, so consecutive batches have the same labels. Repack it in a random order, "
            "as `wdsload pack` does, or pass shuffle(run=1), which costs up to a read a sample.",
            *(name, run),
        )
