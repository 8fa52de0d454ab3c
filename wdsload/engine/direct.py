"""Samples and batches of a pipeline by position, computed in the calling thread."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsload.engine.blocks import Block
from wdsload.engine.compute import Compute
from wdsload.engine.executor import Executor, with_original_type
from wdsload.engine.runner import Runner, Setup, log
from wdsload.feeds.indexed import IndexedSource, Share, schedule_at, start_of
from wdsload.ops.columns import allocate_new
from wdsload.spec.definition import Definition, global_sizes


class Direct:
    """Epoch 0, on one rank."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._compute = definition, Compute(definition)
        self._share, self._start = Share(global_sizes(definition, 1)), start_of(definition)
        self._schedule = schedule_at(definition, self._share.sizes, self._start)

    @property
    def is_random(self) -> bool:
        chains = (chain for program in self._compute.programs for chain in program.chains.values())
        return self._compute.runs_user_code or any(chain.operations for chain in chains)

    def _source(self) -> IndexedSource:
        return IndexedSource(self._definition, self._compute, self._share, self._start)

    def __iter__(self) -> Iterator[Any]:
        runner = Runner(Setup(self._definition, self._compute), self._source())
        try:
            yield from runner
        finally:
            runner.close()

    def take(self, positions: Sequence[int], salt: int = 0) -> list[Any]:
        source = self._source()
        steps = [self._schedule.steps(at, at + 1, 0, 1) for at in positions]
        sizes = [step.sizes[0] for step in steps]
        samples = source.lookup(np.concatenate([step.entries for step in steps]), salt)
        samples.info["group"] = np.repeat([step.groups[0] for step in steps], sizes)
        block = Block(samples, sizes, 1)
        Executor(self._definition.branches, self._compute, source, allocate_new).run(block, 0)
        if block.errors:
            raise with_original_type(block.errors[0])
        for message in block.skipped.values():
            log.warning("Skipped a bad sample: %s", message)
        return [self._compute.presented(result) for result in block.results]
