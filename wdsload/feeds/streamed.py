"""The source for unindexed shards: streamed bytes, laid out as if an index had found them."""

import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from wdsload.engine.compute import Compute
from wdsload.errors import StateError
from wdsload.feeds.indexed import Share
from wdsload.feeds.reading import Arena, Layout, Reader
from wdsload.feeds.remote import Window
from wdsload.feeds.samples import INFO, BadSamples, Samples
from wdsload.feeds.shard_streams import Feeds, Streamed, Streams
from wdsload.feeds.stream_steps import Division, Step, Steps
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.portions import steps_taken
from wdsload.plan.state import Position
from wdsload.shards.index import CELL, encode_text
from wdsload.shards.probe import IMAGE_TYPES, field_type, probe
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply, Decode

log = logging.getLogger("wdsload")

_WINDOW_ROWS = 1024
_WINDOW_BYTES = 8 * 2**20
_ROWS_ASSUMED = 1000  # of an epoch whose end has not been seen, for max_bad_share
_ITSELF = -1


def streams_of(definition: Definition) -> Streams:
    return cast(Streams, definition.branches[0].dataset)


def with_wanted_fields(definition: Definition) -> Definition:
    """Take the fields that the stages name as present, so that their paths are chosen up front."""
    branch, batching = definition.branches[0], definition.batching
    wanted: set[str] = set()
    made: set[str] = set()
    for stage in branch.stages:
        if isinstance(stage, Decode):
            if stage.slots:
                wanted |= {field for slot in stage.slots for field in slot.fields}
                break
        elif stage.name is None:
            break  # a map can make any name
        else:
            wanted |= {stage.name} - made
            if not isinstance(stage, Apply):
                made |= {stage.lengths_name, *stage.pad_ids}
    else:
        if not (batching and (batching.collate or batching.stages)):
            wanted |= {each for name in definition.tuple_names or () for each in name.split(";")}
            wanted -= made
    fields = tuple(sorted(field for field in wanted if not field.startswith("__")))
    streams: Any = replace(streams_of(definition), fields=fields)
    return replace(definition, branches=(branch._replace(dataset=streams),))


class StreamSource:
    """With `is_even`, gives exactly the steps that the count makes; otherwise reads to the end."""

    def __init__(
        self,
        definition: Definition,
        compute: Compute,
        share: Share,
        position: Position,
        *,
        is_even: bool,
    ) -> None:
        self._streams, self._compute = streams_of(definition), compute
        self._key = derive("streamed", position.seed or 0, position.epoch, share.rank)
        self._taken = steps_taken(position)
        self._size = share.sizes[0] // share.world
        first = next(iter(definition.branches[0].stages), None)
        self._keeps_all = not (isinstance(first, Decode) and first.slots)
        self.cancel = threading.Event()
        max_bad_share = definition.branches[0].max_bad_share
        feeds = Feeds(self._streams, max_bad_share, share.lookahead, self.cancel)
        drop_last = bool(definition.batching and definition.batching.drop_last)
        division = Division(share.rank, share.world, self._size, drop_last, is_even)
        self._steps = Steps(self._streams, feeds, division, position, max_bad_share is not None)
        self._held = _HeldReader(definition, compute, feeds)
        self.reader: Reader = self._held

    @property
    def rows(self) -> int:
        steps = self._steps
        if steps.share is not None:
            return steps.share
        return steps.seen if steps.has_ended else max(steps.seen, _ROWS_ASSUMED)

    def windows(self) -> Iterator[Window]:
        """A window's steps have the same fields, so that no batch depends on its neighbours."""
        steps = iter(self._steps)
        self._read_past(steps)
        entry = self._taken * self._size
        for fields, group in self._groups(steps):
            sizes = [len(step.samples) for step in group]
            streamed = [sample for step in group for sample in step.samples]
            spares = [step.spares for step in group for _ in step.samples]
            entries = np.arange(entry, entry + len(streamed))
            self._held.rows.update(enumerate(zip(streamed, spares, strict=True), entry))
            samples = self._samples(streamed, fields, entries, self._key)
            valid = [row < step.valid for step in group for row in range(len(step.samples))]
            samples.info["valid"] = valid
            entry += len(streamed)
            yield samples, sizes

    def _read_past(self, steps: Iterator[Step]) -> None:
        if self._taken:
            log.info("Resuming without an index: reading past %d batches.", self._taken)
        passed = sum(1 for _ in itertools.islice(steps, self._taken))
        if passed < self._taken:
            raise StateError(
                f"This state was saved after {self._taken:,} steps, but {self._streams.name} ends "
                f"after {passed:,}, so it is other data. Leave the state out and call set_epoch."
            )

    def _groups(self, steps: Iterator[Step]) -> Iterator[tuple[tuple[str, ...], list[Step]]]:
        group: list[Step] = []
        fields: tuple[str, ...] = ()
        rows = nbytes = given = 0
        try:
            for step in steps:
                own = self._fields(step)
                if group and own != fields:
                    yield fields, group
                    group, rows, nbytes = [], 0, 0
                fields = own
                group.append(step)
                rows += len(step.samples)
                nbytes += sum(sample.nbytes for sample in step.samples)
                # Windows start at one step and double, so that the first batch comes at once.
                if rows >= min(given, _WINDOW_ROWS) or nbytes >= _WINDOW_BYTES:
                    yield fields, group
                    group, rows, nbytes, given = [], 0, 0, given + rows
        except Exception:
            if group:  # the steps before a fault are sound
                yield fields, group
            raise
        if group:
            yield fields, group

    def _fields(self, step: Step) -> tuple[str, ...]:
        if not self._keeps_all:
            return self._streams.fields
        # A spare's fields too, or a step of bad samples would have no room for its substitutes.
        found = (sample.fields for sample in itertools.chain(step.samples, step.spares[:1]))
        return tuple(sorted(set(self._streams.fields).union(*found)))

    def _samples(
        self, streamed: Sequence[Streamed], fields: tuple[str, ...], entries: np.ndarray, key: int
    ) -> Samples:
        program = self._compute.program(0, fields)
        stored = np.zeros((len(streamed), len(fields)), CELL)
        for column, field in enumerate(fields):
            found = (sample.fields.get(field) for sample in streamed)
            stored["size"][:, column] = [-1 if data is None else len(data) for data in found]
        cells, chosen = program.choose(stored)
        for column, slot in enumerate(program.slots):
            if program.types(slot) & IMAGE_TYPES:
                names = (slot.fields[choice] for choice in chosen[:, column].tolist())
                media = [
                    probe(name, sample.fields.get(name, b"")) if _is_image(name) else (0, 0, 0)
                    for name, sample in zip(names, streamed, strict=True)
                ]
                own = cells[:, column]
                own["width"], own["height"], own["frames"] = zip(*media, strict=True)
        info = np.zeros(len(streamed), INFO)
        info["entry"], info["seed"], info["piece"] = entries, scramble(entries, key), _ITSELF
        info["shard"] = [sample.shard for sample in streamed]
        keys = np.array([encode_text(sample.key) for sample in streamed], "S")
        views = program.views(cells, info["seed"])
        return Samples(info, keys, cells, chosen, views, None, (fields,))

    def substitutes(self, bad: Samples, attempt: int) -> Samples:
        """Samples that this rank holds anyway. Each is tried once before any is tried again."""
        places, streamed = [], []
        for entry in bad.info["entry"].tolist():
            own, spares = self._held.rows[entry]
            order = scramble(np.arange(len(spares)), derive(self._key, entry)).argsort()
            places.append(order[(attempt - 1) % len(order)] if spares else _ITSELF)
            streamed.append(spares[places[-1]] if spares else own)
        key = derive(self._key, "substitute")
        samples = self._samples(streamed, bad.fields[0], bad.info["entry"], key)
        samples.info["piece"] = places
        return samples

    def shard_name(self, samples: Samples, row: int) -> str:
        return self._streams.shard_name(int(samples.info["shard"][row]))


def _is_image(field: str) -> bool:
    return field_type(field) in IMAGE_TYPES


class _HeldReader(Reader):
    """Holds each row's bytes until it is computed. A row's `piece` says which spare stands in."""

    def __init__(self, definition: Definition, compute: Compute, feeds: Feeds) -> None:
        super().__init__(definition.branches, compute.field_of)
        self._compute, self._feeds = compute, feeds
        self.rows: dict[int, tuple[Streamed, Sequence[Streamed]]] = {}

    def read(self, samples: Samples, arena: Arena) -> Layout:
        places = zip(samples.info["entry"].tolist(), samples.info["piece"].tolist(), strict=True)
        streamed = [
            self.rows[entry][0] if place == _ITSELF else self.rows[entry][1][place]
            for entry, place in places
        ]
        causes = {row: sample.fault for row, sample in enumerate(streamed) if sample.fault}
        layout = Layout(samples, arena)
        memory = layout.data.data
        for column, slot in enumerate(self._compute.program(0, samples.fields[0]).slots):
            starts, choices = layout.offsets[column].tolist(), samples.chosen[:, column].tolist()
            for row, sample in enumerate(streamed):
                if data := sample.fields.get(slot.fields[choices[row]]):
                    memory[starts[row] : starts[row] + len(data)] = data
                elif data is None and slot.required:
                    # No index has checked the names, so this is where a misspelt one shows.
                    wanted = " or ".join(map(repr, slot.fields))
                    causes.setdefault(row, f"it has no field {wanted}, only {[*sample.fields]}")
        if causes:
            raise BadSamples(causes)
        return layout

    def release(self, samples: Samples) -> None:
        for entry in samples.info["entry"].tolist():
            self.rows.pop(entry, None)

    def stop(self) -> None:
        self._feeds.stop()

    def close(self) -> None:
        self._feeds.close()
        self.rows.clear()
