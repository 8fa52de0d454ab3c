"""The pipeline: an immutable description of which samples come, and what is done to them.

Each verb does its work in the file of its name, in select/, prepare/ or columns/. Those that need
pyarrow, DuckDB or tokenizers are imported when they are called.
"""

import copy
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from wdsload import native
from wdsload.columns.join.in_use import refuse_idle_lists
from wdsload.columns.metadata import Metadata
from wdsload.common import arguments
from wdsload.dataset import stored_facts
from wdsload.dataset.discover import describe as describe_urls
from wdsload.dataset.streams import open_streams
from wdsload.errors import UsageError
from wdsload.format.tar.grouping import check_on_error
from wdsload.plan.blend.plan import NO_LENGTH
from wdsload.prepare.batch import Collate, Size, batched, check_has_batch
from wdsload.prepare.decode import decoded
from wdsload.prepare.labels import check_numbering
from wdsload.prepare.map import mapped
from wdsload.prepare.masks import check_masks_fit
from wdsload.prepare.to_tuple import as_tuples, check_padding_shows
from wdsload.prepare.transform import transformed
from wdsload.read import RankShare, feed_for
from wdsload.read.exclusions import Keys, excluding
from wdsload.read.key_table import KeyTable, check_gives_samples
from wdsload.read.keys import Key, name_of
from wdsload.select.blend import blended
from wdsload.select.bucket import bucketed
from wdsload.select.expand import expanded
from wdsload.select.filter import filtered
from wdsload.select.mix import mixed
from wdsload.select.open import open_definition
from wdsload.select.repeat import repeated
from wdsload.select.select import selected
from wdsload.select.shuffle import shuffled
from wdsload.select.split import split
from wdsload.select.together import grouped
from wdsload.spec.definition import Branch, Definition
from wdsload.storage import Store
from wdsload.storage.cache.ranges import parse_size
from wdsload.storage.urls import Urls

if TYPE_CHECKING:
    import pyarrow
    import torch

    from wdsload.engine.direct import DirectReader
    from wdsload.job.groups import RankGroup
    from wdsload.loader import Loader


class Pipeline:
    """Which samples come, and what is done to them. Made by `wdsload.open`.

    It never changes: each method checks its arguments and returns a new pipeline. `len`, indexing
    and iteration give the samples of epoch 0, or its batches after `batch`, on one rank and in the
    calling thread. `pipeline["key"]` and `"key" in pipeline` find a sample of any epoch.
    """

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._readers: dict[int, DirectReader] = {}  # by process

    def __repr__(self) -> str:
        count = self._definition.count
        shown = "an unknown number of" if count is None else f"{count:,}"
        shown = "endless" if self._definition.blend else shown
        shown += " packs of" if self._definition.packs else ""
        return f"Pipeline of {shown} samples: " + "\n  .".join(self._definition.calls)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pipeline, (self._definition,)

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the stored fields."""
        each = (b.fields or stored_facts.fields(b.dataset) for b in self._definition.branches)
        return tuple(sorted(set().union(*each)))

    @property
    def metadata(self) -> dict[str, Any]:
        """What was stored with the dataset, such as its `classes`. Of a mix: the first part's."""
        return copy.deepcopy(stored_facts.metadata(self._definition.branches[0].dataset))

    def read_file(self, name: str) -> bytes:
        """A file stored with the dataset, such as `tokenizer.json`."""
        return stored_facts.read_file(self._definition.branches[0].dataset, name)

    def table(self, *columns: str) -> "pyarrow.Table":
        """These columns, with a row for each entry in stored order."""
        from wdsload.columns.table import table

        return table(self._definition, columns)

    def save(self, url: str | os.PathLike[str]) -> None:
        """Store which samples this has, its joins and defined columns, for `wdsload.open`.

        No sample is copied. Stages and the shuffle are not stored.
        """
        from wdsload.select.save import save

        save(self._definition, url)

    def shuffle(self, seed: int = 0, *, run: int | None = None, sticky: bool = False) -> Self:
        """Give each epoch a new order, and seed the augmentation.

        Neighbours move in runs of `run`, so that reads are long. The default is 1, a full
        shuffle, up to 256 MiB of data, and above that about 2 MiB of samples, or fewer where
        many batches in a row would keep their classes or lack a part of a mix.

        With `sticky`, each row of the global batch keeps its share of the data in every epoch,
        so that a node's cache needs room for its own share alone.
        """
        return type(self)(shuffled(self._definition, seed, run, sticky))

    def select(self, indices: Iterable[int] | slice) -> Self:
        """Keep these samples, numbered in stored order."""
        return type(self)(selected(self._definition, indices))

    def join(self, table: object, on: str | Sequence[str] | Mapping[str, str] = "key") -> Self:
        """Add the columns of a table, or the fields of another pipeline's shards.

        `table` is Parquet, CSV or JSONL (a path, URL, glob or "{shard}.parquet"), a pyarrow table
        or a DataFrame. `on` is a name, ours and theirs, or a dict of several such pairs.
        """
        from wdsload.columns.join.join import joined

        other = table._definition if isinstance(table, Pipeline) else table
        return type(self)(joined(self._definition, other, on))

    def attach(self, /, *columns: str, **named: str) -> Self:
        """Put the values of columns into the samples, as in `attach("cls", score="json.score")`."""
        from wdsload.prepare.attach import attached

        return type(self)(attached(self._definition, columns, named))

    def define(self, /, **columns: str | Callable[[Metadata], Any]) -> Self:
        """Add columns, each from an SQL expression or a function of the sample's metadata.

        They are worked out now, on every rank. `save` stores their values.
        """
        from wdsload.select.define import defined

        return type(self)(defined(self._definition, columns))

    def where(self, sql: str) -> Self:
        """Keep the samples for which an SQL condition on their columns is true."""
        from wdsload.select.where import where

        return type(self)(where(self._definition, sql))

    def filter(self, fn: Callable[[Metadata], Any]) -> Self:
        """Keep the samples whose metadata `fn` accepts. `where` is much faster."""
        return type(self)(filtered(self._definition, fn))

    def split(
        self,
        *,
        seed: int = 0,
        by: str | None = None,
        stratify: str | None = None,
        **fractions: float,
    ) -> dict[str, Self]:
        """Disjoint random parts, as in `split(train=0.9, val=0.1)`. The fractions add up to 1.

        `by=column` keeps equal values together, and in their part when other samples come or go.
        `stratify=column` keeps each value's share in every part.
        """
        parts = split(self._definition, seed, by, stratify, fractions)
        return {name: type(self)(part) for name, part in parts.items()}

    def repeat(self, n: int) -> Self:
        """Take each sample `n` times an epoch, augmented afresh each time."""
        return type(self)(repeated(self._definition, n))

    def balance(self, column: str, power: float = 0, *, size: int | None = None) -> Self:
        """Give each value of the column a share in proportion to its count to this power.

        Samples are repeated or thinned to make `size` entries, by default as many as before.
        """
        from wdsload.select.balance import balanced

        return type(self)(balanced(self._definition, column, power, size))

    def weighted(self, column: str, *, size: int | None = None) -> Self:
        """Take each sample in proportion to its value in the column. See `balance`."""
        from wdsload.select.weighted import weighted

        return type(self)(weighted(self._definition, column, size))

    def expand(self, fn: Callable[[Metadata], Iterable[Hashable]]) -> Self:
        """Make an entry for each variant that `fn` lists, such as the windows of a video.

        Later metadata has it as `variant`, and `map` sees it as `"__variant__"`.
        """
        return type(self)(expanded(self._definition, fn))

    def pack_sequences(
        self,
        column: str,
        limit: float,
        merge: Callable[[list[dict[str, Any]]], Any] | None = None,
        *,
        cut: bool = False,
    ) -> Self:
        """Make each entry a pack: stored neighbours whose `column` adds up to at most `limit`.

        Earlier stages run on each sample, and later ones on the dict that `merge(samples)` makes
        of them, by default of lists. `"__keys__"` lists a pack's samples. With `cut`, samples
        without images are laid end to end and cut into rows of exactly `limit`.
        """
        from wdsload.select.pack_sequences import packed

        return type(self)(packed(self._definition, column, limit, merge, cut))

    def together(
        self,
        size: int,
        *,
        by: str | None = None,
        merge: Callable[[list[dict[str, Any]]], Any] | None = None,
    ) -> Self:
        """Make each `size` neighbouring rows of a batch a group, drawn afresh each epoch.

        With `by`, a group shares that column's value, and rows that are not valid fill up a
        value's last group. With `merge`, later stages get the dict that `merge(samples)` makes.
        """
        return type(self)(grouped(self._definition, size, by, merge))

    def decode(self, *handlers: Any, allow_pickle: bool = False, **names: Any) -> Self:
        """Keep and decode the named fields, as in `decode(image="jpg;png", label="cls")`.

        The first field present is decoded by its type, or by `fn` in `("jpg;png", fn)`. With no
        names, every field is decoded under its own. `handlers` are webdataset's decoders or image
        formats, and are tried first. Pickles stay bytes unless `allow_pickle` is set.
        """
        return type(self)(decoded(self._definition, handlers, names, allow_pickle))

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
        return type(self)(transformed(self._definition, name, fn, threads, record))

    def map(self, fn: Callable[[Any], Any], *, threads: bool = False) -> Self:
        """Apply `fn` to the sample's dict, or after `batch` to the batch. See `transform`."""
        return type(self)(mapped(self._definition, fn, threads))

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
        from wdsload.prepare.tokenize import tokenized

        return type(self)(
            tokenized(self._definition, name, tokenizer, max_length, into, pad_to_max, mask)
        )

    def to_tuple(self, *names: str) -> Self:
        """Give tuples of these values in place of dicts. "a;b" is the first that is present."""
        return type(self)(as_tuples(self._definition, names))

    def batch(
        self,
        size: int | None = None,
        *,
        global_size: int | None = None,
        drop_last: bool = False,
        collate: Collate | None = None,
        tuples: bool = False,
    ) -> Self:
        """Batch `size` samples on each rank, or `global_size` over all ranks.

        `collate` takes a list of samples in place of the default, which stacks arrays, tensors
        and numbers and leaves other values in lists. The samples are dicts, or with `tuples=True`
        the tuples of an earlier `to_tuple`.
        """
        return type(self)(batched(self._definition, size, global_size, drop_last, collate, tuples))

    def bucket(
        self,
        key: str | Callable[[Metadata], Hashable],
        size: Size | None = None,
        *,
        global_size: Size | None = None,
        drop_last: bool = False,
        collate: Collate | None = None,
    ) -> Self:
        """Batch only samples that `key`, a function or a column, gives one name.

        All ranks share a bucket at each step. A size is a number or a function of the name, which
        `map` sees as `"__bucket__"`.
        """
        return type(self)(bucketed(self._definition, key, size, global_size, drop_last, collate))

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
        exclude: Keys | None = None,
    ) -> "Loader":
        """Make this rank's loader.

        workers: threads, or processes if there is Python code to run. 0 is the calling thread;
            None is this rank's share of the cores.
        device: where tensors arrive. "cuda" is the current CUDA device.
        rank, world_size: from torch.distributed, else the launcher, unless given.
        group: the data-parallel process group or mesh, under tensor or pipeline parallelism.
        lookahead: the most remote bytes to hold ahead of use. None is 1 GiB, or what the windows
            of `expand` need, up to a quarter of this rank's memory.
        start_method: of worker processes; "fork", but "spawn" on macOS or if the program set it.
        decoder: "exact"; "scaled" decodes large JPEGs at a reduced size; "nvjpeg" uses the GPU.
        name: loaders of one name are compared among ranks; without it, those made by the same code.
        timeout: raise StallError after waiting this many seconds for a batch; None waits on.
        valid_only: leave out rows that are not valid. Ranks may then take unequal steps.
        exclude: keys or (shard, key) pairs of samples never to read. Each is replaced as a bad
            one would be, so the order and saved states hold.
        """
        from wdsload.engine.device import resolve_device
        from wdsload.engine.engine import Engine
        from wdsload.engine.rank_facts import loader_facts
        from wdsload.job.agreement import Agreement
        from wdsload.job.job import Job
        from wdsload.job.memory import memory_share
        from wdsload.loader import Loader, ValidLoader

        self._check_finished()
        if self._definition.batching is None:
            raise UsageError(
                "load needs batches: call batch(size) or bucket(key, size) first. To look at "
                "single samples, index or iterate over the pipeline itself."
            )
        job = Job.find(rank, world_size, group)
        share = RankShare(self._definition.global_sizes(job.world), *job[:2])
        check_has_batch(self._definition, job.world)
        data = type(self)(excluding([self._definition], exclude)[0])
        if not valid_only:
            check_padding_shows(data._definition, job.world, data)
        if lookahead is None:
            share = share._replace(spare_memory=memory_share() // 4)
        else:
            share = share._replace(lookahead=parse_size(lookahead))
        count = Job.cores() if workers is None else arguments.whole("workers", workers, 0)
        feed = feed_for((data._valid_rows(0) if valid_only else data)._definition, share)
        engine = Engine(feed, count, resolve_device(device), start_method, decoder, timeout)
        native.warn_if_missing()
        kind = ValidLoader if valid_only else Loader
        agreement = Agreement(loader_facts(feed), job, group, name)
        return kind(engine, repr(self), job, agreement)

    def __len__(self) -> int:
        definition = self._definition
        if definition.blend:
            raise TypeError(NO_LENGTH)
        if definition.count is None:
            raise TypeError("The length is unknown: pass count to open(), or index the shards.")
        pairs = zip(definition.entry_buckets, definition.global_sizes(1), strict=True)
        if definition.drop_last:
            return sum(bucket.count // size for bucket, size in pairs)
        return sum(-(-bucket.count // size) for bucket, size in pairs)

    def __bool__(self) -> bool:
        return self._definition.count is None or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self._reader())

    def __contains__(self, key: object) -> bool:
        if (name := name_of(key)) is None:
            raise TypeError(f"`in` takes a key or a (shard, key) pair, as text, not {key!r:.200}.")
        return self._of_all_epochs()._keys.has(name)

    def __getitem__(self, position: int | Key) -> Any:
        return self._take([position], is_dataloader=False)[0]

    def __getitems__(self, positions: Sequence[int | Key]) -> list[Any]:
        """What a torch DataLoader calls."""
        return self._take(positions, is_dataloader=True)

    def _take(self, given: Sequence[Any], is_dataloader: bool) -> list[Any]:
        is_by_key = all(map(name_of, given))
        data = self._of_all_epochs() if is_by_key else self
        return data._reader().take([*map(data._position, given)], is_dataloader, is_by_key)

    def _of_all_epochs(self) -> "Pipeline":
        return self._unthinned if self._definition.selection.is_thinned else self

    @functools.cached_property
    def _unthinned(self) -> "Pipeline":
        definition = self._definition
        return Pipeline(replace(definition, selection=definition.selection.unthinned()))

    @functools.cached_property
    def _keys(self) -> KeyTable:
        return KeyTable(self._definition)

    def _position(self, position: Any) -> int:
        if type(position) is not int and (name := name_of(position)):
            check_gives_samples(self._definition)
            return self._keys.position(name)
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
            self._check_finished()
            self._readers = {os.getpid(): DirectReader(self._definition)}
        return self._readers[os.getpid()]

    def _check_finished(self) -> None:
        """What a later call could still have put right."""
        refuse_idle_lists(self._definition)
        check_numbering(self._definition)
        check_masks_fit(self._definition)

    def _with(self, call: str, **changes: Any) -> Self:
        return type(self)(self._definition.after(call, **changes))

    def _valid_rows(self, fewest: int) -> Self:
        assert self._definition.batching is not None
        batching = replace(self._definition.batching, fewest_rows=fewest)
        return type(self)(replace(self._definition, batching=batching))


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
        definition = Definition.of(Branch(streams, (), tolerated))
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
    return _pipeline(definition.after(call))


def _pipeline(definition: Definition) -> Pipeline:
    return (_iterable_dataset() if definition.streams else Pipeline)(definition)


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
    parts = [] if isinstance(pipelines, Pipeline) else list(pipelines)
    if not parts or not all(isinstance(part, Pipeline) for part in parts):
        raise UsageError("mix takes a list of pipelines, as in mix([a, b], [0.7, 0.3]).")
    return Pipeline(mixed([part._definition for part in parts], weights, size))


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
    definitions = {name: source._definition for name, source in sources.items()}
    return Pipeline(blended(definitions, weights, seed))
