"""`attach`: put the values of columns into the samples."""

from collections.abc import Mapping, Sequence

from wdsload.columns.catalog import Catalog
from wdsload.errors import UsageError
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Attach


def attached(
    definition: Definition, columns: Sequence[str], named: Mapping[str, str]
) -> Definition:
    check_order("attach", definition)
    names, wanted = (*columns, *named), (*columns, *named.values())
    if not names:
        raise UsageError('attach needs columns, as in attach("cls", score="json.similarity").')
    for catalog in map(Catalog, definition.branches):
        for column in wanted:
            catalog[column].check()
    for name in names:
        if name.startswith("__") or (name in named and name in columns):
            raise UsageError(f"attach: {name!r} is given twice, or is a name of the loader's own.")
    branches = tuple(
        b.with_stage(Attach(names, wanted, len(b.joins), len(b.defined)))
        for b in definition.branches
    )
    shown = [*map(repr, columns), *(f"{name}={column!r}" for name, column in named.items())]
    return definition.after(f"attach({', '.join(shown)})", branches=branches)
