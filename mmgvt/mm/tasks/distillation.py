"""Distillation, the one task that needs no toolbox and no labels."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from mmengine.config import Config

from ...data import Inventory
from ...data.layouts.base import DISTILLATION
from ..config import type_name
from .base import LOADERS, Task


class Distillation(Task):
    """Its dataset lists the folder itself, so it has no index."""

    name = DISTILLATION
    expects_pretrained = False

    def matches(self, cfg: Config) -> bool:
        """It is known by its model, since it has no scope."""
        return type_name(cfg.get('model')) == 'GVTDistiller'

    def choose_recipe(self, cfg: Config) -> None:
        """A resumed run keeps the teacher and the optimiser that it has. Only a donor can be inherited from."""
        saved = Path(cfg.work_dir, Path(cfg.filename or 'config.py').name)
        if cfg.get('resume') and saved.is_file():
            earlier = Config.fromfile(saved)
            if not cfg.model.teacher.get('name'):  # new weights are kept, and refused if they are another model's
                own = {key: value for key, value in cfg.model.teacher.items() if value}
                cfg.model.teacher = {**earlier.model.teacher, **own}
            cfg.optim_wrapper.optimizer = earlier.optim_wrapper.optimizer
            cfg.custom_hooks = earlier.get('custom_hooks')
            cfg.find_unused_parameters = earlier.get('find_unused_parameters', False)
        if cfg.model.teacher.get('name') and type_name(cfg.model.backbone.get('init_cfg')) == 'Inherit':
            cfg.model.backbone.init_cfg = None

    def fit_to_data(self, cfg: Config, inventory: Inventory, index: Mapping[str, Path]) -> None:
        """Points each dataset at the folder."""
        for loader in LOADERS:
            cfg[loader].dataset.data_root = str(inventory.root)
