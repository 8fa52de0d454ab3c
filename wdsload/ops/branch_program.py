"""Compile one branch's stages into the operations that turn a chunk's bytes into values."""

import itertools
import time
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence

from wdsload.errors import UsageError
from wdsload.format.media_headers import IMAGE_TYPES, VIDEO_TYPES, field_type
from wdsload.ops.chunk_values import Absent, Values, allocate_new
from wdsload.ops.decode.audio import AudioDecoder
from wdsload.ops.decode.clips import ClipDecoder
from wdsload.ops.decode.images import ImageDecoder, mask, raw
from wdsload.ops.decode.sounds import DecodeSounds
from wdsload.ops.decode.values import DecodeLists, DecodeValues
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.stage_routes import StageRoutes
from wdsload.ops.user_code.calls import Calls, label
from wdsload.ops.vision.arrays import ConvertArrays
from wdsload.ops.vision.chains.chain import Chain
from wdsload.ops.vision.chains.drawing import Finish
from wdsload.ops.vision.chains.recognise import is_library_transform
from wdsload.ops.vision.clips import RenderClips, clip_chain
from wdsload.ops.vision.feature_operations import RenderLists
from wdsload.ops.vision.records import RecordCrops
from wdsload.ops.vision.render import (
    ChainedSlot,
    CheckSizes,
    CheckTurns,
    DeferImages,
    RenderImages,
    RenderMasks,
)
from wdsload.ops.vision.targets import moves_pixels
from wdsload.spec.stages import Apply, Decode, Slot, Stage, slots_of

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
        sources: Sequence[str] = (),
    ) -> None:
        self._fields, self._options, slots = fields, Decode(), slots_of(stages, fields)
        if stages and isinstance(stages[0], Decode):
            self._options, stages = stages[0], stages[1:]
        for slot in slots:
            if (types := self._types(slot)) and types <= VIDEO_TYPES:
                _refuse_idle_transform(slot, stages)
        empty = {slot.name: chain for slot in slots if (chain := self._empty_chain(slot))}
        optional = {slot.name for slot in slots if slot.if_absent == "none"}  # fn may get None
        arrays = frozenset(slot.name for slot in slots if slot.decoder is raw)
        chains = {name: chain for name, chain in empty.items() if name not in optional}
        found = StageRoutes(stages, chains, arrays, self._image_lists(slots))
        self.chains = {name: chain for name, chain in found.chains.items() if chain.taken}
        later = self._later = found.later
        members = {
            slot.name: ChainedSlot(slot, number, chain, self.is_final(slot.name))
            for number, slot in enumerate(slots)
            if (chain := self.chains.get(slot.name) or empty.get(slot.name))
        }
        self.operations: list[Operation] = [
            *(CheckSizes([members[name] for name in names]) for names in found.together),
            *self._decoders(slots, members, decoder, on_device),
            *(
                RecordCrops(record, members[name]._replace(chain=chain))
                for record, (name, chain) in found.records.items()
            ),
            *_turn_checks([*members.values()], found.moved),
            _AddMarks(buckets, sources),
            *later,
        ]
        for operation in self.operations[: -len(later) or None]:
            is_final = any if isinstance(operation, RenderImages | RenderClips) else all
            operation.is_final = is_final(map(self.is_final, operation.outputs or ()))

    @property
    def runs_user_code(self) -> bool:
        # A stream's fields may be unknown as yet, but its handlers will still be called.
        options = self._options
        handles_all = not options.slots and bool(options.handlers or options.allow_pickle)
        return handles_all or any(operation.is_user_code for operation in self.operations)

    def is_final(self, name: str) -> bool:
        """Whether no stage can see the value `name` after its chain."""
        return not any(each.inputs is None or name in each.inputs for each in self._later)

    def run(self, chunk: Chunk, seconds: Seconds) -> Values:
        values: Values = {"__key__": chunk.samples.key_list()}
        passing = chunk._replace(allocate=allocate_new)
        for operation in self.operations:
            began = time.perf_counter()
            values = operation.run(chunk if operation.is_final else passing, values)
            seconds[operation.timed_as] += time.perf_counter() - began
        return values

    def _types(self, slot: Slot) -> set[str]:
        """The types of the fields that fill a slot; none if it is not decoded by type."""
        if slot.decoder is not None or self._options.handlers:
            return set()
        return {field_type(field) for field in slot.fields if field in self._fields}

    def _empty_chain(self, slot: Slot) -> Chain | None:
        """For a slot that the kernel can decode. The index has the size of image types only."""
        if slot.if_absent == "unlisted":
            return None
        if isinstance(slot.decoder, ClipDecoder):
            return clip_chain(slot.name)
        stored = {field_type(field) for field in slot.fields if field in self._fields}
        if slot.decoder is None and self._types(slot) == {"npy"}:
            return Chain(slot.name, "array")
        if not stored or not stored <= IMAGE_TYPES:
            return None
        if slot.decoder is mask:
            return Chain(slot.name, "mask", finish=Finish(1, True, True, "stored"))
        is_upright = type(slot.decoder) is ImageDecoder and slot.decoder.upright
        return Chain(slot.name) if is_upright or self._types(slot) else None

    def _image_lists(self, slots: Sequence[Slot]) -> frozenset[str]:
        """The patterns whose every field is an image that the kernel can decode."""
        listed = [slot for slot in slots if slot.if_absent == "unlisted"]
        singles = (slot._replace(if_absent="bad") for slot in listed if slot.fields)
        others = {slot.name for slot in singles if self._empty_chain(slot) != Chain(slot.name)}
        return frozenset(slot.name for slot in listed) - others

    def _decoders(
        self,
        slots: Sequence[Slot],
        members: Mapping[str, ChainedSlot],
        decoder: str,
        on_device: Container[str],
    ) -> Iterator[Operation]:
        """In the order of the slots. Images of one field are made together, as is a list."""
        for number, slot in enumerate(slots):
            member = members.get(slot.name)
            if slot.if_absent == "unlisted":
                own = {at: each for at, each in enumerate(slots) if each.name == slot.name}
                if number == min(own) and member:
                    listed = [member._replace(slot=each, number=at) for at, each in own.items()]
                    yield RenderLists(listed, decoder)
                elif number == min(own):
                    yield DecodeLists(slot.name, {n: self._plain(s, n) for n, s in own.items()})
            elif member and member.chain.subject == "clip":
                yield RenderClips(member, on_device)
            elif member and member.chain.subject == "mask" and member.chain.taken:
                yield RenderMasks([member])
            elif member and member.chain.subject == "image":
                views = [each for each in members.values() if _share_a_decode(each, member)]
                if member is views[0]:
                    yield self._image_decoder(views, decoder, on_device)
            else:
                yield self._plain(slot, number)
                if member and member.chain.taken:
                    yield ConvertArrays(slot, member.chain)

    def _image_decoder(
        self, views: list[ChainedSlot], decoder: str, on_device: Container[str]
    ) -> Operation:
        is_reduced = decoder == "scaled" and any(each.chain.links for each in views)
        if all(map(self._can_defer, views)) and not is_reduced:
            return DeferImages(views, self._later)
        if len(views) > 1 or views[0].chain.taken:
            return RenderImages(views, decoder, on_device)
        return self._plain(views[0].slot, views[0].number)

    def _can_defer(self, member: ChainedSlot) -> bool:
        seeing = (op for op in self._later if op.inputs is None or member.name in op.inputs)
        is_pil = member.chain.finish == Finish() and not member.chain.is_erased
        return is_pil and isinstance(next(seeing, None), Calls)

    def _plain(self, slot: Slot, number: int) -> Operation:
        if isinstance(slot.decoder, ClipDecoder):  # one of a list
            return RenderClips(ChainedSlot(slot, number, clip_chain(slot.name), False))
        if type(slot.decoder) is AudioDecoder:
            return DecodeSounds(slot, number, slot.decoder)
        return DecodeValues(slot, number, self._types(slot), self._options)


def _refuse_idle_transform(video: Slot, stages: Sequence[Stage]) -> None:
    """torchvision hands back what it does not know, such as a `Video` that has no frames yet."""
    calls = (stage for stage in stages if isinstance(stage, Apply))
    first = next((call for call in calls if call.names is None or video.name in call.names), None)
    is_own = first is not None and first.names == (video.name,)
    if first and is_own and is_library_transform(first.fn) and moves_pixels(first.fn):
        raise UsageError(
            f"{label(first)} would do nothing: no frames are chosen. In decode, write "
            f"{video.name}=({';'.join(video.fields)!r}, wdsload.decoders.clip(16, fps=4))."
        )


def _turn_checks(
    members: Sequence[ChainedSlot], moved: Sequence[tuple[str, ...] | None]
) -> Iterator[Operation]:
    """For each photo that EXIF may turn unasked, and each stored array that is moved with it."""
    photos = [each for each in members if each.chain.subject == "image" and not each.slot.decoder]
    arrays = [each.slot for each in members if each.chain.subject == "array"]
    for photo, array in itertools.product(photos, arrays):
        if any(names is None or {photo.name, array.name} <= {*names} for names in moved):
            yield CheckTurns(photo, array)


def _share_a_decode(other: ChainedSlot, member: ChainedSlot) -> bool:
    is_required = other.slot.required and member.slot.required
    is_alike = other.chain.subject == "image" and other.slot.fields == member.slot.fields
    return other is member or (is_required and is_alike)


class _AddMarks(Operation):
    """What the plan knows of each entry."""

    outputs = frozenset(["__variant__", "__bucket__", "__source__"])

    def __init__(self, buckets: Sequence[Hashable], sources: Sequence[str]) -> None:
        self._buckets, self._sources = buckets, sources

    def run(self, chunk: Chunk, values: Values) -> Values:
        variants, buckets = chunk.samples.variants, chunk.samples.info["bucket"]
        if variants is not None and any(wrapped := variants.tolist()):
            values["__variant__"] = [each[0] if each else Absent for each in wrapped]
        if self._sources:
            branches = chunk.samples.info["branch"].tolist()
            values["__source__"] = [self._sources[at] for at in branches]
        if self._buckets:
            values["__bucket__"] = [self._buckets[at] for at in buckets.tolist()]
        return values
