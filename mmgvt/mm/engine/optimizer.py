"""Building an optimiser whose step takes a few kernel launches.

With `paramwise_cfg`, mmengine gives each tensor a group of its own, and torch launches kernels group by group. Equal
groups are merged for the length of the step only, so schedulers, hooks and checkpoints see the groups that they expect.
"""

from __future__ import annotations

from typing import Callable, Mapping

import torch
from mmengine.optim import BaseOptimWrapper, OptimWrapper
from torch import nn
from torch.optim import Optimizer

from ..config_nodes import type_name
from ..inference.amp import wrapper_for_this_device
from ..model import unwrap
from ..terminal import log_file_only
from .decay import exempt_from_decay

_PER_TENSOR_OPTIMIZERS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
_FUSABLE_OPTIMIZERS = ('AdamW', 'Adam')
_FUSES_ON_CPU = torch.__version__ >= '2.4'
_IMPLEMENTATION = ('fused', 'foreach')  # settings that choose the code, and not the result


def build_optim_wrapper(
    build: Callable[[dict], BaseOptimWrapper],
    settings: dict,
    model: nn.Module,
    substitutions: Mapping[str, bool],
    saved_groups: int,
) -> BaseOptimWrapper:
    """Builds the optimiser's wrapper with mmengine's `build`, and applies the config's `substitutions`.

    `saved_groups` is the number of parameter groups in a checkpoint that is resumed, whose groups must be kept.
    """
    settings = wrapper_for_this_device(settings, unwrap(model))
    with log_file_only():  # mmengine logs each parameter's options
        built = build(with_fused_optimizer(settings, model) if substitutions.get('fused_optimizer') else settings)
    if isinstance(built, OptimWrapper) and 'optimizer' in settings:
        if substitutions.get('weight_decay_exemption'):
            exempt_from_decay(built.optimizer, model, may_add_groups=saved_groups != len(built.optimizer.param_groups))
        if substitutions.get('merged_param_groups'):
            merge_groups_in_each_step(built.optimizer)
    return built


def _can_be_fused(x: torch.Tensor) -> bool:
    return x.is_floating_point() and (x.is_cuda or (_FUSES_ON_CPU and x.is_cpu and x.is_contiguous()))


def with_fused_optimizer(optim_wrapper: dict, model: nn.Module) -> dict:
    """Returns the settings with torch's fused optimiser where it has one, unless they choose an implementation."""
    optimizer = optim_wrapper.get('optimizer')
    if not isinstance(optimizer, dict) or type_name(optimizer) not in _FUSABLE_OPTIMIZERS:
        return optim_wrapper
    if optimizer.keys() & _IMPLEMENTATION or not all(map(_can_be_fused, model.parameters())):
        return optim_wrapper
    return {**optim_wrapper, 'optimizer': {**optimizer, 'fused': True}}


def with_this_implementation(state: dict, optimizer: Optimizer) -> dict:
    """Returns a saved state with the `fused` and `foreach` of `optimizer`. torch would restore the saved ones."""
    implementation = {key: optimizer.defaults[key] for key in _IMPLEMENTATION if key in optimizer.defaults}
    return {**state, 'param_groups': [{**group, **implementation} for group in state['param_groups']]}


def _merged(optimizer: Optimizer) -> list[dict]:
    kinds: list[list] = []
    groups: list[dict] = []
    for group in optimizer.param_groups:
        settings = [group.get(key) for key in optimizer.defaults]
        if settings not in kinds:
            kinds.append(settings)
            groups.append({**group, 'params': []})
        groups[kinds.index(settings)]['params'] += group['params']
    return groups


def merge_groups_in_each_step(optimizer: Optimizer) -> None:
    """Makes each step see equal groups as one, if that cannot change the optimiser's result."""
    if type(optimizer) not in _PER_TENSOR_OPTIMIZERS:
        return
    original_groups: list[list[dict]] = []

    def merge(optimizer: Optimizer, *_: object) -> None:
        original_groups.append(optimizer.param_groups)
        optimizer.param_groups = _merged(optimizer)

    def restore(optimizer: Optimizer, *_: object) -> None:
        optimizer.param_groups = original_groups.pop()

    optimizer.register_step_pre_hook(merge)
    optimizer.register_step_post_hook(restore)
