"""Fetch from remote tars in which a sample's fields lie far apart, or in several tars."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from wdsload.read.held import Keeping
from wdsload.read.joined_fields import field_rows, read_by_field
from wdsload.read.local import Arena, ChunkBytes
from wdsload.read.remote import KeptPieces, RemoteReader
from wdsload.read.samples import Samples, Window
from wdsload.spec.definition import Branch


class ScatteredReader(RemoteReader):
    """Plans each field as if it were a sample, so that what lies between fields is not fetched.

    A row's `piece` is then a ticket for the pieces of its fields.
    """

    def __init__(self, branches: Sequence[Branch], cancel: threading.Event, budget: int) -> None:
        super().__init__(branches, cancel, budget)
        self._tickets: dict[int, list[int]] = {}
        self._ticket_numbers = itertools.count()

    def ahead(
        self,
        windows: Iterator[Window],
        lanes: int,
        spread: int = 0,
        drifts: bool = False,
        keeping: Keeping | None = None,
    ) -> Iterator[Window]:
        waiting: deque[Window] = deque()

        def by_field(window: Window) -> Window:
            waiting.append(window)
            count, slots = window.samples.cells.shape
            return Window(field_rows(window.samples, *np.indices((count, slots))), [])

        fields = map(by_field, windows)
        for planned in super().ahead(fields, 2 * lanes, spread, drifts, keeping):
            window = waiting.popleft()
            tickets = list(itertools.islice(self._ticket_numbers, len(window.samples)))
            pieces = planned.samples.info["piece"].reshape(window.samples.cells.shape)
            self._tickets.update(zip(tickets, pieces.tolist(), strict=True))
            window.samples.info["piece"] = tickets
            yield window

    def whole(
        self, windows: Iterator[Window], everything: Sequence[Samples], kept: KeptPieces
    ) -> Iterator[Window]:
        return self.ahead(windows, 1)

    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        fields = self._planned_fields(samples)
        return read_by_field(super().read, samples, fields, arena, self._branches)

    def release(self, samples: Samples) -> None:
        super().release(self._planned_fields(samples))
        for ticket in samples.info["piece"].tolist():
            self._tickets.pop(ticket, None)

    def _planned_fields(self, samples: Samples) -> Samples:
        """Slot by slot, which is how a chunk's bytes lie."""
        pieces = np.full(samples.cells.shape, -1)
        for row, ticket in enumerate(samples.info["piece"].tolist()):
            own = self._tickets.get(ticket, [])
            pieces[row, : len(own)] = own
        fields = field_rows(samples, *np.indices(pieces.T.shape)[::-1])
        fields.info["piece"] = pieces.T.ravel()
        return fields
