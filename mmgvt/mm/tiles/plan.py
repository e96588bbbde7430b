"""Decides whether a dataset needs tiles, and how large they are."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ...data.records import AnnotatedImage, Size

_MIN_OBJECT_SIDE = 8  # pixels across, which is two cells of the finest feature map
_TARGET_OBJECT_SIDE = 24  # tiles shrink the median object to this many pixels, but never enlarge it
_MIN_GAIN = 2  # in magnification, for tiles to be worth their time
_LARGE_PERCENTILE = 95  # objects up to this size are whole in some tile
_MARGIN, _MIN_OVERLAP, _MAX_OVERLAP = 1.25, 1 / 8, 1 / 2
_LEVEL_STEP = 4  # by which each level is smaller than the one before
_MAX_TILE, _STRIDE = 1024, 32


class TilePlan(NamedTuple):
    """Square windows of the image, which the model sees resized to `size`."""

    window: int  # in the image's pixels
    overlap: int
    size: int
    object_side: float  # the median object's, in the image
    shrunk_side: float  # and after the config's own resizing
    per_image: int  # windows that hold an object, on average
    max_objects: int  # in one window, roughly


def _resize_factor(size: Size, scale: Sequence[int]) -> float:
    """Returns the factor by which mmdet's Resize fits an image into `scale`, keeping its shape."""
    return min(max(scale) / max(size), min(scale) / min(size))


def plan_tiles(records: Sequence[AnnotatedImage], scale: Sequence[int]) -> TilePlan | None:
    """Returns the tiles for these images, or None if the objects stay visible at `scale` or tiles would gain little."""
    objects = [(record, each.box) for record in records for each in record.instances if not each.crowd]
    sides = np.array([math.sqrt(box[2] * box[3]) for _, box in objects])
    factors = np.array([_resize_factor(record.size, scale) for record, _ in objects])
    side, shrunk = float(np.median(sides)), float(np.median(sides * factors))
    zoom = min(1.0, _TARGET_OBJECT_SIDE / side)
    if shrunk >= _MIN_OBJECT_SIDE or zoom * side < _MIN_GAIN * shrunk:
        return None
    needed = _MARGIN * zoom * np.percentile([max(box[2:]) for _, box in objects], _LARGE_PERCENTILE)
    size = max(min(scale), min(_MAX_TILE, math.ceil(needed / _MAX_OVERLAP / _STRIDE) * _STRIDE))
    window = round(size / zoom)
    overlap = round(float(np.clip(needed, _MIN_OVERLAP * size, _MAX_OVERLAP * size)) / zoom)
    cells = [(id(record), (x + w / 2) // window, (y + h / 2) // window) for record, (x, y, w, h) in objects]
    counts = np.unique(np.array(cells), axis=0, return_counts=True)[1]
    return TilePlan(window, overlap, size, side, shrunk, math.ceil(len(counts) / len(records)), 2 * int(counts.max()))


class Level(NamedTuple):
    """The image at one of the sizes at which it is cut into tiles."""

    size: Size
    min_side: float  # in the image's own pixels; objects whose longer side is shorter are left to the finer levels


def levels_of(size: Size, tiles: Mapping[str, Any]) -> list[Level]:
    """Returns the image at its own size and, if `tiles` has `whole_image`, ever smaller until it fits into one tile."""
    levels, factor, whole = [Level(size, 0)], 1.0, max(size) / tiles['window']
    while tiles.get('whole_image') and factor < whole:
        finer, factor = factor, factor * _LEVEL_STEP if 2 * factor * _LEVEL_STEP <= whole else whole
        min_side = max(tiles['overlap'] * finer, _MIN_OBJECT_SIDE * factor * tiles['window'] / tiles['size'])
        levels.append(Level((max(1, round(size[0] / factor)), max(1, round(size[1] / factor))), min_side))
    return levels


def window_starts(length: int, window: int, overlap: int) -> list[int]:
    """Returns where the windows along one axis begin. They are evenly spaced, and overlap by `overlap` or more."""
    count = max(1, math.ceil((length - overlap) / (window - overlap)))
    return np.linspace(0, max(0, length - window), count).round().astype(int).tolist()
