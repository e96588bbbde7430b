"""`TiledDetector`, which makes any of mmdet's detectors predict tile by tile."""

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
from .plan import window_starts

_MAX_BATCH_PIXELS = 1 << 18
_EDGE = 2  # pixels from a tile's border, within which a box counts as cut off
_NMS_IOU = 0.5  # boxes from two tiles that overlap by more are one object
_SIZE_DIVISOR = 32


class _TiledPredictionMixin:
    """Makes a detector predict overlapping tiles of an image, and merge their detections.

    Masks are returned in COCO's RLE. As bitmaps, a few hundred masks of a large image would fill the memory.
    """

    tiles: Any  # its window, overlap, size and max_per_img

    def predict(self, batch_inputs: Tensor, batch_data_samples: list, rescale: bool = True) -> list:
        for image, sample in zip(batch_inputs, batch_data_samples):
            height, width = sample.img_shape[:2]
            if (height, width) != tuple(sample.ori_shape[:2]):
                raise ValueError('A detector with tiles takes images at their own size: the test pipeline resized one')
            sample.pred_instances = self._merge(list(self._predict_tiles(image[:, :height, :width], sample)))
        return batch_data_samples

    def _predict_tiles(self, image: Tensor, sample: BaseDataElement) -> Iterator[InstanceData]:
        tiles, size = self.tiles, (image.shape[2], image.shape[1])
        width, height = (min(side, tiles['window']) for side in size)
        resized = tuple(max(1, round(side * tiles['size'] / tiles['window'])) for side in (height, width))
        lefts, tops = (window_starts(side, tiles['window'], tiles['overlap']) for side in size)
        corners = list(product(lefts, tops))
        batch_size = max(1, _MAX_BATCH_PIXELS // (resized[0] * resized[1]))
        for first in range(0, len(corners), batch_size):
            batch = corners[first : first + batch_size]
            windows = torch.stack([image[:, top : top + height, left : left + width] for left, top in batch])
            if resized != (height, width):
                windows = F.interpolate(windows, resized, mode='bilinear')  # as the training pipeline resizes
            windows = F.pad(windows, (0, -resized[1] % _SIZE_DIVISOR, 0, -resized[0] % _SIZE_DIVISOR))
            padded, factors = tuple(windows.shape[2:]), (resized[1] / width, resized[0] / height)
            meta = dict(img_shape=resized, ori_shape=(height, width), scale_factor=factors)
            meta.update(batch_input_shape=padded, pad_shape=padded)
            found = super().predict(windows, [type(sample)(metainfo=meta) for _ in batch], rescale=True)  # type: ignore[misc]
            for corner, each in zip(batch, found):
                yield self._to_image_coordinates(each.pred_instances, corner, (width, height), size)

    def _to_image_coordinates(self, found: InstanceData, corner: Size, tile: Size, size: Size) -> InstanceData:
        """Moves a tile's detections into the image. Drops those that a border cuts, if the next tile has them whole."""
        low, high = found.bboxes[:, :2], found.bboxes[:, 2:]
        start, extent, end = (found.bboxes.new_tensor(pair) for pair in (corner, tile, size))
        is_cut = ((low < _EDGE) & (start > 0)) | ((high > extent - _EDGE) & (start + extent < end))
        found = found[~(is_cut & (high - low < self.tiles['overlap'] - 2 * _EDGE)).any(1)]
        moved = InstanceData(bboxes=found.bboxes + start.repeat(2), scores=found.scores, labels=found.labels)
        if 'masks' in found:
            moved.masks = [_encode_mask(mask, corner, size) for mask in found.masks.cpu().numpy()]
        return moved

    def _merge(self, tiles: list[InstanceData]) -> InstanceData:
        from mmcv.ops import batched_nms

        keys = 'bboxes', 'scores', 'labels'
        found = InstanceData(**{key: torch.cat([tile[key] for tile in tiles]) for key in keys})
        kept = found.labels
        if len(found):
            nms = dict(type='nms', iou_threshold=_NMS_IOU)
            _, kept = batched_nms(found.bboxes.float(), found.scores.float(), found.labels, nms)
            kept = kept[: self.tiles['max_per_img']]
        merged = found[kept]
        if 'masks' in tiles[0]:
            masks = [mask for each in tiles for mask in each.masks]
            merged.masks = [masks[index] for index in kept.tolist()]
        return merged


def _encode_mask(patch: np.ndarray, corner: Size, size: Size) -> dict[str, Any]:
    from pycocotools import mask as mask_utils

    return mask_utils.frPyObjects(rle.encode(patch, *corner, size), size[1], size[0])


@lru_cache(maxsize=None)
def _tiled_class(detector: type) -> type:
    return type(f'Tiled{detector.__name__}', (_TiledPredictionMixin, detector), {})


@MODELS.register_module(name='TiledDetector')
def tiled_detector(detector: str, tiles: dict[str, int], **settings: Any) -> BaseModel:
    """Builds a model of the type `detector` that predicts tile by tile. Its weights and keys are unchanged."""
    from mmdet.registry import MODELS as DETECTORS

    model = _tiled_class(DETECTORS.get(detector))(**settings)
    model.tiles = dict(tiles)
    return model
