"""The text of `Loader.explain`."""

from wdsload.engine.engine import Engine
from wdsload.job.job import Job
from wdsload.ops.user_code.calls import label
from wdsload.plan.position import Position
from wdsload.read.exclusions import describe_excluded
from wdsload.spec.stages import describe


def explain(engine: Engine, job: Job, position: Position, steps: int | None) -> str:
    feed, compiled, sender = engine.feed, engine.compiled, engine.sender
    definition, share = feed.definition, feed.share
    sizes = " or ".join(map(str, sorted(set(share.sizes))))
    buckets = f" in {len(share.sizes)} buckets" if len(share.sizes) != 1 else ""
    count = "an unknown number of" if steps is None else f"{definition.count:,}"
    count = "endless" if definition.blend else count
    entries = "packs" if definition.packs else "samples"
    length = "" if steps is None else f"{steps} "
    lines = [
        ("plan", f"{count} {entries}{buckets}, {length}steps of {sizes} over all ranks"),
        ("rank", f"{job.rank} of {job.world} (from {job.origin})"),
        *feed.explain(position),
    ]
    if definition.excluded:
        lines.append(("exclude", describe_excluded(definition)))
    for branch, program in zip(definition.branches, compiled.programs, strict=True):
        lines.append(("data", f"{branch.dataset.name}, {branch.dataset.shard_count:,} shards"))
        lines += [line for operation in program.operations for line in operation.explain()]
        if branch.merging:
            how = f"merge={describe(branch.merging.merge)}" if branch.merging.merge else "lists"
            topic = "merge" if branch.merging.is_group else "pack"
            lines.append((topic, f"{how}, then {len(branch.merging.stages)} stages: Python"))
    if (batching := definition.batching) is not None:
        if batching.collate:
            lines.append(("batch", f"collate={describe(batching.collate)}: Python"))
        where = "on the device" if compiled.batches.on_device else "Python"
        lines += [("batch", f"{label(stage)}: {where}") for stage in batching.stages]
    lines.append(("workers", _workers(engine)))
    if sender:
        finished = ", ".join(map(repr, compiled.on_device))
        levels = f"; {finished} travels as uint8 and is normalised there" if finished else ""
        if sender.decoded:
            levels = f"; nvJPEG decodes {', '.join(map(repr, sender.decoded))}"
        lines.append(("device", f"{sender.device}, copied ahead of the consumer{levels}"))
    return "\n".join(f"{topic:8}{text}" for topic, text in lines)


def _workers(engine: Engine) -> str:
    if not (count := engine.pool.size):
        return "none: everything runs in the calling thread"
    if engine.compiled.runs_user_code:
        return f"{count} worker processes, since Python code would hold the GIL"
    return f"{count} threads, since every stage is built-in or declared thread-safe"
