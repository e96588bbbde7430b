"""The step of a training pipeline that cuts one tile from an image."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np
from mmengine.registry import TRANSFORMS

from ...data.io import rle
from ...data.records import RLE, Size
from ..datasets import Results
from .cache import PixelCache, Reader
from .plan import levels_of

_SHARE_WITH_OBJECT = 0.8  # of the tiles. The others lie anywhere, and teach the background.
_SHARE_SHRUNK = 0.25  # of the tiles of an image with large objects
_SHARE_SHRUNK_BACKGROUND = 0.05  # and of an image without
_LEARNED_SIDE = 0.7  # of a level's `min_side`, so that objects just over that are surely found
_MIN_VISIBLE = 0.3  # of an object's box, for it to be learned in a tile


class Tile(NamedTuple):
    """A window of an image at one of its `sizes`, which the pipeline's loader reads."""

    window: Sequence[int]  # left, top, right, bottom
    sizes: Sequence[Size]
    level: int
    cache: PixelCache

    def load(self, path: Path, read: Reader) -> np.ndarray:
        left, top, right, bottom = self.window
        if self.sizes[0] == (right - left, bottom - top):  # a small image is its own tile
            return read(path)
        return self.cache.load(path, read, self.sizes, self.level)[top:bottom, left:right]


@TRANSFORMS.register_module()
class RandomTile:
    """Chooses the `tile` that the loader will read, and moves the labels into it. It goes first in a pipeline.

    The arguments are those of the model's `tiles`. With `whole_image`, some tiles come from the shrunk image.
    """

    def __init__(self, window: int, overlap: int = 0, size: int = 0, whole_image: bool = False) -> None:
        self.tiles = dict(window=window, overlap=overlap, size=size, whole_image=whole_image)
        self.cache = PixelCache()

    def prefetch(self, results: Results, read: Reader) -> None:
        """Puts a sample's image in the cache. It draws no random number."""
        sizes = [level.size for level in levels_of((results['width'], results['height']), self.tiles)]
        if max(sizes[0]) > self.tiles['window']:
            self.cache.load(Path(results['img_path']), read, sizes, 0)

    def __call__(self, results: Results) -> Results:
        levels, instances = levels_of((results['width'], results['height']), self.tiles), results.get('instances', [])
        boxes = np.array([each['bbox'] for each in instances], float).reshape(-1, 2, 2)
        is_learned = np.array([not each['ignore_flag'] for each in instances], bool)
        is_visible = np.ptp(boxes, axis=1).max(1) >= _LEARNED_SIDE * np.array([[x.min_side] for x in levels])
        level = _choose_level((is_visible & is_learned).any(1))
        size = np.array(levels[level].size)
        scale, tile = size / levels[0].size, np.minimum(size, self.tiles['window'])
        corner = _choose_corner(boxes[is_visible[level] & is_learned] * scale, size, tile)
        whole = boxes * scale - corner
        visible = whole.clip(0, tile)
        sides = np.ptp(visible, axis=1)
        # An object that is larger than a tile can be learned only from its parts.
        is_kept = sides.prod(1) >= _MIN_VISIBLE * np.minimum(np.ptp(whole, axis=1), tile).prod(1)
        kept = np.flatnonzero(is_kept & (sides.min(1) >= 1) & is_visible[level])
        moved = [_moved(instances[index], visible[index], scale, corner, tile) for index in kept]
        chosen = Tile([*corner.tolist(), *(corner + tile).tolist()], [x.size for x in levels], level, self.cache)
        return dict(results, tile=chosen, width=int(tile[0]), height=int(tile[1]), instances=moved)


def _choose_level(has_objects: np.ndarray) -> int:
    """Returns 0 for the image at its own size, or the number of a shrunk level, preferably one that shows an object."""
    shown = np.flatnonzero(has_objects[1:]) + 1
    if len(has_objects) == 1 or np.random.rand() >= (_SHARE_SHRUNK if len(shown) else _SHARE_SHRUNK_BACKGROUND):
        return 0
    return int(np.random.choice(shown if len(shown) else np.arange(1, len(has_objects))))


def _choose_corner(boxes: np.ndarray, size: np.ndarray, tile: np.ndarray) -> np.ndarray:
    if len(boxes) and np.random.rand() < _SHARE_WITH_OBJECT:
        centre = boxes[np.random.randint(len(boxes))].mean(0)
        return np.clip(centre - np.random.rand(2) * tile, 0, size - tile).astype(int)
    return np.random.randint(size - tile + 1)


def _moved(instance: dict, box: np.ndarray, scale: np.ndarray, corner: np.ndarray, tile: np.ndarray) -> dict[str, Any]:
    moved, mask = dict(instance, bbox=box.ravel().tolist()), instance.get('mask')
    if isinstance(mask, list):
        moved['mask'] = [(np.reshape(polygon, (-1, 2)) * scale - corner).ravel().tolist() for polygon in mask]
    elif mask is not None:
        columns, rows = (((np.arange(tile[axis]) + corner[axis] + 0.5) / scale[axis]).astype(int) for axis in (0, 1))
        moved['mask'] = rle.encode(_sampled(mask, rows, columns), 0, 0, (int(tile[0]), int(tile[1])))
    return moved


def _sampled(mask: RLE, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns a mask's values at those rows and columns, without decoding the whole of it."""
    height, width = mask['size']
    ends = rle.runs_of(mask['counts'], height * width).cumsum()
    values, is_inside = np.zeros((len(columns), len(rows)), bool), (columns + 1) * height > ends[0]
    if len(ends) % 2 and len(ends) > 1:  # the last run is background
        is_inside &= columns * height < ends[-2]
    values[is_inside] = np.searchsorted(ends, columns[is_inside, None] * height + rows, 'right') % 2
    return values.T
