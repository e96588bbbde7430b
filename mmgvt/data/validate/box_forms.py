"""Telling from a file's masks whether its boxes are corners, centres or fractions, and not as COCO defines them."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Iterable, NamedTuple

from ..findings import Defect
from ..index import are_few
from ..records import Box, Size
from .geometry import box_iou, clean_mask, parse_numbers

_EXACT_IOU = 0.97  # of a box with its mask's
_PLAIN = 0  # of the readings


def _readings(box: Box, size: Size) -> list[Box]:
    """Returns what four numbers mean as a corner and a size, as two corners, or as a centre and a size.

    The three readings in pixels are followed by those in fractions of the image.
    """
    scaled = [value * side for value, side in zip(box, size * 2)]
    forms = ([[a, b, c, d], [a, b, c - a, d - b], [a - c / 2, b - d / 2, c, d]] for a, b, c, d in (box, scaled))
    return [reading for each in forms for reading in each]


class BoxForm(NamedTuple):
    """How one file gives its boxes: as the number of their reading, or None if it mixes several."""

    reading: int | None

    @property
    def is_foreign(self) -> bool:
        return self.reading != _PLAIN

    def convert(self, box: object, size: Size) -> object:
        """Returns a box as [x, y, width, height] in pixels. Raises a `Defect` if its form is unknown."""
        if self.reading is None:
            remedy = 'Write all boxes as [x, y, width, height] in pixels.'
            raise Defect('Boxes have no mask, in a file that gives boxes in several forms', box, remedy)
        if self.is_foreign and len(numbers := parse_numbers(box)) == 4:
            return _readings(numbers, size)[self.reading]
        return box


def find_box_form(objects: Iterable[tuple[object, object, Size]]) -> BoxForm:
    """Returns the form of the objects' boxes, given each one's box, mask and image size.

    A few boxes that fit their masks in another reading do so by chance.
    """
    fits, total = [], 0
    for box, mask, size in objects:
        with suppress(Defect):
            if len(numbers := parse_numbers(box)) == 4:
                around, total = clean_mask(mask, size)[1], total + 1
                found = {i for i, each in enumerate(_readings(numbers, size)) if box_iou(each, around) >= _EXACT_IOU}
                fits += [found] if found else []
    foreign = sum(_PLAIN not in found for found in fits)
    if not foreign or are_few(foreign, total):
        return BoxForm(_PLAIN)
    ((reading, count),) = Counter(reading for found in fits for reading in found - {_PLAIN}).most_common(1)
    return BoxForm(reading if are_few(len(fits) - count, len(fits)) else None)
