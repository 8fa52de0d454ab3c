"""Compile one branch's stages into the operations that turn a chunk's bytes into columns."""

import time
from collections.abc import Container, Hashable, Sequence

from wdsload.ops.calls import Calls, LateDecode
from wdsload.ops.columns import Columns, allocate_new
from wdsload.ops.decoding import DecodeLists, DecodeValues
from wdsload.ops.images import ConvertArrays, RenderImages
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.recognise import Chain, flatten
from wdsload.ops.tokens import TokenizeTexts
from wdsload.shards.probe import IMAGE_TYPES, field_type
from wdsload.spec.stages import Apply, Decode, Slot, Stage, Tokenize, slots_of

Seconds = dict[str, float]


class Program:
    """The operations of one branch, in order: one or two for each slot, then the stages' own.

    It reads the transforms' attributes when it is made, and never changes afterwards.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        fields: tuple[str, ...],
        buckets: Sequence[Hashable] = (),
        decoder: str = "exact",
        on_device: Container[str] = (),
    ) -> None:
        self._fields, self._options, slots = fields, Decode(), slots_of(stages, fields)
        if stages and isinstance(stages[0], Decode):
            self._options, stages = stages[0], stages[1:]
        self.chains: dict[str, Chain] = {}
        later = self._compile(stages, slots)
        self.operations: list[Operation] = []
        lists: dict[str, dict[int, DecodeValues]] = {}
        for number, slot in enumerate(slots):
            if slot.if_absent == "unlisted":
                member = DecodeValues(slot, number, self._types(slot), self._options)
                lists.setdefault(slot.name, {})[number] = member
                continue
            chain = self.chains.get(slot.name)
            if chain and not chain.is_array:
                self.operations.append(RenderImages(slot, number, chain, decoder, on_device))
                continue
            self.operations.append(DecodeValues(slot, number, self._types(slot), self._options))
            if chain:
                self.operations.append(ConvertArrays(slot, chain))
        self.operations += [DecodeLists(name, members) for name, members in lists.items()]
        self.operations += [_AddMarks(buckets), *later]
        self._seen_later = [each.inputs for each in later]
        for operation in self.operations[: -len(later) or None]:
            operation.is_final = all(map(self.is_final, operation.outputs or ()))

    @property
    def runs_user_code(self) -> bool:
        # A stream's fields may be unknown as yet, but its handlers will still be called.
        options = self._options
        handles_all = not options.slots and bool(options.handlers or options.allow_pickle)
        return handles_all or any(operation.is_user_code for operation in self.operations)

    def is_final(self, name: str) -> bool:
        """Whether no stage can see the value `name` after its chain."""
        return not any(seen is None or name in seen for seen in self._seen_later)

    def run(self, chunk: Chunk, seconds: Seconds) -> Columns:
        columns: Columns = {"__key__": chunk.samples.key_list()}
        passing = chunk._replace(allocate=allocate_new)
        for operation in self.operations:
            began = time.perf_counter()
            columns = operation.run(chunk if operation.is_final else passing, columns)
            seconds[operation.timed_as] += time.perf_counter() - began
        return columns

    def _types(self, slot: Slot) -> set[str]:
        """The types of the fields that fill a slot; none if it is not decoded by type."""
        if slot.decoder is not None or self._options.handlers:
            return set()
        return {field_type(field) for field in slot.fields if field in self._fields}

    def _compile(self, stages: Sequence[Stage], slots: Sequence[Slot]) -> list[Operation]:
        """Fold what the kernel can do into `chains`. Returns the operations for the rest."""
        open_chains = {
            slot.name: Chain(is_array=types == {"npy"})
            for slot in slots
            if slot.if_absent in ("bad", "omitted")
            and (types := self._types(slot))
            and (types <= IMAGE_TYPES or types == {"npy"})
        }
        later: list[Operation] = []

        def add_call(call: Apply, refusal: str | None = None) -> None:
            last = later[-1] if later else None
            if not isinstance(last, Calls) or (call.threads and not last.is_user_code):
                later.append(last := Calls(len(later)))
            last.add(call, refusal)

        for stage in stages:
            if isinstance(stage, Tokenize):
                later.append(TokenizeTexts(stage))
                continue
            if isinstance(stage, Decode):
                stage = Apply(None, LateDecode(stage))
            if stage.names is None or len(stage.names) > 1:
                for name in stage.names or list(open_chains):
                    open_chains.pop(name, None)
                add_call(stage)
                continue
            (name,) = stage.names
            for fn in flatten(stage.fn):
                if name in open_chains and open_chains[name].take(fn):
                    self.chains[name] = open_chains[name]
                else:
                    refusal = open_chains.pop(name).refusal if name in open_chains else None
                    add_call(Apply(stage.names, fn, stage.threads), refusal)
        return later


class _AddMarks(Operation):
    """What the plan knows of each entry."""

    outputs = frozenset(["__variant__", "__bucket__"])

    def __init__(self, buckets: Sequence[Hashable]) -> None:
        self._buckets = buckets

    def run(self, chunk: Chunk, columns: Columns) -> Columns:
        variants, groups = chunk.samples.variants, chunk.samples.info["group"]
        if variants is not None and variants[0] is not None:
            columns["__variant__"] = [variant for (variant,) in variants.tolist()]
        if self._buckets:
            columns["__bucket__"] = [self._buckets[at] for at in groups.tolist()]
        return columns
