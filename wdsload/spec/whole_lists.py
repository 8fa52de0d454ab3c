"""A pattern such as "*.jpg" may not pass over the 1.png between 0.jpg and 2.jpg in silence."""

import functools
import re
from collections.abc import Iterable, Mapping

from wdsload.errors import UsageError
from wdsload.format.media_headers import field_role, field_type
from wdsload.spec.stages import Decode, Slot

_NUMBER = re.compile(r"\d+")


def check_lists(stage: Decode, counts: Mapping[str, int], total: int, whose: str) -> None:
    """`counts` says how many of `total` samples have each field."""
    _check(_without_decoders(stage), counts, total, whose)


def check_lists_of(stage: Decode, samples: Iterable[Iterable[str]]) -> None:
    """Of each sample by its fields, where no index tells them all beforehand."""
    slots = _without_decoders(stage)
    for fields in samples:
        _check_one(slots, tuple(fields))


def _without_decoders(stage: Decode) -> tuple[Slot, ...]:
    return tuple(Slot(slot.name, slot.fields) for slot in stage.slots)


@functools.lru_cache(1024)
def _check_one(slots: tuple[Slot, ...], fields: tuple[str, ...]) -> None:
    _check(slots, dict.fromkeys(fields, 1), 1, "a sample")


def _check(slots: tuple[Slot, ...], counts: Mapping[str, int], total: int, whose: str) -> None:
    stored = list(counts)
    taken = {slot: {f for each in slot.among(stored) for f in each.fields} for slot in slots}
    spare = [field for field in stored if not any(field in own for own in taken.values())]
    for slot, own in taken.items():
        twins = _twins(slot, spare, own)
        if not _lie_beside(twins, counts, total):
            raise _refusal(slot, list(twins), stored, own, whose)


def _lie_beside(twins: dict[str, str], counts: Mapping[str, int], total: int) -> bool:
    """Whether those files come with their twins, as masks do, and not in their place."""
    are_as_many = all(counts[field] == counts.get(twin) for field, twin in twins.items())
    if are_as_many and any(2 * counts[field] > total for field in twins):
        return True
    return all(counts.get(twin) == total for twin in twins.values())


def _twins(slot: Slot, spare: list[str], own: set[str]) -> dict[str, str]:
    """The fields that are numbered like the slot's own, each with the name that it would take."""
    forms, twins = {form for form in map(_form, own) if "0" in form} or {"0"}, {}
    for pattern in _strict_patterns(slot):
        kind, taker = field_type(pattern).lstrip("*"), Slot(slot.name, (pattern,))
        for field in spare:
            stem = field.removesuffix(field_type(field))
            twin, role = stem + kind, field_role(field)
            if _form(field) in forms and role and role == field_role(twin) and taker.takes(twin):
                twins[field] = twin
    return twins


def _strict_patterns(slot: Slot) -> list[str]:
    return [each for each in slot.fields if "*" in each and not each.endswith("?")]


def _form(field: str) -> str:
    return _NUMBER.sub("0", field.rpartition(".")[0])


def _refusal(
    slot: Slot, left: list[str], stored: list[str], own: set[str], whose: str
) -> UsageError:
    strict = _strict_patterns(slot)
    stems = (pattern.removesuffix(field_type(pattern).lstrip("*")) for pattern in strict)
    more = sorted({stem + field_type(field) for stem in stems for field in left})
    if not {*filter(Slot(slot.name, (*more,)).takes, stored)} <= {*own, *left}:
        more = left  # a pattern would take such as 0.mask.png too
    lenient = (each + "?" * (each in strict) for each in slot.fields)
    return UsageError(
        f"decode({slot.name}={';'.join(slot.fields)!r}) would leave files such as {left[0]} out of "
        f"the lists of {whose}. To take them too, write {';'.join([*slot.fields, *more])!r}. "
        f"To leave them out, write {';'.join(lenient)!r}."
    )
