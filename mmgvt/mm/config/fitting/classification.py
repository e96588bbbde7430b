"""Fitting a classifier's config to a dataset index."""

from __future__ import annotations

from pathlib import Path

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.formats.base import CLASSIFICATION
from ....data.records import ClassifiedImage
from ....results.classification import TOP_CLASSES
from .base import ToolboxFitter


class ClassificationFitter(ToolboxFitter):
    task, metric_types = CLASSIFICATION, ('Accuracy',)

    def annotations(self, index: DatasetIndex[ClassifiedImage], split: str) -> dict:
        rows = [dict(img_path=index.relative(row.image), gt_label=row.label) for row in index.splits[split]]
        return dict(metainfo={}, data_list=rows)

    def dataset_settings(self, index: DatasetIndex) -> dict[str, object]:
        return dict(type='ListedDataset', metainfo=dict(classes=tuple(index.classes)), data_prefix=dict(img_path=''))

    def metric(self, cfg: Config, index: DatasetIndex, ann_file: Path, given: dict) -> dict[str, object]:
        """Returns top-1 accuracy. It has top-5, and the config's other top-k, if there are more than k classes."""
        topk = given.get('topk', ())
        wanted = {k for k in (TOP_CLASSES, *([topk] if isinstance(topk, int) else topk)) if k < len(index.classes)}
        return {**given, 'type': 'Accuracy', 'topk': tuple(sorted({1, *wanted}))}
