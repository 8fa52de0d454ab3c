"""Which verbs must come before which."""

from wdsload.errors import UsageError
from wdsload.spec.definition import Definition

_GATHERING = {"bucket", "pack_sequences"}
# These look at the entries of epoch 0, and hold to what they saw.
_FIXING = {"select", "where", "filter", "split", "balance", "weighted", "expand"} | _GATHERING
_CHOOSING = _FIXING | {"repeat", "mix", "together"}

_NEED_INDEX = _CHOOSING | {"blend", "define", "join", "attach", "table", "save"}
_BEFORE_BATCH = _CHOOSING | {"blend", "define", "join", "attach", "decode", "tokenize", "batch"}
_BEFORE_BLEND = _CHOOSING - _GATHERING | {"blend", "save"}
_BEFORE_PACKS = _CHOOSING | {"attach", "decode", "define", "save"}
_BEFORE_TUPLES = {
    *("mix", "blend", "pack_sequences", "together"),
    *("attach", "decode", "transform", "map", "tokenize", "to_tuple"),
}


def check_order(verb: str, definition: Definition) -> None:
    """Refuse a verb that cannot follow the calls that made this definition."""
    if verb in _NEED_INDEX:
        definition.branches[0].indexed(verb)
    if verb in _BEFORE_BATCH and definition.batching is not None:
        raise UsageError(
            f"{verb} works on samples, but this pipeline is already batched. Call it before "
            "batch or bucket, and call those only once."
        )
    if verb in _BEFORE_TUPLES and definition.tuple_names is not None:
        raise UsageError(f"{verb} needs the names in a dict. Call it before to_tuple.")
    if verb in _BEFORE_BLEND and definition.blend:
        advice = "Call it on each source, before blend"
        if verb in ("mix", "blend"):
            advice = "List all the sources in one blend"
        elif verb == "together":
            advice = "Use wdsload.mix, and call together on that"
        raise UsageError(f"{verb} cannot follow blend, which is endless. {advice}.")
    if definition.groups and verb in (
        _BEFORE_PACKS if definition.groups.is_merged else _CHOOSING
    ) | {"blend", "save"}:
        advice = {
            "blend": "Use wdsload.mix, and call together on that",
            "bucket": "Use batch",
            "pack_sequences": "Use one of the two",
            "together": "Call it once",
        }.get(verb, "Call it before together")
        raise UsageError(f"{verb} cannot follow together. {advice}.")
    if verb in _BEFORE_PACKS and any(branch.merging for branch in definition.branches):
        advice = {
            "mix": "Mix first, or use blend, whose weights then count packs",
            "bucket": "Packs are nearly equal in length, so use batch",
            "pack_sequences": "Call it once for each source",
            "together": "Use one of the two",
        }.get(verb, "Call it before pack_sequences")
        raise UsageError(f"{verb} works on samples, but these are packed already. {advice}.")
    if verb in _FIXING | {"define"} and (thinning := definition.selection.thinning):
        advice = f"Call {verb} before {thinning.method}"
        if verb in _GATHERING:
            advice = "Weigh whole sources with wdsload.blend"
        raise UsageError(
            f"{verb} would fix the samples of epoch 0, but {thinning.method} takes only some of "
            f"them each epoch, so the rest would never come. {advice}, or pass "
            f"size={thinning.size} to {thinning.method}, which then takes them all."
        )
