"""All the work between a chunk's bytes and its batches. It touches no storage and no device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsload.common.lazy import lazy
from wdsload.ops.batches import BatchMaker
from wdsload.ops.branch_program import Program, Seconds
from wdsload.ops.chunk_values import (
    Allocate,
    Values,
    allocate_new,
    from_samples,
    stacked,
    to_samples,
)
from wdsload.ops.operation import Chunk
from wdsload.ops.user_code.generators import HeldGenerators
from wdsload.ops.user_code.held_objects import code_of
from wdsload.ops.vision.chains.recognise import Chain
from wdsload.read.samples import BadSamples, CodeFailed
from wdsload.spec.definition import Definition
from wdsload.spec.stages import sameness


class CompiledPipeline:
    """A program for each branch, and the maker of batches.

    It holds no dataset, so it is small enough to send to a worker process at each pass.
    """

    def __init__(
        self,
        definition: Definition,
        fields: Sequence[tuple[str, ...]],
        decoder: str = "exact",
        has_device: bool = False,
    ) -> None:
        self._stages = [branch.stages for branch in definition.branches]
        self._buckets = [bucket.name for bucket in definition.buckets or ()]
        self._sources = [each.source for each in definition.branches if each.source is not None]
        self._decoder = decoder
        # Branches that do the same run as one, so that a blend of many costs no more than one.
        firsts: dict[object, int] = {}
        keys = map(sameness, zip(self._stages, fields, strict=True))
        self._alike = np.array([firsts.setdefault(key, at) for at, key in enumerate(keys)])
        self._programs: dict[tuple[int, tuple[str, ...]], Program] = {}
        self.on_device: dict[str, Chain] = {}  # images that the device finishes
        self.programs = [*map(self._program, self._alike.tolist(), fields)]
        self.batches = BatchMaker(definition, has_device)
        self.generators = HeldGenerators(code_of(definition))
        self.runs_user_code = self.batches.is_user_code or any(
            program.runs_user_code for program in self.programs
        )
        operations = [each for program in self.programs for each in program.operations]
        self.is_random = self.runs_user_code or any(each.is_random for each in operations)
        if has_device and not self.batches.sees_values:
            self._leave_images_to_device()

    @lazy
    def pixels(self) -> int:
        """About how many the operations write for a sample."""
        written = sum(each.pixels for program in self.programs for each in program.operations)
        return written // len(self.programs)

    def _program(self, branch: int, fields: tuple[str, ...]) -> Program:
        """The fields of an unindexed stream are known only as it is read."""
        if (program := self._programs.get((branch, fields))) is None:
            options = self._buckets, self._decoder, self.on_device, self._sources
            program = Program(self._stages[branch], fields, *options)
            self._programs[branch, fields] = program
        return program

    def _leave_images_to_device(self) -> None:
        """Keep images uint8 wherever no later code could tell: a quarter of the bytes to copy."""
        for name, chain in self.programs[0].chains.items():
            is_alike = all(
                program.is_final(name) and chain.finishes_like(program.chains.get(name))
                for program in self.programs
            )
            # Erased values are no levels, and half floats are small already.
            is_levels = chain.finish.dtype in ("uint8", "float32") and not chain.is_erased
            if is_alike and is_levels and chain.is_tensor and chain.subject in ("image", "clip"):
                self.on_device[name] = chain

    def run(
        self,
        chunk: Chunk,
        sizes: Sequence[int] | None,
        allocate: Allocate,
        seconds: Seconds,
        stacks: bool = True,
    ) -> Any:
        """The chunk's values; or with `sizes`, its batches, in memory from `allocate`.

        `stacks`: whether alike arrays are joined here, since the values have further to go.
        """

        def work() -> Any:
            values = self._values(chunk, seconds)
            if sizes:
                return self.batches.make(values, chunk.samples, sizes, allocate, seconds)
            if stacks:
                return {name: stacked(name, each, chunk.allocate) for name, each in values.items()}
            return values

        return self.generators.run(work) if self.runs_user_code else work()

    def _values(self, chunk: Chunk, seconds: Seconds) -> Values:
        branches = self._alike.take(chunk.samples.info["branch"])
        present = np.unique(branches).tolist() if len(self._stages) > 1 else [0]
        if len(present) == 1:
            return self._run(present[0], chunk, seconds)
        merged: list[Any] = [None] * len(branches)
        for branch in present:
            rows = np.flatnonzero(branches == branch)
            own = rows.tolist()
            part = Chunk(chunk.samples[rows], chunk.data, chunk.offsets[:, rows], allocate_new)
            try:
                values = self._run(branch, part, seconds)
            except BadSamples as bad:
                raise BadSamples({own[row]: cause for row, cause in bad.causes.items()}) from None
            except CodeFailed as failed:
                raise CodeFailed(own[failed.row], failed.stage, failed.error) from None
            for row, sample in zip(own, to_samples(values), strict=True):
                merged[row] = sample
        return from_samples(merged)

    def _run(self, branch: int, chunk: Chunk, seconds: Seconds) -> Values:
        program = self._program(branch, chunk.samples.fields[branch])
        return self.batches.needed(program.run(chunk, seconds))
