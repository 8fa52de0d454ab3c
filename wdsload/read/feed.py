"""What every kind of feed offers to the loader and the engine."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wdsload.errors import StateError
from wdsload.plan.state import WAY_OUT, Position
from wdsload.read.local import Arena, ChunkBytes, FieldReader
from wdsload.read.picture_checks import PictureChecks
from wdsload.read.samples import BadSamples, Samples, Window
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import slots_of

LOOKAHEAD_BYTES = 2**30
Explanation = list[tuple[str, str]]  # topic and text


class RankShare(NamedTuple):
    """One rank's part of a job."""

    sizes: tuple[int, ...]  # the global batch size of each group
    rank: int = 0
    world: int = 1
    lookahead: int = LOOKAHEAD_BYTES
    is_padded: bool = True  # so that all ranks take equal steps


class Feed(ABC):
    """One rank's steps, epoch after epoch.

    They follow from the definition, the share and a position alone, never from timing.
    """

    fields: tuple[tuple[str, ...], ...]  # of each branch, as far as they are known before reading
    start: Position  # of epoch 0
    has_epochs = True

    def __init__(self, definition: Definition, share: RankShare) -> None:
        self.definition, self.share = definition, share
        self.pictures = PictureChecks(definition)
        # Why a default run will not do, by source of a blend. A state may yet bring its own run,
        # so these wait for the first pass.
        self.refusals: dict[str, str] = {}

    @abstractmethod
    def steps_left(self, position: Position) -> int | None:
        """Of the position's epoch. None if that shows only at the end."""

    @abstractmethod
    def padding_steps(self) -> int:
        """The steps of an epoch in which this rank has only padding. TypeError if unknown."""

    @abstractmethod
    def supply(self, position: Position) -> "Supply":
        """The rest of the position's epoch."""

    def onward(self, position: Position, steps: int) -> "Supply":
        """Steps that go on from the position: that many if it can, else the rest of its epoch."""
        return self.supply(position)

    def restored(self, position: Position, state: object) -> Position:
        """Where a saved state leaves the loader that is at `position`."""
        saved = position.restored(state, self.share.sizes, length := self.steps_left(self.start))
        if not saved.finished and not self._is_possible(saved, length):
            raise StateError(
                f"This loader state is damaged: it counts {saved.steps_taken:,} steps of an epoch "
                f"that has fewer. {WAY_OUT}"
            )
        return saved

    def _is_possible(self, position: Position, length: int | None) -> bool:
        return length is None or position.steps_taken <= length + self.definition.drop_last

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

    def __init__(self, feed: Feed) -> None:
        self.definition, self.share = feed.definition, feed.share
        self.cancel, self._pictures = threading.Event(), feed.pictures
        self.has_epochs = feed.has_epochs  # if not, `spot_check` draws by weight, without end

    @property
    @abstractmethod
    def rows(self) -> int:
        """About how many this rank takes in the epochs that the pass has begun."""

    @abstractmethod
    def windows(self) -> Iterator[Window]: ...

    @abstractmethod
    def substitutes(self, bad: Samples, attempt: int) -> Samples: ...

    def spot_check(self, places: range) -> Samples:
        """These places of one shuffle of all the entries, which is the same on every rank."""
        raise NotImplementedError

    @abstractmethod
    def shard_name(self, samples: Samples, row: int) -> str: ...

    @abstractmethod
    def stored_fields(self, samples: Samples, row: int) -> list[str]: ...

    def where(self, samples: Samples, row: int) -> str:
        return f"{self.shard_name(samples, row)}, sample {samples.key(row)!r}"

    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        """Raises BadSamples for damaged data, and for samples that lack a named field."""
        stored = self.reader.read(samples, arena)
        if samples.cells.size and samples.cells["size"].min() < 0:
            causes = {}
            for own in np.unique(samples.info["branch"]).tolist():
                source = self.definition.branches[own]
                for column, slot in enumerate(slots_of(source.stages, samples.fields[own])):
                    lacks = (samples.cells["size"][:, column] < 0) & slot.required
                    for row in np.flatnonzero(lacks & (samples.info["branch"] == own)).tolist():
                        present = self.stored_fields(samples, row)
                        causes[row] = _lacks(
                            slot.fields, present, source, bool(self.definition.streams)
                        )
            if causes:
                raise BadSamples(causes)
        self._pictures.check(self, samples, stored)
        return stored


def _lacks(wanted: tuple[str, ...], present: list[str], branch: Branch, is_streamed: bool) -> str:
    cause = f"it has no field {' or '.join(map(repr, wanted))}, only {present}"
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
    elif is_streamed:
        cause += ". If the file lies elsewhere in the tar, open it with index=True, which finds it"
    return cause
