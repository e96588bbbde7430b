"""Runs a config's test pipeline and trained model on pixels that are already in memory."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path
from threading import Lock
from typing import Sequence

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.structures import BaseDataElement

from ...errors import InputError
from ...utils.chatter import without_chatter
from ..config_nodes import loads_labels, pipeline_of, type_name
from ..datasets import model_input_of, normalizer_of, split_loading
from ..model import build_model
from ..tasks import metainfo_from_config, toolbox_task_of
from .overflow import float32_after_overflow


class Inference:
    """A trained model with its test pipeline.

    `meta` holds the classes. `model_input` converts images for it. `normalizer` is None if it takes 8-bit colour.
    """

    @without_chatter()  # building the model imports its toolbox
    def __init__(self, cfg: Config, checkpoint: str | Path) -> None:
        self.task, self.model = toolbox_task_of(cfg), build_model(cfg, checkpoint)
        self.meta = self.model.dataset_meta if self.model.dataset_meta.get('classes') else metainfo_from_config(cfg)
        if not self.meta.get('classes'):
            raise InputError(f"Neither {checkpoint} nor the test dataset's metainfo names the classes")
        (load, *_), steps = split_loading(pipeline_of(cfg.test_dataloader))
        if type_name(load) not in ('LoadImageFromFile', 'LoadNormalizedImage'):
            raise InputError(f'The test pipeline must begin with LoadImageFromFile, not {type_name(load)}')
        self.normalizer, self.model_input = normalizer_of(cfg), model_input_of(cfg)
        self.channels = self.model_input.channels
        self._lock = Lock()  # the model is patched for the length of a call, so threads take turns
        self._to_float32 = load.get('to_float32', False)
        self._pipeline = Compose([step for step in steps if not loads_labels(step)])

    def _preprocess(self, pixels: np.ndarray) -> dict:
        image = self.normalizer.normalize(pixels) if self.normalizer else pixels[..., ::-1]  # the toolboxes take BGR
        image, size = np.array(image, np.float32 if self._to_float32 else None, order='C'), pixels.shape[:2]
        return self._pipeline(dict(img=image, img_shape=size, ori_shape=size, img_path='', img_id=0))

    @torch.no_grad()
    def __call__(self, images: Sequence[np.ndarray]) -> list[BaseDataElement]:
        """Predicts arrays that `model_input` has converted, and returns the toolbox's data samples.

        Images share a batch only if they are resized to the same size, since padding would change the result.
        """
        batches = groupby(map(self._preprocess, images), lambda packed: packed['inputs'].shape)
        model = self.model
        with self._lock, self.task.low_memory(model), float32_after_overflow(model):
            return [sample for _, batch in batches for sample in model.test_step(pseudo_collate(list(batch)))]
