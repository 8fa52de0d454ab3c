"""`bucket`: batch only samples that share a name."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from wdsload.columns.metadata import Metadata, apply_to_metadata
from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.schedule import Bucket
from wdsload.prepare.batch import Collate, batching_of
from wdsload.select.counts import check_listable
from wdsload.select.expand import checked_name
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition, Size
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
    batching, shown = batching_of("bucket", size, global_size, drop_last, collate)
    batching = replace(batching, buckets=_buckets(definition, key))
    named = repr(key) if isinstance(key, str) else describe(key)
    definition = definition.after(f"bucket({named}, {shown})", batching=batching)
    definition.global_sizes(1)  # for its error
    return definition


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
