"""The optimiser of both distillation loops: that of `mmgvt distill`, and the warm start before another run.

The shipped distillation config states the optimiser, its rate and the clipping, and the warm start reads them there.
"""

from __future__ import annotations

from mmengine.config import ConfigDict
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from torch import nn

from ..mm.config import load_config
from ..mm.model import unwrap
from .muon import Muon, parameter_groups

DISTILL_CONFIG = 'distill_gvt-nat-t_20k_own-images'
_STEPS_FOR_FULL_RATE = 200  # a shorter warm start would not recover from the full rate, and takes a lower one
_WARMUP_SHARE, _DECAY_SHARE = 0.05, 0.6


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MuonConstructor(DefaultOptimWrapperConstructor):
    """Builds `dict(type='Muon', ...)` with the parameter groups that it needs, and any other optimiser as usual."""

    def __call__(self, model: nn.Module) -> OptimWrapper:
        settings = dict(self.optimizer_cfg)
        if settings.pop('type') != 'Muon':
            return super().__call__(model)
        optimizer = Muon(parameter_groups(unwrap(model), **self.paramwise_cfg), **settings)
        return OPTIM_WRAPPERS.build({'type': 'OptimWrapper', **self.optim_wrapper_cfg, 'optimizer': optimizer})


def warm_start_recipe() -> ConfigDict:
    """Returns the `optim_wrapper` of the shipped distillation config, without weight decay."""
    return load_config(DISTILL_CONFIG, {'optim_wrapper.optimizer.weight_decay': 0.0}).optim_wrapper


def warm_start_rate(full_rate: float, step: int, steps: int) -> float:
    """Returns the learning rate of one step of a warm start. It rises linearly, stays level, and falls linearly."""
    peak = full_rate * min(1, steps / _STEPS_FOR_FULL_RATE) ** 0.5
    return peak * min(1, (step + 1) / (_WARMUP_SHARE * steps), (steps - step) / (_DECAY_SHARE * steps))
