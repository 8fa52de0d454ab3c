"""Everything that a pipeline's methods have said, as plain data."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from wdsload.common.arguments import whole
from wdsload.errors import UsageError
from wdsload.plan.schedule import Group
from wdsload.plan.selection import Selection
from wdsload.shards.dataset import Dataset
from wdsload.shards.unindexed import Streams
from wdsload.spec.stages import Apply, Stage

Size = int | Callable[[Hashable], int]


class Branch(NamedTuple):
    """One dataset with its own stages. A mix has several."""

    dataset: Dataset | Streams
    stages: tuple[Stage, ...] = ()
    max_bad_share: float | None = None  # None: a bad sample raises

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


class Shuffle(NamedTuple):
    seed: int
    run: int | None  # None: from the size of the data


@dataclass(frozen=True)
class Batching:
    size: Size
    is_global: bool
    drop_last: bool = False
    collate: Callable[[list[dict[str, Any]]], Any] | None = None
    buckets: tuple[Group, ...] | None = None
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

    @property
    def streams(self) -> Streams | None:
        """The shards, if they were opened with index=False. Then there is one branch."""
        first = self.branches[0].dataset
        return first if isinstance(first, Streams) else None

    @property
    def count(self) -> int | None:
        """The entries of an epoch, where that is known."""
        return self.streams.total if self.streams else self.selection.count

    @property
    def drop_last(self) -> bool:
        return bool(self.batching and self.batching.drop_last)

    @property
    def buckets(self) -> tuple[Group, ...] | None:
        return self.batching.buckets if self.batching else None

    @property
    def groups(self) -> tuple[Group, ...]:
        return (Group(self.selection.count),) if self.buckets is None else self.buckets

    def global_sizes(self, world: int) -> tuple[int, ...]:
        """Each group's global batch size. Unbatched samples go one to a step."""
        if (batching := self.batching) is None:
            return (world,)
        sizes = []
        for group in self.groups:
            size = batching.size(group.name) if callable(batching.size) else batching.size
            size = whole(f"The size of bucket {group.name!r}", size, 1)
            if batching.is_global and size % world:
                below = size - size % world
                fitting = f"{below} or {below + world}" if below else world
                raise UsageError(
                    f"global_size={size} cannot be shared equally among {world} ranks. Use a "
                    f"multiple of {world}, such as {fitting}, or give the size per rank."
                )
            sizes.append(size if batching.is_global else size * world)
        return tuple(sizes)
