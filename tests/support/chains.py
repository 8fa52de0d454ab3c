"""Compile transforms, and draw their parameters, without a dataset."""

import contextlib

import numpy as np

from wdsload.ops.vision.chains.chain import Chain, Refusal
from wdsload.ops.vision.chains.recognise import extended, flatten


def chain_of(transforms):
    """Of as many as are recognised."""
    chain = Chain("x")
    with contextlib.suppress(Refusal):
        for each in (part for fn in transforms for part in flatten(fn)):
            chain = extended(chain, each)
    return chain


def draw(transforms, size, count=4000):
    sizes = np.repeat(np.array(size)[:, None], count, 1)
    return chain_of(transforms).draw(sizes, np.arange(count, dtype=np.uint64))


def explained(data):
    return data.batch(1).load(workers=2).explain()
