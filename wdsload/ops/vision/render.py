"""The operations that run chains over a chunk's stored images and masks."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.errors import DataError
from wdsload.native.orientation import orientation
from wdsload.ops.chunk_values import Absent, Allocate, Series, Values, allocate_new, as_list
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.user_code.calls import lacks
from wdsload.ops.vision import nvjpeg
from wdsload.ops.vision.chains.chain import Chain
from wdsload.ops.vision.chains.drawing import Drawing
from wdsload.ops.vision.deferred.image import Habit, StoredImage
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.outputs import Outputs, style_of
from wdsload.ops.vision.sizes import check_equal
from wdsload.read.feed import Explanation
from wdsload.read.samples import BadSamples, CodeFailed
from wdsload.spec.stages import Slot, describe

_SMALL_PIXELS, _TINY_PIXELS = 128 * 128, 40 * 40


class ChainedSlot(NamedTuple):
    """A stored image or mask, and what is done to it before any Python code sees it."""

    slot: Slot
    number: int
    chain: Chain
    is_final: bool = True  # no later operation sees it

    @property
    def name(self) -> str:
        return self.slot.name

    @property
    def pixels(self) -> int:
        return int(self.chain.draw(np.ones((2, 1), int), np.zeros(1, np.uint64)).size.prod())

    def upright_sizes(self, chunk: Chunk) -> np.ndarray:
        """[2, n], from the index; 0 where it could not read the header."""
        cells = chunk.samples.cells[:, self.number]
        return np.stack([cells["width"], cells["height"]])

    def stored(self, chunk: Chunk, row: int) -> np.ndarray:
        start = chunk.offsets[self.number, row]
        return chunk.data[start : start + chunk.samples.cells["size"][row, self.number]]

    def draw(self, chunk: Chunk) -> Drawing:
        """Refuses, before any memory is taken, what cannot be rendered."""
        if self.chain.taken and (absent := np.flatnonzero(chunk.sizes(self.number) < 0).tolist()):
            raise BadSamples(dict.fromkeys(absent, lacks(self.name)))
        drawing = self.chain.draw(self.upright_sizes(chunk), chunk.seeds)
        causes = {}
        for row in sorted({*drawing.too_small, *drawing.too_large}):
            try:
                native.check_image(self.stored(chunk, row).tobytes())
            except DataError as error:
                causes[row] = str(error)
                continue
            if row in drawing.too_small:
                raise self.too_small(row, drawing.too_small[row])
            causes[row] = drawing.too_large[row]
        if causes:
            raise chunk.undecodable(self.number, causes)
        return drawing

    def too_small(self, row: int, size: tuple[int, int]) -> CodeFailed:
        error = ValueError(
            f"the image is {size[0]}x{size[1]}, smaller than the crop. Resize "
            "first, or pass pad_if_needed=True"
        )
        return CodeFailed(row, f"transform({self.name!r}, RandomCrop)", error)

    def __str__(self) -> str:
        taken = ", ".join(map(describe, self.chain.taken))
        return f"{self.slot} with {taken}" if taken else str(self.slot)


def _compiled() -> str:
    if not native.available():
        return "compiled, but on Pillow, since the C kernel is not available (see `wdsload doctor`)"
    return f"compiled, native C kernel ({native.describe()['isa']})"


class ChainOperation(Operation):
    """Makes the values `members`, which all come from the same field."""

    def __init__(self, members: Sequence[ChainedSlot]) -> None:
        self._members = members
        self.outputs = frozenset(member.name for member in members)
        self.is_random = any(member.chain.links for member in members)

    @property
    def pixels(self) -> int:  # type: ignore[override]
        return sum(member.pixels for member in self._members)

    def explain(self) -> Explanation:
        shared = f"; one decode for {len(self._members)} views" * (len(self._members) > 1)
        return [("decode", f"{each}: {self._way(each)}{shared}") for each in self._members]

    def _way(self, member: ChainedSlot) -> str:
        return _compiled()


class RenderImages(ChainOperation):
    """Draws each image's views from its size and seed, then decodes just those, in one call."""

    def __init__(
        self, members: Sequence[ChainedSlot], decoder: str, on_device: Container[str]
    ) -> None:
        super().__init__(members)
        self._decoder, self._on_device = decoder, on_device

    def run(self, chunk: Chunk, values: Values) -> Values:
        members, number = self._members, self._members[0].number
        drawn = {member.name: member.draw(chunk) for member in members}
        made: Values = {}
        try:
            for member in filter(self._is_for_nvjpeg, members):
                made[member.name] = self._leave_to_nvjpeg(chunk, member, drawn[member.name])
            own = [(each, drawn[each.name]) for each in members if each.name not in made]
            made |= self._render(chunk, own, slice(None), chunk.allocate) if own else {}
        except BadSamples as bad:
            raise chunk.undecodable(number, bad.causes) from None
        return values | made

    def _is_for_nvjpeg(self, member: ChainedSlot) -> bool:
        is_wanted = self._decoder == "nvjpeg" and member.name in self._on_device
        return is_wanted and nvjpeg.can_draw(member.chain)

    def _leave_to_nvjpeg(self, chunk: Chunk, member: ChainedSlot, drawing: Drawing) -> Series:
        def render(rows: np.ndarray) -> Series:
            return self._render(chunk, [(member, drawing)], rows, allocate_new)[member.name]

        return nvjpeg.defer(chunk, member.number, drawing.views.table(), render)

    def _render(
        self,
        chunk: Chunk,
        drawn: Sequence[tuple[ChainedSlot, Drawing]],
        rows: np.ndarray | slice,
        allocate: Allocate,
    ) -> Values:
        outputs, renditions, number = [], [], self._members[0].number
        for member, drawing in drawn:
            finish = member.chain.finish
            if member.name in self._on_device:
                finish = replace(finish, dtype="uint8")
            place = allocate if member.is_final else allocate_new
            outputs.append(out := Outputs(member.name, drawing.size[:, rows], finish, place))
            style = style_of(finish)
            style |= {"filter": drawing.filters[rows], "edits": drawing.edits.table[rows]}
            style |= {"fill": drawing.fill, "fast_scale": self._decoder == "scaled"}
            views = drawing.views.table()[rows]
            renditions.append(native.rendition(views, out.memory, out.starts, **style))
        places = chunk.offsets[number][rows], chunk.sizes(number)[rows]
        if failures := native.render_many(chunk.data, *places, renditions):
            raise BadSamples(failures)
        pairs = zip(drawn, outputs, strict=True)
        return {member.name: out.series(member.is_final) for (member, _), out in pairs}


class DeferImages(ChainOperation):
    """Hands Python code images that have no pixels yet. `Calls` settles them after that code."""

    def __init__(self, members: Sequence[ChainedSlot], later: Sequence[Operation]) -> None:
        """A tiny image costs less whole; under threads' GIL, a small one too."""
        super().__init__(members)
        is_plain = len(members) == 1 and not members[0].chain.taken
        most = _TINY_PIXELS if any(op.is_user_code for op in later) else _SMALL_PIXELS
        self._most_made_at_once = most if is_plain else 0

    def run(self, chunk: Chunk, values: Values) -> Values:
        first, habit = self._members[0], Habit(len(self._members) > 1)
        files: list[StoredImage | Image.Image | None] = []
        causes, memory, number = {}, chunk.data.data, first.number
        places = chunk.offsets[number], chunk.sizes(number), *first.upright_sizes(chunk)
        rows = zip(*(each.tolist() for each in places), strict=True)
        for row, (start, nbytes, width, height) in enumerate(rows):
            data = memory[start : start + max(nbytes, 0)].tobytes()
            try:
                if nbytes < 0:
                    files.append(None)
                elif width * height < self._most_made_at_once:
                    files.append(native.open_image(data))
                else:
                    is_known = 0 < width * height <= native.MAX_PIXELS
                    size = (width, height) if is_known else native.check_image(data)
                    files.append(StoredImage(data, size, chunk.samples.field(row, number), habit))
            except DataError as error:
                causes[row] = str(error)
        if causes:
            raise chunk.undecodable(number, causes)
        return values | {each.name: self._images(chunk, each, files) for each in self._members}

    def _images(
        self, chunk: Chunk, member: ChainedSlot, files: list[StoredImage | Image.Image | None]
    ) -> Series:
        absent = None if member.slot.if_absent == "none" else Absent
        looks = Look.of_rows(member.draw(chunk)) if member.chain.taken else None
        return [
            each.showing(looks[row] if looks else Look.whole(each.size))
            if isinstance(each, StoredImage)
            else each or absent
            for row, each in enumerate(files)
        ]

    def _way(self, member: ChainedSlot) -> str:
        way = "a deferred image, which the kernel makes when your code first needs its pixels"
        return f"{_compiled()}, into {way}" if member.chain.taken else way


class RenderMasks(ChainOperation):
    """As `RenderImages`, for the stored integers of one mask."""

    def run(self, chunk: Chunk, values: Values) -> Values:
        (member,) = self._members
        drawing, dtype = member.draw(chunk), member.chain.finish.dtype
        types, causes = [], {}
        for row in range(len(chunk.samples)):
            try:
                stored = native.mask_dtype(member.stored(chunk, row)).__name__
                types.append(stored if dtype == "stored" else dtype)
            except DataError as error:
                causes[row] = str(error)
        if causes:
            raise chunk.undecodable(member.number, causes)
        if len(set(types)) == 1:
            return values | {member.name: self._render(chunk, drawing, types[0], chunk.allocate)}
        masks = zip(
            as_list(self._render(chunk, drawing, "int32", allocate_new)), types, strict=True
        )
        return values | {member.name: [m.byte() if t == "uint8" else m for m, t in masks]}

    def _render(self, chunk: Chunk, drawing: Drawing, dtype: str, allocate: Allocate) -> Series:
        (member,) = self._members
        finish = replace(member.chain.finish, dtype=dtype)
        out = Outputs(member.name, drawing.size, finish, allocate, is_mask=True)
        places = chunk.offsets[member.number], chunk.sizes(member.number)
        filter = native.FILTERS[drawing.filters[0]].replace("bilinear", "tensor-nearest")
        views, memory = drawing.views.table(), (out.memory, out.starts)
        failures = native.render_masks(
            chunk.data, *places, views, *memory, filter=filter, fill=drawing.fill
        )
        if failures:
            raise chunk.undecodable(member.number, failures)
        return out.series(member.is_final)


class CheckSizes(Operation):
    """Stored images and masks that one draw serves must be of one size."""

    def __init__(self, members: Sequence[ChainedSlot]) -> None:
        self._members = members

    def run(self, chunk: Chunk, values: Values) -> Values:
        sizes = np.stack([member.upright_sizes(chunk) for member in self._members])
        causes = {}
        for row in np.flatnonzero((sizes != sizes[0]).any((0, 1))).tolist():
            own = zip(self._members, sizes[:, :, row].tolist(), strict=True)
            try:  # an unreadable one is left for its decoder to describe
                check_equal({member.name: (w, h) if w else None for member, (w, h) in own})
            except DataError as error:
                causes[row] = str(error)
        if causes:
            raise BadSamples(causes)
        return values


class CheckTurns(Operation):
    """An array of its photo's size need not fit it, if EXIF turns the photo within that size."""

    def __init__(self, photo: ChainedSlot, array: Slot) -> None:
        self._photo, self._array = photo, array

    def run(self, chunk: Chunk, values: Values) -> Values:
        photo, causes = self._photo, {}
        rows = zip(as_list(values[self._array.name]), *photo.upright_sizes(chunk), strict=True)
        for row, (array, width, height) in enumerate(rows):
            if (height, width) in itertools.pairwise(getattr(array, "shape", ())):
                turn = orientation(photo.stored(chunk, row).data)
                if turn > 1 and (turn < 5 or width == height):
                    causes[row] = (
                        f"its EXIF tag turns {photo.slot} but not {self._array}, and their sizes "
                        "do not tell whether they then fit. If the array goes with the pixels as "
                        f"stored, write {photo.name}=({';'.join(photo.slot.fields)!r}, wdsload."
                        "decoders.image(upright=False)) in decode; if with the upright photo, "
                        "upright=True"
                    )
        if causes:
            raise BadSamples(causes)
        return values
