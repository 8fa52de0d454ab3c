"""Find the canvas on which a COCO entry's objects lie: its photo as stored, or upright."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from wdsload.errors import DataError
from wdsload.pack.drawn_on import Way, settle
from wdsload.pack.sources.coco.annotations import check_annotation

Size = tuple[int, int]
_OVERHANG = 1.1  # how far boxes pass the edge in files that are sound


class Canvas(NamedTuple):
    """What one photo shows. With no orientation, the two ways are one, called upright."""

    ways: tuple[Way, ...]  # those that its annotations allow
    has_stored_size: bool = False  # whether its entry has the size as stored, and not the upright


def canvas_of(entry: dict[str, Any], upright: Size, turn: int) -> Canvas | None:
    """None for a photo that is not turned. Raises DataError for annotations that fit no way."""
    stored = upright[::-1] if turn >= 5 else upright
    stated = entry.get("width"), entry.get("height")
    sizes = [each for each in (upright, stored) if _agrees(stated, each)]
    if not sizes:
        raise DataError(
            f"it is {upright[0]}x{upright[1]}, but its annotations are for "
            f"{stated[0]!r}x{stated[1]!r}"
        )
    # A tool that writes the upright size has applied the tag. Some that apply it write the other.
    canvases: dict[Way, Size] = {"stored": stored} if turn != 1 and stored in sizes else {}
    canvases["upright"] = upright
    faults = {way: _fault(entry["annotations"], size) for way, size in canvases.items()}
    if not (ways := [way for way, fault in faults.items() if fault is None]):
        raise DataError(next(iter(faults.values())))
    if turn == 1:
        return None
    ways = [way for way in ways if _are_within(entry["annotations"], canvases[way])] or ways
    return Canvas(tuple(ways), upright not in sizes)


def settled_ways(
    canvases: Sequence[Canvas], names: Sequence[str | None], given: Way | None
) -> list[Way]:
    """The way of each turned photo. One without a name has no objects, so any way will do."""
    are_sizes_true = not given and not any(
        each.has_stored_size and each.ways == ("upright",) for each in canvases
    )
    known: list[Way | None] = []
    for ways, has_stored_size in canvases:
        is_known = len(ways) == 1 or (has_stored_size and are_sizes_true)
        known.append(ways[0] if is_known else None)
    unclear = [name for name, way in zip(names, known, strict=True) if name and not way]
    rest = settle(given, (way for way in known if way), unclear, "annotations")
    return [way or rest for way in known]


def _agrees(stated: tuple[Any, Any], size: Size) -> bool:
    return all(not own or own == side for own, side in zip(stated, size, strict=True))


def _fault(annotations: list[dict[str, Any]], size: Size) -> str | None:
    for annotation in annotations:
        try:
            check_annotation(annotation, *size)
        except DataError as error:
            return f"annotation {annotation.get('id')}: {error}"
        left, top, width, height = box = annotation.get("bbox") or (0, 0, 0, 0)
        is_inside = -width < left < size[0] and -height < top < size[1]
        if width and height and not is_inside:
            return (
                f"annotation {annotation.get('id')}: its bbox {box} lies wholly outside the "
                f"image, which is {size[0]}x{size[1]}"
            )
    return None


def _are_within(annotations: list[dict[str, Any]], size: Size) -> bool:
    boxes = (each["bbox"] for each in annotations if each.get("bbox"))
    return all(box[at] + box[at + 2] <= _OVERHANG * size[at] for box in boxes for at in (0, 1))
