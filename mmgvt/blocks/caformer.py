"""CAFormer's block: a separable convolution in stages 1 and 2, attention in stages 3 and 4. It has no biases."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import FFN, DepthwiseConv, GlobalAttention, GroupedLinear, GroupedNorm
from .base import GroupedBlock, register_block

HEAD_SIZE = 32


class StarReLU(nn.Module):
    """scale * relu(x) ** 2 + bias, with one pair of scalars per group."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(groups))
        self.bias = nn.Parameter(torch.zeros(groups))

    def forward(self, x: Tensor) -> Tensor:
        positive = F.relu(x).to(self.scale.dtype)
        if torch.is_grad_enabled():
            out = torch.addcmul(self.bias[:, None], positive * positive, self.scale[:, None])
        else:
            out = positive.mul_(positive).mul_(self.scale[:, None]).add_(self.bias[:, None])
        if x.dtype == torch.float16:  # the square of anything above 256 would be infinite
            out = out.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        return out.to(x.dtype)


class SeparableConv(nn.Module):
    def __init__(self, groups: int, width: int) -> None:
        super().__init__()
        self.expand = GroupedLinear(groups, width, 2 * width, bias=False)
        self.act = StarReLU(groups)
        self.conv = DepthwiseConv(groups * 2 * width, 7, bias=False)
        self.proj = GroupedLinear(groups, 2 * width, width, bias=False)
        nn.init.normal_(self.conv.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.conv(self.act(self.expand(x))))


@register_block('caformer')
class CAFormerBlock(GroupedBlock):
    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        if self.spec.stage < 2:
            return SeparableConv(groups, width)
        heads = max(1, width // HEAD_SIZE)
        return GlobalAttention(groups, width, heads, self.spec.global_grid, HEAD_SIZE, qkv_bias=False, proj_bias=False)

    def make_norm(self, groups: int, width: int) -> nn.Module:
        return GroupedNorm(groups, width, eps=1e-6, bias=False)

    def make_ffn(self, groups: int, width: int, hidden: int) -> nn.Module:
        return FFN(groups, width, hidden, self.spec.ffn_output_act, act=lambda: StarReLU(groups), bias=False)

    def shortcut_scale(self) -> float | None:
        return None if self.spec.stage < 2 else 1.0
