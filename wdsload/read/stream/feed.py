"""The feed for unindexed shards: streamed bytes, laid out as if an index had found them."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from wdsload.dataset.streams import Streams
from wdsload.errors import StateError, UsageError
from wdsload.format.index import CELL, encode_name
from wdsload.format.media_headers import IMAGE_TYPES, field_type, probe
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.position import BUILD_AS_IT_WAS, Position
from wdsload.read.feed import Explanation, Feed, RankShare, Supply
from wdsload.read.local import Arena, ChunkBytes, FieldReader
from wdsload.read.picture_checks import TESTED, BranchFiles, FileTest, PictureChecks
from wdsload.read.samples import INFO, BadSamples, Samples, Window, fill_slots
from wdsload.read.stream import steps as stream_steps
from wdsload.read.stream.portions import rows_per_rank
from wdsload.read.stream.shards import ShardThreads, Streamed
from wdsload.read.stream.steps import StreamStep, StreamSteps
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.names import named_fields
from wdsload.spec.stages import Decode, slots_of
from wdsload.spec.whole_lists import check_lists_of

log = logging.getLogger("wdsload")

_WINDOW_ROWS = 1024
_WINDOW_BYTES = 8 * 2**20
_ROWS_ASSUMED = 1000  # of an epoch whose end has not been seen, for max_bad_share
_ITSELF = -1


class StreamedFeed(Feed):
    """Each rank reads its portions of the shards from start to end."""

    no_length = "The length is unknown: pass count to open(), or index the shards."
    is_length_sure = crosses_epochs = can_pick = False

    def __init__(self, definition: Definition, share: RankShare, streams: Streams) -> None:
        super().__init__(definition, share)
        if streams.total is None and share.is_padded and share.world > 1:
            raise UsageError(
                f"{share.world} ranks cannot take equal steps over {streams.name}, since "
                "nothing tells how many samples it has. Pass the number as open(..., count=N), "
                "or run `wdsload index` on the shards once."
            )
        self.streams = streams
        # Those that the stages name are taken as present, so that their paths are chosen up front.
        self.fields = (named_fields(definition),)
        self.check_pictures = _StreamedPictureChecks(definition).check
        seed = definition.shuffle.seed if definition.shuffle else None
        self.start = Position(f"{definition.selection.identity:016x}", seed, 1, world=share.world)

    def resumed(self, saved: Position) -> Position:
        sizes, world = self.share.sizes, self.share.world
        saved.check_belongs_to(self.start, sizes)
        if not saved.finished:
            for stretch in saved.history:
                if (saved.world, stretch.sizes) != (world, sizes):
                    raise StateError(
                        f"This state was saved within an epoch at world size {saved.world} and "
                        f"global batch size {stretch.sizes[0]}, but this loader has {world} and "
                        f"{sizes[0]}. With index=False these can change only between epochs; with "
                        f"an index (`wdsload index`), at any step. {BUILD_AS_IT_WAS}"
                    )
            length = self.steps_left(self.start)
            if length is not None and saved.steps_taken > length + self.definition.drop_last:
                raise saved.past_the_end()
        return replace(saved, world=world)

    def steps_left(self, position: Position) -> int | None:
        if (total := self.streams.total) is None:
            return None
        size, world = self.share.sizes[0], self.share.world
        rows = rows_per_rank(total, size, world, self.definition.drop_last)
        return max(-(-rows // (size // world)) - position.steps_taken, 0)

    def padding_steps(self) -> int:
        if self.share.world > 1 and not self.definition.drop_last:
            raise TypeError("With index=False and valid_only, a rank's length is unknown.")
        return 0

    def supply(self, position: Position, steps: int | None = None) -> Supply:
        return _StreamedSupply(self, position)

    def pick(self, position: Position, steps: Sequence[int], salt: int = 0) -> NoReturn:
        raise self.definition.branches[0].refusal("Taking a step by its number")

    def explain(self, position: Position) -> Explanation:
        order = "stored order, a run of it to each rank"
        if position.seed is not None:
            order = (
                f"shuffled shards, {stream_steps.LANES} at a time, through a buffer of up to "
                f"{stream_steps.BUFFER_SAMPLES:,} samples and {stream_steps.BUFFER_BYTES >> 20} "
                f"MiB, seed {position.seed}"
            )
        count = "unknown, so one rank reads to the end"
        lacks = [
            "the same batches at another world size",
            "resuming without reading the epoch so far again, or at another world or batch size",
            "checksums: a changed byte inside a field shows only if decoding fails",
        ]
        if self.streams.counts is not None:
            count = "known for each shard and checked as it is read, so every sample comes once"
        elif self.streams.total is not None:
            count = "only the total is known, so each rank is padded or cut to its share"
            lacks.insert(0, "every sample exactly once: none is valid twice, but some may be cut")
        return [
            ("order", order),
            ("read", "whole shards as streams (index=False); nothing is cached"),
            ("count", count),
            *(("lacks", promise) for promise in lacks),
        ]


class _StreamedPictureChecks(PictureChecks):
    """No sample can be looked up, so the first that come stand for all."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._enough = min(TESTED, definition.count or TESTED)
        self._tested: Counter[str] = Counter()  # files, by value
        self._verdicts: defaultdict[str, set[bool]] = defaultdict(set)

    def _other_verdicts(
        self, test: FileTest, own: set[bool], supply: Supply, files: BranchFiles, number: int
    ) -> set[bool] | None:
        name = files.slots[number].name
        self._tested[name] += len(files.rows(number)[:TESTED])
        self._verdicts[name] |= own
        return self._verdicts[name] if self._tested[name] >= self._enough else None


class _StreamedSupply(Supply):
    reader: "_HeldReader"
    _absent_advice = (
        ". If the file lies elsewhere in the tar, open it with index=True, which finds it"
    )

    def __init__(self, feed: StreamedFeed, position: Position) -> None:
        super().__init__(feed, position)
        share, (branch,) = feed.share, feed.definition.branches
        self._streams, self._named, self._stages = feed.streams, feed.fields[0], branch.stages
        first = next(iter(branch.stages), None)
        self._slots = first.slots if isinstance(first, Decode) else ()
        self._has_pattern = any(isinstance(s, Decode) and s.has_pattern for s in branch.stages)
        self._key = derive("streamed", position.seed or 0, position.epoch, share.rank)
        self._taken = position.steps_taken
        threads = ShardThreads(feed.streams, branch.max_bad_share, share.lookahead, self.cancel)
        self._steps = StreamSteps(feed.definition, share, feed.streams, threads, position)
        self.reader = _HeldReader(branch, threads)

    @property
    def rows(self) -> int:
        steps = self._steps
        if steps.due is not None:
            return steps.due
        return steps.seen if steps.has_ended else max(steps.seen, _ROWS_ASSUMED)

    def windows(self) -> Iterator[Window]:
        """A window's steps have the same fields, so that no batch depends on its neighbours."""
        steps = iter(self._steps)
        self._read_past(steps)
        entry = self._taken * (self.share.sizes[0] // self.share.world)
        for fields, alike in self._alike_steps(steps):
            streamed = [sample for step in alike for sample in step.samples]
            spares = [step.spares for step in alike for _ in step.samples]
            entries = np.arange(entry, entry + len(streamed))
            self.reader.rows.update(enumerate(zip(streamed, spares, strict=True), entry))
            samples = self._samples(streamed, fields, entries, self._key)
            valid = [row < step.valid for step in alike for row in range(len(step.samples))]
            samples.info["valid"] = valid
            entry += len(streamed)
            yield Window(samples, [len(step.samples) for step in alike])

    def _read_past(self, steps: Iterator[StreamStep]) -> None:
        if self._taken:
            log.info("Resuming without an index: reading past %d batches.", self._taken)
        passed = sum(1 for _ in itertools.islice(steps, self._taken))
        if passed < self._taken:
            raise StateError(
                f"This state was saved after {self._taken:,} steps, but {self._streams.name} ends "
                f"after {passed:,}, so it is other data. Leave the state out and call set_epoch."
            )

    def _alike_steps(
        self, steps: Iterator[StreamStep]
    ) -> Iterator[tuple[tuple[str, ...], list[StreamStep]]]:
        alike: list[StreamStep] = []
        fields: tuple[str, ...] = ()
        rows = nbytes = given = 0
        try:
            for step in steps:
                own = self._fields(step)
                if alike and own != fields:
                    yield fields, alike
                    alike, rows, nbytes = [], 0, 0
                fields = own
                alike.append(step)
                rows += len(step.samples)
                nbytes += sum(sample.nbytes for sample in step.samples)
                # Windows start at one step and double, so that the first batch comes at once.
                if rows >= min(given, _WINDOW_ROWS) or nbytes >= _WINDOW_BYTES:
                    yield fields, alike
                    alike, rows, nbytes, given = [], 0, 0, given + rows
        except Exception:
            if alike:  # the steps before a fault are sound
                yield fields, alike
            raise
        if alike:
            yield fields, alike

    def _fields(self, step: StreamStep) -> tuple[str, ...]:
        if self._slots and not self._has_pattern:
            return self._named
        # A spare's fields too, or a step of bad samples would have no room for its substitutes.
        found = (sample.fields for sample in itertools.chain(step.samples, step.spares[:1]))
        return tuple(sorted(set(self._named).union(*found)))

    def _samples(
        self, streamed: Sequence[Streamed], fields: tuple[str, ...], entries: np.ndarray, key: int
    ) -> Samples:
        slots = slots_of(self._stages, fields)
        decoded = {field for slot in slots if slot.decoder is not bytes for field in slot.fields}
        cells = np.zeros((len(streamed), len(fields)), CELL)
        for field, own in zip(fields, cells.T, strict=True):
            found = [sample.fields.get(field) for sample in streamed]
            own["size"] = [-1 if data is None else len(data) for data in found]
            if field in decoded and field_type(field) in IMAGE_TYPES:
                media = [probe(field, data) if data else (0, 0, 0) for data in found]
                own["width"], own["height"], own["frames"] = zip(*media, strict=True)
        if self._has_pattern and isinstance(first := self._stages[0], Decode):
            check_lists_of(first, (sample.fields for sample in streamed))
        for own, sample in zip(cells["offset"], streamed, strict=True) if self._has_pattern else ():
            places = {field: place for place, field in enumerate(sample.fields)}
            own[:] = [places.get(field, 0) for field in fields]  # lists follow the stored order
        info = np.zeros(len(streamed), INFO)
        info["entry"], info["seed"], info["piece"] = entries, scramble(entries, key), _ITSELF
        info["shard"] = [sample.shard for sample in streamed]
        keys = np.array([encode_name(sample.key) for sample in streamed], "S")
        return Samples(info, keys, *fill_slots(slots, fields, cells), None, (fields,))

    def substitutes(self, bad: Samples, attempt: int) -> Samples:
        """Samples that this rank holds anyway. Each is tried once before any is tried again."""
        places, streamed = [], []
        for entry in bad.info["entry"].tolist():
            own, spares = self.reader.rows[entry]
            order = scramble(np.arange(len(spares)), derive(self._key, entry)).argsort()
            places.append(order[(attempt - 1) % len(order)] if spares else _ITSELF)
            streamed.append(spares[places[-1]] if spares else own)
        key = derive(self._key, "substitute")
        samples = self._samples(streamed, bad.fields[0], bad.info["entry"], key)
        samples.info["piece"] = places
        return samples

    def shard_name(self, samples: Samples, row: int) -> str:
        return self._streams.shard_name(int(samples.info["shard"][row]))

    def stored_fields(self, samples: Samples, row: int) -> list[str]:
        return [*self.reader.held(samples[row : row + 1])[0].fields]


class _HeldReader(FieldReader):
    """Holds each row's bytes until it is computed. A row's `piece` says which spare stands in."""

    def __init__(self, branch: Branch, threads: ShardThreads) -> None:
        super().__init__([branch])
        self._threads = threads
        self.rows: dict[int, tuple[Streamed, Sequence[Streamed]]] = {}

    def held(self, samples: Samples) -> list[Streamed]:
        places = zip(samples.info["entry"].tolist(), samples.info["piece"].tolist(), strict=True)
        return [
            self.rows[entry][0] if place == _ITSELF else self.rows[entry][1][place]
            for entry, place in places
        ]

    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        streamed = self.held(samples)
        if causes := {row: sample.fault for row, sample in enumerate(streamed) if sample.fault}:
            raise BadSamples(causes)
        stored = ChunkBytes(samples, arena)
        memory, fields = stored.data.data, samples.fields[0]
        places = stored.offsets, samples.cells["size"].T, samples.chosen.T
        for slot in zip(*(each.tolist() for each in places), strict=True):
            for sample, start, size, choice in zip(streamed, *slot, strict=True):
                if size > 0:
                    memory[start : start + size] = sample.fields[fields[choice]]
        return stored

    def release(self, samples: Samples) -> None:
        for entry in samples.info["entry"].tolist():
            self.rows.pop(entry, None)

    def stop(self) -> None:
        self._threads.stop()

    def close(self) -> None:
        self._threads.close()
        self.rows.clear()
