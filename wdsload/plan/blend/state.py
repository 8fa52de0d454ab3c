"""A blend's position: a step, and the records of its sources at its last change."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, Self

from wdsload.common.arguments import whole
from wdsload.errors import StateError
from wdsload.plan.blend.draws import Span
from wdsload.plan.blend.rounds import Added, Drawn, Leg, PoolRecord
from wdsload.plan.blend.steps import (
    MOST_STEPS,
    BlendedBuckets,
    BlendedRows,
    Blending,
    Contents,
    SourceRecord,
)
from wdsload.plan.hashing import derive
from wdsload.plan.state import STATE_VERSION, Position, marks_of, reading_state

# "whole-buckets" are those of drop_last.
BatchKind = Literal["rows", "buckets", "whole-buckets"]


@dataclass(frozen=True, eq=False)
class BlendSetting:
    """All that decides a blend's steps from `origin` on."""

    sources: tuple[SourceRecord, ...]  # by name; with those that were dropped
    seed: int
    kind: BatchKind
    origin: int = 0

    @functools.cached_property
    def blending(self) -> Blending:
        if self.kind == "rows":
            return BlendedRows(self.sources, self.seed, self.origin)
        return BlendedBuckets(self.sources, self.seed, self.origin, self.kind == "whole-buckets")

    @functools.cached_property
    def text(self) -> str:
        return json.dumps([*map(_listed, self.sources)])

    def position(self, step: int) -> "BlendPosition":
        fingerprint = f"{derive(self.text, self.seed, self.kind, self.origin):016x}"
        drawn = [source for source in self.sources if source.share]
        return BlendPosition(
            fingerprint,
            self.seed,
            max(source.run for source in drawn),
            is_permuted=any(source.is_permuted for source in drawn),
            step=step,
            setting=self,
        )

    def changed(
        self, step: int, wanted: Sequence[SourceRecord], kind: BatchKind, keeps_debts: bool = True
    ) -> "BlendSetting":
        """What holds from `step` on. Sources of `wanted` that are known have at most grown."""
        drawn = [_choices(source) for source in self.sources if source.share]
        if kind == self.kind and drawn == [_choices(source) for source in wanted if source.share]:
            return self
        known = self.blending.records_at(step)
        if not keeps_debts:
            known = [*map(_without_debts, known)]
        records = {source.name: source._replace(share=Fraction()) for source in known}
        for source in wanted:
            old = records.get(source.name)
            records[source.name] = source if old is None else _continued(old, source)
        return BlendSetting(tuple(records[name] for name in sorted(records)), self.seed, kind, step)


@dataclass(frozen=True, kw_only=True)
class BlendPosition(Position):
    """A blend has no epochs, so only its step moves."""

    setting: BlendSetting

    @property
    def order(self) -> str:
        return "blend"

    def at_start(self, epoch: int) -> Self:
        return self

    def advanced(self, sizes: tuple[int, ...], steps: int, finished: bool) -> Self:
        return replace(self, step=self.step + steps)

    def at_origin(self, sizes: tuple[int, ...]) -> Self:
        return replace(self, step=self.setting.origin)

    def to_state(self) -> dict[str, Any]:
        setting = self.setting
        marks = f"order=blend step={self.step} since={setting.origin} batches={setting.kind}"
        marks += "" if setting.kind == "rows" else " debts=1"
        return super().to_state() | {
            "version": STATE_VERSION,
            "fingerprint": f"{self.fingerprint} {marks}",
            "history": json.loads(setting.text),
        }


def saved_blend(state: Any) -> BlendPosition:
    marks = marks_of(state)
    if marks.get("order") != "blend":
        raise StateError(
            "This state was not saved from a blend, and a blend cannot tell from it which samples "
            "have come. Finish the epoch with the loader as it was, or leave the state out."
        )
    with reading_state():
        return _parsed(state, marks)


def has_debts(state: Any) -> bool:
    """Whether a change carries over what is owed. A state without the mark has other batches."""
    return "debts" in marks_of(state)


def _parsed(state: Mapping[str, Any], marks: dict[str, str]) -> BlendPosition:
    kinds: dict[str, BatchKind] = {kind: kind for kind in ("rows", "buckets", "whole-buckets")}
    sources = tuple(_source(*each) for each in state["history"])
    origin = int(marks["since"])
    setting = BlendSetting(sources, whole("seed", state["seed"]), kinds[marks["batches"]], origin)
    position = setting.position(whole("step", int(marks["step"]), origin, MOST_STEPS))
    if position.fingerprint != marks["fingerprint"]:
        raise ValueError("its history does not match its fingerprint")
    return position


def _choices(source: SourceRecord) -> object:
    pools = [pool[:2] for pool in source.pools]
    return *source[:4], source.contents.counts, pools


def _without_debts(source: SourceRecord) -> SourceRecord:
    return source._replace(pools=tuple(pool._replace(owed=0) for pool in source.pools), owed=0)


def _continued(old: SourceRecord, new: SourceRecord) -> SourceRecord:
    """New members join the round under way."""
    pools = list(new.pools)
    for at, (before, now) in enumerate(zip(old.pools, new.pools, strict=False)):
        legs = before.legs
        if legs and (added := now.members - before.members):
            legs = (*legs, Added(added, new.run))
        pools[at] = now._replace(legs=legs, owed=before.owed)
    return new._replace(pools=tuple(pools), round=old.round, owed=old.owed)


def _listed(source: SourceRecord) -> list[object]:
    # Lists alone: torch.distributed.checkpoint would make keys of what is inside a dict.
    pools = [*map(_listed_pool, source.pools)]
    listed = [source.name, str(source.share), *source[2:4], source.contents, source.round, pools]
    return [*listed, source.owed] if source.owed else listed


def _listed_pool(pool: PoolRecord) -> list[object]:
    legs = [[*leg.span, *leg[1:]] if isinstance(leg, Drawn) else leg for leg in pool.legs]
    return [pool.members, pool.size, legs, *([pool.owed] if pool.owed else [])]


def _source(
    name: str,
    share: str,
    run: int,
    is_permuted: bool,
    contents: Any,
    number: int,
    pools: Any,
    owed: int = 0,
) -> SourceRecord:
    identity, digest, shards, counts = contents
    numerator, _, denominator = str(share).partition("/")
    return SourceRecord(
        name,
        Fraction(int(numerator), whole("A share", int(denominator or 1), 1)),
        run,
        is_permuted,
        Contents(identity, digest, tuple(shards), tuple(counts)),
        tuple(_pool(*each) for each in pools),
        number,
        owed,
    )


def _pool(members: int, size: int, legs: Any, owed: int = 0) -> PoolRecord:
    return PoolRecord(members, size, tuple(map(_leg, legs)), owed)


def _leg(numbers: Sequence[int]) -> Leg:
    return Added(*numbers) if len(numbers) == 2 else Drawn(Span(*numbers[:3]), *numbers[3:])
