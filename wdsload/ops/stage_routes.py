"""Share a branch's stages out: chains for the kernel, and operations for the rest."""

from collections.abc import Mapping, Sequence

from wdsload.errors import UsageError
from wdsload.ops.attached import AddAttached
from wdsload.ops.operation import Operation
from wdsload.ops.tokens import TokenizeTexts
from wdsload.ops.user_code.calls import Call, Calls, LateDecode
from wdsload.ops.vision.chains.chain import Chain, Refusal, Transform
from wdsload.ops.vision.chains.recognise import (
    extended,
    flatten,
    is_library_transform,
    jointly_extended,
)
from wdsload.ops.vision.feature_operations import MakeFeatures
from wdsload.ops.vision.fused import fused
from wdsload.ops.vision.processors import CompiledProcessor
from wdsload.ops.vision.targets import moves_pixels
from wdsload.spec.stages import Apply, Attach, Decode, Stage, Tokenize, describe


class StageRoutes:
    """A value's chain grows until the first Python code that can see that value."""

    def __init__(
        self,
        stages: Sequence[Stage],
        chains: Mapping[str, Chain],
        raw: frozenset[str] = frozenset(),
        lists: frozenset[str] = frozenset(),
    ) -> None:
        """`chains` has an empty one for each value that the kernel can decode.

        `raw` names the values that are decoded to arrays of pixels, and `lists` the lists of
        images that the kernel can decode.
        """
        self._raw, self._lists = raw, lists
        self.chains, self._open = dict(chains), {*chains, *lists}
        self.later: list[Operation] = []
        self.records: dict[str, tuple[str, Chain]] = {}  # -> the value, and its chain so far
        self.together: list[tuple[str, ...]] = []  # values that a chain's draws serve alike
        # The names of each Python call that moves arrays along with images; None: all.
        self.moved: list[tuple[str, ...] | None] = []
        for number, stage in enumerate(stages):
            if isinstance(stage, Tokenize):
                self.later.append(TokenizeTexts(stage))
            elif isinstance(stage, Attach):
                self._open.difference_update(stage.names)
                self.later.append(AddAttached(stage, stages[:number]))
            elif isinstance(stage, Decode):
                self._add_call(Apply(None, LateDecode(stage)))
            elif stage.names is None:
                self._add_call(stage)
            else:
                self._add_transform(stage, stage.names, number)

    def _add_transform(self, stage: Apply, names: tuple[str, ...], number: int) -> None:
        rest, refusal = flatten(stage.fn, is_joint=len(names) > 1), None
        while rest and self._open.issuperset(names) and self._lists.isdisjoint(names):
            try:
                longer = self._extended(names, rest[0], number)
            except Refusal as refused:
                refusal = str(refused)
                break
            self.chains.update(zip(names, longer, strict=True))
            del rest[0]
        if stage.record is not None:
            self._add_record(stage.record, names, rest, refusal)
        if len(names) > 1 and len(rest) < len(flatten(stage.fn, is_joint=True)):
            self.together.append(names)
        if (chain := self.chains.get(names[0])) and chain.layout:
            self._add_features(chain)
        for fn in fused(rest, is_joint=len(names) > 1):
            if type(fn) is CompiledProcessor and len(names) == 1:
                self._add_processor(fn, names[0], stage.threads)
            else:
                self._add_call(Apply(names, fn, stage.threads), refusal)
            refusal = None

    def _add_processor(self, processor: CompiledProcessor, name: str, threads: bool) -> None:
        try:
            if name in self._open:
                return self._add_features(processor.extended(self.chains.get(name, Chain(name))))
            processor.extended(Chain())
            refusal = None
        except Refusal as refused:
            refusal = str(refused)
        call = Apply((name,), processor.for_rows(), threads or processor.is_plain())
        return self._add_call(call, refusal)

    def _add_features(self, chain: Chain) -> None:
        """The chain stops at levels, so that the floats can be written where the batch lies."""
        self.chains[chain.name], rest = chain.halves()
        self._open.remove(chain.name)
        self.later.append(MakeFeatures(rest, self.later))

    def _extended(self, names: tuple[str, ...], fn: Transform, number: int) -> list[Chain]:
        chains = [self.chains[name] for name in names]
        if len(chains) > 1:
            return jointly_extended(chains, fn, ("together", number, len(chains[0].taken)))
        if chains[0].subject == "mask":
            raise Refusal("a mask is compiled together with its image only")
        return [extended(chains[0], fn)]

    def _add_call(self, call: Apply, refusal: str | None = None) -> None:
        self._open.difference_update(call.names or list(self._open))
        last = self.later[-1] if self.later else None
        if not isinstance(last, Calls) or (call.threads and not last.is_user_code):
            self.later.append(last := Calls(len(self.later)))
        is_known = is_library_transform(call.fn)
        last.add(Call(call, refusal, self._raw, is_known and not call.threads))
        if moves_pixels(call.fn):
            self.moved.append(call.names)
        elif not is_known:
            self._raw = self._raw.difference(call.names or self._raw)

    def _add_record(
        self, record: str, names: tuple[str, ...], rest: list[Transform], refusal: str | None
    ) -> None:
        chain = self.chains.get(names[0])
        is_stored = chain is not None and chain.subject in ("image", "mask")
        if chain is None or not is_stored or not self._open.issuperset(names):
            cause = (
                "only stored images and masks that no Python code has seen can tell. Decode them "
                "by their type or by decoders.mask, and put your own code after this transform"
            )
        elif rest:
            cause = (
                f"{describe(rest[0])} runs as Python, as {refusal}. Move it and what follows it "
                "to a later transform()"
            )
        elif chain.is_warped:
            cause = (
                "it may be rotated, sheared or shifted. Move those transforms, RandAugment and "
                "its kin among them, to a later transform()"
            )
        else:
            self.records[record] = names[0], chain
            return
        raise UsageError(f"record={record!r} cannot tell what {names[0]!r} shows: {cause}.")
