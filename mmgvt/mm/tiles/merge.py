"""Merges the detections of overlapping tiles: joins the pieces of an object, and drops those found whole elsewhere."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

_MIN_AGREEMENT = 0.5  # the IoU of two pieces of one object, within the area that both tiles see
_MIN_INSIDE = 0.7  # the share of a cut-off box that lies within the whole object's
_MAX_SCORE_RATIO = 2  # a much less certain detection neither extends nor replaces another
_SLACK = 0.1  # of a box's side, by which a detector may miss an edge
_OUTWARDS = np.array([-1, -1, 1, 1])


class Detections(NamedTuple):
    """Boxes as left, top, right and bottom in the image's pixels."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    is_cut: np.ndarray  # (N, 4): the side lies at a tile's border, beyond which the image goes on
    is_piece: np.ndarray  # cut, and long enough to reach across the overlap


def cut_sides(
    boxes: np.ndarray, window: np.ndarray, image: np.ndarray, edge: float, slack: float = _SLACK
) -> np.ndarray:
    """Returns which sides of each box lie at a border of `window` that is not a border of `image`."""
    margin = np.maximum(edge, slack * np.tile(boxes[:, 2:] - boxes[:, :2], 2))
    return ((window - boxes) * _OUTWARDS < margin) & (window != image)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first * _OUTWARDS, second * _OUTWARDS) * _OUTWARDS


def _pieces_that_fit(found: Detections, rows: np.ndarray, columns: np.ndarray, shared: np.ndarray) -> list[tuple]:
    """Returns (-score, -agreement, row, column) for each pair of pieces that agree within the area `shared`."""
    first, second = _intersection(found.boxes[rows, None], shared), _intersection(found.boxes[columns], shared)
    common = _area(_intersection(first, second))
    agreement = common / (_area(first) + _area(second) - common + 1e-9)
    lower, higher = (pick(found.scores[rows, None], found.scores[columns]) for pick in (np.minimum, np.maximum))
    fits = (agreement > _MIN_AGREEMENT) & (found.labels[rows, None] == found.labels[columns])
    fits &= _MAX_SCORE_RATIO * lower >= higher
    return [(-lower[i, j], -agreement[i, j], rows[i], columns[j]) for i, j in np.argwhere(fits)]


def _join(found: Detections, in_tile: Sequence[np.ndarray], windows: np.ndarray) -> list[list[int]]:
    """Returns the detections that make up each object. No object has two from the same tile."""
    pieces, pairs = [rows[found.is_piece[rows]] for rows in in_tile], []
    tiles = np.flatnonzero([len(rows) for rows in pieces])
    for place, tile in enumerate(tiles):
        shared = _intersection(windows[tile], windows[tiles[:place]])
        for other in np.flatnonzero(_area(shared)):
            pairs += _pieces_that_fit(found, pieces[tile], pieces[tiles[other]], shared[other])
    group_of = [{tile: row} for tile, rows in enumerate(in_tile) for row in rows.tolist()]
    for *_, row, column in sorted(pairs):
        smaller, larger = sorted((group_of[row], group_of[column]), key=len)
        if smaller.keys().isdisjoint(larger):
            larger.update(smaller)
            for member in smaller.values():
                group_of[member] = larger
    return [list(group.values()) for group in {id(group): group for group in group_of}.values()]


def _united(found: Detections, groups: Sequence[Sequence[int]]) -> Detections:
    """Returns one detection for each group. A side is still cut unless a member ends there by itself."""
    united = Detections(*(field[[group[0] for group in groups]] for field in found))
    for index, group in ((index, list(group)) for index, group in enumerate(groups) if len(group) > 1):
        reach = found.boxes[group] * _OUTWARDS
        box = united.boxes[index] = reach.max(0) * _OUTWARDS
        free_reach = np.where(found.is_cut[group], -np.inf, reach).max(0)
        united.is_cut[index] = reach.max(0) - free_reach > _SLACK * np.tile(box[2:] - box[:2], 2)
        united.scores[index] = found.scores[group].max()
    return united


def _are_parts(found: Detections, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns whether each of `rows` lies within a larger detection of its class among `columns`."""
    boxes, others = found.boxes[rows, None], found.boxes[columns]
    is_part = (_area(_intersection(boxes, others)) > _MIN_INSIDE * _area(boxes)) & (_area(others) > _area(boxes))
    is_part &= found.labels[rows, None] == found.labels[columns]
    return (is_part & (_MAX_SCORE_RATIO * found.scores[columns] >= found.scores[rows, None])).any(1)


def merge(tiles: Sequence[Detections], windows: np.ndarray) -> tuple[Detections, list[list[int]]]:
    """Returns the objects, and for each the detections that make it up, numbered through all `tiles`.

    `windows` has each tile's box. An object that is whole in several tiles is still there several times, for NMS.
    """
    found = Detections(*map(np.concatenate, zip(*tiles)))
    in_tile = np.split(np.arange(len(found.boxes)), np.cumsum([len(tile.boxes) for tile in tiles])[:-1])
    groups = _join(found, in_tile, windows)
    objects, is_kept = _united(found, groups), np.ones(len(groups), bool)
    object_of = np.zeros(len(found.boxes), int)
    for index, group in enumerate(groups):
        object_of[group] = index
    for tile, rows in enumerate(object_of[each] for each in in_tile):
        if len(cut := rows[objects.is_cut[rows].any(1)]):
            near = [in_tile[x] for x in np.flatnonzero(_area(_intersection(windows[tile], windows))) if x != tile]
            is_kept[cut] &= ~_are_parts(objects, cut, object_of[np.concatenate([rows[:0], *near])])
    return Detections(*(field[is_kept] for field in objects)), [x for x, kept in zip(groups, is_kept) if kept]
