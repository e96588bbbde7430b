"""Classification, by mmpretrain."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement

from ...data.formats.base import CLASSIFICATION
from ...results import ClassificationResult, Result
from ...results.classification import TOP_CLASSES
from ...viz.report.accumulators import ConfusionMatrix
from ...viz.report.page import Score
from .base import DatasetMeta, ToolboxTask


class Classification(ToolboxTask):
    name, scope = CLASSIFICATION, 'mmpretrain'
    scores = (Score('accuracy/top1', 'top-1'), Score('accuracy/top5', 'top-5'))
    cost_size = (224, 224)
    tta_model = 'AverageClsScoreTTA'
    results_dump = 'DumpResults'

    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        """Returns the likeliest classes, with their scores."""
        scores, labels = sample.pred_score.float().cpu().topk(min(TOP_CLASSES, len(meta['classes'])))
        return _result(image, sample, meta, labels.numpy(), scores.numpy())

    def new_accumulator(self, model: BaseModel) -> ConfusionMatrix:
        return ConfusionMatrix('Images', 'score of the true class')

    def update(
        self, accumulator: ConfusionMatrix, sample: BaseDataElement, record: dict, meta: DatasetMeta
    ) -> float | None:
        """Rates the image by the score of its true class. Images with several labels are left out."""
        if not isinstance(record.get('gt_label'), (int, np.integer)) or 'pred_score' not in sample:
            return None
        accumulator.add({(int(record['gt_label']), int(sample.pred_score.argmax())): 1})
        return float(sample.pred_score[record['gt_label']])

    def ground_truth(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        return _result(image, sample, meta, np.array([record['gt_label']]), np.array([np.nan]))


def _result(
    image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, labels: np.ndarray, scores: np.ndarray
) -> ClassificationResult:
    height, width = sample.ori_shape[:2]
    return ClassificationResult(image, width, height, meta['classes'], labels, scores)
