"""Fetch from remote tars in which a sample's fields lie far apart."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from wdsload.feeds.reading import Arena, ChunkBytes
from wdsload.feeds.remote import KeptPieces, RemoteReader
from wdsload.feeds.samples import BadSamples, Samples, Window
from wdsload.spec.definition import Branch


class ScatteredReader(RemoteReader):
    """Plans each field as if it were a sample, so that what lies between fields is not fetched.

    A row's `piece` is then a ticket for the pieces of its fields.
    """

    def __init__(self, branches: Sequence[Branch], cancel: threading.Event, budget: int) -> None:
        super().__init__(branches, cancel, budget)
        self._tickets: dict[int, list[int]] = {}
        self._ticket_numbers = itertools.count()

    def ahead(self, windows: Iterator[Window], lanes: int, spread: int = 0) -> Iterator[Window]:
        waiting: deque[Window] = deque()

        def by_field(window: Window) -> Window:
            waiting.append(window)
            count, slots = window.samples.cells.shape
            return Window(_fields(window.samples, *np.indices((count, slots))), [])

        for planned in super().ahead(map(by_field, windows), 2 * lanes, spread):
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
        try:
            stored = super().read(self._planned_fields(samples), arena)
        except BadSamples as error:
            causes = {row % len(samples): cause for row, cause in error.causes.items()}
            raise BadSamples(causes) from None
        return ChunkBytes(samples, lambda size: stored.data)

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
        fields = _fields(samples, *np.indices(pieces.T.shape)[::-1])
        fields.info["piece"] = pieces.T.ravel()
        return fields


def _fields(samples: Samples, rows: np.ndarray, slots: np.ndarray) -> Samples:
    """A row for each of these cells."""
    rows, at = rows.ravel(), (rows.reshape(-1, 1), slots.reshape(-1, 1))
    cells, chosen = samples.cells[at], samples.chosen[at]
    return Samples(samples.info[rows], samples.keys[rows], cells, chosen, None, samples.fields)
