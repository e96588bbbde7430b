"""Semantic segmentation, by mmseg."""

from __future__ import annotations

from pathlib import Path
from typing import ContextManager

import numpy as np
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor

from ...data.formats.base import SEGMENTATION
from ...data.validate.mask_values import IGNORE_INDEX
from ...results import Result, SegmentationResult
from ...viz.drawing import class_colours
from ...viz.report.accumulators import ConfusionMatrix
from ...viz.report.page import Score
from .base import DatasetMeta, ToolboxTask
from .chunked_argmax import chunked_argmax


class Segmentation(ToolboxTask):
    name, scope = SEGMENTATION, 'mmseg'
    scores = (Score('mIoU', 'mIoU'), Score('mDice', 'mDice'), Score('aAcc', 'pixel accuracy'))
    cost_size = (512, 2048)
    tta_model = 'SegTTAModel'
    results_dump = None

    def low_memory(self, model: BaseModel) -> ContextManager[None]:
        """Keeps mmseg from resizing every class's logits to the image: 7 GB for 150 classes at 4000 x 3000."""
        return chunked_argmax(model)

    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        return _as_result(image, sample.pred_sem_seg.data[0], meta)

    def new_accumulator(self, model: BaseModel) -> ConfusionMatrix:
        return ConfusionMatrix('Pixels', 'mIoU')

    def update(
        self, accumulator: ConfusionMatrix, sample: BaseDataElement, record: dict, meta: DatasetMeta
    ) -> float | None:
        """Rates the image by the mean IoU of the classes in the labels or in the prediction."""
        if 'gt_sem_seg' not in sample or 'pred_sem_seg' not in sample:
            return None
        found, count = sample.pred_sem_seg.data[0].long(), len(meta['classes'])
        true = sample.gt_sem_seg.data[0].to(found)
        counts = found.add(true.clamp(max=count), alpha=count).flatten().bincount().cpu().numpy()
        pairs = {divmod(pair, count): int(counts[pair]) for pair in np.flatnonzero(counts).tolist()}
        # Ignored pixels are dropped from the counts, which is faster than dropping them from the maps.
        return accumulator.add({pair: size for pair, size in pairs.items() if pair[0] not in (count, IGNORE_INDEX)})

    def ground_truth(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        return _as_result(image, sample.gt_sem_seg.data[0], meta)


def _as_result(image: Path | np.ndarray, class_ids: Tensor, meta: DatasetMeta) -> SegmentationResult:
    classes, first = meta['classes'], int(bool(meta.get('reduce_zero_label')))
    values = meta.get('labels') or range(first, first + len(classes))
    compact = class_ids.cpu().numpy().astype(np.min_scalar_type(max(len(classes), IGNORE_INDEX)))
    return SegmentationResult(image, compact.shape[1], len(compact), classes, compact, values, class_colours(meta))
