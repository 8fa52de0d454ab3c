"""The memory that a chain's results go to, and what those look like to the user."""

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from wdsload.native.renditions import Style
from wdsload.ops.chunk_values import Allocate, Kind, Series, Stacked, as_list
from wdsload.ops.vision.chains.drawing import Finish


def numpy_type(finish: Finish) -> np.dtype:
    return np.dtype("uint16" if finish.dtype == "bfloat16" else finish.dtype)


def style_of(finish: Finish) -> Style:
    scale, bias = (part * (3 // len(part)) for part in (finish.scale, finish.bias))
    return {"channels": finish.channels, "planar": finish.is_tensor, "scale": scale, "bias": bias}


def as_result(out: np.ndarray, size: tuple[int, int], finish: Finish) -> object:
    """One image's memory as the transforms would have returned it."""
    if not finish.is_tensor:
        return Image.frombytes("RGB" if finish.channels == 3 else "L", size, out.data)  # type: ignore[arg-type]
    tensor = torch.from_numpy(out.reshape(-1, size[1], size[0]))
    tensor = tensor.view(torch.bfloat16) if finish.dtype == "bfloat16" else tensor
    return tv_tensors.Image(tensor) if finish.is_image else tensor


class Outputs:
    """Room for a result of each size: in the batch itself, where they are tensors of one size."""

    def __init__(
        self,
        name: str,
        sizes: np.ndarray,
        finish: Finish,
        allocate: Allocate,
        is_mask: bool = False,
    ) -> None:
        self._sizes, self._finish, self._is_mask = sizes, finish, is_mask
        counts = finish.channels * sizes[0] * sizes[1]
        self.starts = counts.cumsum() - counts
        if finish.is_tensor and (sizes == sizes[:, :1]).all():
            shape = (*(() if is_mask else (finish.channels,)), *sizes[::-1, 0].tolist())
            self.memory = allocate(name, (len(counts), *shape), numpy_type(finish))
        else:
            self.memory = np.empty(counts.sum(), numpy_type(finish))

    def series(self, is_final: bool) -> Series:
        """Only later code cares whether a tensor is a tv_tensors.Image."""
        finish = self._finish
        kind: Kind = "bfloat16" if finish.dtype == "bfloat16" else "tensor"
        kind = "mask" if self._is_mask and finish.is_image else kind
        series: Series = Stacked(self.memory, kind)
        if self.memory.ndim == 1:
            pieces = zip(np.split(self.memory, self.starts[1:]), *self._sizes.tolist(), strict=True)
            if not finish.is_tensor:
                return [as_result(piece, (w, h), finish) for piece, w, h in pieces]
            outer = (1,) if self._is_mask else (1, -1)
            series = [as_list(Stacked(p.reshape(*outer, h, w), kind))[0] for p, w, h in pieces]
        is_marked = finish.is_image and not (is_final or self._is_mask)
        return [*map(tv_tensors.Image, as_list(series))] if is_marked else series
