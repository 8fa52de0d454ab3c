"""Everything that a pipeline's methods have said, as plain data. Nothing here reads or runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from wdsload.dataset.dataset import Dataset
from wdsload.dataset.streams import Streams
from wdsload.errors import UsageError
from wdsload.plan.groups.members import Groups
from wdsload.plan.packs import Packs
from wdsload.plan.schedule import Bucket
from wdsload.plan.selection import Everything, Selection
from wdsload.spec.stages import Apply, Stage

if TYPE_CHECKING:
    import numpy as np
    import pyarrow


class Opening(NamedTuple):
    """How a dataset was opened, so that a saved selection can open it again."""

    urls: tuple[str, ...]
    split: str | None
    group: str | None
    index_dir: str | None


class Merging(NamedTuple):
    """How the samples of a pack become one entry, and the stages that follow."""

    merge: Callable[[list[dict[str, Any]]], Any] | None
    stages: tuple[Stage, ...] = ()
    column: str = ""  # of the lengths
    limit: float = 0
    cuts: bool = False
    is_group: bool = False  # of `together`, which merges rows that are not valid too


class Branch(NamedTuple):
    """One dataset with its own stages. A mix has several."""

    dataset: Dataset | Streams
    stages: tuple[Stage, ...] = ()
    max_bad_share: float | None = None  # None: a bad sample raises
    joins: tuple["Join", ...] = ()
    opening: Opening | None = None
    source: str | None = None  # its name in a blend
    merging: Merging | None = None  # after pack_sequences
    defined: tuple["Defined", ...] = ()

    @property
    def partners(self) -> list[tuple["Join", "Branch"]]:
        """The joins that add other shards' fields, each with the branch of those shards."""
        joins = self.joins
        return [(j, j.other.branches[0]) for j in joins if isinstance(j.other, Definition)]

    @property
    def fields(self) -> tuple[str, ...]:
        """Empty where only reading would tell them."""
        if not self.joins:
            return self.dataset.fields
        added = (field for _, partner in self.partners for field in partner.fields)
        return tuple(sorted({*self.dataset.fields, *added}))

    def with_stage(self, stage: Stage) -> "Branch":
        if (merging := self.merging) is None:
            return self._replace(stages=(*self.stages, stage))
        return self._replace(merging=merging._replace(stages=(*merging.stages, stage)))

    def indexed(self, what: str = "This") -> Dataset:
        if isinstance(self.dataset, Streams):
            raise self.refusal(what)
        return self.dataset

    @staticmethod
    def refusal(what: str) -> UsageError:
        return UsageError(
            f"{what} needs an index, but this pipeline was opened with index=False. Open it "
            "without that; for large remote data, run `wdsload index` on the shards first."
        )


@dataclass(frozen=True, eq=False)
class Join:
    """A table or other shards, whose rows belong to samples by equal values. See `matcher_of`."""

    base: Branch  # with the earlier joins, and no stages
    other: "tuple[str, ...] | pyarrow.Table | Definition"  # URLs, or what was given
    on: tuple[tuple[str, str], ...]  # our column and theirs
    saved_names: tuple[str, ...] | None = None  # of its columns, when a selection was saved
    cell_rules: int = 2  # by which CSV cells get their types; a saved selection keeps its own


@dataclass(frozen=True, eq=False)
class Defined:
    """A column that `define` made."""

    name: str
    values: "pyarrow.Array"
    numbers: "np.ndarray | None"  # of their samples, ascending; None: from the first on
    joins: int  # how many of the branch's came before it


class Shuffle(NamedTuple):
    seed: int
    run: int | None  # None: from the size of the data
    is_sticky: bool = False


class WeightedSource(NamedTuple):
    """One source of a blend. Its branches and entries follow those of the one before it."""

    name: str
    share: Fraction
    selection: Selection
    run: int | None  # None: from the size of the data
    packs: Packs | None


@dataclass(frozen=True)
class Batching:
    size: int | tuple[int, ...]  # the same for all buckets, or for each
    is_global: bool
    drop_last: bool = False
    collate: Callable[[list[dict[str, Any]]], Any] | None = None
    buckets: tuple[Bucket, ...] | None = None
    stages: tuple[Apply, ...] = ()  # on whole batches
    # If set, rows that are not valid are dropped, and a step with no valid row keeps this many.
    fewest_rows: int | None = None


@dataclass(frozen=True)
class Definition:
    """A whole pipeline. It never changes, and is the same on every rank."""

    branches: tuple[Branch, ...]
    selection: Selection
    shuffle: Shuffle | None = None
    batching: Batching | None = None
    tuple_names: tuple[str, ...] | None = None
    packs: Packs | None = None  # of the selection's entries; those of a blend are in its sources
    blend: tuple[WeightedSource, ...] = ()
    calls: tuple[str, ...] = ()  # that made it, for people
    excluded: tuple["np.ndarray", ...] = ()  # if any: ascending sample numbers, by branch
    groups: Groups | None = None  # of the selection's entries

    def after(self, call: str, **changes: Any) -> "Definition":
        return replace(self, calls=(*self.calls, call), **changes)

    def with_stage(self, call: str, stage: Stage) -> "Definition":
        """It works on what comes at this point: samples, packs or batches."""
        if (batching := self.batching) and isinstance(stage, Apply):
            return self.after(call, batching=replace(batching, stages=(*batching.stages, stage)))
        return self.after(call, branches=tuple(each.with_stage(stage) for each in self.branches))

    def stages_of(self, branch: Branch) -> list[Stage]:
        """All that a branch's samples go through. A merge or a collate function counts as a map."""
        stages = [*branch.stages]
        if merging := branch.merging:
            stages += [Apply(None, merging.merge)] if merging.merge else []
            stages += merging.stages
        if batching := self.batching:
            stages += [Apply(None, batching.collate)] if batching.collate else []
            stages += batching.stages
        return stages

    def delivers(self, name: str) -> bool:
        """Whether `to_tuple` keeps a value, or was not called."""
        return self.tuple_names is None or name in ";".join(self.tuple_names).split(";")

    @classmethod
    def of(cls, branch: Branch) -> "Definition":
        """All of one dataset, in stored order."""
        dataset = branch.dataset
        return cls((branch,), Everything(dataset.count, dataset.nbytes, dataset.fingerprint))

    @property
    def streams(self) -> Streams | None:
        """The shards, if they were opened with index=False. Then there is one branch."""
        first = self.branches[0].dataset
        return first if isinstance(first, Streams) else None

    @property
    def count(self) -> int | None:
        """The entries of an epoch, where that is known."""
        if self.blend:
            return None
        if self.groups:
            return self.groups.count * self.groups.rows
        return self.streams.total if self.streams else (self.packs or self.selection).count

    @property
    def drop_last(self) -> bool:
        return bool(self.batching and self.batching.drop_last)

    @property
    def buckets(self) -> tuple[Bucket, ...] | None:
        return self.batching.buckets if self.batching else None

    @property
    def entry_buckets(self) -> tuple[Bucket, ...]:
        if self.groups:
            return (Bucket(self.groups.count * self.groups.rows),)
        return self.sample_buckets if self.packs is None else (Bucket(self.packs.count),)

    @property
    def sample_buckets(self) -> tuple[Bucket, ...]:
        """The buckets of the selection's own entries, before any packing."""
        return (Bucket(self.selection.count),) if self.buckets is None else self.buckets

    def global_sizes(self, world: int) -> tuple[int, ...]:
        """Each bucket's global batch size. Unbatched samples go one to a step."""
        if (batching := self.batching) is None:
            return (world,)
        given = batching.size
        sizes = given if isinstance(given, tuple) else (given,) * len(self.entry_buckets)
        for size in sizes:
            if batching.is_global and size % world:
                below = size - size % world
                fitting = f"{below} or {below + world}" if below else world
                raise UsageError(
                    f"global_size={size} cannot be shared equally among {world} ranks. Use a "
                    f"multiple of {world}, such as {fitting}, or give the size per rank."
                )
        if not batching.is_global:
            sizes = tuple(size * world for size in sizes)
        if self.groups and (each := sizes[0] // world) % (rows := self.groups.rows):
            fitting = (each // rows + 1) * rows * (world if batching.is_global else 1)
            raise UsageError(
                f"together({rows}) keeps each group on one rank, so a rank's batch must be a "
                f"multiple of {rows}, not {each}. Use batch({'global_size=' * batching.is_global}"
                f"{fitting}), for example."
            )
        return sizes
