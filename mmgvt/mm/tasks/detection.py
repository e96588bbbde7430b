"""Detection and instance segmentation, by mmdet."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor

from ...data.formats.base import DETECTION
from ...data.records import RLE
from ...results import DetectionResult, Result
from ...viz.report.accumulators import DetectionMatches
from ...viz.report.page import Score
from ..coco_evaluation import encode_mask
from .base import DatasetMeta, ToolboxTask
from .thresholds import score_floor

_COCO_CATEGORY_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def _result(image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, *objects: Any) -> DetectionResult:
    from mmdet.datasets import CocoDataset

    classes = meta['classes']
    usual = _COCO_CATEGORY_IDS if tuple(classes) == CocoDataset.METAINFO['classes'] else range(1, len(classes) + 1)
    height, width = sample.ori_shape[:2]
    boxes, scores, class_ids, masks = objects
    category_ids = meta.get('category_ids', usual)
    return DetectionResult(image, width, height, classes, boxes, scores, class_ids, masks, category_ids)


def _encoded(mask: Tensor | dict) -> RLE:
    """Returns the mask in COCO's RLE. A tiled detector's masks are in RLE already."""
    encoded = mask if isinstance(mask, dict) else encode_mask(mask.cpu().numpy())
    counts = encoded['counts']
    return RLE(size=list(encoded['size']), counts=counts if isinstance(counts, str) else counts.decode())


def _as_xywh(rows: np.ndarray | Sequence[Sequence[float]]) -> np.ndarray:
    """Returns an (N, 6) array, with each row's first four turned from two corners to x, y, width and height."""
    array = np.array(rows, np.float64).reshape(-1, 6)
    array[:, 2:4] -= array[:, :2]
    return array


def finds_masks(model: BaseModel) -> bool:
    """Returns whether a detector's objects have masks. Each of mmdet's families names their head differently."""
    return any(name.endswith(('mask_head', 'panoptic_head', 'rtm_kernel')) for name, _ in model.named_modules())


class Detection(ToolboxTask):
    name, scope = DETECTION, 'mmdet'
    scores = (
        Score('coco/bbox_mAP', 'box AP', 100),
        Score('coco/segm_mAP', 'mask AP', 100),
        Score('coco/bbox_mAP_50', 'box AP50', 100),
        Score('coco/segm_mAP_50', 'mask AP50', 100),
        Score('pascal_voc/mAP', 'VOC mAP', 100),
    )
    cost_size = (800, 1280)
    tta_model = 'MaskTTAModel'
    tta_meta_keys = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction')
    results_dump = 'DumpDetResults'

    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        """Returns the objects, with the highest score first."""
        found = sample.pred_instances
        scores, order = found.scores.float().cpu().sort(descending=True, stable=True)
        kept = order[scores >= threshold].tolist()
        masks = [_encoded(found.masks[index]) for index in kept] if 'masks' in found else None
        boxes, labels = found.bboxes.float().cpu().numpy()[kept], found.labels.cpu().numpy()[kept]
        return _result(image, sample, meta, boxes, scores[: len(kept)].numpy(), labels, masks)

    def new_accumulator(self, model: BaseModel) -> DetectionMatches:
        return DetectionMatches(score_floor(model))

    def update(
        self, accumulator: DetectionMatches, sample: BaseDataElement, record: dict, meta: DatasetMeta
    ) -> float | None:
        """Rates the image by the F1 of its boxes."""
        if 'pred_instances' not in sample or 'instances' not in record:
            return None
        found = sample.pred_instances
        columns = (values.cpu().double() for values in (found.bboxes, found.labels, found.scores))
        objects = [[*each['bbox'], each['bbox_label'], each.get('ignore_flag', 0)] for each in record['instances']]
        return accumulator.add(_as_xywh(torch.column_stack(list(columns)).numpy()), _as_xywh(objects))

    def ground_truth(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        """Returns the labelled objects, without the crowds."""
        objects = [each for each in record['instances'] if not each.get('ignore_flag')]
        boxes, labels = (np.array([each[key] for each in objects]) for key in ('bbox', 'bbox_label'))
        masks = [each.get('mask') or None for each in objects]
        return _result(image, sample, meta, boxes.reshape(-1, 4), np.full(len(objects), np.nan), labels, masks)

    def blank_samples(self, size: tuple[int, int]) -> list[BaseDataElement]:
        from mmdet.structures import DetDataSample

        return [DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1, 1)))]
