"""Fitting a segmentor's config to a dataset index."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.formats.base import SEGMENTATION
from ....data.records import MaskedImage
from ...config_nodes import replace_steps
from .base import ToolboxFitter, metainfo_of, steps_of


class SegmentationFitter(ToolboxFitter):
    task, metric_types = SEGMENTATION, ('IoUMetric',)

    def annotations(self, index: DatasetIndex[MaskedImage], split: str) -> dict:
        records = index.splits[split]
        rows = [dict(img_path=index.relative(row.image), seg_map_path=index.relative(row.mask)) for row in records]
        return dict(metainfo={}, data_list=rows)

    def dataset_settings(self, index: DatasetIndex) -> dict[str, object]:
        metainfo = dict(metainfo_of(index), labels=index.labels)  # each class's value in the mask files
        return dict(type='ListedDataset', metainfo=metainfo, data_prefix=dict(img_path='', seg_map_path=''))

    def set_datasets(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path]) -> None:
        """Also makes the pipelines read masks with `LoadLabelMap`, which maps their values to classes."""
        super().set_datasets(cfg, index, ann_files)
        smoothed = dict(is_smoothed=True) if index.is_smoothed else {}
        for loader in 'LoadAnnotations', 'LoadLabelMap':
            replace_steps(steps_of(cfg), loader, dict(type='LoadLabelMap', labels=index.labels, **smoothed))

    def metric(self, cfg: Config, index: DatasetIndex, ann_file: Path, given: dict) -> dict[str, object]:
        given.pop('ignore_index', None)  # `LoadLabelMap` gives the default
        return {'iou_metrics': ['mIoU'], **given, 'type': 'IoUMetric'}
