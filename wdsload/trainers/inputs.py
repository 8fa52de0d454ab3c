"""Present a loader's batches as a transformers model's inputs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from wdsload.errors import UsageError
from wdsload.loader import Loader
from wdsload.trainers.packs import PackInputs

Inputs = dict[str, Any]


def _taken(values: Mapping[str, Any], wanted: Collection[str] | None) -> Inputs:
    """Those that the model takes, or without `wanted` all but wdsload's own marks."""
    if wanted is None:
        return {name: value for name, value in values.items() if not name.startswith("__")}
    return {name: value for name, value in values.items() if name in wanted}


class ModelCollate:
    """Runs a transformers collator on the values that the model takes.

    With `is_own`, it is the pipeline's function, which sees whole samples.
    """

    def __init__(
        self, func: Callable[[list[Any]], Any], wanted: Collection[str] | None, is_own: bool
    ) -> None:
        self.func, self._wanted, self._is_own = func, wanted, is_own

    def __call__(self, samples: list[Inputs]) -> Any:
        return self.func(samples if self._is_own else [_taken(s, self._wanted) for s in samples])


class ModelInputs:
    """What the Trainer iterates in place of a DataLoader. It never reads ahead of the Trainer.

    `wanted` are the names to keep, or None for all. `valid` marks the last batch's rows.
    """

    remainder = -1  # Accelerate reads this and end_of_dataloader

    def __init__(
        self,
        loader: Loader,
        count: int | None,
        wanted: Collection[str] | None,
        is_collated: bool,
        packs: PackInputs | None,
    ) -> None:
        self.loader, self.packs = loader, packs
        self._wanted, self._is_collated = wanted, is_collated
        self.dataset = None if count is None else range(count)
        self.valid, self.end_of_dataloader = torch.zeros(0, dtype=torch.bool), False

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        if self.dataset is not None:
            self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Inputs]:
        for step, batch in enumerate(self._batches(), 1):
            self.end_of_dataloader = self.dataset is not None and step == len(self)
            yield self._inputs(batch)

    def _batches(self) -> Iterator[Any]:
        return iter(self.loader)

    def _inputs(self, batch: Any) -> Inputs:
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"The Trainer needs each batch as a dict of the model's arguments, but this is a "
                f"{type(batch).__name__}. Leave out to_tuple, and have collate return a dict."
            )
        self.valid = batch["__valid__"]
        if self.packs:
            batch = self.packs(batch)
        if self._is_collated:  # the collator chose the names
            return _taken(batch, None)
        # As transformers' default collator does.
        inputs = {
            "labels" if name in ("label", "label_ids") else name: _as_tensor(name, value)
            for name, value in _taken(batch, self._wanted).items()
            if not (isinstance(value, list) and isinstance(value[0], str | None))
        }
        if not inputs.keys() - {"labels"}:
            raise UsageError(
                f"The model takes none of {sorted(_taken(batch, None))} as its input. Name them as "
                'its forward does, as in decode(pixel_values="jpg", labels="cls") or '
                'tokenize("text", tokenizer, into="input_ids", mask="attention_mask").'
            )
        return inputs


class EndlessInputs(ModelInputs):
    """For training without a length, which the Trainer takes as one epoch of `max_steps`."""

    def _batches(self) -> Iterator[Any]:
        return self.loader.steps(self.loader.step + 2**40)


def _as_tensor(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype == torch.float64 else value
    if not isinstance(value, list):
        return value
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"{name!r} cannot be made one tensor for the model ({error}). Transform it to tensors "
            "of one shape, or give the Trainer a data_collator."
        ) from error
