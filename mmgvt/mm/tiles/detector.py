"""`TiledDetector`, which makes any of mmdet's detectors predict tile by tile."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from typing import Any, Iterator, NamedTuple, Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import BaseDataElement, InstanceData
from torch import Tensor

from ...data.io import rle
from ...data.records import Size
from .merge import Detections, cut_sides, merge
from .plan import Level, levels_of, window_starts

_MAX_BATCH_PIXELS = 1 << 18
_EDGE = 2  # pixels from a tile's border, within which a box counts as cut off
_NMS_IOU = 0.5  # boxes from two tiles that overlap by more are one object
_SIZE_DIVISOR = 32


class _Patch(NamedTuple):
    """The part of a mask that is not empty, at the size of its level."""

    pixels: np.ndarray
    box: np.ndarray  # where it lies in the image: left, top, right, bottom


class _TileResult(NamedTuple):
    window: np.ndarray  # in the image's pixels
    found: Detections
    patches: list[_Patch] | None  # None if the detector gives no masks


class _TiledPredictionMixin:
    """Makes a detector predict overlapping tiles of an image and of shrunk copies, and merge their detections.

    Masks are returned in COCO's RLE. As bitmaps, a few hundred masks of a large image would fill the memory.
    """

    tiles: Any  # its window, overlap, size, whole_image and max_per_img

    def predict(self, batch_inputs: Tensor, batch_data_samples: list, rescale: bool = True) -> list:
        for image, sample in zip(batch_inputs, batch_data_samples):
            height, width = sample.img_shape[:2]
            if (height, width) != tuple(sample.ori_shape[:2]):
                raise ValueError('A detector with tiles takes images at their own size: the test pipeline resized one')
            levels, image = levels_of((width, height), self.tiles), image[:, :height, :width]
            results = [result for level in levels for result in self._predict_tiles(image, level, sample)]
            sample.pred_instances = self._merge(results, (width, height)).to(image.device)
        return batch_data_samples

    def _predict_tiles(self, image: Tensor, level: Level, sample: BaseDataElement) -> Iterator[_TileResult]:
        tiles, size = self.tiles, (image.shape[2], image.shape[1])
        if level.size != size:
            image = F.interpolate(image[None], level.size[::-1], mode='area')[0]  # as training shrinks it
        width, height = (min(side, tiles['window']) for side in level.size)
        resized = tuple(max(1, round(side * tiles['size'] / tiles['window'])) for side in (height, width))
        lefts, tops = (window_starts(side, tiles['window'], tiles['overlap']) for side in level.size)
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
            for (left, top), each in zip(batch, found):
                window = np.array([left, top, left + width, top + height])
                yield self._to_image_coordinates(each.pred_instances, window, level, size)

    def _to_image_coordinates(self, found: InstanceData, window: np.ndarray, level: Level, size: Size) -> _TileResult:
        """Moves a tile's detections into the image. Drops those that the next tile or a finer level has whole."""
        corner, bounds = np.tile(window[:2], 2), np.array([0, 0, *level.size])
        boxes, scale = found.bboxes.float().cpu().numpy() + corner, np.tile(np.divide(size, level.size), 2)
        sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        is_short, is_cut = sides < self.tiles['overlap'] - 2 * _EDGE, cut_sides(boxes, window, bounds, _EDGE)
        is_whole_elsewhere = (cut_sides(boxes, window, bounds, _EDGE, slack=0) & is_short).any(1)
        kept = np.flatnonzero(~is_whole_elsewhere & ((sides * scale).max(1) >= level.min_side))
        scores, labels = found.scores.float().cpu().numpy(), found.labels.cpu().numpy()
        fields = boxes * scale, scores, labels, is_cut, (is_cut & ~is_short).any(1)
        masks = found.masks.cpu().numpy() if 'masks' in found else None
        patches = None if masks is None else [_patch_of(masks[index], corner, scale) for index in kept]
        return _TileResult(window * scale, Detections(*(field[kept] for field in fields)), patches)

    def _merge(self, tiles: list[_TileResult], size: Size) -> InstanceData:
        from mmcv.ops import batched_nms

        objects, members = merge([tile.found for tile in tiles], np.array([tile.window for tile in tiles]))
        boxes, scores, labels = map(torch.from_numpy, objects[:3])
        found, kept = InstanceData(bboxes=boxes.float(), scores=scores, labels=labels), labels
        if len(found):
            _, kept = batched_nms(found.bboxes, scores, labels, dict(type='nms', iou_threshold=_NMS_IOU))
            kept = kept[: self.tiles['max_per_img']]
        merged = found[kept]
        if tiles[0].patches is not None:
            patches = [patch for tile in tiles for patch in tile.patches or ()]
            merged.masks = [_encode_mask([patches[x] for x in members[index]], size) for index in kept.tolist()]
        return merged


def _patch_of(mask: np.ndarray, corner: np.ndarray, scale: np.ndarray) -> _Patch:
    columns, rows = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
    left, top, right, bottom = box = (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if len(rows) else (0, 0, 1, 1)
    return _Patch(mask[top:bottom, left:right].copy(), ((corner + box) * scale).round().astype(int))


def _encode_mask(patches: Sequence[_Patch], size: Size) -> dict[str, Any]:
    """Returns the union of the patches, in the image's size."""
    from pycocotools import mask as mask_utils

    boxes = np.array([patch.box for patch in patches])
    corner = boxes[:, :2].min(0)
    union = np.zeros((boxes[:, 2:].max(0) - corner)[::-1], bool)
    for patch, (left, top, right, bottom) in zip(patches, (boxes - np.tile(corner, 2)).tolist()):
        pixels = patch.pixels.astype(np.uint8) * 255
        union[top:bottom, left:right] |= cv2.resize(pixels, (right - left, bottom - top)) > 127
    return mask_utils.frPyObjects(rle.encode(union, int(corner[0]), int(corner[1]), size), size[1], size[0])


@lru_cache(maxsize=None)
def _tiled_class(detector: type) -> type:
    return type(f'Tiled{detector.__name__}', (_TiledPredictionMixin, detector), {})


@MODELS.register_module(name='TiledDetector')
def tiled_detector(detector: str, tiles: dict[str, Any], **settings: Any) -> BaseModel:
    """Builds a model of the type `detector` that predicts tile by tile. Its weights and keys are unchanged."""
    from mmdet.registry import MODELS as DETECTORS

    model = _tiled_class(DETECTORS.get(detector))(**settings)
    model.tiles = dict(tiles)
    return model
