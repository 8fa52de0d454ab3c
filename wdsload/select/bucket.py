"""`bucket`: batch only samples that share a name."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from wdsload.columns.metadata import Metadata, apply_to_metadata
from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.schedule import Bucket
from wdsload.prepare.batch import Collate, Size, checked_batching
from wdsload.select.counts import check_listable
from wdsload.select.expand import checked_name
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Batching, Definition
from wdsload.spec.stages import describe


def bucketed(
    definition: Definition,
    key: str | Callable[[Metadata], Hashable],
    size: Size | None,
    global_size: Size | None,
    drop_last: bool,
    collate: Collate | None,
) -> Definition:
    check_order("bucket", definition)
    given, shown = checked_batching("bucket", size, global_size, drop_last, collate)
    buckets = _buckets(definition, key)
    sizes = _sizes(buckets, given) if callable(given) else given
    batching = Batching(sizes, global_size is not None, bool(drop_last), collate, buckets)
    named = repr(key) if isinstance(key, str) else describe(key)
    return definition.after(f"bucket({named}, {shown})", batching=batching)


def _sizes(buckets: tuple[Bucket, ...], size_of: Callable[[Hashable], int]) -> tuple[int, ...]:
    names = (bucket.name for bucket in buckets)
    return tuple(arguments.whole(f"The size of bucket {n!r}", size_of(n), 1) for n in names)


def _buckets(definition: Definition, key: Any) -> tuple[Bucket, ...]:
    """In order of first appearance, which unlike a hash is the same in every process."""
    numbers: dict[Hashable, int] = {}

    def number(name: Hashable) -> int:
        return numbers.setdefault(checked_name("A bucket's name", name), len(numbers))

    if isinstance(key, list | tuple):
        values_shown = ", ".join(f"sample[{name!r}]" for name in key)
        raise UsageError(
            f"bucket takes one column. For several, pass lambda sample: ({values_shown})."
        )
    check_listable("bucket", definition.selection)
    if isinstance(key, str):
        from wdsload.columns.catalog import entry_column

        owners, values = entry_column(definition, key).classes()
        names = values.to_pylist()
    else:
        arguments.function("The argument of bucket", key)
        owners = np.fromiter(map(number, apply_to_metadata(definition, key)), np.int64)
        names = list(numbers)
    members = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
    return tuple(Bucket(len(own), name, own) for name, own in zip(names, members, strict=False))
