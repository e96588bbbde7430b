"""A trained model that takes image files."""

from __future__ import annotations

from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.structures import BaseDataElement

from ..data.examining import describe
from ..errors import InputError
from .config import loads_labels, pipeline_of
from .model import build_model
from .tasks import toolbox_task_of
from .tasks.toolbox import read_as_checked


class Predictor:
    """Runs the config's test pipeline and model on one image at a time."""

    def __init__(self, cfg: Config, checkpoint: str | Path, device: str | None = None) -> None:
        self.task, self.model = toolbox_task_of(cfg), build_model(cfg, checkpoint).to(device or get_device())
        self.meta = self.model.dataset_meta or cfg.test_dataloader.dataset.get('metainfo') or {}
        if not self.meta.get('classes'):
            raise InputError(f"Neither {checkpoint} nor the test dataset's metainfo names the classes")
        steps = pipeline_of(cfg.test_dataloader)
        read_as_checked(steps)
        self._pipeline = Compose([step for step in steps if not loads_labels(step)])

    @torch.no_grad()
    def __call__(self, path: Path) -> BaseDataElement:
        """The toolbox's own data sample."""
        describe(path)  # which refuses a damaged file
        with self.task.in_little_memory(self.model):
            return self.model.test_step(pseudo_collate([self._pipeline(dict(img_path=str(path), img_id=0))]))[0]
