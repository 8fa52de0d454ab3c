"""The loader: one rank's batches, epoch after epoch, and its position among them."""

import multiprocessing
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

from wdsload import native
from wdsload.common import arguments
from wdsload.distributed.agreement import Agreement
from wdsload.distributed.ranks import Placement, core_share
from wdsload.engine.buffers import BufferPool
from wdsload.engine.compute import Compute
from wdsload.engine.device import DeviceFeed, resolve_device
from wdsload.engine.explaining import explain, order_and_reading
from wdsload.engine.runner import Runner, Setup
from wdsload.errors import UsageError
from wdsload.feeds.indexed import IndexedSource, Share, Source, schedule_at, start_of
from wdsload.plan.state import Position
from wdsload.spec.definition import Definition, global_sizes
from wdsload.storage.cache import parse_size

_DECODERS = "exact", "scaled", "nvjpeg"


class Loader:
    """Made by `Pipeline.load`. Each pass over it is one epoch.

    Threads and processes live only while a pass does.
    """

    batch_sampler = None  # Lightning reads this on whatever has a sampler

    def __init__(
        self,
        definition: Definition,
        description: str,
        placement: Placement,
        group: Any,
        workers: int | None,
        device: Any,
        lookahead: int | str | None,
        start_method: str | None,
        decoder: str,
    ) -> None:
        self._definition, self._description, self._placement = definition, description, placement
        self._setup = _set_up(definition, workers, device, start_method, decoder)
        if lookahead is not None:
            self._setup.lookahead = parse_size(lookahead)
        sizes = global_sizes(definition, placement.world)
        self._share = Share(sizes, placement.rank, placement.world, self._setup.lookahead)
        self._position = self._start()
        self._length = self._steps_left(self._position)
        self._agreement = Agreement(definition, sizes, self._position, placement, group)
        self._epoch = 0
        self._newest_pass: object = None  # only that one moves the position
        self._loaded: Position | None = None  # for the next pass only
        self._stores = {id(b.dataset.store): b.dataset.store for b in definition.branches}
        self._traffic_before = self._traffic()
        self._runners: set[Runner] = set()
        weakref.finalize(self, _close_all, self._runners)  # also runs at exit

    def __repr__(self) -> str:
        rank, world, _ = self._placement
        return f"Loader(rank {rank} of {world}, epoch {self._epoch}) over {self._description}"

    def __reduce__(self) -> NoReturn:
        raise _NotPicklable(
            "A loader belongs to one rank and process, so it cannot be pickled or copied. Pass "
            "the pipeline and call load() there; to keep its position, save state_dict()."
        )

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        if self._length is None:
            raise TypeError("The length is unknown: pass count to open(), or index the shards.")
        return self._length

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to."""
        return self._epoch

    @property
    def sampler(self) -> "_Sampler":
        """For frameworks that call `loader.sampler.set_epoch`."""
        return _Sampler(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. That of a state just loaded keeps its position."""
        self._epoch = arguments.whole("The epoch", epoch, 0)
        if self._loaded is not None and self._loaded.epoch == self._epoch:
            self._position = self._loaded
        elif not self._runners or self._position.epoch != self._epoch:
            self._position = self._position.at_start(self._epoch)

    def state_dict(self) -> dict[str, Any]:
        """The batches handed over so far: small, JSON-safe, and the same on every rank."""
        return self._position.to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state` in the next pass, at any world size and batch size."""
        position = self._restored(state)
        _close_all(self._runners)
        self._position = self._loaded = position
        self._epoch = position.epoch + position.finished

    def __iter__(self) -> Iterator[Any]:
        start, self._loaded = self._loaded, None
        if start is None or start.epoch != self._epoch:
            start = self._position.at_start(self._epoch)
        self._position = start
        self._newest_pass = this_pass = object()
        self._setup = _recompiled(self._setup)
        self._agreement.begin(start)
        left = 0 if start.finished else self._steps_left(start)
        sizes, taken = self._share.sizes, 0

        def record(finished: bool) -> None:
            if self._newest_pass is this_pass and self._epoch == start.epoch:
                self._position = start.advanced(sizes, taken, finished)
                self._epoch += finished

        runner = Runner(self._setup, self._source(start))
        self._runners.add(runner)
        try:
            for batch in runner if left != 0 else ():
                self._agreement.look(taken + 1)
                taken += 1
                record(finished=taken == left)
                if taken == left:
                    runner.close(is_idle=True)
                    self._runners.discard(runner)
                    yield batch
                    return
                yield batch
                del batch
            record(finished=True)
        finally:
            runner.close()
            self._runners.discard(runner)

    def _start(self) -> Position:
        return start_of(self._definition)

    def _restored(self, state: Mapping[str, Any]) -> Position:
        return self._position.restored(state, len(self._share.sizes))

    def _steps_left(self, position: Position) -> int | None:
        return len(schedule_at(self._definition, self._share.sizes, position))

    def _source(self, position: Position) -> Source:
        return IndexedSource(self._definition, self._setup.compute, self._share, position)

    def _order_and_reading(self) -> list[tuple[str, str]]:
        return order_and_reading(self._definition, self._share, self._position)

    def explain(self) -> str:
        """The plan, and which path each stage takes and why."""
        order = self._order_and_reading()
        return explain(self._setup, self._share, self._placement, order, self._length)

    def stats(self) -> dict[str, Any]:
        """Totals since `load`.

        bytes, requests, retries: network traffic; for local shards, `bytes` are those read.
        batches, samples, bad_samples: of what was handed over.
        waited: seconds that the caller waited for each stage (plan, read, decode, user).
        busy: seconds that the workers spent in each.
        """
        stats, traffic = self._setup.stats, self._traffic()
        traffic.subtract(self._traffic_before)
        if all(branch.dataset.is_local for branch in self._definition.branches):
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
        """End any pass, and free memory and connections. The position stays."""
        _close_all(self._runners)
        self._setup.pool.clear()
        self._share.kept.clear()
        for store in self._stores.values():
            store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _NotPicklable(UsageError, TypeError):
    """Frameworks that try pickling expect a TypeError."""


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch


def _close_all(runners: set[Runner]) -> None:
    while runners:
        runners.pop().close()


def _recompiled(setup: Setup) -> Setup:
    """Users change transforms between epochs, as in progressive resizing."""
    compute = Compute(setup.definition, setup.compute.decoder)
    if setup.device is None:
        return replace(setup, compute=compute)
    compute.leave_images_to_device()
    return replace(setup, compute=compute, device=setup.device.with_chains(compute.on_device))


def _set_up(
    definition: Definition, workers: int | None, device: Any, start_method: str | None, decoder: str
) -> Setup:
    if start_method not in (None, *multiprocessing.get_all_start_methods()):
        known = multiprocessing.get_all_start_methods()
        raise UsageError(f"start_method must be one of {known}, not {start_method!r}.")
    if decoder not in _DECODERS:
        raise UsageError(f"decoder must be one of {_DECODERS}, not {decoder!r}.")
    count = core_share() if workers is None else arguments.whole("workers", workers, 0)
    target = resolve_device(device)
    native.warn_if_missing()
    setup = Setup(definition, Compute(definition, decoder), count, start_method)
    if decoder == "nvjpeg" and (target is None or target.type != "cuda"):
        raise UsageError('decoder="nvjpeg" decodes on a GPU, so it needs device="cuda".')
    if target is not None:
        setup.compute.leave_images_to_device()
        setup.device = DeviceFeed(target, setup.compute.on_device, decoder == "nvjpeg")
        setup.pool = BufferPool(setup.device.new_buffer)
    return setup
