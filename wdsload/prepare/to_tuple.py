"""`to_tuple`: tuples in place of dicts, also for a collate function, and the marks they lack."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from wdsload.errors import UsageError
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.names import check_name


def as_tuples(definition: Definition, names: tuple[str, ...]) -> Definition:
    check_order("to_tuple", definition)
    if len(names) == 1 and isinstance(names[0], str):
        names = tuple(names[0].split())
    if not names:
        raise UsageError('to_tuple needs names, as in to_tuple("image", "label").')
    for name in names:
        check_name("to_tuple", name, definition)
    return definition.after(f"to_tuple({', '.join(map(repr, names))})", tuple_names=names)


def check_padding_shows(definition: Definition, world: int, batches: Iterable[Any]) -> None:
    """Data in stored order is for evaluation, where a repeated sample falsifies the result.

    `batches` are the pipeline's own, and are looked at only to see what the user's code returns.
    """
    batching, names = definition.batching, definition.tuple_names
    assert batching is not None
    if definition.shuffle or batching.drop_last or batching.fewest_rows is not None:
        return
    repeats = sum(-bucket.count % world for bucket in definition.entry_buckets)
    if definition.groups:
        repeats = definition.groups.padding(world)
    if not (repeats or definition.excluded):
        return
    if isinstance(batching.collate, TupleCollate) and names is None:
        is_marked = "__valid__" in batching.collate.names or _has_marks(next(iter(batches)))
    elif names is None:
        is_marked = not (batching.collate or batching.stages) or _has_marks(next(iter(batches)))
    else:
        is_marked = "__valid__" in names
    if is_marked:
        return
    if definition.excluded:
        raise UsageError(
            "Other samples would stand in for the excluded ones, and these tuples could not tell "
            'which. Leave those rows out with load(valid_only=True), or add "__valid__" to them.'
        )
    if definition.groups:
        raise UsageError(
            f"To fill its groups, together would repeat a sample in {repeats:,} row(s), and these "
            'tuples could not tell which. Add "__valid__" to them, or use load(valid_only=True).'
        )
    raise UsageError(
        f"To give {world} ranks equal batches, {repeats:,} row(s) would repeat a sample, and these "
        "tuples could not tell which. Leave those rows out with load(valid_only=True), drop the "
        'short batch with drop_last=True, or add "__valid__" to the tuples.'
    )


def _has_marks(batch: Any) -> bool:
    """A mapping is given them. A tuple may pass them on, and other objects cannot be judged."""
    if not isinstance(batch, tuple | list):
        return not hasattr(batch, "shape")
    return any(map(_is_mark, batch))


def _is_mark(item: Any) -> bool:
    if isinstance(item, Mapping):
        return "__valid__" in item
    if isinstance(item, tuple | list):
        return any(map(_is_mark, item))
    return isinstance(item, bool) or (
        str(getattr(item, "dtype", "")).endswith("bool") and item.ndim <= 1
    )


class TupleCollate:
    """Takes dicts, as the engine's collate functions do, and calls `func` with tuples."""

    def __init__(
        self, func: Callable[[list[Any]], Any] | None, names: tuple[str, ...] | None
    ) -> None:
        if func is None or names is None:
            raise UsageError(
                "tuples=True hands the tuples of to_tuple to collate, so it needs both, as in "
                'to_tuple("image", "label").batch(8, collate=fn, tuples=True).'
            )
        self.func, self.names = func, names

    def __call__(self, samples: list[dict[str, Any]]) -> Any:
        return self.func([tuple(_value(each, name) for name in self.names) for each in samples])


def _value(sample: dict[str, Any], name: str) -> Any:
    for each in name, *name.split(";"):
        if each in sample:
            return sample[each]
    raise UsageError(
        f"Sample {sample['__key__']!r} has no {name!r} for to_tuple, only {sorted(sample)}."
    )
