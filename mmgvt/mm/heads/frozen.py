"""Freezes a toolbox's model for prediction.

Batch norm and ReLU are folded into each convolution, and a 3x3 convolution uses Winograd's method. Layers that are one
matrix product use the kernels' too. Each layer prepares its weights at its first call, and keeps them.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import revert_sync_batchnorm
from torch import Tensor, nn

from ...network.frozen import freeze_networks
from ...ops import backends, choices
from ...ops.cpu import heads
from ...ops.cpu.linear import linear
from ...ops.cpu.replay import weights_stamp
from ...ops.mode import Mode
from ...ops.parameters import Linear, MaybeTensor
from . import modules
from .modules import PART, WINOGRAD, Forward, is_plain_convolution, is_unedited

FOLDED, PRODUCT = 'folded convolution', 'cpu matrix product'
_POINTWISE, _UPSAMPLING = (((side, side), (side, side), (0, 0), (0, 0), (1, 1), 1) for side in (1, 2))
_MIN_PIXELS = 128  # with fewer, reading Winograd's larger filters costs more than it saves


@lru_cache(maxsize=None)
def _batch_norm_types() -> tuple[type, ...]:
    return nn.BatchNorm2d, nn.SyncBatchNorm, type(revert_sync_batchnorm(nn.SyncBatchNorm(1)))


def _is_foldable_norm(norm: Any) -> bool:
    uses_running_stats = is_unedited(norm, *_batch_norm_types()) and not norm.training
    return uses_running_stats and norm.affine and norm.running_mean is not None


def _supports(x: Tensor, weight: Tensor) -> bool:
    return not torch.is_grad_enabled() and modules.kernels_support(x, weight)


def _product(x: Tensor, weight: Tensor, bias: MaybeTensor) -> Tensor:
    """Computes `F.linear`. On AMD's processors with AVX-512, torch's takes twice as long."""
    if x.shape[-1] != weight.shape[1] or modules.torch_is_faster(x):
        return F.linear(x, weight, bias)
    choices.note(PART, PRODUCT, {})
    return linear(x.unsqueeze(-2), weight, bias, backends.cpu_precision(Mode.of('auto', x))).squeeze(-2)


def _linear_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return _product(x, layer.weight, layer.bias) if _supports(x, layer.weight) else type(layer).forward(layer, x)


def _upsampling_forward(layer: nn.ConvTranspose2d, layout: torch.memory_format, x: Tensor, *args: Any) -> Tensor:
    """Computes a transposed convolution that turns each pixel into its own 2x2 block."""
    if args or x.dim() != 4 or not _supports(x, layer.weight):
        return type(layer).forward(layer, x, *args)
    bias = None if layer.bias is None else layer.bias.repeat(4)
    blocks = _product(x.permute(0, 2, 3, 1), layer.weight.permute(2, 3, 1, 0).flatten(0, 2), bias)
    out = blocks.unflatten(3, (2, -1)).transpose(2, 3).reshape(len(x), 2 * x.shape[2], 2 * x.shape[3], -1)
    return out.permute(0, 3, 1, 2).contiguous(memory_format=layout)


def _form_of(conv: Any) -> tuple[object, ...]:
    return tuple(conv.weight.shape[2:]), conv.stride, conv.padding, conv.output_padding, conv.dilation, conv.groups


class _FrozenConvolution:
    """A convolution with an optional batch norm folded in."""

    def __init__(self, conv: nn.Conv2d, norm: Any, layout: torch.memory_format) -> None:
        self.conv, self.norm, self.layout = conv, norm, layout
        self._stamp: object = None
        self._layers: dict[str, Linear] = {}  # by path

    def supports(self, x: Tensor) -> bool:
        is_foldable = self.norm is None or _is_foldable_norm(self.norm)
        return is_foldable and x.dim() == 4 and _supports(x, self.conv.weight)

    def _folded(self) -> Linear:
        conv, norm = self.conv, self.norm
        if norm is None:
            return Linear(conv.weight, conv.bias)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
        return Linear(conv.weight * scale[:, None, None, None], norm.bias + scale * shift)

    def _layer(self, path: str) -> Linear:
        of_norm = () if self.norm is None else (*self.norm.parameters(), *self.norm.buffers())
        if (stamp := weights_stamp([self.conv.weight, self.conv.bias, *of_norm])) != self._stamp:
            self._stamp, self._layers = stamp, {}
        if path not in self._layers:
            weight, bias = self._folded()
            is_winograd, last = path == WINOGRAD, torch.channels_last
            weight = heads.winograd_filters(weight) if is_winograd else weight.contiguous(memory_format=last)
            self._layers[path] = Linear(weight, bias)
        return self._layers[path]

    def __call__(self, x: Tensor, with_relu: bool = False) -> Tensor:
        conv, path = self.conv, WINOGRAD if modules.suits_winograd(self.conv, x, _MIN_PIXELS) else FOLDED
        choices.note(PART, path, {})
        weight, bias = self._layer(path)
        if path == WINOGRAD:
            out = heads.winograd(x.float().permute(0, 2, 3, 1), weight, bias, len(conv.weight), with_relu)
            return out.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)
        if _form_of(conv) == _POINTWISE:
            out = _product(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        else:
            x = x.contiguous(memory_format=torch.channels_last)
            out = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        return (out.relu_() if with_relu else out).contiguous(memory_format=self.layout)


def _conv_forward(frozen: _FrozenConvolution, x: Tensor) -> Tensor:
    return frozen(x) if frozen.supports(x) else type(frozen.conv).forward(frozen.conv, x)


def _conv_module_forward(module: Any, frozen: _FrozenConvolution, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    conv, norm = module.conv, module.norm if module.with_norm else None
    is_edited = conv is not frozen.conv or norm is not frozen.norm or conv._forward_hooks or conv._forward_pre_hooks
    if args or kwargs or is_edited or not frozen.supports(x):
        return type(module).forward(module, x, *args, **kwargs)
    with_relu = module.with_activation and is_unedited(module.activate, nn.ReLU)
    out = frozen(x, with_relu)
    return module.activate(out) if module.with_activation and not with_relu else out


def _frozen_forward(module: Any, layout: torch.memory_format) -> Forward | None:
    from mmcv.cnn import ConvModule, ConvTranspose2d
    from mmcv.cnn import Linear as ToolboxLinear

    if is_unedited(module, ConvModule) and is_plain_convolution(module.conv):
        is_usual = module.order == ('conv', 'norm', 'act') and not module.with_explicit_padding
        frozen = _FrozenConvolution(module.conv, module.norm if module.with_norm else None, layout)
        return partial(_conv_module_forward, module, frozen) if is_usual else None
    if is_plain_convolution(module):
        return partial(_conv_forward, _FrozenConvolution(module, None, layout))
    if is_unedited(module, nn.Linear, ToolboxLinear):
        return partial(_linear_forward, module)
    if is_unedited(module, nn.ConvTranspose2d, ConvTranspose2d) and _form_of(module) == _UPSAMPLING:
        return partial(_upsampling_forward, module, layout)
    return modules.roi_align_forward(module, layout)


def freeze(model: nn.Module) -> ExitStack:
    """Freezes the model in place, until the returned context is closed. Meanwhile it must not be edited."""
    undo = modules.replace_forwards(modules.faster_forwards(model, _frozen_forward))
    undo.enter_context(freeze_networks(model))
    return undo
