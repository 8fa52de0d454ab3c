"""`repeat`: each sample several times an epoch."""

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.selection import Repeated
from wdsload.select.counts import MAX_ENTRIES
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition


def repeated(definition: Definition, n: int) -> Definition:
    check_order("repeat", definition)
    n = arguments.whole("The count of repeat", n, 0)
    if n * definition.selection.count >= MAX_ENTRIES:
        raise UsageError(f"repeat({n}) would make an epoch of more than 2**62 samples.")
    return definition.after(f"repeat({n})", selection=Repeated(definition.selection, n))
