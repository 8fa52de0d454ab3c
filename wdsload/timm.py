"""Stand-ins for timm's `create_dataset` and `create_loader`, for its train.py and validate.py."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from wdsload.common.extras import require
from wdsload.errors import UsageError
from wdsload.loader import Loader
from wdsload.pipeline import Pipeline, open
from wdsload.read.exclusions import Keys

require("timm", "1.0.29", "2", __name__)

import timm.data  # noqa: E402
import timm.utils  # noqa: E402

__all__ = ["across_ranks", "create_dataset", "create_loader"]

_REFUSED = {
    "class_map": "--class-map",
    "load_bytes": "--tf-preprocessing",
    "num_aug_splits": "--aug-splits",
    "input_size_choices": "--train-img-sizes",
}
_DECODERS = {"RGB": (), "L": ("pill",), "RGBA": ("pilrgba",)}


class _TimmDataset:
    """Decoded samples, and the attributes through which timm sets their transform and epoch."""

    transform: Callable[[Any], Any]
    loader: Loader | None = None

    def __init__(self, data: Pipeline, seed: int, run: int | None) -> None:
        self.data, self.seed, self.run = data, seed, run

    def __len__(self) -> int:
        return len(self.data)

    def set_epoch(self, epoch: int) -> None:
        if self.loader is not None:
            self.loader.set_epoch(epoch)

    def filenames(self, **options: bool) -> list[str]:
        raise _refusal("--real-labels")


class _TimmLoader:
    """A loader with the attributes that timm reads on a DataLoader."""

    sampler = batch_sampler = None
    size: int  # of a batch for training

    def __init__(
        self, dataset: _TimmDataset, load: Callable[..., Loader], collate_fn: object, **place: int
    ) -> None:
        self.dataset, self.load, self.collate_fn = dataset, load, collate_fn
        self.batches, self.rows = load(**place), 0

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        self.rows = 0
        for images, labels in self.batches:
            self.rows += len(labels)
            yield images, labels


class _RepeatingLoader(_TimmLoader):
    """As timm's `RepeatAugSampler`: an epoch keeps its length, so it has only some of the samples.

    Its batches are loaded as whole groups, and cut to `size`.
    """

    def __len__(self) -> int:
        count, world = len(self.dataset), self.batches._job.world
        rows = count // 256 * 256 // world if count >= 256 else math.ceil(count / world)
        return min(rows // self.size, len(self.batches))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        batches = self.batches
        epoch = batches.epoch
        batches.set_epoch(epoch)
        for images, labels in batches.steps(batches.step + len(self)):
            yield images[: self.size], labels[: self.size]
        batches.set_epoch(epoch + 1)


def create_dataset(
    name: str | None,
    root: str,
    split: str = "validation",
    *,
    seed: int = 42,
    repeats: float = 0,
    input_img_mode: str = "RGB",
    input_key: str | None = None,
    target_key: str | None = None,
    run: int | None = None,
    **options: object,
) -> _TimmDataset:
    """Open a split of the packed dataset at `root`, or the tars under it that `split` names.

    `run` is that of `Pipeline.shuffle`.
    """
    _check(options)
    if name and not name.startswith("wds/"):
        raise _refusal(f"--dataset {name}")
    if input_img_mode not in _DECODERS:
        raise _refusal(f"--input-img-mode {input_img_mode}")
    data = _open_split(root, split)
    if repeats > 1:
        data = data.repeat(int(repeats))
    image, label = input_key or "jpg;jpeg;png;webp", target_key or "cls"
    data = data.decode(*_DECODERS[input_img_mode], image=image, label=label)
    return _TimmDataset(data, seed, run)


def create_loader(
    dataset: _TimmDataset,
    input_size: int | tuple[int, int] | tuple[int, int, int],
    batch_size: int,
    is_training: bool = False,
    *,
    num_workers: int = 1,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_aug_repeats: float = 0,
    exclude: Keys | None = None,
    **options: Any,
) -> "_TimmLoader | timm.data.loader.PrefetchLoader":
    """timm's transforms and prefetcher around a wdsload loader.

    A loader for evaluation gives each rank every sample, unless `across_ranks` divides them.
    `exclude` is that of `Pipeline.load`, for the training loader.
    """
    _check(options)
    if not isinstance(dataset, _TimmDataset):
        raise UsageError("This create_loader takes what wdsload.timm.create_dataset returns.")
    if num_aug_repeats != int(num_aug_repeats):
        raise _refusal(f"--aug-repeats {num_aug_repeats}, which is no whole number")
    # timm reads its own options: it sets dataset.transform, and makes a prefetcher if one is due.
    options |= {"distributed": False, "use_multi_epochs_loader": False, "pin_memory": False}
    options |= {"batch_size": batch_size, "is_training": is_training, "num_workers": 0}
    made = timm.data.create_loader(dataset, input_size, **options)  # type: ignore[arg-type]
    is_prefetched = isinstance(made, timm.data.loader.PrefetchLoader)

    data = dataset.data.shuffle(dataset.seed, run=dataset.run) if is_training else dataset.data
    copies, rows, collate = int(num_aug_repeats) if is_training else 0, batch_size, collate_fn
    if copies:
        data = data.repeat(copies).together(copies, by="index")
        rows = math.ceil(batch_size / copies) * copies
        collate = collate_fn and functools.partial(_collate_first, collate_fn, batch_size)
    data = data.transform("image", dataset.transform).to_tuple("image", "label")
    data = data.batch(rows, drop_last=is_training, collate=collate, tuples=collate is not None)
    device = None if is_prefetched else options.get("device")
    load = functools.partial(
        data.load, workers=num_workers, device=device, valid_only=not is_training
    )
    if is_training:
        exclude = list(exclude) if isinstance(exclude, Iterator) else exclude  # `load` is kept
        load = functools.partial(load, exclude=exclude)
        loader = (_RepeatingLoader if copies else _TimmLoader)(dataset, load, collate_fn)
        loader.size = batch_size
        dataset.loader = loader.batches
    else:
        loader = _TimmLoader(dataset, load, collate_fn, rank=0, world_size=1)
    if not is_prefetched:
        return loader
    made.loader = loader
    return made


def across_ranks(validate: Callable[..., dict[str, float]]) -> Callable[..., dict[str, float]]:
    """Decorate train.py's `validate`, so that each rank scores only its share of the samples.

    timm averages the ranks after every batch, which is exact only for equal batches. Here each
    rank runs alone, and the means are weighted by their samples at the end.
    """

    @functools.wraps(validate)
    def divided(
        model: torch.nn.Module, loader: Any, loss_fn: object, args: Any, **options: object
    ) -> dict[str, float]:
        if not args.distributed:
            return validate(model, loader, loss_fn, args, **options)
        alone, inner = copy.copy(args), getattr(loader, "loader", loader)
        alone.distributed = False
        whole, inner.batches = inner.batches, inner.load()
        try:
            means = validate(timm.utils.unwrap_model(model), loader, loss_fn, alone, **options)
        finally:
            inner.batches = whole
        shares = [(inner.rows, means)] * dist.get_world_size()
        dist.all_gather_object(shares, shares[0])
        total = sum(rows for rows, _ in shares)
        return {name: sum(rows * each[name] for rows, each in shares) / total for name in means}

    return divided


def _collate_first(collate: Callable[[list[Any]], Any], count: int, samples: list[Any]) -> Any:
    return collate(samples[:count])


def _open_split(root: str, split: str) -> Pipeline:
    if ".tar" in split:
        return open(f"{root.rstrip('/')}/{split.partition('|')[0]}")
    try:
        return open(root, split=split)
    except UsageError:
        if split != "validation":  # timm's default, for what most datasets call "val"
            raise
    return open(root, split="val")


def _check(options: dict[str, object]) -> None:
    for name, flag in _REFUSED.items():
        if options.get(name):
            raise _refusal(flag)


def _refusal(flag: str) -> UsageError:
    return UsageError(f"wdsload.timm cannot honour {flag}. Leave it out, or use timm's own loader.")
