"""The loader: one rank's batches, epoch after epoch, and its position among them."""

import logging
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from wdsload.common import arguments
from wdsload.distributed.agreement import Agreement
from wdsload.distributed.ranks import Placement
from wdsload.engine.engine import Engine
from wdsload.engine.explaining import explain
from wdsload.engine.passes import Pass
from wdsload.errors import UsageError
from wdsload.feeds.feed import Supply
from wdsload.feeds.joined import source_branches
from wdsload.plan.state import Position
from wdsload.spec.blends import NO_LENGTH

log = logging.getLogger("wdsload")

_SECOND_PASS = (
    "A pass over this loader began while another is under way. It starts the epoch afresh, and "
    "state_dict() follows whichever pass last handed over a batch. To look at a batch, index the "
    "pipeline (pipeline[0]) or load a second loader."
)
_SAME_AGAIN = (
    "This pass repeats the batches of the last one, which was left before its epoch's end. For a "
    "new order, call loader.set_epoch(n) with a new n before each pass. To go on where the last "
    "pass stopped, loop over loader.steps(total), or call "
    "loader.load_state_dict(loader.state_dict())."
)


@dataclass(eq=False)
class _Loop:
    """A pass that the caller has begun and not yet left."""

    running: Pass
    position: Position
    is_counted: bool = True  # until set_epoch chooses another epoch


class Loader:
    """One rank's batches, made by `Pipeline.load`. Each pass over it is one epoch.

    Its position counts the batches that were handed over, never those that were read ahead.
    """

    batch_sampler = None  # Lightning reads this on whatever has a sampler

    def __init__(
        self, engine: Engine, description: str, placement: Placement, agreement: Agreement
    ) -> None:
        self._engine, self._feed, self._description = engine, engine.feed, description
        self._placement, self._agreement = placement, agreement
        self._position, self._epoch = self._feed.start, 0
        self._length = self._feed.steps_left(self._position)
        self._pending: Position | None = None  # the next pass's start, after a load or a look
        self._loops: list[_Loop] = []  # the one that last handed over a batch comes last
        self._repeated_steps = 0
        self._warned: set[str] = set()
        self._datasets = [own.dataset for own in source_branches(self._feed.definition.branches)]
        self._stores = {id(dataset.store): dataset.store for dataset in self._datasets}
        self._traffic_before = self._traffic()
        weakref.finalize(self, engine.close)  # also runs at exit

    def __repr__(self) -> str:
        rank, world, _ = self._placement
        return f"Loader(rank {rank} of {world}, epoch {self._epoch}) over {self._description}"

    def __bool__(self) -> bool:
        return self._length is None or self._feed.definition.streams is not None or len(self) > 0

    def __reduce__(self) -> NoReturn:
        raise _NotPicklable(
            "A loader belongs to one rank and process, so it cannot be pickled or copied. Pass "
            "the pipeline and call load() there; to keep its position, save state_dict()."
        )

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        if not self._feed.has_epochs:
            raise TypeError(NO_LENGTH)
        if self._length is None:
            raise TypeError("The length is unknown: pass count to open(), or index the shards.")
        return self._length

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to."""
        return self._epoch

    @property
    def step(self) -> int:
        """The batches handed over so far, by either kind of loop. A state keeps it."""
        return self._position.step

    @property
    def sampler(self) -> "_Sampler":
        """For frameworks that call `loader.sampler.set_epoch`."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. That of a state just loaded keeps its position."""
        epoch = arguments.whole("The epoch", epoch, 0)
        if not self._feed.has_epochs:  # frameworks call this regardless
            return
        self._epoch = epoch
        for loop in self._loops:
            loop.is_counted = loop.position.epoch == self._epoch and not loop.position.finished
        if self._pending is not None and self._pending.epoch == self._epoch:
            self._position = self._pending
        elif not self._is_under_way() or self._position.epoch != self._epoch:
            self._position = self._position.at_start(self._epoch)

    def state_dict(self) -> dict[str, Any]:
        """The batches handed over so far: small, JSON-safe, and the same on every rank."""
        return self._position.to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state` in the next pass, at any world size and batch size."""
        position = self._feed.restored(self._position, state)
        self._engine.end_passes()
        self._loops.clear()
        self._pending = position
        self._move_to(position)

    def __iter__(self) -> Iterator[Any]:
        yield from self._pass(self._next_start(), None)

    def steps(self, total: int) -> Iterator[Any]:
        """Batches until `step` is `total`, from one epoch into the next.

        It begins where the loader stands, so it goes on after `break` or `load_state_dict`.
        """
        return self._steps(arguments.whole("The total of steps", total, 0))

    def _steps(self, total: int) -> Iterator[Any]:
        if self._pending is not None and self._pending.epoch == self._epoch:
            self._position = self._pending
        while self.step < total:
            start, self._pending = self._position, None
            if start.finished or self._feed.steps_left(start) == 0:
                start = start.at_start(start.epoch + 1)
            if self._length != 0:
                yield from self._pass(start, total - start.step)
            if self.step == start.step and not start.history:
                raise _no_steps()

    def _pass(self, start: Position, most: int | None) -> Iterator[Any]:
        """The rest of an epoch, or at most so many steps."""
        feed, sizes, taken = self._feed, self._feed.share.sizes, 0
        self._engine.compile()
        check_whole_pass = self._agreement.begin(start, is_nested=bool(self._loops), steps=most)
        left = 0 if start.finished else feed.steps_left(start)
        supply = feed.supply(start) if most is None else feed.onward(start, most)
        loop = _Loop(self._engine.start(supply), start)
        if not self._loops:
            self._move_to(start)
        self._loops.insert(0, loop)
        is_look = False  # whether the caller would leave at the first batch of a plain loop
        try:
            for batch in loop.running if left != 0 else ():
                before = loop.position
                if before.finished:
                    before, left = before.at_start(before.epoch + 1), self._length
                taken, left = taken + 1, None if left is None else left - 1
                is_last = left == 0 if most is None else taken == most
                self._agreement.look(taken, is_last)
                self._record(loop, before.advanced(sizes, 1, finished=left == 0))
                if is_last:
                    loop.running.close()
                is_look = taken == 1 and most is None
                yield batch
                is_look = False
                if is_last or (most is not None and not loop.is_counted):
                    return check_whole_pass()
                del batch
            self._record(loop, loop.position.advanced(sizes, 0, finished=True))
            check_whole_pass()
        finally:
            self._leave(loop, looked_from=start if is_look else None)

    def batch_at(self, step: int) -> Any:
        """This rank's batch at that step of `steps`, augmentation included. Nothing moves."""
        return self._engine.take(self._pick(step))[0]

    def _pick(self, step: int) -> Supply:
        step = arguments.whole("The step", step, 0)
        position = self._position.at_origin(self._feed.share.sizes)
        if step < position.step:
            raise UsageError(
                f"Step {step:,} came before step {position.step:,}, at which the global batch size "
                "or the blend changed, or an epoch was left unfinished. Build the loader as it was "
                "then, and load a state from that time."
            )
        step -= position.step
        if (left := self._feed.steps_left(position)) is not None and step >= left:
            if not self._length:
                raise _no_steps()
            epochs, step = divmod(step - left, self._length)
            position = position.at_start(position.epoch + 1 + epochs)
        return self._feed.pick(position, [step])

    def _next_start(self) -> Position:
        start, self._pending, last = self._pending, None, self._position
        if self._is_under_way():
            self._warn_once(_SECOND_PASS)
        if start is None or start.epoch != self._epoch or not self._feed.has_epochs:
            start = last.at_start(self._epoch)
        # Stored order is meant to be the same each time, and one look at a batch does no harm.
        if last.epoch == self._epoch and last.seed is not None and not self._loops:
            repeated = last.steps_taken - start.steps_taken
            self._repeated_steps += repeated
            if repeated and self._repeated_steps > 1:
                self._warn_once(_SAME_AGAIN)
        return start

    def _record(self, loop: _Loop, position: Position) -> None:
        steps, loop.position = position.step - loop.position.step, position
        if not loop.is_counted:
            self._position = replace(self._position, step=self.step + steps, origin=None)
        elif loop in self._loops:
            self._loops.remove(loop)
            self._loops.append(loop)
            self._move_to(position)

    def _leave(self, loop: _Loop, looked_from: Position | None) -> None:
        """A look at one batch takes nothing from the loop around it, nor from the next one."""
        if loop in self._loops:
            self._loops.remove(loop)
            around = self._loops[-1] if self._loops else None
            is_look = looked_from is not None and self._position is loop.position
            if is_look and around and around.is_counted:
                self._move_to(around.position)
            elif is_look and not around and not loop.position.finished:
                self._pending = looked_from
        loop.running.close()

    def _move_to(self, position: Position) -> None:
        self._position, self._epoch = position, position.epoch + position.finished
        if position.finished:  # so the looks before that epoch were only looks
            self._repeated_steps = 0

    def _is_under_way(self) -> bool:
        return not all(loop.running.is_closed for loop in self._loops)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def explain(self) -> str:
        """The plan, and which path each stage takes and why."""
        return explain(self._engine, self._placement, self._position, self._length)

    def stats(self) -> dict[str, Any]:
        """Totals since `load`.

        bytes, requests, retries: network traffic; for local shards, `bytes` are those read.
        batches, samples, bad_samples: of what was handed over.
        waited: seconds that the caller waited for each stage (plan, read, decode, user).
        busy: seconds that the workers spent in each.
        """
        stats, traffic = self._engine.stats, self._traffic()
        traffic.subtract(self._traffic_before)
        if all(dataset.is_local for dataset in self._datasets):
            traffic["bytes"] = stats.stored_bytes
        return {
            **{name: traffic[name] for name in ("bytes", "requests", "retries")},
            "batches": stats.batches,
            "samples": stats.samples,
            "bad_samples": stats.bad_samples,
            "waited": dict(stats.waited),
            "busy": dict(stats.busy),
        }

    def _traffic(self) -> Counter[str]:
        return sum((Counter(store.counters()) for store in self._stores.values()), Counter())

    def close(self) -> None:
        """End any pass and the workers, and free memory and connections. The position stays."""
        self._engine.close()
        self._loops.clear()
        for store in self._stores.values():
            store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _no_steps() -> UsageError:
    return UsageError(
        "This loader has no steps: its pipeline is empty, or drop_last drops its only batch."
    )


class ValidLoader(Loader):
    """The loader of `load(valid_only=True)`.

    It passes over the steps in which this rank has no valid row. Its position still counts them,
    so that the state is the same on every rank.
    """

    def __len__(self) -> int:
        """This rank's batches, less any whose samples all turn out to be bad."""
        return super().__len__() - self._feed.padding_steps()

    def _pass(self, start: Position, most: int | None) -> Iterator[Any]:
        return (batch for batch in super()._pass(start, most) if type(batch) is not dict or batch)


class _NotPicklable(UsageError, TypeError):
    """Frameworks that try pickling expect a TypeError."""


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
