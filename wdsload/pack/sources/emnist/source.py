"""EMNIST and MNIST: 28×28 handwritten characters, balanced by class."""

import argparse
import io
import logging
import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from wdsload.errors import DataError, UsageError
from wdsload.pack.flags import share
from wdsload.pack.items import Item
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.random_splits import split_rows
from wdsload.pack.sources.emnist.files import SIDE, CharacterImages, read_set

HELP = "Pack EMNIST or MNIST from MATLAB (.mat or NIST's zip), IDX or HDF5 files."
EXAMPLE = """
    wdsload pack emnist matlab.zip shards
    wdsload pack emnist gzip shards --subset letters --no-balance
"""
DEFAULT_SEED = 4711

SPECIAL_SYMBOLS = ("<b>", "<s>", "</s>", "<p>")
PUNCTUATION = " !\"#&'()*+,-./:;?"

log = logging.getLogger("wdsload")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--train-fraction",
        type=share,
        default=Fraction(4, 5),
        metavar="F",
        help="the share of the file's train rows that stays in train, not val (default: 0.8)",
    )
    parser.add_argument("--no-balance", action="store_true", help="keep every row")
    parser.add_argument(
        "--mapping", type=Path, metavar="FILE", help="for IDX: lines of 'label character-code'"
    )
    parser.add_argument(
        "--subset", metavar="NAME", help="which set, where SRC holds several: letters, digits, ..."
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    found = read_set(Path(args.src), subset=args.subset, mapping=args.mapping)
    splits = {}
    for name, part in found.parts.items():
        rows = np.arange(len(part.ids))
        if len(rows) and not (args.no_balance or found.balanced):
            rows = balanced_rows(part.ids, options.seed, f"{args.src}, {name}")
            log.info(
                "%s: balancing keeps %d of %d rows (--no-balance keeps all)",
                *(name, len(rows), len(part.ids)),
            )
        if name == "test":
            splits["test"] = _Records(name, part, rows)
            continue
        val = len(rows) - math.floor(args.train_fraction * len(rows))
        for split, chosen in split_rows(len(rows), options.seed, val=val).items():
            splits[split] = _Records(name, part, rows[chosen])
    vocabulary = [*SPECIAL_SYMBOLS, *found.characters, *PUNCTUATION]
    return pack(splits, args.out, options, metadata={"source": "emnist", "vocabulary": vocabulary})


def balanced_rows(ids: np.ndarray, seed: int, place: str) -> np.ndarray:
    """Thin the common classes, picking the very rows that existing training runs use.

    So the unused low ids count in the mean, and draws may repeat.
    """
    if seed >= 1 << 32:
        raise UsageError(f"Balancing needs a --seed below 2**32, not {seed}.")
    draws = len(ids) // (int(ids.max()) + 1)
    if not draws:
        raise DataError(
            f"{place}: {len(ids)} rows are too few to balance over {ids.max() + 1} class ids. "
            "Keep every row with --no-balance."
        )
    random = np.random.RandomState(seed)
    drawn = [random.choice(np.flatnonzero(ids == id_), draws) for id_ in np.unique(ids)]
    return np.unique(np.concatenate(drawn))


class _Records(Sequence[Item]):
    """Items made on demand: 814,255 of them at once would take gigabytes."""

    def __init__(self, name: str, part: CharacterImages, rows: np.ndarray) -> None:
        self._name, self._part, self._rows = name, part, rows
        example = io.BytesIO()
        np.save(example, np.zeros((SIDE, SIDE), np.uint8, order="F"))
        self._header = example.getvalue()[: -SIDE * SIDE]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: Any) -> Any:
        row = self._rows.item(position)
        key = f"{self._name}_{row:06d}"
        pixels = self._part.columns[row].tobytes()
        return Item(
            key, {"cls": b"%d" % self._part.ids.item(row), "npy": self._header + pixels}, key
        )
