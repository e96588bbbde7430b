"""Classification, by mmpretrain."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import numpy as np
from mmengine.structures import BaseDataElement

from ...data import Inventory
from ...data.drawing import Caption
from ...data.layouts.base import CLASSIFICATION
from ...data.records import ClassifiedImage
from .toolbox import DatasetMeta, ToolboxTask

TOP_CLASSES = 5


class Classification(ToolboxTask):
    """One class for each image."""

    name, scope = CLASSIFICATION, 'mmpretrain'
    cost_size = (224, 224)
    tta_model = 'AverageClsScoreTTA'
    results_dump = 'DumpResults'

    def split_index(self, inventory: Inventory[ClassifiedImage], split: str) -> dict:
        """Each image with its label, in mmengine's format."""
        rows = [dict(img_path=inventory.relative(row.image), gt_label=row.label) for row in inventory.splits[split]]
        return dict(metainfo={}, data_list=rows)

    def dataset_settings(self, inventory: Inventory) -> dict[str, object]:
        """Our dataset for such a list."""
        return dict(
            type='ListedDataset', metainfo=dict(classes=tuple(inventory.classes)), data_prefix=dict(img_path='')
        )

    def evaluator(self, inventory: Inventory, steps: Sequence[dict], val_index: Path) -> dict[str, object]:
        """Top-1 accuracy, and top-5 if there are more than five classes."""
        return dict(type='Accuracy', topk=(1, TOP_CLASSES) if len(inventory.classes) > TOP_CLASSES else (1,))

    def summary(self, sample: BaseDataElement, meta: DatasetMeta, threshold: float) -> dict[str, object]:
        """The likeliest classes, with their scores."""
        names = meta['classes']
        scores, labels = (values.tolist() for values in sample.pred_score.topk(min(TOP_CLASSES, len(names))))
        return dict(classes=[dict(name=names[label], score=score) for label, score in zip(labels, scores)])

    def paint(
        self, pixels: np.ndarray, sample: BaseDataElement, colours: np.ndarray, threshold: float
    ) -> list[Caption]:
        """The likeliest class goes in the corner."""
        return [Caption([0, 0, 0, 0], int(sample.pred_label), float(sample.pred_score.max()))]
