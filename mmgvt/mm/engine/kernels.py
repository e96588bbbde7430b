"""Settles before the first step whether a run takes the GPU kernels."""

from __future__ import annotations

import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.optim import AmpOptimWrapper
from mmengine.runner import BaseLoop, Runner

from ...network import GVT
from ...ops.triton import verdict
from .amp import evaluation_dtype
from .distributed import wait_for_all_ranks


class AgreeOnKernelsHook(Hook):
    """All ranks take the kernels, or none does. The log says which, once for each precision of the run."""

    priority = 'LOW'  # after the quick checks

    def __init__(self) -> None:
        self._settled: set[torch.dtype] = set()

    def settle(self, runner: Runner, dtype: torch.dtype) -> None:
        """Every rank must call it."""
        networks = [module for module in runner.model.modules() if isinstance(module, GVT) and module.backend == 'auto']
        device = next(networks[0].parameters()).device if networks else None
        if device is None or device.type != 'cuda' or dtype in self._settled:
            return
        own = verdict.examine(device.index, dtype)
        wait_for_all_ranks()
        agreed = next((found for found in all_gather_object(own) if not found.passed), own)
        verdict.adopt(device.index, dtype, agreed, runner.logger.info)
        self._settled.add(dtype)

    def _settle_for(self, runner: Runner, loop: BaseLoop) -> None:
        self.settle(runner, evaluation_dtype(runner.cfg) if getattr(loop, 'fp16', False) else torch.float32)

    def before_train(self, runner: Runner) -> None:
        """For the precision of training."""
        wrapper = runner.optim_wrapper
        self.settle(
            runner, (wrapper.cast_dtype or torch.float16) if isinstance(wrapper, AmpOptimWrapper) else torch.float32
        )

    def before_val(self, runner: Runner) -> None:
        """For the precision of validation."""
        self._settle_for(runner, runner.val_loop)

    def before_test(self, runner: Runner) -> None:
        """For the precision of testing."""
        self._settle_for(runner, runner.test_loop)
