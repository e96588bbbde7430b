"""Mixed precision, in training and in evaluation."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import print_log
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.runner import BaseLoop
from torch import nn

from ...errors import InputError
from ..config import type_name
from ..fast_heads import emulates_half_precision

_NO_FLOAT16 = 'float16 needs a GPU; a CPU takes --amp-dtype bfloat16'


@OPTIM_WRAPPERS.register_module()
class CPUAmpOptimWrapper(OptimWrapper):
    """bfloat16 autocast, which needs no loss scaling. mmengine's AmpOptimWrapper refuses a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        """The forward pass runs in here."""
        with super().optim_context(model), torch.autocast('cpu', torch.bfloat16):
            yield


def _is_plain_loop(loop: dict | None, name: str) -> bool:
    return loop is not None and type_name({'type': name, **loop}) == name


def evaluation_dtype(cfg: Config) -> torch.dtype:
    """The type that a loop with `fp16=True` computes in: the config's `amp_dtype`, if it has one."""
    if get_device() == 'cpu':
        return torch.bfloat16
    return getattr(torch, cfg.get('amp_dtype') or 'float16')


def in_evaluation_dtype(loop: BaseLoop, cfg: Config, model: nn.Module) -> BaseLoop:
    """mmengine's loops take autocast's present type, which an autocast that is switched off still sets."""
    if getattr(loop, 'fp16', False) and emulates_half_precision(model):
        print_log('This processor has no bfloat16, so evaluation stays in float32, which is faster', 'current')
        loop.fp16 = False
    if getattr(loop, 'fp16', False) and get_device() == 'cuda':
        loop.run = torch.autocast('cuda', evaluation_dtype(cfg), enabled=False)(loop.run)
    return loop


def enable_amp_in_testing(cfg: Config, dtype: str | None) -> None:
    """By default in the precision that the config was trained in."""
    if not _is_plain_loop(cfg.get('test_cfg'), 'TestLoop'):
        raise InputError("--amp needs the config's test_cfg to be a TestLoop")
    if dtype == 'float16' and get_device() == 'cpu':
        raise InputError(_NO_FLOAT16)
    cfg.test_cfg['fp16'], cfg.amp_dtype = True, dtype or cfg.get('amp_dtype')


def enable_amp(cfg: Config, dtype: str | None) -> None:
    """Swaps in this device's wrapper. `dtype` is 'float16' or 'bfloat16'; by default the config's, or the first.

    On a GPU, validation takes the same precision unless the config sets `val_cfg.fp16`.
    """
    if cfg.optim_wrapper.get('type', 'OptimWrapper') not in ('OptimWrapper', 'AmpOptimWrapper', 'CPUAmpOptimWrapper'):
        raise InputError(f'--amp cannot replace the optim_wrapper {cfg.optim_wrapper.type}')
    if get_device() != 'cpu':
        cfg.optim_wrapper.update(type='AmpOptimWrapper', dtype=dtype or cfg.optim_wrapper.get('dtype') or 'float16')
        cfg.amp_dtype = str(cfg.optim_wrapper.dtype).replace('torch.', '')
        if _is_plain_loop(cfg.get('val_cfg'), 'ValLoop'):
            cfg.val_cfg.setdefault('fp16', True)
    elif dtype == 'float16':
        raise InputError(_NO_FLOAT16)
    else:
        cfg.optim_wrapper.type = 'CPUAmpOptimWrapper'
        for key in 'loss_scale', 'dtype':
            cfg.optim_wrapper.pop(key, None)
