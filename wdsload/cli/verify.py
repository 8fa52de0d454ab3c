"""`wdsload verify`: list every damaged shard and sample, and the keys that splits share."""

import argparse
import contextlib
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsload.cli import arguments
from wdsload.cli.shard_check import Problem, Task, check_shard
from wdsload.cli.terminal import counted, say, say_json
from wdsload.common.progress import progress_bar
from wdsload.dataset import discover, first_use, freshness, listing
from wdsload.dataset.indexer.in_folder import read_first_page
from wdsload.errors import DataError
from wdsload.format import index, manifest, sidecars
from wdsload.format.manifest import Manifest
from wdsload.format.shard_list import locate
from wdsload.pack.tasks import run_tasks
from wdsload.select.open import open_definition
from wdsload.spec.definition import Branch, Definition
from wdsload.storage import Store, urls
from wdsload.storage.parallel import map_threads

HELP = "Read every byte, and list damaged shards and samples, and keys shared between splits."
EXAMPLE = """
    wdsload verify shards
    wdsload verify s3://my-bucket/data --decode --json
"""

log = logging.getLogger("wdsload")

_ENTRIES_AT_ONCE = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_url(parser)
    parser.add_argument(
        "--decode", action="store_true", help="also decode images, videos, labels, text and arrays"
    )
    parser.add_argument("--split", help="only this split (default: all)")
    arguments.add_parallelism(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    store = Store(args.storage_options)
    found = discover.find(store, args.url)
    if isinstance(found, discover.SelectionFile):
        sources = list(_chosen_from(store, _checked_selection(store, args)))
    else:
        sources = [(source, args.split) for source in found.origins]
    planned = [pair for source in sources for pair in _plan(store, *source, args.decode)]
    # Joined shards share keys on purpose.
    several_splits = isinstance(found, discover.Found) and len({split for split, _ in planned}) > 1
    tasks = [task for _, task in planned]
    if any(urls.is_pipe(task.url) for task in tasks):  # they belong to this process
        results = run_tasks(check_shard, tasks, workers=0)
    else:
        results = run_tasks(check_shard, tasks, workers=args.workers, ray=args.ray)

    problems: list[Problem] = []
    keys: dict[str, list[np.ndarray]] = defaultdict(list)
    counts: dict[str, int] = {}  # by shard
    samples = unindexed = 0
    with progress_bar("verifying", len(tasks), "shard") as bar:
        for checked, (split, task) in zip(results, planned, strict=True):
            samples += len(checked.keys)
            counts[task.url] = len(checked.keys)
            unindexed += not checked.had_checksums
            problems += checked.problems
            if several_splits:
                keys[split].append(checked.keys)
            bar.update()
    if not problems:
        problems = [p for source in sources for p in _manifest_problems(store, *source)]
        problems += [p for source, _ in sources for p in _count_problems(store, source, counts)]
    shared = list(_shared_keys(keys))
    report = {
        "ok": not problems and not shared,
        "shards": len(tasks),
        "samples": samples,
        "decoded": args.decode,
        "shards_without_checksums": unindexed,
        "problems": [problem._asdict() for problem in problems],
        "shared_keys": shared,
    }
    if args.json:
        say_json(report)
    else:
        _print(report)
    return 0 if report["ok"] else 1


def _checked_selection(store: Store, args: argparse.Namespace) -> Branch:
    """Read all of a saved selection's own files, which raises if one is damaged."""
    definition = open_definition(args.url, store, split=args.split)
    (branch,) = definition.branches
    partners = [join.other for join in branch.joins if isinstance(join.other, Definition)]
    for selection in (each.selection for each in (definition, *partners)):
        for first in range(0, selection.count, _ENTRIES_AT_ONCE):
            selection.resolve(np.arange(first, min(first + _ENTRIES_AT_ONCE, selection.count)), 0)
    log.info("this is a saved selection: verifying all the shards that it chose from or joins")
    return branch


def _chosen_from(store: Store, branch: Branch) -> Iterator[tuple[discover.Origin, str | None]]:
    for each in (branch, *(partner for _, partner in branch.partners)):
        assert each.opening is not None
        for source in discover.find_shards(store, each.opening.urls).origins:
            is_whole = isinstance(source, listing.Tars) and source.is_named
            split = each.opening.split
            yield source, split if is_whole else discover.choose_split(source, split)


def _plan(
    store: Store, source: discover.Origin, chosen: str | None, decode: bool
) -> Iterator[tuple[str, Task]]:
    for split in _split_names(source, chosen):
        if isinstance(source, Manifest):
            for entry in source.split(split).table.entries():
                url = locate(source.folder, entry.name)
                index_url = index.url_of(source.folder, entry, url)
                yield split, Task(store, url, entry, index_url, decode)
        else:
            shards = source.splits[split]
            indexes = map_threads(
                functools.partial(_index_beside, store), shards, listing.request_threads(shards)
            )
            for url, beside in zip(shards, indexes, strict=True):
                yield split, Task(store, url, None, beside, decode)


def _index_beside(store: Store, url: str) -> str | None:
    if urls.is_pipe(url) or not urls.basename(url).endswith(".tar"):
        return None
    beside = index.url_beside(url)
    with contextlib.suppress(DataError):  # a damaged one is reported with its shard
        if read_first_page(store, beside) is None:
            return None
    return beside


def _split_names(source: discover.Origin, chosen: str | None) -> list[str]:
    return source.split_names if chosen is None else [discover.choose_split(source, chosen)]


def _manifest_problems(store: Store, source: discover.Origin, chosen: str | None) -> list[Problem]:
    """What no shard shows: tars that came or went, and stored files that are gone."""
    if not isinstance(source, Manifest):
        return []
    causes = []
    for name in _split_names(source, chosen):
        split = source.split(name)
        causes += [f"samples are left out of {loss}" for loss in split.losses]
        if cause := freshness.find_staleness(store, source, split):
            causes.append(f"it is stale: {cause}. Rebuild it: wdsload index")
    for file in sorted(source.stored_files()):
        if not manifest.exists(store, urls.join(source.folder, file)):
            causes.append(f"its file {file} is missing")
    return [Problem(urls.redact(source.url), None, cause) for cause in dict.fromkeys(causes)]


def _count_problems(store: Store, source: discover.Origin, found: dict[str, int]) -> list[Problem]:
    """Tars with fewer samples than the files beside them say."""
    if isinstance(source, Manifest):
        return []
    shards = [url for url in source.shards if url in found]
    counts = source.counts or sidecars.read_counts(store, shards, foreign_only=True)
    short = [url for url in shards if url in counts and found[url] < counts[url].samples]
    try:  # only an index tells whether the two were counted alike
        first_use.find_entries(store, source, short, source.folder, "raise", None)
    except DataError as error:
        return [Problem(urls.redact(source.folder), None, error.problem)]
    return []


def _shared_keys(keys: dict[str, list[np.ndarray]]) -> Iterator[dict[str, Any]]:
    distinct = {split: np.unique(np.concatenate(parts)) for split, parts in keys.items()}
    for first, second in itertools.combinations(distinct, 2):
        both = np.intersect1d(distinct[first], distinct[second], assume_unique=True).tolist()
        if both:
            yield {"splits": [first, second], "keys": [index.decode_name(key) for key in both]}


def _print(report: dict[str, Any]) -> None:
    for problem in report["problems"]:
        sample = "" if problem["key"] is None else f", sample {problem['key']!r}"
        say(f"{problem['shard']}{sample}: {problem['cause']}")
    for shared in report["shared_keys"]:
        for key in shared["keys"]:
            say(f"the key {key!r} is in both {' and '.join(shared['splits'])}")
    found = [counted(len(report["problems"]), "problem")]
    if shared_count := sum(len(shared["keys"]) for shared in report["shared_keys"]):
        found.append(f"{counted(shared_count, 'key')} shared between splits")
    extent = f"{counted(report['samples'], 'sample')} in {counted(report['shards'], 'shard')}"
    say(f"{'OK' if report['ok'] else 'FAILED'}: {extent}, {', '.join(found)}.")
    if report["ok"] and (unindexed := report["shards_without_checksums"]):
        checked = "structure and decoding" if report["decoded"] else "structure"
        say(
            f"{counted(unindexed, 'shard')} had no index, and so no checksums: only {checked} "
            "could be checked. `wdsload index` stores checksums."
        )
    if report["ok"] and not report["decoded"]:
        say("Nothing was decoded: --decode also finds files that were already damaged when stored.")
