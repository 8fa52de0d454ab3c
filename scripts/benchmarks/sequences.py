"""Counting tokens with `define`, and cut packs, beside Hugging Face datasets and a DataLoader.

All use one BPE tokenizer on one corpus of log-normal lengths. The DataLoader packs as it goes, so
it has no length, and cannot resume.
"""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import wdsload
from benchmarks.data import CORES, Settings
from benchmarks.report import LEAD, Row, Table
from benchmarks.timing import medians, timed_once

LIMIT, BATCH = 2048, 8


def corpus(folder: Path, count: int) -> tuple[list[str], Any]:
    """Also written as shards, with each text's tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    chance = np.random.default_rng(0)
    letters = np.array([*"etaoinshrdlucmfw"])
    words = np.array(["".join(chance.choice(letters, n)) for n in chance.integers(2, 9, 20_000)])
    lengths = chance.lognormal(np.log(200), 1.2, count).astype(int) + 1
    texts = [" ".join(words[chance.zipf(1.2, n) % len(words)].tolist()) for n in lengths]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(texts[:300], trainers.BpeTrainer(show_progress=False))
    with wdsload.ShardWriter(folder, max_count=-(-count // (4 * CORES)), overwrite=True) as writer:
        for number, text in enumerate(texts):
            ids = np.array(tokenizer.encode_batch_fast([text])[0].ids, np.uint16)
            sample = {"txt": text, "npy": ids, "json": {"tokens": len(ids)}}
            writer.write(sample | {"__key__": f"{number:07d}"})
    return texts, tokenizer


def through_load(folder: Path, tokenizer: Any) -> int:
    data = wdsload.open(folder).shuffle()
    if tokenizer:
        data = data.decode(text="txt").tokenize("text", tokenizer)
    else:
        data = data.decode(tokens="npy")
    merge = wdsload.transforms.concatenate("tokens")
    with data.pack_sequences("json.tokens", LIMIT, merge, cut=True).batch(BATCH).load() as loader:
        return sum(len(batch["tokens"]) for batch in loader)


def through_dataloader(folder: Path, tokenizer: Any, workers: int) -> int:
    import torch
    import webdataset

    def batches(samples: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        parts, size = [], 0
        for sample in samples:
            if tokenizer:
                ids = np.array(tokenizer.encode_batch_fast([sample["txt"].decode()])[0].ids)
            else:
                ids = webdataset.autodecode.npy_loads(sample["npy"])
            while len(ids):
                parts.append(ids[: LIMIT - size % LIMIT])
                ids, size = ids[len(parts[-1]) :], size + len(parts[-1])
                if size == LIMIT * BATCH:
                    sizes = np.array([*map(len, parts)])
                    positions = np.arange(size) - (sizes.cumsum() - sizes).repeat(sizes)
                    yield {
                        "tokens": np.concatenate(parts, dtype=np.int64).reshape(BATCH, -1),
                        "position_ids": positions.reshape(BATCH, -1),
                        "cu_seqlens": np.append(0, sizes.cumsum()).astype(np.int32),
                    }
                    parts, size = [], 0

    shards = sorted(map(str, folder.glob("*.tar")))
    data = webdataset.WebDataset(shards, shardshuffle=100).shuffle(1000).compose(batches)
    loader = torch.utils.data.DataLoader(data, None, num_workers=workers)
    return sum(len(batch["tokens"]) for batch in loader)


def counting(folder: Path, texts: list[str], tokenizer: Any) -> dict[str, Callable[[], Any]]:
    def count(text: str) -> int:
        return len(tokenizer.encode_batch_fast([text])[0])

    def count_many(texts: list[str]) -> dict[str, list[int]]:
        return {"n": [*map(len, tokenizer.encode_batch_fast(texts))]}

    ways = {"wdsload": lambda: wdsload.open(folder).define(n=lambda each: count(each.txt))}
    if importlib.util.find_spec("datasets"):
        import datasets

        datasets.disable_progress_bars()
        table = datasets.Dataset.from_dict({"txt": texts})
        mapped = functools.partial(table.map, count_many, input_columns="txt", batched=True)
        for n in None, CORES:
            ways[f"datasets' map, {n or 0} workers"] = functools.partial(mapped, num_proc=n)
    return ways


def race(ways: dict[str, Callable[[], Any]], rounds: int) -> list[Row]:
    turns = medians({name: functools.partial(timed_once, ways[name]) for name in ways}, rounds)
    ours = turns["wdsload"].rate
    return [{"way": name, "s": 1 / rate, LEAD: ours / rate} for name, (rate, _) in turns.items()]


def run(settings: Settings) -> Iterator[Table]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each contender has its own workers
    tiny = [*tables(settings.work, 60, 1)]  # which also does everyone's imports
    yield from tiny if settings.quick else ()
    for count in () if settings.quick else (1000, 10_000):
        yield from tables(settings.work, count, settings.rounds)


def tables(work: Path, count: int, rounds: int) -> Iterator[Table]:
    texts, tokenizer = corpus(folder := work / f"sequences-{count}", count)
    if len(ways := counting(folder, texts, tokenizer)) > 1:
        yield Table(f"Counting the tokens of {count:,} texts", race(ways, rounds))
    for kind, own in ("texts", tokenizer), ("stored tokens", None):
        ways = {"wdsload": functools.partial(through_load, folder, own)}
        for n in 0, CORES:
            ways[f"webdataset, {n} workers"] = functools.partial(through_dataloader, folder, own, n)
        title = f"An epoch of {count:,} documents in rows of {LIMIT:,}, from {kind}"
        yield Table(title, race(ways, rounds))
