"""A result's objects as labels, and their masks as polygons that cover exactly the same pixels."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple, Sequence

import numpy as np

from ...data.io import rle
from ...data.io.names import folded
from ...data.records import Box, Size
from ...viz.drawing import decode_cropped
from ..detection import DetectionResult
from ..segmentation import SegmentationResult

_BACKGROUND_NAMES = ('background', '_background_', '__background__')


class Shape(NamedTuple):
    """A detector's object, or all of a segmentor's pixels of one class, which have no score."""

    class_id: int
    score: float | None
    box: Box
    mask: dict | None  # in COCO's RLE


def is_background(name: str) -> bool:
    return folded(name) in _BACKGROUND_NAMES


def box_around(mask: dict) -> Box:
    height, width = mask['size']
    return rle.box_of_runs(rle.runs_of(mask['counts'], height * width), height)


def shapes_of(result: DetectionResult | SegmentationResult, changes: Counter[str]) -> list[Shape]:
    """Returns the shapes that can be labels, with their boxes inside the image, and counts the others in `changes`."""
    if isinstance(result, SegmentationResult):
        masks = result.encoded_masks().items()
        return [Shape(label, None, box_around(x), x) for label, x in masks if not is_background(result.classes[label])]
    shapes, size = [], (result.width, result.height)
    for label, score, corners, mask in result.objects():
        left, top, right, bottom = np.clip(corners, 0, size * 2).tolist()
        box = [round(value, 2) for value in (left, top, right - left, bottom - top)]
        assert mask is None or isinstance(mask, dict)  # only labels have polygons
        if box[2] >= 1 and box[3] >= 1 and np.isfinite(score) and (mask is None or box_around(dict(mask))[2]):
            shapes.append(Shape(label, round(score, 4), box, mask and dict(mask)))
        else:
            changes['cover less than a pixel, and were left out'] += 1
    return shapes


def outlines(mask: dict, size: Size) -> list[np.ndarray]:
    """Returns a polygon for each piece of a mask, as (N, 2) corners of pixels. Its holes are `joined` to it."""
    import cv2

    patch, left, top = decode_cropped(mask, size)  # type: ignore[arg-type]
    # OpenCV traces the centres of the outermost pixels. At twice the size, each of those is next to one corner.
    doubled = np.pad(patch.astype(np.uint8).repeat(2, 0).repeat(2, 1), 1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    pieces: dict[int, list[np.ndarray]] = defaultdict(list)
    for number, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3].tolist())):
        corners = contour[:, 0] // 2 + (left, top)
        pieces[number if parent < 0 else parent].append(corners[(corners != np.roll(corners, 1, 0)).any(1)])
    return [joined(rings) for rings in pieces.values()]


def joined(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Returns one polygon for several. A cut of no width leads from the longest to each of the others, and back."""
    main, *others = sorted(rings, key=len, reverse=True)
    if not others:
        return main
    from scipy.spatial import cKDTree

    tree = cKDTree(main)
    detours: dict[int, list[np.ndarray]] = defaultdict(list)
    for ring in others:
        distances, nearest = tree.query(ring)
        start = distances.argmin()
        detours[nearest[start]] += [*ring[start:], *ring[: start + 1], main[nearest[start]]]
    return np.array([point for number, corner in enumerate(main) for point in (corner, *detours.get(number, ()))])
