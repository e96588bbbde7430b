"""Hooks that let the toolboxes' modules take half precision and a batch of one. They change no weight and no key."""

from __future__ import annotations

from typing import TypeVar

import torch
from mmengine.utils import apply_to
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...network import GVT
from ...ops.torch_state import autocast_dtype

Nested = TypeVar('Nested')  # tensors, in any tuples, lists and dicts


def _in_float32(data: Nested) -> Nested:
    if autocast_dtype('cuda') is None and autocast_dtype('cpu') is None:
        return data
    return apply_to(data, lambda x: torch.is_tensor(x) and x.is_floating_point(), Tensor.float)


def _cast_input(module: nn.Module, inputs: Nested) -> Nested:
    return _in_float32(inputs)


def _cast_output(module: nn.Module, inputs: object, output: Nested) -> Nested:
    return _in_float32(output)


def keep_boxes_in_float32(model: nn.Module) -> None:
    """Adds hooks that keep RoIAlign's inputs and the dense heads' outputs in float32 under autocast.

    mmcv's NMS and RoIAlign lack bfloat16, and half precision moves a box by whole pixels.
    """
    for module in model.modules():
        if hasattr(module, 'roi_layers'):
            module.register_forward_pre_hook(_cast_input)
        elif hasattr(module, 'predict_by_feat'):
            module.register_forward_hook(_cast_output)


class _SingleValueGuard:
    """Puts a batch norm in evaluation mode for a call that has one value per channel."""

    switched = False

    def before(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.switched = norm.training and inputs[0].numel() == inputs[0].shape[1]
        if self.switched:
            norm.training = False

    def after(self, norm: nn.Module, inputs: object, output: object) -> None:
        if self.switched:
            norm.training = True


def allow_batch_of_one(module: nn.Module) -> None:
    """Guards each batch norm outside the backbone. UperNet normalises a 1x1 map, where one image has no statistics."""
    if isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
        guard = _SingleValueGuard()
        module.register_forward_pre_hook(guard.before)
        module.register_forward_hook(guard.after)
    elif not isinstance(module, GVT):  # its norms handle a batch of one, and a hook would prevent fusion
        for child in module.children():
            allow_batch_of_one(child)
