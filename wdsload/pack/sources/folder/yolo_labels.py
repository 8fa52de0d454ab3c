"""Check a YOLO label file, and store it as the entry that `pack coco` would make."""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wdsload.common.text import decode_text, numbered_lines
from wdsload.errors import DataError
from wdsload.native.orientation import orientation
from wdsload.pack.checking import CheckedFile
from wdsload.pack.files import stored_field
from wdsload.pack.items import Item
from wdsload.pack.sources.folder.companions import Companion, Facts

MOST_CLASSES = 2**16
_SLACK = 0.01  # by which tools let a share pass the image's edge
# What JSON adds to the numbers, at most.
_ENTRY_BYTES = (
    len('{"id":,"file_name":,"width":,"height":,"ignore_exif":true,"annotations":[]}') + 20
)
_BOX_BYTES = len('{"category_id":,"bbox":[]},')
_OUTLINE_BYTES = len(',"segmentation":[[]]')
_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class YoloLabels(Companion):
    """Its own facts: the EXIF turn that the labels ignore, or 0, and their most bytes as JSON."""

    classes: int = MOST_CLASSES
    keypoints: tuple[int, int] = 0, 0  # how many an object has, and the numbers for each
    on_stored_pixels: bool = False

    def check(self, path: str, main: CheckedFile, decode: bool) -> Facts:
        data, stamp = self.tree.read(path)
        objects = self.objects(data)
        turn = orientation(main.data) if self.on_stored_pixels and main.media else 0
        numbers = [*itertools.chain.from_iterable(objects)]
        # Only a keypoint may lie far outside its image.
        reach = max(2, *map(abs, numbers)) if self.keypoints[0] and numbers else 2
        each = len(f"-{reach * max(main.media or (1,)):.2f},")
        outlines = sum(len(own) > 5 for own in objects)
        most = (
            each * len(numbers) + _BOX_BYTES * len(objects) + (_OUTLINE_BYTES + 4 * each) * outlines
        )
        return len(data), stamp, turn, most, 0

    def add(self, item: Item, path: str | None, facts: Sequence[int]) -> None:
        size, stamp, turn, most = facts[:4]
        width, height, _ = item.media[stored_field(item.path)]
        if turn >= 5:
            width, height = height, width
        entry = {"id": item.key, "file_name": item.path, "width": width, "height": height}
        convert = functools.partial(
            self._as_json, entry | ({"ignore_exif": True} if turn > 1 else {})
        )
        # A continued pack tells by this name whether a finished shard still holds.
        vars(convert)["__qualname__"] = f"yolo {turn} {self.keypoints} {item.path}"
        growth = _ENTRY_BYTES + len(_to_json(item.key) + _to_json(item.path)) + most - size
        item.fields["json"] = (
            self.tree.source(path, size, stamp, convert, growth) if path else convert(b"")
        )

    def objects(self, data: bytes) -> list[list[float]]:
        """The numbers of each line. The error names every bad one."""
        objects, faults = [], []
        for number, line in numbered_lines(decode_text(data)):
            try:
                objects.append(self._numbers(line))
            except DataError as error:
                faults.append(f"line {number}, {line.strip()[:60]!r}, {error}")
        if faults:
            more = f"; and {len(faults) - 3:,} more lines" * (len(faults) > 3)
            raise DataError("; ".join(faults[:3]) + more)
        return objects

    def _numbers(self, line: str) -> list[float]:
        try:
            label, *shares = numbers = [*map(float, line.split())]
        except ValueError:
            raise DataError("is not numbers with spaces between them") from None
        points, each = self.keypoints
        if points and len(shares) != 4 + points * each:
            raise DataError(f"is not a class, a box and the {points} keypoints of kpt_shape")
        if not points and (len(shares) < 4 or len(shares) % 2):
            raise DataError(
                "is not a class and then x, y, width and height, or a polygon's x and y"
            )
        if not (0 <= label < self.classes and label.is_integer()):
            raise DataError(f"has no class from 0 to {self.classes - 1}")
        outline = shares[:4] if points else shares
        total = sum(shares)  # not finite if any is not
        if total - total != 0 or min(outline) < -_SLACK or max(outline) > 1 + _SLACK:
            raise DataError("must give shares of the image, from 0 to 1")
        if len(outline) == 4 and min(outline[2:]) < 0:
            raise DataError("has a negative width or height")
        return numbers

    def _as_json(self, entry: dict[str, Any], data: bytes) -> bytes:
        size = entry["width"], entry["height"]
        lines = filter(None, map(str.split, decode_text(data).split("\n")))
        annotations = [self._annotation([*map(float, words)], *size) for words in lines]
        return _to_json(entry | {"annotations": annotations}).encode()

    def _annotation(self, numbers: list[float], width: int, height: int) -> dict[str, Any]:
        annotation: dict[str, Any] = {"category_id": int(numbers[0])}
        points, each = self.keypoints
        if points or len(numbers) == 5:
            x, y, across, down = numbers[1:5]
            left, top = x - across / 2, y - down / 2
        else:
            xs, ys = numbers[1::2], numbers[2::2]
            left, top = min(xs), min(ys)
            across, down = max(xs) - left, max(ys) - top
            annotation["segmentation"] = [_pixels(numbers[1:], width, height)]
        annotation["bbox"] = [  # as `_pixels` would, in half the time
            round(left * width * 100) / 100,
            round(top * height * 100) / 100,
            round(across * width * 100) / 100,
            round(down * height * 100) / 100,
        ]
        if points:
            keypoints = annotation.setdefault("keypoints", [])
            for at in range(5, len(numbers), each):
                x, y = numbers[at : at + 2]
                seen = int(numbers[at + 2]) if each == 3 else 2 * (x >= 0 and y >= 0)
                keypoints += *_pixels([x, y], width, height), seen
        return annotation


def _pixels(shares: list[float], width: int, height: int) -> list[float]:
    """To a hundredth. `round(x, 2)` takes several times as long."""
    scales = (100 * width, 100 * height) * (len(shares) // 2)
    return [round(share * scale) / 100 for share, scale in zip(shares, scales, strict=True)]
