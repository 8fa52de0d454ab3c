"""The text of `Loader.explain`."""

from collections.abc import Iterator

from wdsload import native
from wdsload.distributed.ranks import Placement
from wdsload.engine.runner import Setup
from wdsload.feeds.indexed import Share, is_fetched_whole
from wdsload.feeds.remote import CONNECTIONS
from wdsload.ops.calls import Calls, label
from wdsload.ops.program import Program
from wdsload.plan.state import Position
from wdsload.spec.definition import Definition
from wdsload.spec.stages import describe


def explain(
    setup: Setup,
    share: Share,
    placement: Placement,
    order: list[tuple[str, str]],
    steps: int | None,
) -> str:
    definition, compute = setup.definition, setup.compute
    sizes = " or ".join(map(str, sorted(set(share.sizes))))
    buckets = f" in {len(share.sizes)} buckets" if len(share.sizes) != 1 else ""
    count = "an unknown number of" if steps is None else f"{definition.selection.count:,}"
    length = "" if steps is None else f"{steps} "
    lines = [
        ("plan", f"{count} samples{buckets}, {length}steps of {sizes} over all ranks"),
        ("rank", f"{placement.rank} of {placement.world} (from {placement.origin})"),
        *order,
    ]
    for branch, program in zip(definition.branches, compute.programs, strict=True):
        dataset = branch.dataset
        lines.append(("data", f"{dataset.name}, {dataset.shard_count:,} shards"))
        lines += _stages(program)
    if (batching := definition.batching) is not None:
        if batching.collate:
            lines.append(("batch", f"collate={describe(batching.collate)}: Python"))
        lines += [("batch", f"{label(stage)}: Python") for stage in batching.stages]
    lines.append(("workers", _workers(setup)))
    if setup.device:
        finished = ", ".join(map(repr, compute.on_device))
        levels = f"; {finished} travels as uint8 and is normalised there" if finished else ""
        if setup.device.decoded:
            levels = f"; nvJPEG decodes {', '.join(map(repr, setup.device.decoded))}"
        lines.append(("device", f"{setup.device.device}, copied ahead of the consumer{levels}"))
    return "\n".join(f"{topic:8}{text}" for topic, text in lines)


def order_and_reading(
    definition: Definition, share: Share, position: Position
) -> list[tuple[str, str]]:
    order = "stored order"
    if position.seed is not None:
        runs = "a full shuffle" if position.run == 1 else f"runs of {position.run:,} neighbours"
        order = f"{runs}, seed {position.seed}"
    reading = (
        f"long ranges on {CONNECTIONS} connections, up to {share.lookahead / 2**20:,.0f} MiB ahead"
    )
    if all(branch.dataset.is_local for branch in definition.branches):
        reading = "local files"
    elif is_fetched_whole(definition, share, position):
        reading = "fetched whole and kept in memory, since the data is small"
    return [("order", order), ("read", f"{reading}; every field's checksum is verified")]


def _stages(program: Program) -> Iterator[tuple[str, str]]:
    kernel = "Pillow, since the C kernel is not available (see `wdsload doctor`)"
    if native.available():
        kernel = f"native C kernel ({native.describe()['isa']})"
    for slot in program.slots:
        chain = program.chains.get(slot.name)
        source = f"{slot.name!r} from {';'.join(slot.fields)}"
        if chain is not None:
            path = "numpy, a batch at a time" if chain.is_array else kernel
            yield "decode", f"{source} with {', '.join(map(describe, chain.taken))}: {path}"
        elif slot.decoder is bytes:
            yield "decode", f"{source}: left as bytes"
        elif program.is_user_decoded(slot):
            yield "decode", f"{source}: Python, by your decoder"
        else:
            yield "decode", f"{source}: built-in, by its type"
    explained = set()
    for step in program.steps:
        if not isinstance(step, Calls):
            yield "stage", f"tokenize({step.name!r}): built-in, a chunk at a time"
            continue
        for call in step.calls:
            why = "threads=True" if call.threads else "seeded per sample"
            if call.name in program.refusals and call.name not in explained:
                why += f"; not recognised, as {program.refusals[call.name]}"
                explained.add(call.name)
            yield "stage", f"{label(call)}: Python ({why})"


def _workers(setup: Setup) -> str:
    if not setup.workers:
        return "none: everything runs in the calling thread"
    if setup.compute.runs_user_code:
        return f"{setup.workers} worker processes, since Python code would hold the GIL"
    return f"{setup.workers} threads, since every stage is built-in or declared thread-safe"
