"""`shuffle`: a new order for each epoch."""

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.spec.definition import Definition, Shuffle


def shuffled(definition: Definition, seed: int, run: int | None) -> Definition:
    seed = arguments.whole("seed", seed)
    if definition.blend:
        raise UsageError("A blend is shuffled already. Give it a seed with blend(..., seed=).")
    if run is not None:
        definition.branches[0].indexed("shuffle(run=...)")
        run = arguments.whole("run", run, 1)
    call = f"shuffle(seed={seed}{'' if run is None else f', run={run}'})"
    return definition.after(call, shuffle=Shuffle(seed, run))
