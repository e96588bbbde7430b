"""BiFormer's block: attention routed between regions in stages 1 to 3, global attention in stage 4."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import ops
from ..layers import DepthwiseConv, GlobalAttention, GroupedLinear, HasBackend
from ..utils import arguments
from .base import GroupedBlock, register_block

ROUTES = (1, 4, 16)  # regions that each region attends to, by stage
LAST_STAGE_HEADS = 8
MAX_REGIONS = 64


class RoutingMixer(HasBackend, nn.Module):
    """Bi-level routing attention, routed separately in each group. `regions` counts regions per side."""

    def __init__(self, groups: int, width: int, heads: int, regions: int, routes: int) -> None:
        super().__init__()
        self.heads, self.regions, self.routes = heads, regions, min(routes, regions**2)
        self.qkv = GroupedLinear(groups, width, 3 * width)
        self.conv = DepthwiseConv(groups * width, 5)
        self.proj = GroupedLinear(groups, width, width)

    def _route(self, q: Tensor, k: Tensor) -> Tensor:
        """Returns each region's routes, as indices into the first two axes of (B * groups, regions, tokens, c)."""
        q, k = (x.detach().mean(2, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (q, k))
        with torch.autocast('cuda' if q.is_cuda else 'cpu', enabled=False):
            chosen = (q @ k.transpose(1, 2)).topk(self.routes, 2).indices
        return (chosen + torch.arange(q.shape[0], device=q.device)[:, None, None] * self.regions**2).flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, groups, channels = x.shape
        side, d = self.regions, channels // self.heads
        qkv = self.qkv(ops.pad_to_multiple(x, side))
        down, across = qkv.shape[1] // side, qkv.shape[2] // side
        by_region = qkv.reshape(batch, side, down, side, across, groups, 3, channels).permute(6, 0, 5, 1, 3, 2, 4, 7)
        q, k, v = by_region.reshape(3, batch * groups, side * side, down * across, channels).unbind(0)
        routes = self._route(q, k)
        q = q * self.heads**-0.5  # the scale is c ** -0.5, not d ** -0.5
        q, k, v = (part.reshape(-1, down * across, 1, self.heads, d) for part in (q, k, v))
        mixed = ops.dense_attention(q, k, v, routes, self.backend)
        mixed = mixed.reshape(batch, groups, side, side, down, across, channels).permute(0, 2, 4, 3, 5, 1, 6)
        local = self.conv(qkv[..., 2 * channels :])
        return self.proj(ops.crop(local + mixed.reshape(local.shape), height, width))

    def extra_macs(self, x: Tensor) -> int:
        padded, regions = ops.pad_to_multiple(x, self.regions), self.regions**2
        keys = self.routes * padded.shape[1] * padded.shape[2] // regions
        return 2 * padded.numel() * keys + len(x) * regions**2 * x.shape[3:].numel()


class LastStageMixer(GlobalAttention):
    """ViT attention with a depthwise convolution beside it."""

    def __init__(self, groups: int, width: int, grid: int | None) -> None:
        if width % LAST_STAGE_HEADS:
            raise ValueError(f'BiFormer splits its last stage into {LAST_STAGE_HEADS} heads; a group has width {width}')
        super().__init__(groups, width, LAST_STAGE_HEADS, grid, qkv_bias=False)
        self.conv = DepthwiseConv(groups * width, 5)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.attend(x) + self.conv(x))


@register_block('biformer')
class BiFormerBlock(GroupedBlock):
    """BiFormer's block in groups, which `block='biformer'` selects."""

    default_mlp_ratio = 3
    norm_eps = 1e-6

    @dataclass(frozen=True)
    class Options(GroupedBlock.Options):
        """The number of regions per side."""

        regions: int = 7

        def check(self, depths: tuple[int, ...]) -> None:
            arguments.integer('regions', self.regions, 1, MAX_REGIONS)

    options: Options

    def make_position_conv(self) -> nn.Module:
        return DepthwiseConv(self.spec.channels, 3)

    def make_mixer(self, groups: int, width: int, heads: int) -> nn.Module:
        if self.spec.stage == len(ROUTES):
            return LastStageMixer(groups, width, self.spec.grouping.global_grid)
        return RoutingMixer(groups, width, heads, self.options.regions, ROUTES[self.spec.stage])
