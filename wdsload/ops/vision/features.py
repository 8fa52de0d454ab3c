"""Features: the mapping of tensors that an image processor or timm's Patchify makes of images.

Their floats take up to eight times the room of their levels, and a row's place in its batch depends
on the other rows. So a row holds levels, and the floats are written once, into the batch.
"""

import math
from collections import UserDict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Unpack

import numpy as np
import torch

from wdsload.native.patches import WHOLE
from wdsload.native.renditions import Style
from wdsload.ops.chunk_values import Allocate, allocate_new
from wdsload.ops.vision.chains.chain import Chain
from wdsload.ops.vision.chains.drawing import Finish
from wdsload.ops.vision.chains.layouts import Layout
from wdsload.ops.vision.deferred.image import Sight
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.outputs import numpy_type, style_of


class UnequalSizes(Exception):
    """The images of one call cannot be stacked."""


class Planes(NamedTuple):
    """As a Sight, with its levels as [channels, height, width]."""

    levels: np.ndarray
    look: Look

    def render(self, out: np.ndarray, **style: Unpack[Style]) -> None:
        Sight(self.levels.transpose(1, 2, 0), self.look).render(out, **style)


class FeatureMaker(Protocol):
    """Two that are equal may stand in for each other."""

    def make(
        self, images: Sequence[Any], keys: Container[str], allocate: Allocate = allocate_new
    ) -> Mapping[str, Any]:
        """At least these keys, for all the images."""


@dataclass(frozen=True)
class KernelFeatures:
    finish: Finish
    layout: Layout

    @classmethod
    def of(cls, chain: Chain) -> "KernelFeatures":
        return cls(chain.finish, chain.layout or Layout())

    def padded(self, length: int) -> "KernelFeatures":
        return replace(self, layout=replace(self.layout, length=length))

    def make(
        self,
        images: Sequence[Sight | Planes],
        keys: Container[str],
        allocate: Allocate = allocate_new,
    ) -> dict[str, torch.Tensor]:
        layout = self.layout
        sizes = np.array([image.look.size for image in images], np.int64).reshape(-1, 2)
        made = {layout.key: self._pixels(images, sizes, allocate)} if layout.key in keys else {}
        for key, note in layout.notes:
            if key in keys:
                made[key] = np.ascontiguousarray(note(layout.grids(sizes), layout.length))
        return {key: torch.from_numpy(array) for key, array in made.items()}

    def _pixels(
        self, images: Sequence[Sight | Planes], sizes: np.ndarray, allocate: Allocate
    ) -> np.ndarray:
        layout, channels, count = self.layout, self.finish.channels, len(images)
        if layout.patches == WHOLE:
            if (sizes != sizes[:1]).any():
                raise UnequalSizes
            inner = channels, *sizes[:, ::-1].max(0, initial=0).tolist()
            outer, counts = (count,), np.ones(count, int)
        else:
            inner, counts = layout.patch_shape(channels), layout.grids(sizes).prod(1)
            outer = (count, layout.length) if layout.length else (int(counts.sum()),)
        out = allocate("", (*outer, *inner), numpy_type(self.finish))
        places, start = out.reshape(math.prod(outer), math.prod(inner)), 0
        style = style_of(self.finish)
        style |= {"planar": not layout.channels_last, "patches": layout.patches}
        for image, own in zip(images, counts.tolist(), strict=True):
            stop = start + (layout.length or own)
            image.render(places[start:], **style)  # the kernel heeds the size of all that follows
            places[start + own : stop] = 0
            start = stop
        return out


@dataclass(slots=True)
class Unmade:
    """Stands for the features of one row's images."""

    maker: FeatureMaker
    images: Sequence[Any]


class ValuesOnDemand(UserDict[str, Any]):
    """Makes each value when it is first read."""

    def __getitem__(self, key: str) -> Any:
        if type(unmade := self.data[key]) is Unmade:
            made = unmade.maker.make(unmade.images, [key])
            self.data |= {name: made[name] for name in made if self.data.get(name) is unmade}
        return self.data[key]


def on_demand(container: type, keys: Sequence[str], unmade: Unmade) -> Any:
    """A row's BatchFeature."""
    row, values = container(), ValuesOnDemand()
    row.data, values.data = values, dict.fromkeys(keys, unmade)
    return row


def patchified(unmade: Any) -> dict[str, torch.Tensor]:
    """What timm's Patchify gives for one image."""
    layout, (image,) = unmade.maker.layout, unmade.images
    maker = unmade.maker.padded(int(layout.grids(np.array([image.look.size])).prod()))
    return {key: value[0] for key, value in maker.make([image], layout.keys).items()}
