"""Hooks that the runner adds to every training run."""

from __future__ import annotations

from typing import Any

import torch
from mmengine.dist import broadcast
from mmengine.hooks import Hook

from .checkpoints import DivergedError


class StopOnNaNHook(Hook):
    """float16 training may skip a few steps and recover. A loss that stays NaN does not."""

    PATIENCE = 20
    streak = 0

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.streak = 0 if torch.as_tensor((outputs or {}).get('loss', 0)).isfinite() else self.streak + 1
        if self.streak >= self.PATIENCE:
            raise DivergedError(runner, f'the loss was NaN or infinite for {self.streak} iterations in a row')


class ShareBuffersHook(Hook):
    """Gives every rank rank 0's batch-norm statistics, so that validation scores the model that is saved."""

    priority = 'HIGH'

    def before_val(self, runner: Any) -> None:
        for buffer in runner.model.buffers():
            broadcast(buffer)

    after_train = before_val
