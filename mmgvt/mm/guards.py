"""Hooks on the toolboxes' modules, for the inputs that they cannot take. They change no weight and no key."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.utils import apply_to
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def _in_float32(data: Any) -> Any:
    if not (torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()):
        return data
    return apply_to(data, lambda x: torch.is_tensor(x) and x.is_floating_point(), torch.Tensor.float)


def _cast_input(module: nn.Module, inputs: Any) -> Any:
    return _in_float32(inputs)


def _cast_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    return _in_float32(output)


def keep_boxes_in_float32(model: nn.Module) -> None:
    """Under autocast. mmcv's NMS and RoIAlign lack bfloat16, and half precision moves a box by whole pixels."""
    for module in model.modules():
        if hasattr(module, 'roi_layers'):
            module.register_forward_pre_hook(_cast_input)
        elif hasattr(module, 'predict_by_feat'):
            module.register_forward_hook(_cast_output)


def _before_batch_norm(norm: Any, inputs: Any) -> None:
    norm.lone_value = norm.training and inputs[0].numel() == inputs[0].shape[1]
    if norm.lone_value:
        norm.training = False


def _after_batch_norm(norm: Any, inputs: Any, output: Any) -> None:
    if norm.lone_value:
        norm.training = True


def allow_batch_of_one(model: nn.Module) -> None:
    """UperNet normalises a 1x1 map. One image has no statistics there, so the running ones serve."""
    for module in model.modules():
        if isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
            module.register_forward_pre_hook(_before_batch_norm)
            module.register_forward_hook(_after_batch_norm)


@OPTIM_WRAPPERS.register_module()
class CPUAmpOptimWrapper(OptimWrapper):
    """bfloat16 autocast, which needs no loss scaling. mmengine's AmpOptimWrapper refuses a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast('cpu', torch.bfloat16):
            yield
