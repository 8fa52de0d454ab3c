"""The merge that `transforms.concatenate` makes, and the boundaries of its documents."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsload.errors import UsageError

Sample = dict[str, Any]
BOUNDARIES = "cu_seqlens"
IGNORED_LABEL = -100


class Concatenation:
    """Called by other code, it knows no limit, and so does not pad."""

    def __init__(self, names: Sequence[str], paddings: Mapping[str, float]) -> None:
        self.names, self._paddings = names, {"labels": IGNORED_LABEL, **paddings}
        self.__name__ = f"concatenate({', '.join(map(repr, names))})"

    def __call__(self, samples: Sequence[Sample], limit: int = 0) -> Sample:
        pack = listed(samples, self.names)
        lengths = [len(sample[self.names[0]]) for sample in samples]
        total = sum(lengths)
        sizes = np.array([*filter(None, [*lengths, max(limit - total, 0)])], np.int64)
        stops = sizes.cumsum()
        for name in self.names:
            parts = [sample[name] for sample in samples]
            if [*map(len, parts)] != lengths:
                raise UsageError(f"{name!r} and {self.names[0]!r} differ in length")
            pack[name] = _joined(parts, max(total, limit), self._paddings.get(name, 0))
        if "labels" in self.names:  # or a document's first token is predicted from another's last
            pack["labels"][stops - sizes] = self._paddings["labels"]
        if "position_ids" not in self.names:
            positions = np.arange(max(total, limit)) - (stops - sizes).repeat(sizes)
            pack["position_ids"] = torch.from_numpy(positions)
        pack[BOUNDARIES] = torch.from_numpy(np.append(0, stops).astype(np.int32))
        return pack


def listed(samples: Sequence[Sample], but: Sequence[str] = ()) -> Sample:
    """Each value as a list of the samples', with None where one lacks it."""
    names = dict.fromkeys(name for sample in samples for name in sample)
    for name in ("__key__", "__keys__", "__source__", "__valid__", *but):
        names.pop(name, None)
    return {name: [sample.get(name) for sample in samples] for name in names}


def joined_boundaries(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    """Over the flattened rows."""
    sizes = np.concatenate([[0], *(np.diff(row.numpy()) for row in rows)])
    return torch.from_numpy(sizes.cumsum().astype(np.int32))


def _joined(parts: list[Any], length: int, padding: float) -> torch.Tensor:
    # An empty list has no type of its own, and numpy would call it float.
    parts = [part for part in parts if len(part)] or [np.asarray(parts[0], np.int64)]
    if all(isinstance(part, torch.Tensor) for part in parts):
        joined = torch.cat(parts)
    else:
        array = np.concatenate(parts)
        joined = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    if joined.dtype in (torch.uint16, torch.uint32) or (padding < 0 and not joined.is_signed()):
        joined = joined.long()  # tokens are often stored so, but torch can do little with them
    if len(joined) == length:
        return joined
    return torch.cat([joined, joined.new_full((length - len(joined), *joined.shape[1:]), padding)])
