"""Gather an evaluation step's results from ranks that hold different numbers of samples."""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object


class StepGather:
    """Stands in for the Trainer's `gather_function`.

    Every rank makes the same collective calls. One with no valid sample ran the model on a row of
    padding, and adds nothing.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._rows = accelerator, 0
        self._losses: torch.Tensor | None = None
        self.most_rows = self.samples = 0

    def begin_step(self, rows: int, loss: torch.Tensor | None, weight: float) -> None:
        """`loss` is this rank's mean over `weight` rows or tokens."""
        total = loss.item() * weight if loss is not None and rows and weight else 0.0
        shares = gather_object([(rows, total, weight if rows else 0)])
        counts, totals, weights = zip(*shares, strict=True)
        self._rows, self.most_rows = rows, max(counts)
        self.samples += sum(counts)
        if loss is not None:
            mean = sum(totals) / sum(weights) if sum(weights) else float("nan")
            self._losses = torch.full((sum(counts),), mean, device=loss.device)

    def __call__(self, value: Any) -> Any:
        if self._losses is not None:  # they come first, repeated as for a full batch
            losses, self._losses = self._losses, None
            return losses
        return self._gathered(value)

    def _gathered(self, value: Any) -> Any:
        if isinstance(value, list):  # an object for each sample, such as its boxes
            return gather_object(value[: self._rows])
        if isinstance(value, tuple):
            return tuple(map(self._gathered, value))
        if isinstance(value, Mapping):
            return {name: self._gathered(each) for name, each in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        accelerator, value = self._accelerator, torch.atleast_1d(value)
        own = torch.tensor([len(value) if self._rows else 0], device=value.device)
        lengths = accelerator.gather(own).tolist()
        parts = accelerator.gather(accelerator.pad_across_processes(value)).chunk(len(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def evened(self, value: Any) -> Any:
        """Lists as long as on the other ranks, since the Trainer pads their items one by one."""
        if isinstance(value, list):
            return value + value[-1:] * (self.most_rows - len(value))
        return tuple(map(self.evened, value)) if type(value) is tuple else value
