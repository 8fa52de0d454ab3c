"""Refuse what only the image files show: a mask taken for a picture, or a photo turned alone."""

import functools
import io
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES, field_type
from wdsload.native.orientation import orientation
from wdsload.native.structure import PNG_START
from wdsload.read.feed import Supply
from wdsload.read.local import ChunkBytes
from wdsload.read.samples import BadSamples, Samples
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import Decode, Slot, slots_of

TESTED = 32  # files of a field, of which one ordinary picture clears it
_TIFF_AND_PGM_STARTS = b"II*\0", b"MM\0*", b"P5"


class PictureChecks:
    """One feed's. Without a mask among the values, only a branch's first samples cost any time."""

    def __init__(self, definition: Definition) -> None:
        stages = {at: _own_decoding(branch) for at, branch in enumerate(definition.branches)}
        self._stages = {at: stage for at, stage in stages.items() if stage}
        self._with_targets = {
            at for at, stage in self._stages.items() if any(s.is_target for s in stage.slots)
        }
        self._uncleared = set(self._stages)

    def check(self, supply: Supply, samples: Samples, stored: ChunkBytes) -> None:
        if not (self._uncleared or self._with_targets):
            return
        causes: dict[int, str] = {}
        for branch in np.unique(samples.info["branch"]).tolist():
            if branch not in self._uncleared and branch not in self._with_targets:
                continue
            stage = self._stages[branch]
            files = BranchFiles(samples, stored, branch, slots_of([stage], samples.fields[branch]))
            if branch in self._uncleared and all(
                self._is_cleared(supply, files, number) for number in range(len(files.slots))
            ):
                self._uncleared.discard(branch)
            if branch in self._with_targets:
                causes |= _turned_alone(files, stage.packed_masks)
        if causes:
            raise BadSamples(causes)

    def _is_cleared(self, supply: Supply, files: "BranchFiles", number: int) -> bool:
        """False while too little has been seen. Raises if the slot's files are no pictures."""
        slot, rows = files.slots[number], files.rows(number)[:TESTED]
        if slot.decoder is not None or slot.if_absent == "unlisted" or not rows:
            return True
        is_image = field_type(files.samples.field(rows[0], number)) in IMAGE_TYPES
        if not is_image or not _holds_numbers(files.data(rows[0], number)):
            return True
        is_numbers = _is_lost_in_8_bits if _is_main(supply, files, number) else _holds_numbers
        if not all(is_numbers(files.data(row, number)) for row in rows):
            return True
        if (is_throughout := self._holds_throughout(is_numbers, supply, files, number)) is None:
            return False
        if not is_throughout:
            return True
        fields = ";".join(slot.fields)
        raise UsageError(
            f"{supply.where(files.samples, rows[0])}: {slot} holds palette indices or 16-bit "
            "levels, here and in every sample tested, as a mask or a depth map does. As an 8-bit "
            f"RGB picture it would lose them. For the stored numbers, write {slot.name}=({fields!r}"
            ", wdsload.decoders.mask) in decode, or use decoders.raw. If it is a picture, write "
            f"{slot.name}=({fields!r}, wdsload.decoders.image())."
        )

    def _holds_throughout(
        self, test: Callable[[memoryview], bool], supply: Supply, files: "BranchFiles", number: int
    ) -> bool | None:
        """Whether a test that these files of the slot pass holds for the others. None: unknown."""
        return all(map(test, _spot_checked(supply, files, number)))


class BranchFiles:
    """One branch's files in a chunk."""

    def __init__(
        self, samples: Samples, stored: ChunkBytes, branch: int, slots: tuple[Slot, ...]
    ) -> None:
        self.samples, self._stored, self.branch, self.slots = samples, stored, branch, slots

    def rows(self, number: int) -> list[int]:
        is_present = self.samples.cells["size"][:, number] > 0
        return np.flatnonzero(is_present & (self.samples.info["branch"] == self.branch)).tolist()

    def data(self, row: int, number: int) -> memoryview:
        start = self._stored.offsets[number, row]
        return self._stored.data.data[start : start + self.samples.cells["size"][row, number]]

    def size(self, row: int, number: int) -> tuple[int, int]:
        """Upright."""
        cell = self.samples.cells[row, number]
        return int(cell["width"]), int(cell["height"])


def _own_decoding(branch: Branch) -> Decode | None:
    first = branch.stages[0] if branch.stages else None
    return first if isinstance(first, Decode) and not first.handlers else None


def _is_main(supply: Supply, files: BranchFiles, number: int) -> bool:
    """Whether the slot has the sample's own image: `png` beside `a.png`, or one beside masks."""
    row = files.rows(number)[0]
    field = files.samples.field(row, number)
    stored = supply.stored_fields(files.samples, row)
    others = {each for each in stored if field_type(each) in IMAGE_TYPES} - {field}
    targets = {each for slot in files.slots if slot.is_target for each in slot.fields}
    if field in IMAGE_TYPES:
        return not (others - targets) & IMAGE_TYPES
    return bool(others) and others <= targets


def _spot_checked(supply: Supply, files: BranchFiles, number: int) -> Iterator[memoryview]:
    """The slot's files in samples from all over the data, whatever the order and the rank."""
    samples = supply.spot_check(range(min(TESTED * len(files.samples.fields), supply.entries)))
    for row in np.flatnonzero(samples.info["branch"] == files.branch)[:TESTED].tolist():
        one = samples[row : row + 1]
        try:
            stored = supply.reader.read(one, functools.partial(np.empty, dtype=np.uint8))
        except BadSamples:  # it is reported when its turn comes
            continue
        if one.cells["size"][0, number] > 0:
            yield BranchFiles(one, stored, files.branch, files.slots).data(0, number)


def _holds_numbers(file: memoryview) -> bool:
    return _mode(file).startswith(("P", "I", "F"))


def _is_lost_in_8_bits(file: memoryview) -> bool:
    """Whether it has 16 bits, of which it uses so few that it would come out black."""
    try:
        return _mode(file).startswith("I") and bool(native.open_stored(bytes(file)).max() < 256)
    except DataError:
        return False


def _mode(file: memoryview) -> str:
    """Pillow's, for the formats that masks come in."""
    if not bytes(file[:8]).startswith((PNG_START, *_TIFF_AND_PGM_STARTS)):
        return ""
    try:
        with Image.open(io.BytesIO(file), formats=["PNG", "TIFF", "PPM"]) as image:
            return image.mode
    except Exception:  # the decoder reports damage, with its sample
        return ""


def _turned_alone(files: BranchFiles, packed: tuple[str, ...]) -> dict[int, str]:
    """The rows whose photo is turned otherwise than its target, where their sizes do not tell."""
    causes = {}
    targets = {at: set(files.rows(at)) for at, slot in enumerate(files.slots) if slot.is_target}
    for number, slot in enumerate(files.slots):
        if slot.role != "unturned" and (slot.decoder is not None or packed):
            continue
        if not any(field_type(field) in IMAGE_TYPES for field in slot.fields):
            continue
        for row in files.rows(number):
            if (turn := orientation(files.data(row, number))) == 1:
                continue
            width, height = files.size(row, number)
            for at, target in ((at, files.slots[at]) for at in targets if row in targets[at]):
                if files.samples.field(row, at) == files.samples.field(row, number):
                    continue
                is_turned = target.role == "mask" and orientation(files.data(row, at)) != 1
                if slot.role == "unturned" and (is_turned or target.fields == packed):
                    causes[row] = (
                        f"{target} fits the upright photo, but {slot} is decoded as stored, which "
                        "its EXIF tag says is not upright. Leave out upright=False"
                    )
                elif not slot.role and not is_turned and (turn < 5 or width == height):
                    causes[row] = _unclear(slot, target)
    return causes


def _unclear(photo: Slot, target: Slot) -> str:
    fields = ";".join(photo.fields)
    return (
        f"its EXIF tag turns {photo} but not {target}, and their sizes do not tell whether they "
        f"then fit. If the targets were drawn on the pixels as stored, write {photo.name}="
        f"({fields!r}, wdsload.decoders.image(upright=False)) in decode; if on the upright photos, "
        "upright=True"
    )
