"""`shuffle`: a new order for each epoch."""

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.spec.definition import Definition, Shuffle

NO_STICKY_BLEND = (
    "A blend cannot be sticky, since its rows take turns at the sources. Leave sticky out, or use "
    "epochs, as in wdsload.mix([rare.repeat(3), common]).shuffle(sticky=True)."
)


def shuffled(definition: Definition, seed: int, run: int | None, sticky: bool) -> Definition:
    seed = arguments.whole("seed", seed)
    if not isinstance(sticky, bool):
        raise UsageError(f"sticky must be True or False, not {sticky!r}.")
    if sticky:
        definition.branches[0].indexed("shuffle(sticky=True)")
    if definition.blend and sticky:
        raise UsageError(NO_STICKY_BLEND)
    if definition.blend:
        raise UsageError("A blend is shuffled already. Give it a seed with blend(..., seed=).")
    if run is not None:
        definition.branches[0].indexed("shuffle(run=...)")
        run = arguments.whole("run", run, 1)
    options = ("" if run is None else f", run={run}") + (", sticky=True" if sticky else "")
    return definition.after(f"shuffle(seed={seed}{options})", shuffle=Shuffle(seed, run, sticky))
