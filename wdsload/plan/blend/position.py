"""A blend's position: a step, and the records of its sources at its last change."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, Self

from wdsload.common.lazy import lazy
from wdsload.plan.blend.rounds import Added
from wdsload.plan.blend.steps import (
    BlendedBuckets,
    BlendedRows,
    Blending,
    SourceRecord,
)
from wdsload.plan.hashing import derive
from wdsload.plan.position import Position

# "whole-buckets" are those of drop_last.
BatchKind = Literal["rows", "buckets", "whole-buckets"]


@dataclass(frozen=True, eq=False)
class BlendSetting:
    """All that decides a blend's steps from `origin` on."""

    sources: tuple[SourceRecord, ...]  # by name; with those that were dropped
    seed: int
    kind: BatchKind
    origin: int = 0

    @lazy
    def blending(self) -> Blending:
        if self.kind == "rows":
            return BlendedRows(self.sources, self.seed, self.origin)
        return BlendedBuckets(self.sources, self.seed, self.origin, self.kind == "whole-buckets")

    def position(self, step: int) -> "BlendPosition":
        text = json.dumps(self.sources, default=str)
        fingerprint = f"{derive(text, self.seed, self.kind, self.origin):016x}"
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
    keeps_debts: bool = True  # whether a change at this step carries over what is owed
    has_epochs = False

    @property
    def order(self) -> str:
        return "blend"

    def at_start(self, epoch: int) -> Self:
        return self

    def advanced(self, sizes: tuple[int, ...], steps: int, finished: bool) -> Self:
        return replace(self, step=self.step + steps)

    def at_origin(self, sizes: tuple[int, ...]) -> Self:
        return replace(self, step=self.setting.origin)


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
