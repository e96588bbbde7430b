"""Fitting a distillation's config to a folder of images."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from mmengine.config import Config

from ....data import DatasetIndex
from ....data.formats.base import DISTILLATION
from ...config_nodes import LOADERS, inner_dataset
from .base import Fitter


class DistillationFitter(Fitter):
    task = DISTILLATION

    def annotations(self, index: DatasetIndex, split: str) -> dict:
        return dict(images=[index.relative(row.image) for row in index.splits[split]])

    def fit(self, cfg: Config, index: DatasetIndex, ann_files: Mapping[str, Path], tiles: bool) -> None:
        for loader, split in LOADERS.items():
            inner_dataset(cfg[loader].dataset).update(data_root=str(index.root), ann_file=str(ann_files[split]))
