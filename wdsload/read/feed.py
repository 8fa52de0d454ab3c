"""What every kind of feed offers to the loader and the engine."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wdsload.errors.redaction import scrub
from wdsload.format.media_headers import field_role
from wdsload.plan.position import Position
from wdsload.read.local import Arena, ChunkBytes, FieldReader
from wdsload.read.samples import BadSamples, SampleFault, Samples, Window
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import slots_of

LOOKAHEAD_BYTES = 2**30
LACKS_FIELD = "it has no field"  # starts the cause of a sample that is bad, but not damaged
Explanation = list[tuple[str, str]]  # topic and text


class RankShare(NamedTuple):
    """One rank's part of a job."""

    sizes: tuple[int, ...]  # the global batch size of each bucket
    rank: int = 0
    world: int = 1
    lookahead: int = LOOKAHEAD_BYTES
    is_padded: bool = True  # so that all ranks take equal steps
    spare_memory: int = 0  # that `lookahead` may grow to, for an order that counts on more


class Feed(ABC):
    """One rank's steps, epoch after epoch.

    They follow from the definition, the share and a position alone, never from timing.
    """

    fields: tuple[tuple[str, ...], ...]  # of each branch, as far as they are known before reading
    start: Position  # of epoch 0
    check_pictures: Callable[["Supply", Samples, ChunkBytes], None]
    no_length: str  # why `steps_left` is None, if it is
    is_length_sure = True  # or only reading shows whether there are steps
    crosses_epochs = True  # whether one supply can go on into the next epoch
    can_pick = True

    def __init__(self, definition: Definition, share: RankShare) -> None:
        self.definition, self.share = definition, share
        self.refusals: dict[str, str] = {}  # as in `Plan`

    @property
    def is_full_until_last_step(self) -> bool:
        """Whether all rows are sure to be valid, but in the last step of an epoch."""
        definition = self.definition
        may_skip = any(branch.max_bad_share is not None for branch in definition.branches)
        has_gaps = may_skip or definition.excluded or definition.buckets
        return self.is_length_sure and self.start.has_epochs and not has_gaps

    @abstractmethod
    def steps_left(self, position: Position) -> int | None:
        """Of the position's epoch. None if that shows only at the end."""

    @abstractmethod
    def padding_steps(self) -> int:
        """The steps of an epoch in which this rank has only padding. TypeError if unknown."""

    @abstractmethod
    def supply(self, position: Position, steps: int | None = None) -> "Supply":
        """The rest of the position's epoch, or so many steps if it `crosses_epochs`."""

    @abstractmethod
    def resumed(self, saved: Position) -> Position:
        """Where a saved position leaves this feed. StateError if it does not fit."""

    @abstractmethod
    def pick(self, position: Position, steps: Sequence[int], salt: int = 0) -> "Supply":
        """Just these steps, counted from the position. A `salt` gives other random numbers."""

    @abstractmethod
    def explain(self, position: Position) -> Explanation: ...

    def clear(self) -> None:  # noqa: B027
        """Free whatever is kept from pass to pass."""


class Supply(ABC):
    """The steps of one pass. One thread takes the windows, and any thread reads their rows."""

    reader: FieldReader
    entries = 0  # how many `spot_check` can give, over all ranks
    _absent_advice = ""  # for a sample that lacks a field

    def __init__(self, feed: Feed, position: Position) -> None:
        self.definition, self.share, self.first_step = feed.definition, feed.share, position.step
        self.cancel, self._check_pictures = threading.Event(), feed.check_pictures
        # If not, `spot_check` draws by weight, without end.
        self.has_epochs = feed.start.has_epochs

    @property
    @abstractmethod
    def rows(self) -> int:
        """About how many this rank takes in the epochs that the pass has begun."""

    @abstractmethod
    def windows(self) -> Iterator[Window]: ...

    @abstractmethod
    def substitutes(self, bad: Samples, attempt: int) -> Samples: ...

    def peers(self, bad: Samples) -> Iterator[Samples]:
        """All that could share a bucket's batch with this one row, in one order on every rank."""
        raise NotImplementedError

    def spot_check(self, places: range) -> Samples:
        """These places of one shuffle of all the entries, which is the same on every rank.

        Like `peers`, it leaves out excluded samples.
        """
        raise NotImplementedError

    @abstractmethod
    def shard_name(self, samples: Samples, row: int) -> str: ...

    @abstractmethod
    def stored_fields(self, samples: Samples, row: int) -> list[str]: ...

    def where(self, samples: Samples, row: int) -> str:
        return f"{self.shard_name(samples, row)}, sample {samples.key(row)!r}"

    def fault(self, samples: Samples, row: int, cause: str) -> SampleFault:
        return SampleFault(
            self.shard_name(samples, row), samples.key(row), scrub(cause.rstrip("."))
        )

    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        """Raises BadSamples for damaged data, and for samples that lack a named field."""
        stored = self.reader.read(samples, arena)
        if samples.cells.size and samples.cells["size"].min() < 0:
            causes = {}
            for own in np.unique(samples.info["branch"]).tolist():
                branch = self.definition.branches[own]
                for at, slot in enumerate(slots_of(branch.stages, samples.fields[own])):
                    lacks = (samples.cells["size"][:, at] < 0) & slot.required
                    for row in np.flatnonzero(lacks & (samples.info["branch"] == own)).tolist():
                        present = self.stored_fields(samples, row)
                        causes[row] = _lacks(slot.fields, present, branch, self._absent_advice)
            if causes:
                raise BadSamples(causes)
        self._check_pictures(self, samples, stored)
        return stored


def _lacks(wanted: tuple[str, ...], present: list[str], branch: Branch, advice: str) -> str:
    cause = f"{LACKS_FIELD} {' or '.join(map(repr, wanted))}, only {present}"
    roles = {*filter(None, map(field_role, wanted))}
    if joined := [f for f in wanted if any(f in other.fields for _, other in branch.partners)]:
        cause += (
            ". It may have no partner in the joined shards: leave such samples out with "
            f'where("{joined[0]!r} IN fields")'
        )
    elif dotted := [name for name in present if name.rpartition(".")[2] in wanted]:
        cause += (
            f". A field's name is all that follows the first dot of its file's name, so name "
            f'{dotted[0]!r} in decode, or open the shards with group="last_dot"'
        )
    elif alike := [name for name in present if field_role(name) in roles]:
        cause += f". To take that too, write {';'.join([*wanted, alike[0]])!r} in decode"
    else:
        cause += advice
    return cause
