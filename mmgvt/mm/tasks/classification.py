"""Classification, by mmpretrain."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import numpy as np
from mmengine.structures import BaseDataElement

from ...data import DatasetIndex
from ...data.formats.base import CLASSIFICATION
from ...data.records import ClassifiedImage
from ...results import ClassificationResult, Result
from ...results.classification import TOP_CLASSES
from ...viz.report.accumulators import Confusion
from ...viz.report.page import Score
from .toolbox import DatasetMeta, ToolboxTask


class Classification(ToolboxTask):
    """One class for each image."""

    name, scope = CLASSIFICATION, 'mmpretrain'
    scores = (Score('accuracy/top1', 'top-1'), Score('accuracy/top5', 'top-5'))
    cost_size = (224, 224)
    tta_model = 'AverageClsScoreTTA'
    results_dump = 'DumpResults'

    def split_index(self, dataset_index: DatasetIndex[ClassifiedImage], split: str) -> dict:
        """Each image with its label, in mmengine's format."""
        rows = [
            dict(img_path=dataset_index.relative(row.image), gt_label=row.label) for row in dataset_index.splits[split]
        ]
        return dict(metainfo={}, data_list=rows)

    def dataset_settings(self, dataset_index: DatasetIndex) -> dict[str, object]:
        """Our dataset for such a list."""
        return dict(
            type='ListedDataset', metainfo=dict(classes=tuple(dataset_index.classes)), data_prefix=dict(img_path='')
        )

    def evaluator(self, dataset_index: DatasetIndex, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """Top-1 accuracy, and top-5 if there are more than five classes."""
        return dict(type='Accuracy', topk=(1, TOP_CLASSES) if len(dataset_index.classes) > TOP_CLASSES else (1,))

    def result(self, image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> Result:
        """The likeliest classes, with their scores."""
        scores, labels = sample.pred_score.float().cpu().topk(min(TOP_CLASSES, len(meta['classes'])))
        return _result(image, sample, meta, labels.numpy(), scores.numpy())

    def new_tally(self) -> Confusion:
        """Of images."""
        return Confusion('Images', 'score of the true class')

    def judge(self, tally: Confusion, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> float | None:
        """By the score of the true class. Images with several labels are left out."""
        if not isinstance(record.get('gt_label'), (int, np.integer)) or 'pred_score' not in sample:
            return None
        tally.add({(int(record['gt_label']), int(sample.pred_score.argmax())): 1})
        return float(sample.pred_score[record['gt_label']])

    def labelled(self, image: Path, sample: BaseDataElement, record: dict, meta: DatasetMeta) -> Result:
        """The image's class."""
        return _result(image, sample, meta, np.array([record['gt_label']]), np.array([np.nan]))


def _result(
    image: Path | np.ndarray, sample: BaseDataElement, meta: DatasetMeta, labels: np.ndarray, scores: np.ndarray
) -> ClassificationResult:
    height, width = sample.ori_shape[:2]
    return ClassificationResult(image, width, height, meta['classes'], labels, scores)
