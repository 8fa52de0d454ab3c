"""`wdsload.open(..., index=False)`: the pipeline and loader for shards that are only streamed."""

import copy
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

from torch.utils.data import IterableDataset, get_worker_info

from wdsload.common import arguments
from wdsload.distributed.ranks import Placement
from wdsload.engine.compute import Compute
from wdsload.engine.runner import Runner, Setup
from wdsload.errors import UsageError
from wdsload.feeds import stream_steps
from wdsload.feeds.indexed import Share, Source, start_of
from wdsload.feeds.shard_streams import Streams
from wdsload.feeds.streamed import StreamSource, streams_of, with_wanted_fields
from wdsload.loader import Loader
from wdsload.pipeline import Pipeline
from wdsload.plan.hashing import derive
from wdsload.plan.portions import StreamPosition, rows_per_rank, steps_taken
from wdsload.plan.selection import Everything
from wdsload.plan.state import Position
from wdsload.shards import finding
from wdsload.shards.dataset import Dataset
from wdsload.shards.manifest import Manifest
from wdsload.shards.opening import find_streams, open_dataset
from wdsload.spec.definition import Branch, Definition, global_sizes
from wdsload.storage import Store
from wdsload.storage.urls import Urls, basename, local_path

log = logging.getLogger("wdsload")


def open_streams(
    urls: Urls, split: str | None, store: Store, count: int | None, max_bad_share: float | None
) -> "StreamPipeline":
    count = None if count is None else arguments.whole("count", count, 1)
    shards, total = find_streams(urls, split=split, store=store)
    name = finding.describe(urls)
    counts = tuple(shard.count for shard in shards if shard.count is not None)
    if count is not None and total not in (None, count):
        log.warning("count=%d is used for %s, though its stored counts say %d.", count, name, total)
    total = count or total or None  # were 0 believed, no shard would be read to prove it wrong
    is_counted = len(counts) == len(shards) and sum(counts) == total
    places = tuple(shard.url for shard in shards)
    is_local = all(map(local_path, places))
    streams: Any = Streams(
        name, store, places, counts if is_counted else None, total, is_local, urls, split
    )
    # The contents are unknown, and a moved copy is the same data, so only names can tell.
    fingerprint = derive(*map(basename, places), *(streams.counts or ()))
    selection = Everything(total or 0, 0, f"streams {fingerprint}")
    definition = Definition((Branch(streams, (), max_bad_share),), selection)
    shown = "" if split is None else f", split={split!r}"
    return StreamPipeline(definition, (f"open({name!r}{shown}, index=False)",))


class StreamPipeline(Pipeline, IterableDataset):
    """Iteration reads to the end, as one rank. The workers of a DataLoader share the shards."""

    _worker_passes = 0

    def __repr__(self) -> str:
        total = streams_of(self._definition).total
        count = "an unknown number of" if total is None else f"{total:,}"
        return "\n  .".join([f"Pipeline of {count} samples: {self._calls[0]}", *self._calls[1:]])

    @property
    def fields(self) -> tuple[str, ...]:
        if self._stored is None:
            raise UsageError(
                "With index=False and no manifest, the fields are unknown until samples are "
                "read. Look at next(iter(pipeline))."
            )
        return self._stored.fields

    @property
    def metadata(self) -> dict[str, Any]:
        return {} if self._stored is None else copy.deepcopy(self._stored.metadata)

    def read_file(self, name: str) -> bytes:
        if self._stored is None:
            raise UsageError(f"These shards have no manifest, so no {name!r} is stored with them.")
        return self._stored.read_file(name)

    @functools.cached_property
    def _stored(self) -> Dataset | None:
        """What manifests tell, where they cover all the shards. Opening those reads no shard."""
        streams = streams_of(self._definition)
        sources = finding.find_sources(streams.store, streams.given)
        if not all(isinstance(source, Manifest) for source in sources):
            return None
        return open_dataset(
            streams.given, split=streams.split, store=streams.store, on_error="skip"
        )

    def shuffle(self, seed: int = 0, *, run: int | None = None) -> Self:
        """Give each epoch a new order of shards, and mix their samples in a buffer."""
        if run is not None:
            _refuse("shuffle(run=...)")
        return super().shuffle(seed)

    def bucket(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse("bucket")

    def __getitem__(self, position: int) -> NoReturn:
        _refuse("Taking a sample by its number")

    def __getitems__(self, positions: Any) -> NoReturn:
        _refuse("Taking samples by their numbers")

    def _selection(self, method: str) -> NoReturn:
        _refuse(method)

    def __len__(self) -> int:
        if streams_of(self._definition).total is None:
            raise TypeError("The length is unknown: pass count to open(), or index the shards.")
        return super().__len__()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        definition = with_wanted_fields(self._definition)
        size, part, parts = global_sizes(definition, 1)[0], 0, 1
        position = start_of(definition)
        if (worker := get_worker_info()) is not None:
            # A DataLoader tells no epoch. Workers get a new base seed, unless they persist.
            part, parts = worker.id, worker.num_workers
            position = position.at_start(derive(worker.seed - worker.id, self._worker_passes))
            self._worker_passes += 1
        compute, share = Compute(definition), Share((size * parts,), part, parts)
        source = StreamSource(definition, compute, share, position, is_even=False)
        runner = Runner(Setup(definition, compute), source)
        try:
            yield from runner
        finally:
            runner.close()

    def _loader(self, placement: Placement, *options: Any) -> Loader:
        streams = streams_of(self._definition)
        if streams.total is None and placement.world > 1:
            raise UsageError(
                f"{placement.world} ranks cannot take equal steps over {streams.name}, since "
                "nothing tells how many samples it has. Pass the number as open(..., count=N), "
                "or run `wdsload index` on the shards once."
            )
        return StreamLoader(with_wanted_fields(self._definition), repr(self), placement, *options)


class StreamLoader(Loader):
    def __bool__(self) -> bool:
        return True

    def _start(self) -> Position:
        start = super()._start()
        return StreamPosition(start.fingerprint, start.seed, 1, world=self._placement.world)

    def _restored(self, state: Mapping[str, Any]) -> Position:
        assert isinstance(self._position, StreamPosition)
        return self._position.resumed(state, self._share.sizes[0])

    def _steps_left(self, position: Position) -> int | None:
        total, batching = streams_of(self._definition).total, self._definition.batching
        if total is None or batching is None:
            return None
        size, world = self._share.sizes[0], self._share.world
        rows = rows_per_rank(total, size, world, batching.drop_last)
        return max(-(-rows // (size // world)) - steps_taken(position), 0)

    def _source(self, position: Position) -> Source:
        compute = self._setup.compute
        return StreamSource(self._definition, compute, self._share, position, is_even=True)

    def _order_and_reading(self) -> list[tuple[str, str]]:
        streams, seed = streams_of(self._definition), self._position.seed
        order = "stored order, a run of it to each rank"
        if seed is not None:
            order = (
                f"shuffled shards, {stream_steps.LANES} at a time, through a buffer of up to "
                f"{stream_steps.BUFFER_SAMPLES:,} samples and {stream_steps.BUFFER_BYTES >> 20} "
                f"MiB, seed {seed}"
            )
        count = "unknown, so one rank reads to the end"
        if streams.counts is not None:
            count = "known for each shard and checked as it is read, so every sample comes once"
        elif streams.total is not None:
            count = (
                "only the total is known, so each rank is padded or cut to its share, with a log"
            )
        lacks = [
            "the same batches at another world size",
            "resuming without reading the epoch so far again, or at another world or batch size",
            "checksums: a changed byte inside a field shows only if decoding fails",
        ]
        if streams.counts is None and streams.total is not None:
            lacks.insert(0, "every sample exactly once: none is valid twice, but some may be cut")
        return [
            ("order", order),
            ("read", "whole shards as streams (index=False); nothing is cached"),
            ("count", count),
            *(("lacks", promise) for promise in lacks),
        ]


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what} needs an index, but this pipeline was opened with index=False. Open it without "
        "that; for large remote data, run `wdsload index` on the shards first."
    )
