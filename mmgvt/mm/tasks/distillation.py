"""Distillation, the one task that needs no toolbox and no labels."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from mmengine.config import Config

from ...data import DatasetIndex
from ...data.formats.base import DISTILLATION
from ...data.index import SPLITS
from ...viz.report.page import Score
from ..config_nodes import type_name
from .base import LOADERS, Task


class Distillation(Task):
    """A student learns a teacher's feature maps."""

    name = DISTILLATION
    expects_pretrained = False
    scores = (Score('held_out/agreement', 'agreement', 100), Score('held_out/top1', 'top-1'))

    def matches(self, cfg: Config) -> bool:
        """It is known by its model, since it has no scope."""
        return type_name(cfg.get('model')) == 'GVTDistiller'

    def choose_recipe(self, cfg: Config, earlier: Config | None) -> None:
        """A resumed run keeps the teacher and the optimiser that it has. Only a donor can be inherited from."""
        if earlier:
            if not cfg.model.teacher.get('name'):  # new weights are kept, and refused if they are another model's
                own = {key: value for key, value in cfg.model.teacher.items() if value}
                cfg.model.teacher = {**earlier.model.teacher, **own}
            cfg.optim_wrapper.optimizer = earlier.optim_wrapper.optimizer
            cfg.optim_wrapper.paramwise_cfg = earlier.optim_wrapper.get('paramwise_cfg')
            cfg.custom_hooks = earlier.get('custom_hooks')
            cfg.find_unused_parameters = earlier.get('find_unused_parameters', False)
        if cfg.model.teacher.get('name') and type_name(cfg.model.backbone.get('init_cfg')) == 'Inherit':
            cfg.model.backbone.init_cfg = None

    def index(self, dataset_index: DatasetIndex) -> dict[str, dict]:
        """Each split's images."""
        return {
            split: dict(images=[dataset_index.relative(row.image) for row in dataset_index.splits[split]])
            for split in SPLITS
        }

    def fit_to_data(self, cfg: Config, dataset_index: DatasetIndex, index: Mapping[str, Path]) -> None:
        """Points each dataset at the folder, and at the list of its split."""
        for loader, split in LOADERS.items():
            cfg[loader].dataset.update(data_root=str(dataset_index.root), ann_file=str(index[split]))
