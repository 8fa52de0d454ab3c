"""The pipeline: an immutable description of which samples come, and what is done to them."""

import copy
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

from wdsload import native
from wdsload.columns.metadata import Metadata
from wdsload.common import arguments
from wdsload.dataset.discover import describe as describe_urls
from wdsload.dataset.streams import open_streams
from wdsload.errors import UsageError
from wdsload.format.tar.grouping import check_on_error
from wdsload.ops.decode.handlers import is_decoder, without_pickles
from wdsload.plan.selection import Repeated, Selection
from wdsload.prepare import labels, masks, naming
from wdsload.prepare.to_tuple import TupleCollate, check_padding_shows
from wdsload.read import RankShare, feed_for
from wdsload.select import blend as blends
from wdsload.select import choosing
from wdsload.select import split as splits
from wdsload.select.open import open_definition
from wdsload.spec.definition import Batching, Branch, Definition, Shuffle, Size
from wdsload.spec.stages import Apply, Stage, describe
from wdsload.storage import Store
from wdsload.storage.cache.ranges import parse_size
from wdsload.storage.urls import Urls

if TYPE_CHECKING:
    import pyarrow
    import torch

    from wdsload.engine.direct import DirectReader
    from wdsload.job.ranks import RankGroup
    from wdsload.loader import Loader


class Pipeline:
    """Which samples come, and what is done to them. Made by `wdsload.open`.

    It never changes: each method checks its arguments and returns a new pipeline. `len`, indexing
    and iteration give the samples of epoch 0, or its batches after `batch`, on one rank and in the
    calling thread.
    """

    def __init__(self, definition: Definition, calls: tuple[str, ...]) -> None:
        self._definition, self._calls = definition, calls
        self._readers: dict[int, DirectReader] = {}  # by process

    def __repr__(self) -> str:
        count = self._definition.count
        shown = "an unknown number of" if count is None else f"{count:,}"
        shown = "endless" if self._definition.blend else shown
        shown += " packs of" if self._definition.packs else ""
        return "\n  .".join([f"Pipeline of {shown} samples: {self._calls[0]}", *self._calls[1:]])

    def __reduce__(self) -> tuple[Any, ...]:
        return _pipeline, (self._definition, self._calls)

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the stored fields."""
        return tuple(sorted({f for b in self._definition.branches for f in b.fields}))

    @property
    def metadata(self) -> dict[str, Any]:
        """What was stored with the dataset, such as its `classes`. Of a mix: the first part's."""
        return copy.deepcopy(self._definition.branches[0].dataset.metadata)

    def read_file(self, name: str) -> bytes:
        """A file stored with the dataset, such as `tokenizer.json`."""
        return self._definition.branches[0].dataset.read_file(name)

    def table(self, *columns: str) -> "pyarrow.Table":
        """These columns, with a row for each entry in stored order."""
        from wdsload.columns.entries import entry_table

        self._definition.branches[0].indexed("table")
        return entry_table(self._definition, columns)

    def save(self, url: str | os.PathLike[str]) -> None:
        """Store which samples this has, and its joins, in a folder that `wdsload.open` takes.

        No sample is copied. Stages and the shuffle are not stored.
        """
        from wdsload.select.save import save

        blends.check_order("save", self._definition)
        choosing.refuse_idle_lists(self._definition)
        save(self._definition, url)

    def shuffle(self, seed: int = 0, *, run: int | None = None) -> Self:
        """Give each epoch a new order, and seed the augmentation.

        Neighbours move in runs of `run`, so that reads are long. The default is 1, a full
        shuffle, up to 256 MiB of data, and above that about 2 MiB of samples, or fewer where
        many batches in a row would keep their classes or lack a part of a mix.
        """
        seed = arguments.whole("seed", seed)
        if self._definition.blend:
            raise UsageError("A blend is shuffled already. Give it a seed with blend(..., seed=).")
        if run is not None:
            self._definition.branches[0].indexed("shuffle(run=...)")
            run = arguments.whole("run", run, 1)
        shown = f"shuffle(seed={seed}{'' if run is None else f', run={run}'})"
        return self._with(shown, shuffle=Shuffle(seed, run))

    def select(self, indices: Iterable[int] | slice) -> Self:
        """Keep these samples, numbered in stored order."""
        self._selection("select")
        chosen = choosing.selected(self._definition, indices)
        return self._choose(f"select({chosen.count:,} samples)", chosen)

    def join(self, table: object, on: str | Sequence[str] | Mapping[str, str] = "key") -> Self:
        """Add the columns of a table, or the fields of another pipeline's shards.

        `table` is Parquet, CSV or JSONL (a path, URL, glob or "{shard}.parquet"), a pyarrow table
        or a DataFrame. `on` is a name, ours and theirs, or a dict of several such pairs.
        """
        from wdsload.columns.join.join import join

        self._definition.branches[0].indexed("join")
        self._check_unbatched("join")
        source = table._definition if isinstance(table, Pipeline) else table
        branches, shown = join(self._definition, source, on)
        return self._with(f"join({shown}, on={on!r})", branches=branches)

    def attach(self, /, *columns: str, **named: str) -> Self:
        """Put the values of columns into the samples, as in `attach("cls", score="json.score")`."""
        self._definition.branches[0].indexed("attach")
        self._check_unbatched("attach")
        self._check_no_tuples("attach")
        blends.check_order("attach", self._definition)
        branches = tuple(
            b._replace(stages=(*b.stages, naming.attach_stage(b, columns, named)))
            for b in self._definition.branches
        )
        shown = [*map(repr, columns), *(f"{name}={column!r}" for name, column in named.items())]
        return self._with(f"attach({', '.join(shown)})", branches=branches)

    def where(self, sql: str) -> Self:
        """Keep the samples for which an SQL condition on their columns is true."""
        from wdsload.select.where import where

        self._selection("where")
        return self._choose(f"where({sql!r})", where(self._definition, sql))

    def filter(self, fn: Callable[[Metadata], Any]) -> Self:
        """Keep the samples whose metadata `fn` accepts. `where` is much faster."""
        self._selection("filter")
        chosen = choosing.filtered(self._definition, fn)
        return self._choose(f"filter({describe(fn)})", chosen)

    def split(self, *, seed: int = 0, **fractions: float | str | None) -> dict[str, Self]:
        """Disjoint random parts, as in `split(train=0.9, val=0.1)`. The fractions add up to 1.

        `by=column` keeps equal values together, and in their part when other samples come or go.
        `stratify=column` keeps each value's share in every part.
        """
        self._selection("split")
        parts = splits.split(self._definition, arguments.whole("seed", seed), fractions)
        shown = ", ".join(f"{name}={each}" for name, each in {"seed": seed, **fractions}.items())
        return {
            name: self._with(f"split({shown})[{name!r}]", selection=part)
            for name, part in parts.items()
        }

    def repeat(self, n: int) -> Self:
        """Take each sample `n` times an epoch, augmented afresh each time."""
        n = arguments.whole("The count of repeat", n, 0)
        if n * self._definition.selection.count >= 2**62:
            raise UsageError(f"repeat({n}) would make an epoch of more than 2**62 samples.")
        return self._choose(f"repeat({n})", Repeated(self._selection("repeat"), n))

    def balance(self, column: str, power: float = 0, *, size: int | None = None) -> Self:
        """Give each value of the column a share in proportion to its count to this power.

        Samples are repeated or thinned to make `size` entries, by default as many as before.
        """
        self._selection("balance")
        chosen = choosing.balanced(self._definition, column, power, size)
        return self._choose(f"balance({column!r}, {power}, size={chosen.count})", chosen)

    def weighted(self, column: str, *, size: int | None = None) -> Self:
        """Take each sample in proportion to its value in the column. See `balance`."""
        self._selection("weighted")
        chosen = choosing.weighted(self._definition, column, size)
        return self._choose(f"weighted({column!r}, size={chosen.count})", chosen)

    def expand(self, fn: Callable[[Metadata], Iterable[Hashable]]) -> Self:
        """Make an entry for each variant that `fn` lists, such as the windows of a video.

        Later metadata has it as `variant`, and `map` sees it as `"__variant__"`.
        """
        self._selection("expand")
        chosen = choosing.expanded(self._definition, fn)
        return self._choose(f"expand({describe(fn)})", chosen)

    def pack_sequences(
        self,
        column: str,
        limit: float,
        merge: Callable[[list[dict[str, Any]]], Any] | None = None,
    ) -> Self:
        """Make each entry a pack: stored neighbours whose `column` adds up to at most `limit`.

        Earlier stages run on each sample, and later ones on the dict that `merge(samples)` makes
        of them, by default of lists. `"__keys__"` lists a pack's samples.
        """
        self._selection("pack_sequences")
        self._check_no_tuples("pack_sequences")
        shown = f"{column!r}, {limit}" + ("" if merge is None else f", merge={describe(merge)}")
        packed = blends.packed(self._definition, column, limit, merge)
        return type(self)(packed, (*self._calls, f"pack_sequences({shown})"))

    def decode(self, *handlers: Any, allow_pickle: bool = False, **names: Any) -> Self:
        """Keep and decode the named fields, as in `decode(image="jpg;png", label="cls")`.

        The first field present is decoded by its type, or by `fn` in `("jpg;png", fn)`. With no
        names, every field is decoded under its own. `handlers` are webdataset's decoders or image
        formats, and are tried first. Pickles stay bytes unless `allow_pickle` is set.
        """
        self._check_unbatched("decode")
        blends.check_order("decode", self._definition)
        stage = naming.decode_stage(handlers, names, allow_pickle)
        for branch in self._definition.branches:
            naming.check_decode(stage, branch)
        shown = [each if isinstance(each, str) else describe(each) for each in handlers]
        shown += [f"{slot.name}={';'.join(slot.fields)!r}" for slot in stage.slots]
        return self._with_stage(f"decode({', '.join(shown)})", stage)

    def transform(
        self,
        name: str | tuple[str, ...],
        fn: Callable[..., Any],
        *,
        threads: bool = False,
        record: str | None = None,
    ) -> Self:
        """Apply `fn` to one value, or to several at once. Known transforms run in the C kernel.

        Other code runs in worker processes, seeded per sample. `threads=True` promises that `fn`
        is thread-safe and draws no random numbers, so that it needs neither. `record="crop"` adds
        which part of the stored image the result shows.
        """
        names: tuple[Any, ...] = tuple(name) if isinstance(name, tuple | list) and name else (name,)
        for each in names:
            self._check_name("transform", each)
        arguments.function("The function of transform", fn)
        stage, shown = Apply(names, fn, threads, record), f"{name!r}, {describe(fn)}"
        if record is not None:
            naming.check_record(stage, self._definition)
            shown += f", record={record!r}"
        return self._with_stage(f"transform({shown})", stage)

    def map(self, fn: Callable[[Any], Any], *, threads: bool = False) -> Self:
        """Apply `fn` to the sample's dict, or after `batch` to the batch. See `transform`."""
        arguments.function("The function of map", fn)
        fn = without_pickles(fn) if is_decoder(fn) else fn
        return self._with_stage(f"map({describe(fn)})", Apply(None, fn, threads))

    def tokenize(
        self,
        name: str,
        tokenizer: Any,
        *,
        max_length: int | str | None = None,
        into: str = "tokens",
        pad_to_max: bool = False,
        mask: str | None = None,
    ) -> Self:
        """Add int64 ids as `into`, and their `lengths`. The text stays.

        `tokenizer` is a `tokenizers.Tokenizer`, a transformers tokenizer, a file (here, else
        stored with the dataset) or a hub name. `max_length="model"` is its own limit, or 77.
        Batches are padded as the tokenizer pads, or with `pad_to_max` to `max_length`. `mask` names
        an attention mask to add.
        """
        from wdsload.prepare.tokenize import tokenize_stage

        self._check_unbatched("tokenize")
        self._check_name("tokenize", name)
        if max_length not in (None, "model"):
            arguments.whole("max_length", max_length, 1)
        stage = tokenize_stage(
            name,
            tokenizer,
            self.read_file,
            max_length=max_length,
            pad_to_max=pad_to_max,
            into=into,
            mask=mask,
        )
        limit = (stage.tokenizer.truncation or {}).get("max_length")
        return self._with_stage(f"tokenize({name!r}, max_length={limit}, into={into!r})", stage)

    def to_tuple(self, *names: str) -> Self:
        """Give tuples of these values in place of dicts. "a;b" is the first that is present."""
        self._check_no_tuples("to_tuple")
        if len(names) == 1 and isinstance(names[0], str):
            names = tuple(names[0].split())
        if not names:
            raise UsageError('to_tuple needs names, as in to_tuple("image", "label").')
        for name in names:
            self._check_name("to_tuple", name)
        return self._with(f"to_tuple({', '.join(map(repr, names))})", tuple_names=names)

    def batch(
        self,
        size: int | None = None,
        *,
        global_size: int | None = None,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        tuples: bool = False,
    ) -> Self:
        """Batch `size` samples on each rank, or `global_size` over all ranks.

        `collate` takes a list of samples in place of the default, which stacks arrays, tensors
        and numbers and leaves other values in lists. The samples are dicts, or with `tuples=True`
        the tuples of an earlier `to_tuple`.
        """
        if callable(size) or callable(global_size):
            raise UsageError("batch takes a number; only bucket takes a function for its size.")
        batching, shown = self._batching("batch", size, global_size, drop_last, collate)
        names = self._definition.tuple_names
        if tuples:
            batching = replace(batching, collate=TupleCollate(collate, names))
            names, shown = None, f"{shown}, tuples=True"
        return self._with(f"batch({shown})", batching=batching, tuple_names=names)

    def bucket(
        self,
        key: str | Callable[[Metadata], Hashable],
        size: Size | None = None,
        *,
        global_size: Size | None = None,
        drop_last: bool = False,
        collate: Callable[[list[dict[str, Any]]], Any] | None = None,
    ) -> Self:
        """Batch only samples that `key`, a function or a column, gives one name.

        All ranks share a bucket at each step. A size is a number or a function of the name, which
        `map` sees as `"__bucket__"`.
        """
        self._selection("bucket")
        batching, shown = self._batching("bucket", size, global_size, drop_last, collate)
        batching = replace(batching, buckets=choosing.buckets(self._definition, key))
        named = repr(key) if isinstance(key, str) else describe(key)
        bucketed = self._with(f"bucket({named}, {shown})", batching=batching)
        bucketed._definition.global_sizes(1)
        return bucketed

    def load(
        self,
        *,
        workers: int | None = None,
        device: "torch.device | str | int | None" = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: "RankGroup" = None,
        lookahead: int | str | None = None,
        start_method: str | None = None,
        decoder: str = "exact",
        name: str | None = None,
        timeout: float | None = None,
        valid_only: bool = False,
    ) -> "Loader":
        """Make this rank's loader.

        workers: threads, or processes if there is Python code to run. 0 is the calling thread;
            None is this rank's share of the cores.
        device: where tensors arrive. "cuda" is the current CUDA device.
        rank, world_size: from torch.distributed, else the launcher, unless given.
        group: the data-parallel process group, under tensor or pipeline parallelism.
        lookahead: the most remote bytes to hold ahead of use; 1 GiB unless given.
        start_method: of worker processes; multiprocessing's, but an unguarded script is forked.
        decoder: "exact"; "scaled" decodes large JPEGs at a reduced size; "nvjpeg" uses the GPU.
        name: loaders of one name are compared among ranks; without it, those made by the same code.
        timeout: raise StallError after waiting this many seconds for a batch; None waits on.
        valid_only: leave out rows that are not valid. Ranks may then take unequal steps.
        """
        from wdsload.engine.device import resolve_device
        from wdsload.engine.engine import Engine
        from wdsload.job.agreement import Agreement
        from wdsload.job.ranks import core_share, find_placement
        from wdsload.loader import Loader, ValidLoader

        choosing.refuse_idle_lists(self._definition)
        if self._definition.batching is None:
            raise UsageError(
                "load needs batches: call batch(size) or bucket(key, size) first. To look at "
                "single samples, index or iterate over the pipeline itself."
            )
        placement = find_placement(rank, world_size, group)
        share = RankShare(self._definition.global_sizes(placement.world), *placement[:2])
        choosing.check_has_batch(self._definition, placement.world)
        labels.check_numbering(self._definition)
        if not valid_only:
            check_padding_shows(self._definition, placement.world, self)
        if lookahead is not None:
            share = share._replace(lookahead=parse_size(lookahead))
        count = core_share() if workers is None else arguments.whole("workers", workers, 0)
        feed = feed_for((self._valid_rows(0) if valid_only else self)._definition, share)
        engine = Engine(feed, count, resolve_device(device), start_method, decoder, timeout)
        native.warn_if_missing()
        kind = ValidLoader if valid_only else Loader
        return kind(engine, repr(self), placement, Agreement(feed, placement, group, name))

    def __len__(self) -> int:
        definition = self._definition
        if definition.blend:
            raise TypeError(blends.NO_LENGTH)
        if definition.count is None:
            raise TypeError("The length is unknown: pass count to open(), or index the shards.")
        pairs = zip(definition.groups, definition.global_sizes(1), strict=True)
        if definition.drop_last:
            return sum(group.count // size for group, size in pairs)
        return sum(-(-group.count // size) for group, size in pairs)

    def __bool__(self) -> bool:
        return self._definition.streams is not None or bool(self._definition.blend) or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self._reader())

    def __contains__(self, key: object) -> NoReturn:
        raise TypeError(
            "`in` does not look for keys in a pipeline. Collect them once, with "
            'keys = set(pipeline.table("key")["key"].to_pylist()), and ask `key in keys`.'
        )

    def __getitem__(self, position: int) -> Any:
        return self._reader().take([self._position(position)], is_dataloader=False)[0]

    def __getitems__(self, positions: Sequence[int]) -> list[Any]:
        """What a torch DataLoader calls."""
        return self._reader().take([*map(self._position, positions)], is_dataloader=True)

    def _position(self, position: Any) -> int:
        self._definition.branches[0].indexed("Taking a sample by its number")
        if isinstance(position, slice):
            raise UsageError("A pipeline takes one index at a time. For a part, use select.")
        if self._definition.blend:
            return arguments.whole("An index into a blend", position, 0)
        number, count = arguments.whole("An index", position), len(self)
        if not -count <= number < count:
            raise IndexError(f"Index {number:,} is outside a pipeline of length {count:,}.")
        return number % count

    def _reader(self) -> "DirectReader":
        from wdsload.engine.direct import DirectReader

        if os.getpid() not in self._readers:
            choosing.refuse_idle_lists(self._definition)
            labels.check_numbering(self._definition)
            self._readers = {os.getpid(): DirectReader(self._definition)}
        return self._readers[os.getpid()]

    def _with(self, call: str, **changes: Any) -> Self:
        return type(self)(replace(self._definition, **changes), (*self._calls, call))

    def _valid_rows(self, fewest: int) -> Self:
        assert self._definition.batching is not None
        batching = replace(self._definition.batching, fewest_rows=fewest)
        return type(self)(replace(self._definition, batching=batching), self._calls)

    def _choose(self, call: str, chosen: Selection) -> Self:
        return self._with(call, selection=chosen)

    def _with_stage(self, call: str, stage: Stage) -> Self:
        self._check_no_tuples(call.partition("(")[0])
        batching = self._definition.batching
        if batching is not None and isinstance(stage, Apply):
            return self._with(call, batching=replace(batching, stages=(*batching.stages, stage)))
        branches = [
            blends.with_stage(b, masks.stage_for(b, stage)) for b in self._definition.branches
        ]
        return self._with(call, branches=tuple(branches))

    def _selection(self, method: str) -> Selection:
        self._definition.branches[0].indexed(method)
        self._check_unbatched(method)
        blends.check_order(method, self._definition)
        if method not in ("repeat", "mix"):
            choosing.check_not_thinned(method, self._definition.selection)
        return self._definition.selection

    def _batching(
        self,
        method: str,
        size: Size | None,
        global_size: Size | None,
        drop_last: bool,
        collate: Callable[[list[dict[str, Any]]], Any] | None,
    ) -> tuple[Batching, str]:
        self._check_unbatched(method)
        name, given = ("size", size) if global_size is None else ("global_size", global_size)
        if given is None or (size is not None and global_size is not None):
            raise UsageError(f"{method} needs either size (on each rank) or global_size.")
        given = given if callable(given) else arguments.whole(name, given, 1)
        shown = f"{name}={describe(given) if callable(given) else given}"
        shown += ", drop_last=True" if drop_last else ""
        if collate is not None:
            arguments.function("collate", collate)
            shown += f", collate={describe(collate)}"
        return Batching(given, global_size is not None, bool(drop_last), collate), shown

    def _check_unbatched(self, method: str) -> None:
        if self._definition.batching is not None:
            raise UsageError(
                f"{method} works on samples, but this pipeline is already batched. Call it before "
                "batch or bucket, and call those only once."
            )

    def _check_no_tuples(self, method: str) -> None:
        if self._definition.tuple_names is not None:
            raise UsageError(f"{method} needs the names in a dict. Call it before to_tuple.")

    def _check_name(self, method: str, name: Any) -> None:
        batching = self._definition.batching
        if not (batching and (batching.collate or batching.stages)):
            for branch in self._definition.branches:
                if branch.merging is None:
                    naming.check_name(method, name, branch)


def open(
    urls: Urls,
    *,
    split: str | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    on_error: str = "raise",
    index: bool = True,
    count: int | None = None,
    max_bad_share: float = 0.25,
    group: str | None = None,
    index_dir: str | os.PathLike[str] | None = None,
    refresh: bool = False,
) -> Pipeline:
    """Open a packed folder, a manifest, a tar, a folder of tars, a glob, a brace pattern or a list.

    A folder that `save` or `wdsload select` wrote opens as that selection.

    split: the only one, else "train", unless given.
    storage_options: for the file system, as fsspec takes them.
    cache_dir, cache_size: keep fetched bytes on disk, up to that size (bytes, or like "50GB").
    on_error: "skip" fills a bad sample's place with another, marked by `__valid__`, until more
        than `max_bad_share` of the data (and more than 8 samples) are bad.
    index: False streams whole shards without indexing them first, and gives up the exact order.
    count: with index=False, the number of samples, where no sidecar file gives it.
    group: where the keys in other programs' tars end: "first_dot", "last_dot" or "folder".
    index_dir: a writable place where the ranks together store the list of shards and their indexes.
    refresh: with index_dir, append the shards that have arrived since that list was made.
    """
    check_on_error(on_error)
    if refresh and index_dir is None:
        raise UsageError("refresh=True is for index_dir=. Without one, every open lists afresh.")
    if arguments.share("max_bad_share", max_bad_share) > 1:
        raise UsageError(f"max_bad_share must lie between 0 and 1, not {max_bad_share!r}.")
    tolerated = float(max_bad_share) if on_error == "skip" else None
    store = Store(storage_options, cache_dir=cache_dir, cache_size=cache_size)
    if not index:
        count = None if count is None else arguments.whole("count", count, 1)
        streams = open_streams(urls, split, store, count, group, index_dir, refresh)
        definition = Definition((Branch(streams, (), tolerated),), choosing.everything(streams))
        call = f"open({streams.name!r}{'' if split is None else f', split={split!r}'}, index=False)"
    elif count is None:
        definition = open_definition(
            urls,
            store,
            split=split,
            tolerated=tolerated,
            group=group,
            index_dir=index_dir,
            refresh=refresh,
        )
        call = f"open({describe_urls(urls)!r}, split={definition.branches[0].indexed().split!r})"
    else:
        raise UsageError("count is for index=False; an index knows the count. See select.")
    return _pipeline(definition, (call,))


def _pipeline(definition: Definition, calls: tuple[str, ...]) -> Pipeline:
    return (_iterable_dataset() if definition.streams else Pipeline)(definition, calls)


@functools.cache
def _iterable_dataset() -> type[Pipeline]:
    """`Pipeline` with the mark by which a torch DataLoader knows that it must not index."""
    from torch.utils.data import IterableDataset

    return type("Pipeline", (Pipeline, IterableDataset), {"__module__": __name__})


def mix(
    pipelines: Sequence[Pipeline],
    weights: Iterable[float] | None = None,
    *,
    size: int | None = None,
) -> Pipeline:
    """One pipeline of `size` entries (the sum of the lengths, unless given), shared by weight.

    Each part keeps its own stages. A part is repeated or thinned to meet its weight; which
    samples it then gives moves on from epoch to epoch. Without weights, parts count by length.
    The mix is shuffled if a part was; otherwise the parts come one after another.
    """
    parts = [pipelines] if isinstance(pipelines, Pipeline) else list(pipelines)
    if (
        not parts
        or isinstance(pipelines, Pipeline)
        or not all(isinstance(p, Pipeline) for p in parts)
    ):
        raise UsageError("mix takes a list of pipelines, as in mix([a, b], [0.7, 0.3]).")
    for part in parts:
        part._check_no_tuples("mix")
    selection = choosing.mixed([part._selection("mix") for part in parts], weights, size)
    definitions = [part._definition for part in parts]
    shuffle = next((each.shuffle for each in definitions if each.shuffle), None)
    branches = tuple(branch for each in definitions for branch in each.branches)
    naming.check_padding(branches)
    inner = ",\n".join(".".join(part._calls) for part in parts).replace("\n", "\n    ")
    return Pipeline(Definition(branches, selection, shuffle), (f"mix([\n    {inner}])",))


def blend(
    sources: Mapping[str, Pipeline], weights: Mapping[str, float], *, seed: int = 0
) -> Pipeline:
    """An endless pipeline over named sources, in which every few steps hold the weights.

    Each source keeps its own stages, and gives each of its samples once before any comes again.
    A state still loads after the weights change, sources come or go, or a source gains shards.
    """
    if not isinstance(sources, Mapping) or not all(
        isinstance(name, str) and isinstance(each, Pipeline) for name, each in sources.items()
    ):
        raise UsageError(
            'blend takes pipelines by name, as in blend({"a": a, "b": b}, {"a": 0.7, "b": 0.3}).'
        )
    for source in sources.values():
        source._check_no_tuples("blend")
        source._check_unbatched("blend")
        source._definition.branches[0].indexed("blend")
        blends.check_order("blend", source._definition)
    definitions = {name: source._definition for name, source in sources.items()}
    definition = blends.blended(definitions, weights, arguments.whole("seed", seed))
    lines = (f"{name!r}: {'.'.join(source._calls)}" for name, source in sources.items())
    inner = ",\n".join(lines).replace("\n", "\n    ")
    return Pipeline(definition, (f"blend({{\n    {inner}}}, {dict(weights)}, seed={seed})",))
