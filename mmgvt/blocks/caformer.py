"""CAFormer's block: a separable convolution in stages 1 and 2, attention in stages 3 and 4. It has no biases."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .. import ops
from ..layers import FFN, DepthwiseConv, GlobalAttention, GroupedLinear, GroupedNorm
from ..layers.grouped import INIT_STD
from .base import GroupedBlock, register_block

HEAD_SIZE = 32
CONVOLUTION_STAGES = 2


class StarReLU(nn.Module):
    """Computes scale * relu(x) ** 2 + bias, with one pair of scalars per group."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(groups))
        self.bias = nn.Parameter(torch.zeros(groups))

    def forward(self, x: Tensor) -> Tensor:
        return ops.star_relu(x, self.scale[:, None], self.bias[:, None])


class SeparableConv(nn.Module):
    """A depthwise 7x7 convolution at twice the width, between two linear layers."""

    def __init__(self, groups: int, width: int) -> None:
        super().__init__()
        self.expand = GroupedLinear(groups, width, 2 * width, bias=False)
        self.act = StarReLU(groups)
        self.conv = DepthwiseConv(groups * 2 * width, 7, bias=False)
        self.proj = GroupedLinear(groups, 2 * width, width, bias=False)
        nn.init.normal_(self.conv.weight, std=INIT_STD)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.conv(self.act(self.expand(x))))


@register_block('caformer')
class CAFormerBlock(GroupedBlock):
    """CAFormer's block in groups, which `block='caformer'` selects."""

    norm_eps = 1e-6

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        """Builds a convolution or attention, by stage. The width decides the heads, and `heads` is ignored."""
        if self.spec.stage < CONVOLUTION_STAGES:
            return SeparableConv(groups, width)
        heads = max(1, width // HEAD_SIZE)
        return GlobalAttention(
            groups, width, heads, self.spec.grouping.global_grid, HEAD_SIZE, qkv_bias=False, proj_bias=False
        )

    def make_norm(self, groups: int, width: int) -> nn.Module:
        return GroupedNorm(groups, width, self.norm_eps, bias=False)

    def make_ffn(self, groups: int, width: int, hidden: int) -> nn.Module:
        return FFN(groups, width, hidden, self.spec.grouping.ffn_output_act, act=lambda: StarReLU(groups), bias=False)

    def shortcut_scale(self) -> float | None:
        return None if self.spec.stage < CONVOLUTION_STAGES else 1.0
