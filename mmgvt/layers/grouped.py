"""Linear layers, norms and convolutions that compute all groups at once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import backends
from ..ops.cpu.linear import linear
from ..ops.registry import is_compiling


def split_groups(x: Tensor, groups: int) -> Tensor:
    """(B, H, W, C) to (B, H, W, groups, C / groups)."""
    return x.reshape(*x.shape[:3], groups, -1)


def pad_to_multiple(x: Tensor, step: int) -> Tensor:
    """Pads (B, H, W, ...) with zeros at the bottom and right."""
    down, across = ((step - length % step) % step for length in x.shape[1:3])
    if not (torch.jit.is_tracing() or is_compiling()) and down == 0 and across == 0:
        return x
    return F.pad(x, (0, 0) * (x.dim() - 3) + (0, across, 0, down))


def crop(x: Tensor, height: int, width: int) -> Tensor:
    """Undoes `pad_to_multiple`. torch.compile would compile a slice again whenever a padding came to 0."""
    if not is_compiling():
        return x[:, :height, :width]
    rows, columns = (torch.arange(length, device=x.device) for length in (height, width))
    return x.index_select(1, rows).index_select(2, columns)


def normal_parameter(*size: int) -> nn.Parameter:
    """The base blocks cut this distribution at 100 standard deviations, which is no cut at all."""
    return nn.Parameter(torch.empty(size).normal_(std=0.02))


class GroupedLinear(nn.Module):
    """One linear layer per group. With one group its parameters are those of `nn.Linear`."""

    backend = 'torch'  # the block sets its own

    def __init__(self, groups: int, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.weight = normal_parameter(groups * out_features, in_features)
        self.bias = nn.Parameter(torch.zeros(groups * out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if backends.runs_natively(self.backend, x, self.weight):
            return linear(x, self.weight, self.bias)
        shape = (*x.shape[:-1], self.out_features)
        if x.is_cpu:  # oneDNN's 1x1 convolution takes the groups in place, and can be twice as fast as MKL
            tokens = x.reshape(1, -1, 1, self.groups * self.in_features).contiguous().permute(0, 3, 1, 2)
            out = F.conv2d(tokens, self.weight[..., None, None], self.bias, groups=self.groups)
            return out.permute(0, 2, 3, 1).reshape(shape)
        return self.multiply(x).reshape(shape)

    def infers_natively(self, x: Tensor) -> bool:
        """Whether the attention around this layer may take the CPU kernel, which has no backward pass."""
        return backends.infers_natively(self.backend, x, self.weight)

    def multiply(self, x: Tensor) -> Tensor:
        """(tokens, groups, out) by one batched product over strided views."""
        tokens = x.reshape(-1, self.groups, self.in_features).transpose(0, 1)
        weight = self.weight.view(self.groups, self.out_features, -1).transpose(1, 2)
        out = (
            tokens @ weight if self.bias is None else torch.baddbmm(self.bias.view(self.groups, 1, -1), tokens, weight)
        )
        return out.transpose(0, 1)

    def extra_repr(self) -> str:
        return f'{self.groups} x ({self.in_features} -> {self.out_features}), bias={self.bias is not None}'


class GroupedNorm(nn.Module):
    """A LayerNorm over each group's own channels."""

    reach = 0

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
    """On (B, H, W, C) or (B, H, W, groups, c). It mixes no channels, so it is grouped as it stands."""

    def __init__(self, channels: int, kernel_size: int, bias: bool = True) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        planes = x.reshape(*x.shape[:3], self.in_channels).contiguous().permute(0, 3, 1, 2)
        return super().forward(planes).permute(0, 2, 3, 1).reshape(x.shape)
