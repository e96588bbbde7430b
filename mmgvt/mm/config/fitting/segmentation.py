"""Fitting a segmentor's config to a dataset index."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.formats.base import SEGMENTATION
from ....data.records import MaskedImage
from ...config_nodes import replace_steps
from .base import ToolboxFitter, metainfo_of


class SegmentationFitter(ToolboxFitter):
    task = SEGMENTATION

    def annotations(self, index: DatasetIndex[MaskedImage], split: str) -> dict:
        records = index.splits[split]
        rows = [dict(img_path=index.relative(row.image), seg_map_path=index.relative(row.mask)) for row in records]
        return dict(metainfo={}, data_list=rows)

    def dataset_settings(self, index: DatasetIndex) -> dict[str, object]:
        metainfo = dict(metainfo_of(index), labels=index.labels)  # each class's value in the mask files
        return dict(type='ListedDataset', metainfo=metainfo, data_prefix=dict(img_path='', seg_map_path=''))

    def fit_labels(self, cfg: Config, index: DatasetIndex, steps: Sequence[dict]) -> None:
        """Makes the pipelines read masks with `LoadLabelMap`, which maps their values to classes."""
        smoothed = dict(is_smoothed=True) if index.is_smoothed else {}
        for loader in 'LoadAnnotations', 'LoadLabelMap':
            replace_steps(steps, loader, dict(type='LoadLabelMap', labels=index.labels, **smoothed))

    def metric(self, index: DatasetIndex, steps: Sequence[dict], ann_file: Path, given: dict) -> dict[str, object]:
        kept = given.keys() & {'iou_metrics', 'beta', 'nan_to_num'} if given.get('type') == 'IoUMetric' else ()
        return {'type': 'IoUMetric', 'iou_metrics': ['mIoU'], **{key: given[key] for key in kept}}
