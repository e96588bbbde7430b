"""The step of a training pipeline that cuts one tile from an image."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np
from mmengine.registry import TRANSFORMS

from ...data.io import rle
from ..datasets import Results

_SHARE_WITH_OBJECT = 0.8  # of the tiles. The others lie anywhere, and teach the background.
_MIN_VISIBLE = 0.3  # of an object's box, for it to be learned in a tile


class Tile(NamedTuple):
    window: tuple[int, int, int, int]  # left, top, right, bottom

    def load(self, path: Path, read: Callable[[Path], np.ndarray]) -> np.ndarray:
        left, top, right, bottom = self.window
        return read(path)[top:bottom, left:right]


@TRANSFORMS.register_module()
class RandomTile:
    """Chooses the `window` that the loader will read, and moves the labels into it. It goes first in a pipeline."""

    def __init__(self, window: int) -> None:
        self.window = window

    def _choose_corner(self, results: Results, size: np.ndarray, tile: np.ndarray) -> np.ndarray:
        boxes = [each['bbox'] for each in results.get('instances', []) if not each['ignore_flag']]
        if boxes and np.random.rand() < _SHARE_WITH_OBJECT:
            centre = np.reshape(boxes[np.random.randint(len(boxes))], (2, 2)).mean(0)
            return np.clip(centre - np.random.rand(2) * tile, 0, size - tile).astype(int)
        return np.random.randint(size - tile + 1)

    def __call__(self, results: Results) -> Results:
        size = np.array([results['width'], results['height']])
        tile = np.minimum(size, self.window)
        corner = self._choose_corner(results, size, tile)
        (left, top), (width, height) = corner.tolist(), tile.tolist()
        instances = [_crop_instance(instance, corner, tile) for instance in results.get('instances', [])]
        window = left, top, left + width, top + height
        return dict(results, tile=Tile(window), height=height, width=width, instances=list(filter(None, instances)))


def _crop_instance(instance: dict[str, Any], corner: np.ndarray, tile: np.ndarray) -> dict[str, Any] | None:
    whole = np.reshape(instance['bbox'], (2, 2)) - corner
    visible = whole.clip(0, tile)
    sides = visible[1] - visible[0]
    # An object that is larger than a tile can be learned only from its parts.
    if sides.min() < 1 or sides.prod() < _MIN_VISIBLE * np.minimum(whole[1] - whole[0], tile).prod():
        return None
    moved, mask = dict(instance, bbox=visible.ravel().tolist()), instance.get('mask')
    if isinstance(mask, list):
        moved['mask'] = [(np.reshape(polygon, (-1, 2)) - corner).ravel().tolist() for polygon in mask]
    elif mask is not None:
        patch = rle.decode(mask)[corner[1] : corner[1] + tile[1], corner[0] : corner[0] + tile[0]]
        moved['mask'] = rle.encode(patch, 0, 0, (int(tile[0]), int(tile[1])))
    return moved
