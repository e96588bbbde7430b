"""Hooks that act around each training step."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from ..state import DivergedError, state_of


@HOOKS.register_module()
class DisabledHook(Hook):
    """Does nothing. It stands in a saved config for an entry of `default_hooks` that was set to None."""


@HOOKS.register_module()
class StepSeedHook(Hook):
    """Seeds each step by its number, so resuming does not change the drop path, dropout or mixup."""

    priority = 'VERY_HIGH'

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        seed = zlib.crc32(f'{runner.seed} {runner.iter}'.encode())
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)


@HOOKS.register_module()
class CudnnBenchmarkHook(Hook):
    """Applies `env_cfg.cudnn_benchmark` to the training steps alone.

    cuDNN times its algorithms anew for each size of input. Training crops have one size, and validation images have
    hundreds, so the setting would slow validation and any later prediction.
    """

    def before_train(self, runner: Runner) -> None:
        self._before = torch.backends.cudnn.benchmark
        self._is_on = bool(runner.cfg.get('env_cfg', {}).get('cudnn_benchmark')) and not runner.deterministic
        state_of(runner).cleanup.callback(self.after_train_iter, runner)

    def before_train_iter(self, runner: Runner, **_: Any) -> None:
        torch.backends.cudnn.benchmark = self._is_on or self._before

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        torch.backends.cudnn.benchmark = self._before


@HOOKS.register_module()
class NaNGuardHook(Hook):
    """Stops a run whose loss is not finite for `patience` steps in a row. float16 may skip a few steps and recover."""

    def __init__(self, patience: int = 20) -> None:
        self.patience, self._streak = patience, 0

    def after_train_iter(self, runner: Runner, **_: Any) -> None:
        logged = runner.message_hub.log_scalars.get('train/loss')  # already on the CPU, so reading it is free
        self._streak = 0 if logged is None or math.isfinite(logged.current()) else self._streak + 1
        if self._streak >= self.patience:
            raise DivergedError(runner, f'the loss was NaN or infinite for {self._streak} iterations in a row')
