"""Read what a batched pipeline yields."""

import numpy as np


def batches(pipeline, **options):
    with pipeline.load(**{"workers": 0, **options}) as loader:
        return list(loader)


def column(pipeline, name, **options):
    """One value per row, over a whole epoch."""
    return [value for batch in batches(pipeline, **options) for value in batch[name]]


def area_average(image, size):
    """Cut each pixel into as many parts as there are outputs, and take plain means of those."""
    levels = np.asarray(image)
    for count in size[::-1]:
        owners = np.arange(len(levels)).repeat(count).reshape(count, -1)
        levels = np.stack([levels[rows].mean(0) for rows in owners], axis=1)
    return levels
