"""A pipeline's own iteration and indexing, also inside a torch DataLoader."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

from wdsload.engine.engine import Engine
from wdsload.feeds import RankShare, feed_for
from wdsload.plan.hashing import derive
from wdsload.spec.definition import Definition


class DirectReader:
    """Gives epoch 0, on one rank and in the calling thread. It keeps no position."""

    def __init__(self, definition: Definition) -> None:
        self._feed = feed_for(definition, RankShare(definition.global_sizes(1), is_padded=False))
        self._worker_passes = self._taken = 0
        self._thinning = definition.selection.thinning  # until it has been warned of

    def __iter__(self) -> Iterator[Any]:
        feed, start = self._feed, self._feed.start
        if feed.definition.streams and (worker := get_worker_info()) is not None:
            sizes = (feed.share.sizes[0] * worker.num_workers,)
            share = RankShare(sizes, worker.id, worker.num_workers, is_padded=False)
            feed = feed_for(feed.definition, share)
            # A DataLoader tells no epoch. Workers get a new base seed, unless they persist.
            start = feed.start.at_start(derive(worker.seed - worker.id, self._worker_passes))
            self._worker_passes += 1
        with Engine(feed).start(feed.supply(start)) as running:
            yield from running

    def take(self, steps: Sequence[int], is_dataloader: bool) -> list[Any]:
        if not steps:
            return []
        engine, worker = Engine(self._feed), get_worker_info()
        is_dataloader |= worker is not None
        self._taken += len(steps)
        # With batch_size=None, or through another Dataset, only the count gives a DataLoader away.
        if self._thinning and (is_dataloader or self._has_taken_all()):
            self._warn_if_thinned(worker.id if worker else 0)
        # A DataLoader tells no epoch, so augmentation follows torch's generator, as is usual.
        salt = int(torch.randint(2**62, ())) if is_dataloader and engine.compiled.is_random else 0
        return engine.take(self._feed.pick(self._feed.start, steps, salt))

    def _has_taken_all(self) -> bool:
        return self._taken >= (self._feed.steps_left(self._feed.start) or 0) > 1

    def _warn_if_thinned(self, worker: int) -> None:
        if self._thinning and worker == 0:
            logging.getLogger("wdsload").warning(
                "%s takes only some of its samples each epoch, but a DataLoader always asks for "
                "epoch 0, so the rest will never come. Use batch(n).load() in place of the "
                "DataLoader, or pass size=%d to %s.",
                *(self._thinning.method, self._thinning.size, self._thinning.method),
            )
        self._thinning = None
