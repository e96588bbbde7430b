"""Keeping cuDNN's search for the fastest convolution to the training steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from mmengine.hooks import Hook

if TYPE_CHECKING:
    from .runner import GVTRunner


class CudnnBenchmarkHook(Hook):
    """Turns `torch.backends.cudnn.benchmark` on for each training step, and puts it back afterwards.

    cuDNN times its algorithms anew for each size of input. Training crops have one size, and validation images have
    hundreds, so `env_cfg.cudnn_benchmark` for the whole process would slow validation and any later prediction.
    """

    def __init__(self) -> None:
        self._before = False

    def before_train(self, runner: GVTRunner) -> None:
        """The setting is put back even if a step fails."""
        self._before = torch.backends.cudnn.benchmark
        runner.at_the_end.callback(self._put_back)

    def before_train_iter(self, runner: GVTRunner, batch_idx: int, data_batch: object = None) -> None:
        """Turns the search on, unless the run must be deterministic."""
        torch.backends.cudnn.benchmark = not runner.deterministic

    def after_train_iter(
        self, runner: GVTRunner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        """Puts the setting back."""
        self._put_back()

    def _put_back(self) -> None:
        torch.backends.cudnn.benchmark = self._before
