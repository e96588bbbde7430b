"""STViT's block: attention among super tokens, and an FFN with batch norm and a convolution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..layers import FFN, DepthwiseConv, GlobalAttention, GroupedLinear
from ..utils import arguments
from .base import GroupedBlock, register_block

_AROUND = [(y, x) for y in range(3) for x in range(3)]
_EPSILON = 1e-12


def _neighbours(cells: Tensor) -> Tensor:
    """Gathers each cell's 3 x 3 surroundings, from (B, h, w, groups, c) to (B, h, w, groups, 9, c), padded by zeros."""
    _, down, across, _, _ = cells.shape
    padded = F.pad(cells, (0, 0, 0, 0, 1, 1, 1, 1))
    return torch.stack([padded[:, y : y + down, x : x + across] for y, x in _AROUND], 4)


def _collect(shares: Tensor) -> Tensor:
    """Sums for each cell what the cells around it hold for it. This is the transpose of `_neighbours`."""
    _, down, across, _, _, _ = shares.shape
    padded = F.pad(shares, (0, 0, 0, 0, 0, 0, 1, 1, 1, 1))
    opposite = enumerate(reversed(_AROUND))
    return torch.stack([padded[:, y : y + down, x : x + across, :, i] for i, (y, x) in opposite][::-1]).sum(0)


class SuperTokenMixer(nn.Module):
    """Attention among super tokens. Each group has separate super tokens, and associates its tokens with them."""

    def __init__(self, groups: int, width: int, heads: int, cell: int) -> None:
        super().__init__()
        self.cell = cell
        self.attention = GlobalAttention(groups, width, heads, grid=None)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, groups, channels = x.shape
        x, cell = ops.pad_to_multiple(x, self.cell), self.cell
        down, across = x.shape[1] // cell, x.shape[2] // cell
        tokens = x.reshape(batch, down, cell, across, cell, groups, channels).permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5)
        fixed = tokens.detach()
        logits = fixed @ _neighbours(fixed.mean(4) * channels**-0.5).transpose(4, 5)
        association = logits.softmax(5, dtype=torch.promote_types(x.dtype, torch.float32))
        # Dividing the association, not the sums, keeps every factor at or below 1, which float16 needs.
        inverse = 1 / (_collect(association.sum(4).unsqueeze(5)) + _EPSILON)
        shares = association.transpose(4, 5) * _neighbours(inverse)
        mixed = self.attention(_collect(shares.to(x.dtype) @ tokens))
        out = association.to(mixed.dtype) @ _neighbours(mixed)
        out = out.reshape(batch, down, across, groups, cell, cell, channels)
        return ops.crop(out.permute(0, 1, 4, 2, 5, 3, 6).reshape(x.shape), height, width)

    def extra_macs(self, x: Tensor) -> int:
        return 3 * len(_AROUND) * ops.pad_to_multiple(x, self.cell).numel()


class TokenBatchNorm(nn.Module):
    """A batch norm of (B, H, W, groups, width). It wraps a BatchNorm2d, which `norm_eval` and SyncBatchNorm find."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        planes, bn = x.flatten(3).permute(0, 3, 1, 2), self.bn
        # A lone value has no statistics, so the running ones serve.
        if bn.training and type(bn) is nn.BatchNorm2d and x.shape[0] * x.shape[1] * x.shape[2] == 1:
            planes = F.batch_norm(planes, bn.running_mean, bn.running_var, bn.weight, bn.bias, eps=bn.eps)
        else:
            planes = bn(planes)
        return planes.permute(0, 2, 3, 1).reshape(x.shape)


class ConvFFN(FFN):
    """An FFN with a depthwise convolution on its hidden layer."""

    def __init__(self, groups: int, width: int, hidden: int, output_act: bool) -> None:
        super().__init__(groups, width, hidden, output_act)
        self.conv = DepthwiseConv(groups * hidden, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.fc1(x))
        return self.output_act(self.fc2(x + self.conv(x)))


def _init_like_conv(module: nn.Module) -> nn.Module:
    """Initialises the linear layers as torch does 1x1 convolutions, which is what they are in STViT."""
    for layer in module.modules():
        if isinstance(layer, GroupedLinear):
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -(layer.in_features**-0.5), layer.in_features**-0.5)
    return module


@register_block('stvit')
class STViTBlock(GroupedBlock):
    """STViT's block in groups, which `block='stvit'` selects."""

    norm_eps = 1e-6

    @dataclass(frozen=True)
    class Options(GroupedBlock.Options):
        """Per stage, the side of the cell that one super token stands for. 1 is plain ViT attention."""

        cell_sizes: Sequence[int] = (8, 4, 1, 1)

        def check(self, depths: tuple[int, ...]) -> None:
            arguments.integers('cell_sizes', self.cell_sizes, len(depths))

    options: Options

    def make_position_conv(self) -> nn.Module:
        return DepthwiseConv(self.spec.channels, 3)

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        cell = self.options.cell_sizes[self.spec.stage]
        if cell == 1:
            return _init_like_conv(GlobalAttention(groups, width, heads, self.spec.grouping.global_grid))
        return _init_like_conv(SuperTokenMixer(groups, width, heads, cell))

    def make_ffn_norm(self, groups: int, width: int) -> nn.Module:
        return TokenBatchNorm(groups * width)

    def make_ffn(self, groups: int, width: int, hidden: int) -> nn.Module:
        return _init_like_conv(ConvFFN(groups, width, hidden, self.spec.grouping.ffn_output_act))
