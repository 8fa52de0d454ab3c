"""Features: the mapping of tensors that an image processor or timm's Patchify makes of images.

Their floats take up to eight times the room of their levels, and a row's place in its batch depends
on the other rows. So a row holds levels, and the floats are written once, into the batch.
"""

import math
from collections import UserDict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from wdsload import native
from wdsload.native.patches import WHOLE
from wdsload.native.rendering import render_each
from wdsload.ops.chunk_values import Allocate, allocate_new
from wdsload.ops.vision.chains.chain import Chain
from wdsload.ops.vision.chains.drawing import Finish
from wdsload.ops.vision.chains.layouts import Layout
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.outputs import numpy_type, style_of


class UnequalSizes(Exception):
    """The images of one call cannot be stacked."""


class HeldImage(NamedTuple):
    """An image's levels as [channels, height, width], and what is yet to be done to them."""

    levels: np.ndarray
    look: Look

    @classmethod
    def whole(cls, levels: np.ndarray) -> "HeldImage":
        return cls(levels, Look.whole((levels.shape[2], levels.shape[1])))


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

    def padded(self, images: Sequence[HeldImage], least: int = 0) -> "KernelFeatures":
        """To the most patches that one of the images has, or to `least`."""
        most = int(self.layout.grids(_sizes(images)).prod(1).max(initial=least))
        return replace(self, layout=replace(self.layout, length=most))

    def make(
        self,
        images: Sequence[HeldImage],
        keys: Container[str],
        allocate: Allocate = allocate_new,
    ) -> dict[str, torch.Tensor]:
        layout, sizes = self.layout, _sizes(images)
        made = {layout.key: self._pixels(images, sizes, allocate)} if layout.key in keys else {}
        for key, note in layout.notes:
            if key in keys:
                made[key] = np.ascontiguousarray(note(layout.grids(sizes), layout.length))
        return {key: torch.from_numpy(array) for key, array in made.items()}

    def _pixels(
        self, images: Sequence[HeldImage], sizes: np.ndarray, allocate: Allocate
    ) -> np.ndarray:
        layout, channels, count = self.layout, self.finish.channels, len(images)
        if layout.patches == WHOLE:
            if (sizes != sizes[:1]).any():
                raise UnequalSizes
            inner = channels, *sizes[:, ::-1].max(0, initial=0).tolist()
            counts = np.ones(count, int)
            outer: tuple[int, ...] = (count,)
        else:
            inner, counts = layout.patch_shape(channels), layout.grids(sizes).prod(1)
            outer = (count, layout.length) if layout.length else (int(counts.sum()),)
        out = allocate("", (*outer, *inner), numpy_type(self.finish))
        rooms = np.full(count, layout.length) if layout.length else counts
        style, looks = style_of(self.finish), [image.look for image in images]
        style |= {"planar": not layout.channels_last, "patches": layout.patches}
        style |= {"filter": np.array([look.filter for look in looks]), "edits": _edits(looks)}
        starts = (rooms.cumsum() - rooms) * math.prod(inner)
        wanted = native.rendition([look.view for look in looks], out, starts, **style)
        render_each([image.levels for image in images], wanted)
        if layout.length:
            out[np.arange(layout.length) >= counts[:, None]] = 0
        return out


def _edits(looks: Sequence[Look]) -> np.ndarray:
    most = max((len(look.edits) for look in looks), default=0)
    table = np.zeros((len(looks), most, native.EDIT_LENGTH))
    for row, look in enumerate(looks):
        if look.edits:
            table[row, : len(look.edits)] = look.edits
    return table


def _sizes(images: Sequence[HeldImage]) -> np.ndarray:
    return np.array([image.look.size for image in images], np.int64).reshape(-1, 2)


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
    maker = unmade.maker.padded(unmade.images)
    return {key: value[0] for key, value in maker.make(unmade.images, maker.layout.keys).items()}
