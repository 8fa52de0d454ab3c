"""`where`: keep the samples for which an SQL condition is true."""

import numpy as np

from wdsload.columns import arrays
from wdsload.columns.entries import in_stretches
from wdsload.columns.sql.expression import EXAMPLE, Expression
from wdsload.errors import UsageError
from wdsload.plan.bitmap import BitmapBuilder, Kept
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition


class Condition(Expression):
    def __init__(self, definition: Definition, text: str) -> None:
        if not isinstance(text, str):
            hint = " For a function, use filter." if callable(text) else ""
            raise UsageError(f"where takes an SQL condition, {EXAMPLE}, not {text!r}.{hint}")
        super().__init__(definition, text, f"where({arrays.shown(text)})", is_condition=True)

    def holds(self, entries: np.ndarray) -> np.ndarray:
        """Those of these entries for which it is true."""
        return self.values(entries).to_numpy()


def where(definition: Definition, text: str) -> Definition:
    check_order("where", definition)
    condition, kept = Condition(definition, text), BitmapBuilder(definition.selection.count)
    for entries in in_stretches(definition.selection.count):
        kept.add(condition.holds(entries))
    return definition.after(f"where({text!r})", selection=Kept(definition.selection, kept.finish()))
