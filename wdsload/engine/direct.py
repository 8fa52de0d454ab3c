"""A pipeline's own iteration and indexing, also inside a torch DataLoader."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

from wdsload.engine.engine import Engine
from wdsload.errors import DataError, UsageError
from wdsload.ops.user_code.generators import HeldGenerators
from wdsload.ops.user_code.held_objects import code_of
from wdsload.ops.user_code.seeding import salt_of_nested_read
from wdsload.plan.hashing import derive
from wdsload.read import RankShare, feed_for
from wdsload.spec.definition import Definition

_SAME_EPOCH = (
    "This is the second whole loop over a shuffled pipeline, which is always epoch 0, so it "
    "repeats the first one's batches. For a new order each time, loop over "
    "loader = pipeline.load(). To use the same batches again, keep them: batches = list(pipeline)."
)


class DirectReader:
    """Gives epoch 0, on one rank and in the calling thread. It keeps no position."""

    def __init__(self, definition: Definition) -> None:
        self._feed = feed_for(definition, RankShare(definition.global_sizes(1), is_padded=False))
        self._is_shuffled = definition.batching is not None and self._feed.start.seed is not None
        self._worker_passes = self._whole_loops = self._whole_rounds = 0
        self._round: set[int] = set()  # the steps that were taken by number
        self._generators = HeldGenerators(code_of(definition))  # the search takes milliseconds

    def __iter__(self) -> Iterator[Any]:
        feed, start = self._feed, self._feed.start
        is_by_dataloader = not feed.can_pick and _is_in_dataloader()
        # A DataLoader tells no epoch. Workers get a new base seed, unless they persist.
        if is_by_dataloader and (worker := get_worker_info()) is not None:
            sizes = (feed.share.sizes[0] * worker.num_workers,)
            share = RankShare(sizes, worker.id, worker.num_workers, is_padded=False)
            feed = feed_for(feed.definition, share)
            start = feed.start.at_start(derive(worker.seed - worker.id, self._worker_passes))
            self._worker_passes += 1
        elif is_by_dataloader:
            start = start.at_start(_from_torch())
        with Engine(feed).start(feed.supply(start)) as running:
            yield from (
                self._once(running) if self._is_shuffled and not is_by_dataloader else running
            )

    def _once(self, batches: Any) -> Iterator[Any]:
        """A loop is whole at its last batch, as some never ask for more. One batch is a look."""
        length, taken = self._feed.steps_left(self._feed.start), 0
        for taken, batch in enumerate(batches, 1):
            if taken == length and taken > 1:
                self._count_whole_loop()
            yield batch
            del batch
        if taken == 1 or (taken and taken != length):
            self._count_whole_loop()

    def _count_whole_loop(self) -> None:
        self._whole_loops += 1
        if self._whole_loops > 1:
            raise UsageError(_SAME_EPOCH)

    def take(self, steps: Sequence[int], is_dataloader: bool, is_by_key: bool = False) -> list[Any]:
        """A bad sample that was asked for by its key gets no stand-in."""
        if not steps:
            return []
        engine, salt = Engine(self._feed), salt_of_nested_read()
        if salt is None:
            is_dataloader = is_dataloader or _is_in_dataloader()
            self._check_not_frozen(steps, is_dataloader)
            # A DataLoader tells no epoch, so augmentation follows torch's generator, as is usual.
            salt = _from_torch() if is_dataloader and engine.compiled.is_random else 0
        engine.compiled.generators = self._generators
        taken: dict[int, Any] = {}
        for turn, places in enumerate(_without_repeats(steps) if salt else [range(len(steps))]):
            own = [steps[at] for at in places]
            supply = self._feed.pick(self._feed.start, own, derive(salt, turn) if turn else salt)
            taken.update(zip(places, engine.take(supply, engine.stats), strict=True))
        if is_by_key and engine.stats.skipped:
            _, fault = engine.stats.skipped[0]
            raise DataError(fault, shard=fault.shard, key=fault.key)
        return [taken[at] for at in range(len(steps))]

    def _check_not_frozen(self, steps: Sequence[int], is_dataloader: bool) -> None:
        """Refuse at the end of a second round of epoch 0, where later epochs would differ."""
        thinning = self._feed.definition.selection.thinning
        if thinning is None and not (self._is_shuffled and is_dataloader):
            return
        if (length := self._feed.steps_left(self._feed.start)) is None:  # a blend has no epochs
            return
        self._round.update(steps)
        if len(self._round) == length > 1:
            self._round, self._whole_rounds = set(), self._whole_rounds + 1
        is_again, self._whole_rounds = self._whole_rounds > 1, min(self._whole_rounds, 1)
        # A DataLoader's worker sees only its part of one round, so it cannot wait for a second.
        if thinning and (is_again or get_worker_info() is not None):
            raise UsageError(
                f"{thinning.method} takes only some of its samples each epoch, but "
                f"{'a DataLoader' if is_dataloader else 'indexing'} always gets epoch 0, so the "
                "rest would never come. Loop over batch(n).load() instead, or pass "
                f"size={thinning.size} to {thinning.method}, which then takes them all."
            )
        if is_again:
            raise UsageError(_SAME_EPOCH)


def _without_repeats(steps: Sequence[int]) -> list[Sequence[int]]:
    """The places of each step's first turn, then of each second turn, and so on."""
    turns: Counter[int] = Counter()
    places = defaultdict(list)
    for at, step in enumerate(steps):
        places[turns[step]].append(at)
        turns[step] += 1
    return [*places.values()]


def _from_torch() -> int:
    return int(torch.randint(2**62, ()))


def _is_in_dataloader() -> bool:
    """With no workers, and batch_size=None or another Dataset between, only the stack tells."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "torch.utils.data._utils.fetch":
        frame = frame.f_back
    return frame is not None or get_worker_info() is not None
