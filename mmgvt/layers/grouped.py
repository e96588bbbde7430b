"""Linear layers, norms and convolutions that compute all groups at once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .backend import HasBackend

INIT_STD = 0.02


def split_groups(x: Tensor, groups: int) -> Tensor:
    """Reshapes (B, H, W, C) to (B, H, W, groups, C / groups)."""
    return x.reshape(*x.shape[:3], groups, x.shape[3] // groups)


def normal_parameter(*size: int) -> nn.Parameter:
    """Returns a normally distributed parameter. The originals truncate at 100 deviations, which changes nothing."""
    return nn.Parameter(torch.empty(size).normal_(std=INIT_STD))


class GroupedLinear(HasBackend, nn.Module):
    """One linear layer per group. With one group its parameters are those of `nn.Linear`."""

    def __init__(self, groups: int, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.weight = normal_parameter(groups * out_features, in_features)
        self.bias = nn.Parameter(torch.zeros(groups * out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Maps (..., groups, in_features) to (..., groups, out_features)."""
        return ops.grouped_linear(x, self.weight, self.bias, self.groups, self.backend)

    def extra_repr(self) -> str:
        return f'{self.groups} x ({self.in_features} -> {self.out_features}), bias={self.bias is not None}'


def init_unit_gain(module: nn.Module) -> None:
    """Redraws each grouped linear layer to keep its input's variance. A deviation of 0.02 silences a narrow group."""
    for layer in module.modules():
        if isinstance(layer, GroupedLinear):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)


class GroupedNorm(nn.Module):
    """A LayerNorm over each group's channels of (..., groups, width)."""

    def __init__(self, groups: int, width: int, eps: float = 1e-5, bias: bool = True) -> None:
        super().__init__()
        self.groups, self.width, self.eps = groups, width, eps
        self.weight = nn.Parameter(torch.ones(groups * width))
        self.bias = nn.Parameter(torch.zeros(groups * width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.groups == 1:
            return F.layer_norm(x, (self.width,), self.weight, self.bias, self.eps)
        x, weight = F.layer_norm(x, (self.width,), eps=self.eps), self.weight.view(self.groups, -1)
        return x * weight if self.bias is None else torch.addcmul(self.bias.view(self.groups, -1), x, weight)

    def extra_repr(self) -> str:
        return f'{self.groups} x {self.width}, eps={self.eps}'


class DepthwiseConv(nn.Conv2d):
    """A depthwise convolution of (B, H, W, C) or (B, H, W, groups, c). It mixes no channels, and so no groups."""

    def __init__(self, channels: int, kernel_size: int, bias: bool = True) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        planes = x.reshape(*x.shape[:3], self.in_channels).contiguous().permute(0, 3, 1, 2)
        return super().forward(planes).permute(0, 2, 3, 1).reshape(x.shape)
