"""Frozen convolutions and linear layers. Each prepares its weights at its first call, and keeps them.

Batch norm and ReLU are folded into a convolution, and a 3x3 convolution uses Winograd's method. Layers that are one
matrix product use the kernels' too.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from mmengine.model import revert_sync_batchnorm
from torch import Tensor, nn

from ...ops import backends, choices
from ...ops.cpu import heads, resize
from ...ops.cpu.linear import linear
from ...ops.cpu.maps import empty
from ...ops.cpu.replay import weights_stamp
from ...ops.mode import Mode
from ...ops.parameters import Linear, MaybeTensor
from . import modules
from .modules import PART, WINOGRAD, Methods, form_of, is_plain_convolution, is_unedited

FOLDED, PRODUCT, BY_TAPS = 'folded convolution', 'cpu matrix product', 'cpu convolution by taps'
POINTWISE = (1, 1), (1, 1), (0, 0), (0, 0), (1, 1), 1
_MIN_PIXELS = 128  # with fewer, reading Winograd's larger filters costs more than it saves
_PACKINGS = {
    WINOGRAD: heads.winograd_filters,
    BY_TAPS: resize.tap_filters,
    FOLDED: lambda weight: weight.contiguous(memory_format=torch.channels_last),
}


@lru_cache(maxsize=None)
def _batch_norm_types() -> tuple[type, ...]:
    return nn.BatchNorm2d, nn.SyncBatchNorm, type(revert_sync_batchnorm(nn.SyncBatchNorm(1)))


def _is_foldable_norm(norm: Any) -> bool:
    uses_running_stats = is_unedited(norm, *_batch_norm_types()) and not norm.training
    return uses_running_stats and norm.affine and norm.running_mean is not None


def product(x: Tensor, weight: Tensor, bias: MaybeTensor) -> Tensor:
    """Computes `F.linear`. On AMD's processors with AVX-512, torch's takes twice as long."""
    if x.shape[-1] != weight.shape[1] or modules.torch_is_faster(x):
        return F.linear(x, weight, bias)
    choices.note(PART, PRODUCT, {})
    return linear(x.unsqueeze(-2), weight, bias, backends.cpu_precision(Mode.of('auto', x))).squeeze(-2)


class FrozenConvolution:
    """A convolution with an optional batch norm folded in. Its maps are (B, C, H, W)."""

    def __init__(self, conv: nn.Conv2d, norm: Any, layout: torch.memory_format) -> None:
        self.conv, self.norm, self.layout = conv, norm, layout
        self._stamp: object = None
        self._layers: dict[object, Linear] = {}  # by path and input channels

    def supports(self, x: Tensor) -> bool:
        is_foldable = self.norm is None or _is_foldable_norm(self.norm)
        return is_foldable and x.dim() == 4 and modules.kernels_predict(x, self.conv.weight)

    def _folded(self, inputs: range) -> Linear:
        conv, norm, weight = self.conv, self.norm, self.conv.weight[:, inputs.start : inputs.stop]
        if norm is None:
            return Linear(weight, conv.bias)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
        return Linear(weight * scale[:, None, None, None], norm.bias + scale * shift)

    def _layer(self, path: str, inputs: range) -> Linear:
        choices.note(PART, path, {})
        of_norm = () if self.norm is None else (*self.norm.parameters(), *self.norm.buffers())
        if (stamp := weights_stamp([self.conv.weight, self.conv.bias, *of_norm])) != self._stamp:
            self._stamp, self._layers = stamp, {}
        if (path, inputs) not in self._layers:
            weight, bias = self._folded(inputs)
            self._layers[path, inputs] = Linear(_PACKINGS[path](weight), bias)
        return self._layers[path, inputs]

    def takes_parts(self, parts: Sequence[Tensor]) -> bool:
        """Returns whether `of_parts` can compute the convolution of these maps."""
        fit = all(x.shape[2] <= parts[0].shape[2] for x in parts)
        has_channels = sum(x.shape[1] for x in parts) == self.conv.weight.shape[1]
        return fit and has_channels and modules.suits_winograd(self.conv, parts[0], 1)

    def of_parts(self, parts: Sequence[Tensor], align_corners: bool, with_relu: bool) -> Tensor:
        """Convolves the concatenation of maps that are resized bilinearly to the first, without making any of those."""
        first, outputs = parts[0].float().permute(0, 2, 3, 1), len(self.conv.weight)
        inputs, is_winograd = range(first.shape[3]), modules.suits_winograd(self.conv, parts[0], _MIN_PIXELS)
        filters, bias = self._layer(WINOGRAD if is_winograd else BY_TAPS, inputs)
        if is_winograd:
            out = heads.winograd(first, filters, bias, outputs, with_relu and len(parts) == 1)
        else:
            out = empty(*first.shape[:3], outputs)
            out[:] = 0 if bias is None else bias
            resize.add_resized_convolution(first, filters, out, align_corners, with_relu and len(parts) == 1)
        for count, x in enumerate(parts[1:], 2):
            inputs = range(inputs.stop, inputs.stop + x.shape[1])
            filters, relu = self._layer(BY_TAPS, inputs).weight, with_relu and count == len(parts)
            resize.add_resized_convolution(x.float().permute(0, 2, 3, 1), filters, out, align_corners, relu)
        return out.permute(0, 3, 1, 2).contiguous(memory_format=self.layout)

    def __call__(self, x: Tensor, with_relu: bool = False) -> Tensor:
        if self.takes_parts([x]):
            return self.of_parts([x], False, with_relu)
        conv = self.conv
        weight, bias = self._layer(FOLDED, range(conv.weight.shape[1]))
        if form_of(conv) == POINTWISE:
            out = product(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        else:
            x = x.contiguous(memory_format=torch.channels_last)
            out = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        return (out.relu_() if with_relu else out).contiguous(memory_format=self.layout)


class FrozenConvModule:
    """A `forward` for mmcv's ConvModule, if `can_freeze` says so."""

    def __init__(self, module: Any, layout: torch.memory_format) -> None:
        self.module = module
        self.frozen = FrozenConvolution(module.conv, module.norm if module.with_norm else None, layout)

    @staticmethod
    def can_freeze(module: Any) -> bool:
        from mmcv.cnn import ConvModule

        is_plain = is_unedited(module, ConvModule) and is_plain_convolution(module.conv)
        return is_plain and module.order == ('conv', 'norm', 'act') and not module.with_explicit_padding

    def _activated(self, convolve: Callable[[bool], Tensor]) -> Tensor:
        module = self.module
        with_relu = module.with_activation and is_unedited(module.activate, nn.ReLU)
        out = convolve(with_relu)
        return module.activate(out) if module.with_activation and not with_relu else out

    def of_parts(self, parts: Sequence[Tensor], align_corners: bool) -> Tensor:
        """Returns the module's result for the concatenation of maps that are resized bilinearly to the first."""
        if self.frozen.supports(parts[0]) and self.frozen.takes_parts(parts):
            return self._activated(partial(self.frozen.of_parts, parts, align_corners))
        resized = (F.interpolate(x, parts[0].shape[2:], None, 'bilinear', align_corners) for x in parts[1:])
        return self.module(torch.cat([parts[0], *resized], 1))

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self.frozen.supports(x):
            return type(self.module).forward(self.module, x, *args, **kwargs)
        return self._activated(partial(self.frozen, x))


def makes_new_map(module: nn.Module) -> bool:
    """Returns whether the module's result is known to be neither its input nor kept, so that it may be overwritten."""
    return is_plain_convolution(module) or FrozenConvModule.can_freeze(module)


def _conv_forward(frozen: FrozenConvolution, x: Tensor) -> Tensor:
    return frozen(x) if frozen.supports(x) else type(frozen.conv).forward(frozen.conv, x)


def _linear_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    is_supported = modules.kernels_predict(x, layer.weight)
    return product(x, layer.weight, layer.bias) if is_supported else type(layer).forward(layer, x)


def frozen_methods(module: Any, layout: torch.memory_format) -> Methods:
    """Returns a frozen `forward` if the module is a convolution, a ConvModule or a linear layer."""
    from mmcv.cnn import Linear as ToolboxLinear

    if FrozenConvModule.can_freeze(module):
        return dict(forward=FrozenConvModule(module, layout))
    if is_plain_convolution(module):
        return dict(forward=partial(_conv_forward, FrozenConvolution(module, None, layout)))
    return dict(forward=partial(_linear_forward, module)) if is_unedited(module, nn.Linear, ToolboxLinear) else {}
