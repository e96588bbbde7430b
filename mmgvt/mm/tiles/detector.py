"""A detector that predicts tile by tile, and is otherwise the toolbox's own."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import Any, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, InstanceData
from torch import Tensor

from ...data.io import rle
from ...data.records import Size
from .plan import starts

_PIXELS_AT_ONCE = 1 << 18
_EDGE = 2  # pixels from a tile's border, within which a box counts as cut off
_SAME_OBJECT = 0.5  # the overlap of two tiles' boxes
_DIVISOR = 32


class _TileByTile:
    """Masks are returned in COCO's RLE. As bitmaps, a few hundred of a large image would fill the memory."""

    tiles: Any  # its window, overlap, size and max_per_img

    def predict(self, batch_inputs: Tensor, batch_data_samples: list, rescale: bool = True) -> list:
        """The images must come at their own size."""
        for image, sample in zip(batch_inputs, batch_data_samples):
            height, width = sample.img_shape[:2]
            if (height, width) != tuple(sample.ori_shape[:2]):
                raise ValueError('A detector with tiles takes images at their own size: the test pipeline resized one')
            sample.pred_instances = self._merged(list(self._in_tiles(image[:, :height, :width], sample)))
        return batch_data_samples

    def _in_tiles(self, image: Tensor, sample: BaseDataElement) -> Iterator[InstanceData]:
        tiles, size = self.tiles, (image.shape[2], image.shape[1])
        width, height = (min(side, tiles['window']) for side in size)
        seen = tuple(max(1, round(side * tiles['size'] / tiles['window'])) for side in (height, width))
        lefts, tops = (starts(side, tiles['window'], tiles['overlap']) for side in size)
        corners = list(product(lefts, tops))
        at_once = max(1, _PIXELS_AT_ONCE // (seen[0] * seen[1]))
        for first in range(0, len(corners), at_once):
            batch = corners[first : first + at_once]
            windows = torch.stack([image[:, top : top + height, left : left + width] for left, top in batch])
            if seen != (height, width):
                windows = F.interpolate(windows, seen, mode='bilinear')  # as the training pipeline resizes
            windows = F.pad(windows, (0, -seen[1] % _DIVISOR, 0, -seen[0] % _DIVISOR))
            shapes = dict(img_shape=seen, ori_shape=(height, width), batch_input_shape=tuple(windows.shape[2:]))
            meta = dict(shapes, pad_shape=shapes['batch_input_shape'], scale_factor=(seen[1] / width, seen[0] / height))
            found = super().predict(windows, [type(sample)(metainfo=meta) for _ in batch], rescale=True)  # type: ignore[misc]
            for corner, each in zip(batch, found):
                yield self._in_the_image(each.pred_instances, corner, (width, height), size)

    def _in_the_image(self, found: InstanceData, corner: Size, tile: Size, size: Size) -> InstanceData:
        """Drops what a border cuts off, if the next tile has it whole."""
        low, high = found.bboxes[:, :2], found.bboxes[:, 2:]
        start, extent, end = (found.bboxes.new_tensor(pair) for pair in (corner, tile, size))
        is_cut = ((low < _EDGE) & (start > 0)) | ((high > extent - _EDGE) & (start + extent < end))
        found = found[~(is_cut & (high - low < self.tiles['overlap'] - 2 * _EDGE)).any(1)]
        moved = InstanceData(bboxes=found.bboxes + start.repeat(2), scores=found.scores, labels=found.labels)
        if 'masks' in found:
            moved.masks = [_compressed(mask, corner, size) for mask in found.masks.cpu().numpy()]
        return moved

    def _merged(self, tiles: list[InstanceData]) -> InstanceData:
        from mmcv.ops import batched_nms

        found = InstanceData(
            **{key: torch.cat([each[key] for each in tiles]) for key in ('bboxes', 'scores', 'labels')}
        )
        kept = found.labels
        if len(found):
            nms = dict(type='nms', iou_threshold=_SAME_OBJECT)
            kept = batched_nms(found.bboxes.float(), found.scores.float(), found.labels, nms)[1][
                : self.tiles['max_per_img']
            ]
        merged = found[kept]
        if 'masks' in tiles[0]:
            masks = [mask for each in tiles for mask in each.masks]
            merged.masks = [masks[place] for place in kept.tolist()]
        return merged


def _compressed(patch: np.ndarray, corner: Size, size: Size) -> dict[str, Any]:
    from pycocotools import mask as mask_utils

    return mask_utils.frPyObjects(rle.encode(patch, *corner, size), size[1], size[0])


@lru_cache(maxsize=None)
def _tiled(detector: type) -> type:
    return type(f'Tiled{detector.__name__}', (_TileByTile, detector), {})


@MODELS.register_module(name='TiledDetector')
def tiled_detector(detector: str, tiles: dict[str, int], **settings: Any) -> BaseModel:
    """The model of the type `detector`, with the same weights and keys."""
    from mmdet.registry import MODELS as DETECTORS

    model = _tiled(DETECTORS.get(detector))(**settings)
    model.tiles = dict(tiles)
    return model
