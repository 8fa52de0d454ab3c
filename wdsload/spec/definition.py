"""Everything that a pipeline's methods have said, as plain data."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from wdsload.common.arguments import whole
from wdsload.errors import UsageError
from wdsload.plan.schedule import Group
from wdsload.plan.selection import Selection
from wdsload.shards.dataset import Dataset
from wdsload.spec.stages import Apply

if TYPE_CHECKING:
    from wdsload.spec.stages import Stage

Size = int | Callable[[Hashable], int]


class Branch(NamedTuple):
    """One dataset with its own stages. A mix has several."""

    dataset: Dataset
    stages: "tuple[Stage, ...]" = ()
    max_bad_share: float | None = None  # None: a bad sample raises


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


@dataclass(frozen=True)
class Definition:
    branches: tuple[Branch, ...]
    selection: Selection
    shuffle: Shuffle | None = None
    batching: Batching | None = None
    tuple_names: tuple[str, ...] | None = None

    @property
    def groups(self) -> tuple[Group, ...]:
        if self.batching and self.batching.buckets is not None:
            return self.batching.buckets
        return (Group(self.selection.count),)


def global_sizes(definition: Definition, world: int) -> tuple[int, ...]:
    """Each group's global batch size. Unbatched samples go one to a step."""
    batching = definition.batching
    if batching is None:
        return (world,)
    sizes = []
    for group in definition.groups:
        size = batching.size(group.name) if callable(batching.size) else batching.size
        size = whole(f"The size of bucket {group.name!r}", size, 1)
        if batching.is_global and size % world:
            below = size - size % world
            fitting = f"{below} or {below + world}" if below else world
            raise UsageError(
                f"global_size={size} cannot be shared equally among {world} ranks. Use a multiple "
                f"of {world}, such as {fitting}, or give the size per rank."
            )
        sizes.append(size if batching.is_global else size * world)
    return tuple(sizes)
