"""Choose a definition's plan, and tell it what it needs to know of the datasets."""

import functools
import itertools
from collections.abc import Sequence

from wdsload.dataset.dataset import Dataset
from wdsload.errors import UsageError
from wdsload.plan.blend.plan import BlendPlan
from wdsload.plan.blend.sources import BlendSource
from wdsload.plan.epochs import EpochPlan
from wdsload.plan.groups.plan import GroupPlan
from wdsload.plan.plan import Batches, Entries, Plan, Stored
from wdsload.plan.selection import Selection
from wdsload.read.class_order import limit_of_classes
from wdsload.read.feed import RankShare
from wdsload.spec.definition import Definition


def plan_for(definition: Definition, share: RankShare) -> Plan:
    datasets = (branch.indexed() for branch in definition.branches)
    selection, buckets = definition.selection, definition.buckets
    is_batched = definition.batching is not None
    batches = Batches(
        share.sizes, share.rank, share.world, buckets, definition.drop_last, is_batched
    )
    seed, run, is_sticky = definition.shuffle or (None, None, False)
    if not definition.blend:
        entries = Entries(selection, definition.packs, run, _stored(selection, [*datasets]))
        if definition.groups is None:
            return EpochPlan(entries, seed, batches, is_sticky)
        if is_sticky:
            raise UsageError(
                "shuffle(sticky=True) keeps each row's samples, but together draws new groups in "
                "each epoch. Leave sticky out."
            )
        return GroupPlan(entries, definition.groups, seed, batches)
    sources, first = [], 0
    for source in definition.blend:
        stored = _stored(source.selection, [*itertools.islice(datasets, source.selection.branches)])
        entries = Entries(source.selection, source.packs, source.run, stored)
        sources.append(BlendSource(source.name, source.share, entries, first, buckets))
        first += source.selection.count
    assert seed is not None
    return BlendPlan(sources, selection.nbytes, seed, batches)


def _stored(selection: Selection, datasets: Sequence[Dataset]) -> Stored:
    return Stored(
        sum(dataset.nbytes for dataset in datasets),
        tuple(dataset.shard_count for dataset in datasets),
        functools.partial(_fingerprints, datasets),
        functools.partial(limit_of_classes, selection, datasets),
    )


def _fingerprints(datasets: Sequence[Dataset], shards: tuple[int, ...]) -> list[str]:
    return [dataset.fingerprint_of(first) for dataset, first in zip(datasets, shards, strict=True)]
