"""Hand a collate function the tuples of `to_tuple`."""

from collections.abc import Callable
from typing import Any

from wdsload.errors import UsageError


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
        self.func, self._names = func, names

    def __call__(self, samples: list[dict[str, Any]]) -> Any:
        return self.func([tuple(_value(each, name) for name in self._names) for each in samples])


def _value(sample: dict[str, Any], name: str) -> Any:
    for each in name, *name.split(";"):
        if each in sample:
            return sample[each]
    raise UsageError(
        f"Sample {sample['__key__']!r} has no {name!r} for to_tuple, only {sorted(sample)}."
    )
