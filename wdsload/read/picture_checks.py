"""Refuse what only the image files show: a mask taken for a picture, or a photo turned alone."""

import functools
import io
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES, field_type
from wdsload.native import raw_pixels, tiff
from wdsload.native.orientation import orientation
from wdsload.native.structure import PNG_START
from wdsload.read.feed import Supply
from wdsload.read.local import ChunkBytes
from wdsload.read.samples import BadSamples, Samples
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import Apply, Decode, Slot, slots_of

TESTED = 32  # files of a field, of which one ordinary picture clears it
_DEEP_COLOUR = "RGB;16"  # which Pillow has no mode for
_MODES_OF_NUMBERS = "P", "I", "F"
_DARK_TIFF = 1 << 14  # sensors of up to 14 bits, and reflectances times 10,000, stay below it
_MOST_IDS, _ID_LIMIT = 40, 200  # in one grey mask, apart from 255, which marks what is ignored

FileTest = Callable[[memoryview], bool | None]  # None: this file does not tell


class PictureChecks:
    """One feed's. Without a mask among the values, only a branch's first samples cost any time."""

    def __init__(self, definition: Definition) -> None:
        stages = {at: _own_decoding(branch) for at, branch in enumerate(definition.branches)}
        self._stages = {at: stage for at, stage in stages.items() if stage}
        self._with_targets = {
            at for at, stage in self._stages.items() if any(s.is_target for s in stage.slots)
        }
        self._uncleared = set(self._stages)
        on_batches = definition.batching.stages if definition.batching else ()
        self._transformed = [_transformed([*b.stages, *on_batches]) for b in definition.branches]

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
        if field_type(files.samples.field(rows[0], number)) not in IMAGE_TYPES:
            return True
        mode = _mode(files.data(rows[0], number))
        is_grey = mode == "L" and slot.name in self._transformed[files.branch]
        if not (is_grey or mode.startswith((*_MODES_OF_NUMBERS, _DEEP_COLOUR))):
            return True
        test: FileTest = _holds_ids if is_grey else _holds_numbers
        if mode == _DEEP_COLOUR or _is_main(supply, files, number):
            test = _is_lost_in_8_bits
        verdicts = _verdicts(test, (files.data(row, number) for row in rows))
        if False in verdicts:
            return True
        if (others := self._other_verdicts(test, verdicts, supply, files, number)) is None:
            return False
        if verdicts | others != {True}:
            return True
        advice = _no_picture(slot, mode, files.data(rows[0], number))
        raise UsageError(f"{supply.where(files.samples, rows[0])}: {advice}")

    def _other_verdicts(
        self, test: FileTest, own: set[bool], supply: Supply, files: "BranchFiles", number: int
    ) -> set[bool] | None:
        """On more files of the slot than these, whose verdicts are `own`. None: not known yet."""
        return _verdicts(test, _spot_checked(supply, files, number))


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


def _no_picture(slot: Slot, mode: str, file: memoryview) -> str:
    held = {"L": "a few small grey levels", "F": "floats", _DEEP_COLOUR: "dark 16-bit bands"}
    reader, other = "wdsload.decoders.mask", ", or use decoders.raw"
    if mode in ("F", _DEEP_COLOUR):
        reader, other = (
            tiff.READER if mode != "F" and _is_tiff(file) else "wdsload.decoders.raw",
            "",
        )
    start = f"{slot.name}=({';'.join(slot.fields)!r}, "
    return (
        f"{slot} holds {held.get(mode, 'palette indices or 16-bit levels')}, here and in every "
        "sample tested, as a mask or a measurement does. As an 8-bit RGB picture it would lose "
        f"them. For the stored numbers, write {start}{reader}) in decode{other}."
    ) + f" If it is a picture, write {start}wdsload.decoders.image())." * (mode != "F")


def _own_decoding(branch: Branch) -> Decode | None:
    first = branch.stages[0] if branch.stages else None
    return first if isinstance(first, Decode) and not first.handlers else None


def _transformed(stages: Iterable[object]) -> set[str]:
    return {name for stage in stages if isinstance(stage, Apply) for name in stage.names or ()}


def _is_main(supply: Supply, files: BranchFiles, number: int) -> bool:
    """Whether the slot has the sample's own image: a lone one, also beside masks, or `png`."""
    row = files.rows(number)[0]
    field = files.samples.field(row, number)
    stored = supply.stored_fields(files.samples, row)
    others = {each for each in stored if field_type(each) in IMAGE_TYPES} - {field}
    targets = {each for slot in files.slots if slot.is_target for each in slot.fields}
    if field in IMAGE_TYPES:
        return not (others - targets) & IMAGE_TYPES
    return others <= targets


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


def _verdicts(test: FileTest, files: Iterable[memoryview]) -> set[bool]:
    """Up to the first file that fails."""
    verdicts = set()
    for verdict in map(test, files):
        if verdict is not None:
            verdicts.add(verdict)
        if verdict is False:
            break
    return verdicts


def _holds_ids(file: memoryview) -> bool | None:
    """Whether an 8-bit grey file has a few small levels. Black and white alone are a picture."""
    if _mode(file) != "L":
        return False
    try:
        levels = np.flatnonzero(np.bincount(native.open_stored(bytes(file)).ravel()))
    except DataError:
        return None
    if len(levels) == 1:
        return None
    ids = levels[levels != 255]
    return len(ids) <= _MOST_IDS and 0 < int(ids.max()) < _ID_LIMIT


def _holds_numbers(file: memoryview) -> bool:
    return _mode(file).startswith(_MODES_OF_NUMBERS)


def _is_lost_in_8_bits(file: memoryview) -> bool:
    """Whether it has 16 bits, of which it uses so few that it would come out black, or nearly."""
    if not (mode := _mode(file)).startswith(("I", _DEEP_COLOUR)):
        return False
    try:
        if mode == _DEEP_COLOUR and _is_tiff(file):
            with Image.open(io.BytesIO(file), formats=["TIFF"]) as image:  # gives the high bytes
                return bool(np.asarray(image).max() < _DARK_TIFF >> 8)
        return bool(native.open_stored(bytes(file)).max() < (_DARK_TIFF if _is_tiff(file) else 256))
    except (DataError, OSError):
        return False


def _is_tiff(file: memoryview) -> bool:
    return bytes(file[:4]) in tiff.STARTS


def _mode(file: memoryview) -> str:
    """Pillow's, for the formats that masks come in."""
    if not bytes(file[:8]).startswith((PNG_START, *tiff.STARTS, b"P5")):
        return ""
    try:
        data = tiff.for_pillow(bytes(file))
        with Image.open(io.BytesIO(data), formats=["PNG", "TIFF", "PPM"]) as image:
            is_deep = image.mode.startswith("RGB") and raw_pixels.is_deep(image, data)
            return _DEEP_COLOUR if is_deep else image.mode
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
