"""What older loader states do not say."""

from collections.abc import Mapping, Sequence
from typing import Any


def steps_of_version_1(
    epoch: int, history: Sequence[tuple[Sequence[int], int]], sizes: Sequence[int], length: int
) -> tuple[int, list[Any]]:
    """A state's `step` and `since`. Version 1 counts no steps, so earlier epochs count as whole.

    `sizes` and `length` are the loader's global batch sizes and the steps of its epoch.
    """
    step = epoch * length + sum(steps for _, steps in history)
    if len(history) > 1:
        last_sizes, last_steps = history[-1]
        return step, [step - last_steps, epoch, history[:-1], last_sizes]
    return step, [0, 0, [], history[0][0] if history else sizes]


def keeps_debts(marks: Mapping[str, str]) -> bool:
    """Whether a change of a blend carries over what is owed. Without the mark, it starts level."""
    return "debts" in marks
