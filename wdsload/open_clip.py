"""A stand-in for open_clip_train's `get_data`."""

import argparse
import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch

from wdsload.common.extras import require
from wdsload.errors import UsageError
from wdsload.loader import Loader
from wdsload.pipeline import Pipeline, mix, open
from wdsload.read.exclusions import Keys

require("open_clip_torch", "4.3", "5", __name__)

from open_clip_train import data as theirs  # noqa: E402

__all__ = ["get_data"]

_REFUSED = "use_naflex", "json_text_key"


class _ClipData:
    """What open_clip reads on a `DataInfo`, and on the DataLoader in it."""

    def __init__(self, loader: Loader, num_samples: int) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch
        self.num_batches, self.num_samples = len(loader), num_samples

    @property
    def dataloader(self) -> Self:
        return self

    def __len__(self) -> int:
        return self.num_batches

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for batch in self._loader:
            yield {name: value for name, value in batch.items() if not name.startswith("__")}


def get_data(
    args: argparse.Namespace,
    preprocess_fns: tuple[Callable[[Any], Any], Callable[[Any], Any]],
    model_traits: object,
    *,
    tokenizer: Callable[[str], torch.Tensor],
    run: int | None = None,
    exclude: Keys | None = None,
    **options: object,
) -> dict[str, object]:
    """Load `--train-data` and `--val-data` with wdsload, and leave the rest to open_clip.

    `run` is that of `Pipeline.shuffle`, and `exclude` that of `Pipeline.load`, for `--train-data`.
    """
    _check(args, model_traits)
    rest = copy.copy(args)
    rest.train_data = rest.val_data = None
    found = theirs.get_data(rest, preprocess_fns, model_traits, tokenizer=tokenizer, **options)

    def pairs(urls: str, splits: list[str], preprocess: Callable[[Any], Any]) -> list[Pipeline]:
        tokenize = theirs.TokenizeText(tokenizer, output_mask=args.text_attention_mask)
        return [
            _open_part(url, splits)
            .decode(image=args.image_key, text=(args.text_key, bytes.decode))
            .transform("image", preprocess)
            .map(tokenize.map_sample)
            for url in urls.split("::")
        ]

    load = partial(Pipeline.load, workers=args.workers, device=args.device)
    if args.train_data:
        parts = pairs(args.train_data, [], preprocess_fns[0])
        data = _joined(parts, args.train_data_upsampling_factors, args.train_num_samples)
        data = data.shuffle(args.seed, run=run).batch(args.batch_size, drop_last=True)
        loader = load(data, exclude=exclude)
        found["train"] = _ClipData(loader, len(loader) * args.batch_size * args.world_size)
    if args.val_data:
        parts = pairs(args.val_data, ["val", "validation", "test"], preprocess_fns[1])
        data = _joined(parts, None, None)
        # open_clip evaluates on rank 0 alone.
        loader = load(data.batch(args.batch_size), rank=0, world_size=1, valid_only=True)
        found["val"] = _ClipData(loader, len(data))
    return found


def _open_part(url: str, splits: list[str]) -> Pipeline:
    """Bad samples are skipped with a warning, as by open_clip."""
    for split in () if ".tar" in url else splits:
        with suppress(UsageError):  # it has no split of that name
            return open(url, split=split, on_error="skip")
    return open(url, on_error="skip")


def _joined(parts: list[Pipeline], factors: str | None, size: int | None) -> Pipeline:
    if len(parts) == 1 and size is None:
        return parts[0]
    scales = [float(each) for each in factors.split("::")] if factors else [1.0] * len(parts)
    if len(scales) != len(parts):
        raise UsageError(
            f"--train-data names {len(parts)} datasets, but --train-data-upsampling-factors has "
            f"{len(scales)} numbers. Give one for each dataset."
        )
    weights = [len(part) * scale for part, scale in zip(parts, scales, strict=True)]
    return mix(parts, weights, size=size)


def _check(args: argparse.Namespace, model_traits: object) -> None:
    refused = [f"--{name.replace('_', '-')}" for name in _REFUSED if getattr(args, name)]
    if args.dataset_type not in ("auto", "webdataset"):
        refused.append(f"--dataset-type {args.dataset_type}")
    if theirs.resolve_text_layout(args, model_traits)[1]:
        refused.append("a model with text of variable length")
    if refused:
        raise UsageError(
            f"wdsload.open_clip cannot honour {' or '.join(refused)}. Leave it out, or use "
            "open_clip's own get_data."
        )
