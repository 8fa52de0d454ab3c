"""Random pipelines, each beside a plain model of the entries that it must give."""

import math
import random
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import pyarrow as pa

import wdsload
from tests.support import datasets

COUNTS = {"a": 37, "b": 14}
PER_SHARD = {"a": 8, "b": 100}
MOST_ENTRIES = 120


def number(key):
    return int(key[1:])


def label(key):
    return (number(key) % 4 == 1) + 2 * (number(key) % 7 == 3)


def score(key):
    return number(key) * 7 % 10


def tokens(key):
    return 1 + number(key) * 5 % 9


def is_damaged(key):
    return number(key) % 11 in (2, 3)


def write_data(root):
    """Each dataset has a clean copy, a damaged one, and partner shards in the opposite order."""
    for name, count in COUNTS.items():
        keys = datasets.keys(count, name)
        for copy in "clean", "damaged":
            samples = (
                {
                    "__key__": key,
                    "txt": b"\xff" if copy == "damaged" and is_damaged(key) else f"text of {key}",
                    "cls": label(key),
                    "json": {"tokens": tokens(key)},
                }
                for key in keys
            )
            datasets.write(root / name / copy, samples, max_count=PER_SHARD[name])
        partners = ({"__key__": key, "more.txt": f"more of {key}"} for key in reversed(keys))
        datasets.write(root / name / "partners", partners, max_count=5)
    return root


class Chosen(NamedTuple):
    """`turns` says how often each (key, variant) comes in an epoch: a Fraction for each entry."""

    pipeline: wdsload.Pipeline
    turns: list[tuple[tuple[str, object], Fraction]]
    moves: bool = False  # whether an entry's place may hold another sample in another epoch

    @property
    def count(self):
        return int(sum(share for _, share in self.turns))

    @property
    def is_whole(self):
        """Whether every epoch has the same entries."""
        return all(share == 1 for _, share in self.turns)

    @property
    def is_thinned(self):
        return any(share < 1 for _, share in self.turns)

    @property
    def keys(self):
        return sorted({key for (key, _), _ in self.turns})

    def bounds(self):
        """The fewest and the most times that each (key, variant) may come in an epoch."""
        fewest, most = Counter(), Counter()
        for entry, share in self.turns:
            fewest[entry] += math.floor(share)
            most[entry] += math.ceil(share)
        return fewest, most

    def keeping(self, pipeline, accepts):
        return Chosen(pipeline, [turn for turn in self.turns if accepts(turn[0][0])])

    def scaled(self, pipeline, factor, moves):
        turns = []
        for entry, share in self.turns:
            share *= factor(entry[0])
            turns += [(entry, 1)] * int(share) if share % 1 == 0 else [(entry, share)]
        return Chosen(pipeline, turns, moves)


def stored_keys(pipeline):
    return pipeline.table("key")["key"].to_pylist()


class Maker:
    """Draws the choices of one pipeline. Each verb takes a `Chosen` and gives the next."""

    def __init__(self, root, seed):
        self.root, self.random = root, random.Random(seed)
        self.skips, self.joins_table, self.joins_shards, self.decodes_first = (
            self.random.random() < 0.5 for _ in range(4)
        )

    def is_bad(self, key):
        return self.skips and is_damaged(key)

    def values(self, key):
        """What a sample of this key must hold."""
        values = {"text": f"text of {key}"}
        values |= {"note": f"note on {key}"} if self.joins_table else {}
        return values | ({"more": f"more of {key}"} if self.joins_shards else {})

    def source(self, may_vary):
        """With `may_vary`, the last choice may give other entries in each epoch."""
        chosen = self._chosen(self.random.randint(0, 4), may_vary)
        if self.decodes_first:
            return chosen
        return chosen._replace(pipeline=self._decoded(chosen.pipeline))

    def _chosen(self, count, may_vary=False):
        verbs = [self.select, self.where, self.filter, self.split, self.repeat]
        verbs += [self.expand, self.balance, self.weighted, self.mix, self.mix]
        chosen = self._opened()
        while count:
            after = self.random.choice(verbs)(chosen)
            good = [key for key in after.keys if not self.is_bad(key)]
            is_usable = len(good) > max(2, len(after.keys) / 2) and after.count <= MOST_ENTRIES
            if is_usable and (after.is_whole or (may_vary and count == 1)):
                assert len(after.pipeline) == after.count, after.pipeline
                chosen, count = after, count - 1
        return chosen

    def _opened(self):
        name = self.random.choice(list(COUNTS))
        keys = datasets.keys(COUNTS[name], name)
        if self.skips:
            data = wdsload.open(self.root / name / "damaged", on_error="skip", max_bad_share=1)
        else:
            data = wdsload.open(self.root / name / "clean")
        if self.joins_table:
            rows = [{"key": key, "score": score(key), "note": f"note on {key}"} for key in keys]
            data = data.join(pa.Table.from_pylist(self.random.sample(rows, len(rows))))
        if self.joins_shards:
            data = data.join(wdsload.open(self.root / name / "partners"))
        data = self._decoded(data) if self.decodes_first else data
        return Chosen(data, [((key, None), Fraction(1)) for key in keys])

    def _decoded(self, data):
        data = data.decode(text="txt", **({"more": "more.txt"} if self.joins_shards else {}))
        return data.attach("note") if self.joins_table else data

    def select(self, chosen):
        kept = {key for key in chosen.keys if self.random.random() < 0.7}
        mask = [key in kept for key in stored_keys(chosen.pipeline)]
        numbers = [at for at, is_kept in enumerate(mask) if is_kept]
        given = self.random.choice([mask, numbers, self.random.sample(numbers, len(numbers))])
        return chosen.keeping(chosen.pipeline.select(given), kept.__contains__)

    def where(self, chosen):
        column, value = ("score", score) if self.joins_table else ("json.tokens", tokens)
        least = self.random.randint(1, 6)
        pipeline = chosen.pipeline.where(f"{column} >= {least} OR cls = 1")
        return chosen.keeping(pipeline, lambda key: value(key) >= least or label(key) == 1)

    def filter(self, chosen):
        dropped = self.random.randrange(3)
        pipeline = chosen.pipeline.filter(lambda metadata: metadata.cls != dropped)
        return chosen.keeping(pipeline, lambda key: label(key) != dropped)

    def split(self, chosen):
        ways = [{"by": "key"}]
        if chosen.count == len(chosen.keys):
            ways += [{}, {"stratify": "cls"}]
        way, seed = self.random.choice(ways), self.random.randrange(2**30)
        train, val = chosen.pipeline.split(seed=seed, train=0.75, val=0.25, **way).values()
        assert sorted(stored_keys(train) + stored_keys(val)) == sorted(stored_keys(chosen.pipeline))
        held_out = set(stored_keys(val))
        return chosen.keeping(train, lambda key: key not in held_out)

    def repeat(self, chosen):
        times = self.random.randint(1, 3)
        return chosen.scaled(chosen.pipeline.repeat(times), lambda _: times, chosen.moves)

    def expand(self, chosen):
        def variants(key, earlier):
            return [f"{earlier}/{n}" for n in range((number(key) + 1) % 3)]

        pipeline = chosen.pipeline.expand(lambda metadata: variants(metadata.key, metadata.variant))
        entries = [(key, new) for (key, old), _ in chosen.turns for new in variants(key, old)]
        return Chosen(pipeline, [(entry, Fraction(1)) for entry in entries])

    def balance(self, chosen):
        counts = Counter(label(key) for (key, _), _ in chosen.turns)
        each = self.random.choice([math.lcm(*counts.values()), max(counts.values()), 7])
        each = min(each, MOST_ENTRIES)
        pipeline = chosen.pipeline.balance("cls", size=each * len(counts))
        return chosen.scaled(pipeline, lambda key: Fraction(each, counts[label(key)]), True)

    def weighted(self, chosen):
        total = sum(tokens(key) for (key, _), _ in chosen.turns)
        size = self.random.choice([total, chosen.count])
        pipeline = chosen.pipeline.weighted("json.tokens", size=size)
        return chosen.scaled(pipeline, lambda key: Fraction(tokens(key) * size, total), True)

    def mix(self, chosen):
        parts = self.random.sample([chosen, self._chosen(self.random.randint(0, 1))], 2)
        sizes = [self.random.choice([part.count, 2 * part.count, 9, 40]) for part in parts]
        pipeline = wdsload.mix([part.pipeline for part in parts], sizes, size=sum(sizes))
        turns, moves = [], False
        for part, size in zip(parts, sizes, strict=True):
            factor = Fraction(size, part.count)
            turns += part.scaled(pipeline, lambda _, factor=factor: factor, False).turns
            moves |= part.moves or factor.denominator > 1
        return Chosen(pipeline, turns, moves)
