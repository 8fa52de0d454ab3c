"""The loader: one rank's batches, epoch after epoch, and its position among them."""

import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NoReturn, Self

from wdsload.common import arguments
from wdsload.engine.engine import Engine
from wdsload.engine.explaining import explain
from wdsload.engine.rank_facts import pass_facts
from wdsload.errors import UsageError
from wdsload.format.state import position_in, state_of
from wdsload.job.agreement import Agreement
from wdsload.job.job import Job
from wdsload.ops.user_code.held_objects import code_of
from wdsload.ops.user_code.snapshots import Snapshot
from wdsload.plan.blend.position import BlendPosition
from wdsload.plan.cursor import Cursor, Loop
from wdsload.plan.position import Position
from wdsload.read.feed import Supply
from wdsload.read.joined_fields import branches_to_read


class Loader:
    """One rank's batches, made by `Pipeline.load`. Each pass over it is one epoch.

    Its position counts the batches that were handed over, never those that were read ahead.
    """

    batch_sampler = None  # Lightning reads this on whatever has a sampler

    def __init__(self, engine: Engine, description: str, job: Job, agreement: Agreement) -> None:
        self._engine, self._feed, self._description = engine, engine.feed, description
        self._job, self._agreement = job, agreement
        self._cursor = Cursor(self._feed.start)
        self._length = self._feed.steps_left(self._position)
        self._datasets = [own.dataset for own in branches_to_read(self._feed.definition.branches)]
        self._stores = {id(dataset.store): dataset.store for dataset in self._datasets}
        self._traffic_before = self._traffic()
        weakref.finalize(self, engine.close)  # also runs at exit

    def __repr__(self) -> str:
        rank, world, _ = self._job
        return f"Loader(rank {rank} of {world}, epoch {self.epoch}) over {self._description}"

    def __bool__(self) -> bool:
        return self._length is None or not self._feed.is_length_sure or len(self) > 0

    def __reduce__(self) -> NoReturn:
        raise _NotPicklable(
            "A loader belongs to one rank and process, so it cannot be pickled or copied. Pass "
            "the pipeline and call load() there; to keep its position, save state_dict()."
        )

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        if self._length is None:
            raise TypeError(self._feed.no_length)
        return self._length

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to."""
        return self._cursor.epoch

    @property
    def _position(self) -> Position:
        return self._cursor.position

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
        self._cursor.set_epoch(arguments.whole("The epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The batches handed over so far: small, JSON-safe, and the same on every rank."""
        return state_of(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state` in the next pass, at any world size and batch size."""
        feed = self._feed
        position = feed.resumed(position_in(state, feed.start, feed.share.sizes, self._length))
        self._engine.end_passes()
        self._cursor.load(position)

    def __iter__(self) -> Iterator[Any]:
        yield from self._pass(self._cursor.plain_start(), None)

    def steps(self, total: int) -> Iterator[Any]:
        """Batches until `step` is `total`, from one epoch into the next.

        It begins where the loader stands, so it goes on after `break` or `load_state_dict`.
        """
        return self._steps(arguments.whole("The total of steps", total, 0))

    def _steps(self, total: int) -> Iterator[Any]:
        self._cursor.forget_look()
        while self.step < total:
            start = self._position
            if start.finished or self._feed.steps_left(start) == 0:
                start = start.at_start(start.epoch + 1)
            if self._length != 0:
                yield from self._pass(start, total - start.step)
            if self.step == start.step and not start.history:
                raise _no_steps()

    def _pass(self, start: Position, most: int | None) -> Iterator[Any]:
        """The rest of an epoch, or at most so many steps."""
        cursor = self._cursor
        facts, is_whole = pass_facts(self._feed, start, most)
        check_whole_pass = self._agreement.begin(facts, is_whole, cursor.is_in_a_loop)
        loop = cursor.begin(start, is_plain=most is None)
        try:
            while (yield from self._run(loop, most)):
                pass
            check_whole_pass()
        except GeneratorExit:
            cursor.abandon(loop)
            raise
        except BaseException:
            cursor.fail(loop)
            raise
        cursor.end(loop)

    def _run(self, loop: Loop, most: int | None) -> Generator[Any, None, bool]:
        """The loop's batches, under the settings that the transforms have at its start.

        True if it stopped at an epoch's end, since the next batches were made under old ones.
        """
        feed, sizes, start = self._feed, self._feed.share.sizes, loop.position
        if loop.taken:
            start = start.at_start(start.epoch + 1)
        left = 0 if start.finished else feed.steps_left(start)
        goes_beyond = most is not None and left is not None and most - loop.taken > left
        is_one_pass = goes_beyond and feed.crosses_epochs
        snapshot = Snapshot(*code_of(feed.definition)) if is_one_pass else None
        self._engine.compile()
        supply = feed.supply(start, None if most is None else most - loop.taken)
        with self._engine.start(supply) as running:
            for batch in running if left != 0 else ():
                before = loop.position
                if before.finished:
                    before, left = before.at_start(before.epoch + 1), self._length
                taken, left = loop.taken + 1, None if left is None else left - 1
                is_last = left == 0 if most is None else taken == most
                self._agreement.look(taken, is_last)
                self._cursor.advance(loop, before.advanced(sizes, 1, finished=left == 0))
                if is_last:
                    running.close()
                yield batch
                if is_last or (most is not None and not loop.is_counted):
                    return False
                del batch
                if left == 0 and snapshot and not running.is_closed and snapshot.may_have_changed():
                    return True
        self._cursor.advance(loop, loop.position.advanced(sizes, 0, finished=True))
        return False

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

    def explain(self) -> str:
        """The plan, and which path each stage takes and why."""
        return explain(self._engine, self._job, self._position, self._length)

    def stats(self) -> dict[str, Any]:
        """Totals since `load`.

        bytes, requests, retries: network traffic; for local shards, `bytes` are those read.
        batches, samples, bad_samples: of what was handed over.
        skipped: the latest 1,000 of those bad samples, each with step, shard, key and reason.
        sources: of each source of a blend, its part of `samples` and the round that it is in.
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
            "skipped": [{"step": step, **fault._asdict()} for step, fault in list(stats.skipped)],
            "sources": self._sources(),
            "waited": dict(stats.waited),
            "busy": dict(stats.busy),
        }

    def _sources(self) -> dict[str, dict[str, int]]:
        if not isinstance(position := self._position, BlendPosition):
            return {}
        definition, samples = self._feed.definition, self._engine.stats.by_branch
        rounds = {each.name: each.round for each in position.setting.blending.records_at(self.step)}
        sources = {
            source.name: {"samples": 0, "round": int(rounds.get(source.name, 0))}
            for source in definition.blend
        }
        for number, branch in enumerate(definition.branches):
            sources[str(branch.source)]["samples"] += samples[number]
        return sources

    def _traffic(self) -> Counter[str]:
        return sum((Counter(store.counters()) for store in self._stores.values()), Counter())

    def close(self) -> None:
        """End any pass and the workers, and free memory and connections. The position stays."""
        self._engine.close()
        self._cursor.drop_loops()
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
