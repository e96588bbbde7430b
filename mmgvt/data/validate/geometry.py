"""Checking one object's box and mask. Each function returns a clean value or raises a `Defect`."""

from __future__ import annotations

import math
from array import array
from contextlib import suppress
from typing import Sequence

import numpy as np

from ..findings import Defect
from ..io import rle
from ..records import RLE, Box, Mask, Size

_OVERSHOOT_PIXELS, _OVERSHOOT_SHARE = 2, 0.05  # how far a box may leave its image: so much, plus this share of it
_SLACK = 2  # pixels


def parse_numbers(values: object) -> Sequence[float]:
    """Returns a list's values as finite numbers. They may have been written as text."""
    with suppress(TypeError, ValueError, OverflowError):
        found = [float(value) for value in values] if isinstance(values, list) else values
        if isinstance(found, (list, array)) and math.isfinite(sum(found)):
            return found
    raise Defect('Shapes are not lists of finite numbers', values)


def clip_box(box: Box, size: Size) -> Box:
    """Returns the part of a box that is inside the image. It must be a pixel across, or mmdet would skip it."""
    x, y, width, height = box
    if x < 0 or y < 0 or x + width > size[0] or y + height > size[1]:
        left, top = max(x, 0), max(y, 0)
        box = [left, top, min(x + width, size[0]) - left, min(y + height, size[1]) - top]
    if box[2] < 1 or box[3] < 1:
        remedy = 'Boxes are [x, y, width, height] in pixels, not fractions.' if 0 < max(width, height) <= 1 else ''
        raise Defect('Objects are under a pixel wide or high', [x, y, width, height], remedy)
    return box


def clean_box(values: object, size: Size) -> Box:
    """Returns a checked box. One that overshoots the image a little, as labelling tools allow, is clipped."""
    box = parse_numbers(values)
    if len(box) != 4:
        raise Defect('Boxes do not have four numbers', values)
    x, y, width, height = box
    overshoot = max(-x, -y, x + width - size[0], y + height - size[1])
    if overshoot > 0 and overshoot > _OVERSHOOT_PIXELS + _OVERSHOOT_SHARE * max(size):
        remedy = 'Were they written as corners or centres, or for images of another size?'
        raise Defect('Boxes leave their images', f'{[round(side, 1) for side in box]} in {size[0]}x{size[1]}', remedy)
    return clip_box(box, size)


def upright_box(values: object, degrees: object, size: Size) -> Box:
    """Returns the box, within the image, around one that is turned about its centre."""
    box, angle = parse_numbers(values), math.radians(parse_numbers([degrees])[0])
    if not angle or len(box) != 4:
        return box
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    width, height = box[2] * cos + box[3] * sin, box[2] * sin + box[3] * cos
    turned = box[0] + (box[2] - width) / 2, box[1] + (box[3] - height) / 2, width, height
    return clip_box([round(value, 2) for value in turned], size)


def clean_mask(mask: object, size: Size) -> tuple[Mask, Box]:
    """Returns checked polygons or RLE, and the box around them."""
    width, height = size
    if isinstance(mask, dict):
        if mask.get('size') != [height, width]:
            raise Defect(rle.BROKEN, f'its size is {mask.get("size")}, and the image is [{height}, {width}]')
        runs = rle.runs_of(mask.get('counts'), width * height)
        counts = mask['counts'] if isinstance(mask['counts'], str) else runs.tolist()
        return RLE(size=[height, width], counts=counts), clip_box(rle.box_of_runs(runs, height), size)
    listed = mask if isinstance(mask, list) and isinstance(mask[0], (list, array)) else [mask]
    polygons = [points for points in map(parse_numbers, listed) if len(points) >= 6]  # a stray line is no loss
    if not polygons or any(len(polygon) % 2 for polygon in polygons):
        raise Defect('Polygons lack an x and a y for each of 3 points or more', f'{len(listed[0])} numbers')  # type: ignore[arg-type]
    joined = polygons[0] if len(polygons) == 1 else [value for polygon in polygons for value in polygon]
    xs, ys = joined[::2], joined[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    if left < -width or top < -height or right > 2 * width or bottom > 2 * height:
        raise Defect('Polygons lie far outside their images', f'to ({right:.0f}, {bottom:.0f}) in {width}x{height}')
    return polygons, clip_box([left, top, right - left, bottom - top], size)


def box_iou(first: Box, second: Box) -> float:
    """Returns two boxes' intersection over their union, with both a little grown so that rounding counts for less."""
    across = min(first[0] + first[2], second[0] + second[2]) - max(first[0], second[0]) + _SLACK
    down = min(first[1] + first[3], second[1] + second[3]) - max(first[1], second[1]) + _SLACK
    both = (first[2] + _SLACK) * (first[3] + _SLACK) + (second[2] + _SLACK) * (second[3] + _SLACK)
    return across * down / (both - across * down) if across > 0 and down > 0 else 0.0


def _fill(pixels: np.ndarray, points: np.ndarray) -> None:
    """Sets the pixels whose centres are in a polygon. Pillow would add a row and a column to it."""
    (xs, ys), (next_xs, next_ys) = points.T, np.roll(points, -1, 0).T
    firsts, ends = np.ceil(np.sort([ys, next_ys], 0) - 0.5).clip(0, len(pixels)).astype(int)
    edges = np.repeat(np.arange(len(points)), ends - firsts)  # once for each row that an edge crosses
    if len(edges):
        rows = firsts[edges] + np.arange(len(edges)) - np.searchsorted(edges, edges)
        crossings = xs[edges] + (rows + 0.5 - ys[edges]) * (next_xs - xs)[edges] / (next_ys - ys)[edges]
        columns = np.ceil(crossings - 0.5).clip(0, pixels.shape[1]).astype(int)
        window = pixels[rows.min() : rows.max() + 1, columns.min() : columns.max()]
        flips = np.zeros((len(window), window.shape[1] + 1), bool)
        np.logical_xor.at(flips, (rows - rows.min(), columns - columns.min()), True)
        window |= np.logical_xor.accumulate(flips, 1)[:, :-1]


def decode_mask(mask: Mask, size: Size) -> np.ndarray:
    """Decodes polygons or RLE to (H, W) booleans."""
    if isinstance(mask, dict):
        return rle.decode(mask)
    pixels = np.zeros(size[::-1], bool)
    for polygon in mask:
        _fill(pixels, np.reshape(polygon, (-1, 2)))
    return pixels
